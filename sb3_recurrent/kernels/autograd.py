"""Compiled code as nodes of torch's autograd: stacks of layers, and single kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from sb3_recurrent.kernels import NOT_KEPT, run_jobs
from sb3_recurrent.kernels.layers import Backward, Pass, Stage
from sb3_recurrent.sequences import Packing, pack

T = TypeVar("T")
# In multiplications: a minibatch's steps times the weights that they pass.
_WORK_WORTH_A_THREAD, _WORK_WORTH_HALVING = 1_000_000, 5_000_000


class Stack(NamedTuple):
    """Stages that follow each other, with their input `[N, F]` and the state of any memory among them."""

    stages: Sequence[Stage]
    x: Tensor
    state: Sequence[Tensor] = ()


def unroll_stacks(stacks: Sequence[Stack], lengths: ndarray) -> list[list[Tensor]]:
    """Return for each stack its input, and then the output of each of its stages.

    The layers up to the next stage in torch make one node for all the stacks. Its work goes to two threads: one stack each, or
    half of the sequences each. No gradient reaches a state.
    """
    outputs = [[stack.x] for stack in stacks]
    while True:
        runs = []
        for stack, own in zip(stacks, outputs, strict=True):
            while len(own) <= len(stack.stages) and not (stack.stages[len(own) - 1].layer and is_compilable(own[-1])):
                own.append(stack.stages[len(own) - 1].in_torch(own[-1]))
            if layers := list(takewhile(lambda stage: stage.layer, stack.stages[len(own) - 1 :])):
                runs.append((Stack(layers, own[-1], stack.state), own))
        if not runs:
            return outputs
        parts = [stack for stack, _ in runs]
        weights = [weight for stack in parts for stage in stack.stages for weight in stage.weights]
        results = iter(_Stacks.apply(parts, lengths, *[stack.x for stack in parts], *weights))
        for stack, own in runs:
            own += [next(results) for _ in stack.stages]


def is_compilable(x: Tensor) -> bool:
    return x.is_cpu and x.dtype is torch.float32 and x.ndim == 2 and not torch.is_autocast_enabled("cpu")


class _Job:
    """A stack's way forward and back, for some of the sequences."""

    def __init__(self, stack: Stack, rows: slice, sequences: slice, lengths: ndarray, packing: Packing) -> None:
        self.rows, self._stages, self._x = rows, stack.stages, stack.x.contiguous().numpy()[rows]
        self.run = Pass(lengths, packing, [part.numpy()[:, sequences] for part in stack.state])
        self.run.constant = None if stack.x.requires_grad else self._x
        self._backwards: list[Backward] = []

    def forward(self) -> list[ndarray]:
        outputs = [self._x]
        for stage in self._stages:
            y, backward = stage.layer(outputs[-1], self.run)  # type: ignore[misc]
            outputs.append(y)
            self._backwards.append(backward)
        return outputs[1:]

    def backward(self, output_gradients: Sequence[ndarray | None]) -> ndarray | None:
        """Return the input's gradient, or `None` if the loss depends on no output."""
        self.run.gradients, gradient = [], None
        for backward, own in zip(reversed(self._backwards), reversed(output_gradients), strict=True):
            if own is not None:  # Without rows, a gradient is one that nobody needs.
                gradient = own[self.rows] if gradient is None or not len(gradient) else gradient + own[self.rows]
            if gradient is not None:
                gradient = backward(gradient)
        return gradient


