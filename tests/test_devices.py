"""The choice between CPU and GPU. The GPU is only claimed to exist: nothing here runs on one."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_recurrent.devices import faster_device

VECTOR, IMAGE = spaces.Box(-1, 1, (4,)), spaces.Box(0, 255, (3, 40, 40), np.uint8)
SMALL = [
    (VECTOR, None),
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
    (VECTOR, {"features_extractor_class": BaseFeaturesExtractor}),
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
