"""Refusing settings that cannot fit in memory, before anything is allocated for them."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_capacity(n_bytes: int, device: torch.device, what: str, fix: str) -> None:
    capacity = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _host_capacity()
    if n_bytes > capacity:
        place = "the GPU" if device.type == "cuda" else "this machine"
        raise ValueError(f"{what} would need {n_bytes / 2**30:,.1f} GiB, but {place} has {capacity / 2**30:,.1f} GiB. {fix}")


def _host_capacity() -> float:
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):  # Windows has no `sysconf`.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(path.read_text()))
    return min(limits)
