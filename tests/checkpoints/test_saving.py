import base64
import errno
import io
import json
import multiprocessing
import os
import pickletools
import signal
import stat
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3.common.save_util import load_from_zip_file
from torch import nn

from sb3_recurrent import RecurrentActorCriticPolicy, RecurrentPPO, StepSchedule
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.pickles.policy_file import read_policy, write_policy
from tests.checkpoints.helpers import TORQUE, assert_same_parameters, make_env, make_model, members_of, play, saved
from tests.scripted import Scripted, small_model, weights

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


class KilledHalfWay(io.FileIO):
    """Its own process is killed once half of the content is on the disk."""

    def write(self, content):
        super().write(content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def model():
    return make_model().learn(16)


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.zip")
    return tmp_path / "model.zip"


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_kill_during_a_save_leaves_the_previous_file(model, path):
    def save():
        Path.open = lambda path, mode: KilledHalfWay(path, mode)
        other.save(path)

    before, other = path.read_bytes(), make_model(n_steps=99)
    child = multiprocessing.get_context("fork").Process(target=save)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    (draft,) = path.parent.glob(".model.zip.*.tmp")
    assert 0 < draft.stat().st_size < len(before)
    assert path.read_bytes() == before
    assert_same_parameters(RecurrentPPO.load(path), model)


@posix_only
@pytest.mark.parametrize("whole_model", [True, False])
def test_running_out_of_room_leaves_the_previous_file(model, path, whole_model):
    import resource

    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"earlier file is untouched.*model\.zip") as caught:
            model.save(path) if whole_model else write_policy(path, {}, model.policy.state_dict())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupt_leaves_the_previous_file_and_no_draft(model, path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        make_model().save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_a_model_that_was_interrupted_in_its_first_step_trains_on(optimizer_class, monkeypatch):
    def interrupted(*args, zeros_like=torch.zeros_like, **kwargs):
        if len(model.policy.optimizer.state) == 2:  # The second weight has its count of steps, and no moments yet.
            raise KeyboardInterrupt
        return zeros_like(*args, **kwargs)

    model = make_model(policy_kwargs={"optimizer_class": optimizer_class})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "zeros_like", interrupted)
        model.learn(16)
    loaded = RecurrentPPO.load(saved(model), make_env()).learn(16)
    for each in loaded, model.learn(16):
        assert {float(state["step"]) for state in each.policy.optimizer.state.values()} == {4}


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_where_renaming_fails_the_file_is_written_in_place(path, monkeypatch):
    monkeypatch.setattr(os, "replace", failing(errno.ENOSYS))
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    make_model(n_steps=5).save(path)
    assert RecurrentPPO.load(path).n_steps == 5
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("fails_at", ["open", "write"], ids=["open elsewhere on Windows", "a mount that fills up"])
def test_where_overwriting_fails_too_the_error_says_where_the_model_is(path, monkeypatch, fails_at):
    class Full(io.FileIO):
        write = failing(errno.ENOSPC)

    before, real_open, refuse, other = path.read_bytes(), Path.open, failing(errno.EACCES), make_model(n_steps=5)
    open_target = refuse if fails_at == "open" else Full
    with monkeypatch.context() as locked, pytest.raises(OSError, match=r"Could not write .*model\.zip.*is whole in") as caught:
        locked.setattr(os, "replace", refuse)
        locked.setattr(Path, "open", lambda file, mode: (open_target if file.name == path.name else real_open)(file, mode))
        other.save(path)
    assert RecurrentPPO.load(caught.value.filename).n_steps == 5
    assert path.read_bytes() == (before if fails_at == "open" else b"")


def test_an_unpicklable_attribute_is_named_and_nothing_is_written(path):
    model, before, stream = make_model(), path.read_bytes(), io.BytesIO()
    model.lock = threading.Lock()
    for target in path, stream:
        with pytest.raises(TypeError, match=r"`lock` cannot be pickled.*exclude=\['lock'\]"):
            model.save(target)
    assert path.read_bytes() == before
    assert stream.getvalue() == b""
    for exclude in ["lock"], "lock":
        assert not hasattr(RecurrentPPO.load(saved(model, exclude=exclude)), "lock")


@pytest.mark.parametrize(("given", "written"), [("a", "a.zip"), ("a.zip", "a.zip"), ("a.v2", "a.v2"), ("b/c/a", "b/c/a.zip")])
@pytest.mark.parametrize("as_text", [True, False])
def test_paths_follow_sb3(model, tmp_path, given, written, as_text):
    path = str(tmp_path / given) if as_text else tmp_path / given
    model.save(path)
    assert [found for found in tmp_path.rglob("*") if found.is_file()] == [tmp_path / written]
    assert_same_parameters(RecurrentPPO.load(path), model)


def test_a_folder_in_the_way(model, tmp_path):
    (tmp_path / "run").mkdir()
    model.save(tmp_path / "run")
    assert_same_parameters(RecurrentPPO.load(tmp_path / "run"), model)
    (tmp_path / "taken.zip").mkdir()
    with pytest.warns(UserWarning, match="is a folder"):
        model.save(tmp_path / "taken")
    assert (tmp_path / "taken.zip_2").is_file()


@posix_only
def test_links_and_permissions_are_kept(path):
    link = path.with_name("latest.zip")
    link.symlink_to(path.name)
    path.chmod(0o640)
    make_model(n_steps=5).save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert RecurrentPPO.load(path).n_steps == 5


def test_a_new_file_has_the_usual_permissions(path):
    path.with_name("usual").touch()
    assert path.stat().st_mode == path.with_name("usual").stat().st_mode


