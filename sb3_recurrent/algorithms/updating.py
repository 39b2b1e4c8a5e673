"""What every update is made of: schedules, minibatches, normalisation and the gradient step."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor
from torch.nn import functional

from sb3_recurrent.algorithms.collection import CollectingAlgorithm
from sb3_recurrent.algorithms.optimizing import PendingStep, clear_gradients, read_scalars
from sb3_recurrent.batches import RNNStates, SequenceBatch
from sb3_recurrent.checks import number, positive
from sb3_recurrent.policies.modes import evaluation_mode


class UpdatingAlgorithm(CollectingAlgorithm):
    sequence_length: int | None
    refresh_states: bool
    critic_learning_rate: float | Schedule | None
    action_std: float | Schedule | None

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout may overshoot, and a linear schedule would then turn the learning rate negative.
        self._current_progress_remaining = max(1 - num_timesteps / total_timesteps, 0.0)

    def _scheduled(self, name: str, low: float = -math.inf) -> float:
        """The present value of an argument that may be a schedule. It is logged too."""
        argument = getattr(self, name)
        value = number(name, argument(self._current_progress_remaining) if callable(argument) else argument, low)
        self.logger.record(f"train/{name}", value)
        return value

    def _update_learning_rate(self, optimizers: Any) -> None:
        number("learning_rate", self.lr_schedule(self._current_progress_remaining), low=0)
        super()._update_learning_rate(optimizers)
        if self.critic_learning_rate is not None:
            self.policy.optimizer.param_groups[-1]["lr"] = self._scheduled("critic_learning_rate", low=0)

    def _apply_action_std(self) -> None:
        """Called between updates only, so that a rollout is replayed with the deviation that it was collected with."""
        if self.action_std is not None:
            std = self.action_std(self._current_progress_remaining) if callable(self.action_std) else self.action_std
            self.policy.log_std.requires_grad_(False).fill_(math.log(positive("action_std", std)))

    @contextmanager
    def _training_mode(self) -> Iterator[None]:
        """Dropout draws from torch's global generator, so that is forked and seeded from the model's own."""
        with self._torch_seeded(int(self._rng.integers(2**63))), self.policy._compiled_for_training():
            self.policy.set_training_mode(True)
            yield

    @contextmanager
    def _torch_seeded(self, seed: int) -> Iterator[None]:
        on_cuda = self.device.type == "cuda"
        with torch.random.fork_rng([self.device] if on_cuda else []):
            generator = torch.cuda.default_generators[self.policy.device.index] if on_cuda else torch.default_generator
            generator.manual_seed(seed)
            yield

    def _minibatches(self, batch_size: int | None, epoch: int = 0) -> Iterator[SequenceBatch]:
        refresh = self._final_states if self.refresh_states and epoch > 0 else None
        return self.rollout_buffer.get(batch_size, sequence_length=self.sequence_length, rng=self._rng, refresh=refresh)

    @torch.no_grad()
    def _final_states(self, batch: SequenceBatch) -> RNNStates:
        with evaluation_mode(self.policy):
            return self.policy.final_states(batch)

    def _normalized(self, advantages: Tensor) -> Tensor:
        if len(advantages) * self._team.size == 1:
            return advantages
        std, mean = self._team.std_mean(advantages)
        return (advantages - mean) / (std + 1e-8)

    def _value_loss(self, values: Tensor, returns: Tensor) -> Tensor:
        loss, scale = functional.mse_loss(values, returns), self.policy.value_scale
        return loss if scale is None else loss / scale.std.square()

    def _fit_critic(self, batches: Iterable[SequenceBatch]) -> None:
        """A step on the value loss alone for each batch."""
        losses = []
        for batch in batches:
            loss = self._value_loss(self.policy.replay_critic(batch), batch.returns)
            self._optimize(loss)
            losses.append(loss.item())
        self.logger.record("train/value_loss", np.mean(losses))

    def _optimize(self, loss: Tensor, brake: Tensor | None = None) -> bool:
        """Take one gradient step, unless `brake` is positive. Returns whether it was taken."""
        clear_gradients(self.policy.optimizer)
        loss.backward()
        loss, *brakes = self._team.average_gradients(self.policy.optimizer, loss, *([] if brake is None else [brake]))
        step = PendingStep(self.policy.optimizer)
        # The only place in an update where the host waits for the device.
        loss_value, norm, *excess = read_scalars(loss, step.norm(), *brakes)
        if not math.isfinite(loss_value + norm):
            raise self._non_finite_error(loss_value)
        if excess and excess[0] > 0:
            return False
        step.take(gradient_scale=min(self.max_grad_norm / (norm + 1e-6), 1.0))
        return True

    def _non_finite_error(self, loss: float = 0.0) -> ValueError:
        fields = {name: getattr(self.rollout_buffer, name) for name in ("rewards", "values", "returns")}
        culprits = [f"the rollout's `{name}`" for name, field in fields.items() if not np.isfinite(field).all()]
        if not math.isfinite(loss):
            culprits.append(f"the loss ({loss})")
        gradients = {name: weight.grad for name, weight in self.policy.named_parameters() if weight.grad is not None}
        culprits += [f"the gradient of `{name}`" for name, gradient in gradients.items() if not gradient.isfinite().all()]
        return ValueError(
            f"Non-finite numbers at timestep {self.num_timesteps:,}, in {', '.join(culprits[:3]) or 'the gradient norm'}. "
            "Training has stopped with the weights and optimizer of the last good step. Scale large rewards and observations "
            "(`VecNormalize`, `normalize_value=True`), lower the learning rate, or check any custom extractor or memory."
        )
