"""A small convolutional extractor for boards, maps and small images."""

from collections.abc import Iterable
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import count, flag, known_names
from sb3_recurrent.envs.lists import PaddedList
from sb3_recurrent.envs.nested import checked_keys
from sb3_recurrent.envs.paths import leaves
from sb3_recurrent.policies.extractors import extractor_of_others
from sb3_recurrent.spaces.grids import Grid
from sb3_recurrent.spaces.observations import is_large_image

_EMBEDDING_SIZE = 16
_MOST_CELLS = 256  # That the dense layer reads. A larger grid is first halved, as often as it takes.


class GridExtractor(BaseFeaturesExtractor):
    """Encodes grids of any type: `(height, width)`, or with channels first or last. Pass it as `features_extractor_class`.

    A convolution finds patterns of 3x3 cells. The features say which patterns occur anywhere, and through a dense layer where.
    Whole numbers within a range of 256 may name kinds of thing, so the convolution gets an embedding of them too.

    In a Dict each grid has an encoder of its own. Large images and the other keys are read as by SB3's `CombinedExtractor`.

    Args:
        features_dim: The width of the dense layer.
        n_filters: How many patterns the convolution finds. Each adds one feature.
        channels_last: Where the channels are. By default two equal sides are the board, or else the shorter end has them.
        keys: The keys that are grids, if not all that have two or three axes.
        normalized_image: As in `CombinedExtractor`: images come as they are, and not divided by 255.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        features_dim: int = 64,
        n_filters: int = 16,
        channels_last: bool | None = None,
        keys: Iterable[str] | None = None,
        normalized_image: bool = False,
    ) -> None:
        parts = leaves(observation_space)
        if keys is not None:  # With `critic_only_keys`, the actor may lack some.
            keys = [key for key in checked_keys("keys", keys) if key in parts]
        grids = grids_in(observation_space, channels_last, keys)
        sizes = count("features_dim", features_dim), count("n_filters", n_filters)
        others = extractor_of_others(observation_space, grids, normalized_image)
        super().__init__(observation_space, sum(sizes) * len(grids) + (0 if others is None else others.features_dim))
        self._grid_keys, self.others = list(grids), others
        self.encoders = nn.ModuleList(
            _GridEncoder(grid, *sizes, is_divided=is_image_space(parts[key]) and not normalized_image)
            for key, grid in grids.items()
        )

    def forward(self, observations: Any) -> Tensor:
        if isinstance(observations, Tensor):
            return self.encoders[0](observations)
        encoded = [encoder(observations[key]) for key, encoder in zip(self._grid_keys, self.encoders, strict=True)]
        return torch.cat(encoded if self.others is None else [*encoded, self.others(observations)], dim=1)


def grids_in(space: spaces.Space, channels_last: bool | None = None, keys: Iterable[str] | None = None) -> dict[str, Grid]:
    """Return the parts of a flat space that `GridExtractor` reads as grids, with these of its arguments."""
    parts, is_dict = leaves(space), isinstance(space, spaces.Dict)
    channels_last = None if channels_last is None else flag("channels_last", channels_last)
    chosen = checked_keys("keys", keys) if is_dict else [""]
    known_names("key of a grid", chosen, parts)
    layouts = {key: None if isinstance(part, PaddedList) else Grid.of(part, channels_last) for key, part in parts.items()}
    for key in chosen:
        if layouts[key] is None:
            raise ValueError(f"`GridExtractor` reads arrays with two or three axes, but got {parts[key]}.")
    if keys is None and is_dict:
        chosen = [key for key, part in parts.items() if not is_large_image(part)]
    grids = {key: grid for key, grid in layouts.items() if grid and key in chosen}
    if channels_last and any(is_image_space(parts[key]) for key in grids):
        raise ValueError("SB3 moves the channels of uint8 images to the front by itself. Leave out `channels_last`.")
    return grids


class _GridEncoder(nn.Module):
    first_rows: Tensor
    """Where each channel's kinds begin in the embedding."""

    def __init__(self, grid: Grid, size: int, n_filters: int, is_divided: bool) -> None:
        super().__init__()
        self.grid, self.is_divided = grid, is_divided
        n_bytes = 16 * n_filters * (9 * (grid.n_channels + _EMBEDDING_SIZE + n_filters) + _MOST_CELLS * size)
        require_capacity(n_bytes, torch.device("cpu"), "A grid's encoder", "Lower `features_dim` or `n_filters`.")
        n_kinds = len(grid.kinds or ())
        width = min(grid.n_channels * n_kinds, _EMBEDDING_SIZE) if grid.has_kinds else 0
        self.embedding = nn.Embedding(grid.n_channels * n_kinds, width) if width else None
        self.register_buffer("first_rows", n_kinds * torch.arange(grid.n_channels), persistent=False)
        self.convolutions = nn.Sequential(nn.Conv2d(grid.n_channels + width, n_filters, 3, padding=1), nn.ReLU(inplace=True))
        n_rows, n_columns = grid.height, grid.width
        while n_rows * n_columns > _MOST_CELLS:
            self.convolutions.extend([nn.Conv2d(n_filters, n_filters, 3, stride=2, padding=1), nn.ReLU(inplace=True)])
            n_rows, n_columns = (n_rows + 1) // 2, (n_columns + 1) // 2
        self.dense = nn.Linear(n_rows * n_columns * n_filters, size)

    def forward(self, grids: Tensor) -> Tensor:
        cells = self._inputs(self.grid.with_channels_last(grids * 255 if self.is_divided else grids))
        patterns = self.convolutions(cells.permute(0, 3, 1, 2))  # The channels stay last in memory, which is faster.
        anywhere = nn.functional.max_pool2d(patterns, patterns.shape[2:]).flatten(1)
        return torch.cat([self.dense(patterns.permute(0, 2, 3, 1).flatten(1)).relu(), anywhere], 1)

    def _inputs(self, cells: Tensor) -> Tensor:
        kinds = self.grid.kinds
        if kinds is None:
            return cells
        values = cells / max(-kinds[0], kinds[-1], 1)
        if self.embedding is None:
            return values
        rows = (cells.round().long() - kinds[0]).clamp(0, len(kinds) - 1) + self.first_rows
        return torch.cat([values, self.embedding(rows).sum(3)], 3)
