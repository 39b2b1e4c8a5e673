"""One step of the actor and the critic on arrays, through the layers that training replays them with."""

from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy import ndarray

from sb3_recurrent.fast.actions import actions_of
from sb3_recurrent.kernels.layers import Layers, Pass, Rollout
from sb3_recurrent.memory import Memory
from sb3_recurrent.memory.composite import CompositeMemory
from sb3_recurrent.memory.rewinding import StepCounter
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.features import flat_features
from sb3_recurrent.policies.head_layers import past_actions_stage, values_layer
from sb3_recurrent.policies.policy import RecurrentActorCriticPolicy
from sb3_recurrent.policies.stacks import Head, actor_head, critic_head, has_stock_actor_head, has_stock_heads, memory_stage
from sb3_recurrent.spaces.distributions import Noise
from sb3_recurrent.stock import has_stock_methods, require, view

Arrays = tuple[ndarray, ...]
# The policy's methods that are not called. A policy that replaces one is not stock.
_ACTOR_METHODS = ("step_actor", "memories", "initial_states", "reset_memory", "remember_action", "_with_past_actions")
_ACT_METHODS = ("act", "step_critic", "reset_states", "draw_noise", "_step_memories", "remember_in_both")
_STATE_TYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)
_form_of = attrgetter("shape", "dtype")


class ArrayMemory:
    """A memory's step, and the states that it takes. One that has no compiled layer runs in torch."""

    def __init__(self, memory: Memory, layers: Layers) -> None:
        stage = memory_stage(memory, layers)
        self._memory, self._layer = memory, stage.layer if stage else None
        self.is_compiled, self.caches = stage is not None, memory._cache_parts() if stage else []
        self.n_weights = sum(weight.numel() for weight in memory.parameters())
        initial = memory.initial_state(1)
        require(all(part.is_cpu and part.dtype in _STATE_TYPES for part in initial))
        self._initial = [part.numpy(force=True).copy() for part in initial]
        self._forms: dict[int, list[Any]] = {}

    def step(self, x: ndarray, state: Arrays, rollout: Rollout) -> tuple[ndarray, Arrays]:
        """Return the output and the next state, and change neither argument. The state must `fit`."""
        if self._layer is not None:
            run = Pass.single_step(len(x), state, rollout)
            return self._layer(x, run)[0], tuple(run.next_state)
        if self not in rollout.kept:
            rollout.kept[self] = self._memory.step if "step" in vars(self._memory) else self._memory.inference_step()
        with torch.no_grad():
            y, after = rollout.kept[self](torch.from_numpy(x), tuple(map(torch.from_numpy, state)))
        return np.ascontiguousarray(y.numpy(force=True)), tuple(part.numpy(force=True) for part in after)

    def fits(self, state: Arrays, n_envs: int) -> bool:
        """Return whether the state's shapes and types are those of an initial one."""
        if n_envs not in self._forms:
            self._forms[n_envs] = [((len(part), n_envs, *part.shape[2:]), part.dtype) for part in self._initial]
        return list(map(_form_of, state)) == self._forms[n_envs]

    def initial_state(self, n_envs: int) -> Arrays:
        return tuple(part.repeat(n_envs, 1) for part in self._initial)

    def reset(self, state: Arrays, envs: list[int], clears_caches: bool = False) -> Arrays:
        """Return the state, with the initial one for these environments.

        Clearing a transformer's cache takes a copy of it, and is not needed: its count of the slots in use is cleared.
        """
        parts = list(state)
        for index, initial in enumerate(self._initial):
            if clears_caches or index not in self.caches:
                part = parts[index] = parts[index].copy()
                for env in envs:
                    part[:, env] = initial[:, 0]
        return tuple(parts)


class Choice(NamedTuple):
    actions: ndarray
    log_probs: ndarray
    state: Arrays
    """The actor's next state, which includes the actions if `previous_action` is on."""
    memory_output: ndarray


