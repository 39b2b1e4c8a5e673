"""What every recurrent model has, on-policy or not: `predict`, the frame of `learn`, its schedules and its seed."""

import math
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate
from torch.optim import Optimizer

from sb3_recurrent.algorithms.arguments import CHECKS, SCHEDULES, checked
from sb3_recurrent.algorithms.assignments import FOLLOWED, Assignments
from sb3_recurrent.algorithms.callback_checks import check_callbacks, end_timed_evaluations
from sb3_recurrent.algorithms.env_owner import EnvOwner
from sb3_recurrent.batches import RNNStates
from sb3_recurrent.checkpoints.savable import RunState
from sb3_recurrent.checks import number, warn_user
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.distributed.parallel import DataParallel, SingleProcess
from sb3_recurrent.envs.nested import Flattening
from sb3_recurrent.fast.prediction import fastest_predict
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.schedules import DecaySchedule
from sb3_recurrent.torch_modes import reseed, without_tf32
from sb3_recurrent.training.collector import Position
from sb3_recurrent.vec_env.faults import dead_worker_named, statistics_protected
from sb3_recurrent.vec_env.normalization import kept_statistics, scales_observations
from sb3_recurrent.vec_env.seeding import seed_for_training
from sb3_recurrent.vec_env.slips import slips_named
from sb3_recurrent.vec_env.worker_choice import TimedCopies
from sb3_recurrent.vec_env.wrapping import drain_replies, transposed_keys

SelfModel = TypeVar("SelfModel", bound="RecurrentModel")

DEFAULT_TIMESTEPS = 100_000


