"""Networks on arrays, without autograd, whose bookkeeping costs small networks more than their arithmetic does.

A *layer* takes an array `[N, F]`, and returns its output with a function for the way back. That function takes the output's
gradient, notes the weights' gradients, and returns the input's. The same layer serves whole sequences and single steps.
One that ends a network may take further constants, and return several outputs.

To give a kind of module full speed, write its kernel, and add it to `Layers.of_module`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from torch import Tensor, nn

from sb3_recurrent.kernels import NOT_KEPT, load_compiled
from sb3_recurrent.sequences import pack
from sb3_recurrent.stock import NotStock, is_stock, require, weight_view


@dataclass
class Rollout:
    """What lasts from one single step to the next."""

    n_envs: int | None = None
    """`None` if there is no next step, as in `predict`."""
    is_watched: bool = True
    """Whether a user's code runs between steps. If none does, the weights stay as they are."""
    kept: dict[Any, Any] = field(default_factory=dict)


class Pass:
    """One pass over some sequences, or, if it has a `rollout`, over one step of each environment."""

    __slots__ = ("constant", "gradients", "lengths", "next_state", "packing", "rollout", "state", "times")

    def __init__(self, lengths: ndarray, layout: Any, state: Sequence[ndarray], rollout: Rollout | None = None) -> None:
        self.lengths, self.state, self.rollout = lengths, state, rollout
        self.packing, self.times = layout[:3], layout[3]
        """What `pack` and `step_numbers` make of the lengths."""
        self.next_state = list(state)
        """The state after a single step."""
        self.constant: ndarray | None = None
        """An input whose gradient nobody needs. A layer that is given it may return a gradient without rows."""
        self.gradients: list[tuple[Tensor, ndarray]] = []

    @classmethod
    def single_step(cls, n_rows: int, state: Sequence[ndarray], rollout: Rollout) -> "Pass":
        return cls(*_ones(n_rows), state, rollout)

    def note(self, weights: Sequence[Tensor], gradients: Sequence[ndarray]) -> None:
        self.gradients += zip(weights, gradients, strict=True)

    def counted_on(self, counts: ndarray) -> ndarray:
        """Return for each step its sequence's count `[B]`, plus the number of steps before it."""
        return np.ascontiguousarray(counts) if self.rollout else counts.repeat(self.lengths) + self.times

    def kept(self, weight: ndarray) -> ndarray:
        """Return a matrix laid out for products, where that can be done once for many steps."""
        rollout = self.rollout
        if rollout is None or rollout.is_watched:
            return NOT_KEPT
        if id(weight) not in rollout.kept:
            rollout.kept[id(weight)] = load_compiled("products").panels_of(weight, NOT_KEPT, rollout.n_envs)
        return rollout.kept[id(weight)]


@cache
def _ones(n_rows: int) -> tuple[ndarray, Any]:
    lengths = np.ones(n_rows, np.int64)
    return lengths, (*pack(lengths), lengths - 1)


Backward = Callable[[ndarray], ndarray]
Layer = Callable[..., tuple[Any, ...]]


class Stage(NamedTuple):
    """Modules that follow each other, and the layer that does what they do, if there is one."""

    modules: Sequence[Any]
    layer: Layer | None
    weights: Sequence[Tensor] = ()

    def in_torch(self, x: Tensor) -> Tensor:
        x = x.clone()  # A module may work in place, and autograd would not know that a layer needs `x` for the way back.
        for module in self.modules:
            x = module(x)
        return x


