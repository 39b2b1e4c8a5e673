"""The policy's part in collection, on arrays and with kernels. It draws the same random numbers."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor, from_numpy

from sb3_recurrent.batches import RNNStates, map_parts
from sb3_recurrent.fast.network import Actor, ArrayMemory, Arrays, Critic, as_features
from sb3_recurrent.kernels import WORK_WORTH_A_THREAD, load_compiled, run_jobs
from sb3_recurrent.kernels.layers import Layers, Rollout
from sb3_recurrent.memory import State
from sb3_recurrent.policies.convolutions import convolved_features
from sb3_recurrent.policies.policy import RecurrentActorCriticPolicy
from sb3_recurrent.policies.stacks import watch_policy
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.spaces.distributions import Noise
from sb3_recurrent.stock import Watch, is_ours, is_stock

_CPU = torch.device("cpu")


class Move(NamedTuple):
    """The policy's part in one step of `E` environments. Callbacks read the fields, by sb3-contrib's names.

    In a rollout that nobody watches only the buffer reads them, and all but `lstm_states` may be arrays instead of tensors.
    """

    obs_tensor: Any
    episode_starts: Any
    masks: Any
    states: Any
    lstm_states: RNNStates
    sampled: Any
    actions: ndarray
    clipped_actions: ndarray
    values: Any
    log_probs: Any


class _Network(NamedTuple):
    actor: Actor
    critic: Critic
    torch_features: Callable[[Any], tuple[Tensor, Tensor]]


def is_anyone_watching(model: Any, callback: BaseCallback, buffer: Any) -> bool:
    """Return whether a user's code is handed each step of a rollout, and so may look at it or change the policy."""
    has_no_callback = type(callback) is ConvertCallback and callback.callback is None  # What SB3 makes of `None`.
    return not (has_no_callback and is_stock(buffer, RecurrentRolloutBuffer) and is_ours(model.collect_rollouts))


