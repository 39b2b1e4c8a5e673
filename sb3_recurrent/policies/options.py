"""The options for what lies between the extractor and the heads, in our spelling or sb3-contrib's, and building it."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import choice, count, dictionary, flag, fraction, known_names, or_word
from sb3_recurrent.envs.nested import checked_keys
from sb3_recurrent.memory import MEMORY_KINDS, Memory
from sb3_recurrent.memory.action_history import ActionHistory
from sb3_recurrent.memory.composite import CompositeMemory
from sb3_recurrent.memory.inputs import Change, Clock, Delay, SmoothChange
from sb3_recurrent.memory.long_init import time_scale_for
from sb3_recurrent.memory.rewinding import StepCounter
from sb3_recurrent.memory.stacked import StackedMemory

_CRITIC_MODES = ("separate", "shared", "detached", "none")
CONTRIB_OPTIONS = ("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs")
_SWITCHES = ("previous_action", "action_history", "rewind_memory")
MEMORY_OPTIONS = (
    *("memory", "memory_kwargs", "critic_memory", "reset_memory", "critic_only_keys"),
    *("encoder_size", "clock", "observation_change", "action_momentum", *_SWITCHES),
    *CONTRIB_OPTIONS,
)

_REFUSED_LSTM_KWARGS = {
    "bidirectional": "an agent cannot read its future",
    "batch_first": "the policy lays out the sequences itself",
    "proj_size": "`h` and `c` must be of one size; put a layer in `net_arch` to project the output",
}


@dataclass(frozen=True)
class MemoryOptions:
    """What lies between the feature extractor and the heads."""

    kind: type[Memory]
    kwargs: dict[str, Any]
    critic: str
    reset: bool
    critic_only_keys: tuple[str, ...]
    beside: tuple[tuple[type[Memory], dict[str, Any]], ...] = ()
    """The kinds and arguments of further memories, side by side with the first."""
    encoder_size: int | None = None
    previous_action: bool = False
    clock: bool | str = False
    action_momentum: float | None = None
    observation_change: bool | str = False
    action_history: bool = False
    rewind_memory: bool = False
    passes_input: bool = False
    """Whether the heads read the memory's input beside its output, even without an encoder."""

    @classmethod
    def from_policy_kwargs(cls, given: dict[str, Any], default_kind: str, training_span: int | None = None) -> "MemoryOptions":
        kinds = _kinds(given.get("memory", default_kind))
        if default_kind != "lstm" and kinds != [MEMORY_KINDS[default_kind]]:
            raise ValueError(
                f"This policy name means `memory={default_kind!r}`, which disagrees with `memory={given['memory']!r}`."
            )
        memories = list(zip(kinds, _kwargs_of_each(kinds, _memory_kwargs(given)), strict=True))
        for kind, kwargs in memories:
            if training_span is not None and kind in MEMORY_KINDS.values() and issubclass(kind, StackedMemory):
                kwargs.setdefault("time_scale", time_scale_for(count("training_span", training_span)))
        keys, encoder_size = given.get("critic_only_keys") or (), given.get("encoder_size")
        momentum, critic = given.get("action_momentum"), _critic_mode(given)
        if is_memoryless(kinds) and keys and encoder_size is None and critic == "separate":
            critic = "none"  # The critic's features are wider than the actor's, and this mode's layer makes them fit.
        switches: dict[str, Any] = {name: flag(name, given.get(name, False)) for name in _SWITCHES}
        return cls(
            *memories[0],
            critic=critic,
            reset=flag("reset_memory", given.get("reset_memory", True)),
            critic_only_keys=tuple(checked_keys("critic_only_keys", keys)),
            beside=tuple(memories[1:]),
            encoder_size=None if encoder_size is None else count("encoder_size", encoder_size, low=2),
            clock=or_word("start", flag)("clock", given.get("clock", False)),
            observation_change=or_word("smooth", flag)("observation_change", given.get("observation_change", False)),
            action_momentum=None if momentum is None else fraction("action_momentum", momentum),
            **switches,
        )

    @property
    def critic_shares_memory(self) -> bool:
        return self.critic in ("shared", "detached")

    def require_room_for_states(self, n_envs: int, device: torch.device) -> None:
        """Raise an error if the built-in memories' states cannot fit. A step holds the old, the initial and the new one."""
        n_bytes = 3 * n_envs * sum(part.nbytes for memory in self._unallocated(1) for part in memory.initial_state(1))
        require_capacity(n_bytes, device, "The memory's states", "Lower its window, its size or the number of environments.")

    def build(self, n_features: int, action_code_size: int, choices: Sequence[int] = ()) -> Memory:
        """Return the memory for an extractor's features. With `previous_action`, its input ends with an action's code.

        `choices` has the number of options in each discrete column of an action.
        """
        n_delayed = action_code_size if self.previous_action else 0
        size = int(n_features) + n_delayed  # SB3's extractors may count in NumPy integers, which torch's LSTM refuses.
        stages: list[Memory] = []
        if self.rewind_memory:
            stages.append(StepCounter(size))  # First, where `first_stage_part` finds its count.
        if self.observation_change:
            stages.append((SmoothChange if self.observation_change == "smooth" else Change)(size, int(n_features)))
            size = stages[-1].output_size
        if self.clock:
            stages.append(Clock(size, periods=()) if self.clock == "start" else Clock(size))
            size = stages[-1].output_size
        if self.previous_action:
            stages.append(Delay(size, n_delayed))  # Last, so that the action is the last part of the state.
        encoder = nn.Sequential() if self.passes_input else None
        if self.encoder_size is not None:
            n_bytes = 16 * (size + 3) * self.encoder_size  # Weights, gradients and Adam's two moments.
            require_capacity(n_bytes, torch.device("cpu"), "The encoder's weights", "Lower `encoder_size`.")
            encoder = nn.Sequential(nn.Linear(size, self.encoder_size), nn.LayerNorm(self.encoder_size), nn.SiLU())
            size = self.encoder_size
        memories = self._build_side_by_side(size)
        if len(memories) == 1 and not stages and encoder is None:
            return memories[0]
        n_passed = n_delayed if self.action_history or self.action_momentum is not None else 0
        return CompositeMemory(
            stages, encoder, memories, size, n_passed, ActionHistory(choices) if self.action_history else None
        )

    def _build_side_by_side(self, input_size: int) -> list[Memory]:
        n_bytes = sum(weight.nbytes for memory in self._unallocated(input_size) for weight in memory.parameters())
        # Weights, gradients and Adam's two moments, for the actor and perhaps the critic.
        n_copies = 8 if self.critic == "separate" else 4
        require_capacity(n_copies * n_bytes, torch.device("cpu"), "The memory's weights", "Lower its hidden size or layers.")
        self.require_room_for_states(3, torch.device("cpu"))  # As many as the check of the interface makes.
        memories = [kind(input_size, **kwargs) for kind, kwargs in [(self.kind, self.kwargs), *self.beside]]
        for memory in memories:
            _check_interface(memory, input_size)
        return memories

    def _unallocated(self, input_size: int) -> list[Memory]:
        """Return the built-in memories with tensors that have shapes but take no space.

        They skip `init="long"`, as arithmetic on such tensors imports `torch._dynamo`, which takes seconds.
        """
        chosen = [(kind, kwargs) for kind, kwargs in [(self.kind, self.kwargs), *self.beside] if kind in MEMORY_KINDS.values()]
        with torch.device("meta"):
            return [kind(input_size, **kwargs | {"init": "torch"}) for kind, kwargs in chosen]


