"""This process's link to the other ranks of a `torchrun` launch."""

import atexit
import io
import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sb3_recurrent.checks import warn_user

T = TypeVar("T")
_LONGEST_SAVE = timedelta(minutes=2)


class Connection:
    """A process group of our own. It opens on first use, so a process that only loads and predicts waits for nobody."""

    def __init__(self) -> None:
        self._group: Any = None
        self._store: Any = None
        self._n_groups = self._n_collectives = 0
        self._saves: Counter[str] = Counter()
        """How often each file was saved since the last collective."""

    @property
    def size(self) -> int:
        # Cluster schedulers set `WORLD_SIZE` for independent jobs too.
        if "TORCHELASTIC_RUN_ID" not in os.environ or _runs_are_independent():
            return 1
        return int(os.environ.get("WORLD_SIZE", 1))

    @property
    def rank(self) -> int:
        return int(os.environ["RANK"]) if self.size > 1 else 0

    def own_device(self, device: torch.device) -> torch.device:
        """Return `device`, where a GPU without a number is the one with this rank's number on its machine."""
        if self.size == 1 or device.type != "cuda":
            return device
        index = int(os.environ["LOCAL_RANK"]) if device.index is None else device.index
        n_gpus = torch.cuda.device_count()
        if index >= n_gpus:
            raise ValueError(
                f"Each rank needs a GPU of its own, and this machine has {n_gpus}. "
                f"Start at most {n_gpus} with `--nproc-per-node`, or pass `device='cpu'`."
            )
        torch.cuda.set_device(index)
        return torch.device("cuda", index)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over the ranks, which is the same to the last bit on all of them."""
        self._run(dist.all_reduce, tensor)
        return tensor

    def broadcast(self, value: T) -> T:
        box = [value]
        self._run(dist.broadcast_object_list, box, src=0)
        return box[0] if self.rank else value

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        self._run(dist.all_gather_object, values, value)
        return values

    def write_once(self, path: Any, write: Callable[[], None]) -> None:
        """Call `write` on rank 0 only, and keep nobody waiting. A file in memory is each rank's own."""
        if self.rank == 0 or isinstance(path, io.BytesIO):
            write()
        if self.size > 1 and isinstance(path, str | os.PathLike) and self._has_store():
            self._saves[_file_name(path)] += 1
            if self.rank == 0:
                self._store.set(self._saved_key(path), "")

    def wait_until_written(self, path: Any) -> None:
        """Wait until rank 0 has written a file that this rank skipped saving. A script may load what it has just saved."""
        if self.rank and isinstance(path, str | os.PathLike) and self._saves[_file_name(path)]:
            try:
                self._store.wait([self._saved_key(path)], _LONGEST_SAVE)
            except dist.DistError:
                warn_user(
                    f"Only rank 0 saves, and rank {self.rank} has waited in vain for it to write {path}. "
                    "Give every rank the same path, for instance with `distributed.share(path)`."
                )

    def close(self) -> None:
        """Close the process group.

        Any rank that waits for this one then fails at once. The next collective opens a new group.
        """
        group, self._group, self._n_collectives = self._group, None, 0
        self._saves.clear()
        if group is not None:
            group.abort()  # NCCL's orderly shutdown waits for the other ranks, which may be waiting for this one.
            with suppress(ValueError):  # The script may have destroyed every group.
                dist.destroy_process_group(group)

    def _run(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if self._group is None:
            self._open()
        self._n_collectives += 1
        self._saves.clear()
        try:
            collective(*args, group=self._group, **kwargs)
            return
        except RuntimeError as error:
            cause = str(error)  # Its traceback would keep the group's sockets open, and other ranks waiting on them.
        self.close()
        raise RuntimeError(f"Rank {self.rank} lost contact with another rank. Look for that rank's own error. ({cause})")

    def _open(self) -> None:
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        if self._store is None:
            self._open_store()
        if not dist.is_initialized():
            dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.size)
            atexit.register(self._shut_down)
        self._group = dist.new_group(backend=backend)
        self._n_groups += 1

    def _open_store(self) -> None:
        # The store outlives a run that `torchrun --max-restarts` starts again.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self._store = dist.PrefixStore(f"sb3_recurrent/{attempt}", next(dist.rendezvous("env://"))[0])

    def _has_store(self) -> bool:
        """Return whether the store is open, after opening it if `torchrun` keeps it.

        It does by default, and then opening waits for no other rank.
        """
        if self._store is None and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            self._open_store()
        return self._store is not None

    def _shut_down(self) -> None:
        self.close()
        if dist.is_initialized():
            dist.destroy_process_group()

    def _saved_key(self, path: str | os.PathLike) -> str:
        name = _file_name(path)
        return f"saved/{self._n_groups}/{self._n_collectives}/{self._saves[name]}/{name}"


def _runs_are_independent() -> bool:
    value = os.environ.get("SB3_RECURRENT_INDEPENDENT") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"Set SB3_RECURRENT_INDEPENDENT to 1 (a model for each process) or 0 (one for all), got {value!r}.")
    return value == "1"


def _file_name(path: str | os.PathLike) -> str:
    return os.path.normpath(path).removesuffix(".zip")


connection = Connection()
