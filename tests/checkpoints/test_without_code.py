import base64
import io
import os
import pickle
import zipfile
from collections import OrderedDict, deque
from functools import cached_property, partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from stable_baselines3.common.utils import ConstantSchedule, LinearSchedule
from torch import nn

from sb3_recurrent import Agent, RecurrentPPO, RecurrentRolloutBuffer, StepSchedule, WindowExtractor, export_onnx
from sb3_recurrent.checkpoints import attributes
from sb3_recurrent.checkpoints.other_files import load_other_model, read_pickle_file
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


class OwnAdam(torch.optim.Adam):
    pass


@pytest.fixture(scope="module")
def good():
    return saved(make_model().learn(16))


@pytest.mark.parametrize("parts", BUILT_IN)
def test_built_in_parts_open_without_unpickling_and_resume_exactly(parts, monkeypatch):
    observation_space, action_space, kwargs = BUILT_IN[parts]
    model, twin = (make_model(Noise(observation_space, action_space), **kwargs).learn(16) for _ in range(2))
    monkeypatch.delattr(attributes, "Unpickler")
    monkeypatch.delattr(attributes, "read_pickle")
    loaded = RecurrentPPO.load(saved(twin), twin.env, "cpu", force_reset=False)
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
    assert repr(RecurrentPPO.load(saved(model)).extra) == repr(value)


def test_a_function_in_policy_kwargs_is_refused_with_the_ways_out():
    model = make_model(policy_kwargs={"activation_fn": lambda: nn.ELU()})
    with pytest.raises(ValueError, match=r"function `.*<lambda>`.*`allow_code=True`.*custom_objects=\{'policy_kwargs'"):
        RecurrentPPO.load(saved(model))
    for way_out in {"allow_code": True}, {"custom_objects": {"policy_kwargs": model.policy_kwargs}}:
        np.testing.assert_array_equal(play(RecurrentPPO.load(saved(model), **way_out)), play(model))


@pytest.mark.parametrize("algorithm", [RecurrentPPO, sb3_contrib.RecurrentPPO])
def test_a_scripts_own_parts_are_found_by_name(algorithm, monkeypatch):
    class Doubled(FlattenExtractor):
        def forward(self, observations):
            return 2 * observations

    options = {"features_extractor_class": Doubled, "activation_fn": partial(nn.LeakyReLU, 0.3), "optimizer_class": OwnAdam}
    original = make_model(algorithm=algorithm, policy_kwargs=options).learn(16)
    stream = saved(original)
    monkeypatch.delattr(attributes, "Unpickler")
    model = RecurrentPPO.load(stream, Noise())
    np.testing.assert_allclose(play(model), play(original), atol=1e-5)
    assert type(model.learn(8, reset_num_timesteps=False).policy.optimizer) is OwnAdam


def test_a_function_as_schedule_trains_on_from_its_table_and_is_saved_again():
    def rate(left):
        return 1e-2 * left**2 if left > 0.3 else 1e-4

    model = RecurrentPPO.load(saved(make_model(learning_rate=rate, clip_range=lambda left: 0.1 + 0.2 * left)), make_env())
    for left in 1.0, 0.61803, 0.301, 0.3, 0.0:
        assert (model.lr_schedule(left), model.clip_range(left)) == pytest.approx((rate(left), 0.1 + 0.2 * left), rel=1e-5)
    assert model.learn(16).policy.optimizer.param_groups[0]["lr"] == 1e-4
    assert RecurrentPPO.load(saved(model)).clip_range(0.5) == pytest.approx(0.2)
    assert RecurrentPPO.load(saved(model), allow_code=True).lr_schedule(0.61803) == rate(0.61803)


def test_a_schedule_with_a_state_gets_no_table_and_saving_does_not_advance_it():
    class Decaying:
        rate = 0.01

        def __call__(self, left):
            self.rate *= 0.999
            return self.rate

    model = make_model(learning_rate=Decaying())
    rate, stream = model.learning_rate.rate, saved(model)
    assert model.learning_rate.rate == rate
    with pytest.raises(ValueError, match=r"`learning_rate` holds .*Decaying.*allow_code=True"):
        RecurrentPPO.load(stream, make_env()).learn(16)


