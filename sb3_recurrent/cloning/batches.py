"""Serving recorded episodes as batches of sequences."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sb3_recurrent.batches import RNNStates, SequenceBatch, as_tensors
from sb3_recurrent.cloning.demonstrations import Demonstration
from sb3_recurrent.memory import State
from sb3_recurrent.memory.base import join_states
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.torch_modes import evaluation_mode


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
    def joined(arrays: list[Any]) -> torch.Tensor:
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
