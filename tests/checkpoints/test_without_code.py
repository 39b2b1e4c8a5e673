import base64
import io
import os
import pickle
import zipfile
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule
from torch import nn

from sb3_recurrent import RecurrentPPO, RecurrentRolloutBuffer, StepSchedule, WindowExtractor
from sb3_recurrent.checkpoints import attributes
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.pickles import limits
from tests.checkpoints.helpers import (
    CHOICE,
    IMAGE,
    TORQUE,
    VECTOR,
    Noise,
    assert_same_parameters,
    make_env,
    make_model,
    members_of,
    play,
    saved,
    with_entries,
    with_tensors,
    zipped,
)

NESTED = spaces.Dict(
    [
        ("z", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])),
        ("a", spaces.Dict(x=spaces.Box(-np.inf, np.inf, (2,), np.float64), y=spaces.Discrete(2))),
    ]
)
BUILT_IN = {
    **{name: (VECTOR, CHOICE, {"policy_kwargs": {"memory": kind}}) for name, kind in MEMORY_KINDS.items()},
    "nested": (NESTED, spaces.MultiDiscrete([2, 3]), {"policy": "MultiInputLstmPolicy"}),
    "cnn": (
        IMAGE,
        spaces.MultiBinary(2),
        {"policy_kwargs": {"features_extractor_class": NatureCNN, "features_extractor_kwargs": {"features_dim": 4}}},
    ),
    "window": (spaces.Box(-1, 1, (4, 2)), CHOICE, {"policy_kwargs": {"features_extractor_class": WindowExtractor}}),
    "schedules": (
        VECTOR,
        TORQUE,
        {
            "learning_rate": LinearSchedule(1e-3, 1e-4, 0.5),
            "clip_range": ConstantSchedule(0.1),
            "ent_coef": "lin_0.01",
            "action_std": StepSchedule(0.6, 0.1, 0.25, 0.4),
            "rollout_buffer_class": RecurrentRolloutBuffer,
        },
    ),
    "rmsprop": (VECTOR, CHOICE, {"policy_kwargs": {"optimizer_class": RMSpropTFLike, "activation_fn": nn.GELU}}),
    "adamw": (
        VECTOR,
        TORQUE,
        {
            "policy": "MlpLnLstmPolicy",
            "use_sde": True,
            "policy_kwargs": {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"betas": (0.8, 0.9)}},
        },
    ),
}


