"""Clipping gradients and stepping the optimizer."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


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


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter.grad for group in optimizer.param_groups for parameter in group["params"] if parameter.grad is not None]


def gradient_norm(optimizer: Optimizer) -> Tensor:
    return nn.utils.get_total_norm(gradients_of(optimizer))


def clipped_step(optimizer: Optimizer, norm: float, max_norm: float) -> None:
    if (factor := max_norm / (norm + 1e-6)) < 1:
        for gradient in gradients_of(optimizer):
            gradient.mul_(factor)
    optimizer.step()
