"""Keeping the models of all ranks equal during `learn`: `DataParallel` under `torchrun`, and otherwise `SingleProcess`."""

import io
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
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
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import nn

from sb3_recurrent.checks import warn_user
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.distributed.ranks import Ranks
from sb3_recurrent.torch_modes import reseed
from sb3_recurrent.vec_env.normalization import observation_statistics
from sb3_recurrent.vec_env.seeding import pending_seed, seed_for_training

# These decide how many collectives a rank takes part in, and which.
_SAME_EVERYWHERE = (
    *("n_envs", "n_steps", "batch_size", "n_epochs", "normalize_advantage", "normalize_value", "target_kl"),
    *("n_critic_updates", "cg_max_steps", "line_search_max_iter", "sub_sampling_factor", "early_steps"),
)
_COUNTERS = ("num_timesteps", "_n_updates", "_critic_warmup", "_n_averaged")


class SingleProcess:
    """`DataParallel`'s methods for one process, where they have nothing to do."""

    def connected(self) -> AbstractContextManager[None]:
        return nullcontext()

    def synchronize(self, total_timesteps: int, reset_num_timesteps: bool, rng: np.random.Generator, resets_env: bool) -> None:
        pass

    def own_callbacks(self, callback: MaybeCallback, progress_bar: bool) -> tuple[MaybeCallback, bool]:
        return callback, progress_bar

    def share_statistics(self) -> None:
        pass

    def start_rollout(self) -> None:
        pass

    def finish_rollout(self, is_complete: bool) -> bool:
        return is_complete


