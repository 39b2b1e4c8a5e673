"""Causal attention over a sliding window, with relative positions."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.kernels.autograd import run_kernel
from sb3_recurrent.kernels.layers import Backward, Layer, Layers, Pass
from sb3_recurrent.memory.windows import final_entries, group_blocks
from sb3_recurrent.sequences import pack, take
from sb3_recurrent.stock import require, weight_view

_SLOW_SHARE = 1 / 3
_LONGEST_FAST_TIME_CONSTANT = 8


class WindowAttention(nn.Module):
    """Each step attends to itself and the `window - 1` steps before it. With `a` the age of an entry `(k, v)`:

        weight = softmax(q . (k + K[a]) / sqrt(head_size) + bias[a])
        output = sum(weight * (v + V[a]))

    `K` and `V` are those of Shaw et al. (2018). Like the cache `[B, window, 2 H]`, they are indexed by slot: the oldest
    entry first, the step's own last. A step is given as its query, key and value side by side (`projected`, `3 H` wide),
    with the number of slots in use, its own included (`n_filled`).
    """

    def __init__(self, hidden_size: int, n_heads: int, window: int, init: str) -> None:
        super().__init__()
        self.n_heads, self.window, head_size = n_heads, window, hidden_size // n_heads
        self.slot_keys = nn.Parameter(torch.empty(n_heads, head_size, window))
        self.slot_values = nn.Parameter(torch.empty(n_heads, head_size, window))
        self.slot_biases = nn.Parameter(torch.empty(n_heads, 1, window))
        if not self.slot_biases.is_meta:  # Arithmetic there would import `torch._dynamo`.
            self._initialise(n_slow=math.ceil(_SLOW_SHARE * n_heads) if init == "long" else 0)

    @torch.no_grad()
    def _initialise(self, n_slow: int) -> None:
        """Fast heads start out looking one to a few steps back. Slow ones look at the whole window alike."""
        self.slot_keys.normal_().mul_(0.5)
        self.slot_values.normal_().mul_(0.5)
        fast_rates = torch.logspace(0, -1, self.n_heads - n_slow, base=_LONGEST_FAST_TIME_CONSTANT)
        rates = functional.pad(fast_rates, (n_slow, 0))
        self.slot_biases.copy_(rates[:, None, None] * torch.arange(1 - self.window, 1))

    def step(self, projected: Tensor, cache: Tensor, n_filled: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output for one step of each sequence, and the new cache."""
        query, entry = _split(projected)
        cache = torch.cat([cache[:, 1:], entry.unsqueeze(1)], dim=1)
        query = self._scaled_heads(query)
        keys, values = cache.unflatten(2, (2, self.n_heads, -1)).unbind(2)
        matches = (keys * query.unsqueeze(1)).sum(3).permute(2, 0, 1)
        weights = self._weights(query.transpose(0, 1), matches, n_filled)
        output = (weights.permute(1, 2, 0).unsqueeze(3) * values).sum(1) + (weights @ self.slot_values.mT).transpose(0, 1)
        return output.flatten(1), cache

    def unroll(self, projected: Tensor, cache: Tensor, n_filled: Tensor, lengths: np.ndarray) -> Tensor:
        """Return the outputs for the real steps of whole sequences, by the compiled kernel where it applies."""
        n_steps, hidden_size = int(lengths.sum()), projected.shape[-1] // 3
        # Anything unusual is left to torch, which broadcasts it or refuses it.
        is_usual = (
            is_cpu_array(projected, (n_steps, 3 * hidden_size))
            and is_cpu_array(cache, (len(lengths), self.window, 2 * hidden_size))
            and is_cpu_array(n_filled, (n_steps,), torch.int64)
            and self.fits_kernel(hidden_size)
        )
        if is_usual and (kernel := load_compiled("attention")):
            return run_kernel(kernel, pack(lengths), (cache, projected, n_filled, *self.tables()), n_outputs=1)[0]
        queries, entries = _split(projected)
        table = torch.cat([cache.flatten(0, 1), entries])
        groups, positions = group_blocks(lengths, self.window)
        outputs = [
            self._attend(_look_up(queries, steps), _look_up(table, rows), _look_up(n_filled, steps)) for steps, rows in groups
        ]
        return take(torch.cat(outputs), positions)

    def compiled(self, layers: Layers, hidden_size: int, first_part: int, depth: int, strips_key: object) -> Layer:
        """Return the layer that attends over the cache in `first_part` of the state, at this `depth`.

        A single step has a kernel of its own. That for sequences copies the cache and computes a block of steps at once, which
        would make a rollout of `auto` take a fifth longer.
        """
        require(self.fits_kernel(hidden_size))
        weights, window = self.tables(), self.window
        tables = [weight_view(weight, -1, -1, window) for weight in weights]
        kernel = layers.kernel("attention")

        def forward(projected: np.ndarray, run: Pass) -> tuple[np.ndarray, Backward]:
            if run.rollout:
                strips, (n_filled,) = run.rollout.kept[strips_key], run.next_state[first_part + 1]
                return kernel.attend(projected, strips.strip[depth], strips.end, n_filled, *tables), np.asarray
            cache, (before,) = np.ascontiguousarray(run.state[first_part][depth]), run.state[first_part + 1]
            inputs = cache, projected, np.minimum(run.counted_on(before.clip(0, window)) + 1, window), *tables
            y, *saved = kernel.forward(*run.packing, *inputs)

            def backward(dy: np.ndarray) -> np.ndarray:
                _, d_projected, _, *gradients = kernel.backward(*run.packing, False, *inputs, *saved, dy)
                run.note(weights, gradients)
                return d_projected

            return y, backward

        return forward

    def final_cache(self, projected: Tensor, cache: Tensor, lengths: np.ndarray) -> Tensor:
        """Return each sequence's cache after its last step."""
        return _look_up(torch.cat([cache.flatten(0, 1), _split(projected)[1]]), final_entries(lengths, self.window))

    def tables(self) -> list[Tensor]:
        """Return the weights, in the order that the kernels take them."""
        return [self.slot_keys, self.slot_values, self.slot_biases]

    def fits_kernel(self, hidden_size: int) -> bool:
        """Return whether the weights are float32 on the CPU, and have the shapes that go with `hidden_size`."""
        head_size, n_spare = divmod(hidden_size, self.n_heads)
        shapes = [(self.n_heads, size, self.window) for size in (head_size, head_size, 1)]
        return n_spare == 0 and min(shapes[0]) > 0 and all(map(is_cpu_array, self.tables(), shapes))

    def _attend(self, queries: Tensor, entries: Tensor, n_filled: Tensor) -> Tensor:
        """Return outputs `[B * T, H]` for blocks of consecutive steps `[B, T, H]`, from entries `[B, window - 1 + T, 2 H]`."""
        queries = self._scaled_heads(queries).permute(2, 0, 1, 3).contiguous()
        keys, values = entries.unflatten(2, (2, self.n_heads, -1)).permute(2, 3, 0, 1, 4).contiguous().unbind()
        weights = self._weights(queries.flatten(1, 2), _to_slots(queries @ keys.mT).flatten(1, 2), n_filled.flatten())
        by_entry = _from_slots(weights.unflatten(1, n_filled.shape)) @ values
        return (by_entry.flatten(1, 2) + weights @ self.slot_values.mT).transpose(0, 1).flatten(1)

    def _scaled_heads(self, queries: Tensor) -> Tensor:
        return queries.unflatten(-1, (self.n_heads, -1)) * self.slot_keys.shape[1] ** -0.5

    def _weights(self, queries: Tensor, matches: Tensor, n_filled: Tensor) -> Tensor:
        """Return the attention weights `[heads, N, window]`.

        They come from queries `[heads, N, head_size]` and their products with the keys in their windows.
        """
        scores = torch.baddbmm(self.slot_biases, queries, self.slot_keys) + matches
        is_empty = torch.arange(self.window, 0, -1, device=n_filled.device) > n_filled.unsqueeze(1)
        return scores.masked_fill(is_empty, -math.inf).softmax(2)


