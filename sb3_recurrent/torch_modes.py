"""Blocks in which torch runs in another mode, which is then restored: evaluation, no cuDNN, no TF32, or a model's seed."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import BaseModel
from torch.backends import cudnn

_switches_lock = threading.RLock()


@contextmanager
def evaluation_mode(policy: BaseModel) -> Iterator[None]:
    """Switch dropout and BatchNorm's counting off in the block. Each module then gets its own mode back: TRPO mixes them."""
    modes = {module: module.training for module in policy.modules()}
    policy.set_training_mode(False)
    try:
        yield
    finally:
        policy.set_training_mode(modes[policy])
        for module, was_training in modes.items():
            if module.training != was_training:
                module.training = was_training


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Switch cuDNN off in the block. Threads share the switch, so they take turns, or one would restore another's value.

    `cudnn.flags` would reset all of cuDNN's other switches too, and fails once `fp32_precision` has been set.
    """
    with _switches_lock:
        was_enabled = cudnn.enabled
        try:
            cudnn.enabled = False
            yield
        finally:
            cudnn.enabled = was_enabled


class _Tf32Switch:
    """Keeps cuDNN's TF32 off for as long as any block needs that. Blocks may be nested, or lie in several threads."""

    def __init__(self) -> None:
        self._lock, self._n_blocks, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._n_blocks == 0:
                self._switch_off()
            self._n_blocks += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_blocks -= 1
            if self._n_blocks == 0:
                self._undo.close()

    def _switch_off(self) -> None:
        try:
            if cudnn.allow_tf32:
                self._undo.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        except RuntimeError:  # The program has set torch's newer switches, and torch refuses a mix of the two.
            operations: list[Any] = [cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
            for operation in operations:
                if operation.fp32_precision == "tf32":
                    self._undo.callback(setattr, operation, "fp32_precision", "tf32")
                    operation.fp32_precision = "ieee"


_tf32_off = _Tf32Switch()


def without_tf32(device: torch.device) -> AbstractContextManager[None]:
    """Compute convolutions and recurrences in true float32 in the block, forwards and backwards.

    By default cuDNN rounds their operands to TF32, with 10 bits of mantissa. A replay would not match what the agent acted on.
    """
    return nullcontext() if device.type == "cpu" else _tf32_off


def reseed(rng: np.random.Generator, seed: Any) -> None:
    """Seed a generator in place, so that all who hold it follow."""
    rng.bit_generator.state = np.random.PCG64(seed).state


def draw_seed(rng: np.random.Generator) -> int:
    """Return a seed for torch. All of a model's randomness flows from one NumPy generator, the same on every device."""
    return int(rng.integers(2**63))


@contextmanager
def global_torch_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generator inside the block, and restore it afterwards. Dropout can draw from no other."""
    on_cuda = device.type == "cuda"
    with torch.random.fork_rng([device] if on_cuda else []):
        generator = torch.cuda.default_generators[device.index] if on_cuda else torch.default_generator
        generator.manual_seed(seed)
        yield
