"""SOAP: Adam in the eigenbasis of each weight matrix's gradient covariances (Vyas et al., 2024, arXiv:2409.11321)."""

from collections.abc import Callable, Iterable, Sized
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sb3_recurrent.checks import count, fraction, number, positive
from sb3_recurrent.optimizers.eigenbasis import SIDES, eigenbasis, rotate


class Soap(Optimizer):
    """Adam, run on each matrix after rotating its gradient to axes along which the gradient's entries are uncorrelated.

    Adam scales each weight alone, so directions that mix many correlated inputs stay slow. For a gradient `G`, the
    eigenvectors of the running means of `G G^T` and `G^T G` give axes in which Adam's scaling reaches those directions too.
    A tensor with more axes counts as the matrix `[len(tensor), -1]`. Vectors get plain Adam.

    Args:
        betas: The decay of the gradient's running mean, and that of its squares and covariances.
        weight_decay: As in `AdamW`.
        refresh_every: The steps between updates of the eigenvectors.
        max_size: A side of a matrix that is longer than this is not rotated, as the cost grows with its square.
        warmup_steps: The learning rate rises from 0 over this many steps, while the first gradients say little.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        refresh_every: int = 20,
        max_size: int = 512,
        warmup_steps: int = 100,
    ) -> None:
        if not isinstance(betas, Sized) or len(betas) != 2:
            raise ValueError(f"`betas` must be two numbers, such as (0.9, 0.99); got {betas!r}.")
        first, second = (fraction("betas", beta) for beta in betas)
        if max(first, second) == 1:
            raise ValueError(f"`betas` must be below 1, got {betas}.")
        settings = {"lr": number("lr", lr, low=0), "betas": (first, second), "eps": positive("eps", eps)}
        settings["weight_decay"] = number("weight_decay", weight_decay, low=0)
        sizes = {"refresh_every": count("refresh_every", refresh_every), "max_size": count("max_size", max_size)}
        super().__init__(params, settings | sizes | {"warmup_steps": count("warmup_steps", warmup_steps, low=0)})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A `closure` is called first, and its result is returned."""
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._step_one(parameter, parameter.grad, group)
        return loss

    def _step_one(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        gradient = gradient.flatten(1) if gradient.ndim > 1 else gradient
        beta1, beta2 = group["betas"]
        if not (state := self.state[parameter]):
            state.update(_first_state(gradient, group["max_size"]))
            if _rotated_sides(state):
                return  # In its own eigenbasis this gradient is diagonal, and Adam would magnify the rounding errors.
        state["step"] += 1
        for axis in _rotated_sides(state):
            side = gradient.movedim(axis, 0)
            state[f"{SIDES[axis]}_covariance"].addmm_(side, side.T, beta=beta2, alpha=1 - beta2)

        rotated = rotate(gradient, state)
        mean = state["mean"].lerp_(rotated, 1 - beta1)
        mean_square = state["mean_square"].mul_(beta2).addcmul_(rotated, rotated, value=1 - beta2)
        direction = rotate(mean / mean_square.sqrt().add_(group["eps"]), state, back=True)
        if group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(direction.view(parameter.shape), alpha=step_size(group, state["step"]))

        if state["step"] % group["refresh_every"] == 0:
            refresh_bases(state)


def step_size(group: dict[str, Any], step: int) -> float:
    """Return the learning rate with its warm-up, and with Adam's correction for moments that start at 0."""
    beta1, beta2 = group["betas"]
    return group["lr"] * min(step / max(group["warmup_steps"], 1), 1) * (1 - beta2**step) ** 0.5 / (1 - beta1**step)


def _first_state(gradient: Tensor, max_size: int) -> dict[str, Any]:
    state = {"step": 0, "mean": gradient.new_zeros(gradient.shape), "mean_square": gradient.new_zeros(gradient.shape)}
    for axis, size in enumerate(gradient.shape if gradient.ndim == 2 else ()):
        if 1 < size <= max_size:
            side = gradient.movedim(axis, 0).cpu().double()
            state[f"{SIDES[axis]}_basis"] = eigenbasis(side @ side.T, like=gradient)[1]
            state[f"{SIDES[axis]}_covariance"] = gradient.new_zeros(size, size)
    return state


def _rotated_sides(state: dict[str, Any]) -> list[int]:
    return [axis for axis, side in enumerate(SIDES) if f"{side}_basis" in state]


def refresh_bases(state: dict[str, Any]) -> None:
    """Move each basis towards its covariance's eigenvectors by one round of power iteration, largest eigenvalue first."""
    mean = rotate(state["mean"], state, back=True)
    for axis in _rotated_sides(state):
        basis = state[f"{SIDES[axis]}_basis"]
        product = state[f"{SIDES[axis]}_covariance"] @ basis
        order = (basis * product).sum(0).argsort(descending=True, stable=True)
        # On the CPU, since some versions of torch have no QR decomposition for Apple's GPUs.
        state[f"{SIDES[axis]}_basis"] = torch.linalg.qr(product.index_select(1, order).cpu()).Q.contiguous().to(basis.device)
        state["mean_square"] = state["mean_square"].index_select(axis, order)
    state["mean"] = rotate(mean, state)
