"""Arithmetic over the ranks that train together.

Every rank has as many steps in a minibatch as any other, so a mean over ranks is a mean over all steps.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_recurrent.distributed.connection import connection


class Ranks:
    """Every rank must call these methods in the same order. One that is alone exchanges nothing."""

    size = 1
    """It is more only during `learn` under `torchrun`, so that any one rank can `pretrain` or `save`."""

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's value."""
        return value if self.size == 1 else connection.broadcast(value)

    @torch.no_grad()
    def broadcast_buffers(self, module: nn.Module) -> None:
        """Give every rank the buffers of rank 0, such as BatchNorm's statistics."""
        buffers = [] if self.size == 1 else list(module.buffers())
        if buffers:
            for buffer, main in zip(buffers, self.broadcast([buffer.cpu().numpy() for buffer in buffers]), strict=True):
                buffer.copy_(torch.as_tensor(main))

    def mean(self, tensor: Tensor) -> Tensor:
        """Return the mean over the ranks, element by element."""
        return tensor if self.size == 1 else connection.all_reduce(tensor.detach() / self.size)

    def std_mean(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sample standard deviation and the mean of all ranks' values."""
        if self.size == 1:
            return torch.std_mean(values)
        mean, mean_square = self.mean(torch.stack([values.double().mean(), values.double().square().mean()]))
        variance, count = (mean_square - mean.square()).clamp(min=0), self.size * len(values)
        return (variance * count / (count - 1)).sqrt().to(values.dtype), mean.to(values.dtype)

    def concatenate(self, values: np.ndarray) -> np.ndarray:
        """Return all ranks' values `[N, ...]`, one rank after another."""
        return values if self.size == 1 else np.concatenate(connection.gather(values))

    def average_gradients(self, optimizer: Optimizer, *scalars: Tensor) -> tuple[Tensor, ...]:
        """Give each parameter the mean of the ranks' gradients. The scalars travel along, and their means are returned."""
        if self.size == 1:
            return scalars
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        # A weight may have a gradient on some ranks only. If it has none anywhere, the optimizer must go on skipping it.
        is_used = [weight.grad is not None for weight in weights]
        parts = [weight.new_zeros(weight.numel()) if weight.grad is None else weight.grad.flatten() for weight in weights]
        parts += [weights[0].new_tensor(is_used), torch.stack(scalars).detach()]
        *gradients, usage, means = connection.all_reduce(torch.cat(parts).div_(self.size)).split([len(part) for part in parts])
        for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
            if weight.grad is not None:
                weight.grad.copy_(gradient.view_as(weight))
            elif usage[index] > 0:
                weight.grad = torch.empty_like(weight).copy_(gradient.view_as(weight))
        return means.unbind()
