"""Building the parts of an on-policy model, and keeping them in step with its settings."""

import inspect
import math
from functools import cached_property
from typing import Any, ClassVar

import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.algorithms import building
from sb3_recurrent.algorithms.arguments import AUTO_ROLLOUT_SIZE, auto_n_steps, check_action_std, checked
from sb3_recurrent.algorithms.averaging import AveragingModel
from sb3_recurrent.algorithms.callback_checks import warn_if_never_due
from sb3_recurrent.checkpoints.savable import RunState
from sb3_recurrent.checks import positive, warn_user
from sb3_recurrent.contrib.mixins import ContribModel
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.training.diagnosis import Diagnosis
from sb3_recurrent.training.learner import Learner
from sb3_recurrent.training.optimizers import critic_groups, prepare_optimizer
from sb3_recurrent.training.rollout_statistics import RolloutStatistics
from sb3_recurrent.vec_env.gymnasium_vector import check_autoreset

_FEWEST_UPDATES = 10


class OnPolicyBase(ContribModel, AveragingModel, OnPolicyAlgorithm):
    """The parts of `RecurrentOnPolicyAlgorithm`: its policy, buffer, learner and diagnosis."""

    default_optimizer: ClassVar[type[torch.optim.Optimizer] | None] = None
    """The optimizer's class if `policy_kwargs` names none. `None` leaves the choice to the policy."""
    policy: RecurrentActorCriticPolicy
    rollout_buffer: RecurrentRolloutBuffer
    sequence_length: int | None
    refresh_states: bool
    normalize_value: bool | str
    critic_learning_rate: float | Schedule | None
    action_std: float | Schedule | None
    bootstrap_time_limits: bool | str = True
    lasting_noise = 0.0
    _step_size_name: ClassVar[str] = "learning_rate"
    _buffer_settings = ("rollout_buffer_class", "rollout_buffer_kwargs")
    _of_this_process = (*AveragingModel._of_this_process, "_diagnosis", "_rollout_statistics")
    _auto_n_steps: int | None = None
    """What `n_steps="auto"` has been replaced by."""

    @cached_property
    def learner(self) -> Learner:
        """What `update` gets its minibatches from, and takes its gradient steps with."""
        return Learner(self, self._present_value, self._rng, self._ranks, self._rollout_statistics)

    @cached_property
    def _rollout_statistics(self) -> RolloutStatistics:
        return RolloutStatistics(self._ranks)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._n_updates == 0, self._step_size_name)

    # Building.

    def _setup_model(self) -> None:
        super()._setup_model()
        self._check_policy()
        if self.use_sde:
            self.policy.reset_noise()  # On the policy's device.
        self._require_plain_deviation("action_std", off=None)
        self._require_plain_deviation("lasting_noise", off=0)
        check_action_std(self.action_std)
        prepare_optimizer(self.policy.optimizer, [] if self.critic_learning_rate is None else self.policy.critic_parameters())
        self.rollout_buffer = self._new_buffer(self.n_envs)
        self._apply_action_std()

    def _require_plain_deviation(self, argument: str, off: float | None) -> None:
        """Raise an error unless `argument` is `off`, or the policy has one deviation for each action."""
        if getattr(self, argument) not in (off, None) and (self.use_sde or not hasattr(self.policy, "log_std")):
            raise ValueError(f"`{argument}` is for continuous actions without gSDE. Set it to {off} for this model.")

    def _check_arguments(self) -> None:
        self._fit_n_steps(self.n_envs)
        super()._check_arguments()

    def _fit_n_steps(self, n_envs: int) -> None:
        if self.n_steps in ("auto", self._auto_n_steps or "auto"):
            self.n_steps = self._auto_n_steps = auto_n_steps(n_envs)
        else:
            self._auto_n_steps = None

    def _build_policy(self) -> RecurrentActorCriticPolicy:
        for name in {"use_sde", "normalize_value"} & self.policy_kwargs.keys():
            raise TypeError(f"`{name}` is an argument of {type(self).__name__} itself. Move it out of `policy_kwargs`.")
        options, n_steps = self._policy_options(), self.n_steps * self.n_envs
        batch_size = min(getattr(self, "batch_size", None) or n_steps, n_steps)
        is_input = bool(options.get("previous_action"))
        building.require_room_for_actions(self.action_space, n_steps, batch_size, is_input, self.device)
        arguments = self.observation_space, self.action_space, self.lr_schedule
        return building.build_policy(self.policy_class, arguments, options, self.n_envs, self.device)

    def _check_policy(self) -> None:
        building.check_policy(self.policy)

    def _training_span(self) -> int:
        """Return the most consecutive steps of one environment that a gradient step can see."""
        return self.n_steps

    def _policy_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"use_sde": self.use_sde}
        if building.takes_any_keyword(self.policy_class):
            options["training_span"] = self._training_span()
        if self.default_optimizer is not None:
            options["optimizer_class"] = self.default_optimizer
        return options | self.policy_kwargs | ({"normalize_value": self.normalize_value} if self.normalize_value else {})

    def _new_buffer(self, n_envs: int) -> RecurrentRolloutBuffer:
        kind: Any = self.rollout_buffer_class or RecurrentRolloutBuffer
        try:
            inspect.signature(kind).bind_partial(**self.rollout_buffer_kwargs)
        except TypeError as error:
            raise TypeError(f"`rollout_buffer_kwargs` must hold arguments of {kind.__name__}, which {error}.") from error
        return kind(
            self.n_steps,
            self.policy.observation_adapter.space,
            self.policy.action_adapter.stored_space,
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=n_envs,
            memories=self.policy.stored_memories(),
            reset_memory=self.policy.reset_memory,
            **self.rollout_buffer_kwargs,
        )

    def _renew_buffer(self) -> None:
        old, self.rollout_buffer = self.rollout_buffer, self._new_buffer(self.n_envs)
        self.rollout_buffer.gamma, self.rollout_buffer.gae_lambda = old.gamma, old.gae_lambda

    # Following what scripts and callbacks assign afterwards.

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        total_timesteps, callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        if reset_num_timesteps:
            self._returns_by_ending: dict[str, Any] = {}  # What `TimeLimits` has seen. A new run may have a new task.
        if self.num_timesteps < total_timesteps < math.inf:
            steps_per_call = self.n_envs * self._ranks.size
            n_rollouts = math.ceil((total_timesteps - self.num_timesteps) / (steps_per_call * self.n_steps))
            warn_if_never_due(callback, n_rollouts * self.n_steps, steps_per_call, self.num_timesteps)
            self._warn_of_few_updates(n_rollouts, steps_per_call)
        self._apply_action_std()
        return total_timesteps, callback

    def _warn_of_few_updates(self, n_rollouts: int, n_envs: int) -> None:
        size = n_envs * self.n_steps
        if self._auto_n_steps and self.age == 0 and size > AUTO_ROLLOUT_SIZE and n_rollouts < _FEWEST_UPDATES:
            warn_user(
                f"With {n_envs:,} environments a rollout has {size:,} steps, so this `learn` updates the agent only "
                f"{'once' if n_rollouts == 1 else f'{n_rollouts} times'}. Use fewer environments, such as 16, or train for "
                f"at least {_FEWEST_UPDATES * size:,} steps in all."
            )

    def _prepare_to_learn(self) -> None:
        assert self.env is not None
        if not isinstance(self.learner, Learner):
            raise TypeError("Training needs the attribute `learner`. Keep yours under another name, and `del model.learner`.")
        super()._prepare_to_learn()
        policy, kind = self.policy, type(self.rollout_buffer)
        self._check_policy()
        if self.action_space != policy.action_space:
            warn_user("`action_space` was changed after the policy was built, which has no effect. Build a new model.")
        check_autoreset(self.env, policy, self.n_steps, self._ranks.size)
        if self.critic_learning_rate is not None and not critic_groups(policy.optimizer, policy.critic_parameters()):
            prepare_optimizer(policy.optimizer, policy.critic_parameters())
        if RecurrentRolloutBuffer not in kind.__mro__:
            raise TypeError(
                f"`model.rollout_buffer` is a {kind.__name__}. Derive it from `sb3_recurrent.RecurrentRolloutBuffer`, not "
                "from SB3's or sb3-contrib's, and pass it as `rollout_buffer_class`."
            )
        if self.rollout_buffer.memories != policy.stored_memories():
            self._renew_buffer()
        self._follow_rollout_settings()

    def _apply_action_std(self) -> None:
        """Set the scheduled deviation. This happens between updates, so that a rollout is replayed as it was collected."""
        if self.action_std is not None:
            std = positive("action_std", self._present_value("action_std"))
            self.policy.log_std.requires_grad_(False).fill_(math.log(std))

    def _follow_rollout_settings(self) -> None:
        self.bootstrap_time_limits = checked("bootstrap_time_limits", self.bootstrap_time_limits)
        if self.rollout_buffer.buffer_size != self.n_steps:
            self._fit_n_steps(self.n_envs)
            self.n_steps = checked("n_steps", self.n_steps)
            self._renew_buffer()
        buffer = self.rollout_buffer
        # Where the model's are unchanged, the buffer keeps what a script has given it directly.
        for name, value in self._assignments.changes(gamma=self.gamma, gae_lambda=self.gae_lambda).items():
            setattr(self, name, value)
            setattr(buffer, name, value)
        buffer.keeps_states = self.policy.resets_own_states()

    def _emptied(self, buffer: RecurrentRolloutBuffer) -> RecurrentRolloutBuffer:
        """Return the buffer to fill, empty. The model's own is made anew for a new `n_steps`."""
        is_own = buffer is self.rollout_buffer
        self._follow_rollout_settings()
        buffer = self.rollout_buffer if is_own else buffer
        buffer.reset()
        return buffer

    def _prepare_for(self, env: VecEnv) -> None:
        if env.num_envs != self.n_envs:
            self._fit_n_steps(env.num_envs)
            self.rollout_buffer = self._new_buffer(env.num_envs)
        if self.num_timesteps:
            self._returns_by_ending = {}
            self._diagnosis.start_over(self.ep_info_buffer)
        super()._prepare_for(env)

    # Saving and loading.

    def _after_new_weights(self) -> None:
        super()._after_new_weights()
        self._diagnosis.start_over(self.ep_info_buffer)

    def _restore_run(self, run: RunState) -> None:
        super()._restore_run(run)
        if self.use_sde:
            self.policy.reset_noise()  # At the saved deviation.
        self._apply_action_std()

    def _excluded_save_params(self) -> list[str]:
        has_our_learner = isinstance(vars(self).get("learner"), Learner)  # A script may use the name for something else.
        return super()._excluded_save_params() + (["learner"] if has_our_learner else [])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give a model that release 0.1 or 0.2 pickled whole today's collaborators."""
        vars(self).update(state)
        if "policy" in state and "_ranks" not in state:
            vars(self).setdefault("_assignments", self._note_settings())
            vars(self).pop("_diagnosis", None)
            if isinstance(state.get("learner"), Learner):
                del self.learner
