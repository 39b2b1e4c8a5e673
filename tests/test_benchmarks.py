"""The benchmark tool: its learners are what they are called, and its tables say what the records hold."""

import os
import sys

import numpy as np
import psutil
import pytest
import sb3_contrib
import torch
from stable_baselines3 import PPO

from examples.benchmarks import __main__ as command
from examples.benchmarks import report, suites, tasks, timing, training, workloads
from examples.benchmarks.records import Records, origin
from sb3_recurrent import RecurrentPPO
from sb3_recurrent.envs import ActionSequence


def run_command(monkeypatch, *line):
    monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, line)])
    command.main()


def record(task, learner="auto", seed=0, score=1.0, **fields):
    origin = {"commit": "abc", "machine": "a laptop", "settings": {"n_timesteps": 1000}, "cpu_seconds": 1, "curve": [score]}
    return {"task": task, "learner": learner, "seed": seed, "score": score} | origin | fields


def section(tmp_path, suite, *lines):
    records = Records(tmp_path)
    for line in lines:
        records.add(suite, line)
    return report.section(suite, records)


def test_the_manuals_tables_are_those_of_the_records():
    text = "".join(page.read_text(encoding="utf-8") for page in report.PAGES)
    assert report.with_tables(text, Records()) == text
    assert {suite: text.count(f"<!-- {suite} -->") for suite in report.LAYOUTS} == dict.fromkeys(report.LAYOUTS, 2)
    assert {path.stem for path in Records().folder.glob("*")} <= report.LAYOUTS.keys()


def test_every_cell_names_a_learner_and_a_task_that_exist():
    for task, learner, _ in (cell for cells in suites.SUITES.values() for cell in cells):
        assert isinstance(suites.LEARNERS[learner], training.Command) or task in tasks.TASKS


def test_a_run_is_scaled_recorded_with_its_origin_and_made_once(monkeypatch, tmp_path, capsys):
    # One step: 100 for the action 0, or else -10.
    task = tasks.Task(lambda: ActionSequence("0"), n_steps=400, low=-10, high=100)
    monkeypatch.setitem(tasks.TASKS, "sequence", task)
    monkeypatch.setitem(suites.LEARNERS, "auto", training.InPython({"n_steps": 200, "n_epochs": 1}, n_envs=2))
    line = ["tuning", "--tasks", "sequence", "--seeds", 7, "--results", tmp_path]
    run_command(monkeypatch, *line)
    (made,) = Records(tmp_path).read("tuning")
    assert made["score"] in (0, 1) and 0.4 < made["training_score"] < 0.6  # One rollout of coin tosses.
    assert (made["seed"], made["settings"]["n_steps"], made["settings"]["gae_lambda"]) == (7, 200, "auto")
    assert made.items() >= origin().items() and "| sequence | **" in capsys.readouterr().out
    monkeypatch.setattr(command, "run", lambda *_: pytest.fail("The run was made again."))
    run_command(monkeypatch, *line)


def test_a_timing_has_a_thread_for_each_core_whatever_was_set_before(monkeypatch, tmp_path, set_threads):
    def threads(options):
        yield {"threads": [torch.get_num_threads(), os.environ["OMP_NUM_THREADS"], os.environ["MKL_NUM_THREADS"]]}

    set_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 6 if logical else 3)
    monkeypatch.setitem(timing.TIMINGS, "speed", threads)
    command.measure("speed", Records(tmp_path), command.parser().parse_args(["speed"]))
    assert Records(tmp_path).read("speed")[0]["threads"] == [3, "3", "3"]
    assert os.environ["OMP_NUM_THREADS"] == "1"


def test_a_choice_of_nothing_is_an_error(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match=r"select nothing in `in_use`.*twoback"):
        run_command(monkeypatch, "in_use", "--tasks", "pendulum", "--results", tmp_path)


def test_a_curve_puts_each_episode_where_it_ended():
    # In the order of their times, the episodes end at steps 5, 10, 200 and 201, of a budget of 200.
    times, lengths, scores = np.array([[3.0, 1.0, 4.0, 2.0], [190, 5, 1, 5], [8.0, 1.0, 100.0, 3.0]])
    assert training.learning_curve(times, lengths, scores, 200) == {
        "training_score": 4,
        "curve": [2, *[None] * 18, 8],
        "curve_seconds": [2, *[None] * 18, 3],
    }


