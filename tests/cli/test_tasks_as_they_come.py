"""The commands on lists, ignored keys, tasks that never end, and agents that play better one way."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from examples.onnx_inference import OnnxAgent
from sb3_recurrent import RecurrentPPO
from sb3_recurrent.analysis.progress import Progress
from sb3_recurrent.cli import main
from tests.deploy.helpers import VECTOR, Noise
from tests.vec_env.test_step_limit import Counting


class PaidForOnes(Counting):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action), *rest


THINGS = spaces.Dict(things=spaces.Sequence(VECTOR), note=spaces.Text(3), me=VECTOR)
gym.register("Things-v0", lambda: Noise(THINGS), disable_env_checker=True)
gym.register("Endless-v0", PaidForOnes, disable_env_checker=True)


@pytest.mark.parametrize("flags", ["-n 16 -params n_envs:2 n_steps:8", "--algo sac_lstm -n 16 -params buffer_size:500"])
def test_a_run_remembers_its_ignored_keys_and_its_lists(flags, command):
    assert "ignore_keys=['note']" in command(f"train --env Things-v0 {flags}", exit_code=1)
    command(f"train --env Things-v0 {flags} ignore_keys:note max_entities:40")
    (run,) = Path("logs").glob("*/Things-v0_1")
    command("train -n 32 --resume", run)
    Path(run, "Things-v0.zip").rename("alone.zip")
    assert "3 episodes" in command(f"evaluate alone.zip --env Things-v0 --episodes 3 --algo {run.parent.name}")


@pytest.mark.filterwarnings("always::UserWarning")
@pytest.mark.parametrize(("frequency", "advice"), [(32, "use --evaluations"), (-1, "`evaluate --max-steps`")])
def test_plot_advises_only_what_a_run_without_episodes_has(frequency, advice, command, capsys):
    command(f"train --env Endless-v0 -conf tiny.yml --eval-freq {frequency} --eval-max-steps 9")
    assert main(["plot"]) == 1
    assert advice in capsys.readouterr().err


def test_a_task_that_never_ends_is_evaluated_both_ways_and_exported_to_sample(command, capsys):
    command("train --env Endless-v0 -conf tiny.yml --eval-freq 32 --eval-max-steps 9")
    run = Path("logs/ppo_lstm/Endless-v0_1")
    assert set(np.load(run / "evaluations.npz")["ep_lengths"].ravel()) == {9}
    assert "Wrote" in command("plot --evaluations")

    model = RecurrentPPO.load(run / "Endless-v0.zip")
    with torch.no_grad():  # The likeliest action is 0, and a quarter of the sampled ones are 1.
        model.policy.action_net.weight.zero_()
        model.policy.action_net.bias.copy_(torch.tensor([0.75, 0.25]).log())
    model.save(run / "Endless-v0.zip")
    evaluate = "evaluate --env Endless-v0 --max-steps 40 --episodes 25"
    (found,) = json.loads(command(f"{evaluate} --json"))["runs"]
    assert (found["actions"], found["mean"]) == ("likeliest", 0)
    assert (found["other_way"]["actions"], found["other_way"]["mean"]) == ("sampled", pytest.approx(10, abs=2.5))
    (alone,) = json.loads(command(f"{evaluate} --json --stochastic"))["runs"]
    assert alone["returns"] == found["other_way"]["returns"] and "other_way" not in alone
    assert [line.split()[-1] for line in command(evaluate).splitlines()[:3]] == ["actions", "likeliest", "sampled"]
    assert "actions" not in command(f"{evaluate} --deterministic")

    assert "noise: FLOAT [n_envs, 1]" in command("export --env Endless-v0 --stochastic -o agent.onnx")
    assert OnnxAgent("agent.onnx", 2000, seed=0).act(np.zeros((2000, 1)), True).mean() == pytest.approx(0.25, abs=0.05)


def test_without_a_limit_evaluate_says_what_to_do_and_cuts_off(command, capsys, monkeypatch):
    command("train --env Endless-v0 -conf tiny.yml --eval-freq -1")
    monkeypatch.setattr("sb3_recurrent.vec_env.step_limit._PATIENCE", 5)
    for module in "vec_env.step_limit", "cli.runs":
        monkeypatch.setattr(f"sb3_recurrent.{module}.COMMANDS_MAX_STEPS", 8)
    assert main(["evaluate", "--env", "Endless-v0", "--episodes", "2", "--deterministic"]) == 0
    printed = capsys.readouterr().err
    assert "has not ended in 5 steps" in printed and "cut off after 8 steps" in printed


def test_compare_shows_both_ways_where_they_differ(command):
    printed = command("compare --env Endless-v0 -conf tiny.yml -n 32 --seed 0 --n-jobs 1 --episodes 5 --max-steps 40")
    assert "likeliest actions" in printed and "no episode has ended" in printed


def test_compare_says_when_stacking_changes_the_extractor(command):
    flags = "-conf tiny.yml -n 32 --seed 0 --n-jobs 1 --episodes 2 -params ignore_keys:note policy:MultiInputLstmPolicy"
    assert "`4 frames` has another extractor" in command(f"compare --env Things-v0 {flags}")


def test_the_progress_bar_counts_episodes_over_rounds(capsys):
    progress = Progress("playing", n_episodes=5)
    progress.step(n_finished=3)
    progress.finish(3)
    progress.step(n_finished=1)
    assert "4/5" in str(progress._bar) and "step 2" in str(progress._bar)
    progress.close()
    assert not capsys.readouterr().err  # It was over too soon to be shown.
