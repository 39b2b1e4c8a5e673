import importlib
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import rl_zoo3
import sb3_contrib
from PIL import Image
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, unwrap_vec_normalize

from sb3_recurrent import Agent, RecurrentPPO, cli
from sb3_recurrent.cli import evaluate, main
from sb3_recurrent.cli.runs import Player, Run
from sb3_recurrent.envs import CartPoleHiddenVelocity
from sb3_recurrent.vec_env.seeding import seed_for_evaluation

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "onnx_inference.py")
TRAIN = "train --conf-file tiny.yml --seed 0"
RECALL = """\
CueRecall-v0:
  policy: MlpLstmPolicy
  n_timesteps: 1e4
  normalize: true
  env_kwargs: {delay: 2}
  n_envs: 16
  n_steps: 24
  n_epochs: 4
  learning_rate: lin_1e-2
  policy_kwargs: {memory_kwargs: {hidden_size: 32, init: torch}, net_arch: []}
"""
# `python -m sb3_recurrent` for each line. Every child starts without our package, but the libraries are imported only once.
IN_TURN = """
import multiprocessing, runpy, sys
import gc, matplotlib.pyplot, numba, onnxscript, rl_zoo3, scipy.special, torch._dynamo

gc.freeze()

for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    child = multiprocessing.get_context("fork").Process(target=lambda: runpy.run_module("sb3_recurrent", run_name="__main__"))
    child.start()
    child.join()
    assert child.exitcode == 0, line
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_from_yaml_to_deployment_as_subprocesses(tmp_path):
    (tmp_path / "recall.yml").write_text(RECALL)
    lines = [
        "train --env CueRecall-v0 --conf-file recall.yml --seed 0 --num-threads 1",
        "enjoy --env CueRecall-v0 -n 80 --gif agent.gif",
        "plot logs -o curves.png",
        "probe --env CueRecall-v0 -o probe.png --trace trace.png --names bit cue query",
        "export --env CueRecall-v0 -o agent.onnx",
        "evaluate --env CueRecall-v0 --json --episodes 20",
    ]
    result = subprocess.run([sys.executable, "-c", IN_TURN, *lines], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Mean reward: 1.00 +/- 0.00" in result.stdout
    assert "last 3 step(s) are enough" in result.stdout
    assert '"mean": 1.0, "interval": [1.0, 1.0]' in result.stdout
    for picture in "agent.gif", "curves.png", "probe.png", "trace.png":
        with Image.open(tmp_path / picture) as image:
            assert np.ptp(np.asarray(image.convert("L"))) > 100

    # Two raw episodes, whose cues are -1 and 1 and whose noise says the opposite.
    session, state = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), [np.zeros((1, 2, 32), np.float32)] * 2
    for step, rows in enumerate([[[-1, 1, 0], [1, 1, 0]], *[[[1, 0, 0], [-1, 0, 0]]] * 2, [[0, 0, 1]] * 2]):
        inputs = {"obs": np.float32(rows), "state_0": state[0], "state_1": state[1], "episode_start": np.full(2, step == 0)}
        answers, *state = session.run(None, inputs)
    assert answers.tolist() == [0, 1]


def test_enjoy_scores_a_run_of_sb3_contribs_as_that_does(command, monkeypatch):
    env_id = "PendulumHiddenVelocity-v0"
    flags = f"--algo ppo_lstm --env {env_id} -conf tiny.yml -params normalize:True frame_stack:2 learning_rate:'lin_0.01'"
    monkeypatch.setitem(rl_zoo3.ALGOS, "ppo_lstm", sb3_contrib.RecurrentPPO)
    monkeypatch.setattr(sys, "argv", ["train", *flags.split()])
    importlib.import_module("rl_zoo3.train").train()
    run = Path(f"logs/ppo_lstm/{env_id}_1")
    env = VecNormalize.load(run / env_id / "vecnormalize.pkl", make_vec_env(env_id))
    env.training = False
    peer = sb3_contrib.RecurrentPPO.load(run / f"{env_id}.zip", VecFrameStack(env, 2), seed=3)
    seed_for_evaluation(peer.get_env(), 3)
    expected, _ = evaluate_policy(peer, peer.get_env(), n_eval_episodes=2)
    printed = command(f"enjoy {run} --no-render --seed 3 -n 400")
    assert float(re.search(r"Mean reward: (\S+)", printed)[1]) == pytest.approx(expected, abs=0.02)
    assert "VecFrameStack" in command(f"export {run}", exit_code=1)


def test_enjoy_counts_episodes_that_a_wrapper_cuts_off(command):
    with open("tiny.yml", "a") as file:
        file.write("  env_wrapper: {gymnasium.wrappers.TimeLimit: {max_episode_steps: 3}}\n")
    command(f"{TRAIN} --env CartPole-v1")
    # The pole cannot fall in three steps, and each pays 1.
    assert np.load("logs/ppo_lstm/CartPole-v1_1/evaluations.npz")["results"].tolist() == [[3] * 5]
    assert "2 episodes\nMean reward: 3.00 +/- 0.00\nMean episode length: 3.00" in command("enjoy --no-render -n 7")


def test_export_names_the_wrappers_that_are_not_in_the_file(command, monkeypatch):
    with open("tiny.yml", "a") as file:
        file.write("  env_wrapper: [{gymnasium.wrappers.RescaleAction: {min_action: -1, max_action: 1}}]\n  frame_stack: 2\n")
    command(f"{TRAIN} --env Pendulum-v1")
    monkeypatch.setattr("sb3_recurrent.cli.export.export_onnx", lambda _, path, *__, **___: path.touch())  # It is slow.
    *_, advice, wrapper, stack = command("export --env Pendulum-v1").splitlines()
    assert "to actions" in advice
    assert wrapper == "  env_wrapper: gymnasium.wrappers.RescaleAction(max_action=1, min_action=-1)"
    assert stack == "  frame_stack: VecFrameStack(n_stack=2), of observations with any discrete parts one-hot"


def test_the_zips_statistics_are_used_unless_others_are_named(command):
    env, flags = "PendulumHiddenVelocity-v0", "--env-kwargs max_episode_steps:9"
    command(f"{TRAIN} --env {env} --resume run --hyperparams normalize:True {flags}")
    Path("run", env, "vecnormalize.pkl").rename("moved.pkl")
    shutil.copy(f"run/{env}.zip", "alone.zip")

    def returns(line):
        return json.loads(command(f"evaluate --json --episodes 2 --env {env} {line} {flags}"))["runs"][0]["returns"]

    assert returns("run") == returns("alone.zip") == returns("run --vec-normalize moved.pkl") != returns("run --no-normalize")
    assert "'tiny.yml'" in command("evaluate run --vec-normalize tiny.yml", exit_code=1)


def test_a_wrapper_that_normalises_gets_the_zips_statistics_and_no_second_one(command):
    with open("tiny.yml", "a") as file:
        file.write("  env_wrapper: gymnasium.wrappers.NormalizeObservation\n")
    command(f"{TRAIN} --env CartPole-v1 --resume run")
    command("train --resume run -n 96")
    assert not list(Path("run").rglob("*.pkl"))
    run = Run(Namespace(**vars(evaluate.parser().parse_args([])) | {"run": "run"}))
    env = Player(run, run.make_env(1)).env
    assert unwrap_vec_normalize(env) is None and env.get_attr("obs_rms")[0].count > 96


def test_a_module_that_is_not_found_is_told_from_one_that_fails(command):
    Path("needy.py").write_text("import absent_dependency")
    line = f"{TRAIN} --env CueRecall-v0 --gym-packages"
    assert "add that folder to PYTHONPATH" in command(f"{line} absent.tasks", exit_code=1)
    Path("harmless.py").touch()
    assert "Leave out `.py`" in command(f"{line} harmless.py", exit_code=1)
    message = command(f"{line} needy", exit_code=1)
    assert "absent_dependency" in message and "PYTHONPATH" not in message


def test_enjoy_says_that_an_environment_cannot_be_drawn(command):
    command(f"{TRAIN} --env NestedNoise-v0 -params policy:MultiInputLstmPolicy")
    assert "NestedNoise-v0 cannot be drawn" in command("enjoy --env NestedNoise-v0 --gif agent.gif", exit_code=1)


def test_enjoy_has_every_flag_of_the_zoos(command):
    theirs = set(re.findall(r'"(--?[a-zA-Z][\w-]*)"', Path(rl_zoo3.__file__).with_name("enjoy.py").read_text()))
    assert "--load-best" in theirs and theirs <= set(re.findall(r"[\w-]+", command("enjoy --help")))


def test_a_gif_plays_in_real_time_at_the_width_asked_for(command):
    command(f"{TRAIN} --env PendulumHiddenVelocity-v0 --hyperparams normalize:True")
    command("enjoy --env PendulumHiddenVelocity-v0 -n 20 --gif out/pendulum.gif --gif-width 100")
    with Image.open("out/pendulum.gif") as gif:
        # Pendulum runs at 30 steps a second, so every second step is shown; GIFs count time in hundredths of a second.
        assert (gif.size, gif.n_frames, gif.info["duration"]) == ((100, 100), 10, 60)


def test_a_checkpoint_is_exported_with_its_statistics_and_the_example_plays_it_without_torch(command):
    command(f"{TRAIN} --env CartPoleHiddenVelocity-v0 --save-freq 8 --hyperparams normalize:True")
    run = Path("logs/ppo_lstm/CartPoleHiddenVelocity-v0_1")
    assert "rl_model_64_steps.zip" in command(f"enjoy {run} --load-last-checkpoint --no-render -n 1")
    assert "obs: FLOAT [n_envs, 2]" in command(f"export {run} --load-checkpoint 8")
    path = str(run / "rl_model_8_steps.onnx")

    agent = Agent(RecurrentPPO.load(run / "rl_model_8_steps.zip"), run / "rl_model_vecnormalize_8_steps.pkl")
    with mock.patch.dict(sys.modules, gymnasium=None):
        exported, env = runpy.run_path(EXAMPLE)["OnnxAgent"](path), CartPoleHiddenVelocity()
    (obs, _), done, length = env.reset(seed=0), False, 0
    while not done:
        exported.act(obs[None].astype(np.float64), length == 0)
        obs, _, done, _, _ = env.step(agent.act(obs))
        np.testing.assert_allclose(list(exported.state.values()), agent.state, atol=1e-5)
        length += 1
    without_torch = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({EXAMPLE!r}, run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", without_torch, path], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[0] == f"Episode 0: return {length}"


def test_plot_averages_seeds_but_never_different_settings(command):
    for flags in (
        "--seed 1",
        "--seed 2",
        "--hyperparams n_steps:8",
        "--algo ppo --hyperparams policy:MlpPolicy policy_kwargs:{}",
    ):
        command(f"{TRAIN} --env CueRecall-v0 {flags}")
    assert command("plot").splitlines() == [
        "ppo/CueRecall-v0_1",
        "ppo_lstm n_steps=16: CueRecall-v0_1, CueRecall-v0_2",
        "ppo_lstm/CueRecall-v0_3 n_steps=8",
        "Wrote curves.png",
    ]
    assert "LSTM: CueRecall-v0_3" in command("plot logs/ppo_lstm/CueRecall-v0_3 logs/ppo --labels LSTM MLP -o two.svg")
    command("plot -o levels.svg --reference -0.5 -r", "k=2=1e3")
    assert all(f"<!-- {label} -->" in Path("levels.svg").read_text() for label in ["reference (-0.5)", "k=2 (1,000)"])
    assert "LABEL=NUMBER" in command("plot --reference best", exit_code=2)
    assert "a label of its own" in command("plot -r 1 -r 2", exit_code=2)
    assert "--labels needs 3" in command("plot --labels one", exit_code=1)
    assert "Mean reward" in command("enjoy logs/ppo/CueRecall-v0_1 --no-render -n 20")


@pytest.mark.parametrize(
    ("line", "exit_code", "message"),
    [
        ("", 2, "COMMAND"),
        ("trian", 2, "invalid choice: 'trian'"),
        ("train --algo ppo_gru", 2, "invalid choice: 'ppo_gru'"),
        ("train --hyperparams n_steps=8", 2, "expected KEY:VALUE"),
        ("enjoy -n 0", 2, "at least 1"),
        ("train --env CueRecall-v1", 1, "Did you mean `CueRecall-v0`?"),
        ("train --conf-file absent.yml", 1, "There is no file absent.yml"),
        ("train --hyperparams n_step:8", 1, "--hyperparams: Unknown key `n_step`"),
        ("train -i absent.zip", 1, "absent.zip is not one"),
        ("enjoy --env CueRecall-v0", 1, "has no run of CueRecall-v0"),
        ("enjoy tiny.yml", 1, "with --env"),
        ("export tiny.yml", 1, "zip"),
        ("export . --load-best", 1, "has no best_model.zip"),
        ("probe absent", 1, "There is no run or model at absent"),
        ("export tiny.yml --load-best", 1, "tiny.yml is one model"),
        ("plot", 1, "Found no run"),
        ("train --hyperparams n_steps:1/0", 1, "`n_steps` must be a number, got '1/0'"),
        ("train --device gpu", 1, "error: RuntimeError: Expected one of cpu, cuda"),
    ],
)
def test_errors_are_one_line(command, line, exit_code, message):
    assert message in command(line, exit_code=exit_code)


def test_traceback_lets_the_error_through(tmp_path):
    for argv in ["--traceback", "plot", str(tmp_path)], ["plot", str(tmp_path), "--traceback"]:
        with pytest.raises(FileNotFoundError):
            main(argv)


@pytest.mark.parametrize("name", ["train", "enjoy", "export", "probe"])
def test_a_missing_extra_is_named(command, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "rl_zoo3", None)
    assert 'pip install ".[zoo]"' in command(name, exit_code=1)


def test_plot_labels_a_scripts_runs_by_their_own_names(command):
    for name in "gru", "lstm_0", "lstm_1":
        Path("runs", name).mkdir(parents=True)
        Path("runs", name, "monitor.csv").write_text('#{"t_start": 0}\nr,l,t\n1,5,0.1\n2,5,0.2\n')
    assert command("plot runs").splitlines()[:2] == ["gru", "lstm: lstm_0, lstm_1"]
    assert command("plot runs/lstm_1").splitlines()[0] == "lstm_1"


def test_plot_draws_plain_logs_without_the_zoos_extra(command, monkeypatch):
    RecurrentPPO("MlpLstmPolicy", make_vec_env("CueRecall-v0", monitor_dir="logs/run"), n_steps=64, n_epochs=1).learn(1)
    for name in "rl_zoo3", "yaml", "huggingface_sb3":
        monkeypatch.setitem(sys.modules, name, None)
    for name in [name for name in sys.modules if name.startswith("sb3_recurrent.cli.")]:
        monkeypatch.setattr(cli, name.rpartition(".")[2], sys.modules[name])  # Importing it anew replaces this too.
        monkeypatch.delitem(sys.modules, name)
    assert "Wrote curves.png" in command("plot")


@pytest.mark.parametrize("name", ["train", "enjoy", "plot", "export", "probe"])
def test_help(command, name):
    assert name in command("--help")
    assert f"examples:\n  sb3-recurrent {name}" in command(f"{name} --help")
