"""What the recurrent on-policy algorithms share."""

import inspect
import math
import warnings
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import check_for_correct_spaces, explained_variance
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_recurrent.algorithms.arguments import check_arguments, verbosity
from sb3_recurrent.algorithms.callback_checks import check_callbacks
from sb3_recurrent.algorithms.cloning import CloningAlgorithm
from sb3_recurrent.algorithms.collection import NO_RESET_WHILE_LEARNING
from sb3_recurrent.algorithms.environments import (
    check_step,
    drain_replies,
    make_env,
    refuse_other_count,
    statistics_protected,
    wrap_env,
)
from sb3_recurrent.algorithms.optimizing import prepare_optimizer
from sb3_recurrent.algorithms.team import teamwork
from sb3_recurrent.checks import count
from sb3_recurrent.connection import connection
from sb3_recurrent.envs.nested import is_nested
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.policies.actions import ActionAdapter
from sb3_recurrent.policies.observations import ObservationAdapter, flat_space
from sb3_recurrent.policies.selection import POLICY_NAMES, refuse_ignored_changes, resolve_policy_class, takes_any_keyword
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="RecurrentOnPolicyAlgorithm")


class RecurrentOnPolicyAlgorithm(CloningAlgorithm):
    """Collection, live memory, schedules, optimizing and checkpoints. A subclass supplies `update`.

    It takes the arguments of SB3's `OnPolicyAlgorithm`, and:

    Args:
        sequence_length: The most steps that a gradient crosses. `None`: no limit but the minibatch.
        refresh_states: Recompute the sequences' starting states with the current weights before each later epoch.
        normalize_value: Scale value targets by running statistics. Reported values stay in reward units.
        critic_learning_rate: A number or schedule for the parameters that no action depends on, if not `learning_rate`.
        action_std: A number or schedule that replaces the learned deviation of continuous actions.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = POLICY_NAMES

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        *,
        sequence_length: int | None = None,
        refresh_states: bool = False,
        normalize_value: bool = False,
        critic_learning_rate: float | Schedule | None = None,
        action_std: float | Schedule | None = None,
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
        if env is not None and is_nested(env.observation_space):
            self.observation_space = env.observation_space
        self.device = connection.own_device(self.device)
        self.use_sde = use_sde
        self.sequence_length = sequence_length
        self.refresh_states = refresh_states
        self.normalize_value = normalize_value
        self.critic_learning_rate = critic_learning_rate
        self.action_std = action_std
        if _init_setup_model:
            self._setup_model()

    _wrap_env = staticmethod(wrap_env)

    def learn(
        self: SelfAlgorithm,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "OnPolicyAlgorithm",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfAlgorithm:
        """Train for `total_timesteps` steps, rounded up to whole rollouts. Under `torchrun` all ranks train one model."""
        with teamwork(self):
            return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def update(self) -> None:
        """Learn from the rollout in the buffer."""
        raise NotImplementedError(f"{type(self).__name__} must implement `update`.")

    def train(self) -> None:
        """One `update`, with what every algorithm does around it."""
        buffer, policy = self.rollout_buffer, self.policy
        if not np.isfinite(buffer.returns).all():
            raise self._non_finite_error()
        buffer._forget_tensors()
        self._update_learning_rate(policy.optimizer)
        if policy.value_scale is not None:
            mean, variance = self._team.mean_variance(buffer.returns)
            policy.value_scale.update(mean, variance, buffer.returns.size * self._team.size, policy.value_net)
            self.logger.record("train/return_mean", policy.value_scale.mean.item())
            self.logger.record("train/return_std", policy.value_scale.std.item())
        with self._training_mode():
            if self._critic_warmup:
                self._warm_up_critic()
            else:
                self.update()
            if self.use_sde:
                policy.reset_noise(self.n_envs)  # For `predict`, at the deviation just learnt.
        self._team.copy_buffers(policy)
        self.logger.record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if hasattr(policy, "log_std"):
            self.logger.record("train/std", policy.log_std.exp().mean().item())
        self._apply_action_std()

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        """The action for one observation or a batch of them, and the state to pass to the next call.

        Args:
            state: What the last call returned: arrays with the environments on axis 1. `None` is an empty memory.
            episode_start: Whether each environment's episode starts with this observation; one value serves all.
            action_masks: The legal actions. A model that was trained with masks needs them.
        """
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks=action_masks)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Go on in another environment, or another number of them."""
        env = wrap_env(env, self.verbose)
        check_for_correct_spaces(env, flat_space(self.observation_space), self.action_space)
        if not force_reset:
            refuse_other_count(env.num_envs, self.n_envs)
        elif self._ahead is not None:
            raise ValueError(NO_RESET_WHILE_LEARNING)
        if env.num_envs != self.n_envs:
            self.rollout_buffer = self._new_buffer(env.num_envs)
        self.env, self.n_envs, self._vec_normalize_env = env, env.num_envs, unwrap_vec_normalize(env)
        if force_reset:
            self._last_obs, self._last_lstm_states = None, self.policy.initial_states(self.n_envs)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the model's own generator, and as in SB3 the global ones and the environment."""
        super().set_random_seed(seed)
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def _setup_model(self) -> None:
        self._check_arguments()
        self.verbose = 0 if connection.rank else self.verbose
        self._setup_lr_schedule()
        self._rng = np.random.default_rng(np.random.randint(2**31))
        self.set_random_seed(self.seed)
        policy = self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, use_sde=self.use_sde, **self._policy_options()
        )
        self.policy = cast(RecurrentActorCriticPolicy, policy).to(self.device)
        refuse_ignored_changes(self.policy)
        if self.use_sde:
            self.policy.reset_noise()  # On the policy's device.
        self._check_action_std()
        prepare_optimizer(self.policy.optimizer, [] if self.critic_learning_rate is None else self.policy.critic_parameters())
        self.rollout_buffer = self._new_buffer(self.n_envs)
        self._last_lstm_states = self.policy.initial_states(self.n_envs)
        self._apply_action_std()

    def _setup_lr_schedule(self) -> None:
        super()._setup_lr_schedule()
        self._learning_rate_in_use = self.learning_rate

    def _check_arguments(self) -> None:
        check_arguments(self)

    def _check_action_std(self) -> None:
        if self.action_std is not None and (self.use_sde or not hasattr(self.policy, "log_std")):
            raise ValueError("`action_std` is the deviation of continuous actions without gSDE. Leave it out for this model.")
        if callable(self.action_std) and self.action_std(0.0) <= 0:
            raise ValueError(
                "`action_std` must stay above 0 to the end. Give it a floor, as in `LinearSchedule(0.5, 0.05, 1.0)`."
            )

    def _training_span(self) -> int:
        """The most consecutive steps of one environment that a gradient step can see."""
        return self.n_steps

    def _policy_options(self) -> dict[str, Any]:
        options = {"training_span": self._training_span()} if takes_any_keyword(self.policy_class) else {}
        return options | self.policy_kwargs | ({"normalize_value": True} if self.normalize_value else {})

    def _new_buffer(self, n_envs: int) -> RecurrentRolloutBuffer:
        buffer_class: Any = self.rollout_buffer_class or RecurrentRolloutBuffer
        return buffer_class(
            self.n_steps,
            self.policy.observation_adapter.space,
            self.policy.action_adapter.stored_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=n_envs,
            memories=self.policy.memories,
            reset_memory=self.policy.reset_memory,
            channels_last=self.policy.observation_adapter.channels_last,
            **self.rollout_buffer_kwargs,
        )

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("The model has no environment to learn in. Pass one to `load(path, env)` or `set_env(env)`.")
        if total_timesteps != math.inf:
            total_timesteps = count("total_timesteps", total_timesteps, low=0)
        self._follow_changed_arguments()
        has_masks = self._env_has_masks()
        check_callbacks(callback, self.env, has_masks)
        if self.policy.requires_masks and not has_masks:
            warnings.warn(
                "The model was trained with action masks, but this environment has no `action_masks()`.", stacklevel=5
            )
        self.policy.requires_masks = has_masks
        self._team.assemble(self, total_timesteps, reset_num_timesteps)
        callback, progress_bar = self._team.own_callbacks(callback, progress_bar)
        if reset_num_timesteps or self._last_obs is None:
            drain_replies(self.env)
            self._last_obs, self._last_lstm_states = None, self.policy.initial_states(self.n_envs)
        with statistics_protected(self.env):
            total_timesteps, callback = super()._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            obs, self._last_obs = self._last_obs, None
            check_step(self.env, self.policy.observation_adapter, self.num_timesteps, obs)
            self._last_obs = obs
        self._team.copy_statistics(self._vec_normalize_env)
        self._update_current_progress_remaining(self.num_timesteps, max(total_timesteps, 1))
        self._apply_action_std()
        return total_timesteps, callback

    def _follow_changed_arguments(self) -> None:
        """Users assign to `model.learning_rate`, `model.n_steps` or `model.policy` between calls of `learn`."""
        self._check_arguments()
        if self.policy is not self._uncompiled_policy:
            warnings.warn("`torch.compile` covers `forward`, which training does not call. It is left out.", stacklevel=6)
            self.policy = self._uncompiled_policy
        refuse_ignored_changes(self.policy)
        if self.learning_rate != self._learning_rate_in_use:
            self._setup_lr_schedule()
        if self.critic_learning_rate is not None and len(self.policy.optimizer.param_groups) == 1:
            prepare_optimizer(self.policy.optimizer, self.policy.critic_parameters())
        if self.rollout_buffer.buffer_size != self.n_steps:
            self.rollout_buffer = self._new_buffer(self.n_envs)
        self.rollout_buffer.gamma, self.rollout_buffer.gae_lambda = self.gamma, self.gae_lambda


def shared_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Those of an algorithm's arguments that the base class takes, itself or on behalf of SB3's."""
    names = {name for base in (RecurrentOnPolicyAlgorithm, OnPolicyAlgorithm) for name in inspect.signature(base).parameters}
    return {name: value for name, value in given.items() if name in names}
