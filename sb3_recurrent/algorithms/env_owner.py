"""A model's environments: taking them in, stepping them, and keeping its place in their episodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_recurrent.algorithms.callback_checks import describe_schedules, evaluators_in
from sb3_recurrent.checkpoints.savable import Savable
from sb3_recurrent.checks import verbosity, warn_user
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.distributed.parallel import DataParallel, SingleProcess
from sb3_recurrent.distributed.ranks import Ranks
from sb3_recurrent.envs.nested import MAX_ENTITIES, Flattening, lists_in
from sb3_recurrent.envs.paths import is_nested
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import ObservationAdapter, flat_space
from sb3_recurrent.torch_modes import without_tf32
from sb3_recurrent.training.collector import Acting, Collector, Endings, Position, Transition
from sb3_recurrent.vec_env.episodes import RewardMeter, SmallReturns, own_number, reported_episode
from sb3_recurrent.vec_env.faults import check_step, statistics_protected
from sb3_recurrent.vec_env.masks import offers_masks
from sb3_recurrent.vec_env.normalization import (
    hand_over_statistics,
    kept_statistics,
    normalized_as_in_training,
    statistics_to_keep,
)
from sb3_recurrent.vec_env.seeding import spread_pending_seed
from sb3_recurrent.vec_env.sharing import ResetWatch
from sb3_recurrent.vec_env.slips import StepReader, check_reset, check_scaled_parts, check_stacking
from sb3_recurrent.vec_env.worker_choice import TimedCopies
from sb3_recurrent.vec_env.wrapping import (
    all_ignored_keys,
    copies_of,
    flat_env,
    ignored_paths,
    is_maker,
    make_env,
    n_workers_of,
    refuse_other_count,
    require_spaces,
    transposed_keys,
    wrap_env,
)

_COLLABORATORS = ("_ranks", "_data_parallel", "_collector", "_reset_watch", "_small_returns", "_reward_meter")
_NO_RESET_WHILE_LEARNING = (
    "`set_env` cannot reset the environment during `learn`. Stop `learn` with the callback, call `set_env`, and go on with "
    "`learn(..., reset_num_timesteps=False)`."
)


class EnvOwner(Savable):
    """Holds a model's environments and plays in them. It knows nothing of what is learnt from the steps."""

    policy: RecurrentActor
    _of_this_process = (*Savable._of_this_process, *_COLLABORATORS, "_last_lstm_states")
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

    # Taking environments in.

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

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Go on in another environment, or another number of them.

        Of a function, as many are made as the model has, in as many workers.
        """
        flattening = Flattening.of(vars(self))
        if is_maker(env):
            env = copies_of(env, self.n_envs, flattening, n_workers=n_workers_of(self.env))
        env = wrap_env(env, flattening, self.verbose)
        require_spaces(env, flat_space(self.observation_space), self.action_space)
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

    def _fit_env_to_policy(self) -> None:
        """Scale the observations as the policy knows them, check the wrappers, and note whether there are masks."""
        self._restore_normalizer()
        assert self.env is not None
        check_stacking(self.env)
        check_scaled_parts(self.env, ignored_paths(self.env))
        has_masks = self._env_has_masks()
        if has_masks:
            self.policy.require_mask_arguments()
        elif self.policy.requires_masks:
            warn_user("The model was trained with action masks, but this environment has no `action_masks()`.")
        self.policy.requires_masks = has_masks

    def _restore_normalizer(self) -> None:
        """Give the environment the statistics that the model was trained under, in a new `VecNormalize` if it has none."""
        assert self.env is not None
        self.env = normalized_as_in_training(self, self.env, training=True)
        self._vec_normalize_env, self._normalization = unwrap_vec_normalize(self.env), statistics_to_keep(self.env)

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
