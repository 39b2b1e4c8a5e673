"""Setting up a torch optimizer, and stepping it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def prepare_optimizer(optimizer: Optimizer, critic_parameters: list[nn.Parameter]) -> None:
    """Choose Adam's fused form unless the user chose one, and put `critic_parameters` in a last group of their own."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in optimizer.param_groups:
            is_real = all(parameter.is_floating_point() for parameter in group["params"])
            if is_real and group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
                group["fused"] = True
    if critic_parameters:
        critic = set(critic_parameters)
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter not in critic]
        optimizer.add_param_group(optimizer.param_groups[0] | {"params": critic_parameters})


def critic_groups(optimizer: Optimizer, critic_parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
    """Return the groups that hold only the critic's parameters. A script may have added others after them."""
    critic = set(critic_parameters)
    return [group for group in optimizer.param_groups if group["params"] and critic.issuperset(group["params"])]


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clear_gradients(optimizer: Optimizer) -> None:
    """Do what `optimizer.zero_grad()` does, without its wrappers, which take longer than its work."""
    if "zero_grad" in vars(optimizer) or type(optimizer).zero_grad is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for parameter in parameters_of(optimizer):
        parameter.grad = None


def read_scalars(*scalars: Tensor | float) -> list[float]:
    """Return the scalars as floats. Any that are on a GPU come over together, so that the host waits once."""
    if all(isinstance(scalar, float) or scalar.is_cpu for scalar in scalars):
        return [scalar if isinstance(scalar, float) else scalar.item() for scalar in scalars]
    return torch.stack([torch.as_tensor(scalar).detach() for scalar in scalars]).tolist()


class TorchStep:
    """One step of an optimizer whose gradients are ready."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.gradients = [weight.grad for weight in parameters_of(optimizer) if weight.grad is not None]

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm(self.gradients)

    def take(self, gradient_scale: float) -> None:
        if gradient_scale != 1:
            for gradient in self.gradients:
                gradient.mul_(gradient_scale)
        _check_fused(self.optimizer)
        fresh = [weight for weight in parameters_of(self.optimizer) if not self.optimizer.state.get(weight)]
        try:
            self.optimizer.step()
        except BaseException:
            for weight in fresh:  # A first step makes its state piece by piece, and Ctrl-C may have cut that short.
                self.optimizer.state.pop(weight, None)
            raise


def _check_fused(optimizer: Optimizer) -> None:
    """Keep torch's fused step within its tensors. It trusts that a weight, its gradient and its moments are laid out alike."""
    for group in optimizer.param_groups:
        for weight in group["params"] if group.get("fused") else ():
            state = optimizer.state.get(weight, {})
            others = [tensor for tensor in (weight.grad, *map(state.get, _MOMENTS)) if tensor is not None]
            if any(tensor.shape != weight.shape for tensor in others):
                raise ValueError(
                    f"A weight has the shape {list(weight.shape)}, but the optimizer's state for it has another. After "
                    "resizing weights, call `policy.optimizer.state.clear()`."
                )
            if 0 in weight.stride() or any(
                tensor.stride() != weight.stride() or tensor.dtype != weight.dtype for tensor in others
            ):
                group["fused"] = False


def trainable(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    return [parameter for parameter in parameters if parameter.requires_grad]


def require_trainable(parameters: Iterable[nn.Parameter], owner: str) -> None:
    if not trainable(parameters):
        raise ValueError(
            f"{owner} has nothing to train, since all of its weights are frozen. Call `requires_grad_()` on some."
        )


@contextmanager
def frozen(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Keep gradients away from these parameters inside the block."""
    to_freeze = trainable(parameters)
    for parameter in to_freeze:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in to_freeze:
            parameter.requires_grad_(True)
