"""A policy's memories and heads as stacks of stages, compiled wherever the modules are stock."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import Tensor, nn

from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.kernels.autograd import Link, Network, is_compilable
from sb3_recurrent.kernels.layers import Layers, Stage
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.memory.base import check_lengths
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.head_layers import (
    DISTRIBUTIONS,
    SDE_SETTINGS,
    distribution_stage,
    past_actions_stage,
    values_layer,
)
from sb3_recurrent.policies.sb3_base import ActorCriticBase
from sb3_recurrent.stock import NotStock, Watch, has_stock_methods, is_all_stock, is_stock, require

Unroll = Callable[[Tensor, State, np.ndarray], Tensor]
ACTOR, CRITIC = 0, 1
_TERMS = ("log_prob", "entropy"), ("values",)


class Replayed(NamedTuple):
    """What the actor or the critic computes for a batch's steps."""

    memory: Any
    """The memory's output `[N, F]`; for a critic without a memory, its features."""
    latent: Tensor | None
    head: Tensor | None
    """The last hidden layer and the last layer; `None` if the policy computes its heads in its own way."""
    terms: Sequence[Tensor]
    """The actions' log-probabilities and entropies, or the values: `[N]` of each. If kernels have computed these, then of the
    fields above only the actor's `latent` is there."""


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
        watch.add_values(vars(policy.action_dist), SDE_SETTINGS & vars(policy.action_dist).keys())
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


def compiled_memory(memory: Memory, layers: Layers) -> Unroll:
    """Return a function that gives the outputs of `memory.unroll`, as one node of autograd if all of it has kernels."""
    stage = memory_stage(memory, layers)
    network = stage and Network([[Link(stage, "input", ("output",))]], ["output"])

    def unroll(x: Tensor, state: State, lengths: np.ndarray) -> Tensor:
        if not (network and is_compilable(x)):
            return type(memory).unroll_many([memory], [x], [state], lengths)[0]
        check_lengths(lengths, len(x))
        values = {"input": x}
        network.run(values, [state], np.ascontiguousarray(lengths, np.int64))
        return values["output"]

    return unroll


def compiled_side_by_side(modules: Sequence[nn.Module], layers: Layers) -> Callable[[Tensor], list[Tensor]]:
    """Return a function that gives each module's output for one input, in as few nodes of autograd as they allow."""
    branches = []
    for index, module in enumerate(modules):
        stages = layers.stages(module)
        names = ["input", *(f"{index}.{depth}" for depth in range(len(stages)))]
        branches.append([Link(stage, names[depth], (names[depth + 1],)) for depth, stage in enumerate(stages)])
    outputs = [links[-1].targets[0] for links in branches]
    network = Network(branches, outputs)

    def run(x: Tensor) -> list[Tensor]:
        values = {"input": x}
        network.run(values, [()] * len(branches), np.array([len(x)], np.int64))
        return [values[name] for name in outputs]

    return run


