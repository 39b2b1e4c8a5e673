"""The names of an LSTM's weights. The module lies at `actor_memory.rnn`, and is listed as sb3-contrib's `lstm_actor`.

Files hold either spelling: releases 0.1 and 0.2 wrote the module's own path.
"""

from typing import Any

from torch import nn

from sb3_recurrent.contrib.called_memory import CalledMemory
from sb3_recurrent.memory.lstm import LstmMemory

_LISTED_AS = {"actor_memory": "lstm_actor", "critic_memory": "lstm_critic"}


def lstm_paths(policy: nn.Module, prefix: str) -> dict[str, str]:
    """Return sb3-contrib's name for the path of each of the policy's LSTMs, or of what a script has put in their place."""
    lstms = [memory for memory in _LISTED_AS if isinstance(getattr(policy, memory, None), LstmMemory | CalledMemory)]
    return {f"{prefix}{memory}.rnn": prefix + _LISTED_AS[memory] for memory in lstms}


def module_paths(prefix: str = "") -> dict[str, str]:
    """Return the module's path for each of sb3-contrib's names."""
    return {prefix + listed: f"{prefix}{memory}.rnn" for memory, listed in _LISTED_AS.items()}


def renamed(name: str, paths: dict[str, str]) -> str:
    """Return the name of a weight or a module, with its start replaced if that is one of the `paths`."""
    for old, new in paths.items():
        if name == old or name.startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name


def rename_keys(state_dict: dict[str, Any], prefix: str, paths: dict[str, str]) -> None:
    """Rename the keys that start with `prefix`, in place and in order. Of two entries for one weight, the later counts."""
    entries = [(key, state_dict.pop(key)) for key in list(state_dict) if key.startswith(prefix)]
    state_dict.update((renamed(key, paths), value) for key, value in entries)