def test_what_only_training_needs_is_refused_only_then_and_is_never_lost():
    peer = make_model(algorithm=sb3_contrib.RecurrentPPO, learning_rate=lambda left: 0.5 * left)
    peer.bonus = lambda: 7
    model = RecurrentPPO.load(saved(peer), make_env())
    np.testing.assert_allclose(play(model), play(peer), atol=1e-5)
    with pytest.raises(ValueError, match=r"`learning_rate` holds the function.*allow_code=True"):
        model.learn(16)
    assert model.num_timesteps == 0
    with pytest.raises(ValueError, match="`bonus` holds the function"):
        model.bonus()
    trusted = RecurrentPPO.load(saved(model), allow_code=True)
    assert (trusted.lr_schedule(0.5), trusted.bonus()) == (0.25, 7)
    model.learning_rate = 0.125
    assert model.learn(16).policy.optimizer.param_groups[0]["lr"] == 0.125


def test_an_included_environment_is_refused_only_if_training_has_no_other():
    model = RecurrentPPO.load(saved(make_model(), include=["env"]))
    with pytest.raises(ValueError, match=r"no environment.*`env` holds .*DummyVecEnv.*allow_code=True"):
        model.learn(16)
    assert RecurrentPPO.load(saved(model, include=["env"]), allow_code=True).env.num_envs == 2
    model.set_env(make_env())
    assert model.learn(16).num_timesteps == 16


def test_a_pickle_runs_only_when_allowed(good, tmp_path):
    trace = tmp_path / "trace"
    entry = {":serialized:": base64.b64encode(pickle.dumps(MakesFolder(trace))).decode()}
    for extra in entry, entry | {":plain:": {"class": ["os.mkdir"]}}, entry | {":plain:": {"mkdir": [str(trace)]}}:
        with pytest.raises(ValueError, match=r"`policy_kwargs` holds `\w+\.mkdir`"):
            RecurrentPPO.load(with_entries(good, policy_kwargs=extra))
    RecurrentPPO.load(with_entries(good, ep_info_buffer=entry, lr_schedule=entry, extra=entry), make_env()).learn(16)
    with pytest.raises(TypeError, match="Did you mean `allow_code`"):
        RecurrentPPO.load(with_entries(good, extra=entry), alow_code=False)
    (pickle_file := tmp_path / "statistics.pkl").write_bytes(pickle.dumps(MakesFolder(trace)))
    torch.save({"data": {}, "state_dict": MakesFolder(trace)}, policy_file := tmp_path / "policy.pt")
    weights, model = with_tensors(good, "policy.pth", {"weight": MakesFolder(trace)}), make_model()
    for read, file in [
        (RecurrentPPO.load, weights),
        (model.set_parameters, weights),
        (partial(load_other_model, sb3_contrib.RecurrentPPO), with_entries(good, policy_class=entry)),
        (type(model.policy).load, policy_file),
        (partial(Agent, model), pickle_file),
        (partial(export_onnx, model, tmp_path / "agent.onnx"), pickle_file),
    ]:
        with pytest.raises(ValueError, match=r"mkdir.*`allow_code=True`"):
            read(file)
    assert not trace.exists()
    RecurrentPPO.load(with_entries(good, extra=entry), allow_code=True)
    assert trace.exists()


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_other_algorithms_files_open_without_unpickling(algorithm, tmp_path, monkeypatch):
    options = {"n_steps": 8, "batch_size": 8} if algorithm is PPO else {"buffer_size": 20, "learning_starts": 20}
    env = make_env(action_space=TORQUE)
    original = algorithm("MlpPolicy", env, policy_kwargs={"net_arch": [4]}, device="cpu", **options).learn(16)
    stream, obs = saved(original), np.ones(3)
    monkeypatch.delattr(cloudpickle, "loads")
    model = load_other_model(algorithm, stream, env, "cpu")
    np.testing.assert_array_equal(model.predict(obs, deterministic=True)[0], original.predict(obs, deterministic=True)[0])
    assert model.learn(16, reset_num_timesteps=False).num_timesteps == 32
    if algorithm is SAC:
        original.save_replay_buffer(tmp_path / "buffer.pkl")
        buffer = read_pickle_file(tmp_path / "buffer.pkl")
        np.testing.assert_array_equal(buffer.observations, original.replay_buffer.observations)
        assert buffer.sample(2).actions.shape == (2, 2)


