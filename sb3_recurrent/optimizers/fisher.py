"""One batch's estimate of the Fisher matrix: two Kronecker factors for each linear map, and a diagonal for other weights."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Block = tuple[Tensor, ...]
"""The weights and biases of one linear map. Side by side they are one matrix, with a row for each output."""


class Fisher(NamedTuple):
    """The Fisher matrix of one step's log-likelihood, without the entries that join two blocks."""

    factors: dict[Block, tuple[Tensor, Tensor]]
    """`(G, A)`, the second moments of the outputs' gradients and of the inputs. The block is their Kronecker product.

    A factor that is too large to keep is a vector, which stands for a diagonal matrix.
    """
    diagonals: dict[Tensor, Tensor]


def estimate_fisher(
    log_likelihood: Callable[[], Tensor],
    weights: Sequence[Tensor],
    mean: Callable[[Tensor], Tensor],
    max_size: float = math.inf,
) -> Fisher:
    """Estimate the Fisher matrix of the weights that `log_likelihood()`, `[N]` of the model's own samples, depends on.

    A map's gradient is the sum of `g a^T` over its uses: time steps, and an image's positions. K-FAC takes the uses to be
    uncorrelated, and `g` independent of `a`. So `A` is the mean of `a a^T`, and `G` the sum of `g g^T` divided by `N`.
    The samples' gradients are uncorrelated and have the mean 0, so the square of their sum estimates the diagonal.
    """
    with _Recorder(weights) as recorder:
        log_likelihoods = log_likelihood()
    outputs = [use.output for use in recorder.uses]
    total = log_likelihoods.sum() / math.sqrt(len(log_likelihoods))
    gradients = torch.autograd.grad(total, [*weights, *outputs], allow_unused=True)
    factors = _factors(recorder.uses, gradients[len(weights) :], max_size)
    squares = {weight: it.square() for weight, it in zip(weights, gradients, strict=False) if it is not None}

    # Every rank must average the same tensors, even if only some have used a layer.
    n_blocks = Counter(weight for block in factors for weight in block)
    flags = mean(weights[0].new_tensor([[weight in squares, n_blocks[weight] != 1] for weight in weights])).tolist()
    unfactored = {weight for weight, (_, flag) in zip(weights, flags, strict=True) if flag}
    blocks = {block[0]: block for block in factors if unfactored.isdisjoint(block)}
    factored = {weight for block in blocks.values() for weight in block}
    fisher = Fisher({}, {})
    for weight, (is_used, _) in zip(weights, flags, strict=True):
        if weight in blocks:
            rows, columns = factors[blocks[weight]]
            fisher.factors[blocks[weight]] = mean(rows), mean(columns)
        elif is_used and weight not in factored:
            fisher.diagonals[weight] = mean(squares.get(weight, torch.zeros_like(weight)).contiguous())
    return fisher


class _Use(NamedTuple):
    """One call of a linear map."""

    block: Block
    inputs: list[Tensor | None]
    """`[rows, columns]` for each weight of the block, and `None` for each bias."""
    output: Tensor
    axis: int
    """The output's axis of units, or channels."""


@torch.no_grad()
def _factors(uses: list[_Use], gradients: Sequence[Tensor | None], max_size: float) -> dict[Block, tuple[Tensor, Tensor]]:
    samples = defaultdict(list)
    for use, gradient in zip(uses, gradients, strict=True):
        if gradient is not None:
            g = gradient.movedim(use.axis, -1).reshape(-1, len(use.block[0]))
            samples[use.block].append((g, torch.cat([g.new_ones(len(g), 1) if x is None else x for x in use.inputs], 1)))
    factors = {}
    for block, pairs in samples.items():
        g, a = map(torch.cat, zip(*pairs, strict=True))
        factors[block] = _sum_of_products(g, max_size), _sum_of_products(a, max_size) / max(len(a), 1)
    return factors


def _sum_of_products(rows: Tensor, max_size: float) -> Tensor:
    """Return the sum of `x x^T` over the rows `x`; or for rows longer than `max_size`, a diagonal that is at least as large.

    That diagonal holds the row sums of `|x| |x|^T`, and for one-hot codes it is exact. The sum's own diagonal would
    understate the curvature wherever entries move together, and a step would leave the trust region.
    """
    if rows.shape[1] <= max_size:
        return rows.T @ rows
    sizes = rows.abs()
    return sizes.T @ sizes.sum(1)


class _Recorder(TorchFunctionMode):
    """Notes the input and output of each linear map of the given weights. Hooks on modules would miss a memory's cell."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights = set(weights)
        self.uses: list[_Use] = []
        self.replacements: dict[Any, Callable[..., Any]] = {
            functional.linear: self.linear,
            torch.lstm_cell: self.lstm_cell,
            torch.gru_cell: self.gru_cell,
            **{conv: partial(self.convolution, conv) for conv in (torch.conv1d, torch.conv2d, torch.conv3d)},
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.replacements.get(func, func)(*args, **kwargs or {})

    # The arguments have torch's names, since a caller may use them as keywords.

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        output = functional.linear(input, weight, bias)
        return self._note(output, [(weight, input), (bias, None)]) if weight.ndim == 2 else output

    def convolution(
        self,
        conv: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        output = conv(input, weight, bias, stride, padding, dilation, groups)
        if groups != 1:
            return output
        # Kernels that each pick one entry turn every channel into its patches.
        kernel = weight.shape[2:]
        pickers = torch.eye(kernel.numel()).to(weight).view(-1, 1, *kernel)
        picked = conv(input.detach().reshape(-1, 1, *input.shape[-len(kernel) :]), pickers, None, stride, padding, dilation)
        patches = picked.reshape(-1, weight[0].numel(), picked.shape[2:].numel()).mT
        return self._note(output, [(weight, patches), (bias, None)], axis=-1 - len(kernel))

    def lstm_cell(self, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
        h, c = hx
        gates = functional.linear(input, w_ih, b_ih) + functional.linear(h, w_hh, b_hh)
        i, f, g, o = self._note(gates, [(w_ih, input), (w_hh, h), (b_ih, None), (b_hh, None)]).chunk(4, dim=1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def gru_cell(self, input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Tensor:
        """The reset gate scales only the state's term, so the two terms have different gradients, and are two maps."""
        reset_x, keep_x, new_x = self.linear(input, w_ih, b_ih).chunk(3, dim=1)
        reset_h, keep_h, new_h = self.linear(hx, w_hh, b_hh).chunk(3, dim=1)
        new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
        return new.lerp(hx, (keep_x + keep_h).sigmoid())

    def _note(self, output: Tensor, terms: list[tuple[Any, Tensor | None]], axis: int = -1) -> Tensor:
        """Note a use, given each weight with its input and each bias with `None`."""
        terms = [(weight, x) for weight, x in terms if weight in self.weights]
        if not (terms and output.requires_grad):
            return output
        inputs = [None if x is None else x.detach().reshape(-1, x.shape[-1]) for _, x in terms]
        self.uses.append(_Use(tuple(weight for weight, _ in terms), inputs, output, axis))
        return output.clone()  # An activation may work in place.
