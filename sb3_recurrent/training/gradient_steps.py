"""The gradient step of every algorithm: the backward pass, the checks, the clipping and the optimizer."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer

from sb3_recurrent.distributed.ranks import Ranks
from sb3_recurrent.fast.optimizers import CompiledStep, compiled_step
from sb3_recurrent.training.optimizers import TorchStep, clear_gradients, read_scalars


class GradientSteps:
    """Takes gradient steps, over all ranks and in compiled code where the optimizer is stock.

    Args:
        non_finite_error: Given the loss, returns the error for a loss or a gradient that is not finite.
    """

    def __init__(self, ranks: Ranks, non_finite_error: Callable[[float], Exception]) -> None:
        self._ranks, self._non_finite_error = ranks, non_finite_error
        self._last_steps: dict[Optimizer, CompiledStep | None] | None = None

    def take(self, loss: Tensor, optimizer: Optimizer, max_norm: float, skip_if: Tensor | None = None) -> bool:
        """Step on `loss`, clipped to `max_norm`, unless the scalar `skip_if` is positive. Return whether it did."""
        clear_gradients(optimizer)
        loss.backward()
        scalars = self._ranks.average_gradients(optimizer, loss.detach(), *([] if skip_if is None else [skip_if]))
        step = self._next_step(optimizer)
        # The only place in an update where the host waits for a GPU.
        norm, mean_loss, *skip = read_scalars(step.gradient_norm(), *scalars)
        if skip and skip[0] > 0:  # First, since a policy far past its KL limit can make the loss overflow.
            return False
        if not math.isfinite(mean_loss + norm):
            raise self._non_finite_error(mean_loss)
        step.take(gradient_scale=min(max_norm / (norm + 1e-6), 1.0))
        return True

    def _next_step(self, optimizer: Optimizer) -> CompiledStep | TorchStep:
        last = None if self._last_steps is None else self._last_steps.get(optimizer)
        step = last if last and last.renew() else compiled_step(optimizer)
        if self._last_steps is not None:
            self._last_steps[optimizer] = step
        return step or TorchStep(optimizer)

    @contextmanager
    def checking_once(self) -> Iterator[None]:
        """Look each optimizer over only at its first step, in code that replaces no part of it."""
        self._last_steps = {}
        try:
            yield
        finally:
            self._last_steps = None
