"""The points at which training consults the other ranks: `DataParallel` under `torchrun`, and otherwise `SingleProcess`.

Every rank has as many steps in a minibatch as any other, so a mean over ranks is a mean over all steps.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    CheckpointCallback,
    ConvertCallback,
    EvalCallback,
    EventCallback,
    ProgressBarCallback,
)
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn
from torch.optim import Optimizer

from sb3_recurrent.checks import warn_user
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.vec_env.normalization import observation_statistics
from sb3_recurrent.vec_env.seeding import pending_seed, seed_for_training

# These decide how many collectives a rank takes part in, and which.
_SAME_EVERYWHERE = (
    *("n_envs", "n_steps", "batch_size", "n_epochs", "normalize_advantage", "normalize_value", "target_kl"),
    *("n_critic_updates", "cg_max_steps", "line_search_max_iter", "sub_sampling_factor"),
)
_COUNTERS = ("num_timesteps", "_n_updates", "_critic_warmup")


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
            undo_drift(model, connection.gather(checksum(model)))
        except BaseException:
            connection.close()
            raise

    def synchronize(self, model: Any, total_timesteps: int, reset_num_timesteps: bool) -> None:
        """Give every rank the same model, and random numbers of its own."""
        require_same_run(model, total_timesteps, reset_num_timesteps)
        copy_main_model(model)
        separate_randomness(model, resets_env=reset_num_timesteps or model._last_obs is None)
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
        checksums[connection.rank] = checksum(model)
        report = np.concatenate([[float(not is_complete), own_steps], checksums, *self._statistics.increments()])
        totals = connection.all_reduce(torch.from_numpy(report)).numpy()
        (n_stopped, n_steps), checksums, increments = np.split(totals, [2, 2 + self.size])
        model.num_timesteps = self._first_timestep + round(n_steps)
        self._statistics.replace_increments(increments)
        undo_drift(model, checksums)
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


def require_same_run(model: Any, total_timesteps: int, reset_num_timesteps: bool) -> None:
    """Raise an error on every rank if their settings differ in a way that would leave some waiting for ever."""
    own = {
        "the algorithm": type(model).__name__,
        "`total_timesteps`": total_timesteps,
        "`reset_num_timesteps`": bool(reset_num_timesteps),
        "the number of trainable weights": sum(weight.numel() for weight in model.policy.parameters() if weight.requires_grad),
        "the shapes of `VecNormalize`'s statistics": [it.mean.shape for it in running_statistics(model._vec_normalize_env)],
        **{f"`{name}`": getattr(model, name, None) for name in _SAME_EVERYWHERE},
    }
    main, *others = connection.gather(own)
    for rank, other in enumerate(others, start=1):
        for name, value in other.items():
            if value != main[name]:
                raise ValueError(
                    f"The ranks differ in {name}: {main[name]} on rank 0, {value} on rank {rank}. Give all the same."
                )


def copy_main_model(model: Any) -> None:
    """Give every rank the weights, optimizer state and counters of rank 0, which alone may have loaded or pretrained."""
    file = io.BytesIO()
    if connection.rank == 0:
        torch.save([model.get_parameters(), {name: getattr(model, name) for name in _COUNTERS}], file)
    contents = connection.broadcast(file.getvalue())
    if connection.rank:
        parameters, counters = torch.load(io.BytesIO(contents), map_location="cpu", weights_only=False)
        model.set_parameters(parameters, device=model.device)
        vars(model).update(counters)


def checksum(model: Any) -> int:
    """Add up the weights' bits as whole numbers, so that the order of adding does not matter."""
    weights = torch.cat([weight.detach().flatten() for weight in model.policy.parameters()])
    return int(weights.float().view(torch.int32).sum(dtype=torch.int32))


def undo_drift(model: Any, checksums: Iterable[float]) -> None:
    """Copy rank 0's model, with a warning, if the ranks' weights differ."""
    if len(set(checksums)) > 1:
        warn_user(
            "The ranks' weights have drifted apart, so all take rank 0's. Give every rank the same arguments, such as "
            "`learning_rate`, and have callbacks change the model alike on each. Different processors can cause this too."
        )
        copy_main_model(model)


def separate_randomness(model: Any, resets_env: bool) -> None:
    """Give each rank its own generators and environment seeds. They run one script, so they arrive with the same ones."""
    rank = connection.rank
    pending = pending_seed(model.env)
    first_seed = connection.broadcast(int(model._rng.integers(2**30)) if pending is None else pending)
    if resets_env and (rank or pending is None):
        seed_for_training(model.env, first_seed, rank=rank)
    if rank:
        model._rng = np.random.default_rng([model._rng.integers(2**63), rank])
        set_random_seed(int(model._rng.integers(2**32)))  # Some environments draw from the global generators.


def running_statistics(normalizer: VecNormalize | None) -> list[RunningMeanStd]:
    """Return the live statistics of the returns, and then of each part of the observation."""
    return [] if normalizer is None else [normalizer.ret_rms, *observation_statistics(normalizer).values()]


def overwrite(statistic: RunningMeanStd, source: RunningMeanStd) -> None:
    vars(statistic).update(vars(source.copy()))


class RolloutStatistics:
    """Tracks what one rank adds to `VecNormalize`'s statistics during a rollout, so that the ranks can pool it."""

    def __init__(self, normalizer: VecNormalize | None) -> None:
        self._normalizer = normalizer
        self._starts = [statistic.copy() for statistic in running_statistics(normalizer)]

    def increments(self) -> list[np.ndarray]:
        """Return each statistic's count, sum and sum of squares since the start, measured from the mean at the start."""
        increments = []
        for start, now in zip(self._starts, running_statistics(self._normalizer), strict=True):
            shift = now.mean - start.mean
            squares = now.count * (now.var + shift**2) - start.count * start.var
            increments.append(np.concatenate([[now.count - start.count], np.ravel(now.count * shift), np.ravel(squares)]))
        return increments

    def replace_increments(self, increments: np.ndarray) -> None:
        """Go back to the statistics at the start, and add `increments`: the sum of all ranks', joined into one vector."""
        for start, now in zip(self._starts, running_statistics(self._normalizer), strict=True):
            (count,), moments, increments = np.split(increments, [1, 1 + 2 * start.mean.size])
            if count > 0:
                shift, mean_square = moments.reshape(2, *start.mean.shape) / count
                overwrite(now, start)
                now.update_from_moments(start.mean + shift, np.maximum(mean_square - shift**2, 0), count)


def callbacks_for_rank(callback: Any, progress_bar: bool) -> BaseCallback:
    """Return the part of `learn`'s callback that this rank runs, with the progress bar if there is one."""
    if not isinstance(callback, list):
        callback = [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
    return _for_this_rank(CallbackList([*callback, ProgressBarCallback()] if progress_bar else callback))


def _for_this_rank(callback: BaseCallback) -> BaseCallback:
    """Leave SB3's callbacks that write files or draw on the terminal to rank 0. Others may steer a rank's task, and stay."""
    if connection.rank and isinstance(callback, CheckpointCallback | EvalCallback | ProgressBarCallback):
        return CallbackList([])
    if type(callback) is ProgressBarCallback:
        return _ProgressOfAllRanks()
    if isinstance(callback, CallbackList):
        callback.callbacks = [_for_this_rank(child) for child in callback.callbacks]
    elif isinstance(callback, EventCallback) and callback.callback is not None:
        callback.callback = _for_this_rank(callback.callback)
    return callback


class _ProgressOfAllRanks(ProgressBarCallback):
    def _on_step(self) -> bool:
        self.pbar.update(self.training_env.num_envs * connection.size)
        return True
