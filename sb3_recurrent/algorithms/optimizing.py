"""Clipping gradients and stepping the optimizer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_recurrent.kernels import load_compiled

_PLAIN_ADAM = {"weight_decay": 0, "amsgrad": False, "maximize": False, "differentiable": False, "fused": True}
_PARAMETERS_WORTH_TWO_THREADS = 200_000


def prepare_optimizer(optimizer: Optimizer, critic_parameters: list[nn.Parameter]) -> None:
    """Choose Adam's fused form unless the user chose one, and put `critic_parameters` in a last group of their own."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in optimizer.param_groups:
            if group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
                group["fused"] = True
    if critic_parameters:
        critic = set(critic_parameters)
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter not in critic]
        optimizer.add_param_group(optimizer.param_groups[0] | {"params": critic_parameters})


def clear_gradients(optimizer: Optimizer) -> None:
    """`optimizer.zero_grad()`, whose wrappers take longer than its work."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter.grad for group in optimizer.param_groups for parameter in group["params"] if parameter.grad is not None]


def read_scalars(*scalars: Tensor | float) -> list[float]:
    """Their values. Any that are on another device come over together, so that the host waits once."""
    if all(isinstance(scalar, float) or scalar.is_cpu for scalar in scalars):
        return [scalar if isinstance(scalar, float) else scalar.item() for scalar in scalars]
    return torch.stack([torch.as_tensor(scalar).detach() for scalar in scalars]).tolist()


class PendingStep:
    """An optimizer whose gradients are ready: first their `norm`, and then, if all is well, `take`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.tables = _adam_tables(optimizer)

    def norm(self) -> Tensor | float:
        if self.tables is None:
            return nn.utils.get_total_norm(_gradients_of(self.optimizer))
        return sum(load_compiled("adam").gradient_norm(table) ** 2 for table in self.tables) ** 0.5

    def take(self, gradient_scale: float) -> None:
        if self.tables is None:
            if gradient_scale != 1:
                for gradient in _gradients_of(self.optimizer):
                    gradient.mul_(gradient_scale)
            self.optimizer.step()
            return
        for group, table in zip(self.optimizer.param_groups, self.tables, strict=True):
            settings = (gradient_scale, float(group["lr"]), *map(float, group["betas"]), group["eps"])
            jobs = [partial(load_compiled("adam").step, share, *settings) for share in _shares(table)]
            load_compiled("threads").run_side_by_side(jobs)


def _adam_tables(optimizer: Optimizer) -> list[np.ndarray] | None:
    """The compiled step's table for each group, or `None` unless that step is exactly what `optimizer.step()` would do."""
    is_hooked = "step" in vars(optimizer) or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if type(optimizer) is not torch.optim.Adam or is_hooked:
        return None
    tables = []
    for group in optimizer.param_groups:
        if not _PLAIN_ADAM.items() <= group.items():
            return None
        rows = []
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if not (state := optimizer.state.get(parameter)):  # torch makes the state, in a first step of its own.
                return None
            tensors = (gradient, parameter, state["exp_avg"], state["exp_avg_sq"])
            size = parameter.numel()
            for tensor in tensors:
                if not (tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous() and tensor.numel() == size):
                    return None
            rows.append((size, *map(Tensor.data_ptr, tensors), state["step"].data_ptr()))
        tables.append(np.array(rows, np.int64).reshape(-1, 6))
    return tables if load_compiled("adam") else None


def _shares(table: np.ndarray) -> list[np.ndarray]:
    sizes = table[:, 0].cumsum()
    if not len(sizes) or sizes[-1] < _PARAMETERS_WORTH_TWO_THREADS:
        return [table]
    middle = np.abs(sizes - sizes[-1] / 2).argmin() + 1
    return [table[:middle], table[middle:]]


@contextmanager
def frozen(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
