"""An actor's memory that forgets all but its last steps."""

from collections import deque

import numpy as np
import torch
from torch import Tensor

from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.kernels.layers import Layers
from sb3_recurrent.memory.base import reset_where, select_states
from sb3_recurrent.memory.rewinding import StepCounter
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.stacks import compiled_memory


class ShortMemory:
    """Gives what the memory would if it had read only the present step and the `k` before it; with `None`, everything.

    For an episode's first steps that is the ordinary memory. Later, an empty one reads those steps anew at each step.
    """

    def __init__(self, policy: RecurrentActor, n_envs: int, k: int | None) -> None:
        self._policy, self._length = policy, np.inf if k is None else k + 1
        self._state = self._initial = policy.initial_states(n_envs).pi
        self._unroll = compiled_memory(policy.actor_memory, Layers(load_compiled))
        self._features: deque[Tensor] = deque(maxlen=0 if k is None else k + 1)
        self._actions: deque[Tensor] = deque(maxlen=k or 0)
        self.ages = np.zeros(n_envs, int)
        """How many steps each environment's whole memory has read."""

    def read(self, features: Tensor, starts: np.ndarray, is_wanted: np.ndarray) -> Tensor:
        """Read a step `[E, F]`, and return the outputs. They are right only where `is_wanted`."""
        policy = self._policy
        if policy.reset_memory and starts.any():
            self.ages[starts] = 0
            self._state = reset_where(torch.as_tensor(starts, device=features.device), self._initial, self._state)
        self.ages += 1
        self._features.append(features)
        is_young = self.ages <= self._length
        if (is_young & is_wanted).any():
            outputs, self._state = policy.actor_memory.step(features, policy.rewound_where_due(self._state))
        else:
            outputs = features.new_zeros(len(features), policy.actor_memory.output_size)
        envs = np.flatnonzero(~is_young & is_wanted)
        if len(envs):
            outputs = outputs.index_copy(0, torch.as_tensor(envs, device=features.device), self._read_anew(envs))
        return outputs

    def remember(self, actions: Tensor) -> None:
        """Note the actions that were chosen at the step that was read last."""
        self._state = self._policy.remember_action(self._state, actions)
        self._actions.append(actions)

    def _read_anew(self, envs: np.ndarray) -> Tensor:
        policy, length, state = self._policy, len(self._features), select_states(self._initial, envs)
        counter = policy.stage(StepCounter)
        if counter is not None and 0 < counter.longest < length:  # It is rewound on the way, which `unroll` does not do.
            for features, actions in zip(self._features, [*self._actions, None], strict=True):
                outputs, state = policy.actor_memory.step(features[envs], policy.rewound_where_due(state))
                state = state if actions is None else policy.remember_action(state, actions[envs])
            return outputs
        inputs = torch.stack(list(self._features), 1)[envs]
        if policy.remembers_action:  # The memory passes each action on one step late, so it never reads the last.
            codes = inputs.new_zeros(len(envs), length, policy.action_adapter.code_size)
            if self._actions:
                actions = torch.stack(list(self._actions), 1)[envs].flatten(0, 1)
                codes[:, :-1] = policy.action_adapter.code(actions).unflatten(0, (len(envs), -1))
            inputs = torch.cat([inputs, codes], 2)
        return self._unroll(inputs.flatten(0, 1), state, np.full(len(envs), length))[length - 1 :: length]
