"""One step of the actor as an ONNX file."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sb3_recurrent.checks import flag
from sb3_recurrent.deploy.models import Normalization, Statistics, policy_of
from sb3_recurrent.deploy.ports import ArrayInput, ListInput, action_form, torch_dtype
from sb3_recurrent.envs.lists import PaddedList
from sb3_recurrent.extras import require
from sb3_recurrent.files import write_file
from sb3_recurrent.memory import State
from sb3_recurrent.memory.base import reset_where
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.torch_modes import evaluation_mode

_OPSET = 18
_EXAMPLE_BATCH = 3  # The exporter would take a size of 1 for a constant.


def export_onnx(
    model: BaseAlgorithm,
    path: str | os.PathLike,
    vec_normalize: Statistics = None,
    *,
    deterministic: bool = True,
    channels_last: bool | None = None,
    allow_code: bool = False,
) -> None:
    """Write one file that does what `predict` does, for any number `E` of environments.

    Its inputs are `obs` (or the Dict's keys) `[E, ...]`; `state_0`, `state_1`, ... with `E` on axis 1; `episode_start` `[E]`;
    and, if the model was trained with them, `action_masks` `[E, options]`. Its outputs are `action` (or `action/KEY` for each
    part of a mixed space) and `next_state_0`, `next_state_1`, ... A list comes padded, with its length in `len(KEY)`.

    Args:
        model: A trained model.
        path: The file to write.
        vec_normalize: A `VecNormalize` or its saved file, in place of the statistics that the model was trained under. The
            graph takes raw observations, unless this is `False`.
        allow_code: Let that file run code.
        deterministic: Take the likeliest actions. Otherwise they are sampled, from the further input `noise`: a new standard
            normal number for each entry of the action.
        channels_last: Take images as `[E, height, width, channels]`, as most environments give them, or with channels first.
    """
    policy_of(model).refuse_bypass("Exporting")
    onnx = require("onnx", "onnx")
    require("onnxscript", "onnx")
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the path of the file to write, such as {Path(path, 'agent.onnx')}.")
    samples = not flag("deterministic", deterministic)
    step = _ActorStep(model, Normalization(model, vec_normalize, allow_code), channels_last, samples)
    with evaluation_mode(step.policy), torch.no_grad(), _quiet_exporter():
        inputs = obs, state, _, masks, noise = step.example_inputs()
        if samples:
            step(*inputs)  # The exporter would bury the error of a distribution that cannot do this.
        batch = torch.export.Dim.DYNAMIC
        rows = {0: batch}
        shapes = [rows] * len(obs), ({1: batch},) * len(state), rows, [rows] * len(masks), [rows] * len(noise)
        program: Any = torch.onnx.export(
            step.eval(), inputs, dynamic_shapes=shapes, dynamo=True, opset_version=_OPSET, verbose=False
        )
    _name_values(program.model.graph, *step.ports())
    program.model.metadata_props.update({name: json.dumps(value) for name, value in step.metadata().items()})
    content = program.model_proto.SerializeToString()
    onnx.checker.check_model(content)
    write_file(path, content)


class _ActorStep(nn.Module):
    def __init__(self, model: BaseAlgorithm, normalization: Normalization, channels_last: bool | None, samples: bool) -> None:
        super().__init__()
        policy = policy_of(model)
        self.policy = policy if policy.device.type == "cpu" else cpu_copy(policy)  # ONNX lacks CUDA's fused cells.
        self.normalization, self.samples = normalization, samples
        self.initial = self.policy.initial_states(1).pi
        parts = self.policy.observation_adapter.part_spaces(without=self.policy.critic_only_keys)
        transposed = _keys_to_transpose(parts, channels_last, getattr(model, "_transposed_keys", None))
        self.inputs: dict[str, Any] = {
            key: ListInput(key, part)
            if isinstance(part, PaddedList)
            else ArrayInput(key, part, key in transposed, normalization.is_left_to_caller)
            for key, part in parts.items()
        }
        self.obs_ports = [port for part in self.inputs.values() for port in part.ports]
        self.action_dtypes = [torch_dtype(part.space) for part in self.policy.action_adapter.parts.values()]

    def forward(
        self, obs: list[Tensor], state: State, episode_start: Tensor, masks: list[Tensor], noise: list[Tensor]
    ) -> tuple[Tensor, ...]:
        policy, given = self.policy, iter(obs)
        parts = {
            key: self.normalization.apply(key, part.read(*(next(given) for _ in part.ports)))
            for key, part in self.inputs.items()
        }
        if policy.reset_memory:
            state = _reset(episode_start, self.initial, state)
        distribution, state = policy.step_actor(policy.observation_adapter.from_parts(parts), state, *masks)
        chosen = distribution.from_normal(*noise) if self.samples else distribution.mode()
        actions, state = policy.action_adapter.decode(chosen).values(), policy.remember_action(state, chosen)
        return *(action.to(dtype) for action, dtype in zip(actions, self.action_dtypes, strict=True)), *state

    def example_inputs(self) -> tuple[list[Tensor], State, Tensor, list[Tensor], list[Tensor]]:
        def batch_of(*shape: int, dtype: torch.dtype = torch.bool) -> Tensor:
            return torch.ones(_EXAMPLE_BATCH, *shape, dtype=dtype)

        obs, actions = [batch_of(*port.shape, dtype=port.dtype) for port in self.obs_ports], self.policy.action_adapter
        state = tuple(part.clone() for part in self.policy.initial_states(_EXAMPLE_BATCH).pi)
        masks = [batch_of(sum(actions.choices))] if self.policy.requires_masks else []
        noise = [batch_of(sum(actions.widths), dtype=torch.float32)] if self.samples else []
        return obs, state, batch_of(), masks, noise

    def ports(self) -> tuple[dict[str, int], dict[str, int]]:
        """Return the names of the inputs and of the outputs, each with the axis that holds the batch."""
        states = {f"state_{index}": 1 for index in range(len(self.initial))}
        controls = states | {"episode_start": 0} | ({"action_masks": 0} if self.policy.requires_masks else {})
        controls |= {"noise": 0} if self.samples else {}
        outputs = {f"action/{key}" if key else "action": 0 for key in self.policy.action_adapter.parts}
        outputs |= {f"next_{name}": 1 for name in states}
        obs = {f"obs/{port.name}" if port.name in controls | outputs else port.name: 0 for port in self.obs_ports}
        return obs | controls, outputs

    def metadata(self) -> dict[str, Any]:
        return {
            "initial_state": [_compact(part) for part in self.initial],
            "observation": {name: port.source for name, port in zip(self.ports()[0], self.obs_ports, strict=False)},
            "action": action_form(self.policy.action_space),
            "action_masks": {key: sum(part.choices) for key, part in self.policy.action_adapter.parts.items() if part.choices},
        }


def _keys_to_transpose(
    parts: dict[str, spaces.Space], channels_last: bool | None, transposed_in_training: list[str] | None
) -> list[str]:
    images = {key: space.shape or () for key, space in parts.items() if is_image_space(space)}
    if channels_last is not None:
        return list(images) if channels_last else []
    if transposed_in_training is not None:
        return transposed_in_training
    # Most environments give the channels last. SB3 moves them to the front, unless the first axis is already the shortest.
    return [key for key, (channels, height, width) in images.items() if height > min(channels, width)]


def _reset(starts: Tensor, initial: State, state: State) -> State:
    def selectable(parts: State) -> State:
        return tuple(part.int() if part.dtype == torch.bool else part for part in parts)  # onnxruntime's Where takes no bool.

    cleared = reset_where(starts, selectable(initial), selectable(state))
    return tuple(part.to(like.dtype) for part, like in zip(cleared, state, strict=True))


def _name_values(graph: Any, inputs: dict[str, int], outputs: dict[str, int]) -> None:
    """Name the ports and their batch axis, and move every other name out of the way of an observation's keys."""
    graph.metadata_props.clear()
    _register_constants(graph)
    for node in graph.all_nodes():
        node.metadata_props.clear()  # It holds stack traces, with the paths of the machine that exported.
        for value in node.outputs:
            value.name = f"node.{value.name}"
    for value in list(graph.initializers.values()):
        value.name = f"weight.{value.name}"
    for value, (name, batch_axis) in zip([*graph.inputs, *graph.outputs], (inputs | outputs).items(), strict=True):
        value.name, value.shape = name, value.shape.copy()
        value.shape[batch_axis] = "n_envs"


def _register_constants(graph: Any) -> None:
    """Put back the constants that onnxscript's optimizer loses when it gives two of them one name, as for equal clips."""
    for index, node in enumerate(graph.all_nodes()):
        for place, value in enumerate(node.inputs):
            is_constant = value is not None and value.const_value is not None and value.producer() is None
            if is_constant and graph.initializers.get(value.name) is not value:
                value.name = f"constant.{index}.{place}"
                graph.register_initializer(value)


def _compact(part: Tensor) -> Any:
    """Return a state's part as a number or nested lists, either of which broadcasts to any number of environments."""
    values = part.unique()
    return values.item() if len(values) == 1 else part.tolist()


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence the exporter's reports on its own internals, such as operators of packages that are not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        logger.setLevel(level)


def cpu_copy(policy: RecurrentActor) -> RecurrentActor:
    """Return a copy on the CPU, without its optimizers. The original stays where it is."""
    left_out = {id(value): None for value in vars(policy).values() if isinstance(value, torch.optim.Optimizer)}
    with _DetachedCopies():
        copied = copy.deepcopy(policy, left_out)
    return copied.cpu()


class _DetachedCopies(TorchFunctionMode):
    """A mode in which `deepcopy` detaches each tensor and copies it to the CPU.

    Plain `deepcopy` refuses a tensor that has a graph, such as gSDE's noise, and `cpu()` misses one that is no buffer.
    """

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().to("cpu", copy=True) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))
