"""The points at which training consults the other ranks: `DataParallel` under `torchrun`, and otherwise `SingleProcess`.

Every rank has as many steps in a minibatch as any other, so a mean over ranks is a mean over all steps.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_recurrent.distributed import synchronize
from sb3_recurrent.distributed.callbacks import callbacks_for_rank
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.distributed.statistics import RolloutStatistics, overwrite, running_statistics


class SingleProcess:
    """`DataParallel`'s methods for one process, where they have nothing to exchange."""

    size = 1

    def connected(self, model: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def synchronize(self, model: Any, total_timesteps: int, reset_num_timesteps: bool) -> None:
        pass

    def own_callbacks(self, callback: MaybeCallback, progress_bar: bool) -> tuple[MaybeCallback, bool]:
        return callback, progress_bar

    def start_rollout(self, model: Any) -> None:
        pass

    def finish_rollout(self, model: Any, is_complete: bool) -> bool:
        return is_complete

    def broadcast(self, value: Any) -> Any:
        return value

    def broadcast_statistics(self, normalizer: VecNormalize | None) -> None:
        pass

    def broadcast_buffers(self, module: nn.Module) -> None:
        pass

    def mean(self, tensor: Tensor) -> Tensor:
        return tensor

    def concatenate(self, values: np.ndarray) -> np.ndarray:
        return values

    def std_mean(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return torch.std_mean(values)

    def average_gradients(self, optimizer: Optimizer, *scalars: Tensor) -> tuple[Tensor, ...]:
        return scalars


class DataParallel:
    """Keeps the models of all ranks equal during one call of `learn`."""

    def __init__(self) -> None:
        self.size = connection.size
        self._first_timestep = 0
        self._statistics = RolloutStatistics(None)

    @contextmanager
    def connected(self, model: Any) -> Iterator[None]:
        """Meet the other ranks on entering and on leaving. After an error, disconnect so that none of them waits."""
        try:
            connection.gather(None)  # Connects first, so that an error from here on reaches the others.
            yield
            # This meeting also means that what rank 0's callbacks have written is there when `learn` returns.
            synchronize.undo_drift(model, connection.gather(synchronize.checksum(model)))
        except BaseException:
            connection.close()
            raise

    def synchronize(self, model: Any, total_timesteps: int, reset_num_timesteps: bool) -> None:
        """Give every rank the same model, and random numbers of its own."""
        synchronize.require_same_run(model, total_timesteps, reset_num_timesteps)
        synchronize.copy_main_model(model)
        synchronize.separate_randomness(model, resets_env=reset_num_timesteps or model._last_obs is None)
        if connection.rank:
            model.set_logger(Logger(folder=None, output_formats=[]))

    def own_callbacks(self, callback: MaybeCallback, progress_bar: bool) -> tuple[MaybeCallback, bool]:
        """Return `learn`'s arguments `callback` and `progress_bar` for this rank."""
        return callbacks_for_rank(callback, progress_bar), False

    def start_rollout(self, model: Any) -> None:
        self._first_timestep = model.num_timesteps
        self._statistics = RolloutStatistics(model.get_vec_normalize_env())

    def finish_rollout(self, model: Any, is_complete: bool) -> bool:
        """Pool the step counts and `VecNormalize`'s statistics, and return whether every rank completed its rollout.

        The ranks meet only here, so one that a callback has stopped waits for the others to finish their rollouts.
        """
        own_steps = (model.num_timesteps - self._first_timestep) / self.size
        checksums = np.zeros(self.size)
        checksums[connection.rank] = synchronize.checksum(model)
        report = np.concatenate([[float(not is_complete), own_steps], checksums, *self._statistics.increments()])
        totals = connection.all_reduce(torch.from_numpy(report)).numpy()
        (n_stopped, n_steps), checksums, increments = np.split(totals, [2, 2 + self.size])
        model.num_timesteps = self._first_timestep + round(n_steps)
        self._statistics.replace_increments(increments)
        synchronize.undo_drift(model, checksums)
        return not n_stopped

    def broadcast(self, value: Any) -> Any:
        """Return rank 0's value."""
        return connection.broadcast(value)

    def broadcast_statistics(self, normalizer: VecNormalize | None) -> None:
        """Give every rank the `VecNormalize` statistics of rank 0."""
        own = running_statistics(normalizer)
        for statistic, main in zip(own, self.broadcast(own), strict=True):
            overwrite(statistic, main)

    @torch.no_grad()
    def broadcast_buffers(self, module: nn.Module) -> None:
        """Give every rank the buffers of rank 0, such as BatchNorm's statistics."""
        if buffers := list(module.buffers()):
            for buffer, main in zip(buffers, self.broadcast([buffer.cpu().numpy() for buffer in buffers]), strict=True):
                buffer.copy_(torch.as_tensor(main))

    def mean(self, tensor: Tensor) -> Tensor:
        """Return the mean over the ranks, element by element."""
        return connection.all_reduce(tensor.detach() / self.size)

    def std_mean(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sample standard deviation and the mean of all ranks' values."""
        mean, mean_square = self.mean(torch.stack([values.double().mean(), values.double().square().mean()]))
        variance, count = (mean_square - mean.square()).clamp(min=0), self.size * len(values)
        return (variance * count / (count - 1)).sqrt().to(values.dtype), mean.to(values.dtype)

    def concatenate(self, values: np.ndarray) -> np.ndarray:
        """Return all ranks' values `[N, ...]`, one rank after another."""
        return np.concatenate(connection.gather(values))

    def average_gradients(self, optimizer: Optimizer, *scalars: Tensor) -> tuple[Tensor, ...]:
        """Give each parameter the mean of the ranks' gradients. The scalars travel along, and their means are returned."""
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
