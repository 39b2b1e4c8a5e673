"""Proximal Policy Optimization (Schulman et al., 2017) with memory."""

import math
from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, NamedTuple, TypeVar

import gymnasium as gym
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor

from sb3_recurrent.algorithms.auto import auto_setup
from sb3_recurrent.algorithms.building import refuse_policy_options
from sb3_recurrent.algorithms.losses import approximate_kl, clipped_surrogate
from sb3_recurrent.algorithms.model import DEFAULT_TIMESTEPS
from sb3_recurrent.algorithms.on_policy import RecurrentOnPolicyAlgorithm, shared_arguments
from sb3_recurrent.envs.nested import MAX_ENTITIES
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.schedules import DecaySchedule
from sb3_recurrent.training.optimizers import require_trainable

SelfPPO = TypeVar("SelfPPO", bound="RecurrentPPO")

_SETTLED_COUNT = 1_000_000


class _Metrics(NamedTuple):
    """What is kept of a minibatch for the log."""

    epoch: int
    loss: Tensor
    surrogate: Tensor
    value_loss: Tensor
    entropy: Tensor
    log_ratio: Tensor


class RecurrentPPO(RecurrentOnPolicyAlgorithm):
    """PPO with a memory. It takes the arguments of sb3-contrib's `RecurrentPPO`, in the same order and with the same defaults.

    `batch_size` counts real steps, and `None` means the whole rollout. `ent_coef` may be a schedule. The keyword-only
    arguments are those of `RecurrentOnPolicyAlgorithm`, with SB3's `rollout_buffer_class` and `rollout_buffer_kwargs`, and:

    Args:
        early_steps: Up to this age the model gets more out of each rollout: three times the epochs, with minibatches of half
            the size. The added epochs have a quarter of `target_kl`, and a rate that is a `DecaySchedule` is halved.
        min_action_std: A number or schedule below which no update lowers the deviation of continuous actions.
        settle_after: From this age on the observations' statistics move slowly, as if they had seen at least a million steps.
        average_weights: `learn` leaves in the policy the mean weights of about this many updates, and goes on from the latest.
    """

    min_action_std: float | Schedule | None = None
    settle_after: int | None = None
    _is_settled = False
    early_steps = 0

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 128,
        batch_size: int | None = 128,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float | str = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool | str = True,
        ent_coef: float | Schedule = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        target_kl: float | None = None,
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
        early_steps: int = 0,
        min_action_std: float | Schedule | None = None,
        settle_after: int | None = None,
        average_weights: int = 0,
        rollout_buffer_class: type[RecurrentRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.batch_size = batch_size
        self.n_epochs = n_epochs
        self.early_steps = early_steps
        self.min_action_std = min_action_std
        self.settle_after = settle_after
        self.average_weights = average_weights
        self.clip_range = clip_range
        self.clip_range_vf = clip_range_vf
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        super().__init__(**shared_arguments(locals()))

    @classmethod
    def auto(
        cls: type[SelfPPO],
        env: GymEnv | str | Callable[..., gym.Env],
        n_envs: int | None = None,
        *,
        env_kwargs: dict[str, Any] | None = None,
        n_workers: int | None = None,
        **kwargs: Any,
    ) -> SelfPPO:
        """Build a model with settings that are meant to learn a new task without tuning, from its raw observations.

        Args:
            env: An id or a function that makes an environment; or one environment or a `VecEnv`, which is taken as it is.
            n_envs: How many copies to make of an id or a function. The default is 16.
            env_kwargs: Arguments for `gym.make`, or for the function.
            n_workers: Spread the copies over this many processes. The script then needs `if __name__ == "__main__":`.
                By default they stay in this process, and `learn` says if workers would help; with 0 it does not.
            kwargs: Constructor arguments, which override the settings. `policy_kwargs` is merged with them.
                Without a `device`, a small network trains on the CPU even if there is a GPU.
        """
        refuse_policy_options(kwargs, {*signature(cls).parameters, *signature(RecurrentPPO).parameters})
        return cls(**auto_setup(env, n_envs, env_kwargs, kwargs, n_workers))

    def update(self) -> None:
        """Take a gradient step on each minibatch, for `n_epochs` epochs or until the policy has moved by `target_kl`."""
        require_trainable(self.policy.parameters(), "The policy")
        learner, history, last_batch = self.learner, [], None
        clip_range, ent_coef = learner.scheduled("clip_range", low=0), learner.scheduled("ent_coef")
        clip_range_vf = None if self.clip_range_vf is None else learner.scheduled("clip_range_vf", low=0)
        for epoch, batch in learner.epochs(*self._epochs_and_batch_size()):
            if batch is not last_batch:  # One that holds the whole rollout comes again in each epoch.
                advantages = learner.normalized(batch.advantages) if self.normalize_advantage else batch.advantages
                last_batch = batch
            values, log_prob, entropy = evaluation = learner.evaluate(batch)
            log_ratio = log_prob - batch.old_log_prob
            if clip_range_vf is not None:
                values = values.clamp(batch.old_values - clip_range_vf, batch.old_values + clip_range_vf)

            surrogate = clipped_surrogate(log_ratio, advantages, clip_range)
            value_loss = learner.value_loss(values, batch.returns)
            auxiliary_loss = learner.auxiliary_loss(evaluation)
            loss = self.vf_coef * value_loss - surrogate
            # A term that is 0 is not worth a node in the backward pass.
            if ent_coef:
                loss = loss.sub(entropy.mean(), alpha=ent_coef)
            if isinstance(auxiliary_loss, Tensor):
                loss = loss + auxiliary_loss

            history.append(_Metrics(epoch, *map(Tensor.detach, (loss, surrogate, value_loss, entropy, log_ratio))))
            kl_limit = self._kl_limit(epoch)
            kl_over_limit = None if kl_limit is None else approximate_kl(log_ratio.detach()) - kl_limit
            if not learner.step(loss, skip_if=kl_over_limit):
                if self.verbose >= 1:
                    print(f"Early stopping in epoch {epoch}: the KL divergence passed {kl_limit:.3g}.")
                break
        self._log(history, clip_range)

    def train(self) -> None:
        """Run one `update`, and take its weights into the mean of `average_weights`."""
        with self._averaging(1, n_in_life=self.age / (self.n_steps * self.n_envs * self._ranks.size)):
            super().train()
        self._settle_statistics()
        self._leave_mean_if_done()

    def _settle_statistics(self) -> None:
        """Slow the statistics from the age `settle_after`. Undo that if the user has changed either of the two since."""
        was_settled, self._is_settled = self._is_settled, self.settle_after is not None and self.age >= self.settle_after
        if self._is_settled:
            self.policy.weigh_statistics(least=_SETTLED_COUNT)
        elif was_settled:
            self.policy.weigh_statistics(most=self.age)

    def _run_update(self) -> None:
        """Run `update`, and undo what it takes off the deviation below `min_action_std`. One that is below already is free."""
        if self.min_action_std is None:
            return super()._run_update()
        log_std = self.policy.log_std
        floor = log_std.new_tensor(self.learner.scheduled("min_action_std", low=0)).log()
        lowest = floor.where(log_std >= floor, -math.inf)
        super()._run_update()
        log_std.detach().clamp_(min=lowest)

    def _rate_share(self) -> float:
        """Halve a `DecaySchedule` during `early_steps`. Any other rate is used as it is, as in SB3."""
        return 0.5 if self._is_early() and isinstance(self.learning_rate, DecaySchedule) else 1.0

    def _epochs_and_batch_size(self) -> tuple[int, int | None]:
        if not self._is_early():
            return self.n_epochs, self.batch_size
        return 3 * self.n_epochs, self.batch_size and math.ceil(self.batch_size / 2)

    def _kl_limit(self, epoch: int) -> float | None:
        """Return SB3's limit, or a quarter of it for the added epochs of `early_steps`, which can overfit a rollout."""
        return None if self.target_kl is None else 1.5 * self.target_kl * (1 if epoch < self.n_epochs else 0.25)

    def _is_early(self) -> bool:
        return self.early_steps > 0 and self.age <= self.early_steps

    def _log(self, history: list[_Metrics], clip_range: float) -> None:
        """Log what SB3 does: means over the update, but the last epoch's KL and the last minibatch's loss."""
        epochs, losses, surrogates, value_losses, entropies, log_ratios = zip(*history, strict=True)
        means = {
            "loss": losses[-1],
            "policy_gradient_loss": -torch.stack(surrogates).mean(),
            "value_loss": torch.stack(value_losses).mean(),
            "entropy_loss": -torch.cat(entropies).mean(),
            "clip_fraction": torch.cat(log_ratios).expm1_().abs_().gt_(clip_range).mean(),
            "approx_kl": approximate_kl(torch.cat([metrics.log_ratio for metrics in history if metrics.epoch == epochs[-1]])),
        }
        for name, mean in means.items():
            self.logger.record(f"train/{name}", mean.item())

    def _training_span(self) -> int:
        return min(self.n_steps, self.batch_size or self.n_steps)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._require_plain_deviation("min_action_std", off=None)
        # As in SB3, where scripts call them.
        self.clip_range = FloatSchedule(self.clip_range)
        self.clip_range_vf = None if self.clip_range_vf is None else FloatSchedule(self.clip_range_vf)

    def learn(
        self: SelfPPO,
        total_timesteps: int = DEFAULT_TIMESTEPS,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = "RecurrentPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfPPO:
        """Train for `total_timesteps` steps, by default 100,000, rounded up to whole rollouts."""
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)


RecurrentPPO._count_as_sb3_contribs()