class MakesFolder:
    """Unpickling it leaves a harmless trace."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class OwnExtractor(FlattenExtractor):
    pass


@pytest.fixture(scope="module")
def good():
    return saved(make_model().learn(16))


@pytest.mark.parametrize("parts", BUILT_IN)
def test_built_in_parts_open_without_unpickling_and_resume_exactly(parts, monkeypatch):
    observation_space, action_space, kwargs = BUILT_IN[parts]
    model, twin = (make_model(Noise(observation_space, action_space), **kwargs).learn(16) for _ in range(2))
    monkeypatch.delattr(attributes, "Unpickler")
    loaded = RecurrentPPO.load(saved(twin), twin.env, "cpu", force_reset=False, allow_code=False)
    assert repr((loaded.observation_space, loaded.action_space)) == repr((observation_space, action_space))
    assert (loaded.policy_class, loaded.policy_kwargs) == (model.policy_class, model.policy_kwargs)
    np.testing.assert_array_equal(play(loaded), play(model))
    assert_same_parameters(loaded.learn(16, reset_num_timesteps=False), model.learn(16, reset_num_timesteps=False))


@pytest.mark.parametrize(
    "value",
    [
        (1, [2.5, (None,)]),
        {1: "a", (2, 3): {4}},
        {":serialized:": "only text"},
        OrderedDict(b=1, a=float("inf")),
        deque([{"r": np.float32(1)}], maxlen=3),
        np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3)),
        np.float64(0.1),
        np.zeros((0, 2), bool),
        Path("a/b"),
        spaces.Box(0, 1, ()),
        spaces.MultiBinary([2, 3]),
        spaces.MultiDiscrete([2, 3], start=[1, 0]),
    ],
    ids=repr,
)
def test_plain_values_come_back_as_they_were(value):
    model = make_model()
    model.extra = value
    assert repr(RecurrentPPO.load(saved(model), allow_code=False).extra) == repr(value)


def test_anything_else_is_named_and_can_be_supplied():
    model = make_model(learning_rate=lambda _: 0.1, policy_kwargs={"features_extractor_class": OwnExtractor})
    with pytest.raises(ValueError, match=r"custom_objects=\{'policy_kwargs': \.\.\., 'learning_rate': \.\.\.\}"):
        RecurrentPPO.load(saved(model), allow_code=False)
    supplied = {"learning_rate": 0.1, "policy_kwargs": model.policy_kwargs}
    assert_same_parameters(RecurrentPPO.load(saved(model), custom_objects=supplied, allow_code=False), model)


def test_sb3_contribs_file_opens_once_its_pickles_are_supplied():
    peer = make_model(algorithm=sb3_contrib.RecurrentPPO).learn(16)
    with pytest.raises(ValueError, match="`policy_class`, `observation_space`, `action_space`, `clip_range` would run"):
        RecurrentPPO.load(saved(peer), allow_code=False)
    supplied = {"policy_class": "MlpLstmPolicy", "observation_space": VECTOR, "action_space": CHOICE, "clip_range": 0.2}
    model = RecurrentPPO.load(saved(peer), Noise(), custom_objects=supplied, allow_code=False)
    np.testing.assert_allclose(play(model), play(peer), atol=1e-5)
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 24


def test_a_pickle_runs_only_when_allowed(good, tmp_path):
    trace = tmp_path / "trace"
    entry = {":serialized:": base64.b64encode(pickle.dumps(MakesFolder(trace))).decode()}
    for extra in entry, entry | {":plain:": {"class": ["os.mkdir"]}}, entry | {":plain:": {"mkdir": [str(trace)]}}:
        with pytest.raises(ValueError, match="`extra` would run code"):
            RecurrentPPO.load(with_entries(good, extra=extra), allow_code=False)
    RecurrentPPO.load(with_entries(good, ep_info_buffer=entry, lr_schedule=entry), allow_code=False)
    with pytest.raises(TypeError, match="Did you mean `allow_code`"):
        RecurrentPPO.load(with_entries(good, extra=entry), alow_code=False)
    with pytest.raises(ValueError, match="only tensors are allowed"):
        RecurrentPPO.load(with_tensors(good, "policy.pth", {"weight": MakesFolder(trace)}), allow_code=False)
    assert not trace.exists()
    RecurrentPPO.load(with_entries(good, extra=entry))
    assert trace.exists()


@pytest.mark.parametrize("name", ["predict", "_setup_model", "load", "logger", "_position", "__class__", "env", "_logger"])
def test_data_cannot_replace_the_models_own_parts(good, name):
    with pytest.raises(ValueError, match=f"replace the model's own `{name}`"):
        RecurrentPPO.load(with_entries(good, **{name: "text"}), allow_code=False)


def test_tensors_go_only_where_the_class_says(good):
    with pytest.raises(TypeError, match=r"Unknown saved tensor `policy\.value_net\.bias`"):
        RecurrentPPO.load(with_tensors(good, "pytorch_variables.pth", {"policy.value_net.bias": torch.ones(1)}))
    with pytest.raises(ValueError, match="has the state dicts"):
        RecurrentPPO.load(with_tensors(good, "policy.value_net.pth", {}), allow_code=False)


def test_the_file_does_not_choose_where_learn_writes(good, tmp_path):
    stream = with_entries(good, tensorboard_log=str(tmp_path / "theirs"))
    RecurrentPPO.load(stream, make_env(), allow_code=False).learn(16)
    assert not list(tmp_path.iterdir())
    assert RecurrentPPO.load(stream, allow_code=False, tensorboard_log="ours").tensorboard_log == "ours"
    assert RecurrentPPO.load(stream).tensorboard_log == str(tmp_path / "theirs")


def test_limits_on_size(good, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 2 * 2**20)
    monkeypatch.setattr(limits, "MAX_DATA_BYTES", 2**20)
    members = members_of(good)
    large = members_of(with_tensors(good, "policy.pth", {"weight": torch.zeros(2**20)}))["policy.pth"]
    deflated = zipped(members_of(io.BytesIO(large)), zipfile.ZIP_DEFLATED).getvalue()
    for changes, message in [
        ({"padding": bytes(3 * 2**20)}, "the zip would unpack to 3 MiB, and 2 MiB are allowed"),
        ({"data": members["data"] + b" " * 2**20}, "`data` would unpack"),
        ({"policy.pth": deflated}, "its tensors would unpack to 4 MiB"),
    ]:
        with pytest.raises(ValueError, match=message):
            RecurrentPPO.load(zipped(members | changes, zipfile.ZIP_DEFLATED), allow_code=False)
    with pytest.raises(ValueError, match="only stored and deflated"):
        RecurrentPPO.load(zipped(members, zipfile.ZIP_BZIP2), allow_code=False)
    assert RecurrentPPO.load(zipped(members | {"padding": bytes(3 * 2**20)})).num_timesteps == 16


def test_limits_on_nesting(good):
    members, nested, wide = members_of(good), [], []
    for _ in range(120):
        nested = [nested]
    for _ in range(40):
        wide = [wide, wide]
    for stream, message in [
        (with_entries(good, extra=nested), "`data` is nested more than 100"),
        (zipped(members | {"data": "[" * 100_000}), "`data` is nested more than 100"),
        (with_tensors(good, "policy.optimizer.pth", {"state": nested}), r"`policy\.optimizer` is nested"),
        (with_tensors(good, "policy.optimizer.pth", {"state": wide}), "more than 1,000,000 values"),
    ]:
        with pytest.raises(ValueError, match=message):
            RecurrentPPO.load(stream, allow_code=False)


def test_an_attribute_that_holds_itself_is_pickled():
    model = make_model()
    model.loop = []
    model.loop.append(model.loop)
    loaded = RecurrentPPO.load(saved(model))
    assert loaded.loop[0] is loaded.loop
