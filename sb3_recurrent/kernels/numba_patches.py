"""Changes to numba, which hold only while our kernels are compiled or loaded."""

import copy
import functools
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import boxing, caching, imputils, pythonapi
from numba.core.compiler_lock import global_compiler_lock

_DIGEST_SIZE = hashlib.sha256().digest_size


def _box_array(array_type: Any, value: Any, boxer: Any) -> Any:
    """Generate the code that hands an array to Python, with its class as a constant.

    numba unpickles the class in Python code at every return. A signal that came while the kernel ran would be handled there,
    and numba would turn the handler's exception, such as `KeyboardInterrupt`, into a `SystemError`.
    """
    array_class = boxer.env_manager.read_const(boxer.env_manager.add_const(np.ndarray))
    with patch.object(boxer.pyapi, "unserialize", lambda _: array_class):
        return boxing.box_array(array_type, value, boxer)


class _CheckedCacheFile(caching.IndexDataCacheFile):
    """A cache in which a damaged file counts as missing, so that it is written again.

    Damaged machine code may unpickle and then crash the process, so each file ends with a digest, which pickle ignores.
    """

    def _dump(self, obj: Any) -> bytes:
        data = super()._dump(obj)
        return data + hashlib.sha256(data).digest()

    def _load_data(self, name: str) -> Any:
        content = Path(self._data_path(name)).read_bytes()
        data, digest = content[:-_DIGEST_SIZE], content[-_DIGEST_SIZE:]
        return super()._load_data(name) if hashlib.sha256(data).digest() == digest else None

    def _load_index(self) -> dict[Any, str]:
        try:
            return super()._load_index()
        except Exception:  # Unpickling garbage can raise anything.
            return {}


@contextmanager
def patched_numba() -> Iterator[None]:
    """Apply the changes. The lock keeps other threads from compiling meanwhile."""
    with (
        global_compiler_lock,
        patch.dict(pythonapi._boxers.functions, {numba.types.Array: _box_array}),
        patch.object(caching, "IndexDataCacheFile", _CheckedCacheFile),
    ):
        yield


def call_by_address(kernel: Any) -> None:
    """Make other kernels call this one's machine code. numba would copy its LLVM code into each, and compile it again there,
    which makes the first start a third longer.

    numba's own name for the code differs between processes, so a cached caller might not find it. This one does not, and
    is known before any caller is loaded, since a caller's module imports this kernel's.
    """
    if kernel.py_func.__closure__:  # Closures share a name.
        return
    (result,) = kernel.overloads.values()
    callee = copy.copy(result.fndesc)
    callee.mangled_name = f"{callee.modname}.{callee.qualname}{callee.argtypes}"
    binding.add_symbol(callee.mangled_name, result.library.get_pointer_to_function(result.fndesc.mangled_name))

    @functools.cache
    def can_fail() -> bool:
        code = str(result.library._get_module_for_linking().get_function(result.fndesc.mangled_name))
        return set(re.findall(r"\bret i32 (\S+)", code)) != {"0"}

    def call(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        if can_fail() or isinstance(callee.restype, numba.types.Optional):
            return imputils.user_function(callee, ())(context, builder, signature, arguments)
        # Without a way out for errors, numba need not count the references to a view that is made for this call.
        function = context.declare_function(builder.module, callee)
        return context.call_conv.call_function(builder, function, callee.restype, callee.argtypes, arguments)[1]

    kernel.targetctx.remove_user_function(result.entry_point)
    kernel.targetctx.insert_func_defn([(call, result.entry_point, callee.argtypes)])