class _Stacks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stacks: list[Stack], lengths: ndarray, *tensors: Tensor) -> tuple[Tensor, ...]:
        weights = tensors[len(stacks) :]
        work = len(tensors[0]) * sum(map(Tensor.numel, weights))
        jobs = _jobs(stacks, lengths, is_halved=len(stacks) == 1 and len(lengths) > 1 and work > _WORK_WORTH_HALVING)
        ctx.run_jobs = run_jobs if work > _WORK_WORTH_A_THREAD else _run_in_turn
        results = iter(ctx.run_jobs([job.forward for shares in jobs for job in shares]))
        by_stack = [list(zip(*[next(results) for _ in shares], strict=True)) for shares in jobs]
        # The jobs hold the activations. As part of a saved tensor they are freed when autograd frees its own.
        holder: Any = torch.empty(0)
        holder.jobs = jobs
        ctx.save_for_backward(holder, *tensors)
        ctx.set_materialize_grads(False)
        ctx.n_outputs, ctx.weight_ids = list(map(len, by_stack)), list(map(id, weights))
        return tuple(torch.from_numpy(_joined(shares)) for outputs in by_stack for shares in outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        jobs, calls = ctx.saved_tensors[0].jobs, []
        arrays = [None if gradient is None else gradient.contiguous().numpy() for gradient in output_gradients]
        for shares, n_outputs in zip(jobs, ctx.n_outputs, strict=True):
            calls += [partial(job.backward, arrays[:n_outputs]) for job in shares]
            del arrays[:n_outputs]
        results = iter(ctx.run_jobs(calls))
        by_stack = [[next(results) for _ in shares] for shares in jobs]
        gradients = [
            _joined(shares) if is_needed and shares[0] is not None else None
            for shares, is_needed in zip(by_stack, ctx.needs_input_grad[2:], strict=False)
        ]
        totals: dict[int, ndarray] = {}
        for job in (job for shares in jobs for job in shares):
            for weight, gradient in job.run.gradients:
                totals[id(weight)] = totals[id(weight)] + gradient if id(weight) in totals else gradient
            job.run.gradients = []
        gradients += [totals.pop(key, None) for key in ctx.weight_ids]  # A tied weight gets its total once.
        return None, None, *[None if gradient is None else torch.from_numpy(gradient) for gradient in gradients]


def _jobs(stacks: list[Stack], lengths: ndarray, is_halved: bool) -> list[list[_Job]]:
    """Return each stack's jobs. Halving does not depend on the number of threads, so neither does the rounding."""
    shares = [(slice(None), slice(None))]
    if is_halved:
        ends = lengths.cumsum()
        n_first = int(np.abs(ends[:-1] - ends[-1] / 2).argmin()) + 1
        shares = [(slice(ends[n_first - 1]), slice(n_first)), (slice(ends[n_first - 1], None), slice(n_first, None))]
    has_memory = any(stack.state for stack in stacks)
    packings: list[Any] = [pack(lengths[sequences]) if has_memory else None for _, sequences in shares]
    return [
        [_Job(stack, *share, lengths[share[1]], packing) for share, packing in zip(shares, packings, strict=True)]
        for stack in stacks
    ]


def _run_in_turn(jobs: Sequence[Callable[[], T]]) -> list[T]:
    return [job() for job in jobs]


def _joined(shares: Sequence[ndarray]) -> ndarray:
    return shares[0] if len(shares) == 1 else np.concatenate(shares)


def run_kernel(kernel: Any, packing: Packing, inputs: Sequence[Tensor], n_outputs: int) -> tuple[Tensor, ...]:
    """Return the first outputs of a recurrent kernel's `forward`, differentiable in all inputs, states included."""
    return _Kernel.apply(kernel, packing, n_outputs, *inputs)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, packing: Packing, n_outputs: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        kept = [NOT_KEPT] * (len(kernel.forward.signatures[0]) - len(packing) - len(inputs))
        results = list(map(torch.from_numpy, kernel.forward(*packing, *as_arrays(inputs), *kept)))
        saved = [*inputs, *results[n_outputs:]]
        ctx.kernel, ctx.packing, ctx.shapes = kernel, packing, [tensor.shape for tensor in saved]
        ctx.save_for_backward(*saved)
        return tuple(results[:n_outputs])

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        needs, saved = ctx.needs_input_grad[3:], ctx.saved_tensors
        if [tensor.shape for tensor in saved] != ctx.shapes:  # Autograd does not notice an assignment to `.data`.
            raise ValueError("A weight changed its shape between the forward and the backward pass. Replace it after both.")
        gradients = ctx.kernel.backward(*ctx.packing, needs[0], *as_arrays(saved), *as_arrays(output_gradients))
        wanted = (torch.from_numpy(gradient) if needed else None for gradient, needed in zip(gradients, needs, strict=True))
        return None, None, None, *wanted


def run_distribution(kernel: Any, name: str, parameters: Sequence[Tensor], *constants: Any) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and entropies `[N]` that a function in `distributions.py` gives. A vector is one row."""
    return _Distribution.apply(getattr(kernel, name), getattr(kernel, f"{name}_backward"), constants, *parameters)


class _Distribution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, constants: Sequence[Any], *parameters: Tensor) -> tuple[Tensor, ...]:
        inputs = *(array if array.ndim == 2 else array[None] for array in as_arrays(parameters)), *constants
        log_prob, entropy, *saved = forward(*inputs)
        ctx.backward_kernel, ctx.shapes = partial(backward, *inputs, *saved), [tensor.shape for tensor in parameters]
        return torch.from_numpy(log_prob), torch.from_numpy(entropy)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        gradients = zip(ctx.backward_kernel(*as_arrays(output_gradients)), ctx.shapes, strict=True)
        return None, None, None, *(torch.from_numpy(gradient.reshape(shape)) for gradient, shape in gradients)


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "Compiled code has no second derivative, which `create_graph=True` asks for. Use "
            "`policy.replay_actor(batch, twice_differentiable=True)`, or a loop over the memory's `step`."
        )


def as_arrays(tensors: Sequence[Tensor]) -> tuple[ndarray, ...]:
    """Return contiguous arrays, inside a node's `forward` or `backward`. Autograd is off there, so nothing needs a detach."""
    return tuple([tensor.contiguous().numpy() for tensor in tensors])