def test_of_many_seeds_a_table_counts_those_with_one_score():
    assert report.scores([{"score": score} for score in (1, -0.001, 1, 0.5, 1)]) == "**0.70** (3 at 1.00, 0.00, 0.50)"


def test_a_table_shows_seeds_beyond_the_suites(tmp_path):
    runs = [record("twoback", "auto, one environment", seed, score) for seed, score in ((50, 0.1), (0, 0.5))]
    assert "| twoback | auto, one environment | **0.30** (0.50, 0.10) |" in section(tmp_path, "in_use", *runs)


@pytest.mark.parametrize(
    ("other", "error"), [(record("elsewhere"), "which the suite lacks"), (record("first", settings={}), "different settings")]
)
def test_a_record_that_fits_no_cell_is_an_error(tmp_path, other, error):
    with pytest.raises(ValueError, match=error):
        section(tmp_path, "tuning", record("first"), other)


def test_the_mean_is_over_tasks_and_a_lost_run_is_counted(tmp_path):
    runs = [record(task) for task in tasks.TUNING] + [record("first", seed=1, score=-1.4, curve=[None, 0.9, 0.2])]
    text = section(tmp_path, "tuning", *runs)
    assert "The mean over the tasks is **0.90**. Of the 13 runs, 1 ended" in text  # (11 + (1 - 1.4) / 2) / 12.


def test_popgym_counts_the_tasks_within_the_margin(tmp_path):
    gaps = [0.3, -0.019, *[-0.021] * 11]
    runs = [record(task, score=gru + gap) for (task, (gru, _)), gap in zip(tasks.POPGYM_EASY.items(), gaps, strict=True)]
    assert "on 2 of 13 tasks" in section(tmp_path, "popgym", *runs)


def test_an_ablation_stands_under_the_whole_agent_from_whichever_suite_has_it(tmp_path):
    Records(tmp_path).add("tuning", record("previous", score=0.9))
    lines = record("previous", "no transformer", score=0.1), record("switch", score=0.8), record("switch", "no gru", score=0.2)
    text = section(tmp_path, "ablation", *lines)
    assert "| previous | Default | **0.90** | 0.90 |\n|  | no transformer | **0.10** |" in text
    assert "| switch | Default | **0.80** | 0.80 |\n|  | no gru | **0.20** |" in text


@pytest.mark.parametrize(("counts_presses", "score"), [(True, 1), (False, 0)])
def test_the_switch_scores_1_for_counting_presses_and_0_for_guessing(counts_presses, score):
    task, total = tasks.TASKS["switch"], 0
    env = task.make_env()
    for seed in range(200):
        event, n_presses, is_over = env.reset(seed=seed)[0], 0, False
        while not is_over:
            n_presses += counts_presses and event == env.PRESS
            event, reward, is_over, *_ = env.step(n_presses % 2 if event == env.QUESTION else 2)
            total += reward
    assert (total / 200 - task.low) / (task.high - task.low) == pytest.approx(score, abs=0.1)


def test_a_lead_is_taken_within_each_round(tmp_path):
    rates = {"a": (100, 10), "b": (40, 20), "c": (60, 5)}  # Leads of 10, 2 and 12, where the medians' ratio is 6.
    samples = [
        record("default", learner, round=name, value=value)
        for name, pair in rates.items()
        for learner, value in zip((timing.OURS, "sb3-contrib"), pair, strict=True)
    ]
    assert "| sb3-contrib | 10.00 | **10.00** (2.00 to 12.00) |" in section(tmp_path, "speed", *samples)


@pytest.mark.parametrize(
    ("library", "algorithm"), [("sb3_recurrent", RecurrentPPO), ("sb3-contrib", sb3_contrib.RecurrentPPO), ("ppo", PPO)]
)
def test_every_library_is_timed_on_the_same_work(library, algorithm):
    model = workloads.learner(library, workloads.WORKLOADS["pendulum"]).func.__self__
    assert type(model) is algorithm
    assert (model.n_envs, model.n_steps, model.batch_size, model.n_epochs, model.use_sde) == (4, 1024, 128, 10, True)
