"""The trunk of a policy: observation, features, memory. It has no head, and knows nothing of an algorithm."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np
import torch
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor

from sb3_recurrent.batches import RNNStates, SequenceBatch
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.memory.base import reset_where
from sb3_recurrent.memory.composite import CompositeMemory
from sb3_recurrent.memory.rewinding import StepCounter
from sb3_recurrent.policies.extractors import extractor_for
from sb3_recurrent.policies.options import MemoryOptions
from sb3_recurrent.policies.sb3_options import check_spaces
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import ObservationAdapter
from sb3_recurrent.stock import StandIns

SomeMemory = TypeVar("SomeMemory", bound=Memory)


class Trunk(BaseModel):
    """Turns observations into features, and carries the memories' states.

    As with SB3's `BaseModel`, a subclass builds the modules, so their names and their order are its own. It assigns
    `features_extractor = make_features_extractor()`, and lists in `memories` what it has made with `make_memory`.
    """

    features_extractor: BaseFeaturesExtractor
    share_features_extractor = True
    """Whether `features_extractor` is the only one."""
    _choices: Sequence[int] = ()

    def __init__(
        self, observations: ObservationAdapter, actions: ActionAdapter, options: MemoryOptions, **sb3_kwargs: Any
    ) -> None:
        check_spaces(observations, actions, sb3_kwargs, options)
        self._options, self._action_code_size = options, actions.code_size
        self._choices = actions.choices
        self._actor_space = observations.network_space(without=options.critic_only_keys)
        # SB3 builds for the spaces as the network sees them, and users then find their own.
        super().__init__(observations.network_space(), actions.sb3_space, **sb3_kwargs)
        self.observation_space, self.action_space = observations.user_space, actions.space
        self.observation_adapter, self.action_adapter = observations, actions

    @cached_property
    def stand_ins(self) -> StandIns:
        """The compiled code that has been built for these modules."""
        return StandIns()

    # Features.

    @property
    def critic_only_keys(self) -> tuple[str, ...]:
        return self._options.critic_only_keys

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        # The first is the actor's. A second is the critic's, and sees the critic-only keys too.
        space = self._actor_space if self.features_extractor is None else self.observation_space
        return extractor_for(self.features_extractor_class, space)(space, **self.features_extractor_kwargs)

    def extract_features(self, obs: Any, features_extractor: Any = None) -> Any:
        """Return the features `[N, F]` of raw observations."""
        extractor = self.features_extractor if features_extractor is None else features_extractor
        return extractor(self.observation_adapter.encode(obs))

    def extract_feature_pair(self, obs: Any) -> tuple[Tensor, Tensor]:
        """Return the actor's features and the critic's."""
        features = self.extract_features(obs)
        return (features, features) if self.share_features_extractor else features

    # Memories and their states.

    @property
    def memories(self) -> list[Memory]:
        """The actor's memory, and then the critic's if it has its own."""
        raise NotImplementedError

    @property
    def reset_memory(self) -> bool:
        """Whether an episode's start clears the memory."""
        return self._options.reset

    def make_memory(self, n_features: int) -> Memory:
        return self._options.build(n_features, self._action_code_size, self._choices)

    def initial_states(self, n_envs: int) -> RNNStates:
        """Return the states of empty memories."""
        device = self.device
        states = [tuple(part.detach().to(device) for part in memory.initial_state(n_envs)) for memory in self.memories]
        return RNNStates(states[0], states[-1])

    def reset_states(self, states: RNNStates, episode_starts: np.ndarray, initial: RNNStates) -> RNNStates:
        """Return `states`, with `initial` for the environments whose episode starts now."""
        if not (self.reset_memory and episode_starts.any()):
            return states
        starts = torch.as_tensor(episode_starts, dtype=torch.bool, device=initial.pi[0].device)
        pi = reset_where(starts, initial.pi, states.pi)
        return RNNStates(pi, pi if len(self.memories) == 1 else reset_where(starts, initial.vf, states.vf))

    def unroll_memories(
        self, features: Sequence[Tensor], batch: SequenceBatch, by_steps: bool = False
    ) -> list[tuple[Tensor, State]]:
        """Run as many memories as there are `features` over a batch. Return each one's outputs `[N, F]` and last states.

        `by_steps` loops over the memory's `step`, which is slow but plain torch.
        """
        results = []
        for memory, own_features, state in zip(self.memories, features, batch.states, strict=False):
            arguments = self.memory_input(own_features, batch), state, batch.lengths
            results.append(Memory.unroll(memory, *arguments) if by_steps else memory.unroll(*arguments))
        return results

    def stage(self, kind: type[SomeMemory], index: int = 0) -> SomeMemory | None:
        """Return the part of this kind that the input of memory `index` passes through, if there is one."""
        memory = self.memories[index]
        stages = list(memory.stages) if isinstance(memory, CompositeMemory) else []
        return next((stage for stage in stages if isinstance(stage, kind)), None)

    def rewound_where_due(self, state: State) -> State:
        """With `rewind_memory`, rewind the actor's state where it is as old as the longest episode of training."""
        counter = self.stage(StepCounter) if self._options.rewind_memory else None
        if counter is None:
            return state
        memory = cast(CompositeMemory, self.memories[0])
        return counter.rewind_where_due(memory, state, state[memory.first_stage_part][0])

    # The previous action. In a single step it reaches the memory through the state, and in a batch through the input.

    @property
    def remembers_action(self) -> bool:
        """Whether `previous_action` is on."""
        return self._options.previous_action

    def remember_action(self, state: State, actions: Tensor) -> State:
        """Return the state after a step, with the actions `[E, A]` that were then chosen, if `previous_action` is on."""
        return (*state[:-1], self.action_adapter.code(actions).unsqueeze(0)) if self._options.previous_action else state

    def remember_in_both(self, states: RNNStates, actions: Tensor) -> RNNStates:
        """Do `remember_action` for the actor's state and the critic's."""
        if not self._options.previous_action:
            return states
        pi = self.remember_action(states.pi, actions)
        return RNNStates(pi, (*states.vf[:-1], pi[-1]))

    def memory_input(self, features: Tensor, batch: SequenceBatch) -> Tensor:
        """With `previous_action`, append each step's action. The memory passes it on one step late."""
        return torch.cat([features, self.action_adapter.code(batch.actions)], 1) if self._options.previous_action else features
