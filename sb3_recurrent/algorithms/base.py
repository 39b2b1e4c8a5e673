"""The base class of the recurrent algorithms. SB3's `learn` calls its `collect_rollouts` and `train` in turn."""

import inspect
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import check_for_correct_spaces, explained_variance
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_recurrent.algorithms.arguments import check_action_std, check_arguments
from sb3_recurrent.algorithms.assignments import Assignments
from sb3_recurrent.algorithms.building import (
    POLICY_NAMES,
    build_policy,
    check_policy,
    new_buffer,
    resolve_policy_class,
    takes_any_keyword,
)
from sb3_recurrent.algorithms.callback_checks import (
    check_callbacks,
    describe_schedules,
    end_timed_evaluations,
    evaluators_in,
    warn_if_never_due,
)
from sb3_recurrent.checkpoints.load_arguments import OF_THIS_PROCESS, check_ready_to_train
from sb3_recurrent.checkpoints.loading import load_model
from sb3_recurrent.checkpoints.optimizer_state import with_names
from sb3_recurrent.checkpoints.parameters import fitting_parameters
from sb3_recurrent.checkpoints.saving import save_model
from sb3_recurrent.checks import count, number, positive, verbosity, warn_user
from sb3_recurrent.cloning.cloner import Cloner, CloningLosses, warm_up_critic
from sb3_recurrent.cloning.demonstrations import normalize, read_episodes
from sb3_recurrent.contrib.adapter import refuse_own_methods, takes_masks
from sb3_recurrent.contrib.models import check_learner, run_update
from sb3_recurrent.devices import recommend_cpu
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.distributed.parallel import DataParallel, SingleProcess
from sb3_recurrent.envs.nested import is_nested
from sb3_recurrent.fast.act import is_anyone_watching
from sb3_recurrent.fast.predict import fastest_predict
from sb3_recurrent.files import File
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.policies.auxiliary_losses import auxiliary_losses_of
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import ObservationAdapter, flat_space
from sb3_recurrent.torch_modes import draw_seed, global_torch_seed, without_tf32
from sb3_recurrent.training.collector import Collector, Position
from sb3_recurrent.training.diagnosis import Diagnosis
from sb3_recurrent.training.learner import Learner
from sb3_recurrent.training.optimizers import critic_groups, prepare_optimizer
from sb3_recurrent.training.time_limits import TimeLimits
from sb3_recurrent.vec_env.episodes import SmallReturns, own_number, reported_episode
from sb3_recurrent.vec_env.faults import check_step, dead_worker_named, statistics_protected
from sb3_recurrent.vec_env.gymnasium_vector import check_autoreset, resetting_steps_marked
from sb3_recurrent.vec_env.masks import offers_masks
from sb3_recurrent.vec_env.normalization import (
    frozen_normalizer,
    hand_over_statistics,
    kept_statistics,
    normalized_as_in_training,
    statistics_to_keep,
)
from sb3_recurrent.vec_env.seeding import seed_for_training, spread_pending_seed
from sb3_recurrent.vec_env.sharing import ResetWatch
from sb3_recurrent.vec_env.slips import StepReader, check_reset, check_stacking, slips_named
from sb3_recurrent.vec_env.wrapping import drain_replies, make_env, refuse_other_count, transposed_keys, wrap_env

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="RecurrentOnPolicyAlgorithm")

DEFAULT_TIMESTEPS = 100_000
_NO_RESET_WHILE_LEARNING = (
    "`set_env` cannot reset the environment during `learn`. Stop `learn` with the callback, call `set_env`, and go on with "
    "`learn(..., reset_num_timesteps=False)`."
)


