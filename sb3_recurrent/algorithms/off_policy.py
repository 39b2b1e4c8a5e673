"""The base class of off-policy algorithms: collect a few steps into the replay buffer, and learn from all that it holds."""

import math
import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import configure_logger, should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.algorithms.averaging import AveragingModel
from sb3_recurrent.algorithms.callback_checks import warn_if_never_due
from sb3_recurrent.batches import ReplayBatch
from sb3_recurrent.capacity import host_capacity, require_capacity
from sb3_recurrent.checks import warn_user
from sb3_recurrent.cloning.demonstrations import read_experience
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.files import File
from sb3_recurrent.policies.sac_policy import RecurrentSACPolicy
from sb3_recurrent.rollouts.replay import STATE_EVERY, RecurrentReplayBuffer
from sb3_recurrent.rollouts.replay_files import fill_experience, read_experience_file, write_experience_file
from sb3_recurrent.torch_modes import draw_seed, evaluation_mode, global_torch_seed, without_tf32
from sb3_recurrent.training.acting import ActorActing
from sb3_recurrent.training.collector import Transition
from sb3_recurrent.training.diagnosis import Diagnosis
from sb3_recurrent.training.recorder import Recorder, require_rescalable
from sb3_recurrent.training.replay_statistics import ReplayStatistics
from sb3_recurrent.vec_env.gymnasium_vector import check_autoreset, was_resetting
from sb3_recurrent.vec_env.normalization import ObservationScaler, frozen_normalizer, kept_statistics

_EARLY_STEPS, _PATIENCE = 20_000, 5000
_UPKEEP_EVERY, _STATES_PER_UPKEEP = 256, 512
_LARGEST_DEFAULT_SIZE, _DEFAULT_SHARE_OF_RAM = 1_000_000, 0.25
_LONGEST_REFILL, _LOGGED_LENGTH = 10_000, 1000


