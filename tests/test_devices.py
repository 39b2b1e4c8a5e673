"""The choice between CPU and GPU. The GPU is only claimed to exist: test_cuda.py runs on a real one."""

import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_recurrent import DenseExtractor, RecurrentActorCriticPolicy, RecurrentPPO
from sb3_recurrent.algorithms.auto import auto_arguments, auto_setup
from sb3_recurrent.batches import as_tensors
from sb3_recurrent.devices import faster_device, recommend_cpu
from sb3_recurrent.memory import MEMORY_KINDS
from tests.scripted import Scripted, small_model


def own(kind):
    return type("Own", (kind,), {"__module__": __name__})


VECTOR, IMAGE = spaces.Box(-1, 1, (4,)), spaces.Box(0, 255, (3, 40, 40), np.uint8)
SMALL = [
    (VECTOR, None),
    (VECTOR, {"features_extractor_class": DenseExtractor}, RecurrentActorCriticPolicy),
    (spaces.Box(0, 255, (7, 7, 3), np.uint8), {"memory": "gru"}),
    (spaces.Tuple([VECTOR, spaces.Discrete(50)]), {"lstm_hidden_size": 512, "net_arch": {"pi": [256], "vf": []}}),
]
LARGE = [
    (IMAGE, {}),
    (spaces.Dict({"arm": spaces.Tuple([VECTOR, IMAGE])}), {}),
    (spaces.Box(0, 1, (4, 84, 84)), {"normalize_images": False}),
    (VECTOR, {"lstm_hidden_size": 2048}),
    (VECTOR, {"memory_kwargs": {"hidden_size": "2048"}}),
    (VECTOR, {"net_arch": [{"pi": [64], "vf": [np.int64(4096)]}]}),
    (VECTOR, {"features_extractor_class": DenseExtractor, "features_extractor_kwargs": {"features_dim": 4096}}),
    (VECTOR, {"features_extractor_class": own(FlattenExtractor)}),
    (VECTOR, {"memory": ["sums", own(MEMORY_KINDS["gru"])]}),
    (VECTOR, {}, own(RecurrentActorCriticPolicy)),
]


@pytest.fixture
def claimed_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


@pytest.mark.usefixtures("claimed_gpu")
def test_only_a_large_network_goes_to_the_gpu():
    assert [faster_device(*case) for case in SMALL + LARGE] == ["cpu"] * len(SMALL) + ["cuda"] * len(LARGE)


def test_without_a_gpu_everything_runs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert {faster_device(*case) for case in SMALL + LARGE} == {"cpu"}


@pytest.mark.usefixtures("claimed_gpu")
@pytest.mark.parametrize(
    ("space", "given", "device", "said"),
    [
        (VECTOR, {}, "cpu", "Training on cpu"),
        (IMAGE, {"device": "auto"}, "cuda", "Training on cuda"),
        (VECTOR, {"verbose": 0}, "cpu", ""),
        (VECTOR, {"device": "cuda:1"}, "cuda:1", ""),
    ],
)
def test_auto_takes_the_faster_device_and_says_which(space, given, device, said, capsys):
    env = Scripted(observation_space=space)
    assert auto_setup(env, None, None, given)["device"] == device
    assert capsys.readouterr().out.partition(",")[0] == said
    assert "device" not in auto_arguments(env, {})  # The command saves these, and may go on on another machine.


def test_auto_says_nothing_where_there_is_no_choice(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert auto_setup(Scripted(), None, None, {})["device"] == "cpu"
    assert not capsys.readouterr().out


def test_only_a_small_network_on_a_gpu_is_warned_of():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for device, space in ("cpu", VECTOR), ("cuda", IMAGE), ("mps", VECTOR):
            recommend_cpu(torch.device(device), space, {}, RecurrentActorCriticPolicy)
    (warning,) = caught
    assert "(mps)" in str(warning.message) and "device='cpu'" in str(warning.message)


@pytest.mark.usefixtures("claimed_gpu")
def test_the_plain_constructor_takes_the_gpu_with_a_warning(monkeypatch):
    monkeypatch.setattr(RecurrentPPO, "_setup_model", lambda self: None)
    with pytest.warns(UserWarning, match="faster on the CPU"):
        assert RecurrentPPO("MlpLstmPolicy", Scripted()).device.type == "cuda"


@pytest.mark.usefixtures("claimed_gpu")
def test_a_small_network_is_loaded_onto_the_cpu(tmp_path):
    small_model().save(tmp_path / "model")
    assert RecurrentPPO.load(tmp_path / "model").device.type == "cpu"


@pytest.mark.parametrize(("device", "dtype"), [("cuda", np.float64), ("mps", np.float32)])
def test_float64_is_rounded_only_for_apples_gpus(device, dtype, monkeypatch):
    monkeypatch.setattr(torch, "as_tensor", lambda array, device: array)
    tensors = as_tensors({"time": np.zeros(2), "count": np.zeros(2, np.int64)}, torch.device(device))
    assert (tensors["time"].dtype, tensors["count"].dtype) == (dtype, np.int64)