class FirstColumns(nn.Module):
    """Passes on only the first `width` columns of its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, x: Tensor) -> Tensor:
        return x[:, : self.width]

    def layer(self, x: ndarray, run: Pass) -> tuple[ndarray, Backward]:
        def backward(dy: ndarray) -> ndarray:
            dx = np.zeros(x.shape, np.float32)
            dx[:, : self.width] = dy
            return dx

        return np.ascontiguousarray(x[:, : self.width]), backward


class Layers:
    """Makes the layers for stock modules. Each method raises `NotStock` where no layer would do the same as the module.

    Args:
        load: Returns a kernel's module by its name, or `None`.
    """

    def __init__(self, load: Callable[[str], Any]) -> None:
        self._load = load

    def kernel(self, name: str) -> Any:
        module = self._load(name)
        require(module)
        return module

    def stages(self, module: Any) -> list[Stage]:
        """Return the stages that do what a module does. Neighbours that have no layer are one stage, which runs in torch."""
        stages: list[Stage] = []
        waiting = list(_in_order(module))
        while waiting:
            try:
                n_modules, layer = self.of_module(*waiting[:2])
                weights = [weight for member in waiting[:n_modules] for weight in member.parameters()]
                stages.append(Stage(waiting[:n_modules], layer, weights))
            except NotStock:
                n_modules, before = 1, stages.pop().modules if stages and not stages[-1].layer else []
                stages.append(Stage([*before, waiting[0]], None))
            del waiting[:n_modules]
        return stages

    def of_module(self, module: Any, following: Any = None) -> tuple[int, Layer]:
        """Return how many of the two modules the layer stands for, and the layer."""
        if is_stock(module, FirstColumns):
            return 1, module.layer
        if is_stock(module, nn.SiLU):
            return 1, self.silu()
        if is_stock(module, nn.LayerNorm) and module.eps == 1e-5 and len(module.normalized_shape) == 1:
            return 1, self.layer_norm(module.normalized_shape[0], (module.weight, module.bias))
        if is_stock(following, nn.ReLU) or is_stock(following, nn.Tanh):
            return 2, self.dense(module, type(following).__name__.upper())
        return 1, self.dense(module)

    def whole(self, module: Any) -> Layer:
        """Return one layer for a module, or for a `Sequential` of them."""
        layers = [stage.layer for stage in self.stages(module)]
        require(all(layers))
        return chain(*filter(None, layers))

    def dense(self, linear: Any, activation: str = "LINEAR") -> Layer:
        require(is_stock(linear, nn.Linear))
        weights, weight = (linear.weight, linear.bias), weight_view(linear.weight, -1, -1)
        bias, kernel = weight_view(linear.bias, len(weight)), self.kernel("dense")
        kind = getattr(kernel, activation)

        def forward(x: ndarray, run: Pass) -> tuple[ndarray, Backward]:
            y, needs_dx = kernel.forward(x, weight, bias, run.kept(weight), kind), x is not run.constant

            def backward(dy: ndarray) -> ndarray:
                is_frozen = not (weights[0].requires_grad or weights[1].requires_grad)  # As SAC's target critics are.
                dx, *gradients = kernel.backward(x, weight, y, dy, kind, needs_dx, is_frozen)
                if not is_frozen:
                    run.note(weights, gradients)
                return dx

            return y, backward

        return forward

    def layer_norm(self, width: int, weights: Sequence[Tensor] = ()) -> Layer:
        """`weights` are the gain and the bias, if there are any."""
        gain, bias = [weight_view(weight, width) for weight in weights] or (
            np.ones(width, np.float32),
            np.zeros(width, np.float32),
        )
        kernel = self.kernel("normalization")

        def forward(x: ndarray, run: Pass) -> tuple[ndarray, Backward]:
            y, standardized, scales = kernel.normalize(x, gain, bias)

            def backward(dy: ndarray) -> ndarray:
                dx, *gradients = kernel.normalize_backward(dy, standardized, scales, gain)
                run.note(weights, gradients[: len(weights)])
                return dx

            return y, backward

        return forward

    def silu(self) -> Layer:
        kernel = self.kernel("normalization")

        def forward(x: ndarray, run: Pass) -> tuple[ndarray, Backward]:
            y, slope = kernel.silu(x)
            return y, lambda dy: dy * slope

        return forward

    def recurrence(self, name: str, settings: Sequence[int], weights: Sequence[Tensor], parts: range, depth: int) -> Layer:
        """Return the layer of a recurrent kernel, whose state lies in these `parts` of the pass's, at this `depth`."""
        arrays = [weight_view(weight, *[-1] * getattr(weight, "ndim", 0)) for weight in weights]
        kernel, matrices = self.kernel(name), [array for array in arrays if array.ndim == 2]
        n_axes = [argument.ndim for argument in kernel.forward.signatures[0][4 + len(settings) + len(parts) :]]
        require([array.ndim for array in arrays] + [3] * len(matrices) == n_axes)

        def forward(x: ndarray, run: Pass) -> tuple[ndarray, Backward]:
            check_width(x, matrices[0].shape[1])
            state, needs_dx = [np.ascontiguousarray(run.state[part][depth]) for part in parts], x is not run.constant
            y, *others = kernel.forward(*run.packing, *settings, x, *state, *arrays, *map(run.kept, matrices))
            if run.rollout:
                for part, final in zip(parts, others, strict=False):
                    run.next_state[part] = np.concatenate([run.next_state[part], final[None]]) if depth else final[None]

            def backward(dy: ndarray) -> ndarray:
                saved, d_final = others[len(parts) :], [np.zeros(state[0].shape, np.float32)] * len(parts)
                dx, *gradients = kernel.backward(*run.packing, *settings, needs_dx, x, *state, *arrays, *saved, dy, *d_final)
                run.note(weights, gradients[len(parts) :])
                return dx

            return y, backward

        return forward


def chain(*layers: Layer) -> Layer:
    def forward(x: ndarray, run: Pass) -> tuple[ndarray, Backward]:
        backwards = []
        for layer in layers:
            x, way_back = layer(x, run)
            backwards.append(way_back)

        def backward(gradient: ndarray) -> ndarray:
            for way_back in reversed(backwards):
                gradient = way_back(gradient)
            return gradient

        return x, backward

    return layers[0] if len(layers) == 1 else forward


def residual(*layers: Layer) -> Layer:
    branch = chain(*layers)

    def forward(x: ndarray, run: Pass) -> tuple[ndarray, Backward]:
        y, backward = branch(x, run)
        return x + y, lambda dy: dy + backward(dy)

    return forward


def side_by_side(*layers: Layer) -> Layer:
    """Give each layer the input, and join their outputs."""

    def forward(x: ndarray, run: Pass) -> tuple[ndarray, Backward]:
        needs_dx, results = x is not run.constant, [layer(x, run) for layer in layers]

        def backward(dy: ndarray) -> ndarray:
            gradients, end = [], 0
            for y, way_back in results:
                start, end = end, end + y.shape[1]
                gradients.append(way_back(np.ascontiguousarray(dy[:, start:end])))
            return reduce(np.add, gradients) if needs_dx else gradients[0]

        return np.concatenate([y for y, _ in results], axis=1), backward

    return forward


def check_width(x: Tensor | ndarray, input_size: int) -> None:
    if x.shape[1:] != (input_size,):
        raise ValueError(
            f"The memory takes [N, {input_size}] but got {list(x.shape)}. An extractor must return `features_dim` columns."
        )


def _in_order(module: Any) -> Iterator[Any]:
    if is_stock(module, nn.Sequential):
        for member in module:
            yield from _in_order(member)
    else:
        yield module
