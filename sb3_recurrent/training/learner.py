"""What every algorithm's update is made of: minibatches, schedules, normalisation and the gradient step."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from sb3_recurrent.batches import RNNStates, SequenceBatch
from sb3_recurrent.checks import number, warn_user
from sb3_recurrent.distributed.ranks import Ranks
from sb3_recurrent.hooks import was_changed_in_place
from sb3_recurrent.policies import Evaluation, RecurrentActorCriticPolicy
from sb3_recurrent.policies.auxiliary_losses import RewardPredictor, auxiliary_losses_of
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.stock import is_ours
from sb3_recurrent.torch_modes import evaluation_mode, without_cudnn
from sb3_recurrent.training.gradient_steps import GradientSteps
from sb3_recurrent.training.rollout_statistics import RolloutStatistics

_TINY = 1e-12


class Settings(Protocol):
    """What the learner reads of its model. It does so at each use, and so follows what a callback assigns."""

    policy: RecurrentActorCriticPolicy
    rollout_buffer: RecurrentRolloutBuffer
    sequence_length: int | None
    refresh_states: bool
    max_grad_norm: float
    num_timesteps: int
    _n_updates: int

    @property
    def logger(self) -> Logger: ...


class Learner:
    """Serves a model's rollout as minibatches, and takes gradient steps. An algorithm's `update` uses it as `self.learner`.

    It reads the model's arguments each time that it needs them, so it follows what a callback assigns. Under `torchrun` its
    methods work over all ranks, and every rank must call them in the same order.
    """

    def __init__(
        self,
        model: Settings,
        present_value: Callable[[str], Any],
        rng: np.random.Generator,
        ranks: Ranks,
        statistics: RolloutStatistics,
    ) -> None:
        self._model, self._present_value = model, present_value
        self._rng, self._ranks, self._statistics = rng, ranks, statistics
        self._auxiliary_losses: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._steps = GradientSteps(ranks, self._non_finite_error)

    def minibatches(self, batch_size: int | None, epoch: int = 0) -> Iterator[SequenceBatch]:
        """Serve every step of the rollout once, `batch_size` steps at a time. `None` serves it all at once.

        With `refresh_states`, an `epoch` above 0 gets starting states that are recomputed with the current weights.
        """
        model, buffer = self._model, self._model.rollout_buffer
        if not is_ours(buffer.get) and is_ours(buffer.minibatches):
            raise TypeError(
                f"{type(buffer).__name__} has its own `get`, which training does not call. Override `minibatches`."
            )
        refresh = self._final_states if model.refresh_states and epoch > 0 else None
        return buffer.minibatches(batch_size, sequence_length=model.sequence_length, rng=self._rng, refresh=refresh)

    def epochs(self, n_epochs: int, batch_size: int | None) -> Iterator[tuple[int, SequenceBatch]]:
        """Serve the minibatches of `n_epochs` epochs, each with its epoch's number. `train/n_updates` counts the epochs.

        A batch that holds the whole rollout is gathered once, and served again unless its fields have been changed in place.
        """
        model, buffer = self._model, self._model.rollout_buffer
        is_stock = is_ours(buffer.minibatches) and not model.refresh_states
        is_whole = is_stock and (batch_size or math.inf) >= buffer.values.size
        whole = list(self.minibatches(batch_size)) if is_whole else []
        for epoch in range(n_epochs):
            model._n_updates += 1
            whole = [batch for batch in whole if not was_changed_in_place(batch.fields)]
            for batch in whole or self.minibatches(batch_size, epoch):
                yield epoch, batch

    def scheduled(self, name: str, low: float = -math.inf) -> float:
        """Return and log the present value of the model's attribute `name`, which is a number or a schedule."""
        value = self._present_value(name)
        value = value if name.startswith("clip_range") and value == math.inf else number(name, value, low)
        self._model.logger.record(f"train/{name}", value)
        return value

    def normalized(self, advantages: Tensor) -> Tensor:
        """Shift and scale the advantages to mean 0 and standard deviation 1. A single one is left as it is.

        With `normalize_advantage="rollout"`, the mean and deviation are the whole rollout's and not those of `advantages`.
        """
        if getattr(self._model, "normalize_advantage", None) == "rollout":
            return (advantages - self._statistics.advantage_mean) / (self._statistics.advantage_scale + _TINY)
        if len(advantages) * self._ranks.size == 1:
            return advantages
        std, mean = self._ranks.std_mean(advantages)
        return (advantages - mean) / (std + 1e-8)

    def evaluate(self, batch: SequenceBatch) -> Evaluation:
        """Return `policy.evaluate_sequences(batch)`. A policy that overrides sb3-contrib's methods is evaluated by those."""
        return self._model.policy.for_training().evaluate_sequences(batch)

    def value_loss(self, values: Tensor, returns: Tensor) -> Tensor:
        """Return the mean squared error. With `normalize_value`, errors are first divided by the returns' deviation.

        As an agent improves, its advantages become small beside its returns. The actor's loss is scaled up to match, and in
        shared layers it would drown the critic's. So with `normalize_value="balanced"` the critic's is scaled up alike.
        """
        loss, scale = functional.mse_loss(values, returns), self._model.policy.value_scale
        if scale is None:
            return loss
        std = scale.std.item()
        return loss / (std * (self._statistics.advantage_scale if scale.is_balanced else std))

    def auxiliary_loss(self, evaluation: Evaluation) -> Tensor | float:
        """Return the sum of an evaluation's auxiliary losses, such as that of `predict_reward`, and log each. It may be 0."""
        losses = getattr(evaluation, "auxiliary_losses", {})
        if not losses and self._model.policy.predicts_reward:
            raise TypeError(
                "The loss of `predict_reward` comes with the result of `evaluate_sequences`, and an override has dropped it. "
                "Return that result itself, or pass `policy_kwargs=dict(predict_reward=False)`."
            )
        for name, loss in losses.items():
            self._auxiliary_losses[name].append(loss.detach())
        return sum(losses.values())

    def sampled_log_likelihood(self, batch: SequenceBatch, value_weight: float = 1.0) -> Tensor:
        """Draw an action and a value for each step, and return their log-likelihoods `[N]`, up to a constant.

        The second moment of their gradient is the Fisher matrix. The policy runs as it acts: in evaluation mode, and by a
        loop over each memory's `step`, so that no compiled code hides a weight from `Kfac.measure`.

        Args:
            value_weight: The critic counts as a Gaussian of deviation `1 / value_weight`; with `normalize_value`, in units
                of the returns' deviation.
        """
        policy = self._model.policy
        policy.refuse_bypass("Measuring the Fisher matrix, as ACKTR does,")
        noise = policy.draw_noise(len(batch.actions), None)
        with evaluation_mode(policy), without_cudnn():  # cuDNN's recurrences have no gradient in evaluation mode.
            distribution, values = policy.replay_by_steps(batch)
        values = value_weight * (values if policy.value_scale is None else values / policy.value_scale.std)
        actions, sampled_values = distribution.sample(noise).detach(), values.detach() + torch.randn_like(values)
        return distribution.log_prob(actions) - 0.5 * (sampled_values - values).square()

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        """Average a tensor over the ranks, element by element. In a single process it is returned as it is."""
        return self._ranks.mean(tensor)

    def step(self, loss: Tensor, skip_if: Tensor | None = None, *, optimizer: Optimizer | None = None) -> bool:
        """Take one gradient step on `loss`, clipped to `max_grad_norm`, and return whether it was taken.

        Unless the step is skipped, a loss or gradient that is not finite raises an error, and leaves the weights as they were.

        Args:
            skip_if: A scalar. No step is taken if it is positive; under `torchrun`, if its mean over the ranks is.
            optimizer: By default the policy's.
        """
        optimizer = optimizer or self._model.policy.optimizer
        return self._steps.take(loss, optimizer, self._model.max_grad_norm, skip_if)

    def fit_critic(self, batches: Iterable[SequenceBatch]) -> None:
        """Take a step on the value loss alone for each batch, and log its mean."""
        losses = []
        for batch in batches:
            loss = self.value_loss(self._model.policy.replay_critic(batch), batch.returns)
            self.step(loss)
            losses.append(loss.item())
        self._model.logger.record("train/value_loss", np.mean(losses))

    def _non_finite_error(self, loss: float) -> ValueError:
        return non_finite_error(self._model.policy, self._model.rollout_buffer, self._model.num_timesteps, loss)

    @contextmanager
    def checking_once(self, update: Callable[[], None]) -> Iterator[None]:
        """Look the policy and the optimizer over only once in an update of our own, which replaces no part of them."""
        policy = self._model.policy
        if not (is_ours(update) and hasattr(policy, "stand_ins") and is_ours(policy.evaluate_sequences)):
            yield
            return
        with self._steps.checking_once(), policy.stand_ins.checked_once():
            yield

    def log_auxiliary_losses(self) -> None:
        """Log each auxiliary loss's mean over the update that has ended, and warn of any that it left out."""
        for name, losses in self._auxiliary_losses.items():
            self._model.logger.record(f"train/{name}_loss", torch.stack(losses).mean().item())
        for loss in auxiliary_losses_of(self._model.policy):
            if loss.name not in self._auxiliary_losses:
                culprit = "`predict_reward`" if isinstance(loss, RewardPredictor) else f"The auxiliary loss `{loss.name}`"
                warn_user(
                    f"{culprit} has no effect. `update` must add `self.learner.auxiliary_loss` to its loss, and the batches "
                    f"must have the fields {list(loss.fields)}."
                )
        self._auxiliary_losses.clear()

    @torch.no_grad()
    def _final_states(self, batch: SequenceBatch) -> RNNStates:
        with evaluation_mode(self._model.policy):
            return self._model.policy.final_states(batch)


def non_finite_error(policy: nn.Module, buffer: RecurrentRolloutBuffer, timestep: int, loss: float = 0.0) -> ValueError:
    """Return an error that names where NaN or infinity is: in the rollout, the loss or a gradient."""
    fields = {name: getattr(buffer, name) for name in ("rewards", "values", "returns")}
    culprits = [f"the rollout's `{name}`" for name, field in fields.items() if not np.isfinite(field).all()]
    if not math.isfinite(loss):
        culprits.append(f"the loss ({loss})")
    gradients = {name: weight.grad for name, weight in policy.named_parameters() if weight.grad is not None}
    culprits += [f"the gradient of `{name}`" for name, gradient in gradients.items() if not gradient.isfinite().all()]
    return ValueError(
        f"Non-finite numbers at timestep {timestep:,}, in {', '.join(culprits[:3]) or 'the gradient norm'}. "
        "Training has stopped with the weights and optimizer of the last good step. Scale large rewards and observations "
        "(`VecNormalize`, `normalize_value=True`), lower the learning rate, or check any custom extractor or memory."
    )
