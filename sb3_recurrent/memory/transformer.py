"""A transformer over the last `window` steps, whose cache of keys and values is its state."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sb3_recurrent.checks import choice, count
from sb3_recurrent.kernels.layers import Backward, Layer, Layers, Pass, chain, residual
from sb3_recurrent.memory.attention import WindowAttention
from sb3_recurrent.memory.base import Lengths, Memory, State, check_lengths
from sb3_recurrent.memory.stacked import INITS, checked_size
from sb3_recurrent.memory.windows import Strips
from sb3_recurrent.sequences import step_numbers, take, to_device
from sb3_recurrent.stock import require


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
        y, projections, n_filled = self._attend(x, state, lengths)
        caches = [self._layer(i).attention.final_cache(own, state[0][i], lengths) for i, own in enumerate(projections)]
        return y, (torch.stack(caches), take(n_filled, lengths.cumsum() - 1).unsqueeze(0))

    def _unroll_outputs(self, x: Tensor, state: State, lengths: np.ndarray) -> Tensor:
        return self._attend(x, state, lengths)[0]

    def _attend(self, x: Tensor, state: State, lengths: np.ndarray) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return the outputs, each layer's projections, and the slots in use at each step."""
        check_lengths(lengths, len(x))
        x, n_filled, projections = self.embedding(x), self._slots_in_use(state, lengths), []
        for index in range(self.n_layers):
            layer = self._layer(index)
            projections.append(layer.project(x))
            x = layer(x, layer.attention.unroll(projections[-1], state[0][index], n_filled, lengths))
        return _normalized(x), projections, n_filled

    def _compiled(self, layers: Layers, first_part: int) -> Layer:
        dense, normalized, stack = layers.dense, layers.layer_norm(self.hidden_size), []
        for index in range(self.n_layers):
            layer = self._layer(index)
            require(type(layer) is _Layer and type(layer.attention) is WindowAttention)
            require(layer.attention.window == self.window)
            attention = layer.attention.compiled(layers, self.hidden_size, first_part, index, strips_key=self)
            stack.append(residual(normalized, dense(layer.attention_input), attention, dense(layer.attention_output)))
            stack.append(residual(normalized, dense(layer.network_input), layers.silu(), dense(layer.network_output)))
        body, one_more = chain(dense(self.embedding), *stack, normalized), np.arange(1, self.window + 1, dtype=np.int64)

        def forward(x: np.ndarray, run: Pass) -> tuple[np.ndarray, Backward]:
            if run.rollout:
                if self not in run.rollout.kept:
                    run.rollout.kept[self] = Strips(run.rollout.n_envs)
                run.next_state[first_part] = run.rollout.kept[self].advance(run.state[first_part])
                run.next_state[first_part + 1] = one_more.take(run.state[first_part + 1], mode="clip")
            return body(x, run)

        return forward

    def _cache_parts(self) -> list[int]:
        return [0]

    def rewound(self, state: State, length: Tensor, kept: Tensor) -> State:
        """Drop entries from the middle. The oldest are the episode's first, which may hold a cue, and the newest its last."""
        cache, n_filled = state
        n_before, n_after = length.clamp(max=self.window), kept.clamp(max=self.window)
        ages = torch.arange(self.window - 1, -1, -1, device=cache.device)
        source_ages = torch.where(2 * ages < n_after, ages, ages + n_before - n_after).clamp(max=self.window - 1)
        cache = cache.index_select(2, self.window - 1 - source_ages) * (ages < n_after).unsqueeze(1)
        return cache, n_after.expand_as(n_filled)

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
