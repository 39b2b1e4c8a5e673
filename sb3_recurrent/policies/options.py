"""The policy's options, checked: the memory's, in our spelling or sb3-contrib's, and those of SB3's policy."""

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import (
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from torch import nn

from sb3_recurrent.capacity import require_capacity
from sb3_recurrent.checks import choice, count, dictionary, flag, fraction, known_names, number, suggestion
from sb3_recurrent.memory import MEMORY_KINDS, Memory
from sb3_recurrent.memory.composite import CompositeMemory
from sb3_recurrent.memory.inputs import Clock, Delay
from sb3_recurrent.memory.long_init import time_scale_for
from sb3_recurrent.memory.stacked import StackedMemory
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import SMALLEST_CNN_IMAGE, ObservationAdapter

SB3_OPTIONS = tuple(inspect.signature(ActorCriticPolicy.__init__).parameters)[4:]  # After `self`, the spaces and the schedule.
_SB3_FLAGS = ("ortho_init", "full_std", "use_expln", "squash_output", "share_features_extractor", "normalize_images")
_CRITIC_MODES = ("separate", "shared", "detached", "none")
CONTRIB_OPTIONS = ("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs")
MEMORY_OPTIONS: tuple[str, ...] = (
    "memory",
    "memory_kwargs",
    "critic_memory",
    "reset_memory",
    "critic_only_keys",
    *CONTRIB_OPTIONS,
)
MEMORY_OPTIONS += ("encoder_size", "previous_action", "clock", "action_momentum")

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
    clock: bool = False
    action_momentum: float | None = None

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
        return cls(
            *memories[0],
            critic=critic,
            reset=flag("reset_memory", given.get("reset_memory", True)),
            critic_only_keys=(keys,) if isinstance(keys, str) else tuple(map(str, keys)),
            beside=tuple(memories[1:]),
            encoder_size=None if encoder_size is None else count("encoder_size", encoder_size, low=2),
            previous_action=flag("previous_action", given.get("previous_action", False)),
            clock=flag("clock", given.get("clock", False)),
            action_momentum=None if momentum is None else fraction("action_momentum", momentum),
        )

    @property
    def critic_shares_memory(self) -> bool:
        return self.critic in ("shared", "detached")

    def require_room_for_states(self, n_envs: int, device: torch.device) -> None:
        """Raise an error if the built-in memories' states cannot fit. A step holds the old, the initial and the new one."""
        n_bytes = 3 * n_envs * sum(part.nbytes for memory in self._unallocated(1) for part in memory.initial_state(1))
        require_capacity(n_bytes, device, "The memory's states", "Lower its window, its size or the number of environments.")

    def build(self, n_features: int, action_code_size: int) -> Memory:
        """Return the memory for an extractor's features. With `previous_action`, its input ends with an action's code."""
        n_delayed = action_code_size if self.previous_action else 0
        size = int(n_features) + n_delayed  # SB3's extractors may count in NumPy integers, which torch's LSTM refuses.
        stages: list[Memory] = []
        if self.clock:
            stages.append(Clock(size))
            size = stages[-1].output_size
        if self.previous_action:
            stages.append(Delay(size, n_delayed))  # Last, so that the action is the last part of the state.
        encoder = None
        if self.encoder_size is not None:
            n_bytes = 16 * (size + 3) * self.encoder_size  # Weights, gradients and Adam's two moments.
            require_capacity(n_bytes, torch.device("cpu"), "The encoder's weights", "Lower `encoder_size`.")
            encoder = nn.Sequential(nn.Linear(size, self.encoder_size), nn.LayerNorm(self.encoder_size), nn.SiLU())
            size = self.encoder_size
        memories = self._build_side_by_side(size)
        if len(memories) == 1 and not stages and encoder is None:
            return memories[0]
        return CompositeMemory(stages, encoder, memories, size, n_passed=0 if self.action_momentum is None else n_delayed)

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


# The options of SB3's policy, and whether they suit the spaces.


def checked_sb3_kwargs(given: dict[str, Any], options: MemoryOptions) -> dict[str, Any]:
    # SB3 writes into the dicts that it is given.
    kwargs = {name: dict(value) if isinstance(value, dict) else value for name, value in given.items() if name in SB3_OPTIONS}
    kwargs |= {name: flag(name, kwargs[name]) for name in _SB3_FLAGS if name in kwargs}
    if "log_std_init" in kwargs:
        kwargs["log_std_init"] = number("log_std_init", kwargs["log_std_init"])
    if kwargs.get("net_arch") is not None:
        kwargs["net_arch"] = _checked_net_arch(kwargs["net_arch"])
    for name, example in ("activation_fn", "nn.ReLU"), ("features_extractor_class", "NatureCNN"), ("optimizer_class", "Adam"):
        if name in kwargs and (not callable(kwargs[name]) or isinstance(kwargs[name], nn.Module)):
            raise TypeError(f"`{name}` must be a class, such as `{example}` without quotes or brackets; got {kwargs[name]!r}.")
    if kwargs.get("squash_output") and not kwargs.get("use_sde"):
        raise ValueError("`squash_output=True` needs `use_sde=True`. Without it, actions are clipped to the space's bounds.")
    if options.critic_only_keys:
        kwargs["share_features_extractor"] = False
    if options.critic_shares_memory and not kwargs.get("share_features_extractor", True):
        cause = "`critic_only_keys`" if options.critic_only_keys else "`share_features_extractor=False`"
        raise ValueError(
            f"With `critic_memory={options.critic!r}` the critic reads the actor's memory, so it cannot have inputs of its "
            f"own ({cause}) without leaking them to the actor. Use `critic_memory='separate'` or `'none'`."
        )
    return kwargs


def _checked_net_arch(net_arch: Any) -> list[int] | dict[str, Any]:
    if isinstance(net_arch, list) and net_arch and isinstance(net_arch[0], dict):
        (net_arch,) = net_arch  # How SB3 spelt it before 1.8.
    if isinstance(net_arch, dict):
        known_names("`net_arch` key", net_arch, ("pi", "vf", "qf"))  # Scripts share one with SAC, and SB3 passes over `qf`.
        return {head: _checked_net_arch(widths) for head, widths in net_arch.items()}
    if not isinstance(net_arch, list | tuple):
        raise TypeError(f"`net_arch` must be a list of widths or `dict(pi=[...], vf=[...])`, got {net_arch!r}.")
    return [count("net_arch", width) for width in net_arch]


def require_room_for_heads(n_inputs: int, net_arch: list[int] | dict[str, list[int]]) -> None:
    heads = [net_arch.get(name, []) if isinstance(net_arch, dict) else net_arch for name in ("pi", "vf")]
    n_weights = sum(int(a) * b for widths in heads for a, b in itertools.pairwise([n_inputs, *widths]))
    require_capacity(16 * n_weights, torch.device("cpu"), "The heads' weights, gradients and moments", "Narrow `net_arch`.")


def check_spaces(
    observations: ObservationAdapter, actions: ActionAdapter, kwargs: dict[str, Any], options: MemoryOptions
) -> None:
    _check_extractor(observations, kwargs)
    _require_room_for_actions(actions, kwargs.get("net_arch"))
    if kwargs.get("use_sde") and not isinstance(actions.space, spaces.Box):
        raise ValueError(f"`use_sde=True` needs a Box action space, got {actions.space}.")
    is_scaled = all(getattr(part, "is_squashed", True) for part in actions.parts.values())
    if options.action_momentum is not None and not (options.previous_action and is_scaled):
        raise ValueError("`action_momentum` needs `previous_action=True` and `scale_actions=True` in `policy_kwargs`.")
    if options.previous_action or (is_scaled and not kwargs.get("squash_output")):  # SB3's own option takes any bounds.
        actions.require_scalable()
    _check_critic_only_keys(options.critic_only_keys, list(observations.parts) if observations.is_dict else [])


def _require_room_for_actions(actions: ActionAdapter, net_arch: Any) -> None:
    widths = net_arch.get("pi") if isinstance(net_arch, dict) else net_arch
    n_weights = (widths[-1] if widths else 64) * actions.code_size
    what = f"The last layer for {actions.space}, with its gradients and moments,"
    fix = "Narrow `net_arch`, or split the action into parts with `MultiDiscrete`."
    require_capacity(16 * n_weights, torch.device("cpu"), what, fix)


def _check_extractor(observations: ObservationAdapter, kwargs: dict[str, Any]) -> None:
    extractor, space = kwargs["features_extractor_class"], observations.space
    if extractor in (FlattenExtractor, NatureCNN) and observations.is_dict:
        raise ValueError(f"Dict and Tuple observations need `MultiInputLstmPolicy`; got {observations.user_space}.")
    if extractor is CombinedExtractor and not observations.is_dict:
        raise ValueError(
            f"`MultiInputLstmPolicy` is for Dict observations. For {space} use `MlpLstmPolicy` or `CnnLstmPolicy`."
        )
    if extractor not in (NatureCNN, CombinedExtractor):
        return
    extractor_kwargs = kwargs.get("features_extractor_kwargs") or {}
    is_normalized = bool(extractor_kwargs.get("normalized_image")) or not kwargs.get("normalize_images", True)
    shown = [part.network_space for part in observations.parts.values()]
    images = [part for part in shown if is_image_space(part, normalized_image=is_normalized)]
    if extractor is NatureCNN and not images:
        raise ValueError(
            f"`CnnLstmPolicy` needs uint8 images from 0 to 255, got {space}. Use `MlpLstmPolicy`, or for scaled images with "
            "the channels first pass `policy_kwargs=dict(normalize_images=False)`."
        )
    for image in images:
        if min((image.shape or ())[1:]) < SMALLEST_CNN_IMAGE:
            raise ValueError(
                f"SB3's NatureCNN needs images of at least {SMALLEST_CNN_IMAGE} pixels a side, got {image}. Flatten the "
                "observation and use `MlpLstmPolicy`, or pass a smaller network as `features_extractor_class`."
            )


def _check_critic_only_keys(hidden: tuple[str, ...], keys: list[str]) -> None:
    for key in hidden:
        if key not in keys:
            raise ValueError(
                f"`critic_only_keys` names {key!r}, but the observation's keys are {keys}.{suggestion(key, keys)}"
            )
    if keys and set(keys) <= set(hidden):
        raise ValueError("`critic_only_keys` names every key of the observation. Leave the actor at least one.")
