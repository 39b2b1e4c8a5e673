"""What every recurrent model has, on-policy or not: its environments, its place in their episodes, and its seed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import FloatSchedule, check_for_correct_spaces, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch.optim import Optimizer

from sb3_recurrent.algorithms.arguments import CHECKS, SCHEDULES, checked
from sb3_recurrent.algorithms.assignments import FOLLOWED, Assignments
from sb3_recurrent.algorithms.callback_checks import check_callbacks, describe_schedules, end_timed_evaluations, evaluators_in
from sb3_recurrent.batches import RNNStates
from sb3_recurrent.checkpoints.savable import RunState, Savable
from sb3_recurrent.checks import number, verbosity, warn_user
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.distributed.parallel import DataParallel, SingleProcess
from sb3_recurrent.distributed.ranks import Ranks
from sb3_recurrent.envs.nested import MAX_ENTITIES, Flattening, lists_in
from sb3_recurrent.envs.paths import is_nested
from sb3_recurrent.fast.prediction import fastest_predict
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.schedules import DecaySchedule
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import ObservationAdapter, flat_space
from sb3_recurrent.torch_modes import reseed, without_tf32
from sb3_recurrent.training.collector import Acting, Collector, Endings, Position, Transition
from sb3_recurrent.vec_env.episodes import RewardMeter, SmallReturns, own_number, reported_episode
from sb3_recurrent.vec_env.faults import check_step, dead_worker_named, statistics_protected
from sb3_recurrent.vec_env.masks import offers_masks
from sb3_recurrent.vec_env.normalization import (
    hand_over_statistics,
    kept_statistics,
    normalized_as_in_training,
    scales_observations,
    statistics_to_keep,
)
from sb3_recurrent.vec_env.seeding import seed_for_training, spread_pending_seed
from sb3_recurrent.vec_env.sharing import ResetWatch
from sb3_recurrent.vec_env.slips import StepReader, check_reset, check_scaled_parts, check_stacking, slips_named
from sb3_recurrent.vec_env.worker_choice import TimedCopies
from sb3_recurrent.vec_env.wrapping import (
    all_ignored_keys,
    copies_of,
    drain_replies,
    flat_env,
    ignored_paths,
    is_maker,
    make_env,
    refuse_other_count,
    transposed_keys,
    wrap_env,
)

SelfModel = TypeVar("SelfModel", bound="RecurrentModel")

DEFAULT_TIMESTEPS = 100_000
_COLLABORATORS = ("_assignments", "_ranks", "_data_parallel", "_collector", "_reset_watch", "_small_returns", "_reward_meter")
_NO_RESET_WHILE_LEARNING = (
    "`set_env` cannot reset the environment during `learn`. Stop `learn` with the callback, call `set_env`, and go on with "
    "`learn(..., reset_num_timesteps=False)`."
)


class RecurrentModel(Savable):
    """Comes before SB3's `OnPolicyAlgorithm` or `OffPolicyAlgorithm` among an algorithm's parents.

    The algorithm supplies `_build_policy`, and steps the environments with `_collecting` and `_play`.
    """

    policy: RecurrentActor
    _checks, _schedule_names = CHECKS, SCHEDULES
    _of_this_process = (*Savable._of_this_process, *_COLLABORATORS, "_rng", "_last_lstm_states")
    _collector: Collector | None = None
    """That of the rollout in progress."""
    _data_parallel: SingleProcess | DataParallel = SingleProcess()
    _transposed_keys: list[str] | None = None
    """The images that the environment gives with their channels last, for export. Older files do not say."""
    ignore_keys: Any = ()
    max_entities = MAX_ENTITIES

    def __init__(
        self,
        policy: type[BasePolicy],
        env: Any,
        *,
        ignore_keys: Any = (),
        max_entities: int = MAX_ENTITIES,
        use_sde: bool = False,
        verbose: int = 0,
        **kwargs: Any,
    ) -> None:
        # SB3 gets no environment, since it would refuse unbounded actions.
        super().__init__(policy, None, use_sde=False, verbose=verbosity(verbose), **kwargs)
        self.use_sde = use_sde  # The policy checks it, with a message of its own.
        self.device = connection.own_device(self.device)
        self.ignore_keys, self.max_entities = ignore_keys, max_entities
        if env is not None:
            self._take_first_env(make_env(env, self.verbose), kwargs.get("monitor_wrapper", True))

    def _take_first_env(self, given: Any, monitor_wrapper: bool) -> None:
        self.ignore_keys, self.max_entities = flattening = Flattening.of(vars(self))
        flat = flat_env(given, flattening)
        ObservationAdapter(flat.observation_space)  # The adapters explain the spaces that SB3 would only trip over.
        ActionAdapter(flat.action_space)
        env = self.env = self._wrap_env(flat, self.verbose, monitor_wrapper)
        self.ignore_keys = all_ignored_keys(env, self.ignore_keys)
        spread_pending_seed(env)
        lists = lists_in(env.observation_space).values()
        self.max_entities = max((part.max_entities for part in lists), default=self.max_entities)  # They may come padded.
        is_only_nested = is_nested(given.observation_space) and not (lists or self.ignore_keys)
        self.observation_space = given.observation_space if is_only_nested else env.observation_space
        self.action_space, self.n_envs, self._vec_normalize_env = env.action_space, env.num_envs, unwrap_vec_normalize(env)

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

    @cached_property
    def _ranks(self) -> Ranks:
        return Ranks()

    @cached_property
    def _reset_watch(self) -> ResetWatch:
        return ResetWatch()

    @cached_property
    def _small_returns(self) -> SmallReturns:
        return SmallReturns()

    @cached_property
    def _reward_meter(self) -> RewardMeter:
        return RewardMeter()

    # Using the model.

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

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Go on in another environment, or another number of them. Of a function, as many are made as the model has."""
        flattening = Flattening.of(vars(self))
        env = wrap_env(copies_of(env, self.n_envs, flattening) if is_maker(env) else env, flattening, self.verbose)
        check_for_correct_spaces(env, flat_space(self.observation_space), self.action_space)
        if not force_reset:
            refuse_other_count(env.num_envs, self.n_envs)
        elif self._collector is not None:
            raise ValueError(_NO_RESET_WHILE_LEARNING)
        if env is not self.env:
            self._prepare_for(env)
        self._normalization = kept_statistics(self)
        hand_over_statistics(self._normalization, env)
        self.env, self.n_envs, self._vec_normalize_env = env, env.num_envs, unwrap_vec_normalize(env)
        self._transposed_keys = transposed_keys(env)
        if force_reset:
            self._start_new_episodes()

    def _prepare_for(self, env: VecEnv) -> None:
        """Make anew what belongs to an environment, before the model moves to `env`."""
        spread_pending_seed(env)
        self._reset_watch = ResetWatch()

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
        finally:
            self._data_parallel = SingleProcess()
            torch.set_grad_enabled(was_grad_enabled)  # A Ctrl-C inside the exit of `no_grad` leaves gradients off.

    def _learn(
        self, n_steps: int, callback: MaybeCallback, log_interval: int, log_name: str, resets: bool, progress_bar: bool
    ) -> None:
        """Run the loop of collecting and training, which is SB3's."""
        super().learn(n_steps, callback, log_interval, log_name, resets, progress_bar)  # type: ignore[safe-super]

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
        assert self.env is not None
        self._check_arguments()
        self._follow_learning_rate()
        if _shapes(self._last_lstm_states) != _shapes(self.policy.initial_states(self.n_envs)):
            self._start_new_episodes()

        self.env = normalized_as_in_training(self, self.env, training=True)
        self._vec_normalize_env, self._normalization = unwrap_vec_normalize(self.env), statistics_to_keep(self.env)
        check_stacking(self.env)
        check_scaled_parts(self.env, ignored_paths(self.env))
        has_masks = self._env_has_masks()
        if has_masks:
            self.policy.require_mask_arguments()
        elif self.policy.requires_masks:
            warn_user("The model was trained with action masks, but this environment has no `action_masks()`.")
        self.policy.requires_masks = has_masks

    def _check_first_observation(self, env: VecEnv) -> None:
        obs, self._last_obs = self._last_obs, None  # After an error the next `learn` resets the environments.
        check_reset(env)
        obs = StepReader(env).observations(obs)
        check_step(env, self.policy.observation_adapter, self.num_timesteps, obs, None, self.policy.has_finite_features)
        self._last_obs = self._reset_watch.last_obs = obs

    def _env_has_masks(self) -> bool:
        return self.env is not None and bool(self.policy.action_adapter.choices) and offers_masks(self.env)

    # Stepping the environments.

    @contextmanager
    def _collecting(self, acting: Acting, env: VecEnv, callback: BaseCallback) -> Iterator[Collector]:
        """Yield a collector that starts where the model is. However the block ends, learning can go on afterwards."""
        if self._last_obs is None:
            raise ValueError(_NO_RESET_WHILE_LEARNING)
        describe_schedules(self.logger)
        if isinstance(env.unwrapped, TimedCopies):
            env.unwrapped.advise_workers()
        if self._has_lost_episodes():
            self._move_to(Position(env.reset(), np.ones(env.num_envs, bool), self._last_lstm_states))
        self._reset_watch.start(env, evaluators_in(env, callback))
        collector = self._collector = Collector(acting, env, self._position)
        try:
            self._data_parallel.start_rollout()
            with without_tf32(self.device), statistics_protected(env):
                yield collector
        finally:
            self._move_to(collector.final_position())
            self._collector, self._reset_watch.last_obs = None, self._last_obs
            if not collector.is_watched:
                self._reset_watch.pass_over_step()

    def _play(
        self, collector: Collector, callback: BaseCallback, length: int, variables: dict[str, Any]
    ) -> Iterator[tuple[Transition, Endings]]:
        """Take `length` steps, or fewer if the callback stops training. Yield each, with the episodes that it ended.

        The callback's `locals` are `variables`, and the fields of the step and of its move.
        """
        env = collector.env
        variables = {"self": self, "env": env, "callback": callback, "policy": self.policy, "device": self.device} | variables
        for n_steps in range(length):
            position = collector.position
            timestep = self.num_timesteps + env.num_envs * self._ranks.size
            step = collector.step(timestep)
            self.age += timestep - self.num_timesteps
            self.num_timesteps = timestep
            self._small_returns.restore(env, step.rewards, step.dones, step.infos)
            if collector.is_watched:
                self._move_to(position)  # Callbacks expect `_last_obs` to be what the agent acted on.
                self._reset_watch.pass_over_step()
                variables.update(zip(step._fields + step.move._fields, step + step.move, strict=True), n_steps=n_steps)
                callback.update_locals(variables)
                if not callback.on_step():
                    collector.was_stopped = True
                    return
                if self._reset_watch.has_seen_reset():  # A callback has evaluated in this environment.
                    collector.interrupt()
                    self._reset_watch.start(env, evaluators_in(env, callback))
            self._update_info_buffer(step.infos, step.dones)
            self._reward_meter.add(env, step.rewards)
            yield step, collector.endings(step)

    def dump_logs(self, *args: Any, **kwargs: Any) -> None:
        """Write SB3's log, and the mean reward since the last time, which a task that never ends has too."""
        if self._reward_meter.n_steps:
            self.logger.record("rollout/reward_per_step", self._reward_meter.take_mean())
        super().dump_logs(*args, **kwargs)

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        """Note the finished episodes and their successes for the log, as SB3 does, but only what is a number."""
        assert self.ep_info_buffer is not None and self.ep_success_buffer is not None
        for index, info in enumerate(infos):
            if "episode" not in info and "is_success" not in info:
                continue
            is_done = dones is not None and bool(dones[index])
            episode = reported_episode(info, index, len(infos), is_done)
            if episode is not None:
                self.ep_info_buffer.append(episode)
            success = own_number(info.get("is_success"), index, len(infos))
            if is_done and success is not None:
                self.ep_success_buffer.append(success)

    @property
    def _position(self) -> Position:
        """Between rollouts it is kept in SB3's and sb3-contrib's attributes, which scripts read and assign."""
        if self._collector is not None:
            return self._collector.position
        return Position(self._last_obs, self._last_episode_starts, self._last_lstm_states)

    def _move_to(self, position: Position) -> None:
        self._last_obs, self._last_episode_starts, self._last_lstm_states = position

    def _start_new_episodes(self) -> None:
        """Empty the memory, and make the next `learn` reset the environments."""
        self._move_to(Position(None, self._last_episode_starts, self.policy.initial_states(self.n_envs)))

    def _has_lost_episodes(self) -> bool:
        """Return whether someone else has reset the environments, as an evaluation does, and not assigned `_last_obs`."""
        return self._reset_watch.has_seen_reset() and self._last_obs is self._reset_watch.last_obs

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
