"""Memories: functions of a sequence so far. Nothing here knows about reinforcement learning."""

from sb3_recurrent.memory.base import Memory, State
from sb3_recurrent.memory.lstm import LstmMemory

MEMORY_KINDS: dict[str, type[Memory]] = {"lstm": LstmMemory}

__all__ = ["MEMORY_KINDS", "Memory", "State"]
