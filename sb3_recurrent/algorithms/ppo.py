"""Proximal Policy Optimization (Schulman et al., 2017) with memory."""

from typing import Any, NamedTuple, TypeVar

import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule
from torch import Tensor

from sb3_recurrent.algorithms.base import RecurrentOnPolicyAlgorithm
from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.rollouts import RecurrentRolloutBuffer

SelfPPO = TypeVar("SelfPPO", bound="RecurrentPPO")


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """`mean(min(r A, clip(r, 1 - e, 1 + e) A))`, for the ratio `r` of an action's new probability to its old one."""
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip_range, 1 + clip_range) * advantages).mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """`mean(r - 1 - log r)`: an estimate of `KL(old || new)` that is unbiased and never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


class _Losses(NamedTuple):
    """One minibatch's figures, under their logger keys."""

    loss: Tensor
    policy_gradient_loss: Tensor
    value_loss: Tensor
    entropy_loss: Tensor
    clip_fraction: Tensor
    approx_kl: Tensor


class RecurrentPPO(RecurrentOnPolicyAlgorithm):
    """PPO with a memory. It takes the arguments of sb3-contrib's `RecurrentPPO`, in the same order and with the same defaults.

    `batch_size` counts real steps, and `None` means the whole rollout. `ent_coef` may be a schedule. The keyword-only arguments
    are those of `RecurrentOnPolicyAlgorithm`, and `rollout_buffer_class` and `rollout_buffer_kwargs` as in SB3's PPO.
    """

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 128,
        batch_size: int | None = 128,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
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
        normalize_value: bool = False,
        critic_learning_rate: float | Schedule | None = None,
        action_std: float | Schedule | None = None,
        rollout_buffer_class: type[RecurrentRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.batch_size = batch_size
        self.n_epochs = n_epochs
        self.clip_range = clip_range
        self.clip_range_vf = clip_range_vf
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            gamma=gamma,
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
            sequence_length=sequence_length,
            refresh_states=refresh_states,
            normalize_value=normalize_value,
            critic_learning_rate=critic_learning_rate,
            action_std=action_std,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
        )

    def update(self) -> None:
        clip_range, ent_coef = self._scheduled("clip_range"), self._scheduled("ent_coef")
        clip_range_vf = None if self.clip_range_vf is None else self._scheduled("clip_range_vf")
        history: list[Tensor] = []
        for epoch in range(self.n_epochs):
            self._n_updates += 1
            epoch_start = len(history)
            for batch in self._minibatches(self.batch_size, epoch):
                losses = self._losses(batch, clip_range, clip_range_vf, ent_coef)
                history.append(torch.stack(losses).detach())
                kl_excess = None if self.target_kl is None else losses.approx_kl - 1.5 * self.target_kl
                if not self._optimize(losses.loss, brake=kl_excess):
                    if self.verbose >= 1:
                        print(f"Early stopping in epoch {epoch}: the KL divergence reached {losses.approx_kl:.3g}.")
                    return self._log_losses(history, epoch_start)
        return self._log_losses(history, epoch_start)

    def _losses(self, batch: SequenceBatch, clip_range: float, clip_range_vf: float | None, ent_coef: float) -> _Losses:
        values, log_prob, entropy = self.policy.evaluate_sequences(batch)
        advantages = self._normalized(batch.advantages) if self.normalize_advantage else batch.advantages
        log_ratio = log_prob - batch.old_log_prob
        ratio = log_ratio.exp()
        if clip_range_vf is not None:
            values = values.clamp(batch.old_values - clip_range_vf, batch.old_values + clip_range_vf)

        policy_loss = -clipped_surrogate(ratio, advantages, clip_range)
        value_loss = self._value_loss(values, batch.returns)
        entropy_loss = -entropy.mean()
        loss = policy_loss.add(value_loss, alpha=self.vf_coef)
        if ent_coef:  # Without weight, the entropy is not worth a backward pass.
            loss = loss.add(entropy_loss, alpha=ent_coef)

        clip_fraction = (ratio.detach() - 1).abs_().gt_(clip_range).mean()
        return _Losses(loss, policy_loss, value_loss, entropy_loss, clip_fraction, approximate_kl(log_ratio.detach()))

    def _log_losses(self, history: list[Tensor], last_epoch_start: int) -> None:
        """As in SB3: means over the update, but the last epoch's KL and the last minibatch's loss."""
        table = _Losses(*torch.stack(history).T.cpu())
        table = table._replace(loss=table.loss[-1:], approx_kl=table.approx_kl[last_epoch_start:])
        for name, figures in table._asdict().items():
            self.logger.record(f"train/{name}", figures.mean().item())

    def _setup_model(self) -> None:
        super()._setup_model()
        # As in SB3, where scripts call them.
        self.clip_range = FloatSchedule(self.clip_range)
        self.clip_range_vf = None if self.clip_range_vf is None else FloatSchedule(self.clip_range_vf)

    def learn(
        self: SelfPPO,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "RecurrentPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfPPO:
        """Train for `total_timesteps` steps, rounded up to whole rollouts."""
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)
