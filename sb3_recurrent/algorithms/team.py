"""What the ranks of a data-parallel run agree on while they learn. Each has as many steps in a minibatch as any other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_recurrent.algorithms import joining
from sb3_recurrent.algorithms.running_statistics import RolloutStatistics, overwrite, running_statistics
from sb3_recurrent.connection import connection


class Alone:
    """A single process, which has nobody to agree with."""

    size = 1

    def assemble(self, model: Any, total_timesteps: int, reset_num_timesteps: bool) -> None:
        """Give every rank the same model, and randomness of its own."""

    def own_callbacks(self, callback: MaybeCallback, progress_bar: bool) -> tuple[MaybeCallback, bool]:
        return callback, progress_bar

    def copy_statistics(self, normalizer: VecNormalize | None) -> None:
        """Give every rank the statistics of rank 0."""

    def share(self, value: Any) -> Any:
        """Rank 0's value."""
        return value

    def mean(self, tensor: Tensor) -> Tensor:
        """The mean over the ranks, element by element."""
        return tensor

    def std_mean(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The sample deviation and the mean of all ranks' values."""
        return torch.std_mean(values)

    def mean_variance(self, values: np.ndarray) -> tuple[float, float]:
        return float(values.mean(dtype=float)), float(values.var(dtype=float))

    def average_gradients(self, optimizer: Optimizer, *scalars: Tensor) -> tuple[Tensor, ...]:
        """Give each parameter the mean of the ranks' gradients. The scalars travel along, and their means are returned."""
        return scalars

    def copy_buffers(self, module: nn.Module) -> None:
        """Give every rank the buffers of rank 0, such as BatchNorm's statistics."""

    def collect(self, model: Any, collect_steps: Callable[[], bool]) -> bool:
        """Collect a rollout, and return whether every rank's callback wants to go on."""
        return collect_steps()


class Team(Alone):
    def __init__(self) -> None:
        self.size = connection.size

    def assemble(self, model: Any, total_timesteps: int, reset_num_timesteps: bool) -> None:
        joining.require_same_run(model, total_timesteps, reset_num_timesteps)
        joining.copy_main_model(model)
        joining.separate_randomness(model, resets_env=reset_num_timesteps or model._last_obs is None)
        if connection.rank:
            model.set_logger(Logger(folder=None, output_formats=[]))

    def own_callbacks(self, callback: MaybeCallback, progress_bar: bool) -> tuple[MaybeCallback, bool]:
        return joining.own_callbacks(callback, progress_bar), False

    def copy_statistics(self, normalizer: VecNormalize | None) -> None:
        own = running_statistics(normalizer)
        for statistic, main in zip(own, self.share(own), strict=True):
            overwrite(statistic, main)

    def share(self, value: Any) -> Any:
        return connection.broadcast(value)

    def mean(self, tensor: Tensor) -> Tensor:
        return connection.add_up(tensor.detach() / self.size)

    def std_mean(self, values: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self._moments(values)
        count = self.size * len(values)
        return (variance * count / (count - 1)).sqrt().to(values.dtype), mean.to(values.dtype)

    def mean_variance(self, values: np.ndarray) -> tuple[float, float]:
        mean, variance = self._moments(torch.as_tensor(values))
        return mean.item(), variance.item()

    def average_gradients(self, optimizer: Optimizer, *scalars: Tensor) -> tuple[Tensor, ...]:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        # A weight may have a gradient on some ranks only. If it has none anywhere, the optimizer must go on skipping it.
        is_used = [weight.grad is not None for weight in weights]
        parts = [weight.new_zeros(weight.numel()) if weight.grad is None else weight.grad.flatten() for weight in weights]
        parts += [weights[0].new_tensor(is_used), torch.stack(scalars).detach()]
        *gradients, usage, means = connection.add_up(torch.cat(parts).div_(self.size)).split([len(part) for part in parts])
        for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
            if weight.grad is not None:
                weight.grad.copy_(gradient.view_as(weight))
            elif usage[index] > 0:
                weight.grad = torch.empty_like(weight).copy_(gradient.view_as(weight))
        return means.unbind()

    @torch.no_grad()
    def copy_buffers(self, module: nn.Module) -> None:
        if buffers := list(module.buffers()):
            for buffer, main in zip(buffers, self.share([buffer.cpu().numpy() for buffer in buffers]), strict=True):
                buffer.copy_(torch.as_tensor(main))

    def collect(self, model: Any, collect_steps: Callable[[], bool]) -> bool:
        """The ranks meet only at the end, so one that a callback stops waits there for the others to finish their rollouts."""
        statistics = RolloutStatistics(model.get_vec_normalize_env())
        start = model.num_timesteps
        stops = not collect_steps()
        own_steps = (model.num_timesteps - start) / self.size
        fingerprints = np.zeros(self.size)
        fingerprints[connection.rank] = joining.fingerprint(model)
        report = torch.from_numpy(np.concatenate([[float(stops), own_steps], fingerprints, *statistics.gains()]))
        (n_stops, n_steps), fingerprints, gains = np.split(connection.add_up(report).numpy(), [2, 2 + self.size])
        model.num_timesteps = start + round(n_steps)
        statistics.replace_gains(gains)
        joining.undo_drift(model, fingerprints)
        return not n_stops

    def _moments(self, values: Tensor) -> tuple[Tensor, Tensor]:
        values = values.double()
        mean, mean_square = self.mean(torch.stack([values.mean(), values.square().mean()]))
        return mean, (mean_square - mean.square()).clamp(min=0)


@contextmanager
def teamwork(model: Any) -> Iterator[None]:
    """Under `torchrun`, make the ranks a team. Outside this each is alone, so any one can `pretrain` or `save` by itself."""
    if connection.size == 1:
        yield
        return
    model._team = Team()
    try:
        connection.gather(None)  # Connects first, so that an error from here on reaches the others.
        yield
        # This meeting also means that what rank 0's callbacks have written is there when `learn` returns.
        joining.undo_drift(model, connection.gather(joining.fingerprint(model)))
    except BaseException:
        connection.close()  # The script may catch the error and live on, and the others must not wait for it.
        raise
    finally:
        del model._team
