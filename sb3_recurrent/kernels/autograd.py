"""Compiled code as nodes of torch's autograd: whole networks, and single kernels."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from sb3_recurrent.kernels import NOT_KEPT, WORK_WORTH_A_THREAD, load_compiled, run_jobs
from sb3_recurrent.kernels.layers import Pass, Stage

# In multiplications: a minibatch's steps times the weights that they pass.
_WORK_WORTH_HALVING = 5_000_000
_MOST_BYTES_HELD = 2**22
_NOTHING = np.empty(0, np.float32)


class Link(NamedTuple):
    """A stage in a network, with the names of the value that it reads and of those that it gives."""

    stage: Stage
    source: str
    targets: tuple[str, ...]
    constants: tuple[str, ...] = ()
    """Further values that its layer is given. They get no gradient."""
    is_detached: bool = False
    """Whether the source gets none either."""


class Network:
    """Runs links in as few nodes of autograd as possible: a node ends only at a stage that runs in torch.

    Args:
        branches: Lists of links, in order. No branch reads what another gives, so each can have a thread. A lone branch gives
            half of the sequences to each of two threads.
        outputs: The names of the values that are wanted.
    """

    def __init__(self, branches: list[list[Link]], outputs: Collection[str]) -> None:
        self._branches, self._node_at = branches, cache(partial(_Node, branches, outputs))

    def run(self, values: dict[str, Tensor], states: Sequence[Sequence[Tensor]], lengths: ndarray) -> None:
        """Add the outputs to `values`, which holds the inputs. `states` has that of each branch's memory, and is constant."""
        starts = (0,) * len(self._branches)
        while True:
            node = self._node_at(
                tuple([_run_in_torch(links, start, values) for links, start in zip(self._branches, starts, strict=True)])
            )
            if not node.parts:
                return
            outputs = _run_node(node, states, lengths, *[values[name] for name in node.inputs], *node.weights)
            values.update(zip(node.outputs, outputs, strict=True))
            if node.is_last:
                return
            starts = node.ends


def is_compilable(x: Tensor) -> bool:
    return x.is_cpu and x.dtype is torch.float32 and x.ndim == 2 and not torch.is_autocast_enabled("cpu")


def _run_in_torch(links: list[Link], start: int, values: dict[str, Tensor]) -> int:
    """Run links until one can be compiled, and return its position."""
    for position in range(start, len(links)):
        link = links[position]
        x = values[link.source]
        if link.stage.layer and is_compilable(x):
            return position
        values[link.targets[0]] = link.stage.in_torch(x.detach() if link.is_detached else x)
    return len(links)


class _Node:
    """What one node does: each branch's links from its start on, for as long as they have layers."""

    def __init__(self, branches: list[list[Link]], wanted: Collection[str], starts: tuple[int, ...]) -> None:
        runs = [list(takewhile(lambda link: link.stage.layer, it[start:])) for it, start in zip(branches, starts, strict=True)]
        self.parts = {branch: links for branch, links in enumerate(runs) if links}
        self.ends = tuple(start + len(links) for start, links in zip(starts, runs, strict=True))
        own = [link for links in runs for link in links]
        later = [link for links, end in zip(branches, self.ends, strict=True) for link in links[end:]]
        given = [name for link in own for name in link.targets]
        self.inputs = sorted(_read_by(own).difference(given))
        self.outputs = [name for name in given if name in wanted or name in _read_by(later)]
        self.weights = list(dict.fromkeys(weight for link in own for weight in link.stage.weights))
        self.n_weights, self.is_last = sum(map(Tensor.numel, self.weights)), not later
        self.last_outputs: list[ndarray] = []
        """The memory's, held until the next pass. They lie beyond its activations in the heap, whose free end the C library
        would otherwise give back to the system, for each minibatch to fault the pages in again."""


def _read_by(links: list[Link]) -> set[str]:
    return {name for link in links for name in (link.source, *link.constants)}


class _Job:
    """The way forward and back through some links, for the sequences that have these `rows`."""

    def __init__(self, links: list[Link], rows: slice, run: Pass, needs_gradient: dict[str, bool]) -> None:
        self.rows, self.run, self.links, self._needs_gradient = rows, run, links, needs_gradient
        self._ways_back: list[Any] = []

    def forward(self, inputs: dict[str, ndarray]) -> dict[str, ndarray]:
        values, run = {name: array[self.rows] for name, array in inputs.items()}, self.run
        for stage, source, targets, constants, is_detached in self.links:
            x, needs_dx = values[source], self._needs_gradient.get(source, True) and not is_detached
            run.constant = None if needs_dx else x
            *outputs, way_back = stage.layer(x, run, *map(values.get, constants))  # type: ignore[misc]
            values.update(zip(targets, outputs, strict=True))
            self._ways_back.append((way_back, source if needs_dx else None, targets))
        return values

    def backward(self, of_outputs: dict[str, ndarray]) -> dict[str, ndarray]:
        """Return the gradients of the values that the loss depends on, and note those of the weights."""
        gradients = {name: of_outputs[name][self.rows] for link in self.links for name in link.targets if name in of_outputs}
        for way_back, source, targets in reversed(self._ways_back):
            if not gradients.keys().isdisjoint(targets):
                dx = way_back(*[gradients.pop(name, None) for name in targets])
                if source is not None:
                    gradients[source] = gradients[source] + dx if source in gradients else dx
        return gradients


