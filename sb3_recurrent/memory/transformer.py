"""A transformer over the last `window` steps, whose cache of keys and values is its state."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sb3_recurrent.checks import choice, count
from sb3_recurrent.memory.attention import Lane, WindowAttention, attend_over_sequences
from sb3_recurrent.memory.base import Lengths, Memory, State, check_lengths
from sb3_recurrent.memory.stacked import INITS, checked_size
from sb3_recurrent.sequences import step_numbers, take, to_device


class TransformerMemory(Memory):
    """Layers of causal attention, each of which sees a step and the `window - 1` steps before it.

    The state is `(cache, n_filled)`: keys and values `[n_layers, B, window, 2 * hidden_size]`, the newest last, and how many
    slots are in use, `[1, B]`. The other slots count for nothing. They hold zeros, except in the course of a rollout.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int = 256,
        n_layers: int = 1,
        init: str = "long",
        window: int = 64,
        n_heads: int = 4,
    ) -> None:
        super().__init__()
        # One unit would normalise to a constant.
        self.output_size = self.hidden_size = checked_size("hidden_size", hidden_size, low=2)
        self.n_layers, self.init = checked_size("n_layers", n_layers), choice("init", init, INITS)
        self.window, self.n_heads = checked_size("window", window), count("n_heads", n_heads)
        if self.hidden_size % self.n_heads:
            raise ValueError(f"`hidden_size={hidden_size}` must be a multiple of `n_heads={n_heads}`. Change one of them.")
        self.embedding = nn.Linear(input_size, self.hidden_size)
        self.layers = nn.ModuleList(_Layer(self.hidden_size, self.n_heads, self.window, init) for _ in range(self.n_layers))

    def initial_state(self, batch_size: int) -> State:
        cache = self.embedding.weight.new_zeros(self.n_layers, batch_size, self.window, 2 * self.hidden_size)
        return cache, cache.new_zeros(1, batch_size, dtype=torch.int64)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        n_filled = (state[1] + 1).clamp(max=self.window)
        x, caches = self.embedding(x), []
        for index in range(self.n_layers):
            layer = self._layer(index)
            attended, cache = layer.attention.step(layer.project(x), state[0][index], n_filled[0])
            x = layer(x, attended)
            caches.append(cache)
        return _normalized(x), (torch.stack(caches), n_filled)

    def unroll(self, x: Tensor, state: State, lengths: Lengths) -> tuple[Tensor, State]:
        lengths = np.asarray(lengths, dtype=np.int64)
        (y,), lanes = _unroll([self], [x], [state], lengths)
        caches = [lane.attention.final_cache(lane.projected, lane.cache, lengths) for (lane,) in lanes]
        return y, (torch.stack(caches), take(lanes[0][0].n_filled, lengths.cumsum() - 1).unsqueeze(0))

    @classmethod
    def unroll_many(
        cls, memories: Sequence[Memory], inputs: Sequence[Tensor], states: Sequence[State], lengths: np.ndarray
    ) -> list[Tensor]:
        return _unroll(cast(Sequence[TransformerMemory], memories), inputs, states, lengths)[0]

    def record(self, state: State) -> State:
        """Return only the cache's newest entry, with `n_filled`. The older entries were each the newest at an earlier step."""
        cache, n_filled = state
        return cache[:, :, -1], n_filled

    def restore(self, first: State, records: State, steps: np.ndarray, columns: np.ndarray) -> State:
        (first_cache, _), (entries, all_filled) = first, records
        n_envs, device = first_cache.shape[1], entries.device
        n_filled = take(all_filled, steps * n_envs + columns, axis=1)
        if all(part.is_cpu and part.dtype == torch.float32 and not part.requires_grad for part in (first_cache, entries)):
            cache = _copy_slots_in_use(first_cache.numpy(), entries.numpy(), steps, columns, n_filled[0].numpy())
            return cache, n_filled

        # For each slot, the step whose record holds it. What is older than the records is still in the first cache.
        recorded_at = steps[:, None] + np.arange(1 - self.window, 1)
        cache = take(entries, (recorded_at.clip(min=0) * n_envs + columns[:, None]).ravel(), axis=1)
        older = np.flatnonzero(recorded_at < 0)
        first_slots = ((columns[:, None] + 1) * self.window - 1 + recorded_at).ravel()[older]
        cache.index_copy_(1, to_device(older, device), take(first_cache.flatten(1, 2), first_slots, axis=1))
        is_before_reset = torch.arange(self.window, 0, -1, device=device) > n_filled.unsqueeze(2)
        return cache.unflatten(1, recorded_at.shape).masked_fill_(is_before_reset.unsqueeze(3), 0), n_filled

    def _layer(self, index: int) -> "_Layer":
        return cast(_Layer, self.layers[index])

    def _slots_in_use(self, state: State, lengths: np.ndarray) -> Tensor:
        """Return `n_filled` at each real step, clamped, after checking the cache's shape.

        The kernel trusts both, yet a state may come from the user.
        """
        cache, (n_filled,) = state
        if cache.shape != (shape := (self.n_layers, len(lengths), self.window, 2 * self.hidden_size)):
            raise ValueError(f"The cache must have the shape {shape}, as from `initial_state`; got {tuple(cache.shape)}.")
        before = take(n_filled.clamp(0, self.window), np.repeat(np.arange(len(lengths)), lengths))
        return (before + to_device(step_numbers(lengths) + 1, cache.device)).clamp(max=self.window)


