"""Storing a rollout or a replay buffer, and serving it as sequences."""
