"""Behaviour cloning, and the hand-over from it to reinforcement learning."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_recurrent.batches import RNNStates, SequenceBatch, as_tensors
from sb3_recurrent.checks import count, fraction, number, positive
from sb3_recurrent.cloning.demonstrations import Demonstration
from sb3_recurrent.memory import State
from sb3_recurrent.memory.base import join_states
from sb3_recurrent.memory.inputs import Change
from sb3_recurrent.memory.rewinding import StepCounter
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.torch_modes import draw_seed, evaluation_mode, global_torch_seed, without_tf32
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
        min_std = number("min_std", min_std, low=0)
        if min_std > 0 and hasattr(policy, "log_std"):
            floor = policy.log_std.detach().clamp(max=math.log(min_std))

            def keep_exploring(*_: Any) -> None:
                policy.log_std.detach().clamp_(min=floor)

            self.optimizer.register_step_post_hook(keep_exploring)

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
        adapter = self.policy.observation_adapter
        for key in adapter.running_moments():
            if key in episodes[0].observations:
                adapter.take_in(key, np.concatenate([episode.observations[key] for episode in episodes]))
        counter = self.policy.stage(StepCounter)
        if counter is not None:
            counter.longest.clamp_(min=max(len(episode.actions) for episode in episodes))
        if self.policy.stage(Change) is not None:
            parts = {key: np.concatenate([it.observations[key] for it in episodes]) for key in episodes[0].observations}
            is_first = np.concatenate([np.arange(len(episode.actions)) == 0 for episode in episodes])
            self.policy.take_in_changes(adapter.from_parts(parts), is_first)
        self.policy.weigh_statistics(least=_LEAST_COUNT)  # Or one rollout would outweigh a few demonstrations.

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


def demonstration_batches(
    episodes: list[Demonstration], policy: RecurrentActorCriticPolicy, batch_size: int, rng: np.random.Generator
) -> Iterator[SequenceBatch]:
    """Serve one epoch: every step once, in shuffled batches of at least `batch_size` steps, and what is left over last.

    An episode longer than `batch_size` is cut into pieces of that length. They come in order, among the other episodes,
    and each starts from the state in which the one before it ended.
    """
    initial = policy.initial_states(1).pi
    unfinished: dict[int, tuple[int, State]] = {}
    pieces: list[Demonstration] = []
    states: list[State] = []
    n_steps = 0
    n_pieces = [math.ceil(len(episode.actions) / batch_size) for episode in episodes]
    for index in rng.permutation(np.repeat(np.arange(len(episodes)), n_pieces)).tolist():
        start, state = unfinished.pop(index, (0, initial))
        piece = _piece(episodes[index], slice(start, start + batch_size))
        if start + batch_size < len(episodes[index].actions):
            unfinished[index] = start + batch_size, _final_state(policy, _batch(policy, [piece], [state]))
        pieces.append(piece)
        states.append(state)
        n_steps += len(piece.actions)
        if n_steps >= batch_size:
            yield _batch(policy, pieces, states)
            pieces, states, n_steps = [], [], 0
    if pieces:
        yield _batch(policy, pieces, states)


def _piece(episode: Demonstration, steps: slice) -> Demonstration:
    observations = {key: part[steps] for key, part in episode.observations.items()}
    return Demonstration(observations, episode.actions[steps], None if episode.masks is None else episode.masks[steps])


def _batch(policy: RecurrentActorCriticPolicy, pieces: list[Demonstration], states: list[State]) -> SequenceBatch:
    def joined(arrays: list[Any]) -> Tensor:
        return as_tensors(np.concatenate(arrays), policy.device)

    observations = {key: joined([piece.observations[key] for piece in pieces]) for key in pieces[0].observations}
    fields = {
        "observations": policy.observation_adapter.from_parts(observations),
        "actions": joined([piece.actions for piece in pieces]),
    }
    if pieces[0].masks is not None:
        fields["action_masks"] = joined([piece.masks for piece in pieces])
    state = join_states(states)
    return SequenceBatch(fields, RNNStates(state, state), np.array([len(piece.actions) for piece in pieces]))


@torch.no_grad()
def _final_state(policy: RecurrentActorCriticPolicy, batch: SequenceBatch) -> State:
    with evaluation_mode(policy):
        ((_, state),) = policy.unroll_memories([policy.extract_actor_features(batch.observations)], batch)
    return state


def warm_up_critic(policy: RecurrentActorCriticPolicy, learner: Learner) -> None:
    """Train the critic alone on the rollout. An untrained critic's advantages and gradients would wreck a cloned actor."""
    if not trainable(policy.critic_parameters()):
        return
    with frozen(set(policy.parameters()) - set(policy.critic_parameters())):
        learner.fit_critic(batch for _ in range(_WARMUP_EPOCHS) for batch in learner.minibatches(_WARMUP_BATCH_SIZE))
