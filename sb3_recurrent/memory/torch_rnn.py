"""Memories that torch itself has a fused module for, which serves wherever the compiled kernel does not."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from sb3_recurrent.hooks import has_hooks
from sb3_recurrent.memory.base import State, select_states
from sb3_recurrent.memory.stacked import StackedMemory
from sb3_recurrent.sequences import group_by_length, invert, pack, pad, take, unpad


class TorchRnnMemory(StackedMemory):
    rnn: nn.RNNBase

    def layer_weights(self, layer: int) -> Sequence[Tensor]:
        rnn = self._checked_rnn()
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh") if rnn.bias else ("weight_ih", "weight_hh")
        return [getattr(rnn, f"{name}_l{layer}") for name in names]

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        if not self._must_call_rnn():
            return super().step(x, state)
        time_axis = int(self._checked_rnn().batch_first)
        y, state = self._call_rnn(x.unsqueeze(time_axis), tuple(part.contiguous() for part in state))
        return y.squeeze(time_axis), state

    def _must_call_rnn(self) -> bool:
        """Return whether `rnn` has hooks, which `cell` and the kernel would skip. A subclass may have a `cell` of its own."""
        return has_hooks(self.rnn) and type(self).cell.__module__.startswith(f"{__package__}.")

    def _kernel_for(self, x: Tensor) -> Any:
        return super()._kernel_for(x) if self._checked_rnn().bias and not has_hooks(self.rnn) else None

    def _checked_rnn(self) -> nn.RNNBase:
        """Return `rnn`, unless a user has replaced it by one that does not fit the state, or that `cell` does not compute."""
        rnn, mode, size = self.rnn, self.kernel_name.upper(), (self.hidden_size, self.n_layers)
        is_plain = getattr(rnn, "mode", None) == mode and not (rnn.bidirectional or rnn.proj_size)
        if not is_plain or (rnn.hidden_size, rnn.num_layers) != size:
            raise ValueError(
                f"This memory needs a plain `nn.{mode}` with `hidden_size={size[0]}` and `num_layers={size[1]}`, "
                f"but has {rnn}. Choose another size or kind in `policy_kwargs`, or write a `Memory` of your own."
            )
        return rnn

    def _dropout(self) -> float:
        return self.rnn.dropout

    def _unroll_in_torch(self, x: Tensor, state: State, lengths: np.ndarray) -> tuple[Tensor, State]:
        order, rows, sizes = pack(lengths)
        y, final = self._call_rnn(PackedSequence(take(x, rows), torch.from_numpy(sizes)), select_states(state, order))
        return take(y.data, invert(rows)), select_states(final, invert(order))

    def _outputs_in_torch(self, x: Tensor, state: State, lengths: np.ndarray) -> Tensor:
        if x.is_cuda or self.rnn.batch_first:
            return super()._outputs_in_torch(x, state, lengths)
        # Only cuDNN fuses packed sequences. Elsewhere padded groups are several times faster, but lose the final states.
        groups = group_by_length(lengths)
        outputs = []
        for members, rows in groups:
            y, _ = self._call_rnn(pad(take(x, rows), lengths[members]), select_states(state, members))
            outputs.append(unpad(y, lengths[members]))
        return take(torch.cat(outputs), invert(np.concatenate([group.rows for group in groups])))

    def _call_rnn(self, x: Tensor | PackedSequence, state: State) -> tuple[Tensor, State]:
        y, final = self.rnn(x, state if self.n_parts > 1 else state[0])
        return y, final if self.n_parts > 1 else (final,)
