"""A policy's memories and heads as stacks of stages, compiled wherever the modules are stock."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import Tensor, nn

from sb3_recurrent.kernels.autograd import Stack, is_compilable, unroll_stacks
from sb3_recurrent.kernels.layers import Layers, Stage
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.memory.base import check_lengths
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.sb3_base import ActorCriticBase
from sb3_recurrent.spaces.distributions import ActionDistribution, Categorical, Gaussian, Joint, StateDependentGaussian
from sb3_recurrent.stock import NotStock, Watch, has_stock_methods, is_all_stock, is_stock, is_unpatched, require

ACTOR, CRITIC = 0, 1
DISTRIBUTIONS = (Categorical, Gaussian, Joint, StateDependentGaussian)
"""Those that kernels stand in for."""


class Replayed(NamedTuple):
    """What the actor or the critic computes for a batch's steps: `[N, F]` of each."""

    memory: Tensor
    """The memory's output; for a critic without a memory, its features."""
    latent: Tensor | None = None
    head: Tensor | None = None
    """The last hidden layer and the last layer; `None` if the policy computes its heads in its own way."""


class Head(NamedTuple):
    """The stages after a memory."""

    stages: list[Stage]
    n_hidden: int
    """How many of them lead to the last hidden layer."""

    @classmethod
    def of(cls, layers: Layers, hidden: Sequence[nn.Module], last: nn.Module) -> "Head":
        stages = [stage for module in hidden for stage in layers.stages(module)]
        return cls(stages + layers.stages(last), len(stages))


def watch_policy(watch: Watch, policy: RecurrentActor, *modules: Any) -> None:
    """Have the watch notice a change to the policy itself, to its distributions, or to these of its modules."""
    watch.add(policy)
    for kind in DISTRIBUTIONS:
        watch.add_classes(kind)
    if isinstance(policy, ActorCriticBase):
        watch.add_classes(type(policy.action_dist))
        watch.add_sizes(vars(policy.action_dist))
    watch.add_trees(*modules)


def has_stock_actor_head(policy: RecurrentActor) -> bool:
    """Return whether the head is only its modules, called one after another."""
    has_stock_method = policy.is_plain() and has_stock_methods(policy, "action_distribution")
    return has_stock_method and is_stock(policy.mlp_extractor, MlpExtractor)


def has_stock_heads(policy: ActorCriticBase) -> bool:
    return has_stock_actor_head(policy) and has_stock_methods(policy, "distribution_from", "_critic_input", "_values")


def actor_head(policy: RecurrentActor, layers: Layers) -> Head:
    return Head.of(layers, [policy.mlp_extractor.policy_net], policy.action_net)


def critic_head(policy: ActorCriticBase, layers: Layers) -> Head:
    instead_of_memory = [] if policy.critic is None else [policy.critic]
    return Head.of(layers, [*instead_of_memory, policy.mlp_extractor.value_net], policy.value_net)


def memory_stage(memory: Memory, layers: Layers) -> Stage | None:
    """Return a memory as one compiled stage, or `None` unless all of it is built in and stock."""
    with suppress(NotStock):
        require(is_all_stock(memory))
        return Stage([], memory._compiled(layers, first_part=0), list(memory.parameters()))
    return None


class Stacks:
    """Replays sequences through a policy's memories and heads, in as few nodes of autograd as its modules allow."""

    def __init__(self, policy: ActorCriticBase, layers: Layers) -> None:
        self._memories = policy.memories
        self._memory_stages = [memory_stage(memory, layers) for memory in self._memories]
        self._heads = [actor_head(policy, layers), critic_head(policy, layers)] if has_stock_heads(policy) else None
        self._critic_has_memory, self._is_detached = policy.critic is None, policy.critic_mode == "detached"
        self._distributions = None
        with suppress(NotStock):
            require(self._heads and is_all_stock(policy.action_adapter) and all(map(is_unpatched, DISTRIBUTIONS)))
            require(policy.device.type == "cpu")  # Or a GPU would wait for the compiler in vain.
            self._distributions = layers.kernel("distributions")

    def log_prob_and_entropy(self, distribution: ActionDistribution, actions: Tensor) -> tuple[Tensor, Tensor | None]:
        if self._distributions is None or actions.requires_grad:
            return distribution.log_prob(actions), distribution.entropy()
        return distribution._terms(actions, self._distributions)

    def replay(self, inputs: dict[int, Tensor], states: Sequence[State], lengths: np.ndarray) -> list[Replayed]:
        """Return the results of the halves, `ACTOR` or `CRITIC`, that are given an input `[N, F]`."""
        check_lengths(lengths, len(next(iter(inputs.values()))))  # The kernels trust them.
        heads = [self._heads[half].stages if self._heads else [] for half in inputs]
        if len(self._memories) == 2 and self._critic_has_memory and self._are_compiled(inputs, states):
            # Each half then runs on a thread of its own, from its input to its last layer.
            stacks = [self._memory_stack(half, inputs[half], states, head) for half, head in zip(inputs, heads, strict=True)]
            outputs = [own[1:] for own in unroll_stacks(stacks, lengths)]
        else:
            outputs = unroll_stacks(list(map(Stack, heads, self._heads_inputs(inputs, states, lengths))), lengths)
        if self._heads is None:
            return [Replayed(own[0]) for own in outputs]
        return [Replayed(own[0], own[self._heads[half].n_hidden], own[-1]) for half, own in zip(inputs, outputs, strict=True)]

    def _heads_inputs(self, inputs: dict[int, Tensor], states: Sequence[State], lengths: np.ndarray) -> list[Tensor]:
        """Run each memory that is needed once, and return what each half's head reads."""
        memory_of = {half: min(half, len(self._memories) - 1) for half in inputs if half == ACTOR or self._critic_has_memory}
        needed = {memory: inputs[half] for half, memory in reversed(memory_of.items())}  # A shared one reads the actor's.
        outputs = self._unroll_memories(dict(sorted(needed.items())), states, lengths) if needed else {}
        results = {half: outputs[memory_of[half]] if half in memory_of else x for half, x in inputs.items()}
        if CRITIC in memory_of and self._is_detached:
            results[CRITIC] = results[CRITIC].detach()
        return list(results.values())

    def _unroll_memories(self, inputs: dict[int, Tensor], states: Sequence[State], lengths: np.ndarray) -> dict[int, Tensor]:
        if self._are_compiled(inputs, states):
            stacks = [self._memory_stack(index, x, states, []) for index, x in inputs.items()]
            outputs = [own[-1] for own in unroll_stacks(stacks, lengths)]
        else:
            memories, own_states = [self._memories[index] for index in inputs], [states[index] for index in inputs]
            outputs = type(memories[0]).unroll_many(memories, list(inputs.values()), own_states, lengths)
        return dict(zip(inputs, outputs, strict=True))

    def _are_compiled(self, inputs: dict[int, Tensor], states: Sequence[State]) -> bool:
        return all(
            self._memory_stages[index] and is_compilable(x) and not any(part.requires_grad for part in states[index])
            for index, x in inputs.items()
        )

    def _memory_stack(self, index: int, x: Tensor, states: Sequence[State], head: list[Stage]) -> Stack:
        return Stack([cast(Stage, self._memory_stages[index]), *head], x, states[index])
