"""Index arithmetic for sequences: cut, shuffle, pack, pad.

A sequence is a run of one environment's steps with no memory reset inside. Three of them, of lengths 3, 1 and 2:

    real steps [N]    a0 a1 a2 b0 c0 c1
    packed [N]        a0 c0 b0 | a1 c1 | a2        time-major, longest first, no padding
    padded [T, B]     a0 b0 c0
                      a1 .  c1
                      a2 .  .
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Sequences(NamedTuple):
    """Where `B` sequences lie in a `[T, E]` rollout: each one's environment, first step and length."""

    envs: np.ndarray
    steps: np.ndarray
    lengths: np.ndarray

    def select(self, which: np.ndarray | slice) -> "Sequences":
        return Sequences(self.envs[which], self.steps[which], self.lengths[which])

    def rows(self, n_envs: int) -> np.ndarray:
        """Return the real steps, one sequence after another, as indices into the rollout flattened to `[T * E]`."""
        return (self.steps * n_envs + self.envs).repeat(self.lengths) + step_numbers(self.lengths) * n_envs


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Return where each sequence begins among the real steps."""
    return lengths.cumsum() - lengths


def step_numbers(lengths: np.ndarray) -> np.ndarray:
    """Return each real step's position in its own sequence: lengths `[3, 1, 2]` give `[0, 1, 2, 0, 0, 1]`."""
    begins = offsets(lengths).repeat(lengths)
    return np.arange(len(begins)) - begins


def _gaps(firsts: np.ndarray, end: int) -> np.ndarray:
    return np.concatenate([firsts[1:], [end]]) - firsts


def cut(resets: np.ndarray, max_length: int | None = None) -> Sequences:
    """Cut a rollout before every true entry of `resets` `[T, E]`, and after every `max_length` steps without one."""
    n_steps = len(resets)
    begins = resets.T.astype(bool, order="C")
    begins[:, 0] = True
    firsts = np.flatnonzero(begins)
    if max_length is not None and max_length < n_steps:
        firsts = np.flatnonzero(step_numbers(_gaps(firsts, begins.size)) % max_length == 0)
    return Sequences(firsts // n_steps, firsts % n_steps, _gaps(firsts, begins.size))


def split(sequences: Sequences, batch_size: int) -> list[Sequences]:
    """Divide into batches of `batch_size` real steps, in order. A sequence that straddles two batches is cut in two."""
    begins, total = offsets(sequences.lengths), sequences.lengths.sum()
    borders = np.arange(0, total, batch_size)
    firsts = np.union1d(begins, borders)
    parents = np.searchsorted(begins, firsts, side="right") - 1
    pieces = Sequences(sequences.envs[parents], (sequences.steps - begins)[parents] + firsts, _gaps(firsts, total))
    edges = [*np.searchsorted(firsts, borders), len(firsts)]
    return [pieces.select(slice(edges[batch], edges[batch + 1])) for batch in range(len(borders))]


def shuffle(sequences: Sequences, batch_size: int, rng: np.random.Generator) -> list[Sequences]:
    """Return one epoch's minibatches: every step once, `batch_size` at a time, and what is left over last."""
    if batch_size >= sequences.lengths.sum():
        return [sequences]  # Within one batch the order changes nothing.
    batches = split(sequences.select(rng.permutation(len(sequences.lengths))), batch_size)
    # Without a second shuffle, a long episode would be replayed from start to end in every epoch.
    n_full = sequences.lengths.sum() // batch_size
    return [batches[batch] for batch in rng.permutation(n_full)] + batches[n_full:]


class Packing(NamedTuple):
    """The packed layout."""

    order: np.ndarray
    """`[B]`: the sequences, longest first."""
    rows: np.ndarray
    """`[N]`: the real step at each packed position."""
    sizes: np.ndarray
    """`[T]`: how many sequences are still running at each time."""


def pack(lengths: np.ndarray) -> Packing:
    order = (-lengths).argsort(kind="stable")
    times = step_numbers(lengths)
    sizes = np.bincount(times)
    return Packing(order, invert(offsets(sizes)[times] + invert(order).repeat(lengths)), sizes)


def invert(permutation: np.ndarray) -> np.ndarray:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without making the host wait where that is safe.

    CUDA has read the array by the time the call returns. MPS may read it later, when it has been freed or overwritten.
    """
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    return tensor if tensor.device == device else tensor.to(device, non_blocking=device.type == "cuda")


def take(tensor: Tensor, indices: np.ndarray, axis: int = 0) -> Tensor:
    """Return `tensor` at `indices` along `axis`."""
    return tensor.index_select(axis, torch.from_numpy(indices) if tensor.is_cpu else to_device(indices, tensor.device))


def padding_mask(lengths: np.ndarray) -> np.ndarray:
    """Return a mask `[T, B]` that is true at real steps."""
    return np.arange(lengths.max())[:, None] < lengths


def pad(x: Tensor, lengths: np.ndarray) -> Tensor:
    """Return real steps `[N, ...]` as `[T, B, ...]`, with zeros after each sequence's end."""
    rows = np.where(padding_mask(lengths), offsets(lengths) + np.arange(lengths.max())[:, None], len(x))
    return take(torch.cat([x, torch.zeros_like(x[:1])]), rows.ravel()).unflatten(0, rows.shape)


def unpad(padded: Tensor, lengths: np.ndarray) -> Tensor:
    """Return the real steps `[N, ...]` of `[T, B, ...]`: the inverse of `pad`."""
    columns = np.repeat(np.arange(len(lengths)), lengths)
    return take(padded.flatten(0, 1), step_numbers(lengths) * len(lengths) + columns)


class Group(NamedTuple):
    """Some of a batch's sequences, and their real steps."""

    members: np.ndarray
    rows: np.ndarray


def group_by_length(lengths: np.ndarray) -> list[Group]:
    """Gather sequences of like length into few groups, none of which padding more than doubles."""
    groups = []
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        padded_steps = lengths[waiting[0]] * np.arange(1, len(waiting) + 1)
        members, waiting = np.split(waiting, [np.count_nonzero(padded_steps <= 2 * lengths[waiting].cumsum())])
        groups.append(Group(members, np.repeat(offsets(lengths)[members], lengths[members]) + step_numbers(lengths[members])))
    return groups