class RecurrentOnPolicyAlgorithm(OnPolicyAlgorithm):
    """Collects rollouts with a recurrent policy, and saves and loads the model. A subclass supplies `update`.

    It takes the arguments of SB3's `OnPolicyAlgorithm`, and:

    Args:
        sequence_length: The most steps that a gradient crosses. `None`: no limit but the minibatch.
        refresh_states: Recompute the sequences' starting states with the current weights before each later epoch.
        normalize_value: Scale value targets by running statistics. Reported values stay in reward units. `"balanced"` also
            keeps the critic's loss as strong as the actor's when the advantages become small.
        critic_learning_rate: A number or schedule for the parameters that no action depends on, if not `learning_rate`.
        action_std: A number or schedule that replaces the learned deviation of continuous actions.
        bootstrap_time_limits: When a time limit ends an episode, add its last observation's value to the reward. `"auto"`
            adds only negative values while finishing has proved better than running out of time.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = POLICY_NAMES
    default_optimizer: ClassVar[type[torch.optim.Optimizer] | None] = None
    """The optimizer's class if `policy_kwargs` names none. `None` leaves the choice to the policy."""
    policy: RecurrentActorCriticPolicy
    rollout_buffer: RecurrentRolloutBuffer
    bootstrap_time_limits: bool | str = True
    _returns_by_ending: dict[str, Any]
    """What `TimeLimits` has seen of this run."""
    _collector: Collector | None = None
    """The collector of the rollout in progress."""
    _is_updating = False
    """Whether a subclass's own `update` is running."""
    _critic_warmup = 0
    """How many more rollouts train the critic alone."""
    _transposed_keys: list[str] | None = None
    """The images that the environment gives with their channels last, for export. Older files do not say."""
    _wrap_env = staticmethod(wrap_env)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        *,
        sequence_length: int | None = None,
        refresh_states: bool = False,
        normalize_value: bool | str = False,
        critic_learning_rate: float | Schedule | None = None,
        action_std: float | Schedule | None = None,
        bootstrap_time_limits: bool | str = True,
        use_sde: bool = False,
        verbose: int = 0,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        if env is None and _init_setup_model:
            raise ValueError(
                f"`env` is needed to build a model. To use a saved one without it, call `{type(self).__name__}.load(path)`."
            )
        verbose = verbosity(verbose)
        env = None if env is None else make_env(env, verbose)
        if env is not None:
            # The adapters explain the spaces that SB3 would only trip over.
            ObservationAdapter(env.observation_space)
            ActionAdapter(env.action_space)
        policy_class = resolve_policy_class(policy, self.policy_aliases)
        super().__init__(policy_class, env, use_sde=False, verbose=verbose, _init_setup_model=False, **kwargs)
        if self.env is not None:
            spread_pending_seed(self.env)
        if env is not None and is_nested(env.observation_space):
            self.observation_space = env.observation_space
        self.device = connection.own_device(self.device)
        self.use_sde = use_sde
        self.sequence_length = sequence_length
        self.refresh_states = refresh_states
        self.normalize_value = normalize_value
        self.critic_learning_rate = critic_learning_rate
        self.action_std = action_std
        self.bootstrap_time_limits = bootstrap_time_limits
        if _init_setup_model:
            self._setup_model()
            recommend_cpu(self.device, self.observation_space, self.policy_kwargs, self.policy_class)

    @cached_property
    def learner(self) -> Learner:
        """What `update` gets its minibatches from, and takes its gradient steps with."""
        return Learner(self)

    @cached_property
    def _assignments(self) -> Assignments:
        return Assignments(self)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self)

    @cached_property
    def _reset_watch(self) -> ResetWatch:
        return ResetWatch()

    @cached_property
    def _small_returns(self) -> SmallReturns:
        return SmallReturns()

    def learn(
        self: SelfAlgorithm,
        total_timesteps: int = DEFAULT_TIMESTEPS,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "OnPolicyAlgorithm",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfAlgorithm:
        """Train for `total_timesteps` steps, by default 100,000, rounded up to whole rollouts.

        Under `torchrun` all ranks train one model.
        """
        check_ready_to_train(self)
        check_learner(self)
        if self.env is None:
            raise ValueError("The model has no environment to learn in. Pass one to `load(path, env)` or `set_env(env)`.")
        was_grad_enabled = torch.is_grad_enabled()
        ranks = self.learner._ranks = DataParallel() if connection.size > 1 else SingleProcess()
        try:
            with without_tf32(self.device), ranks.connected(self), dead_worker_named(self.env), slips_named(self.env):
                super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
                end_timed_evaluations(callback)
                return self
        finally:
            self.learner._ranks = SingleProcess()
            torch.set_grad_enabled(was_grad_enabled)  # A Ctrl-C inside the exit of `no_grad` leaves gradients off.

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RecurrentRolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer, or return `False` if a callback stops training. However it ends, learning can go on afterwards."""
        is_own_buffer = rollout_buffer is self.rollout_buffer
        self._assignments.before_rollout()  # A new `n_steps` makes a new buffer.
        rollout_buffer = self.rollout_buffer if is_own_buffer else rollout_buffer
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        if self._last_obs is None:
            raise ValueError(_NO_RESET_WHILE_LEARNING)
        describe_schedules(self.logger)
        if self._has_lost_episodes():
            self._move_to(Position(env.reset(), np.ones(env.num_envs, bool), self._last_lstm_states))
        self._reset_watch.start(env, evaluators_in(env, callback))
        generator = torch.Generator(self.device).manual_seed(draw_seed(self._rng))
        is_watched = is_anyone_watching(self, callback, rollout_buffer)
        collector = self._collector = Collector(self.policy, env, self._position, generator, self.sde_sample_freq, is_watched)
        try:
            self.learner._ranks.start_rollout(self)
            with without_tf32(self.device), statistics_protected(env), resetting_steps_marked(env, rollout_buffer):
                is_complete = self._collect_steps(collector, callback, rollout_buffer, n_rollout_steps)
        finally:
            self._move_to(collector.final_position())
            self._collector, self._reset_watch.last_obs = None, self._last_obs
        if not self.learner._ranks.finish_rollout(self, is_complete):
            return False
        rollout_buffer.compute_returns_and_advantage(collector.next_values(), dones=collector.position.episode_starts)
        callback.on_rollout_end()
        self._diagnosis.read(rollout_buffer)
        return True

    def _collect_steps(
        self, collector: Collector, callback: BaseCallback, buffer: RecurrentRolloutBuffer, length: int
    ) -> bool:
        env = collector.env
        variables = {"self": self, "env": env, "callback": callback, "rollout_buffer": buffer, "n_rollout_steps": length}
        variables |= {"policy": self.policy, "device": self.device}
        needs_rewards = self.gae_lambda == "auto" or any("rewards" in loss.fields for loss in auxiliary_losses_of(self.policy))
        time_limits = TimeLimits(env, self.bootstrap_time_limits, vars(self).setdefault("_returns_by_ending", {}))
        for n_steps in range(length):
            timestep = self.num_timesteps + env.num_envs * self.learner._ranks.size
            step = collector.step(timestep)
            self.num_timesteps = timestep
            self._reset_watch.pass_over_step()
            self._small_returns.restore(env, step.rewards, step.dones, step.infos)

            if collector.is_watched:
                variables.update(zip(step._fields, step, strict=True), n_steps=n_steps)
                callback.update_locals(variables)
            if not callback.on_step():
                return False
            self._update_info_buffer(step.infos, step.dones)

            time_limits.record(step.starts, step.rewards, step.dones, step.infos)
            rewards = collector.bootstrapped_rewards(step, self.gamma, timestep, time_limits)
            if collector.is_watched and self._reset_watch.has_seen_reset():  # A callback has evaluated in this environment.
                rewards = rewards + self.gamma * collector.cut_episodes()
                self._reset_watch.start(env, evaluators_in(env, callback))
            extras = {} if step.action_masks is None else {"action_masks": step.action_masks}
            if needs_rewards:
                extras["rewards"] = step.rewards.astype(np.float32)  # Without the values that time limits add.
            # The state that is stored is the one that went into the step, so that a sequence can start here.
            buffer.add(step.obs, step.actions, rewards, step.starts, step.values, step.log_probs, step.states, **extras)
            self._move_to(collector.position)  # Only now, since callbacks expect `_last_obs` to be what the agent acted on.
        return True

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

    def train(self) -> None:
        """Run one `update`, with what every algorithm does before and after it."""
        buffer, policy = self.rollout_buffer, self.policy
        self.learner._prepare_update()
        policy.set_training_mode(True)
        with without_tf32(self.device), global_torch_seed(draw_seed(self._rng), policy.device), self.learner._checking_once():
            if is_warm_up := self._critic_warmup > 0:
                warm_up_critic(policy, self.learner)
                self._critic_warmup -= 1
            else:
                run_update(self)  # `self.update()`, unless a subclass uses that name for something else.
            if self.use_sde:
                policy.reset_noise(self.n_envs)  # For `predict`, at the deviation just learnt.
        self.learner._finish_update(is_warm_up)
        values, returns = (buffer.real(field).astype(float) for field in (buffer.values, buffer.returns))
        self.logger.record("train/explained_variance", explained_variance(values, returns))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if hasattr(policy, "log_std"):
            self.logger.record("train/std", policy.log_std.exp().mean().item())
        self._apply_action_std()

    def update(self) -> None:
        """Learn from the rollout in the buffer, with the help of `self.learner`."""
        raise NotImplementedError(f"{type(self).__name__} must implement `update`.")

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

    def pretrain(
        self,
        episodes: Iterable[Any],
        *,
        n_epochs: int = 20,
        batch_size: int = 256,
        learning_rate: float = 1e-3,
        held_out: float = 0.1,
        min_std: float = 0.1,
        critic_warmup: int = 5,
    ) -> CloningLosses:
        """Teach the actor to imitate recorded episodes. With `verbose=1` the model prints each epoch's losses.

        Args:
            episodes: Each is `(observations, actions)` or `(observations, actions, action_masks)`, a dict with those keys,
                or an object with those attributes, as Minari's are. `imitation`'s names `obs` and `acts` serve too.
                Observations are raw, even under `VecNormalize`.
            n_epochs: Passes over the episodes.
            batch_size: The fewest steps in a minibatch. An episode is cut only if it is longer; its state crosses the cut,
                but no gradient does.
            learning_rate: Of an Adam that only cloning uses.
            held_out: The share of episodes that is only measured: at least one episode, and never all. The weights
                of the epoch with the lowest loss on them are kept.
            min_std: Cloning shrinks the deviation of continuous actions no further, so that `learn` can still explore.
            critic_warmup: How many of the next rollouts of `learn` train the critic alone.
        """
        refuse_own_methods(self.policy, "`pretrain`")
        check_learner(self)
        options: dict[str, Any] = {"n_epochs": n_epochs, "batch_size": batch_size, "learning_rate": learning_rate}
        cloner = Cloner(self.policy, self.learner, self._rng, **options, held_out=held_out, min_std=min_std)
        critic_warmup = count("critic_warmup", critic_warmup, low=0)
        demonstrations = read_episodes(episodes, self.policy)
        normalizer = self._vec_normalize_env or frozen_normalizer(kept_statistics(self))
        if normalizer is not None:
            normalize(demonstrations, normalizer)
        self.policy.requires_masks |= self._env_has_masks() or demonstrations[0].masks is not None
        self._critic_warmup = critic_warmup
        self._start_new_episodes()  # The live memory was written by other weights.
        self._diagnosis.start_over()
        return cloner.fit(demonstrations, self.verbose)

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save everything that training needs to go on exactly. If saving fails, a file that was at `path` is untouched.

        Under `torchrun` rank 0 alone writes, and no rank waits for another.
        """
        save_model(self, path, exclude, include)

    @classmethod
    def load(
        cls: type[SelfAlgorithm],
        path: File,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        allow_code: bool = False,
        **kwargs: Any,
    ) -> SelfAlgorithm:
        """Open a saved model, ours or sb3-contrib's. The arguments are SB3's, and:

        Args:
            force_reset: `False` goes on from the saved observations and memory, for an environment that is still there.
            allow_code: Let the file run code, as SB3's `load` does. For a file that you trust, and that is refused without it.
            kwargs: Constructor arguments to change, such as `n_steps`.
        """
        model = load_model(cls, path, env, device, custom_objects, print_system_info, force_reset, allow_code, kwargs)
        has_saved_seed = model.seed is not None and "seed" not in kwargs | (custom_objects or {})
        if has_saved_seed and force_reset and model.env is not None:
            seed_for_training(model.env, model.seed, timestep=model.num_timesteps)  # Not the run's first episodes again.
        return model

    def get_parameters(self) -> dict[str, dict]:
        parameters = super().get_parameters()
        parameters["policy.optimizer"] = with_names(self.policy.optimizer, self._uncompiled_policy)
        return parameters

    def set_parameters(
        self,
        load_path_or_dict: Any,
        exact_match: bool = True,
        device: torch.device | str = "auto",
        *,
        allow_code: bool = False,
    ) -> None:
        """Take the weights and optimizer state of a dict from `get_parameters` or of a saved model, ours or sb3-contrib's."""
        super().set_parameters(fitting_parameters(self, load_path_or_dict, exact_match, allow_code), exact_match, device)
        self.policy.requires_masks |= self._env_has_masks()  # Weights do not say whether they were trained with masks.
        self._diagnosis.start_over()

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Go on in another environment, or another number of them."""
        env = wrap_env(env, self.verbose)
        check_for_correct_spaces(env, flat_space(self.observation_space), self.action_space)
        if not force_reset:
            refuse_other_count(env.num_envs, self.n_envs)
        elif self._collector is not None:
            raise ValueError(_NO_RESET_WHILE_LEARNING)
        if env.num_envs != self.n_envs:
            self.rollout_buffer = new_buffer(self, env.num_envs)
        if env is not self.env:
            spread_pending_seed(env)
            self._reset_watch = ResetWatch()
        if env is not self.env and self.num_timesteps:
            self._returns_by_ending = {}
            self._diagnosis.start_over()
        self._normalization = kept_statistics(self)
        hand_over_statistics(self._normalization, env)
        self.env, self.n_envs, self._vec_normalize_env = env, env.num_envs, unwrap_vec_normalize(env)
        self._transposed_keys = transposed_keys(env)
        if force_reset:
            self._start_new_episodes()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model's own generator, the global ones as in SB3, and the environments, apart from other runs'."""
        super().set_random_seed(seed)
        if seed is not None and self.env is not None:
            seed_for_training(self.env, seed)
        if seed is not None or "_rng" not in vars(self):  # A subclass's own `_setup_model` has made none.
            self._rng = np.random.default_rng(seed)

    # Setting up.

    def _setup_model(self) -> None:
        self._check_arguments()
        self.verbose = 0 if connection.rank else self.verbose
        if self.env is not None:
            self._transposed_keys = transposed_keys(self.env)
        self._setup_lr_schedule()
        self._rng = np.random.default_rng(np.random.randint(2**31))
        self.set_random_seed(self.seed)
        self.policy = build_policy(self)
        check_policy(self)
        if self.use_sde:
            self.policy.reset_noise()  # On the policy's device.
        check_action_std(self)
        prepare_optimizer(self.policy.optimizer, [] if self.critic_learning_rate is None else self.policy.critic_parameters())
        self.rollout_buffer = new_buffer(self, self.n_envs)
        self._last_lstm_states = self.policy.initial_states(self.n_envs)
        self._apply_action_std()
        self._assignments = Assignments(self)

    def _check_arguments(self) -> None:
        check_arguments(self)

    def _training_span(self) -> int:
        """Return the most consecutive steps of one environment that a gradient step can see."""
        return self.n_steps

    def _policy_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"training_span": self._training_span()} if takes_any_keyword(self.policy_class) else {}
        if self.default_optimizer is not None:
            options["optimizer_class"] = self.default_optimizer
        return options | self.policy_kwargs | ({"normalize_value": self.normalize_value} if self.normalize_value else {})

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
        self._assignments.before_learning()
        self.env = normalized_as_in_training(self, self.env, training=True)
        self._vec_normalize_env, self._normalization = unwrap_vec_normalize(self.env), statistics_to_keep(self.env)
        check_autoreset(self.env, self.policy, self.n_steps, self.learner._ranks.size)
        check_stacking(self.env)
        has_masks = self._env_has_masks()
        check_callbacks(callback, self.env, has_masks)
        if self.policy.requires_masks and not has_masks:
            warn_user("The model was trained with action masks, but this environment has no `action_masks()`.")
        self.policy.requires_masks = has_masks
        self.learner._ranks.synchronize(self, total_timesteps, reset_num_timesteps)
        callback, progress_bar = self.learner._ranks.own_callbacks(callback, progress_bar)
        if reset_num_timesteps:
            self._returns_by_ending = {}  # A new run may have a new task.
        if reset_num_timesteps or self._last_obs is None or self._has_lost_episodes():
            self._start_new_episodes()
        with statistics_protected(self.env):
            total_timesteps, callback = super()._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            obs, self._last_obs = self._last_obs, None
            check_reset(self.env)
            obs = StepReader(self.env).observations(obs)
            check_step(
                self.env, self.policy.observation_adapter, self.num_timesteps, obs, None, self.policy._has_finite_features
            )
            self._last_obs = self._reset_watch.last_obs = obs
        self._reset_watch.start(self.env, [])
        if self.num_timesteps < total_timesteps < math.inf:
            steps_per_call = self.n_envs * self.learner._ranks.size
            n_rollouts = math.ceil((total_timesteps - self.num_timesteps) / (steps_per_call * self.n_steps))
            warn_if_never_due(callback, n_rollouts * self.n_steps, steps_per_call, self.num_timesteps)
        self.learner._ranks.broadcast_statistics(self._vec_normalize_env)
        self._update_current_progress_remaining(self.num_timesteps, max(total_timesteps, 1))
        self._apply_action_std()
        return total_timesteps, callback

    def _env_has_masks(self) -> bool:
        policy = self._uncompiled_policy
        return self.env is not None and bool(policy.action_adapter.choices) and takes_masks(policy) and offers_masks(self.env)

    # Schedules.

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may overshoot, and a linear schedule would then turn the learning rate negative.
        self._current_progress_remaining = max(1 - num_timesteps / total_timesteps, 0.0)

    def _update_learning_rate(self, optimizers: Any) -> None:
        self._assignments.before_update()
        number("learning_rate", self.lr_schedule(self._current_progress_remaining), low=0)
        super()._update_learning_rate(optimizers)
        if self.critic_learning_rate is not None:
            rate = self.learner.scheduled("critic_learning_rate", low=0)
            for group in critic_groups(self.policy.optimizer, self.policy.critic_parameters()):
                group["lr"] = rate

    def _apply_action_std(self) -> None:
        """Set the scheduled deviation. This happens between updates, so that a rollout is replayed as it was collected."""
        if self.action_std is not None:
            std = self.action_std(self._current_progress_remaining) if callable(self.action_std) else self.action_std
            self.policy.log_std.requires_grad_(False).fill_(math.log(positive("action_std", std)))

    # Between rollouts the position is kept in SB3's and sb3-contrib's attributes, which scripts read and assign.

    @property
    def _position(self) -> Position:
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

    # For checkpoints.

    @property
    def _uncompiled_policy(self) -> RecurrentActorCriticPolicy:
        """The policy without the wrapper of `torch.compile`, which gives its weights other names."""
        return getattr(self.policy, "_orig_mod", self.policy)

    def _excluded_save_params(self) -> list[str]:
        cached = ["learner"] if isinstance(vars(self).get("learner"), Learner) else []
        ours = ["_last_lstm_states", "_assignments", "_reset_watch", "_small_returns"]
        return [*super()._excluded_save_params(), *ours, *cached, *OF_THIS_PROCESS]

    @classmethod
    def _algorithm_name(cls) -> str:
        """Name the nearest of our own classes, so that a user's subclass and its parent open each other's files."""
        return next(parent.__name__ for parent in cls.__mro__ if parent.__module__.startswith(f"{__package__}."))


def shared_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Return those of an algorithm's arguments that the base class takes, itself or on behalf of SB3's."""
    names = {name for base in (RecurrentOnPolicyAlgorithm, OnPolicyAlgorithm) for name in inspect.signature(base).parameters}
    return {name: value for name, value in given.items() if name in names}
