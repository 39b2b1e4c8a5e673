"""Compiling and caching, most of which only a new process can show. `linear` has the kernel that compiles fastest."""

import ast
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from sb3_recurrent.kernels import compiler
from sb3_recurrent.kernels.compiler import compiled

ANNOUNCEMENT = "sb3_recurrent: compiling"
CHECK = """
import numpy as np
from tests.memory.oracle import assert_equals_plain, build

def check():
    lengths = np.array([5, 1, 3])
    run = lambda memories, *data: [(y,) for y in type(memories[0]).unroll_many(memories, *data, lengths)]
    assert_equals_plain([build("linear", 9, seed=seed) for seed in (0, 1)], lengths, run)

check()
check()
"""
SMALLEST_KERNELS = """
import numpy as np
import torch
from sb3_recurrent.kernels import load_compiled

torch.set_num_threads(2)
gather, matrix = load_compiled("arrays").gather, np.float32([[1], [2]])
jobs = [lambda row=row: gather(matrix, np.int64([row])).item() for row in (1, 0)]
assert load_compiled("threads").run_side_by_side(jobs) == [2, 1]
"""
PREDICT = """
import sys
import numpy as np
import torch
from tests.fast.networks import linear_layers_in_torch, unsettled_model

def predicts_in_torch():
    with linear_layers_in_torch() as calls:
        result = model.predict(np.ones(3), deterministic=True)
    torch.testing.assert_close(result, model.policy.predict(np.ones(3), deterministic=True))
    return bool(calls)

model = unsettled_model(memory="linear", critic="shared", actions="multi_binary")
"""
FORK = """
import multiprocessing
import torch
from sb3_recurrent.kernels.threads import run_side_by_side

def run_jobs():
    assert run_side_by_side([lambda: 1, lambda: 2]) == [1, 2]

torch.set_num_threads(2)
run_jobs()
child = multiprocessing.get_context("fork").Process(target=run_jobs, daemon=True)
child.start()
child.join(30)
assert child.exitcode == 0
"""


def stderr_of(script, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_a_processor_without_vector_extensions_compiles_once_and_aloud_and_never_to_predict(tmp_path):
    variables = {"NUMBA_CACHE_DIR": tmp_path, "NUMBA_CPU_NAME": "generic"}
    first = f"""{PREDICT}
assert predicts_in_torch()
print("predicted", file=sys.stderr)
{CHECK}
from sb3_recurrent.kernels import load_compiled
load_compiled("dense")  # As training does.
assert not predicts_in_torch()
"""
    before, after = stderr_of(first, **variables).split("predicted")
    assert (before.count(ANNOUNCEMENT), after.count(ANNOUNCEMENT)) == (0, 1)
    assert ANNOUNCEMENT not in stderr_of(f"{PREDICT}\nassert not predicts_in_torch()", **variables)


@pytest.mark.skipif(not hasattr(numba.config, "CACHE_LOCATOR_CLASSES"), reason="This numba always tries its other folders")
def test_kernels_work_with_nowhere_to_write_a_cache(tmp_path):
    # Not even the superuser can make a folder inside a file.
    (tmp_path / "file").touch()
    variables = {"NUMBA_CACHE_DIR": tmp_path / "file" / "cache", "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert stderr_of(SMALLEST_KERNELS, **variables).count(ANNOUNCEMENT) == 1


DAMAGES = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "zeros inside": lambda content: content[:100] + bytes(200) + content[300:],  # In machine code, this still unpickles.
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_rebuilt(pattern, damage, tmp_path, monkeypatch):
    def comes_from_the_cache():
        double = compiled(numba.int64)(lambda x: 2 * x)
        assert double(21) == 42
        return bool(double.stats.cache_hits)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [comes_from_the_cache(), comes_from_the_cache()] == [False, True]
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert [comes_from_the_cache(), comes_from_the_cache()] == [False, True]


CALLS = """
import numba
from sb3_recurrent.kernels.compiler import compiled

@compiled(numba.int64)
def doubled(x):
    return 2 * x

@compiled(numba.int64)
def checked(x):
    if x < 0:
        raise ValueError("negative")
    return x

@compiled(numba.int64)
def caller(x):
    return doubled(checked(x)) + 1
"""


def test_a_cached_caller_finds_a_callee_that_was_compiled_again(tmp_path, monkeypatch):
    (tmp_path / "calls.py").write_text(CALLS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    calls = importlib.import_module("calls")
    assert calls.caller(20) == 41
    with pytest.raises(ValueError, match="negative"):
        calls.caller(-1)
    (file,) = tmp_path.rglob("calls.doubled*.nbc")
    file.unlink()
    script = f"""
import sys
sys.path.append({str(tmp_path)!r})
from calls import caller, doubled
assert caller(20) == 41 and caller.stats.cache_hits and doubled.stats.cache_misses
"""
    stderr_of(script, NUMBA_CACHE_DIR=tmp_path)


def test_an_edit_outdates_the_modules_that_import_it_and_no_others(tmp_path, monkeypatch):
    def digests(first):
        sources = {"a": first, "b": "from k.a import x", "c": "from k import b", "d": "import a"}
        for name, source in sources.items():
            (tmp_path / name).write_text(source)
        monkeypatch.setattr(compiler, "_MODULES", {f"k.{name}": tmp_path / name for name in sources})
        compiler._source_digest.cache_clear()
        return [compiler._source_digest(tmp_path / name) for name in sources]

    assert [old != new for old, new in zip(digests("x = 1"), digests("x = 2"), strict=True)] == [True, True, True, False]


def test_kernels_import_each_other_only_in_ways_that_the_digest_follows():
    for path in compiler._MODULES.values():
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom) and "kernels" in ast.unparse(node):
                assert isinstance(node, ast.ImportFrom) and node in tree.body, path
            assert not (isinstance(node, ast.ImportFrom) and node.level), path


def test_without_the_compiler_torch_takes_over_with_one_warning():
    stderr = stderr_of(CHECK, NUMBA_DISABLE_JIT=1)
    assert stderr.count("numba is not usable: NUMBA_DISABLE_JIT is set") == 1
    assert ANNOUNCEMENT not in stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    assert "Traceback" not in stderr_of(FORK)
