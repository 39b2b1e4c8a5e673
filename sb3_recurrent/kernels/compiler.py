"""How kernels are compiled: once, with a notice, and into a cache."""

import ast
import functools
import hashlib
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from sb3_recurrent.kernels.numba_patches import call_by_address, patched_numba

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

# Fused multiply-add is the only fast-math flag: the others would swallow NaN or reorder the rounding in `exp`.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}
_MODULES = {f"{__package__}.{path.stem}": path for path in Path(__file__).parent.glob("*.py")}

VECTOR = numba.float32[::1]
MATRIX = numba.float32[:, ::1]
STRIDED = numba.float32[:, :]
BLOCKS = numba.float32[:, :, ::1]
INDICES = numba.int64[::1]
PACKING = (INDICES, INDICES, INDICES)


@functools.cache
def _source_digest(path: Path) -> str:
    """Return a digest of a file and of the kernel modules that it imports, directly or not.

    numba notices a change to a function's own file only, and would keep what it took from another file.
    """
    source, imported = path.read_bytes(), set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom):
            imported |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    digests = [_source_digest(_MODULES[name]) for name in sorted(_MODULES) if name in imported]
    return hashlib.sha256(source + "".join(digests).encode()).hexdigest()[:8]


def cached(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Apply a numba decorator with its cache, which lies beside the source or else in the user's cache folder."""
    with patched_numba():
        try:
            function.__qualname__ += f"_{_source_digest(Path(function.__code__.co_filename))}"
            return decorator(cache=True)(function)
        except (RuntimeError, OSError):  # Nowhere to write: compile in every process.
            return decorator(cache=False)(function)


def compiled(*argument_types: Any, reorder_sums: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Compile a function now, for these argument types alone. A loop that sums needs `reorder_sums` to be vectorised."""
    options = _OPTIONS | ({"fastmath": {"contract", "reassoc"}} if reorder_sums else {})

    def decorate(function: Callable[..., Any]) -> Any:
        with global_compiler_lock:
            kernel = cached(lambda cache: numba.njit(argument_types, cache=cache, **options), function)
            call_by_address(kernel)
        return kernel

    return decorate


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a small function into its callers."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


class _Announcer(event.Listener):
    message = "sb3_recurrent: compiling kernels for this processor. It takes some seconds, and the result is cached.\n"

    def on_start(self, _: event.Event) -> None:
        sys.stderr.write(self.message)
        self.message = ""

    def on_end(self, _: event.Event) -> None:
        pass


class _Refuser(event.Listener):
    def __init__(self) -> None:
        self._thread = threading.current_thread()  # numba's listeners hear all threads.

    def on_start(self, _: event.Event) -> None:
        if threading.current_thread() is self._thread:
            raise ImportError("the kernel is not in the cache")

    def on_end(self, _: event.Event) -> None:
        pass


_announcer = _Announcer()


def refuse_compiling() -> AbstractContextManager[Any]:
    """Raise an error if anything inside has to be compiled rather than read from the cache."""
    return event.install_listener("numba:compile", _Refuser())


def announce_compiling() -> AbstractContextManager[Any]:
    """Print one line in a process, if anything inside has to be compiled rather than read from the cache."""
    return event.install_listener("numba:compile", _announcer)