class Actor:
    """The path from an observation to an action. Building it raises `NotStock` unless it does what the policy does."""

    def __init__(self, policy: RecurrentActor, layers: Layers) -> None:
        require(has_stock_actor_head(policy) and has_stock_methods(policy, *_ACTOR_METHODS))
        require(all(weight.is_cpu for weight in policy.parameters()))
        self.features = flat_features(policy, layers)
        """A function from a batch of arrays to the actor's and the critic's features, or `None` if torch must compute them."""
        self.memory, self._head = ArrayMemory(policy.memories[0], layers), actor_head(policy, layers)
        self.actions = actions_of(policy, layers)
        self.remembers_action, self.resets_memory = policy.remembers_action, policy.reset_memory
        stage = past_actions_stage(policy)
        self._past_actions = stage.layer if stage else None
        self._policy, counter = policy, policy.stage(StepCounter)
        self._longest = None if counter is None else view(counter.longest, dtype=torch.int64)
        self._count_part = 0 if counter is None else cast(CompositeMemory, policy.memories[0]).first_stage_part

    def rewound_where_due(self, state: Arrays) -> Arrays:
        """Call the policy's method of this name, but only at the rare steps where it changes something."""
        if self._longest is None or not 0 < self._longest <= state[self._count_part].max():
            return state
        return tuple(part.numpy() for part in self._policy.rewound_where_due(tuple(map(torch.tensor, state))))

    def step(self, features: ndarray, state: Arrays, masks: ndarray | None, noise: Noise | None, rollout: Rollout) -> Choice:
        """Sample actions, or without `noise` take the likeliest."""
        memory_output, state = self.memory.step(features, state, rollout)
        latent, outputs = _through(self._head, memory_output, rollout)
        if self._past_actions is not None:
            outputs, _ = self._past_actions(outputs, None, memory_output)
        actions, log_probs = self.actions.choose(outputs, latent, masks, noise, rollout)
        if self.remembers_action:
            state = (*state[:-1], self.actions.code(actions)[None])
        return Choice(actions, log_probs, state, memory_output)


class Critic:
    """The path from the features to a value, beside an `Actor`."""

    def __init__(self, policy: RecurrentActorCriticPolicy, actor: Actor, layers: Layers) -> None:
        require(has_stock_heads(policy) and has_stock_methods(policy, *_ACT_METHODS))
        self.has_own_memory, self.reads_memory = policy.critic_memory is not None, policy.critic is None
        self.memory = ArrayMemory(policy.memories[-1], layers) if self.has_own_memory else actor.memory
        self._head, self._values = critic_head(policy, layers), values_layer(policy)

    def values(self, features: ndarray, memory_output: Any, rollout: Rollout) -> ndarray:
        """Return the values `[E, 1]`, in reward units."""
        _, outputs = _through(self._head, memory_output if self.reads_memory else features, rollout)
        return self._values(outputs, None)[0].reshape(outputs.shape)


def as_features(features: Any, n_rows: int) -> ndarray | None:
    """Return an extractor's output as a memory's step takes it, or `None` unless it is `[n_rows, F]` in float32."""
    is_usual = features.is_cpu and features.dtype is torch.float32 and features.ndim == 2 and len(features) == n_rows
    return np.ascontiguousarray(features.numpy(force=True)) if is_usual else None


def _through(head: Head, x: ndarray, rollout: Rollout) -> tuple[ndarray, ndarray]:
    """Return a head's last hidden layer and its last layer."""
    run, outputs = Pass.single_step(len(x), (), rollout), [x]
    for stage in head.stages:
        if stage.layer is not None and x.ndim == 2:
            x = stage.layer(x, run)[0]
        else:
            with torch.no_grad():
                x = np.ascontiguousarray(stage.in_torch(torch.from_numpy(x)).numpy(force=True))
        outputs.append(x)
    return outputs[head.n_hidden], x
