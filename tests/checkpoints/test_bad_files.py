import io
import itertools
import json
import pickle
import sys
import types

import pytest
import sb3_contrib
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN, PPO

from sb3_recurrent import RecurrentPPO
from tests.checkpoints.helpers import (
    assert_same_parameters,
    make_env,
    make_model,
    members_of,
    saved,
    with_entries,
    with_tensors,
    zipped,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.fixture(scope="module")
def model():
    return make_model(net_arch=[], critic="shared").learn(16)  # It is loaded hundreds of times, and each tensor costs.


@pytest.fixture(scope="module")
def good(model):
    return saved(model)


@pytest.fixture(params=["load", "load without code", "set_parameters"])
def read(request):
    if request.param == "set_parameters":
        return make_model().set_parameters
    return lambda path: RecurrentPPO.load(path, allow_code=request.param == "load")


def test_errors_say_what_the_file_is(read, model, good, tmp_path):
    path = tmp_path / "model.zip"
    without_optimizer = {name: content for name, content in members_of(good).items() if name != "policy.optimizer.pth"}
    for content, message in [
        (b"", "is empty"),
        (good.getvalue()[:2], "truncated zip"),
        (good.getvalue()[:-10], "truncated zip"),
        *((good.getvalue()[:end], "truncated zip") for end in range(100, len(good.getvalue()), 3000)),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a zip.*web page"),
        (pickle.dumps({}), "not a zip.*pickle"),
        (zipped({"model.zip": good.getvalue()}).getvalue(), "not a saved model.*unpack"),
        (zipped(without_optimizer).getvalue(), "does not fit.*policy.optimizer"),
        (saved(model.policy).getvalue(), r"`policy\.save`"),
        (with_entries(good, _format_version=2).getvalue(), "format 2.*up to 1.*Upgrade"),
        (with_entries(good, _format_version="one").getvalue(), "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"model\.zip.*{message}"):
            read(path)


def test_a_missing_path_and_a_folder(read, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no such file, with or without `\.zip`.*absent'"):
        read(tmp_path / "absent")
    (tmp_path / "best_model.zip").touch()
    with pytest.raises(IsADirectoryError, match=r"is a folder.*best_model\.zip"):
        read(tmp_path)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_model_without_memory_is_named(read, algorithm):
    with pytest.raises(ValueError, match="without a memory"):
        read(saved(algorithm("MlpPolicy", make_env(), device="cpu")))


def test_another_recurrent_algorithm_is_named(good):
    with pytest.raises(ValueError, match=r"Open it with `RecurrentA2C\.load`"):
        RecurrentPPO.load(with_entries(good, _algorithm="RecurrentA2C"))


@pytest.mark.parametrize("missing", ["module", "attribute"])
def test_missing_code_is_named(missing, monkeypatch):
    module = types.ModuleType("my_schedules")
    module.Slow = type("Slow", (), {"__module__": "my_schedules", "__call__": lambda self, _: 0.1})
    monkeypatch.setitem(sys.modules, "my_schedules", module)
    stream = saved(make_model(learning_rate=module.Slow(), algorithm=sb3_contrib.RecurrentPPO))
    monkeypatch.delitem(sys.modules, "my_schedules") if missing == "module" else delattr(module, "Slow")
    culprit = "my_schedules" if missing == "module" else "Slow"
    with pytest.raises(ValueError, match=rf"`learning_rate` needs code.*{culprit}.*custom_objects=\{{'learning_rate'"):
        RecurrentPPO.load(stream, make_env(), allow_code=True).learn(16)
    assert RecurrentPPO.load(stream, custom_objects={"learning_rate": 0.5}).lr_schedule(1) == 0.5
    assert RecurrentPPO.load(stream, learning_rate=0.25).lr_schedule(1) == 0.25


def test_an_excluded_space_can_be_supplied(model):
    stream = saved(model, exclude=["action_space"])
    with pytest.raises(ValueError, match=r"no usable `action_space`.*custom_objects"):
        RecurrentPPO.load(stream)
    assert_same_parameters(RecurrentPPO.load(stream, custom_objects={"action_space": model.action_space}), model)


def test_optimizer_state_of_the_wrong_layout_never_reaches_a_fused_step(model, good):
    state = torch.load(io.BytesIO(members_of(good)["policy.optimizer.pth"]))
    shape = state["state"][0]["exp_avg"].shape
    state["state"][0]["exp_avg"] = torch.ones(1).expand(shape)
    optimizer = RecurrentPPO.load(with_tensors(good, "policy.optimizer.pth", state)).policy.optimizer
    assert optimizer.state_dict()["state"][0]["exp_avg"].is_contiguous()
    state["state"][0]["exp_avg"] = torch.ones(1)
    with pytest.raises(ValueError, match=r"`exp_avg` of .* has another shape"):
        RecurrentPPO.load(with_tensors(good, "policy.optimizer.pth", state))


@pytest.mark.parametrize("name", ["_last_obs", "_last_episode_starts", "_live_memory"])
def test_a_position_of_the_wrong_shape_is_dropped(good, name):
    entry = {":serialized:": "", ":plain:": {"array": ["|b1", [1], "AA=="]}}
    with pytest.warns(UserWarning, match="will reset the environment"):
        model = RecurrentPPO.load(with_entries(good, **{name: entry}), make_env(), force_reset=False)
    assert model.learn(16, reset_num_timesteps=False).rollout_buffer.episode_starts[0].all()


@seeded
@given(data=st.data(), allow_code=st.booleans())
def test_damaged_bytes_give_a_clear_error_or_the_right_model(model, good, data, allow_code):
    content = bytearray(good.getvalue())
    # The zip's directory, at its end, is the part that no checksum covers.
    start = data.draw(st.integers(0, len(content) - 1) | st.integers(len(content) - 450, len(content) - 1))
    patch = data.draw(st.binary(max_size=8))
    content[start : start + data.draw(st.sampled_from([len(patch), len(patch), 1, 100, len(content)]))] = patch
    try:
        loaded = RecurrentPPO.load(io.BytesIO(content), allow_code=allow_code)
    except ValueError as error:
        assert str(error).startswith(("The file ", "RecurrentPPO has the state dicts"))
    else:
        assert_same_parameters(loaded, model)
        assert (loaded.num_timesteps, loaded.policy_kwargs) == (model.num_timesteps, model.policy_kwargs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("value", [None, -1.5, "text", [[1]], {"a": 1}, {"Box": [1]}], ids=repr)
def test_a_damaged_entry_gives_a_clear_error_or_the_right_weights(model, good, value):
    entries = [value, {":serialized:": "", ":plain:": value}] if isinstance(value, dict) else [value]  # Only a dict is a tag.
    for name, entry in itertools.product(json.loads(members_of(good)["data"]), entries):
        try:
            loaded = RecurrentPPO.load(with_entries(good, **{name: entry}), make_env(), force_reset=False, allow_code=False)
        except (ValueError, TypeError) as error:
            assert "`" in str(error) or "damaged" in str(error), name
        else:
            assert_same_parameters(loaded, model)
