"""Which device a network is likely to train faster on. The rule is an estimate: no GPU has been measured."""

import math
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.utils import get_device

from sb3_recurrent.checks import NUMBER_TEXT, dictionary
from sb3_recurrent.envs.nested import leaves
from sb3_recurrent.spaces.observations import is_large_image

_WIDE_LAYER, _WIDE_INPUT = 1024, 8192


def faster_device(observation_space: spaces.Space, policy_kwargs: dict[str, Any] | None) -> str:
    """Return `"cuda"` if there is a GPU and the network is large, and otherwise `"cpu"`."""
    default = get_device("auto")
    return "cpu" if default.type == "cpu" or is_small_network(observation_space, policy_kwargs) else str(default)


def is_small_network(observation_space: spaces.Space, policy_kwargs: dict[str, Any] | None) -> bool:
    """Return whether the network's time goes to calls and not to arithmetic, so that the CPU's compiled code should win.

    A user's own extractor may be of any size, so it counts as large.
    """
    options = dictionary("policy_kwargs", policy_kwargs)
    parts = leaves(observation_space).values()
    if options.get("features_extractor_class", FlattenExtractor) not in (FlattenExtractor, CombinedExtractor):
        return False
    if any(map(is_large_image, parts)) or sum(math.prod(part.shape or ()) for part in parts) >= _WIDE_INPUT:
        return False
    widths = [options.get(name) for name in ("lstm_hidden_size", "encoder_size", "net_arch")]
    widths.append(dictionary("memory_kwargs", options.get("memory_kwargs")).get("hidden_size"))
    return _widest(widths) < _WIDE_LAYER


def _widest(widths: Any) -> float:
    """Return the largest number in nested lists and dicts. The policy names anything else as an error."""
    if isinstance(widths, dict):
        widths = list(widths.values())
    if isinstance(widths, list | tuple):
        return max(map(_widest, widths), default=0)
    return float(widths) if NUMBER_TEXT.fullmatch(str(widths)) else 0
