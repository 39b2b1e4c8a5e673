"""Which device a network is likely to train faster on."""

import math
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.utils import get_device

from sb3_recurrent.checks import NUMBER_TEXT, dictionary, warn_user
from sb3_recurrent.envs.paths import leaves
from sb3_recurrent.spaces.observations import is_large_image

_WIDE_LAYER, _WIDE_INPUT = 1024, 8192
_LIBRARIES = (__package__, "sb3_contrib", "stable_baselines3")


def faster_device(observation_space: spaces.Space, policy_kwargs: dict[str, Any] | None, policy: Any = None) -> str:
    """Return `"cuda"` if there is a GPU and the network is large, and otherwise `"cpu"`. `policy` is a name or a class."""
    default = get_device("auto")
    if default.type == "cpu" or _is_small_network(observation_space, policy_kwargs, policy):
        return "cpu"
    return str(default)


def announce_device(device: str) -> None:
    """Print which device `faster_device` has chosen, on a machine that offers a choice."""
    if device != "cpu":
        print(f"Training on {device}, since the network is large or your own. `device='cpu'` takes the CPU.")
    elif get_device("auto").type != "cpu":
        print("Training on cpu, which should be faster than the GPU for so small a network. `device='cuda'` takes the GPU.")


def recommend_cpu(device: torch.device, observation_space: spaces.Space, policy_kwargs: dict[str, Any], policy: type) -> None:
    """Warn about a small network on a GPU, as SB3's PPO does."""
    if device.type != "cpu" and _is_small_network(observation_space, policy_kwargs, policy):
        warn_user(
            f"The model is on the GPU ({device}), but so small a network is likely to train faster on the CPU, where it runs "
            "as compiled code. Pass `device='cpu'`."
        )


def _is_small_network(observation_space: spaces.Space, policy_kwargs: dict[str, Any] | None, policy: Any) -> bool:
    """Return whether the network's time goes to calls and not to arithmetic, so that the CPU's compiled code should win.

    A user's own policy, extractor or memory may be of any size, so it counts as large.
    """
    options = dictionary("policy_kwargs", policy_kwargs)
    memory = options.get("memory")
    memories = memory if isinstance(memory, list | tuple) else [memory]
    if any(map(_is_users_own, [policy, options.get("features_extractor_class"), *memories])):
        return False
    parts = leaves(observation_space).values()
    if any(map(is_large_image, parts)) or sum(math.prod(part.shape or ()) for part in parts) >= _WIDE_INPUT:
        return False
    widths = [options.get(name) for name in ("lstm_hidden_size", "encoder_size", "net_arch", "features_extractor_kwargs")]
    widths.append(dictionary("memory_kwargs", options.get("memory_kwargs")).get("hidden_size"))
    return _widest(widths) < _WIDE_LAYER


def _is_users_own(part: Any) -> bool:
    return callable(part) and part.__module__.partition(".")[0] not in _LIBRARIES


def _widest(widths: Any) -> float:
    """Return the largest number in nested lists and dicts. The policy names anything else as an error."""
    if isinstance(widths, dict):
        widths = list(widths.values())
    if isinstance(widths, list | tuple):
        return max(map(_widest, widths), default=0)
    return float(widths) if NUMBER_TEXT.fullmatch(str(widths)) else 0