def is_memoryless(memory: Any) -> bool:
    """Return whether a value of the option `memory` means no memory."""
    kinds = memory if isinstance(memory, list | tuple) else [memory]
    return any(kind in ("none", MEMORY_KINDS["none"]) for kind in kinds)


def _kinds(given: Any) -> list[type[Memory]]:
    kinds = []
    for kind in given if isinstance(given, list | tuple) and given else [given]:
        if isinstance(kind, str):
            kind = MEMORY_KINDS[choice("memory", kind, MEMORY_KINDS)]
        if not (isinstance(kind, type) and issubclass(kind, Memory)):
            raise TypeError(
                f"`memory` must be a name or a subclass of `Memory` (the class, not an instance), or a list of them; "
                f"got {kind!r}. For an agent without a memory, the name is 'none'."
            )
        kinds.append(kind)
    if len(kinds) > 1 and MEMORY_KINDS["none"] in kinds:
        raise ValueError("`memory` lists 'none' beside other memories. Give it alone, or leave it out.")
    return kinds


def _kwargs_of_each(kinds: list[type[Memory]], kwargs: dict[str, Any]) -> list[dict[str, Any]]:
    """Give each kind the options that it takes. One that no kind takes is an error."""
    taken = []
    for kind in kinds:
        parameters = list(inspect.signature(kind.__init__).parameters.values())[2:]
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        taken.append(list(kwargs) if takes_any else [parameter.name for parameter in parameters])
    known_names(f"{' or '.join(kind.__name__ for kind in kinds)} option", kwargs, set().union(*taken))
    return [{name: value for name, value in kwargs.items() if name in names} for names in taken]