def is_cpu_array(tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> bool:
    return tensor is not None and tensor.shape == shape and tensor.dtype == dtype and tensor.is_cpu


def _split(projected: Tensor) -> tuple[Tensor, Tensor]:
    """Split into queries and entries."""
    hidden_size = projected.shape[-1] // 3
    return projected[..., :hidden_size], projected[..., hidden_size:]


def _look_up(table: Tensor, rows: np.ndarray) -> Tensor:
    return take(table, rows.ravel()).unflatten(0, rows.shape)


def _to_slots(by_entry: Tensor) -> Tensor:
    """Return each step's own window, `[..., T, window]`, out of `[..., T, window - 1 + T]`.

    Reading the same numbers in rows that are one longer shifts every row by one more than the last:

        a b c . .        a b c
        . d e f .   ->   d e f
        . . g h i        g h i
    """
    n_steps, n_entries = by_entry.shape[-2:]
    return by_entry.flatten(-2).unfold(-1, n_entries - n_steps + 1, n_entries + 1)


def _from_slots(by_slot: Tensor) -> Tensor:
    """Invert `_to_slots`, with zeros outside the windows."""
    n_steps = by_slot.shape[-2]
    return functional.pad(by_slot, (0, n_steps)).flatten(-2)[..., :-n_steps].unflatten(-1, (n_steps, -1))
