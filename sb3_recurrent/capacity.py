"""What the machine offers, and refusing settings that cannot fit in its memory before anything is allocated for them."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def require_capacity(n_bytes: int, device: torch.device, what: str, fix: str) -> None:
    """Raise an error if `what`, which needs `n_bytes`, is larger than all of the device's memory."""
    capacity = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_capacity()
    if n_bytes > capacity:
        place = "the GPU" if device.type == "cuda" else "this machine"
        raise ValueError(f"{what} would need {n_bytes / 2**30:,.1f} GiB, but {place} has {capacity / 2**30:,.1f} GiB. {fix}")


def host_capacity() -> int:
    """Return the least of the machine's memory, a container's limit, and what `ulimit -v` leaves to this process."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            limits.append(int(path.read_text()))
    if psutil.LINUX:
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space - process.memory_info().vms)
    return min(limits)


def count_cores() -> int:
    """Return how many cores this process may use, which on a cluster is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
