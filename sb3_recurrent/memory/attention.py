"""Causal attention over a sliding window, with relative positions."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_SLOW_SHARE = 1 / 3
_LONGEST_FAST_TIME_CONSTANT = 8


class WindowAttention(nn.Module):
    """Each step attends to itself and the `window - 1` steps before it. With `a` the age of an entry `(k, v)`:

        weight = softmax(q . (k + K[a]) / sqrt(head_size) + bias[a])
        output = sum(weight * (v + V[a]))

    `K` and `V` are those of Shaw et al. (2018). Tables are indexed by slot: the oldest entry first, the step's own last.
    """

    def __init__(self, hidden_size: int, n_heads: int, window: int, init: str) -> None:
        super().__init__()
        self.n_heads, self.window, head_size = n_heads, window, hidden_size // n_heads
        self.slot_keys = nn.Parameter(0.5 * torch.randn(n_heads, head_size, window))
        self.slot_values = nn.Parameter(0.5 * torch.randn(n_heads, window, head_size))
        # Fast heads start out looking one to a few steps back. Slow ones look at the whole window alike.
        n_slow = math.ceil(_SLOW_SHARE * n_heads) if init == "long" else 0
        fast_rates = torch.logspace(0, -1, n_heads - n_slow, base=_LONGEST_FAST_TIME_CONSTANT)
        rates = functional.pad(fast_rates, (n_slow, 0))
        self.slot_biases = nn.Parameter(rates[:, None, None] * torch.arange(1 - window, 1))

    def forward(self, queries: Tensor, entries: Tensor, n_filled: Tensor) -> Tensor:
        """Attend from `B` blocks of `T` consecutive steps, `[B, T, H]`.

        `entries` `[B, window - 1 + T, 2 H]` holds the keys and values of the steps before each block, and then of its own.
        `n_filled` `[B, T]` says how many slots of each step's window are in use.
        """
        queries = queries.unflatten(2, (self.n_heads, -1)).permute(2, 0, 1, 3)
        queries = queries.contiguous() * queries.shape[3] ** -0.5
        keys, values = entries.unflatten(2, (2, self.n_heads, -1)).permute(2, 3, 0, 1, 4).contiguous().unbind()
        blocks = queries.shape[1:3]

        by_slot = torch.baddbmm(self.slot_biases, queries.flatten(1, 2), self.slot_keys).unflatten(1, blocks)
        is_empty = torch.arange(self.window, 0, -1, device=n_filled.device) > n_filled.unsqueeze(2)
        scores = by_slot + _to_slots(queries @ keys.transpose(2, 3))
        weights = scores.masked_fill(is_empty, -math.inf).softmax(3)

        outputs = _from_slots(weights) @ values + (weights.flatten(1, 2) @ self.slot_values).unflatten(1, blocks)
        return outputs.permute(1, 2, 0, 3).flatten(2)


def _to_slots(by_entry: Tensor) -> Tensor:
    """Each step's own window, `[..., T, window]`, out of `[..., T, window - 1 + T]`.

    Reading the same numbers in rows that are one longer shifts every row by one more than the last:

        a b c . .        a b c
        . d e f .   ->   d e f
        . . g h i        g h i
    """
    n_steps, n_entries = by_entry.shape[-2:]
    if n_steps == 1:
        return by_entry
    return by_entry.flatten(-2).unfold(-1, n_entries - n_steps + 1, n_entries + 1)


def _from_slots(by_slot: Tensor) -> Tensor:
    """The inverse of `_to_slots`, with zeros outside the windows."""
    n_steps = by_slot.shape[-2]
    if n_steps == 1:
        return by_slot
    return functional.pad(by_slot, (0, n_steps)).flatten(-2)[..., :-n_steps].unflatten(-1, (n_steps, -1))
