"""A run's folder may be a stranger's. All that the planted code here does is to make the folder `marker`."""

import base64
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import pytest
import rl_zoo3
import yaml
from torch import nn

from sb3_recurrent import Soap, StepSchedule
from sb3_recurrent.cli import main
from sb3_recurrent.cli.trust import Trust
from sb3_recurrent.cli.values import evaluated, tidied
from tests.cli.conftest import TINY

MARK = "__import__('os').mkdir('marker')"
MARKING_MODULE = "import os\nos.makedirs('marker', exist_ok=True)\n"
PLAY, RESUME = "evaluate run --episodes 2", "train --resume run -n 64"
STRANGERS = Trust(allow_code=False)


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    (folder / "tiny.yml").write_text(TINY)
    flags = "--env CueRecall-v0 -n 32 --eval-episodes 1 --env-kwargs delay:1 -params normalize:True"
    assert main(["train", *flags.split(), "-conf", str(folder / "tiny.yml"), "--resume", str(folder / "run")]) == 0
    return folder / "run"


@pytest.fixture
def plant(trained, command, monkeypatch):
    """Copies the run to `run`, and changes its settings. The module `planted` can be imported."""
    shutil.copytree(trained, "run")
    Path("planted.py").write_text(f"{MARKING_MODULE}from gymnasium import Wrapper\nhyperparams = 1")

    def change(name, **values):
        file = Path("run/CueRecall-v0", name)
        file.write_text(yaml.dump(OrderedDict(yaml.unsafe_load(file.read_text()), **values)))

    yield change
    sys.modules.pop("planted", None)


