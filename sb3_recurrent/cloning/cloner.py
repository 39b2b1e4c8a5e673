"""Behaviour cloning, and the hand-over from it to reinforcement learning."""

import copy
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.checks import count, fraction, number, positive
from sb3_recurrent.cloning.batches import demonstration_batches
from sb3_recurrent.cloning.demonstrations import Demonstration
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.torch_modes import draw_seed, global_torch_seed, without_tf32
from sb3_recurrent.training.learner import Learner
from sb3_recurrent.training.optimizers import frozen, prepare_optimizer, require_trainable, trainable

_WARMUP_EPOCHS, _WARMUP_BATCH_SIZE = 10, 128
_LEAST_COUNT = 100_000


class CloningLosses(NamedTuple):
    """For each epoch, the mean negative log-probability of the demonstrated actions."""

    training: list[float]
    held_out: list[float]
    """Empty if no episode was held out."""


class Cloner:
    """Trains a policy's actor to imitate episodes, with an Adam of its own. The keywords are those of `pretrain`."""

    def __init__(
        self,
        policy: RecurrentActorCriticPolicy,
        learner: Learner,
        rng: np.random.Generator,
        *,
        n_epochs: int,
        batch_size: int,
        learning_rate: float,
        held_out: float,
        min_std: float,
    ) -> None:
        self.policy, self.learner, self.rng = policy, learner, rng
        self.n_epochs, self.batch_size = count("n_epochs", n_epochs), count("batch_size", batch_size)
        self.held_out = fraction("held_out", held_out)
        require_trainable(set(policy.parameters()) - set(policy.critic_parameters()), "The actor")
        self.optimizer = torch.optim.Adam(policy.parameters(), positive("learning_rate", learning_rate))
        prepare_optimizer(self.optimizer, [])
        if (min_std := number("min_std", min_std, low=0)) and hasattr(policy, "log_std"):
            floor = policy.log_std.detach().clamp(max=math.log(min_std))
            self.optimizer.register_step_post_hook(lambda *_: _raise_to(floor, policy.log_std))

    def fit(self, episodes: list[Demonstration], verbose: int) -> CloningLosses:
        """Hold some episodes out, train on the others, and keep the weights of the epoch with the lowest held-out loss."""
        self._take_statistics(episodes)
        episodes = [episodes[index] for index in self.rng.permutation(len(episodes))]
        n_held_out = min(math.ceil(self.held_out * len(episodes) - 1e-9), len(episodes) - 1)
        losses, best_loss, best_weights = CloningLosses([], []), math.inf, None
        try:
            for epoch in range(self.n_epochs):
                with without_tf32(self.policy.device):
                    losses.training.append(self._train_epoch(episodes[n_held_out:]))
                    if n_held_out:
                        losses.held_out.append(self._mean_nll(episodes[:n_held_out]))
                if n_held_out and losses.held_out[-1] <= best_loss:
                    best_loss, best_weights = losses.held_out[-1], copy.deepcopy(self.policy.state_dict())
                if verbose >= 1:
                    measured = f", held-out loss {losses.held_out[-1]:.4f}" if n_held_out else ""
                    print(f"Cloning epoch {epoch + 1}/{self.n_epochs}: loss {losses.training[-1]:.4f}{measured}", flush=True)
        finally:
            if best_weights is not None:
                self.policy.load_state_dict(best_weights)
            self.policy.zero_grad()
            self.policy.optimizer.state.clear()  # Its moments belong to the weights before cloning.
        return losses

    def _take_statistics(self, episodes: list[Demonstration]) -> None:
        for key, moments in self.policy.observation_adapter.running_moments().items():
            if key in episodes[0].observations:
                moments.update(np.concatenate([episode.observations[key] for episode in episodes]))
                # Or one rollout would outweigh a few demonstrations, and shift the clone's inputs faster than it can follow.
                moments.count.clamp_(min=_LEAST_COUNT)

    def _train_epoch(self, episodes: list[Demonstration]) -> float:
        total = 0.0
        self.policy.set_training_mode(True)
        with global_torch_seed(draw_seed(self.rng), self.policy.device):
            for batch in demonstration_batches(episodes, self.policy, self.batch_size, self.rng):
                nll = self._nll(batch)
                self.learner.step(nll.mean(), optimizer=self.optimizer)
                total += nll.sum().item()
        self.policy.set_training_mode(False)
        return total / sum(len(episode.actions) for episode in episodes)

    @torch.no_grad()
    def _mean_nll(self, episodes: list[Demonstration]) -> float:
        batches = demonstration_batches(episodes, self.policy, self.batch_size, self.rng)
        return torch.cat([self._nll(batch) for batch in batches]).mean().item()

    def _nll(self, batch: SequenceBatch) -> Tensor:
        """Return the negative log-likelihood `[N]` of the demonstrated actions."""
        return -self.policy.replay_actor(batch).log_prob(batch.actions)


def warm_up_critic(policy: RecurrentActorCriticPolicy, learner: Learner) -> None:
    """Train the critic alone on the rollout. An untrained critic's advantages and gradients would wreck a cloned actor."""
    if not trainable(policy.critic_parameters()):
        return
    with frozen(set(policy.parameters()) - set(policy.critic_parameters())):
        learner.fit_critic(batch for _ in range(_WARMUP_EPOCHS) for batch in learner.minibatches(_WARMUP_BATCH_SIZE))


@torch.no_grad()
def _raise_to(floor: Tensor, parameter: Tensor) -> None:
    parameter.clamp_(min=floor)