class _Layer(nn.Module):
    """Attention and then a small network, each of which reads a normalised copy of `x` and adds to `x`."""

    def __init__(self, hidden_size: int, n_heads: int, window: int, init: str) -> None:
        super().__init__()
        self.attention_input = nn.Linear(hidden_size, 3 * hidden_size)
        self.attention = WindowAttention(hidden_size, n_heads, window, init)
        self.attention_output = nn.Linear(hidden_size, hidden_size)
        self.network_input, self.network_output = nn.Linear(hidden_size, hidden_size), nn.Linear(hidden_size, hidden_size)

    def project(self, x: Tensor) -> Tensor:
        """Return queries, keys and values, side by side."""
        return self.attention_input(_normalized(x))

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.attention_output(attended)
        return x + self.network_output(functional.silu(self.network_input(_normalized(x))))


def _unroll(
    memories: Sequence[TransformerMemory], inputs: Sequence[Tensor], states: Sequence[State], lengths: np.ndarray
) -> tuple[list[Tensor], list[list[Lane]]]:
    """Return each memory's outputs, and layer by layer what their attention read. One call attends for all the memories."""
    for x in inputs:
        check_lengths(lengths, len(x))
    streams = [memory.embedding(x) for memory, x in zip(memories, inputs, strict=True)]
    slots_in_use = [memory._slots_in_use(state, lengths) for memory, state in zip(memories, states, strict=True)]
    lanes_by_layer = []
    for index in range(memories[0].n_layers):
        layers = [memory._layer(index) for memory in memories]
        lanes = [
            Lane(layer.attention, layer.project(x), cache[index], n_filled)
            for layer, x, (cache, _), n_filled in zip(layers, streams, states, slots_in_use, strict=True)
        ]
        attended = attend_over_sequences(lanes, lengths)
        streams = [layer(x, update) for layer, x, update in zip(layers, streams, attended, strict=True)]
        lanes_by_layer.append(lanes)
    return [_normalized(x) for x in streams], lanes_by_layer


def _copy_slots_in_use(
    first_cache: np.ndarray, entries: np.ndarray, steps: np.ndarray, columns: np.ndarray, n_filled: np.ndarray
) -> Tensor:
    """Return the caches for `restore` on the CPU, where reading `n_filled` does not wait for a device."""
    n_layers, n_envs, window, width = first_cache.shape
    entries = entries.reshape(n_layers, -1, n_envs, width)
    cache = np.zeros((n_layers, len(steps), window, width), np.float32)
    for b in np.flatnonzero(n_filled > 0):
        n_used, end, column = min(int(n_filled[b]), window), steps[b] + 1, columns[b]
        n_recorded = min(n_used, end)
        cache[:, b, -n_recorded:] = entries[:, end - n_recorded : end, column]
        # The first cache's newest entry is also the first record.
        cache[:, b, -n_used:-n_recorded] = first_cache[:, column, n_recorded - n_used - 1 : -1]
    return torch.from_numpy(cache)


def _normalized(x: Tensor) -> Tensor:
    """Apply layer normalisation. It needs no gain or bias, as a linear layer always follows."""
    return functional.layer_norm(x, x.shape[-1:])
