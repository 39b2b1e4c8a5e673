"""Action masks, in sb3-contrib's convention: one truth value for each option of each discrete column."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from sb3_recurrent.envs.paths import flatten, leaves, unknown_paths
from sb3_recurrent.spaces.actions import ActionAdapter


def check_masks(adapter: ActionAdapter, masks: Any, n_envs: int, row_name: str = "environment") -> np.ndarray:
    """Return one mask for each environment, as `[E, options]`.

    Raise an error unless every discrete column has a legal option.
    """
    if not adapter.choices:
        raise ValueError(f"Got action masks, but the action space {adapter.space} has no discrete part.")
    rows = [_flat_mask(adapter, mask) for mask in _on_host(masks)]
    if len(rows) != n_envs:
        raise ValueError(f"Got {len(rows)} action masks for {n_envs} observations. Pass one mask for each {row_name}.")
    n_options = sum(adapter.choices)
    for index, row in enumerate(rows):
        if len(row) != n_options:
            raise ValueError(
                f"The action mask of {row_name} {index} has {len(row)} entries, but {adapter.space} needs {n_options}: "
                "one for each option of each discrete part, and two for each bit."
            )
    given = np.stack(rows)
    legal = given.astype(bool)
    if given.dtype != bool and (is_odd := legal != given).any():
        raise ValueError(
            f"The action mask of {row_name} {np.argwhere(is_odd)[0, 0]} holds {given[is_odd][0]}. It must hold True or 1 "
            "where an option is legal, else False or 0."
        )
    has_option = np.logical_or.reduceat(legal, adapter.first_options, axis=1)
    if not has_option.all():
        index, column = np.argwhere(~has_option)[0]
        where = f" for discrete part {column} of the action" if len(adapter.choices) > 1 else ""
        raise ValueError(
            f"{row_name.capitalize()} {index} has no legal action{where}. Leave one option open, or end the episode a "
            "step earlier."
        )
    return legal


def are_legal(adapter: ActionAdapter, actions: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return whether flat masks allow each of the network's actions, as `[N]`."""
    is_discrete = np.repeat([bool(part.choices) for part in adapter.parts.values()], adapter.widths)
    options = adapter.first_options + actions[:, is_discrete].astype(np.int64)
    return np.asarray(np.take_along_axis(masks, options, axis=1).all(axis=1))


def refuse_illegal(adapter: ActionAdapter, actions: Tensor, masks: Tensor | None) -> None:
    """Raise an error if a policy has chosen an action that its mask forbids, as only a user's own method can."""
    if masks is None:
        return
    is_legal = are_legal(adapter, _on_host(actions).reshape(len(masks), -1), _on_host(masks))
    if not is_legal.all():
        raise ValueError(
            f"In environment {is_legal.argmin()} the policy chose an action that the mask forbids. One of the policy's own "
            "methods takes the masks and does not apply them. Pass them on to the method that it overrides."
        )


def _on_host(masks: Any) -> Any:
    """Return masks of any form with each tensor in them as an array, since NumPy cannot read a GPU's."""
    if isinstance(masks, Tensor):
        return masks.detach().cpu().numpy()
    if isinstance(masks, Mapping):
        return {key: _on_host(piece) for key, piece in masks.items()}
    if isinstance(masks, list | tuple) and not (masks and isinstance(masks[0], int | np.bool_)):
        pieces = [_on_host(piece) for piece in masks]
        return pieces if isinstance(masks, list) else tuple(pieces)
    return masks


def _flat_mask(adapter: ActionAdapter, mask: Any) -> np.ndarray:
    """Return one environment's mask as a vector.

    It may come in pieces: an array for each column of a MultiDiscrete, or a mixed space's own form, in which a part
    that is left out or `None` is unrestricted.
    """
    if isinstance(mask, list) and any(piece is None for piece in mask):
        mask = tuple(mask)
    is_by_part = isinstance(mask, Mapping) or (isinstance(mask, tuple) and not all(map(np.isscalar, mask)))
    if not (adapter.is_mixed and is_by_part):
        if adapter.is_mixed and _may_have_been_sorted(adapter.space):
            keys = [key for key, part in adapter.parts.items() if part.choices]
            raise ValueError(
                "The masks of a Dict's parts are joined, but Gymnasium sorts a Dict's keys, so their order need not be the "
                f"one that was written. Give the masks in a dict, with the keys {keys}."
            )
        return _joined(mask, adapter.choices)
    if unknown := unknown_paths(adapter.space, mask):
        raise ValueError(f"The action mask has the parts {unknown}, but the action space has {list(adapter.parts)}.")
    given, pieces = flatten(adapter.space, mask), []
    for key, part in adapter.parts.items():
        n_options = sum(part.choices)
        piece = np.ones(n_options, bool) if given.get(key) is None else _joined(given[key], part.choices)
        if len(piece) != n_options:
            raise ValueError(f"The action mask's part {key!r} has {len(piece)} entries; {part.space} needs {n_options}.")
        pieces.append(piece)
    return np.concatenate(pieces)


def _may_have_been_sorted(space: spaces.Space) -> bool:
    """Return whether the space is or holds a Dict that has several discrete parts, with their keys in sorted order."""
    if isinstance(space, spaces.Tuple):
        return any(map(_may_have_been_sorted, space))
    if not isinstance(space, spaces.Dict):
        return False
    keys = [key for key, part in space.items() if not all(isinstance(it, spaces.Box) for it in leaves(part).values())]
    is_sorted = len(keys) > 1 and len(set(map(type, keys))) == 1 and keys == sorted(keys)
    return is_sorted or any(map(_may_have_been_sorted, space.values()))


def _joined(mask: Any, choices: list[int]) -> np.ndarray:
    if not (isinstance(mask, tuple | list) and len(mask) > 0 and np.ndim(mask[0]) > 0):
        return np.ravel(mask)
    pieces = [np.ravel(piece) for piece in mask]
    sizes = [len(piece) for piece in pieces]
    # The total alone would let pieces in the wrong order mask the wrong options. A single column may come as a board's rows.
    if len(choices) > 1 and not set(accumulate(sizes)) <= {0, *accumulate(choices)}:
        raise ValueError(f"The action mask's pieces have {sizes} entries, but the action's columns have {choices} options.")
    return np.concatenate(pieces)
