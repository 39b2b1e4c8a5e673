"""sb3-contrib's padded batches, and its buffer classes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.recurrent.buffers import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from sb3_contrib.common.recurrent.type_aliases import RecurrentDictRolloutBufferSamples, RecurrentRolloutBufferSamples
from torch import Tensor

from sb3_recurrent.batches import SequenceBatch, map_parts
from sb3_recurrent.sequences import pad

STOCK_BUFFERS = (RecurrentRolloutBuffer, RecurrentDictRolloutBuffer)
"""Scripts assign these to a model, to change `n_steps` or `n_envs`."""


class ContribBuffer:
    """A mixin of our rollout buffer. It has no state of its own."""

    # The stored states `[T, layers, E, size]`.
    hidden_states_pi = property(lambda self: self._states.as_array(0, 0))
    cell_states_pi = property(lambda self: self._states.as_array(0, 1))
    hidden_states_vf = property(lambda self: self._states.as_array(-1, 0))
    cell_states_vf = property(lambda self: self._states.as_array(-1, 1))

    def get(self: Any, batch_size: int | None = None) -> Iterator[Any]:
        """Serve one epoch in sb3-contrib's form, for code written for it: padded rows, with a `mask` of the real steps."""
        return map(in_contrib_layout, self.minibatches(batch_size))


RecurrentRolloutBuffer.register(ContribBuffer)  # For `isinstance`, which copies of sb3-contrib's `collect_rollouts` assert.


def in_contrib_layout(batch: SequenceBatch) -> Any:
    """Return a rollout's batch as sb3-contrib's samples: `[B * T, ...]`, each sequence padded with zeros to the longest."""
    fields = {"episode_starts": torch.zeros_like(batch.returns)} | batch.fields | {"mask": torch.ones_like(batch.returns)}
    kind = RecurrentDictRolloutBufferSamples if isinstance(batch.observations, dict) else RecurrentRolloutBufferSamples
    padded = partial(padded_rows, lengths=batch.lengths)
    padded_fields = {name: map_parts(padded, fields[name]) for name in kind._fields if name != "lstm_states"}
    return kind(**padded_fields, lstm_states=batch.states)  # type: ignore[arg-type]


def padded_rows(steps: Tensor, lengths: np.ndarray) -> Tensor:
    return pad(steps, lengths).transpose(0, 1).flatten(0, 1)
