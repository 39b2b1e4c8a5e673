"""Storing a rollout and serving it as sequences."""
