import pytest


@pytest.fixture
def without_kernels(monkeypatch):
    """As on a machine where numba cannot run."""
    for module in "stacked", "attention":
        monkeypatch.setattr(f"sb3_recurrent.memory.{module}.load_compiled", lambda name: None)


@pytest.fixture(params=["kernel", "torch"])
def each_backend(request):
    if request.param == "torch":
        request.getfixturevalue("without_kernels")
