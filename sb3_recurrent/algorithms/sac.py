"""Soft Actor-Critic (Haarnoja et al., 2018) with memory."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from inspect import signature
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from sb3_recurrent.algorithms import building
from sb3_recurrent.algorithms.arguments import OFF_POLICY_CHECKS
from sb3_recurrent.algorithms.auto import auto_env, policy_name_for, sac_policy_options
from sb3_recurrent.algorithms.losses import bellman_loss, lambda_targets, soft_choice_loss, soft_policy_loss
from sb3_recurrent.algorithms.model import DEFAULT_TIMESTEPS
from sb3_recurrent.algorithms.off_policy import RecurrentOffPolicyAlgorithm
from sb3_recurrent.batches import ReplayBatch
from sb3_recurrent.checks import choice
from sb3_recurrent.devices import faster_device, recommend_cpu
from sb3_recurrent.envs.nested import MAX_ENTITIES, Flattening
from sb3_recurrent.policies.sac_policy import (
    SAC_POLICY_OPTIONS,
    RecurrentSACCnnPolicy,
    RecurrentSACMultiInputPolicy,
    RecurrentSACPolicy,
)
from sb3_recurrent.torch_modes import without_tf32
from sb3_recurrent.training.gradient_steps import GradientSteps

SelfSAC = TypeVar("SelfSAC", bound="RecurrentSAC")

_POLICIES = {"Mlp": RecurrentSACPolicy, "Cnn": RecurrentSACCnnPolicy, "MultiInput": RecurrentSACMultiInputPolicy}
_TEMPERATURE_RATE, _LOG_TEMPERATURES = 0.01, (math.log(1e-4), math.log(10))
# With less, a discrete actor neglects the many small gains of slow progress. With far more, it neglects rare large losses.
_CHOICE_WEIGHT = 16


class RecurrentSAC(RecurrentOffPolicyAlgorithm):
    """SAC with a memory, for continuous and discrete actions. It learns from every step many times, and so needs few.

    The arguments that it shares with SB3's `SAC` have the same meanings, but for these:

    Args:
        buffer_size: `"auto"` is a million steps, or as many as fit in a quarter of the machine's memory.
        learning_starts: How many steps the buffer must hold before the first update.
        gradient_steps: `"auto"` takes one for every two steps that were collected, and from an age of 20,000 for every four.
        target_entropy: `"auto"` is -0.5 for each continuous action, or 0.3 of the entropy of random discrete ones.
        td_lambda: How much a target takes in the critics' errors at the later steps of its sequence. 0 gives one-step targets.
        sequence_length: How many consecutive transitions of a batch come from one place in the buffer.
        context_length: The most steps that the memory reads before those, apart from the steps back to a stored state.
        refresh_states: Keep the buffer's stored states up to date with the weights.
        average_weights: `learn` leaves a running mean of the weights in the policy. It spans at most about this many updates.
        ignore_keys: The parts of a Dict or Tuple observation to leave out.
        max_entities: The most things that a `Sequence` in the observation may list.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        f"{kind}{ending}": policy for ending in ("LstmPolicy", "Policy") for kind, policy in _POLICIES.items()
    }
    _checks = OFF_POLICY_CHECKS
    _averaged_share = 1 / 16
    _of_this_process = (*RecurrentOffPolicyAlgorithm._of_this_process, "_gradient_steps")

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int | str = "auto",
        learning_starts: int = 500,
        batch_size: int = 256,
        tau: float = 0.05,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 16,
        gradient_steps: int | str = "auto",
        *,
        ent_coef: float | str = "auto",
        target_update_interval: int = 1,
        target_entropy: float | str = "auto",
        td_lambda: float = 0.7,
        sequence_length: int = 8,
        context_length: int = 64,
        refresh_states: bool = True,
        max_grad_norm: float = 10.0,
        average_weights: int = 4096,
        ignore_keys: Sequence[str] = (),
        max_entities: int = MAX_ENTITIES,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        policy_class = _resolve_policy_class(policy, self.policy_aliases)
        super().__init__(
            policy_class,
            env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            ignore_keys=ignore_keys,
            max_entities=max_entities,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            support_multi_env=True,
            sde_support=False,
        )
        self.ent_coef = ent_coef
        self.target_update_interval = target_update_interval
        self.target_entropy = target_entropy
        self.td_lambda = td_lambda
        self.sequence_length = sequence_length
        self.context_length = context_length
        self.refresh_states = refresh_states
        self.max_grad_norm = max_grad_norm
        self.average_weights = average_weights
        if _init_setup_model:
            if self.env is not None:  # They are saved with the model, so that a later release builds the same network.
                self.policy_kwargs = sac_policy_options(self.env, policy_class, self.policy_kwargs)
                if device == "auto":
                    self.device = torch.device(faster_device(self.observation_space, self.policy_kwargs, policy_class))
            self._setup_model()
            self._use_buffer(self._new_buffer())  # At once, to refuse a size that does not fit.
            self.check_buffer()
            recommend_cpu(self.device, self.observation_space, self.policy_kwargs, self.policy_class)

    @classmethod
    def auto(
        cls: type[SelfSAC],
        env: GymEnv | str | Callable[..., gym.Env],
        n_envs: int | None = None,
        *,
        env_kwargs: dict[str, Any] | None = None,
        n_workers: int | None = None,
        **kwargs: Any,
    ) -> SelfSAC:
        """Build a model with the policy that suits the observations. The arguments are `RecurrentPPO.auto`'s.

        Of an id or a function it makes one environment, unless you give `n_envs`.
        """
        building.refuse_policy_options(
            kwargs, {*signature(cls).parameters, *signature(RecurrentSAC).parameters}, SAC_POLICY_OPTIONS
        )
        env = auto_env(env, n_envs, env_kwargs, Flattening.of(kwargs)._asdict(), default_n_envs=1, n_workers=n_workers)
        return cls(kwargs.pop("policy", policy_name_for(env.observation_space)), env, **kwargs)

    def update(self, batch: ReplayBatch) -> None:
        """Take one gradient step for the critics, the memory and the actor, and let the temperature and the targets follow."""
        policy, scale = self.policy, self.policy.value_scale
        features, latent = policy.replay(batch)
        temperature = self._temperature()

        # One pass of the target critics serves twice: it judges the actor, and it values what each transition led to.
        values, entropy, log_probs, option_values = policy.values_of_policy(latent.detach(), batch.action_masks)
        actor_loss = soft_policy_loss(values.mean(0), entropy, temperature)
        if log_probs is not None:
            actor_loss = actor_loss + _CHOICE_WEIGHT * soft_choice_loss(log_probs, option_values, temperature)

        latent = latent.index_select(0, batch.before)
        taken_values = policy.values_of_actions(latent, batch.actions)
        with torch.no_grad():
            # The lower critic keeps errors from growing. For the actor it would only keep it from trying new things.
            guesses, next_values = scale(taken_values.mean(0)), scale(values.amin(0))[batch.after]
            discounts, traces = self.gamma * ~batch.is_terminal, self.td_lambda * batch.goes_on
            # Only the excess over the mean entropy is paid, or the bonus would be a reward for staying alive.
            # It steers away from risky states. A larger one keeps a cart on its track, but also a lander off the ground.
            bonus = discounts * temperature * scale.std * (entropy - entropy.mean())[batch.after]
            # The values' scale follows the targets without the bonus, which grows with the scale and would inflate it.
            rewards = torch.stack([batch.rewards + bonus, batch.rewards])
            targets, without_bonus = lambda_targets(rewards, guesses, next_values, discounts, traces, self.sequence_length)
        critic_loss = bellman_loss(taken_values, scale.standardized(targets))
        prediction_loss = policy.prediction_loss(features, latent, batch)
        self._gradient_steps.take(critic_loss + prediction_loss + actor_loss, policy.optimizer, self.max_grad_norm)

        self._follow_entropy(entropy.detach(), batch.action_masks)
        self._follow_critics(without_bonus)
        losses = {"actor": actor_loss, "critic": critic_loss, "prediction": prediction_loss}
        for name, loss in losses.items():
            self.logger.record_mean(f"train/{name}_loss", float(torch.as_tensor(loss).detach()))

    def _temperature(self) -> float:
        """Return the entropy's weight in the critics' units. A given `ent_coef` is in those of the rewards."""
        std = self.policy.value_scale.std.item()
        temperature = self.policy.log_temperature.exp().item() if self.ent_coef == "auto" else float(self.ent_coef) / std
        temperature = min(temperature, math.exp(_LOG_TEMPERATURES[1]))  # Before the first reward, `std` is next to 0.
        self.logger.record("train/ent_coef", temperature * std)
        return temperature

    def _follow_entropy(self, entropy: Tensor, masks: Tensor | None) -> None:
        """Raise the temperature while the entropy is below its target, and lower it while it is above."""
        values, mean = self.policy.action_values, entropy.mean().item()
        target = values.usual_entropy(masks) if self.target_entropy == "auto" else float(self.target_entropy)
        shortfall = min(max((target - mean) / values.n_columns, -1), 1)
        self.policy.log_temperature.add_(_TEMPERATURE_RATE * shortfall).clamp_(*_LOG_TEMPERATURES)
        self.logger.record("train/entropy", mean)

    @torch.no_grad()
    def _follow_critics(self, targets: Tensor) -> None:
        """Bring the values' scale up to date, and move the target critics towards the critics."""
        policy, scale = self.policy, self.policy.value_scale
        variance, mean = torch.var_mean(targets.double(), correction=0)
        # Untrained critics have no values worth keeping, and start best at the mean.
        heads = [critic[-1] for critic in (*policy.critics, *policy.target_critics)] if scale.count > 0 else []
        weight = len(targets) // 8 + 1  # `ValueScale` spans 10,000 returns. This makes that some hundreds of batches.
        scale.update(mean.item(), variance.item(), weight, *heads)
        if self._n_updates % self.target_update_interval == 0:
            get_ema_multi_avg_fn(1 - self.tau)(list(policy.target_critics.parameters()), list(policy.critics.parameters()), 0)

    @cached_property
    def _gradient_steps(self) -> GradientSteps:
        return GradientSteps(self._ranks, self._non_finite_error)

    def _non_finite_error(self, loss: float) -> ValueError:
        return ValueError(
            f"The loss ({loss}) or its gradient is not finite, at timestep {self.num_timesteps:,}. Training has stopped with "
            "the weights of the last good step. Lower the learning rate, or check any custom extractor or memory."
        )

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Go on from the latest weights with `gradient_steps` updates, by default on batches of the model's size."""
        self._weight_average.swap_to_latest(self.policy)
        averaging = self._averaging(gradient_steps, self._n_updates + gradient_steps)
        with without_tf32(self.device), self._gradient_steps.checking_once(), averaging:
            super().train(gradient_steps, batch_size or self.batch_size)

    def _build_policy(self) -> RecurrentSACPolicy:
        arguments = self.observation_space, self.action_space, self.lr_schedule
        return building.build_policy(self.policy_class, arguments, self.policy_kwargs, self.n_envs, self.device)

    def learn(
        self: SelfSAC,
        total_timesteps: int = DEFAULT_TIMESTEPS,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = "RecurrentSAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfSAC:
        """Train for `total_timesteps` steps, by default 100,000, and write the log at every `log_interval` episodes.

        Where episodes are longer, each thousand steps of an environment count as one.
        """
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)


def _resolve_policy_class(policy: object, names: dict[str, type[BasePolicy]]) -> type[BasePolicy]:
    if isinstance(policy, str):
        return names[choice("policy", policy, names)]
    if not (isinstance(policy, type) and issubclass(policy, RecurrentSACPolicy)):
        raise TypeError(
            "`policy` must be a name such as 'MlpLstmPolicy', or a subclass of `sb3_recurrent.policies.RecurrentSACPolicy`; "
            f"got {policy!r}."
        )
    return policy
