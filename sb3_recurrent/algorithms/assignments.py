"""Following what scripts and callbacks assign to a model that has been built, or saying that it has no effect."""

from typing import Any

from sb3_recurrent.algorithms.arguments import check_argument
from sb3_recurrent.algorithms.building import check_policy, new_buffer
from sb3_recurrent.checks import warn_user
from sb3_recurrent.contrib.adapter import require_mask_arguments
from sb3_recurrent.contrib.buffers import STOCK_BUFFERS
from sb3_recurrent.contrib.foreign_policies import adopt
from sb3_recurrent.contrib.models import keeps_states, slowness_notice, stored_memories
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.training.optimizers import critic_groups, parameters_of, prepare_optimizer
from sb3_recurrent.vec_env.masks import offers_masks

_FOLLOWED = ("learning_rate", "lr_schedule", "gamma", "gae_lambda")


class Assignments:
    """Remembers the values in use, since what was derived from one is made anew only when that one changes."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._in_use = {name: getattr(model, name) for name in _FOLLOWED}
        if "_learning_rate_in_use" in vars(model):  # Release 0.1 pickled the model whole.
            self._in_use["learning_rate"] = vars(model).pop("_learning_rate_in_use")
            self._in_use |= {name: getattr(model.rollout_buffer, name) for name in ("gamma", "gae_lambda")}
        self._said: set[str] = set()

    def before_learning(self) -> None:
        model = self._model
        model._check_arguments()
        if model.policy is not model._uncompiled_policy:
            self._say("`torch.compile` covers `forward`, which training does not call. It is left out.")
            model.policy = model._uncompiled_policy
        adopt(model.policy)
        check_policy(model)
        if model.policy.action_adapter.choices and offers_masks(model.env):
            require_mask_arguments(model.policy)
        if model.critic_learning_rate is not None:
            optimizer, critic = model.policy.optimizer, model.policy.critic_parameters()
            if not critic_groups(optimizer, critic):
                prepare_optimizer(optimizer, critic)
        if not self._has_own_buffer() or model.rollout_buffer._states.memories != stored_memories(model.policy):
            self._renew_buffer()
        if _shapes(model._last_lstm_states) != _shapes(model.policy.initial_states(model.n_envs)):
            model._start_new_episodes()
        self._report_fixed_settings()
        self._follow_learning_rate()
        self.before_rollout()

    def before_rollout(self) -> None:
        model = self._model
        check_argument(model, "bootstrap_time_limits")
        if model.rollout_buffer.buffer_size != model.n_steps:
            check_argument(model, "n_steps")
            self._renew_buffer()
        buffer = model.rollout_buffer
        for name in "gamma", "gae_lambda":
            if self._has_changed(name):  # Otherwise the buffer keeps what a script has given it directly.
                setattr(buffer, name, getattr(model, name))
        buffer.keeps_states = keeps_states(model.policy, buffer._states.memories)
        notice = slowness_notice(model.policy)
        if notice:
            self._say(notice)

    def before_update(self) -> None:
        model = self._model
        self._follow_learning_rate()
        held = set(parameters_of(model.policy.optimizer))
        if loose := [name for name, weight in model.policy.named_parameters() if weight.requires_grad and weight not in held]:
            self._say(
                f"The policy's optimizer does not hold `{loose[0]}`{f' and {len(loose) - 1} more' if loose[1:] else ''}, so "
                "it does not train them. After adding or replacing weights, make it anew: `policy.optimizer = "
                "policy.optimizer_class(policy.parameters(), **policy.optimizer_kwargs)`. To freeze them, use "
                "`requires_grad_(False)`."
            )

    def _follow_learning_rate(self) -> None:
        """Make the schedule anew for a new `learning_rate`, unless the script has assigned the schedule too."""
        has_new_schedule = self._has_changed("lr_schedule")
        if self._has_changed("learning_rate") and not has_new_schedule:
            self._model._setup_lr_schedule()
            self._in_use["lr_schedule"] = self._model.lr_schedule

    def _has_changed(self, name: str) -> bool:
        """Return whether the attribute was assigned since this was last asked."""
        if getattr(self._model, name) == self._in_use[name]:
            return False
        check_argument(self._model, name)
        self._in_use[name] = getattr(self._model, name)
        return True

    def _has_own_buffer(self) -> bool:
        """sb3-contrib's stock buffers are replaced by ours."""
        kind = type(self._model.rollout_buffer)
        if kind in STOCK_BUFFERS:
            return False
        if RecurrentRolloutBuffer not in kind.__mro__:
            raise TypeError(
                f"`model.rollout_buffer` is a {kind.__name__}. Derive it from `sb3_recurrent.RecurrentRolloutBuffer`, not "
                "from SB3's or sb3-contrib's, and pass it as `rollout_buffer_class`."
            )
        return True

    def _renew_buffer(self) -> None:
        model, old = self._model, self._model.rollout_buffer
        model.rollout_buffer = new_buffer(model, model.n_envs)
        model.rollout_buffer.gamma, model.rollout_buffer.gae_lambda = old.gamma, old.gae_lambda

    def _report_fixed_settings(self) -> None:
        model, policy = self._model, self._model.policy
        observations, actions = policy.observation_adapter, policy.action_adapter
        scale = policy.value_scale
        settings = {
            "use_sde": (model.use_sde, policy.use_sde),
            "normalize_value": (model.normalize_value, model.normalize_value and scale is not None and scale.mode),
            "action_space": (model.action_space, actions.space),
            "policy.normalize_images": (policy.normalize_images, getattr(observations, "normalize_images", None)),
        }
        for name, (assigned, built) in settings.items():
            if built is not None and assigned is not built and assigned != built:
                self._say(f"`{name}` was changed after the policy was built, which has no effect. Build a new model with it.")

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warn_user(text)


def _shapes(states: Any) -> list[list[tuple[int, ...]]]:
    return [[part.shape for part in state] for state in states]
