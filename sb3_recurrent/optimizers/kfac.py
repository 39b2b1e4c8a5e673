"""K-FAC (Martens and Grosse, 2015, arXiv:1503.05671) with the trust region of ACKTR (Wu et al., 2017, arXiv:1708.05144)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sb3_recurrent.checks import count, fraction, number, positive
from sb3_recurrent.optimizers.eigenbasis import SIDES, eigenbasis, rotate
from sb3_recurrent.optimizers.fisher import Block, Fisher, estimate_fisher

_SIZE_PER_REFRESH, _MAX_SIZE = 128, 1024


class Kfac(Optimizer):
    """Natural-gradient descent, with each linear map's Fisher matrix `F` taken as a Kronecker product of two small ones.

    Call `measure` before each `step`. The step is `s = lr (F + damping I)^-1 g`, shortened until `s (F + damping I) s` is at
    most `kl_clip`. Weights that belong to no linear map get the diagonal of their `F`. Those that were not measured since
    the last step follow their plain gradient, within the same bound.

    Args:
        kl_clip: Twice the most KL divergence that a step may cause, as estimated from `F`. The true one can be far larger.
        momentum: The weights move by a running mean of the steps, with this decay.
        damping: Added to every eigenvalue of `F`.
        decay: That of the running means that make up `F`.
        refresh_every: The steps between eigendecompositions. A factor of `n >= 256` rows waits `n // 128` times as long.
        max_size: A factor with more rows than this is replaced by a diagonal bound, as its cost grows with their cube.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.25,
        kl_clip: float = 0.001,
        momentum: float = 0.9,
        damping: float = 0.01,
        decay: float = 0.99,
        refresh_every: int = 1,
        max_size: int = _MAX_SIZE,
    ) -> None:
        settings = {
            "lr": number("lr", lr, low=0),
            "kl_clip": positive("kl_clip", kl_clip),
            "momentum": fraction("momentum", momentum),
            "damping": positive("damping", damping),
            "decay": fraction("decay", decay),
            "refresh_every": count("refresh_every", refresh_every),
            "max_size": count("max_size", max_size),
        }
        if settings["momentum"] == 1:
            raise ValueError("`momentum` must be below 1, or no weight would ever move.")
        super().__init__(params, settings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("max_size", self.defaults.get("max_size", _MAX_SIZE))  # Files of release 0.2 have none.

    def measure(self, log_likelihood: Callable[[], Tensor], mean: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> None:
        """Estimate the Fisher matrix on one batch. The next `step` takes the estimate into its running mean.

        Args:
            log_likelihood: Runs the model in plain torch, and returns the log-likelihoods `[N]` of samples from it.
            mean: Averages a tensor over the processes that train together.
        """
        trainable = [weight for group in self.param_groups for weight in group["params"] if weight.requires_grad]
        max_size = min(group["max_size"] for group in self.param_groups)
        self._measured = estimate_fisher(log_likelihood, trainable, mean, max_size)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A `closure` is called first, and its result is returned."""
        loss = None if closure is None else closure()
        fisher = vars(self).pop("_measured", Fisher({}, {}))
        _require_finite(fisher)
        groups = {weight: group for group in self.param_groups for weight in group["params"]}
        gradients = {weight: weight.grad for weight in groups if weight.grad is not None}
        with torch.no_grad():
            natural = dict(gradients)
            for block, factors in fisher.factors.items():
                _update_factors(self.state[block[0]], factors, groups[block[0]])
                natural |= _solve(self.state[block[0]], block, groups[block[0]]["damping"])
            for weight, diagonal in fisher.diagonals.items():
                _update_means(self.state[weight], {"diagonal": diagonal}, groups[weight]["decay"])
                if weight in gradients:
                    natural[weight] = gradients[weight] / (self.state[weight]["diagonal"] + groups[weight]["damping"])

            size = float(sum(groups[weight]["lr"] ** 2 * (natural[weight] * it).sum() for weight, it in gradients.items()))
            for weight in gradients:
                group, state = groups[weight], self.state[weight]
                scale = (group["kl_clip"] / max(size, group["kl_clip"])) ** 0.5
                if "velocity" not in state:
                    state["velocity"] = torch.zeros_like(weight)
                weight.sub_(state["velocity"].lerp_(scale * natural[weight], 1 - group["momentum"]), alpha=group["lr"])
        return loss


def _require_finite(fisher: Fisher) -> None:
    # No entry of a second moment is larger than the largest on its diagonal.
    diagonals = [factor.diagonal() if factor.ndim == 2 else factor for pair in fisher.factors.values() for factor in pair]
    diagonals += [diagonal.flatten() for diagonal in fisher.diagonals.values()]
    if diagonals and not torch.cat(diagonals).isfinite().all():
        raise ValueError(
            "The Fisher matrix is not finite, so no step was taken. Scale large observations (`VecNormalize`), or check any "
            "custom extractor or memory."
        )


def _update_means(state: dict[str, Any], samples: dict[str, Tensor], decay: float) -> None:
    """Take samples into running means, which are plain means at first. Freezing a bias changes a shape, and restarts them."""
    if any(name not in state or state[name].shape != sample.shape for name, sample in samples.items()):
        state.update({name: torch.zeros_like(sample) for name, sample in samples.items()}, step=0)
    state["step"] += 1
    for name, sample in samples.items():
        state[name].lerp_(sample, max(1 - decay, 1 / state["step"]))


def _update_factors(state: dict[str, Any], factors: tuple[Tensor, Tensor], group: dict[str, Any]) -> None:
    _update_means(state, {f"{side}_covariance": factor for side, factor in zip(SIDES, factors, strict=True)}, group["decay"])
    for side, factor in zip(SIDES, factors, strict=True):
        if factor.ndim == 1:
            state.pop(f"{side}_basis", None)
            state[f"{side}_eigenvalues"] = state[f"{side}_covariance"].clone()
        # A decomposition's cost grows with the cube of the size, and that of the rest of a step with the square.
        elif (state["step"] - 1) % (group["refresh_every"] * max(len(factor) // _SIZE_PER_REFRESH, 1)) == 0:
            values, state[f"{side}_basis"] = eigenbasis(state[f"{side}_covariance"], like=factor)
            state[f"{side}_eigenvalues"] = values.clamp(min=0)


def _solve(state: dict[str, Any], block: Block, damping: float) -> dict[Tensor, Tensor]:
    """Return `(F + damping I)^-1 g`. In the factors' eigenbases `F` is diagonal, with the products of their eigenvalues."""
    parts = [(torch.zeros_like(weight) if weight.grad is None else weight.grad).reshape(len(weight), -1) for weight in block]
    matrix = torch.cat(parts, dim=1)
    # Under a diagonal factor each column stands alone, and a wide one-hot input leaves most of them at 0.
    used = slice(None) if "columns_basis" in state else matrix.any(dim=0)
    eigenvalues = state["rows_eigenvalues"].outer(state["columns_eigenvalues"][used])
    matrix[:, used] = rotate(rotate(matrix[:, used], state) / (eigenvalues + damping), state, back=True)
    columns = matrix.split([part.shape[1] for part in parts], dim=1)
    return {weight: part.reshape(weight.shape) for weight, part in zip(block, columns, strict=True)}