class DataParallel:
    """Serves one call of `learn`. It copies whole models between ranks, through the public methods of SB3's algorithms."""

    def __init__(self, model: BaseAlgorithm, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._first_timestep = 0
        self._increments = NormalizerIncrements(None)

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Meet the other ranks on entering and on leaving. After an error, disconnect so that none of them waits."""
        try:
            self._ranks.size = connection.size
            connection.gather(None)  # Connects first, so that an error from here on reaches the others.
            yield
            # This meeting also means that what rank 0's callbacks have written is there when `learn` returns.
            self._undo_drift(connection.gather(checksum(self._model.policy)))
        except BaseException:
            connection.close()
            raise
        finally:
            self._ranks.size = 1

    def synchronize(self, total_timesteps: int, reset_num_timesteps: bool, rng: np.random.Generator, resets_env: bool) -> None:
        """Give every rank the same model, and random numbers of its own."""
        model = self._model
        n_weights = sum(weight.numel() for weight in model.policy.parameters() if weight.requires_grad)
        require_same(
            {
                "the algorithm": type(model).__name__,
                "`total_timesteps`": total_timesteps,
                "`reset_num_timesteps`": bool(reset_num_timesteps),
                "the number of trainable weights": n_weights,
                "the shapes of `VecNormalize`'s statistics": [it.mean.shape for it in self._statistics()],
                **{f"`{name}`": getattr(model, name, None) for name in _SAME_EVERYWHERE},
            }
        )
        self._copy_main_model()
        assert model.env is not None
        separate_randomness(rng, model.env, resets_env)
        if connection.rank:
            model.set_logger(Logger(folder=None, output_formats=[]))

    def own_callbacks(self, callback: Any, progress_bar: bool) -> tuple[MaybeCallback, bool]:
        """Return `learn`'s arguments `callback` and `progress_bar` for this rank. Any progress bar joins the callbacks."""
        if not isinstance(callback, list):
            callback = [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
        return _for_this_rank(CallbackList([*callback, ProgressBarCallback()] if progress_bar else callback)), False

    def share_statistics(self) -> None:
        """Give every rank the `VecNormalize` statistics of rank 0."""
        own = self._statistics()
        for statistic, main in zip(own, connection.broadcast(own), strict=True):
            overwrite(statistic, main)

    def start_rollout(self) -> None:
        self._first_timestep = self._model.num_timesteps
        self._increments = NormalizerIncrements(self._model.get_vec_normalize_env())

    def finish_rollout(self, is_complete: bool) -> bool:
        """Pool the step counts and `VecNormalize`'s statistics, and return whether every rank completed its rollout.

        The ranks meet only here, so one that a callback has stopped waits for the others to finish their rollouts.
        """
        model, size = self._model, self._ranks.size
        own_steps = (model.num_timesteps - self._first_timestep) / size
        checksums = np.zeros(size)
        checksums[connection.rank] = checksum(model.policy)
        report = np.concatenate([[float(not is_complete), own_steps], checksums, *self._increments.own()])
        totals = connection.all_reduce(torch.from_numpy(report)).numpy()
        (n_stopped, n_steps), checksums, increments = np.split(totals, [2, 2 + size])
        model.num_timesteps = self._first_timestep + round(n_steps)
        self._increments.replace(increments)
        self._undo_drift(checksums)
        return not n_stopped

    def _copy_main_model(self) -> None:
        """Give every rank the weights, optimizer state and counters of rank 0, which alone may have loaded or pretrained."""
        model, file = self._model, io.BytesIO()
        if connection.rank == 0:
            torch.save(
                [model.get_parameters(), {name: getattr(model, name) for name in _COUNTERS if hasattr(model, name)}], file
            )
        contents = connection.broadcast(file.getvalue())
        if connection.rank:
            parameters, counters = torch.load(io.BytesIO(contents), map_location="cpu", weights_only=False)
            model.set_parameters(parameters, device=model.device)
            vars(model).update(counters)

    def _undo_drift(self, checksums: Iterable[float]) -> None:
        """Copy rank 0's model, with a warning, if the ranks' weights differ."""
        if len(set(checksums)) > 1:
            warn_user(
                "The ranks' weights have drifted apart, so all take rank 0's. Give every rank the same arguments, such as "
                "`learning_rate`, and have callbacks change the model alike on each. Different processors can cause this too."
            )
            self._copy_main_model()

    def _statistics(self) -> list[RunningMeanStd]:
        return running_statistics(self._model.get_vec_normalize_env())


def require_same(settings: dict[str, Any]) -> None:
    """Raise an error on every rank if their settings differ, which would leave some waiting for ever."""
    main, *others = connection.gather(settings)
    for rank, other in enumerate(others, start=1):
        for name, value in other.items():
            if value != main[name]:
                raise ValueError(
                    f"The ranks differ in {name}: {main[name]} on rank 0, {value} on rank {rank}. Give all the same."
                )


def checksum(policy: nn.Module) -> int:
    """Add up the weights' bits as whole numbers, so that the order of adding does not matter."""
    weights = torch.cat([weight.detach().flatten() for weight in policy.parameters()])
    return int(weights.float().view(torch.int32).sum(dtype=torch.int32))


def separate_randomness(rng: np.random.Generator, env: VecEnv, resets_env: bool) -> None:
    """Give each rank its own generators and environment seeds. They run one script, so they arrive with the same ones."""
    rank, pending = connection.rank, pending_seed(env)
    first_seed = connection.broadcast(int(rng.integers(2**30)) if pending is None else pending)
    if resets_env and (rank or pending is None):
        seed_for_training(env, first_seed, rank=rank)
    if rank:
        reseed(rng, [rng.integers(2**63), rank])
        set_random_seed(int(rng.integers(2**32)))  # Some environments draw from the global generators.


def running_statistics(normalizer: VecNormalize | None) -> list[RunningMeanStd]:
    """Return the live statistics of the returns, and then of each part of the observation."""
    return [] if normalizer is None else [normalizer.ret_rms, *observation_statistics(normalizer).values()]


def overwrite(statistic: RunningMeanStd, source: RunningMeanStd) -> None:
    vars(statistic).update(vars(source.copy()))


class NormalizerIncrements:
    """Tracks what one rank adds to `VecNormalize`'s statistics during a rollout, so that the ranks can pool it."""

    def __init__(self, normalizer: VecNormalize | None) -> None:
        self._normalizer = normalizer
        self._starts = [statistic.copy() for statistic in running_statistics(normalizer)]

    def own(self) -> list[np.ndarray]:
        """Return each statistic's count, sum and sum of squares since the start, measured from the mean at the start."""
        increments = []
        for start, now in zip(self._starts, running_statistics(self._normalizer), strict=True):
            shift = now.mean - start.mean
            squares = now.count * (now.var + shift**2) - start.count * start.var
            increments.append(np.concatenate([[now.count - start.count], np.ravel(now.count * shift), np.ravel(squares)]))
        return increments

    def replace(self, increments: np.ndarray) -> None:
        """Go back to the statistics at the start, and add `increments`: the sum of all ranks', joined into one vector."""
        for start, now in zip(self._starts, running_statistics(self._normalizer), strict=True):
            (count,), moments, increments = np.split(increments, [1, 1 + 2 * start.mean.size])
            if count > 0:
                shift, mean_square = moments.reshape(2, *start.mean.shape) / count
                overwrite(now, start)
                now.update_from_moments(start.mean + shift, np.maximum(mean_square - shift**2, 0), count)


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
