"""What the policy takes and returns: states, batches of sequences, and its results for a step and for a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_recurrent.memory import State
from sb3_recurrent.sequences import pad, padding_mask
from sb3_recurrent.spaces.distributions import ActionDistribution

__all__ = ["PaddedBatch", "RNNStates", "SequenceBatch"]


class RNNStates(NamedTuple):
    """The actor's and the critic's memory states. A critic without a memory of its own repeats the actor's."""

    pi: State
    vf: State


def as_array(values: Tensor | np.ndarray) -> np.ndarray:
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def as_tensors(field: Any, device: torch.device) -> Any:
    """Return an array, or each array of a Dict observation, on the device. Apple's GPUs lack float64, and get float32."""

    def as_tensor(array: np.ndarray) -> Tensor:
        lacks_type = device.type == "mps" and array.dtype == np.float64
        return torch.as_tensor(array.astype(np.float32) if lacks_type else array, device=device)

    return map_parts(as_tensor, field)


def map_parts(function: Callable[[Any], Any], field: Any) -> Any:
    """Apply a function to an array, or to each array of a Dict observation."""
    return {key: function(part) for key, part in field.items()} if isinstance(field, dict) else function(field)


@dataclass(frozen=True)
class _Batch:
    fields: dict[str, Any]
    states: RNNStates
    """The state that each of the `B` sequences starts from."""

    def __post_init__(self) -> None:
        vars(self).update(self.fields)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The batch has no field `{name}`. Unlike sb3-contrib's it holds real steps only: pass it to "
            "`policy.evaluate_sequences(batch)`. For sb3-contrib's batches, call `rollout_buffer.get`."
        )


@dataclass(frozen=True)
class PaddedBatch(_Batch):
    """A batch whose fields are `[T, B, ...]`."""

    mask: Tensor
    """`[T, B]`: true at real steps."""


@dataclass(frozen=True)
class SequenceBatch(_Batch):
    """The real steps `[N, ...]` of `B` sequences, one sequence after another.

    Fields read as attributes. A rollout's are `observations`, `actions`, `old_values`, `old_log_prob`, `advantages`,
    `returns`, `episode_starts`, and whatever else was added to the buffer.
    """

    lengths: np.ndarray

    def padded(self) -> PaddedBatch:
        fields = {name: map_parts(lambda part: pad(part, self.lengths), field) for name, field in self.fields.items()}
        return PaddedBatch(fields, self.states, torch.as_tensor(padding_mask(self.lengths), device=self.states.pi[0].device))


class ReplayBatch(NamedTuple):
    """`N` transitions to learn from, and the sequences that the memory must read to reach them."""

    sequences: SequenceBatch
    rows: Tensor
    """`[R]`: the steps of `sequences` that a transition starts from or leads to. The others are only their context."""
    action_masks: Tensor | None
    """`[R, options]`."""
    before: Tensor
    after: Tensor
    """`[N]`: where among the `rows` each transition starts, and where it leads. One that terminates leads to its own start."""
    actions: Tensor
    rewards: Tensor
    is_terminal: Tensor
    goes_on: Tensor
    """Whether the next transition is the next step of the same episode."""


class Decision(NamedTuple):
    """What `act` returns, for one step of `E` environments."""

    actions: Tensor
    """`[E, A]`, with categories counted from 0 and continuous values unclipped."""
    values: Tensor
    """`[E, 1]`."""
    log_probs: Tensor
    """`[E]`."""
    states: RNNStates
    """The memories' states after this step."""


class _Terms(NamedTuple):
    values: Tensor
    log_prob: Tensor
    entropy: Tensor


class Evaluation(_Terms):
    """What `evaluate_sequences` returns. It unpacks as `values, log_prob, entropy`: `[N]` of each, for a batch's steps."""

    auxiliary_losses: Mapping[str, Tensor] = MappingProxyType({})
    """The policy's further terms for the loss, by name."""

    def __new__(cls, values: Tensor, log_prob: Tensor, entropy: Tensor | None) -> "Evaluation":
        return tuple.__new__(cls, (values, log_prob, -log_prob if entropy is None else entropy))

    @classmethod
    def of(cls, distribution: ActionDistribution, values: Tensor, actions: Tensor) -> "Evaluation":
        """Evaluate `actions` under `distribution`. An entropy that has no closed form is estimated by `-log_prob`."""
        return cls(values.flatten(), distribution.log_prob(actions), distribution.entropy())
