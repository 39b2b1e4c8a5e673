"""Advantage actor-critic (Mnih et al., 2016) with memory."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_recurrent.algorithms.losses import policy_gradient_loss
from sb3_recurrent.algorithms.model import DEFAULT_TIMESTEPS
from sb3_recurrent.algorithms.on_policy import RecurrentOnPolicyAlgorithm, shared_arguments
from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.envs.nested import MAX_ENTITIES
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.training.optimizers import require_trainable

SelfA2C = TypeVar("SelfA2C", bound="AdvantageActorCritic")


class AdvantageActorCritic(RecurrentOnPolicyAlgorithm):
    """What A2C and ACKTR share: one step on the same loss for each short rollout."""

    normalize_advantage: bool | str

    def _step_on(self, batch: SequenceBatch) -> None:
        learner = self.learner
        ent_coef = learner.scheduled("ent_coef")
        advantages = learner.normalized(batch.advantages) if self.normalize_advantage else batch.advantages
        values, log_prob, entropy = evaluation = learner.evaluate(batch)

        policy_loss = policy_gradient_loss(log_prob, advantages)
        value_loss = learner.value_loss(values, batch.returns)
        entropy_loss = -entropy.mean()
        loss = policy_loss + self.vf_coef * value_loss + learner.auxiliary_loss(evaluation)
        if ent_coef:  # Without weight, the entropy is not worth a backward pass.
            loss = loss + ent_coef * entropy_loss
        learner.step(loss)

        self._n_updates += 1
        self.logger.record("train/policy_loss", policy_loss.item())
        self.logger.record("train/value_loss", value_loss.item())
        self.logger.record("train/entropy_loss", entropy_loss.item())

    def learn(
        self: SelfA2C,
        total_timesteps: int = DEFAULT_TIMESTEPS,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfA2C:
        """Train for `total_timesteps` steps, by default 100,000, rounded up to whole rollouts."""
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)


class RecurrentA2C(AdvantageActorCritic):
    """A2C with a memory. It takes the arguments of SB3's `A2C`, in the same order and with the same defaults.

    No gradient crosses more than `n_steps` steps, so raise it to the span that must be remembered. `ent_coef` may be a
    schedule. The keyword-only arguments are those of `RecurrentOnPolicyAlgorithm`; `refresh_states` must stay off.
    """

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float | str = 1.0,
        ent_coef: float | Schedule = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RecurrentRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool | str = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        sequence_length: int | None = None,
        refresh_states: bool = False,
        normalize_value: bool | str = False,
        critic_learning_rate: float | Schedule | None = None,
        action_std: float | Schedule | None = None,
        bootstrap_time_limits: bool | str = True,
        lasting_noise: float = 0.0,
        ignore_keys: Sequence[str] = (),
        max_entities: int = MAX_ENTITIES,
    ) -> None:
        self.rms_prop_eps = rms_prop_eps
        self.use_rms_prop = use_rms_prop
        self.normalize_advantage = normalize_advantage
        super().__init__(**shared_arguments(locals()))

    def update(self) -> None:
        """Take one gradient step on the whole rollout."""
        require_trainable(self.policy.parameters(), "The policy")
        (batch,) = self.learner.minibatches(batch_size=None)
        self._step_on(batch)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.refresh_states:
            raise ValueError("`refresh_states` acts between epochs, and A2C has only one. Leave it out.")

    def _policy_options(self) -> dict[str, Any]:
        options = super()._policy_options()
        if not self.use_rms_prop or "optimizer_class" in options:
            return options
        settings = {"alpha": 0.99, "eps": self.rms_prop_eps} | (options.get("optimizer_kwargs") or {})
        return options | {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": settings}
