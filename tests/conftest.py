import gc
import os
import pkgutil
import signal
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

from sb3_recurrent import checks, kernels

# Most tests take the default device, and compare exactly. So only `make test-cuda` lets them, and their children, see a GPU.
if "TEST_CUDA" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# The suite runs in one process for each core. Tests of threading ask for more themselves.
torch.set_num_threads(1)
# Imports and ONNX exports make millions of objects, and the default would spend a tenth of their time on collecting.
gc.set_threshold(50_000)
# A shell's background job ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection(session):
    """Let parallel workers share the compiling: they go through the kernels in opposite directions, and meet in the cache."""
    if worker := getattr(session.config, "workerinput", None):
        names = [module.name for module in pkgutil.iter_modules(kernels.__path__)]
        for name in sorted(names, reverse=int(worker["workerid"][2:]) % 2 == 1):
            kernels.load_compiled(name)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk through all that the libraries have defined.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))])
def device(request):
    """Each device, in true float32. cuDNN's default, TF32, keeps only 10 bits of each operand's mantissa."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if request.param == "cuda" else nullcontext():
        yield request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def advice_counts_as_a_warning(request, monkeypatch):
    """An "error" filter does not raise our advice. A test that is marked with one must fail on it all the same."""
    if any(mark.args[0].startswith("error") for mark in request.node.iter_markers("filterwarnings")):
        strict = SimpleNamespace(warn=warnings.warn, showwarning=lambda warning, *_: pytest.fail(str(warning)))
        monkeypatch.setattr(checks, "warnings", strict)
