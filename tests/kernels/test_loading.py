"""A kernel that does not load leaves its work to torch."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from sb3_recurrent import kernels
from tests.scripted import small_model


@pytest.fixture
def forget_loaded_kernels(monkeypatch):
    def forget():
        kernels.load_compiled.cache_clear()
        monkeypatch.setattr(kernels, "LOADED", {})

    yield forget
    kernels.load_compiled.cache_clear()


def trained_weights():
    return torch.from_numpy(small_model(device="cpu", n_epochs=2).learn(1).policy.parameters_to_vector())


@pytest.mark.parametrize("name", ["lstm", "dense", "categorical", "inputs", "adam"])
def test_training_goes_on_with_one_warning(name, forget_loaded_kernels, monkeypatch):
    def import_module(path, real=importlib.import_module):
        if path == f"sb3_recurrent.kernels.{name}":
            raise RuntimeError("LLVM ran out of registers")
        return real(path)

    expected = trained_weights()
    forget_loaded_kernels()
    monkeypatch.setattr(kernels, "importlib", SimpleNamespace(import_module=import_module))
    with pytest.warns(UserWarning, match=f"`{name}` did not load: LLVM ran out of registers") as caught:
        actual = trained_weights()
    assert sum("did not load" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
