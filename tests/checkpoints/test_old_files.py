"""Files from other versions of Python and of the libraries. `data/make_contrib_files.py` says how the real ones were made."""

import base64
import json
import sys
import types
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import sb3_contrib
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_recurrent import Agent, RecurrentPPO
from sb3_recurrent.checkpoints.other_files import read_statistics
from tests.checkpoints.helpers import (
    assert_same_parameters,
    make_env,
    make_model,
    members_of,
    play,
    saved,
    with_entries,
    zipped,
)

OLD = Path(__file__).with_name("data") / "contrib"
either_way = pytest.mark.parametrize("allow_code", [True, False])
each_release = pytest.mark.parametrize("release", ["sb3_1.8", "sb3_2.3"])


def from_python(version, stream):
    return zipped(members_of(stream) | {"system_info.txt": f"- Python: {version}\n"})


def pickled(value):
    return {":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()}


@each_release
@pytest.mark.parametrize("name", ["normalized", "mixed"])
@either_way
def test_an_old_zip_predicts_as_it_did_and_trains_on(release, name, allow_code, monkeypatch):
    monkeypatch.setitem(sys.modules, "gym", None)
    model = RecurrentPPO.load(OLD / release / name, device="cpu", allow_code=allow_code)
    agent = Agent(model, OLD / release / "normalized.pkl" if name == "normalized" else None, allow_code=allow_code)
    for index, step in enumerate(json.loads((OLD / release / f"{name}.json").read_text())):
        obs = {key: np.array(part) for key, part in step["obs"].items()} if name == "mixed" else np.float32(step["obs"])
        np.testing.assert_allclose(agent.act(obs, episode_start=index % 4 == 0), step["action"], atol=1e-4)
        np.testing.assert_allclose(agent.state, step["state"], atol=1e-5)

    env = make_env(model.observation_space, model.action_space, n_envs=1)
    model.set_env(VecNormalize(env) if name == "normalized" else env)
    model.learning_rate = 1e-3
    model.learn(8, reset_num_timesteps=False)
    assert {float(state["step"]) for state in model.policy.optimizer.state.values()} == {3}
    again = RecurrentPPO.load(saved(model), device="cpu", allow_code=False)
    assert_same_parameters(again, model)


@each_release
def test_sb3s_own_schedules_are_rebuilt_and_a_users_must_be_supplied_to_train(release):
    model = RecurrentPPO.load(OLD / release / "normalized")
    assert [model.lr_schedule(left) for left in (1, 0.75, 0.2)] == pytest.approx([1e-2, 5.5e-3, 1e-3])
    assert model.clip_range(0.5) == 0.3
    model = RecurrentPPO.load(OLD / release / "mixed")
    assert model.clip_range_vf(0.5) == 0.5
    with pytest.raises(ValueError, match="`learning_rate` holds the function"):
        model.learn(8)
    assert RecurrentPPO.load(OLD / release / "mixed", learning_rate=0.125).lr_schedule(0.5) == 0.125


def test_gyms_spaces_become_gymnasiums_with_their_keys_in_order():
    model = RecurrentPPO.load(OLD / "sb3_1.8" / "mixed")
    parts = [("z", spaces.Box(-1, 3, (3,), np.float32)), ("a", spaces.Discrete(4)), ("m", spaces.MultiBinary(2))]
    assert list(model.observation_space.items()) == parts
    assert (type(model.action_space), model.action_space) == (spaces.MultiDiscrete, spaces.MultiDiscrete([2, 3]))
    normalizer = read_statistics(OLD / "sb3_1.8" / "normalized.pkl")
    normalizer.set_venv(make_env(parts[0][1], spaces.Box(-9, 9, (2,), np.float32)))
    assert normalizer.reset().shape == (2, 3)


def test_the_zoos_old_linear_schedule_is_rebuilt():
    zoo = {"__name__": "rl_zoo3.utils"}
    exec("def linear_schedule(initial_value):\n    return lambda left: left * initial_value", zoo)
    stream = with_entries(saved(make_model()), learning_rate=pickled(zoo["linear_schedule"](0.5)))
    assert RecurrentPPO.load(from_python("3.7.9", stream)).lr_schedule(0.25) == 0.125


def test_another_pythons_code_is_never_run_not_even_after_saving_again():
    peer = make_model(algorithm=sb3_contrib.RecurrentPPO, clip_range=lambda left: 0.4 * left)
    model = RecurrentPPO.load(from_python("3.99.0", saved(peer)), make_env(), allow_code=True)
    np.testing.assert_allclose(play(model), play(peer), atol=1e-5)
    for each in model, RecurrentPPO.load(saved(model), make_env(), allow_code=True):
        with pytest.raises(ValueError, match=r"`clip_range` holds code from another version of Python.*custom_objects"):
            each.learn(16)
    same_minor = from_python("{}.{}.99".format(*sys.version_info), saved(peer))
    assert RecurrentPPO.load(same_minor, allow_code=True).clip_range(1) == 0.4


def test_the_table_stands_in_for_another_pythons_schedule():
    stream = from_python("3.99.0", saved(make_model(clip_range=lambda left: 0.4 * left)))
    assert RecurrentPPO.load(stream, allow_code=True).clip_range(0.5) == 0.2


def test_code_of_another_shape_is_noticed_whatever_the_file_says():
    class CodeOf37:
        def __reduce__(self):
            return types.CodeType, (1, 0, 1, 1, 19, b"\x88\0S\0", (None,), (), ("_",), "u.py", "f", 1, b"", ("val",), ())

    model = RecurrentPPO.load(with_entries(saved(make_model()), clip_range=pickled(CodeOf37())), make_env(), allow_code=True)
    with pytest.raises(ValueError, match="another version of Python"):
        model.learn(16)


@either_way
def test_a_class_of_another_python_is_found_by_its_name_and_a_function_must_be_supplied(allow_code):
    class Halved(nn.Module):
        def forward(self, x):
            return x / 2

    original = make_model(policy_kwargs={"activation_fn": Halved})
    model = RecurrentPPO.load(from_python("3.99.0", saved(original)), allow_code=allow_code)
    np.testing.assert_allclose(play(model), play(original), atol=1e-6)
    stream = from_python("3.99.0", saved(make_model(policy_kwargs={"activation_fn": lambda: Halved()})))
    with pytest.raises(ValueError, match=r"`policy_kwargs` holds (code from another version|the function).*custom_objects"):
        RecurrentPPO.load(stream, allow_code=allow_code)