def test_a_write_protected_file_is_not_replaced(model, path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # `chmod` would not stop the superuser.
    with pytest.raises(PermissionError, match=r"model\.zip"):
        model.save(path)


@posix_only
def test_a_pipe_stays_a_pipe(model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.zip")
    writer = threading.Thread(target=model.save, args=(pipe,), daemon=True)
    writer.start()
    assert_same_parameters(RecurrentPPO.load(pipe), model)
    writer.join()
    assert pipe.is_fifo()


@pytest.mark.parametrize("opener", [io.BytesIO, tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile])
def test_file_objects_work_and_stay_open(model, opener):
    with opener() as stream:
        model.save(stream)
        assert_same_parameters(RecurrentPPO.load(stream), model)
        assert not stream.closed


def test_unusable_file_objects(model):
    for wrong in io.StringIO(), None:
        with pytest.raises(TypeError, match="binary mode"):
            model.save(wrong)


def test_sb3_reads_the_zip():
    model = make_model(policy_kwargs={"memory": MEMORY_KINDS["lstm"]}, ent_coef=StepSchedule(0.1, 0.1, 0.5, 0)).learn(16)
    data, params, _ = load_from_zip_file(saved(model), device="cpu")
    assert data["_format_version"] == 1
    assert json.loads(members_of(saved(model))["data"])["policy_class"]["__module__"] == model.policy_class.__module__
    for name in "policy_class", "policy_kwargs", "observation_space", "ent_coef", "n_steps":
        assert data[name] == getattr(model, name)
    torch.testing.assert_close(params["policy"], dict(model.policy.state_dict()), rtol=0, atol=0)


def test_the_file_names_only_public_paths():
    class Custom(RecurrentActorCriticPolicy):
        pass

    policy_kwargs = {"memory": MEMORY_KINDS["lstm"], "activation_fn": lambda: nn.ReLU()}
    model = make_model(policy=Custom, policy_kwargs=policy_kwargs, ent_coef=StepSchedule(0.1, 0.1, 0.5, 0)).learn(16)
    entries = json.loads(members_of(saved(model))["data"]).values()
    pickles = [base64.b64decode(entry[":serialized:"]) for entry in entries if ":serialized:" in str(entry)]
    texts = {text for pickled in pickles for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("sb3_recurrent")} == {
        "sb3_recurrent.RecurrentActorCriticPolicy",
        "sb3_recurrent.StepSchedule",
        "sb3_recurrent.memory.MEMORY_KINDS",
    }
    np.testing.assert_array_equal(play(RecurrentPPO.load(saved(model), allow_code=True)), play(model))


def test_numpy_numbers_among_the_optimizers_settings():
    model = make_model(policy_kwargs={"optimizer_kwargs": {"eps": np.float64(1e-3)}})
    assert RecurrentPPO.load(saved(model)).policy.optimizer.param_groups[0]["eps"] == 1e-3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_no_tensor_is_bound_to_a_device():
    model = make_model(device="cuda").learn(16)
    model.bonus = torch.ones(2, device="cuda")
    stream, places = saved(model), set()
    for name, content in members_of(stream).items():
        if name.endswith(".pth"):
            torch.load(io.BytesIO(content), map_location=lambda storage, place: places.add(place) or storage)
    assert places == {"cpu"}
    assert RecurrentPPO.load(stream, device="cpu").bonus.is_cpu


@pytest.mark.parametrize(
    "kwargs",
    [
        {"policy_kwargs": {"n_lstm_layers": 2, "shared_lstm": True}},
        {"policy_kwargs": {"memory": "gru", "critic_memory": "none"}},
        {"policy": "MlpLnLstmPolicy", "normalize_value": True},
        {"use_sde": True, "policy_kwargs": {"squash_output": True}},
    ],
)
def test_a_policy_alone_round_trips(kwargs, tmp_path):
    policy = make_model(make_env(action_space=TORQUE), **kwargs).learn(16).policy
    policy.save(tmp_path / "policy.pt")
    np.testing.assert_array_equal(play(type(policy).load(tmp_path / "policy.pt", device="cpu")), play(policy))
    write_policy(tmp_path / "again.pt", *read_policy(tmp_path / "policy.pt"))
    np.testing.assert_array_equal(play(type(policy).load(tmp_path / "again.pt", device="cpu")), play(policy))


def test_errors_about_a_policys_file(path):
    with pytest.raises(TypeError, match="`activation_fn` cannot be pickled"):
        write_policy(path, {"activation_fn": threading.Lock()}, {})
    with pytest.raises(ValueError, match="holds a whole model"):
        read_policy(path)
    with pytest.raises(ValueError, match="is damaged"):
        read_policy(io.BytesIO(path.read_bytes()[:500]))


def test_a_compiled_policy_trains_and_saves_as_a_plain_one():
    plain, model, file = small_model().learn(1), small_model(), io.BytesIO()
    with pytest.warns(UserWarning, match=r"torch\.compile"):
        model.policy = torch.compile(model.policy)
    model.learn(1).save(file)
    assert torch.equal(weights(RecurrentPPO.load(file, device="cpu")), weights(plain))


class Narrow(RecurrentActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs, lstm_hidden_size=5)


def test_a_policy_that_fixes_an_argument_saves_and_loads(tmp_path):
    RecurrentPPO(Narrow, Scripted(), policy_kwargs={"n_lstm_layers": 2}).policy.save(tmp_path / "policy")
    assert Narrow.load(tmp_path / "policy").lstm_hidden_state_shape == (2, 1, 5)