class Stacks:
    """Replays sequences through a policy's memories and heads, in as few nodes of autograd as its modules allow."""

    def __init__(self, policy: ActorCriticBase, layers: Layers) -> None:
        self._memories = policy.memories
        self._memory_stages = [memory_stage(memory, layers) for memory in self._memories]
        self._memory_of = [0, len(self._memories) - 1 if policy.critic is None else None]
        self._is_detached = policy.critic_mode == "detached"
        self._heads = [actor_head(policy, layers), critic_head(policy, layers)] if has_stock_heads(policy) else None
        self._past_actions, self._ends = None, {}
        """The stages that give each half's terms, where its last layer is compiled."""
        with suppress(NotStock):
            require(self._heads and self._heads[ACTOR].stages[-1].layer)
            self._past_actions = past_actions_stage(policy)
            self._ends[ACTOR] = distribution_stage(policy, layers)
        with suppress(NotStock):
            require(self._heads and self._heads[CRITIC].stages[-1].layer)
            self._ends[CRITIC] = Stage([], values_layer(policy))
        self._wiring = cache(self._wire)

    def replay(self, inputs: dict[int, Tensor], batch: SequenceBatch, with_terms: bool = False) -> list[Replayed]:
        """Return the results of the halves, `ACTOR` or `CRITIC`, that are given an input `[N, F]`."""
        lengths = np.ascontiguousarray(batch.lengths, np.int64)
        values, memory_inputs = {}, {}
        for half, x in inputs.items():
            check_lengths(lengths, x.shape[0])  # The kernels trust them.
            memory = self._memory_of[half]
            if memory is None:
                values["features"] = x
            elif memory not in memory_inputs:  # A shared one reads the actor's.
                values[f"input {memory}"] = memory_inputs[memory] = x

        states = [batch.states[memory] for memory in memory_inputs]
        has_memories = self._can_compile(memory_inputs, states)
        if memory_inputs and not has_memories:
            modules = [self._memories[memory] for memory in memory_inputs]
            outputs = type(modules[0]).unroll_many(modules, list(memory_inputs.values()), states, lengths)
            values |= {f"memory {memory}": output for memory, output in zip(memory_inputs, outputs, strict=True)}

        fields: tuple[str, ...] = ()
        if with_terms and all(map(is_compilable, values.values())) and not batch.actions.requires_grad:
            fields = ("actions", "action_masks") if "action_masks" in batch.fields else ("actions",)
            values |= {name: batch.fields[name] for name in fields}
        network, results = self._wiring(tuple(inputs), has_memories, fields)
        network.run(values, states if has_memories else [(), ()], lengths)
        return [
            Replayed(values.get(memory), values.get(latent), values.get(head), [values[name] for name in terms])
            for (memory, latent, head), terms in results
        ]

    def _can_compile(self, memory_inputs: dict[int, Tensor], states: list[State]) -> bool:
        """Return whether there are memories to run, and all have kernels that can take their inputs."""
        have_kernels = all(self._memory_stages[memory] and is_compilable(x) for memory, x in memory_inputs.items())
        return bool(states) and have_kernels and not any(part.requires_grad for state in states for part in state)

    def _wire(self, halves: tuple[int, ...], has_memories: bool, fields: tuple[str, ...]) -> tuple[Network, list[Any]]:
        """Return the network of these halves, and for each the names of its `Replayed` values.

        Args:
            has_memories: Whether the network includes the memories. If not, their outputs are among its inputs.
            fields: Those of the batch that the distribution reads. Without any, the terms are left out.
        """
        branches: list[list[Link]] = []
        wanted: list[str] = []
        results = []
        for half in halves:
            memory = self._memory_of[half]
            source = "features" if memory is None else f"memory {memory}"
            links, names = self._head_links(half, source)
            terms = _TERMS[half] if fields and half in self._ends else ()
            if terms:
                links += self._end_links(half, names, fields)
            results.append((names, terms))
            wanted += terms or names
            if half == ACTOR:
                wanted.append(names[1])  # Auxiliary losses read the last hidden layer.

            if has_memories and branches and memory != CRITIC:
                branches[0] += links  # A critic without a memory of its own is too little work for a thread.
            elif has_memories and memory is not None:
                branches.append([Link(self._memory_stages[memory], f"input {memory}", (source,)), *links])  # type: ignore[arg-type]
            else:
                branches.append(links)
        return Network(branches, wanted), results

    def _head_links(self, half: int, source: str) -> tuple[list[Link], list[str]]:
        """Return a head's links, and the names of its input, its last hidden layer and its last layer."""
        if self._heads is None:
            return [], [source, "", ""]
        stages, n_hidden = self._heads[half]
        names = [source, *(f"head {half}.{index}" for index in range(len(stages)))]
        links = [Link(stage, names[index], (names[index + 1],)) for index, stage in enumerate(stages)]
        links[0] = links[0]._replace(is_detached=half == CRITIC and self._is_detached)
        return links, [source, names[n_hidden], names[-1]]

    def _end_links(self, half: int, names: list[str], fields: tuple[str, ...]) -> list[Link]:
        (memory, latent, head), end = names, self._ends[half]
        if half == CRITIC:
            return [Link(end, head, _TERMS[CRITIC])]
        constants = fields[0], latent, *fields[1:]
        if self._past_actions is None:
            return [Link(end, head, _TERMS[ACTOR], constants)]
        return [Link(self._past_actions, head, ("outputs",), (memory,)), Link(end, "outputs", _TERMS[ACTOR], constants)]
