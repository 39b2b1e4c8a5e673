"""Storing a rollout and serving it as sequences."""

from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer

__all__ = ["RecurrentRolloutBuffer"]
