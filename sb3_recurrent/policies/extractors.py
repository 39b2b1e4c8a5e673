"""Feature extractors: one dense layer, encoders of a time series, and SB3's `CombinedExtractor` for any Dict keys."""

from collections.abc import Collection
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import Tensor, nn

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import choice, count, warn_user
from sb3_recurrent.envs.paths import leaves
from sb3_recurrent.spaces.observations import SMALLEST_CNN_IMAGE

_N_HEADS = 4


class DenseExtractor(BaseFeaturesExtractor):
    """Flattens the observation and passes it through one layer with ReLU. Pass it as `features_extractor_class`.

    `net_arch` adds layers after the memory; this adds one before it. It suits wide, sparse observations, such as the
    one-hot code of a grid world's view.

    Args:
        features_dim: The width of the layer.
    """

    def __init__(self, observation_space: spaces.Space, features_dim: int = 64) -> None:
        if isinstance(observation_space, spaces.Dict):
            raise ValueError(
                f"`DenseExtractor` reads one array, but the observation has the parts {list(observation_space)}. Wrap the "
                "environment in `gymnasium.wrappers.FlattenObservation`."
            )
        super().__init__(observation_space, count("features_dim", features_dim))
        n_inputs = int(get_flattened_obs_dim(observation_space))
        require_capacity(16 * n_inputs * self.features_dim, torch.device("cpu"), "The layer", "Lower `features_dim`.")
        self.layer = nn.Linear(n_inputs, self.features_dim)

    def forward(self, observations: Tensor) -> Tensor:
        return self.layer(observations.flatten(1)).relu()


class _LstmEncoder(nn.Module):
    """An LSTM's output at the newest row."""

    def __init__(self, n_rows: int, n_features: int, size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(n_features, size, batch_first=True)

    def forward(self, windows: Tensor) -> Tensor:
        return self.lstm(windows)[0][:, -1]


class _AttentionEncoder(nn.Module):
    """The newest row attends to all rows. Only its output is wanted, so the cost is linear in the window's length."""

    def __init__(self, n_rows: int, n_features: int, size: int) -> None:
        super().__init__()
        self.embed = nn.Linear(n_features, size)
        self.positions = nn.Parameter(0.5 * torch.randn(n_rows, size))
        self.queries = nn.Linear(size, _N_HEADS * size)
        self.output = nn.Linear((1 + _N_HEADS) * size, size)

    def forward(self, windows: Tensor) -> Tensor:
        rows = (self.embed(windows) + self.positions).relu()
        newest, size = rows[:, -1], rows.shape[2]
        # The rows serve as keys and as values: a projection of either would only fold into `queries` or `output`.
        scores = self.queries(newest).unflatten(1, (_N_HEADS, size)) @ rows.transpose(1, 2) / size
        return self.output(torch.cat([newest, (scores.softmax(2) @ rows).flatten(1)], dim=1)).tanh()


class _ConvolutionEncoder(nn.Sequential):
    """Convolutions along time, each of which shortens the window to a quarter, then a linear layer over the rows left."""

    def __init__(self, n_rows: int, n_features: int, size: int) -> None:
        layers: list[nn.Module] = []
        while not layers or n_rows > 4:
            layers += [nn.Conv1d(n_features, size, kernel_size=7, stride=4, padding=3), nn.ReLU()]
            n_rows, n_features = (n_rows + 3) // 4, size
        super().__init__(*layers, nn.Flatten(), nn.Linear(n_rows * size, size), nn.Tanh())

    def forward(self, windows: Tensor) -> Tensor:
        return super().forward(windows.transpose(1, 2))


_ENCODERS = {"lstm": _LstmEncoder, "attention": _AttentionEncoder, "convolution": _ConvolutionEncoder}


class WindowExtractor(BaseFeaturesExtractor):
    """Encodes `(time, features)` observations, oldest row first. Pass it as `features_extractor_class`.

    In a Dict, each two-dimensional Box is a window with an encoder of its own. The other keys are read as by SB3's
    `CombinedExtractor`.

    Args:
        encoder: `"convolution"`, `"attention"` or `"lstm"`.
        features_dim: The width of each window's encoding.
        normalized_image: As in `CombinedExtractor`, for images among the other keys.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        encoder: str = "convolution",
        features_dim: int = 32,
        normalized_image: bool = False,
    ) -> None:
        kind, size = _ENCODERS[choice("encoder", encoder, _ENCODERS)], count("features_dim", features_dim)
        require_capacity(16 * 4 * size**2, torch.device("cpu"), "An encoder's weights", "Lower `features_dim`.")
        parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else {"": observation_space}
        shapes = {key: part.shape for key, part in parts.items() if isinstance(part, spaces.Box) and len(part.shape) == 2}
        if not shapes:
            problem = f"`WindowExtractor` reads Boxes of shape (time, features), and {observation_space} has none."
            if not isinstance(observation_space, spaces.Dict):
                raise ValueError(f"{problem} Give a single series the shape (time, 1).")
            # No error, since with `critic_only_keys` the critic may be the only one to see a window.
            warn_user(problem)
        others = extractor_of_others(observation_space, shapes, normalized_image)
        super().__init__(observation_space, size * len(shapes) + (0 if others is None else others.features_dim))
        self._window_keys, self.others = list(shapes), others
        self.encoders = nn.ModuleList(kind(n_rows, n_features, size) for n_rows, n_features in shapes.values())

    def forward(self, observations: Any) -> Tensor:
        if isinstance(observations, Tensor):
            return self.encoders[0](observations)
        encoded = [encoder(observations[key]) for key, encoder in zip(self._window_keys, self.encoders, strict=True)]
        return torch.cat(encoded if self.others is None else [*encoded, self.others(observations)], dim=1)


class _NumberedExtractor(CombinedExtractor):
    """Names each key's module by its position, since torch refuses some keys as names, such as `joint.pos` or `type`."""

    def __init__(self, space: spaces.Dict, **kwargs: Any) -> None:
        super().__init__(spaces.Dict([(str(index), part) for index, part in enumerate(space.values())]), **kwargs)
        self._keys = list(space)

    def forward(self, observations: dict[str, Tensor]) -> Tensor:
        return super().forward({str(index): observations[key] for index, key in enumerate(self._keys)})


def extractor_of_others(space: spaces.Space, taken: Collection[str], normalized_image: bool) -> CombinedExtractor | None:
    """Return SB3's extractor for the parts that are not `taken`, if there are any. It flattens small images."""

    def shown(part: spaces.Space) -> spaces.Space:
        is_small = len(part.shape or ()) == 3 and sorted(part.shape or ())[1] < SMALLEST_CNN_IMAGE
        return spaces.flatten_space(part) if is_small else part

    others = spaces.Dict([(key, shown(part)) for key, part in leaves(space).items() if key not in taken])
    return extractor_for(CombinedExtractor, others)(others, normalized_image=normalized_image) if others.spaces else None


def extractor_for(extractor_class: Any, space: Any) -> Any:
    """Return `extractor_class`, or a class that does the same if that cannot take the space's keys."""
    if extractor_class is not CombinedExtractor:
        return extractor_class
    taken = dir(nn.ModuleDict())
    return _NumberedExtractor if any("." in key or key in taken for key in space) else extractor_class