class RecurrentOffPolicyAlgorithm(AveragingModel, OffPolicyAlgorithm):
    """Collects steps with a recurrent policy, and replays them as sequences. A subclass supplies `update`."""

    policy: RecurrentSACPolicy
    sequence_length: int
    context_length: int
    refresh_states: bool
    _of_this_process = (*AveragingModel._of_this_process, "_replay_statistics", "_diagnosis", "_age_stored")
    _age_stored = 0
    """The model's age when it last stored a step."""

    def _learn(
        self, n_steps: int, callback: MaybeCallback, log_interval: int, log_name: str, resets: bool, progress_bar: bool
    ) -> None:
        """Collect and train in turn. SB3's own loop counts `learning_starts` anew in each call, and not in the buffer."""
        total_timesteps, callback = self._setup_learn(n_steps, callback, resets, log_name, progress_bar)
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total_timesteps:
            age = self.age
            rollout = self.collect_rollouts(self.env, callback, self._train_freq(), self.replay_buffer, log_interval)
            if not rollout.continue_training:
                break
            if self._has_enough_steps():
                self.train(self._n_gradient_steps(age), self.batch_size)
        else:
            self._leave_mean_if_done()
        callback.on_training_end()

    def _train_freq(self) -> TrainFreq:
        given: Any = self.train_freq
        frequency, unit = given if isinstance(given, list | tuple) else (given, "step")
        return TrainFreq(frequency, TrainFrequencyUnit(unit))

    def _n_gradient_steps(self, age_before: int) -> int:
        """Return how many updates are due for the steps that were collected since the model had this age."""
        if self.gradient_steps == "auto":
            return _updates_by(self.age) - _updates_by(age_before)
        return self.age - age_before if self.gradient_steps == -1 else self.gradient_steps

    def _has_enough_steps(self) -> bool:
        return self.replay_buffer.size() >= self._steps_to_start() or self.replay_buffer.full

    def _steps_to_start(self) -> int:
        """A trained model without its buffer waits for longer. On a handful of steps it would forget all others."""
        return max(self.learning_starts, min(self.age // 4, _LONGEST_REFILL), 1)

    # Collecting.

    def collect_rollouts(  # type: ignore[override]
        self,
        env: Any,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: RecurrentReplayBuffer,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Add `train_freq` steps or episodes to the buffer, or fewer if a callback stops training."""
        self.policy.set_training_mode(False)
        callback.on_rollout_start()
        if self._age_stored != self.age:  # An error or a Ctrl-C came between a step and its storing.
            replay_buffer.experience.break_off()
        n_steps = n_episodes = 0
        acting = ActorActing(self.policy, env.num_envs, draw_seed(self._rng))
        with self._collecting(acting, env, callback) as collector:
            recorder = Recorder(replay_buffer, collector, self.policy.observation_adapter)
            for step, endings in self._play(collector, callback, sys.maxsize, {"replay_buffer": replay_buffer}):
                recorder.store(step, endings)
                self._age_stored = self.age
                n_steps, n_episodes = n_steps + 1, n_episodes + self._count_episodes(step, log_interval)
                if not should_collect_more_steps(train_freq, n_steps, n_episodes):
                    break
            if collector.was_stopped:
                recorder.store(collector.last_step, collector.endings(collector.last_step))
                self._age_stored = self.age
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        if not collector.was_stopped:
            callback.on_rollout_end()
        return RolloutReturn(n_steps * env.num_envs, n_episodes, not collector.was_stopped)

    def _count_episodes(self, step: Transition, log_interval: int | None) -> int:
        """Return how many episodes ended with a step, and write the log at every `log_interval` of them.

        In a task that never ends, each thousand steps stand for an episode.
        """
        assert self.env is not None
        before = self._episode_num
        self._episode_num += int((step.dones & ~was_resetting(self.env)).sum())
        if log_interval and (
            self._episode_num // log_interval > before // log_interval
            or self._reward_meter.n_steps >= log_interval * _LOGGED_LENGTH * self.n_envs
        ):
            self.dump_logs()
        return self._episode_num - before

    # Learning.

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Call `update` on `gradient_steps` batches from the buffer."""
        policy, buffer, scale = self.policy, self.replay_buffer, self._scaler().apply
        if not buffer.size():
            raise ValueError("The replay buffer is empty. Call `learn` or `add_episodes` first.")
        if not hasattr(self, "_logger"):  # SB3 makes it in `learn`.
            self._logger = configure_logger(self.verbose)
        statistics = self._replay_statistics
        if buffer.experience.end >= statistics.n_rows_seen + _UPKEEP_EVERY or not statistics.n_rows_seen:
            self._diagnose(statistics.take_in_new_rows(policy, scale))
            if self.refresh_states:
                policy.set_training_mode(False)
                buffer.refresh_states(_STATES_PER_UPKEEP, policy.final_state, scale)
        self._update_learning_rate(policy.optimizer)
        policy.set_training_mode(True)
        length = min(self.sequence_length, batch_size)  # Or a sequence's last steps would never be learnt from.
        with global_torch_seed(draw_seed(self._rng), policy.device), policy.stand_ins.checked_once():
            for _ in range(gradient_steps):
                self._n_updates += 1
                batch = buffer.sample(batch_size, length, self.context_length, self._rng, scale)
                self.update(batch._replace(rewards=statistics.bounded(batch.rewards)))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def update(self, batch: ReplayBatch) -> None:
        """Take one gradient step."""
        raise NotImplementedError(f"{type(self).__name__} must implement `update`.")

    def _diagnose(self, places: np.ndarray) -> None:
        experience = self.replay_buffer.experience
        steps = experience.rewards[places], experience.is_first[places]
        for name, figure in self._diagnosis.read_rewards(*steps, self.n_envs, self.ep_info_buffer, self.num_timesteps).items():
            self.logger.record(f"diagnosis/{name}", float(figure))

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._n_updates == 0, "learning_rate", patience=_PATIENCE)

    def _scaler(self) -> ObservationScaler:
        return ObservationScaler(self._vec_normalize_env or (None if self.env else frozen_normalizer(kept_statistics(self))))

    # Experience from elsewhere.

    def save_replay_buffer(self, path: File) -> None:
        """Save the buffer as arrays, without a pickle. If saving fails, a file that was at `path` is untouched."""
        write_experience_file(path, self.replay_buffer.experience, self.policy.action_adapter)

    def load_replay_buffer(self, path: File, truncate_last_traj: bool = True) -> None:
        """Replace the buffer by a saved one. It may come from another network, or from another number of environments.

        A trained model keeps its running statistics, since they have mostly seen these steps already.
        `truncate_last_traj` is SB3's, and changes nothing: an episode in progress always ends where it was saved.
        """
        saved = read_experience_file(path)
        buffer = self._new_buffer(least_auto_size=saved.n_rows)  # The file may come from a machine with more memory.
        fill_experience(buffer.experience, saved, self.policy.observation_adapter, self.policy.action_adapter)
        del saved
        self._use_buffer(buffer)
        self._adopt_rows(first_row=0, keeps_moments=self._n_updates > 0)

    def add_episodes(self, episodes: Iterable[Any]) -> None:
        """Put recorded episodes into the buffer.

        Args:
            episodes: Each is a dict or an object, as Minari's are, with `observations` (the final one included), `actions`,
                `rewards`, `terminations` and perhaps `action_masks`. Observations are raw, even under `VecNormalize`.
        """
        experience = self.replay_buffer.experience
        first_row, recorded = experience.end, read_experience(episodes, self.policy)
        n_rows = sum(len(fields["rewards"]) for fields in recorded)
        if n_rows > experience.capacity:
            raise ValueError(
                f"The episodes have {n_rows:,} observations, but `buffer_size` is {experience.capacity:,}. Raise it."
            )
        for fields in recorded:
            experience.append(fields)
        self._adopt_rows(first_row)

    def _adopt_rows(self, first_row: int, keeps_moments: bool = False) -> None:
        if self.env is not None:
            self._restore_normalizer()
        if self._vec_normalize_env is not None and self._vec_normalize_env.training and not self._n_updates:
            self._replay_statistics.teach(self._vec_normalize_env, first_row)  # Or it would clip them all alike.
        policy, scale = self.policy, self._scaler().apply
        self._replay_statistics.take_in_new_rows(policy, scale, keeps_moments)
        with evaluation_mode(policy), without_tf32(self.device):
            self.replay_buffer.compute_states(first_row, policy.final_state, policy.empty_state, scale)
        policy.requires_masks |= self.replay_buffer.experience.masks is not None

    # Building.

    def _setup_model(self) -> None:
        if connection.size > 1:
            raise ValueError(f"{type(self).__name__} trains in one process. Start the script without `torchrun`.")
        super()._setup_model()
        if self.replay_buffer is None:  # As SB3's constructor leaves it.
            del self.replay_buffer

    @cached_property
    def replay_buffer(self) -> RecurrentReplayBuffer:  # type: ignore[override]
        """A loaded model makes it when it is first needed, and so can play on a machine that is too small for it."""
        return self._new_buffer()

    @cached_property
    def _replay_statistics(self) -> ReplayStatistics:
        return ReplayStatistics(self.replay_buffer)

    def _use_buffer(self, buffer: RecurrentReplayBuffer) -> None:
        self.replay_buffer, self._replay_statistics = buffer, ReplayStatistics(buffer)

    def _new_buffer(self, least_auto_size: int = 0) -> RecurrentReplayBuffer:
        policy = self.policy
        parts = policy.observation_adapter, policy.action_adapter, policy.initial_states(1).pi
        step_bytes, size = RecurrentReplayBuffer.bytes_per_step(*parts), self.buffer_size
        if size == "auto":
            size = max(least_auto_size, min(_LARGEST_DEFAULT_SIZE, int(_DEFAULT_SHARE_OF_RAM * host_capacity()) // step_bytes))
        require_capacity(size * step_bytes, torch.device("cpu"), f"A replay buffer of {size:,} steps", "Lower `buffer_size`.")
        return RecurrentReplayBuffer(size, *parts, policy.reset_memory)

    def check_buffer(self) -> None:
        """Raise an error unless the buffer can serve the environments' steps as sequences."""
        require_rescalable(self._scaler(), self.policy.observation_adapter)
        least_size = max(4 * STATE_EVERY, 2 * min(self.sequence_length, self.batch_size)) * self.n_envs
        if self.replay_buffer.buffer_size < least_size:
            raise ValueError(
                f"`buffer_size` must be at least {least_size:,} for {self.n_envs} environment(s) and this `sequence_length`."
            )

    def _setup_learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        total_timesteps, callback = super()._setup_learn(total_timesteps, *args, **kwargs)
        if self.num_timesteps < total_timesteps < math.inf:
            frequency, unit = self._train_freq()
            per_round = frequency if unit is TrainFrequencyUnit.STEP else 1
            n_calls = per_round * math.ceil((total_timesteps - self.num_timesteps) / (per_round * self.n_envs))
            warn_if_never_due(callback, n_calls, self.n_envs, self.num_timesteps)
        return total_timesteps, callback

    def _prepare_to_learn(self) -> None:
        super()._prepare_to_learn()
        assert self.env is not None
        if self._replay_statistics.buffer is not self.replay_buffer:  # A script has assigned one.
            self._use_buffer(self.replay_buffer)
        check_autoreset(self.env, self.policy)
        self.check_buffer()
        if self.action_noise is not None:
            raise ValueError(f"{type(self).__name__} takes no `action_noise`. To explore more, raise `target_entropy`.")
        if self._n_updates and not self._has_enough_steps():
            warn_user(
                "The model has been trained, but its replay buffer holds few steps or none. It learns again once that holds a "
                f"quarter of its age, at most {_LONGEST_REFILL:,} steps and at least `learning_starts`. `save` leaves the "
                "buffer out. To keep it, call `save_replay_buffer` beside `save`, and `load_replay_buffer` after `load`."
            )

    def _start_new_episodes(self) -> None:
        super()._start_new_episodes()
        if "replay_buffer" in vars(self):
            self.replay_buffer.experience.break_off()

    def _prepare_for(self, env: VecEnv) -> None:
        super()._prepare_for(env)
        self._diagnosis.start_over(self.ep_info_buffer)


def _updates_by(age: int) -> int:
    """Return the updates that `gradient_steps="auto"` has taken by this age: one in two steps, and later one in four."""
    return (age + min(age, _EARLY_STEPS)) // 4