class FastActing:
    """Stands in for the policy during one rollout. Each method returns `None` while the policy or the state is not stock.

    Args:
        is_watched: See `is_anyone_watching`. If so, the whole policy is looked over before each step, and otherwise only
            the addresses of its weights. The results are the same, bit for bit.
    """

    _last_states: RNNStates | None
    """The states that came out of the last step, if nobody can have changed them."""
    _last_arrays: tuple[Arrays | None, Arrays | None]
    """The arrays behind them."""

    def __init__(self, policy: RecurrentActorCriticPolicy, n_envs: int, is_watched: bool = True) -> None:
        self._policy, self._n_envs, self._is_watched = policy, n_envs, is_watched
        self._stale_caches: set[tuple[int, int]] = set()
        self._build()

    @np.errstate(all="ignore")  # torch does not warn either.
    def move(self, obs: Any, starts: ndarray, states: RNNStates, masks: ndarray | None, noise: Noise) -> Move | None:
        """Reset the states where an episode starts, and sample the actions."""
        if (network := self._current_network()) is None:
            return None
        (actor, critic, _), n_envs, rollout = network, self._n_envs, self._rollout
        if states is self._last_states:
            pi, vf = self._last_arrays
        else:
            pi = _arrays(actor.memory, states.pi, n_envs)
            vf = _arrays(critic.memory, states.vf, n_envs) if critic.has_own_memory else pi
        if pi is None or vf is None or (features := self._features(network, obs, n_envs)) is None:
            return None
        if envs := actor.resets_memory and starts.nonzero()[0].tolist():
            pi = self._reset(0, actor.memory, pi, envs)
            vf = self._reset(1, critic.memory, vf, envs) if critic.has_own_memory else pi

        choose = partial(actor.step, features[0], pi, masks, noise, rollout)
        if critic.has_own_memory:
            jobs: list[Any] = [choose, partial(critic.memory.step, features[1], vf, rollout)]
            is_worth_threads = critic.memory.is_compiled and n_envs * critic.memory.n_weights > WORK_WORTH_A_THREAD
            (sampled, log_probs, next_pi, _), (memory_output, next_vf) = run_jobs(jobs, is_worth_threads)
            next_vf = (*next_vf[:-1], next_pi[-1]) if actor.remembers_action else next_vf
        else:
            sampled, log_probs, next_pi, memory_output = choose()
            next_vf = next_pi
        values, next_states = critic.values(features[1], memory_output, rollout), _tensors(next_pi, next_vf)
        actions = actor.actions.shaped(sampled), actor.actions.to_env(sampled)

        # The `record` of another memory may need tensors.
        if not self._is_watched and actor.memory.is_compiled and critic.memory.is_compiled:
            self._last_states, self._last_arrays = next_states, (next_pi, next_vf)
            return Move(obs, starts, masks, (pi, vf), next_states, sampled, *actions, values, log_probs)
        inputs = (
            map_parts(from_numpy, obs),
            from_numpy(starts.astype(np.float32)),
            None if masks is None else from_numpy(masks),
        )
        states = _tensors(pi, vf) if envs else states
        return Move(*inputs, states, next_states, from_numpy(sampled), *actions, from_numpy(values), from_numpy(log_probs))

    @np.errstate(all="ignore")
    def draw_noise(self, generator: torch.Generator) -> Noise | None:
        network = self._current_network()
        return network.actor.actions.draw_noise(self._n_envs, generator, self._rollout) if network else None

    @np.errstate(all="ignore")
    def values(self, obs: Any, state: State, starts: ndarray | None = None) -> Tensor | None:
        """Do `policy.step_critic`, after resetting the state where an episode starts."""
        if (network := self._current_network()) is None:
            return None
        (actor, critic, _), n_rows = network, state[0].shape[1]
        arrays = _arrays(critic.memory, state, n_rows)
        if arrays is None or (features := self._features(network, obs, n_rows)) is None:
            return None
        if starts is not None and actor.resets_memory:
            arrays = critic.memory.reset(arrays, starts.nonzero()[0].tolist())
        memory_output = critic.memory.step(features[1], arrays, self._rollout)[0] if critic.reads_memory else None
        return from_numpy(critic.values(features[1], memory_output, self._rollout))

    def cleared(self, states: RNNStates) -> RNNStates:
        """Return the states with zeros in the slots of each cache that are not in use, as the policy would have left them."""
        if not self._stale_caches:
            return states
        parts = [list(state) for state in states]
        for which, index in self._stale_caches:
            cache, n_filled = parts[which][index : index + 2]
            is_unused = torch.arange(cache.shape[2], 0, -1, device=cache.device) > n_filled.unsqueeze(2)
            parts[which][index] = cache.masked_fill(is_unused.unsqueeze(3), 0)
        return RNNStates(tuple(parts[0]), tuple(parts[0 if self._policy.critic_memory is None else 1]))

    def _build(self) -> None:
        policy = self._policy

        def build(watch: Watch) -> _Network:
            watch_policy(watch, policy, *policy.children())
            actor = Actor(policy, Layers(load_compiled))
            return _Network(actor, Critic(policy, actor, Layers(load_compiled)), convolved_features(policy))

        self._last_states, self._last_arrays, self._rollout = None, (None, None), Rollout(self._n_envs, self._is_watched)
        is_ours_policy = isinstance(policy, RecurrentActorCriticPolicy)
        self._network, self._watch = policy.stand_ins.get("act", build) if is_ours_policy else (None, Watch())

    def _current_network(self) -> _Network | None:
        if not (self._watch.is_current() if self._is_watched else self._watch.is_unmoved()):
            self._build()
        return self._network

    def _reset(self, which: int, memory: ArrayMemory, state: Arrays, envs: list[int]) -> Arrays:
        self._stale_caches.update((which, index) for index in memory.caches)
        return memory.reset(state, envs)

    def _features(self, network: _Network, obs: Any, n_rows: int) -> tuple[ndarray, ndarray] | None:
        """Return the actor's features and the critic's, or `None` unless they have the usual shape and type."""
        if network.actor.features is not None:
            features = network.actor.features(obs)
            return (features, features) if len(features) == n_rows else None
        with torch.no_grad():
            given = network.torch_features(obs_as_tensor(obs, _CPU))
        pi = as_features(given[0], n_rows)
        vf = pi if given[1] is given[0] else as_features(given[1], n_rows)
        if pi is not None and vf is not None:
            return pi, vf
        self._network = None  # Or the extractor would run twice at every step.
        return None


def _arrays(memory: ArrayMemory, state: State, n_envs: int) -> Arrays | None:
    """Return views of a state, or `None` unless it is like an initial one."""
    try:
        arrays = tuple(map(Tensor.numpy, state))
    except (TypeError, RuntimeError):  # A script has assigned something that NumPy cannot read.
        return None
    return arrays if memory.fits(arrays, n_envs) else None


def _tensors(pi: Arrays, vf: Arrays) -> RNNStates:
    tensors = tuple(map(from_numpy, pi))
    return RNNStates(tensors, tensors if vf is pi else tuple(map(from_numpy, vf)))