class _RunNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: _Node, states: Any, lengths: ndarray, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(node.inputs, as_arrays(tensors[: len(node.inputs)]), strict=True))
        needs_gradient = dict(zip(node.inputs, ctx.needs_input_grad[3:], strict=False))
        work = tensors[0].shape[0] * node.n_weights * (torch.get_num_threads() > 1)
        is_halved = len(node.parts) == 1 and len(lengths) > 1 and work > _WORK_WORTH_HALVING
        jobs = []
        for rows, sequences in _halves(lengths) if is_halved else [(slice(None), slice(None))]:
            layout = load_compiled("arrays").layout(lengths[sequences])
            for branch, links in node.parts.items():
                run = Pass(lengths[sequences], layout, [part.numpy()[:, sequences] for part in states[branch]])
                jobs.append(_Job(links, rows, run, needs_gradient))
        ctx.node, ctx.is_halved, ctx.has_threads = node, is_halved, work > WORK_WORTH_A_THREAD
        results = run_jobs([partial(job.forward, inputs) for job in jobs], ctx.has_threads)
        first_outputs = [result[job.links[0].targets[0]] for job, result in zip(jobs, results, strict=True)]
        node.last_outputs = [output for output in first_outputs if output.nbytes <= _MOST_BYTES_HELD]
        # The jobs hold the activations. As part of a saved tensor they are freed when autograd frees its own.
        holder: Any = torch.from_numpy(_NOTHING)
        holder.jobs = jobs
        ctx.save_for_backward(holder, *tensors)
        ctx.set_materialize_grads(False)
        return tuple([torch.from_numpy(_joined(results, name, is_halved)) for name in node.outputs])

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        node, jobs = ctx.node, ctx.saved_tensors[0].jobs
        given = {
            name: it.contiguous().numpy() for name, it in zip(node.outputs, output_gradients, strict=True) if it is not None
        }
        results = run_jobs([partial(job.backward, given) for job in jobs], ctx.has_threads)
        totals: dict[int, ndarray] = {}
        for job in jobs:
            for weight, gradient in job.run.gradients:
                totals[id(weight)] = totals[id(weight)] + gradient if id(weight) in totals else gradient
            job.run.gradients = []
        gradients = [_joined(results, name, ctx.is_halved) for name in node.inputs]
        gradients += map(totals.get, map(id, node.weights))
        return None, None, None, *[None if gradient is None else torch.from_numpy(gradient) for gradient in gradients]


# `Function.apply` first looks each argument over for `torch.func`, which takes longer than a small layer.
_run_node = super(torch.autograd.Function, _RunNode).apply


def _halves(lengths: ndarray) -> list[tuple[slice, slice]]:
    """Return the rows and the sequences of two shares with about as many steps."""
    ends = lengths.cumsum()
    n_first = int(np.abs(ends[:-1] - ends[-1] / 2).argmin()) + 1
    return [(slice(ends[n_first - 1]), slice(n_first)), (slice(ends[n_first - 1], None), slice(n_first, None))]


def _joined(results: list[dict[str, ndarray]], name: str, is_halved: bool) -> Any:
    """Return a value or gradient from the jobs' results, or `None`. Halves are joined, and branches' gradients add up."""
    shares = [result[name] for result in results if name in result]
    if len(shares) < 2:
        return shares[0] if shares else None
    return np.concatenate(shares) if is_halved else sum(shares)


def run_kernel(kernel: Any, constants: Sequence[Any], inputs: Sequence[Tensor], n_outputs: int) -> tuple[Tensor, ...]:
    """Return the first outputs of a recurrent kernel's `forward`, differentiable in all inputs, states included.

    `constants` are the packing and the kernel's settings.
    """
    return _Kernel.apply(kernel, constants, n_outputs, *inputs)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, constants: Sequence[Any], n_outputs: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        kept = [NOT_KEPT] * (len(kernel.forward.signatures[0]) - len(constants) - len(inputs))
        results = list(map(torch.from_numpy, kernel.forward(*constants, *as_arrays(inputs), *kept)))
        saved = [*inputs, *results[n_outputs:]]
        ctx.kernel, ctx.constants, ctx.shapes = kernel, constants, [tensor.shape for tensor in saved]
        ctx.save_for_backward(*saved)
        return tuple(results[:n_outputs])

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        needs, saved = ctx.needs_input_grad[3:], ctx.saved_tensors
        if [tensor.shape for tensor in saved] != ctx.shapes:  # Autograd does not notice an assignment to `.data`.
            raise ValueError("A weight changed its shape between the forward and the backward pass. Replace it after both.")
        gradients = ctx.kernel.backward(*ctx.constants, needs[0], *as_arrays(saved), *as_arrays(output_gradients))
        wanted = (torch.from_numpy(gradient) if needed else None for gradient, needed in zip(gradients, needs, strict=True))
        return None, None, None, *wanted


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "Compiled code has no second derivative, which `create_graph=True` asks for. Use "
            "`policy.replay_actor(batch, twice_differentiable=True)`, or a loop over the memory's `step`."
        )


def as_arrays(tensors: Sequence[Tensor]) -> tuple[ndarray, ...]:
    """Return contiguous arrays, inside a node's `forward` or `backward`. Autograd is off there, so nothing needs a detach."""
    return tuple([tensor.contiguous().numpy() for tensor in tensors])
