"""An extractor for lists of things, whose order means nothing."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import count
from sb3_recurrent.envs.nested import lists_in
from sb3_recurrent.policies.extractors import extractor_of_others

_N_HEADS = 2
_FAR_BELOW = -1e9  # The score of an empty place. It is finite, so that an empty list gives no NaN.


class SetExtractor(BaseFeaturesExtractor):
    """Encodes `Sequence` observations, whatever their order and padding. A policy takes it by itself if there is a list.

    One small network reads each thing. The features are the largest of its outputs, two weighted means whose weights it learns
    (attention), and the logarithm of the list's length.

    In a Dict each list has an encoder of its own. The other keys are read as by SB3's `CombinedExtractor`, and the network
    sees their features beside each thing, so that it can tell which is near to the agent. A grid beside a list is
    flattened, and stacked frames make a list a plain array.

    An extractor gets a list as a Box of `max_entities` rows: a 1 and then the thing's numbers, with categories one-hot, or all
    0 for an empty place.

    Args:
        features_dim: The width of that network.
        normalized_image: As in `CombinedExtractor`, for images among the other keys.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = 32, normalized_image: bool = False) -> None:
        size, lists = count("features_dim", features_dim), lists_in(observation_space)
        if not lists and not isinstance(observation_space, spaces.Dict):  # In a Dict, only the critic may have a list.
            raise ValueError(f"`SetExtractor` reads a `Sequence`, but got {observation_space}.")
        require_capacity(16 * 4 * size**2, torch.device("cpu"), "An encoder's weights", "Lower `features_dim`.")
        others = extractor_of_others(observation_space, lists, normalized_image)
        n_others = 0 if others is None else others.features_dim
        super().__init__(observation_space, ((1 + _N_HEADS) * size + 1) * len(lists) + n_others)
        self._list_keys, self.others = list(lists), others
        self.encoders = nn.ModuleList(_SetEncoder(part.shape[1] - 1, n_others, size) for part in lists.values())

    def forward(self, observations: Any) -> Tensor:
        if isinstance(observations, Tensor):
            return self.encoders[0](observations, None)
        context = None if self.others is None else self.others(observations)
        encoded = [encoder(observations[key], context) for key, encoder in zip(self._list_keys, self.encoders, strict=True)]
        return torch.cat(encoded if context is None else [*encoded, context], dim=1)


class _SetEncoder(nn.Module):
    def __init__(self, n_inputs: int, n_others: int, size: int) -> None:
        super().__init__()
        self.of_thing = nn.Linear(n_inputs, size)
        self.of_context = nn.Linear(n_others, size, bias=False) if n_others else None
        self.hidden = nn.Sequential(nn.SiLU(), nn.Linear(size, size), nn.ReLU())
        self.scores = nn.Linear(size, _N_HEADS, bias=False)

    def forward(self, rows: Tensor, context: Tensor | None) -> Tensor:
        """Encode `rows` `[N, places, 1 + F]`, whose first column says where there is a thing."""
        if not torch.compiler.is_exporting():  # Most places are empty in the whole batch. An exported graph has fixed sizes.
            is_used = rows[:, :, 0].any(0)
            is_used[0] = True
            rows = rows[:, is_used]
        is_present = rows[:, :, :1]
        inputs = self.of_thing(rows[:, :, 1:])
        if self.of_context is not None:
            inputs = inputs + self.of_context(context).unsqueeze(1)
        things = self.hidden(inputs) * is_present  # None is below 0, so an empty place is never the largest.
        weights = torch.where(is_present > 0, 4 * self.scores(things), _FAR_BELOW).softmax(1)
        means = (weights.transpose(1, 2) @ things).flatten(1)
        return torch.cat([things.max(1).values, means, is_present.sum(1).log1p()], 1)