def _memory_kwargs(given: dict[str, Any]) -> dict[str, Any]:
    kwargs, lstm_kwargs = (dictionary(name, given.get(name)) for name in ("memory_kwargs", "lstm_kwargs"))
    for name, reason in _REFUSED_LSTM_KWARGS.items():
        if lstm_kwargs.pop(name, False):
            raise ValueError(f"`lstm_kwargs` cannot set `{name}`: {reason}. Remove it.")
    lstm_kwargs.pop("device", None)  # The model moves the whole policy to its own.
    if lstm_kwargs.pop("dtype", None) not in (None, torch.float32):
        raise ValueError("`lstm_kwargs` cannot set `dtype`: the policy computes in float32. Remove it.")
    translated = [(f"lstm_kwargs[{name!r}]", name, value) for name, value in lstm_kwargs.items()]
    for theirs, ours in ("lstm_hidden_size", "hidden_size"), ("n_lstm_layers", "n_layers"):
        if theirs in given:
            translated.append((theirs, ours, count(theirs, given[theirs])))
    for theirs, ours, value in translated:
        if kwargs.setdefault(ours, value) != value:
            raise ValueError(
                f"`{theirs}={value}` disagrees with `memory_kwargs[{ours!r}]={kwargs[ours]}`. Give only one of them."
            )
    return kwargs


def _critic_mode(given: dict[str, Any]) -> str:
    """Return the first mode that every spelling given allows."""
    allowed = {}
    if "critic_memory" in given:
        allowed["critic_memory"] = {choice("critic_memory", given["critic_memory"], _CRITIC_MODES)}
    if "shared_lstm" in given:
        allowed["shared_lstm"] = {"detached"} if flag("shared_lstm", given["shared_lstm"]) else {"separate", "none"}
    if "enable_critic_lstm" in given:
        has_own = flag("enable_critic_lstm", given["enable_critic_lstm"])
        allowed["enable_critic_lstm"] = {"separate"} if has_own else {"none", "detached", "shared"}
    for mode in "separate", "none", "detached", "shared":
        if all(mode in modes for modes in allowed.values()):
            return mode
    spellings = " and ".join(f"`{name}={given[name]!r}`" for name in allowed)
    raise ValueError(f"{spellings} disagree. Give only `critic_memory`, as one of {', '.join(map(repr, _CRITIC_MODES))}.")


@torch.no_grad()
def _check_interface(memory: Memory, input_size: int) -> None:
    name = type(memory).__name__
    if not hasattr(memory, "output_size"):
        raise TypeError(f"{name} must set `self.output_size` to the width of what `step` returns.")
    # Two batch sizes, since another axis might have the size of one by chance.
    for batch_size in 2, 3:
        state = memory.initial_state(batch_size)
        if not (isinstance(state, tuple) and state and all(part.shape[1:2] == (batch_size,) for part in state)):
            raise TypeError(
                f"{name}.initial_state(B) must return a tuple of tensors with the batch on axis 1, such as [1, B, size]."
            )
    before, was_training = [part.clone() for part in state], memory.training
    y, after = memory.eval().step(torch.ones(batch_size, input_size, device=state[0].device), state)
    memory.train(was_training)
    if y.shape != (batch_size, memory.output_size) or y.dtype != torch.get_default_dtype():
        raise TypeError(f"{name}.step must return floats of shape [E, output_size], got {y.dtype} of {list(y.shape)} for E=3.")
    given, returned = ([(part.dtype, list(part.shape)) for part in parts] for parts in (state, after))
    if not isinstance(after, tuple) or given != returned:
        raise TypeError(f"{name}.step must return a tuple like that of `initial_state`, which is {given}; got {returned}.")
    if not all(map(torch.equal, before, state)):
        raise TypeError(f"{name}.step changes the state that it is given, which training needs again. Return new tensors.")
