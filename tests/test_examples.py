"""Every script and notebook in examples/ runs to its end, with its training and evaluation cut short."""

import json
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from stable_baselines3.common import evaluation
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env

from sb3_recurrent import RecurrentSAC, evaluate_policy
from sb3_recurrent.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
ARGUMENTS = {
    "cloning.py": ["--episodes", "2", "--steps", "10"],
    "self_play.py": ["--rounds", "2", "--games", "10"],
}


def cut_short(monkeypatch):
    """Each `learn` takes one rollout and one epoch, and each `evaluate_policy` one episode."""
    setup_learn, evaluate_policy = BaseAlgorithm._setup_learn, evaluation.evaluate_policy

    def setup_one_rollout(model, total_timesteps, *args, **kwargs):
        if hasattr(model, "n_epochs"):
            model.n_epochs = 1
        return setup_learn(model, min(total_timesteps, 1), *args, **kwargs)

    def evaluate_once(model, env, n_eval_episodes=10, *args, **kwargs):
        return evaluate_policy(model, env, 1, *args, **kwargs)

    monkeypatch.setattr(BaseAlgorithm, "_setup_learn", setup_one_rollout)
    monkeypatch.setattr(evaluation, "evaluate_policy", evaluate_once)


@pytest.fixture(autouse=True)
def briefly_and_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cut_short(monkeypatch)


# tests/cli/test_commands.py runs onnx_inference.py, on a file that it has exported.
@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"onnx_inference.py"}))
def test_a_script_runs_and_reports_a_figure(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *ARGUMENTS.get(name, [])])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert re.search(r"\d%?$", capsys.readouterr().out)


@pytest.fixture
def cells():
    return [
        cell
        for cell in json.loads((EXAMPLES / "quick_start.ipynb").read_text(encoding="utf-8"))["cells"]
        if cell["cell_type"] == "code"
    ]


def test_the_notebook_shows_a_plot_and_a_film(cells, monkeypatch):
    shown = []

    def display(path):
        with Image.open(path) as picture:
            shown.append((picture.format, picture.n_frames > 1))

    # A stand-in, so that the tests need no Jupyter.
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(Image=lambda filename: filename, display=display))
    names = {"__name__": "__main__"}
    for cell in cells:
        exec("".join(cell["source"]), names)
    assert shown == [("PNG", False), ("GIF", True)]


def test_the_notebook_is_stored_without_outputs(cells):
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)


@pytest.mark.parametrize(
    ("env", "n_steps", "best"), [("CartPoleHiddenVelocity-v0", 500, "500.00"), ("CueRecall-v0", 360, "1.00")]
)
def test_the_trained_agents_earn_the_best_return(env, n_steps, best, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # The command adds the working folder.
    options = ["--env", env, "-f", str(EXAMPLES / "agents"), "-n", str(n_steps), "--n-envs", "2", "--no-render"]
    assert main(["enjoy", *options]) == 0
    assert f"Mean reward: {best} +/- 0.00" in capsys.readouterr().out


def test_the_trained_sac_agent_swings_the_pendulum_up():
    (path,) = EXAMPLES.glob("agents/sac_lstm/*/*.zip")
    env = make_vec_env("PendulumHiddenVelocity-v0", 20, seed=0)
    assert evaluate_policy(RecurrentSAC.load(path), env, 20)[0] > -300  # Random play has about -1,200.