@pytest.mark.parametrize(
    "name",
    ["predict", "_setup_model", "load", "logger", "_position", "__class__", "env", "_logger", "_rng", "_optimizer_names"],
)
def test_data_cannot_replace_the_models_own_parts(good, name):
    with pytest.raises(ValueError, match=f"replace the model's own `{name}`"):
        RecurrentPPO.load(with_entries(good, **{name: "text"}))


class WithDefaults(RecurrentPPO):
    loss_class = nn.MSELoss

    @cached_property
    def bonuses(self):
        return []


def test_a_subclass_keeps_its_cached_values_and_the_defaults_that_it_changed():
    model = WithDefaults.load(saved(make_model()))
    model.loss_class = nn.L1Loss
    model.bonuses.append(3)
    loaded = WithDefaults.load(saved(model))
    assert (loaded.loss_class, loaded.bonuses) == (nn.L1Loss, [3])


def test_tensors_go_only_where_the_class_says(good):
    with pytest.raises(TypeError, match=r"Unknown saved tensor `policy\.value_net\.bias`"):
        RecurrentPPO.load(with_tensors(good, "pytorch_variables.pth", {"policy.value_net.bias": torch.ones(1)}))
    with pytest.raises(ValueError, match="has the state dicts"):
        RecurrentPPO.load(with_tensors(good, "policy.value_net.pth", {}))


def test_the_file_does_not_choose_where_learn_writes(good, tmp_path):
    stream = with_entries(good, tensorboard_log=str(tmp_path))
    model = RecurrentPPO.load(stream, make_env())
    assert RecurrentPPO.load(saved(model), allow_code=True).tensorboard_log == str(tmp_path)
    with pytest.warns(UserWarning, match="pass `tensorboard_log` to `load`"):
        model.learn(16)
    assert not list(tmp_path.iterdir())
    assert RecurrentPPO.load(stream, tensorboard_log="ours").tensorboard_log == "ours"
    (tmp_path / "run_1").mkdir()
    (tmp_path / "run_1" / "events.out.tfevents.1").touch()  # The user has logged here, as when a script resumes.
    assert RecurrentPPO.load(stream).tensorboard_log == str(tmp_path)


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
            RecurrentPPO.load(zipped(members | changes, zipfile.ZIP_DEFLATED))
    with pytest.raises(ValueError, match="only stored and deflated"):
        RecurrentPPO.load(zipped(members, zipfile.ZIP_BZIP2))
    assert RecurrentPPO.load(zipped(members | {"padding": bytes(3 * 2**20)}), allow_code=True).num_timesteps == 16


def test_limits_on_nesting(good):
    members, nested, wide = members_of(good), [], []
    for _ in range(120):
        nested = [nested]
    for _ in range(40):
        wide = [wide, wide]
    for stream, message in [
        (with_entries(good, extra=nested), "`data` is nested more than 100"),
        (zipped(members | {"data": "[" * 100_000}), "`data` is nested more than 100"),
        (with_tensors(good, "policy.optimizer.pth", {"state": nested}), "a pickle is nested"),
        (with_tensors(good, "policy.optimizer.pth", {"state": wide}), "more than 1,000,000 values"),
    ]:
        with pytest.raises(ValueError, match=message):
            RecurrentPPO.load(stream)


def test_an_attribute_that_holds_itself_is_pickled():
    model = make_model()
    model.loop = []
    model.loop.append(model.loop)
    loaded = RecurrentPPO.load(saved(RecurrentPPO.load(saved(model))), allow_code=True)
    assert loaded.loop[0] is loaded.loop