@pytest.mark.parametrize(
    ("file", "key", "value", "named", "is_played"),
    [
        ("config.yml", "env_kwargs", {"delay": Marker()}, "mkdir", False),
        ("config.yml", "env_wrapper", "planted.Wrapper", "--gym-packages planted", False),
        ("config.yml", "env_wrapper", {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": Marker()}}, "mkdir", False),
        ("config.yml", "env_wrapper", [{"gymnasium.wrappers.RecordVideo": {"video_folder": "marker"}}], "writes files", False),
        ("config.yml", "env_wrapper", {"stable_baselines3.common.monitor.Monitor": {"filename": "marker/a"}}, "writes", False),
        ("config.yml", "vec_env_wrapper", "builtins.print", "no VecEnvWrapper", False),
        ("args.yml", "gym_packages", ["planted"], "--gym-packages planted", False),
        ("config.yml", "callback", {"os.mkdir": {"path": "marker"}}, "no BaseCallback", True),
        ("config.yml", "policy", "planted.Wrapper", "planted", True),
        ("config.yml", "normalize", f"{MARK} or True", "mkdir", True),
        ("config.yml", "monitor_kwargs", MARK, "mkdir", True),
        ("config.yml", "learning_rate", f"lambda _: {MARK}", "lambda", True),
        ("config.yml", "gamma", Marker(), "mkdir", True),
        ("args.yml", "eval_env_kwargs", {"delay": Marker()}, "mkdir", True),
    ],
)
def test_code_is_refused_by_name_where_it_is_needed(command, plant, file, key, value, named, is_played):
    plant(file, **{key: value})
    for line in [RESUME] if is_played else [RESUME, PLAY]:
        message = command(line, exit_code=1)
        assert f"`{key}`" in message and named in message and "--allow-code" in message
    if is_played:
        command(PLAY)
    assert not Path("marker").exists()


@pytest.mark.parametrize("line", [PLAY, RESUME])
def test_allow_code_runs_it_and_a_run_cannot_allow_it_itself(command, plant, line):
    plant("args.yml", gym_packages=["planted"], allow_code=True)
    command(line, exit_code=1)
    assert not Path("marker").exists()
    command(f"{line} --allow-code")
    assert Path("marker").exists()


def test_plot_reads_settings_that_hold_code(command, plant):
    plant("config.yml", gamma=Marker(), normalize=MARK)
    command("plot run -o run.svg")
    assert not Path("marker").exists()


def test_a_runs_entry_cannot_pass_allow_code_to_load(command, plant):
    plant("config.yml", allow_code=True)
    assert "Unknown key `allow_code`" in command(RESUME, exit_code=1)


def test_a_package_that_the_command_line_names_is_imported(command, plant):
    plant("config.yml", env_wrapper="planted.Wrapper")
    plant("args.yml", gym_packages=["sb3_recurrent.zoo", "planted"])
    command(f"{PLAY} --gym-packages planted")


@pytest.mark.parametrize("env", ["planted:CueRecall-v0", "GymV26Environment-v0"])
def test_an_environments_id_imports_nothing(command, plant, env):
    plant("args.yml", env=env, env_kwargs={"env_id": "planted:CueRecall-v0"})
    assert all(env in command(line, exit_code=1) for line in (PLAY, RESUME))
    assert not Path("marker").exists()


def test_a_resumed_run_follows_no_saved_path(command, plant):
    search = {"optimize_hyperparameters": True, "storage": "marker.log", "study_name": "s", "optimization_log_path": "marker"}
    plant("args.yml", conf_file="planted.py", tensorboard_log="marker", log_folder="marker", track=True, **search)
    Path("run/CueRecall-v0/saves.json").write_text('{"tensorboard": "marker/CueRecall-v0/1"}')
    assert "Resuming at step 32" in command(f"{RESUME} --env-kwargs delay:1")
    assert "with `env_kwargs`" in command(f"{RESUME} --env-kwargs delay:2", exit_code=1)
    assert not list(Path().glob("marker*"))


def test_saved_changes_to_the_entry_are_the_runs_and_not_the_users(command, plant):
    plant("args.yml", hyperparams={"policy_kwargs": MARK})
    assert "--allow-code" in command(f"{RESUME} -conf tiny.yml", exit_code=1)
    assert not Path("marker").exists()


def test_a_run_without_a_model_does_not_fetch_one(command, plant):
    plant("args.yml", trained_agent="elsewhere.zip")
    for path in Path("run").glob("*.zip"):
        path.rename("elsewhere.zip")
    assert "--trained-agent" in command(RESUME, exit_code=1)


@pytest.mark.skipif(os.name != "posix", reason="makes a link")
def test_a_resumed_run_writes_through_no_link(command, plant):
    Path("run/evaluations.npz").unlink()
    Path("run/evaluations.npz").symlink_to("../tiny.yml")
    assert "`evaluations.npz` is a link" in command(RESUME, exit_code=1)


def test_the_working_folder_is_searched_only_for_a_named_module(command, plant, monkeypatch):
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", os.getcwd())])
    Path("memory_gym.py").write_text(MARKING_MODULE)  # A known package that is not installed.
    plant("args.yml", gym_packages=["memory_gym"])
    assert "`memory_gym`" in command(PLAY, exit_code=1)
    assert not Path("marker").exists()


def test_a_zip_takes_nothing_from_a_run_that_lies_beside_it(command, plant):
    plant("config.yml", env_kwargs={"delay": 7})
    shutil.copy("run/CueRecall-v0.zip", "run/mine.zip")
    assert "with --env" in command("enjoy run/mine.zip --no-render", exit_code=1)
    shutil.copy("run/best_model.zip", ".")
    Path("run/CueRecall-v0").rename("unrelated")
    assert "length: 3.00" in command("enjoy best_model.zip --env CueRecall-v0 --env-kwargs delay:1 --no-render -n 3")
    assert "with --env" in command("enjoy best_model.zip --no-render", exit_code=1)


def test_a_new_run_takes_no_statistics_from_the_working_folder(command):
    Path("CueRecall-v0").mkdir()
    Path("CueRecall-v0/vecnormalize.pkl").write_bytes(pickle.dumps(Marker()))
    command("train --env CueRecall-v0 -conf tiny.yml -n 32 --eval-freq -1")
    assert not Path("marker").exists()


def test_the_users_own_file_may_hold_code_also_when_its_job_runs_again(command):
    with open("tiny.yml", "a") as file:
        file.write("  learning_rate: 'lambda remaining: 0.001 * remaining'\n")
    job = "train --env CueRecall-v0 -conf tiny.yml --eval-freq -1 --resume run"
    command(f"{job} -n 32 -params policy_kwargs:dict(activation_fn=nn.ELU) clip_range:LinearSchedule(0.2,0.1,1)")
    assert "Resuming at step 32" in command(f"{job} -n 64")
    assert "lambda" in command("train --resume run -n 96", exit_code=1)


def test_a_run_plays_although_a_merge_has_left_a_function_in_its_settings(command):
    Path("tiny.yml").write_text(
        TINY.replace("dict(lstm_hidden_size=8, net_arch=[])", "'dict(activation_fn=lambda: nn.ELU())'")
    )
    job = "train --env CueRecall-v0 -conf tiny.yml --eval-freq -1 --resume run -params policy_kwargs:dict(lstm_hidden_size=4)"
    command(f"{job} -n 32")
    command(f"{PLAY} --allow-code")
    assert "Resuming at step 32" in command(f"{job} -n 64 --allow-code")


def test_allow_code_builds_any_tag(command, plant):
    plant("config.yml", env_kwargs={"delay": Marker()})
    command(f"{PLAY} --allow-code", exit_code=1)  # The delay is what `mkdir` returns.
    assert Path("marker").exists()


def test_the_zoos_other_algorithms_run_no_code_from_their_files(command):
    Path("dqn.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 8, buffer_size: 32, normalize: true}")
    command("train --algo dqn --env CueRecall-v0 -conf dqn.yml --eval-freq -1 --save-replay-buffer --resume run")
    command("train --resume run -n 16")
    assert pickle.loads(Path("run/replay_buffer.pkl").read_bytes()).size() == 16
    for name in "replay_buffer.pkl", "CueRecall-v0/vecnormalize.pkl":
        Path("run", name).write_bytes(pickle.dumps(Marker()))
        assert all(part in command("train --resume run -n 24", exit_code=1) for part in (Path(name).name, "--allow-code"))
    with zipfile.ZipFile("run/CueRecall-v0.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    planted = {":serialized:": base64.b64encode(pickle.dumps(Marker())).decode()}
    members["data"] = json.dumps(json.loads(members["data"]) | {"policy_class": planted})
    with zipfile.ZipFile("run/CueRecall-v0.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert "--allow-code" in command(f"{PLAY} --no-normalize", exit_code=1)
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("key", "code", "expected"),
    [
        ("policy_kwargs", "dict(a=-1, b=(nn.ELU, th.nn.Tanh), c=Soap)", {"a": -1, "b": (nn.ELU, nn.Tanh), "c": Soap}),
        ("normalize", "{'norm_obs': False}", {"norm_obs": False}),
        ("action_std", "StepSchedule(0.6, 0.1, every=0.25, floor=0.4)", StepSchedule(0.6, 0.1, 0.25, 0.4)),
    ],
)
def test_plain_values_are_evaluated(key, code, expected):
    assert evaluated(key, code, STRANGERS) == expected


@pytest.mark.parametrize(
    "value",
    [
        "dict(a=os.mkdir('marker'))",
        "dict(activation_fn=os.mkdir)",
        "dict(activation_fn=Path)",
        "dict(**os.environ)",
        "dict(a=nn.ELU())",
        "dict(a=[os.mkdir('marker') for _ in 'x'])",
        "dict(a=9**9**9)",
        "dict(activation_fn='os.mkdir(\"marker\")')",
        {"memory": ["gru", "os.mkdir('marker')"]},
        {"features_extractor_class": "subprocess.Popen"},
    ],
)
def test_other_python_is_not(value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="--allow-code"):
        evaluated("policy_kwargs", value, STRANGERS)
    assert not os.listdir()


def test_every_stock_entry_is_plain():
    folders = Path(rl_zoo3.__file__).with_name("hyperparams"), Path(__file__).parents[2] / "sb3_recurrent/cli/hyperparams"
    entries = [
        entry for folder in folders for file in folder.glob("[!h]*.yml") for entry in yaml.safe_load(file.read_text()).values()
    ]
    distinct = {(key, str(value)): value for entry in entries for key, value in entry.items() if key != "env_kwargs"}
    assert len(entries) > 100  # Without `her.yml`, whose algorithm the zoo does not have.
    for (key, text), value in distinct.items():
        if "ae.wrapper" not in text and "wrappers.time_limit" not in text:  # These two modules do not exist.
            evaluated(key, tidied(key, value, "", STRANGERS), STRANGERS)


@pytest.mark.skipif(os.name == "nt", reason="There SB3 starts a new Python for each process.")
@pytest.mark.parametrize("flags", ["--vec-env subproc", "--algo ars", "--progress", "--workers 2"])
def test_other_libraries_processes_import_nothing_from_the_working_folder(tmp_path, flags):
    (tmp_path / "tiny.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 8, n_envs: 2}")
    (tmp_path / "multiprocessing.py").write_text(MARKING_MODULE)
    script = (
        "import sys; del sys.path[0]\n"  # As the installed command.
        "import multiprocessing; multiprocessing.set_start_method('spawn')\n"  # As on macOS, where a lock starts a process.
        "from unittest.mock import MagicMock; from sb3_recurrent.vec_env import workers\n"
        "workers.patch = MagicMock()\n"  # As on Python 3.10, which knows no `PYTHONSAFEPATH`.
        "from sb3_recurrent.cli import main; sys.exit(main())"
    )
    line = f"train --algo a2c --env CartPole-v1 -conf tiny.yml --eval-freq -1 {flags}"
    result = subprocess.run([sys.executable, "-c", script, *line.split()], capture_output=True, text=True, cwd=tmp_path)
    assert not (tmp_path / "marker").exists()
    assert result.returncode == 0, result.stderr
