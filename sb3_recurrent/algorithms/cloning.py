"""Behaviour cloning, and the hand-over from it to reinforcement learning."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sb3_recurrent.algorithms.demonstration_batches import demonstration_batches
from sb3_recurrent.algorithms.demonstrations import Demonstration, normalize, read_episodes
from sb3_recurrent.algorithms.optimizing import frozen, prepare_optimizer
from sb3_recurrent.algorithms.persistence import SavableAlgorithm
from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.checks import count, fraction, number, positive

_WARMUP_EPOCHS, _WARMUP_BATCH_SIZE = 10, 128


class CloningLosses(NamedTuple):
    """For each epoch, the mean negative log-probability of the demonstrated actions."""

    training: list[float]
    held_out: list[float]
    """Empty if no episode was held out."""


class CloningAlgorithm(SavableAlgorithm):
    _critic_warmup = 0
    """How many more rollouts train the critic alone."""

    def pretrain(
        self,
        episodes: Iterable[Any],
        *,
        n_epochs: int = 20,
        batch_size: int = 256,
        learning_rate: float = 1e-3,
        held_out: float = 0.1,
        min_std: float = 0.1,
        critic_warmup: int = 5,
    ) -> CloningLosses:
        """Teach the actor to imitate recorded episodes. With `verbose=1` the model prints each epoch's losses.

        Args:
            episodes: Each is `(observations, actions)` or `(observations, actions, action_masks)`, a dict with those keys,
                or an object with those attributes, as Minari's are. Observations are raw, even under `VecNormalize`.
            n_epochs: Passes over the episodes.
            batch_size: The fewest steps in a minibatch. An episode is cut only if it is longer; its state crosses the cut,
                but no gradient does.
            learning_rate: Of an Adam that only cloning uses.
            held_out: The share of episodes that is only measured: at least one episode, and never all.
            min_std: Cloning shrinks the deviation of continuous actions no further, so that `learn` can still explore.
            critic_warmup: How many of the next rollouts of `learn` train the critic alone.
        """
        n_epochs, batch_size = count("n_epochs", n_epochs), count("batch_size", batch_size)
        learning_rate, min_std = positive("learning_rate", learning_rate), number("min_std", min_std, low=0)
        held_out, critic_warmup = fraction("held_out", held_out), count("critic_warmup", critic_warmup, low=0)
        demonstrations = read_episodes(episodes, self.policy)
        if self._vec_normalize_env is not None:
            normalize(demonstrations, self._vec_normalize_env)
        demonstrations = [demonstrations[index] for index in self._rng.permutation(len(demonstrations))]
        n_held_out = min(math.ceil(held_out * len(demonstrations) - 1e-9), len(demonstrations) - 1)

        self.policy.requires_masks |= self._env_has_masks() or demonstrations[0].masks is not None
        self._critic_warmup = critic_warmup
        self._last_obs = None  # The live memory was written by other weights, so `learn` must start new episodes.
        losses = CloningLosses([], [])
        with self._cloning_optimizer(learning_rate, min_std):
            for epoch in range(n_epochs):
                losses.training.append(self._clone(demonstrations[n_held_out:], batch_size))
                if n_held_out:
                    losses.held_out.append(self._measure(demonstrations[:n_held_out], batch_size))
                if self.verbose >= 1:
                    measured = f", held-out loss {losses.held_out[-1]:.4f}" if n_held_out else ""
                    print(f"Cloning epoch {epoch + 1}/{n_epochs}: loss {losses.training[-1]:.4f}{measured}", flush=True)
        return losses

    def _clone(self, episodes: list[Demonstration], batch_size: int) -> float:
        total = 0.0
        with self._training_mode():
            for batch in demonstration_batches(episodes, self.policy, batch_size, self._rng):
                surprise = self._surprise(batch)
                self._optimize(surprise.mean())
                total += surprise.sum().item()
        self.policy.set_training_mode(False)
        return total / sum(len(episode.actions) for episode in episodes)

    @torch.no_grad()
    def _measure(self, episodes: list[Demonstration], batch_size: int) -> float:
        batches = demonstration_batches(episodes, self.policy, batch_size, self._rng)
        return torch.cat([self._surprise(batch) for batch in batches]).mean().item()

    def _surprise(self, batch: SequenceBatch) -> Tensor:
        return -self.policy.replay_actor(batch).log_prob(batch.actions)

    @contextmanager
    def _cloning_optimizer(self, learning_rate: float, min_std: float) -> Iterator[None]:
        """Adam's moments suit one loss only: those of a nearly perfect clone would make the first steps of `learn` leaps."""
        policy, own = self.policy, self.policy.optimizer
        policy.optimizer = torch.optim.Adam(policy.parameters(), learning_rate)
        prepare_optimizer(policy.optimizer, [])
        if min_std and hasattr(policy, "log_std"):
            floor = policy.log_std.detach().clamp(max=math.log(min_std))
            policy.optimizer.register_step_post_hook(lambda *_: _raise_to(floor, policy.log_std))
        try:
            yield
        finally:
            policy.zero_grad()
            own.state.clear()
            policy.optimizer = own

    def _warm_up_critic(self) -> None:
        """Stands in for `update`. An untrained critic's advantages are noise, and its errors would wreck shared layers."""
        with frozen(set(self.policy.parameters()) - set(self.policy.critic_parameters())):
            self._fit_critic(batch for _ in range(_WARMUP_EPOCHS) for batch in self._minibatches(_WARMUP_BATCH_SIZE))
        self._critic_warmup -= 1


@torch.no_grad()
def _raise_to(floor: Tensor, parameter: Tensor) -> None:
    parameter.clamp_(min=floor)
