"""What every algorithm's update is made of: minibatches, schedules, normalisation and the gradient step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from sb3_recurrent.batches import RNNStates, SequenceBatch
from sb3_recurrent.checks import number, warn_user
from sb3_recurrent.contrib.adapter import ContribAdapter, refuse_own_methods
from sb3_recurrent.contrib.methods import own_methods
from sb3_recurrent.distributed.parallel import DataParallel, SingleProcess
from sb3_recurrent.fast.optimizers import CompiledStep, compiled_step
from sb3_recurrent.hooks import was_changed_in_place
from sb3_recurrent.memory import Memory
from sb3_recurrent.policies import Evaluation
from sb3_recurrent.policies.auxiliary_losses import RewardPredictor, auxiliary_losses_of
from sb3_recurrent.stock import is_ours
from sb3_recurrent.torch_modes import evaluation_mode, without_cudnn
from sb3_recurrent.training.optimizers import TorchStep, clear_gradients, read_scalars

_TINY = 1e-12
_LEAST_ADVANTAGE_SCALE = 0.1  # As a share of the returns' deviation.


class Learner:
    """Serves a model's rollout as minibatches, and takes gradient steps. An algorithm's `update` uses it as `self.learner`.

    It reads the model's arguments each time that it needs them, so it follows what a callback assigns. Under `torchrun` its
    methods work over all ranks, and every rank must call them in the same order.
    """

    _last_steps: dict[Optimizer, CompiledStep | None] | None = None

    def __init__(self, model: Any) -> None:
        self._model = model
        self._ranks: SingleProcess | DataParallel = SingleProcess()
        """The processes that train together. Outside `learn` each is alone, so that any one can `pretrain` or `save`."""
        self._advantage_moments = 0.0, 1.0
        """The mean of the whole rollout's advantages, and the scale that they are divided by."""
        self._return_std: float | None = None
        """With `normalize_value`, the returns' deviation, with this rollout's counted in full however large they are."""
        self._auxiliary_losses: defaultdict[str, list[Tensor]] = defaultdict(list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _auxiliary_losses=defaultdict(list))  # A model that release 0.2 pickled whole has a list.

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
        return buffer.minibatches(batch_size, sequence_length=model.sequence_length, rng=model._rng, refresh=refresh)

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
        model = self._model
        argument = getattr(model, name)
        value = argument(model._current_progress_remaining) if callable(argument) else argument
        value = value if name.startswith("clip_range") and value == math.inf else number(name, value, low)
        model.logger.record(f"train/{name}", value)
        return value

    def normalized(self, advantages: Tensor) -> Tensor:
        """Shift and scale the advantages to mean 0 and standard deviation 1. A single one is left as it is.

        With `normalize_advantage="rollout"`, the mean and deviation are the whole rollout's and not those of `advantages`.
        """
        if getattr(self._model, "normalize_advantage", None) == "rollout":
            return (advantages - self._advantage_moments[0]) / (self._advantage_moments[1] + _TINY)
        if len(advantages) * self._ranks.size == 1:
            return advantages
        std, mean = self._ranks.std_mean(advantages)
        return (advantages - mean) / (std + 1e-8)

    def evaluate(self, batch: SequenceBatch) -> Evaluation:
        """Return `policy.evaluate_sequences(batch)`. A policy that overrides sb3-contrib's methods is evaluated by those."""
        policy = self._model.policy
        if own_methods(policy):
            return Evaluation(*ContribAdapter(policy).evaluate_sequences(batch))
        return policy.evaluate_sequences(batch)

    def value_loss(self, values: Tensor, returns: Tensor) -> Tensor:
        """Return the mean squared error. With `normalize_value`, errors are first divided by the returns' deviation.

        As an agent improves, its advantages become small beside its returns. The actor's loss is scaled up to match, and in
        shared layers it would drown the critic's. So with `normalize_value="balanced"` the critic's is scaled up alike.
        """
        loss, scale = functional.mse_loss(values, returns), self._model.policy.value_scale
        if scale is None:
            return loss
        std = self._return_std or scale.std.item()
        return loss / (std * (self._advantage_moments[1] if scale.is_balanced else std))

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
        refuse_own_methods(policy, "Measuring the Fisher matrix, as ACKTR does,")
        noise = policy.draw_noise(len(batch.actions), None)
        with evaluation_mode(policy), without_cudnn():  # cuDNN's recurrences have no gradient in evaluation mode.
            features = policy._features(batch.observations)
            outputs = [
                Memory.unroll(memory, policy._memory_input(x, batch), state, batch.lengths)[0]
                for memory, x, state in zip(policy.memories, features, batch.states, strict=False)
            ]
            distribution = policy.action_distribution(outputs[0], batch.fields.get("action_masks"))
            values = policy._values(policy._critic_input(features[1], lambda: outputs[-1])).flatten()
        values = value_weight * (values if policy.value_scale is None else values / policy.value_scale.std)
        actions, sampled_values = distribution.sample(noise).detach(), values.detach() + torch.randn_like(values)
        return distribution.log_prob(actions) - 0.5 * (sampled_values - values).square()

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        """Average a tensor over the ranks, element by element. In a single process it is returned as it is."""
        return self._ranks.mean(tensor)

    def step(self, loss: Tensor, skip_if: Tensor | None = None, *, optimizer: Optimizer | None = None) -> bool:
        """Take one gradient step on `loss`, clipped to `max_grad_norm`, and return whether it was taken.

        A loss or gradient that is not finite raises an error, and leaves the weights as they were.

        Args:
            skip_if: A scalar. No step is taken if it is positive; under `torchrun`, if its mean over the ranks is.
            optimizer: By default the policy's.
        """
        optimizer = optimizer or self._model.policy.optimizer
        clear_gradients(optimizer)
        loss.backward()
        scalars = self._ranks.average_gradients(optimizer, loss.detach(), *([] if skip_if is None else [skip_if]))
        step = self._next_step(optimizer)
        # The only place in an update where the host waits for a GPU.
        norm, mean_loss, *skip = read_scalars(step.gradient_norm(), *scalars)
        if not math.isfinite(mean_loss + norm):
            raise non_finite_error(self._model, mean_loss)
        if skip and skip[0] > 0:
            return False
        step.take(gradient_scale=min(self._model.max_grad_norm / (norm + 1e-6), 1.0))
        return True

    def fit_critic(self, batches: Iterable[SequenceBatch]) -> None:
        """Take a step on the value loss alone for each batch, and log its mean."""
        losses = []
        for batch in batches:
            loss = self.value_loss(self._model.policy.replay_critic(batch), batch.returns)
            self.step(loss)
            losses.append(loss.item())
        self._model.logger.record("train/value_loss", np.mean(losses))

    def _next_step(self, optimizer: Optimizer) -> CompiledStep | TorchStep:
        last = None if self._last_steps is None else self._last_steps.get(optimizer)
        step = last if last and last.renew() else compiled_step(optimizer)
        if self._last_steps is not None:
            self._last_steps[optimizer] = step
        return step or TorchStep(optimizer)

    @contextmanager
    def _checking_once(self) -> Iterator[None]:
        """Look the policy and the optimizer over only once in an update of our own, which replaces no part of them."""
        policy = self._model.policy
        if not (is_ours(self._model.update) and hasattr(policy, "_stand_ins") and is_ours(policy.evaluate_sequences)):
            yield
            return
        self._last_steps = {}
        try:
            with policy._stand_ins.checked_once():
                yield
        finally:
            self._last_steps = None

    def _prepare_update(self) -> None:
        """Check the rollout's returns, and bring the learning rate and the returns' statistics up to date."""
        model = self._model
        buffer, policy = model.rollout_buffer, model.policy
        if not np.isfinite(buffer.returns).all():
            raise non_finite_error(model)
        buffer._forget_tensors()
        model._update_learning_rate(policy.optimizer)
        if policy.predicts_reward:
            policy.reward_predictor.moments.update(self._of_all_ranks(buffer.extras["rewards"]))
        if model.gae_lambda == "auto":
            model.logger.record("train/gae_lambda", buffer.last_gae_lambda)
        if policy.value_scale is not None:
            returns, rewards = self._of_all_ranks(buffer.returns), self._of_all_ranks(buffer.rewards)
            self._return_std = policy.value_scale.take_in(returns, rewards, policy.value_net)
            model.logger.record("train/return_mean", policy.value_scale.mean.item())
            model.logger.record("train/return_std", policy.value_scale.std.item())
        is_balanced = policy.value_scale is not None and policy.value_scale.is_balanced
        if is_balanced or getattr(model, "normalize_advantage", None) == "rollout":
            advantages = self._of_all_ranks(buffer.advantages).astype(float)
            # A rollout in which little happened must not move the policy as far as one that found a large reward.
            floor = _LEAST_ADVANTAGE_SCALE * policy.value_scale.std.item() if is_balanced else 0
            self._advantage_moments = float(advantages.mean()), max(float(advantages.std()), floor)

    def _finish_update(self, was_warm_up: bool) -> None:
        """Take the rollout into the observations' statistics. Until now they stood still, so that it replayed exactly."""
        model = self._model
        adapter = model.policy.observation_adapter
        # The critic's warm-up must leave the actor as it is, and so its inputs too.
        for key, moments in ({} if was_warm_up else adapter.running_moments()).items():
            moments.update(self._of_all_ranks(adapter.to_parts(model.rollout_buffer.observations)[key]))
        self._ranks.broadcast_buffers(model.policy)
        for name, losses in self._auxiliary_losses.items():
            model.logger.record(f"train/{name}_loss", torch.stack(losses).mean().item())
        for loss in [] if was_warm_up else auxiliary_losses_of(model.policy):
            if loss.name not in self._auxiliary_losses:
                culprit = "`predict_reward`" if isinstance(loss, RewardPredictor) else f"The auxiliary loss `{loss.name}`"
                warn_user(
                    f"{culprit} has no effect. `update` must add `self.learner.auxiliary_loss` to its loss, and the batches "
                    f"must have the fields {list(loss.fields)}."
                )
        self._auxiliary_losses.clear()

    def _of_all_ranks(self, field: np.ndarray) -> np.ndarray:
        """Return the real steps `[N, ...]` of one of the buffer's fields, followed by those of any other ranks."""
        return self._ranks.concatenate(self._model.rollout_buffer.real(field))

    @torch.no_grad()
    def _final_states(self, batch: SequenceBatch) -> RNNStates:
        with evaluation_mode(self._model.policy):
            return self._model.policy.final_states(batch)


def non_finite_error(model: Any, loss: float = 0.0) -> ValueError:
    """Return an error that names where NaN or infinity is: in the rollout, the loss or a gradient."""
    fields = {name: getattr(model.rollout_buffer, name) for name in ("rewards", "values", "returns")}
    culprits = [f"the rollout's `{name}`" for name, field in fields.items() if not np.isfinite(field).all()]
    if not math.isfinite(loss):
        culprits.append(f"the loss ({loss})")
    gradients = {name: weight.grad for name, weight in model.policy.named_parameters() if weight.grad is not None}
    culprits += [f"the gradient of `{name}`" for name, gradient in gradients.items() if not gradient.isfinite().all()]
    return ValueError(
        f"Non-finite numbers at timestep {model.num_timesteps:,}, in {', '.join(culprits[:3]) or 'the gradient norm'}. "
        "Training has stopped with the weights and optimizer of the last good step. Scale large rewards and observations "
        "(`VecNormalize`, `normalize_value=True`), lower the learning rate, or check any custom extractor or memory."
    )