class RecurrentModel(EnvOwner):
    """Comes before SB3's `OnPolicyAlgorithm` or `OffPolicyAlgorithm` among an algorithm's parents.

    The algorithm supplies `_build_policy`, and steps the environments with `_collecting` and `_play`.
    """

    _checks, _schedule_names = CHECKS, SCHEDULES
    _of_this_process = (*EnvOwner._of_this_process, "_assignments", "_rng")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "policy" and hasattr(value, "_orig_mod"):
            warn_user("`torch.compile` covers `forward`, which neither training nor `predict` calls. It is left out.")
            value = value._orig_mod
        super().__setattr__(name, value)

    def _setup_model(self) -> None:
        if not hasattr(self, "observation_space"):
            raise ValueError(
                f"`env` is needed to build a model. To use a saved one without it, call `{type(self).__name__}.load(path)`."
            )
        self._check_arguments()
        for name in self.policy_kwargs.keys() & Flattening._fields:
            raise TypeError(f"`{name}` is an argument of {type(self).__name__} itself. Move it out of `policy_kwargs`.")
        self.verbose = 0 if connection.rank else self.verbose
        if self.env is not None:
            self._transposed_keys = transposed_keys(self.env)
        self._setup_lr_schedule()
        reseed(self._rng, np.random.randint(2**31))
        self.set_random_seed(self.seed)
        self.policy = self._build_policy()
        self._last_lstm_states = self.policy.initial_states(self.n_envs)
        self._assignments = self._note_settings()

    def _check_arguments(self) -> None:
        vars(self).update({name: checked(name, value, self._checks) for name, value in vars(self).items()})

    def _build_policy(self) -> RecurrentActor:
        raise NotImplementedError

    @cached_property
    def _rng(self) -> np.random.Generator:
        """The generator from which all of the model's randomness flows."""
        return np.random.default_rng()

    def _note_settings(self) -> Assignments:
        return Assignments({name: getattr(self, name, None) for name in FOLLOWED})

    _assignments = cached_property(_note_settings)  # For a subclass with its own `_setup_model`.

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        """Return the action for one observation or a batch of them, and the state to pass to the next call.

        Args:
            state: What the last call returned: arrays with the environments on axis 1. `None` is an empty memory.
            episode_start: Whether each environment's episode starts with this observation; one value serves all.
            action_masks: The legal actions. A model that was trained with masks needs them.
        """
        masks = {} if action_masks is None else {"action_masks": action_masks}  # A policy's own `predict` may take none.
        return fastest_predict(self.policy)(observation, state, episode_start, deterministic, **masks)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model's own generator, the global ones as in SB3, and the environments, apart from other runs'."""
        if seed is None:
            return
        super().set_random_seed(seed)
        reseed(self._rng, seed)
        if self.env is not None:
            seed_for_training(self.env, seed)

    # Learning.

    def learn(
        self: SelfModel,
        total_timesteps: int = DEFAULT_TIMESTEPS,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfModel:
        """Train for `total_timesteps` steps, by default 100,000, rounded up to whole rollouts.

        `tb_log_name` is by default the algorithm's name. Under `torchrun` all ranks train one model.
        """
        self._check_ready_to_train()
        if self.env is None:
            raise ValueError("The model has no environment to learn in. Pass one to `load(path, env)` or `set_env(env)`.")
        tb_log_name = self._algorithm_name() if tb_log_name is None else tb_log_name
        was_grad_enabled = torch.is_grad_enabled()
        self._data_parallel = DataParallel(self, self._ranks) if connection.size > 1 else SingleProcess()
        try:
            with (
                without_tf32(self.device),
                self._data_parallel.connected(),
                dead_worker_named(self.env),
                slips_named(self.env),
            ):
                self._learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
                end_timed_evaluations(callback)
                return self
        except KeyboardInterrupt:
            self._on_interrupt()
            raise
        finally:
            self._data_parallel = SingleProcess()
            torch.set_grad_enabled(was_grad_enabled)  # A Ctrl-C inside the exit of `no_grad` leaves gradients off.

    def _learn(
        self, n_steps: int, callback: MaybeCallback, log_interval: int, log_name: str, resets: bool, progress_bar: bool
    ) -> None:
        """Run the loop of collecting and training, which is SB3's."""
        super().learn(n_steps, callback, log_interval, log_name, resets, progress_bar)  # type: ignore[safe-super]

    def _on_interrupt(self) -> None:
        """Leave the model fit to be played, after a Ctrl-C in `learn`."""

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None
        if total_timesteps != math.inf:
            total_timesteps = math.ceil(number("total_timesteps", total_timesteps, low=0))
        drain_replies(self.env)
        self._prepare_to_learn()
        check_callbacks(callback, self.env, self.policy.requires_masks)
        resets_env = reset_num_timesteps or self._last_obs is None
        self._data_parallel.synchronize(total_timesteps, reset_num_timesteps, self._rng, resets_env)
        callback, progress_bar = self._data_parallel.own_callbacks(callback, progress_bar)
        if resets_env or self._has_lost_episodes():
            self._start_new_episodes()
        with statistics_protected(self.env):
            total_timesteps, callback = super()._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            self._check_first_observation(self.env)
        self._reset_watch.start(self.env, [])
        if isinstance(self.env.unwrapped, TimedCopies):
            self.env.unwrapped.start_timing()
        self.policy.requires_statistics = scales_observations(kept_statistics(self))
        self._data_parallel.share_statistics()
        self._update_current_progress_remaining(self.num_timesteps, max(total_timesteps, 1))
        return total_timesteps, callback

    def _prepare_to_learn(self) -> None:
        """Take up what a script has assigned since the last `learn`, and check the policy against the environment."""
        self._check_arguments()
        self._follow_learning_rate()
        if _shapes(self._last_lstm_states) != _shapes(self.policy.initial_states(self.n_envs)):
            self._start_new_episodes()
        self._fit_env_to_policy()

    # Schedules.

    def _present_value(self, name: str) -> Any:
        """Return the value that the attribute `name`, a number or a schedule, has now. All schedules are evaluated here."""
        setting = getattr(self, name)
        return setting(self._current_progress_remaining) if callable(setting) else setting

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may overshoot, and a linear schedule would then turn the learning rate negative.
        self._current_progress_remaining = max(1 - num_timesteps / total_timesteps, 0.0)
        self._age_schedules()

    def _age_schedules(self) -> None:
        for name in *self._schedule_names, "lr_schedule":
            schedule = getattr(self, name, None)
            schedule = schedule.value_schedule if isinstance(schedule, FloatSchedule) else schedule
            if isinstance(schedule, DecaySchedule):
                schedule.age = self.age

    def _update_learning_rate(self, optimizers: list[Optimizer] | Optimizer) -> None:
        self._follow_learning_rate()
        rate = number("learning_rate", self._present_value("lr_schedule"), low=0) * self._rate_share()
        self.logger.record("train/learning_rate", rate)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, rate)

    def _rate_share(self) -> float:
        """Return the share of the scheduled learning rate that the next update gets."""
        return 1.0

    def _follow_learning_rate(self) -> None:
        """Make the schedule anew for a new `learning_rate`, unless the script has assigned the schedule too."""
        changes = self._assignments.changes(learning_rate=self.learning_rate, lr_schedule=self.lr_schedule)
        self.learning_rate = changes.get("learning_rate", self.learning_rate)
        if changes.keys() == {"learning_rate"}:
            self._setup_lr_schedule()
            self._assignments.changes(lr_schedule=self.lr_schedule)

    # What `Savable` asks for.

    def _run_state(self) -> RunState:
        obs, episode_starts, states = self._position
        memory = [[part.cpu().numpy() for part in state] for state in states]
        random_state = self._rng.bit_generator.state
        return RunState(obs, episode_starts, memory, random_state, self.policy.requires_masks, kept_statistics(self))

    def _restore_run(self, run: RunState) -> None:
        self.policy.requires_masks = bool(run.requires_masks)
        self._age_schedules()
        if run.random_state is not None:
            run.restore_generator(self._rng)
        self._start_new_episodes()
        if run.obs is None or connection.rank:  # The saved episodes are rank 0's.
            return
        states = run.states_like(self._last_lstm_states, self.n_envs, self.policy.observation_adapter)
        if states is not None:
            self._move_to(Position(run.obs, run.episode_starts, states))
        elif self.env is not None:
            warn_user(
                "The file holds no memory for the episodes in progress (sb3-contrib's never do), so `learn` will reset the "
                "environment in spite of `force_reset=False`."
            )

    def _after_new_weights(self) -> None:
        self.policy.requires_masks |= self._env_has_masks()  # Weights do not say whether they were trained with masks.
        self.policy.requires_statistics = scales_observations(kept_statistics(self))

    @classmethod
    def _algorithm_name(cls) -> str:
        """Name the nearest of our own classes, so that a user's subclass and its parent open each other's files."""
        return next(parent.__name__ for parent in cls.__mro__ if parent.__module__.startswith(f"{__package__}."))


def _shapes(states: RNNStates) -> list[list[tuple[int, ...]]]:
    return [[part.shape for part in state] for state in states]
