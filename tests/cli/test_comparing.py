"""`evaluate` and `compare`."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image
from scipy import stats

from sb3_recurrent import Agent, RecurrentPPO
from sb3_recurrent.analysis.logs import read_episodes
from sb3_recurrent.cli import main
from sb3_recurrent.cli.compare import report
from sb3_recurrent.cli.environments import OneHotParts
from sb3_recurrent.cli.evaluate import LIKELIEST, SAMPLED, Result
from sb3_recurrent.cli.intervals import difference, mean_of_runs
from tests.deploy.helpers import VECTOR, Noise

TRAIN = "train --env CartPole-v1 -conf tiny.yml -n 32 --n-jobs 1"
RUNS = [f"logs/ppo_lstm/CartPole-v1_{number}" for number in (1, 2, 3, 4)]
COMPARE = "compare -conf tiny.yml --episodes 4 --n-jobs 1"


def returns_by_hand(run, seeds):
    agent, env, returns = Agent(RecurrentPPO.load(f"{run}/CartPole-v1.zip")), gym.make("CartPole-v1"), []
    for seed in seeds:
        obs, is_over, total = env.reset(seed=seed)[0], False, 0
        agent.reset()
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
            is_over, total = terminated or truncated, total + reward
        returns.append(total)
    return returns


def t_interval(values):
    return pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_evaluate_plays_the_same_episodes_in_every_run_and_groups_the_seeds(command, capsys):
    command(f"{TRAIN} --seed 0 1")
    command(f"{TRAIN} --seed 2 -params gamma:0.5")
    found = json.loads(command("evaluate --json --episodes 7 --n-envs 3 --seed 20", *RUNS[:3], RUNS[0]))
    expected = [returns_by_hand(run, [found["first_episode_seed"] + index for index in range(7)]) for run in RUNS[:3]]
    assert [run["returns"] for run in found["runs"]] == expected
    assert [run["interval"] for run in found["runs"]] == list(map(t_interval, expected))
    means = np.mean(expected[:2], axis=1)
    luck = [stats.sem(sample) * stats.t.ppf(0.975, len(sample) - 1) for sample in (means, np.mean(expected[:2], axis=0))]
    interval = pytest.approx((means.mean() - np.hypot(*luck), means.mean() + np.hypot(*luck)))
    (over_seeds,) = found["over_seeds"]
    assert over_seeds.pop("other_way")["actions"] == "sampled"
    assert over_seeds == {"runs": RUNS[:2], "actions": "likeliest", "mean": pytest.approx(means.mean()), "interval": interval}
    last_line = command("evaluate --deterministic --episodes 7 --seed 20", *RUNS[:2]).splitlines()[-1].split()
    assert last_line[:2] + last_line[-2:] == ["all", "runs", "2", "seeds"]
    assert float(last_line[2]) == pytest.approx(means.mean(), rel=1e-3)

    command(f"{TRAIN} --seed 0")
    assert main(["evaluate", "--episodes=2", RUNS[0], RUNS[3]]) == 0
    printed = capsys.readouterr()
    assert "has the seed of" in printed.err and "seeds" not in printed.out


def test_evaluate_does_not_pass_unlike_models_off_as_seeds(command, capsys):
    command(f"{TRAIN} --seed 0 1")
    for name, run in zip("ab", RUNS, strict=False):
        shutil.copy(f"{run}/CartPole-v1.zip", f"{name}.zip")
    assert "seeds" not in command("evaluate a.zip b.zip --env CartPole-v1 --episodes 2")
    cut_short = RecurrentPPO.load("b.zip")
    cut_short.num_timesteps = 10
    cut_short.save(f"{RUNS[1]}/CartPole-v1.zip")
    assert main(["evaluate", "--episodes=2", *RUNS[:2]]) == 0
    assert f"{RUNS[1]} has trained 10 steps and {RUNS[0]} 32" in capsys.readouterr().err


def test_evaluate_cuts_off_long_episodes_and_averages_a_trial(command):
    command(f"{TRAIN} --seed 0")
    assert json.loads(command("evaluate --json --episodes 2 --max-steps 3"))["runs"][0]["returns"] == [3, 3]
    command("train --env CueRecall-v0 -conf tiny.yml --env-kwargs delay:1 -params policy_kwargs:dict(reset_memory=False)")
    returns = json.loads(command("evaluate --env CueRecall-v0 --json --episodes 3"))["runs"][0]["returns"]
    assert all(0 < mean < 1 for mean in returns)  # One episode's return is 0 or 1.


class Tiny(Noise):
    """Pays 1e-9 in each episode, of one step, and notes a random number of each."""

    drawn = []

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        Tiny.drawn.append(self.np_random.random())
        return result

    def step(self, action):
        return super().step(action)[0], 1e-9, True, False, {}


gym.register("Tiny-v0", Tiny, disable_env_checker=True)


@pytest.mark.parametrize("algo", ["ppo_lstm", "ppo -params policy:MlpPolicy policy_kwargs:{}"])
def test_runs_share_no_episodes_with_each_other_or_with_evaluation(command, algo):
    start = f"train --env Tiny-v0 -conf tiny.yml -n 32 --algo {algo}"
    lines = [f"{start} --seed {seed} --resume {seed}" for seed in (0, 1, 32)]
    lines += ["train --resume 0 -n 64 --eval-freq -1", "evaluate 0 --episodes 4", "evaluate 0 --episodes 4 --seed 1"]
    episodes = []
    for line in lines:
        Tiny.drawn.clear()
        command(line)
        episodes.append(set(Tiny.drawn))
    assert len(set.union(*episodes)) == sum(map(len, episodes))
    Tiny.drawn.clear()
    command("enjoy 0 --no-render -n 1")
    assert set(Tiny.drawn) <= episodes[4]


def test_small_returns_are_not_rounded_away(command):
    assert "0.00 +/-" not in command("train --env Tiny-v0 -conf tiny.yml -n 32 --resume run")
    assert {*read_episodes(Path("run")).values} == {*np.load("run/evaluations.npz")["results"].ravel()} == {1e-9}
    assert json.loads(command("evaluate run --json --episodes 2"))["runs"][0]["returns"] == [1e-9, 1e-9]
    assert "Mean reward: 1e-09 +/- 0.00" in command("enjoy run --no-render -n 2")
    assert "2e-09" in report({"memory": np.full((3, 2), 500.0), "no memory": np.full((3, 2), 2e-9)}, 1000)


def test_a_difference_has_welchs_interval_where_episodes_do_not_vary():
    first, second = np.array([3.0, 4.5, 9.0]), np.array([1.0, 1.2, 0.5, 2.0])
    estimate = difference(first[:, None].repeat(5, axis=1), second[:, None].repeat(5, axis=1))
    assert estimate.interval == pytest.approx(tuple(stats.ttest_ind(first, second, equal_var=False).confidence_interval()))


def test_seeds_that_agree_leave_the_luck_of_the_episodes():
    heads = np.tile([1.0] * 57 + [0.0] * 43, (3, 1))  # Every seed always guesses heads, or always tails.
    assert mean_of_runs(heads).interval == t_interval(heads[0])
    assert difference(heads, 1 - heads).interval == t_interval(2 * heads[0] - 1)


def test_the_luck_of_the_episodes_widens_the_interval_over_seeds():
    # Standard errors of 1 over two seeds and 2 over two episodes. With one degree of freedom, t is 12.7062.
    margin = 12.7062 * np.sqrt(1**2 + 2**2)
    assert mean_of_runs(np.add.outer([-1.0, 1.0], [-2.0, 2.0])).interval == pytest.approx((-margin, margin))


@pytest.mark.parametrize(
    ("none", "frames", "verdict"),
    [
        ([1, 2, 3], [2, 3, 4], "is better than no memory and 4 frames."),
        ([1, 2, 3], [2, 9, 10], "is better than no memory, and is not clearly different from 4 frames."),
        ([9, 10, 11], [20, 21, 22], "is not clearly different from no memory, and is worse than 4 frames."),
        ([9, 10, 11], [8, 10, 11], "is not clearly different from no memory or 4 frames."),
        ([1, 1], [1, 1], "No verdict: it takes at least 3 seeds to tell a difference from luck."),
        ([1], [1], "No verdict: it takes at least 3 seeds to tell a difference from luck."),
    ],
)
def test_the_verdict_claims_what_the_seeds_show(none, frames, verdict):
    means = {"memory": [9, 10, 11][: len(none)], "no memory": none, "4 frames": frames}
    assert report({agent: np.outer(own, np.ones(5)) for agent, own in means.items()}, 1000).endswith(verdict)


def test_compare_trains_three_agents_and_goes_on_where_it_stopped(command):
    own = "policy_kwargs:dict(lstm_hidden_size=8,net_arch=[4],previous_action=True,clock=True)"
    line = f"{COMPARE} --env NBack-v0 --env-kwargs length:8 --frames 3 -o out/c.png -params {own}"
    assert command(f"{line} --seed 0 -n 32").count("Training") == 3
    root = Path("logs/compare/NBack-v0")
    memory, none, frames = (RecurrentPPO.load(root / name / "seed_0/NBack-v0") for name in ("memory", "no_memory", "3_frames"))
    assert none.policy_kwargs == frames.policy_kwargs
    assert none.policy_kwargs == memory.policy_kwargs | {"memory": "none"}
    assert none.observation_space == memory.observation_space
    assert frames.observation_space.shape == (3 * memory.observation_space.n,)
    with Image.open("out/c.png") as picture:
        assert np.ptp(np.asarray(picture.convert("L"))) > 100

    again = command(f"{line} --seed 0 1 -n 32")
    assert (again.count("Already trained"), again.count("Training")) == (3, 3)
    assert command(f"{line} --seed 0 -n 64").count("from 32 to 64 steps") == 3
    assert "is a run of 64 steps" in command(f"{line} --seed 0 -n 32", exit_code=1)
    assert "was started without setting `gamma`" in command(f"{line} gamma:0.5 --seed 0 -n 64", exit_code=1)


def test_compare_carries_masks_and_takes_the_entrys_own_frames_from_the_baseline(command):
    """The environment asserts that every action is legal."""
    command(f"{COMPARE} --env MaskedNoise-v0 --seed 0 -n 32 --stochastic -params frame_stack:5 policy:MlpLnLstmPolicy")
    shapes = [RecurrentPPO.load(path).observation_space.shape[0] for path in sorted(Path().glob("logs/**/*-v0.zip"))]
    assert shapes == [n_frames * VECTOR.shape[0] for n_frames in (5, 5, 1)]


@pytest.mark.parametrize(("env", "seen"), [("Pendulum-v1", "when an episode starts."), ("FrozenLake-v1", "the time.")])
def test_the_baselines_keep_autos_clock_and_last_action(command, env, seen):
    Path("tiny.yml").write_text("default: {auto: true, n_envs: 1, n_steps: 8, policy_kwargs: {memory: gru}}")
    printed = command(f"{COMPARE} --env {env} --env-kwargs max_episode_steps:2 --seed 0 -n 8")
    frames, memory, none = (RecurrentPPO.load(path).policy_kwargs for path in sorted(Path().glob("logs/**/*-v1.zip")))
    assert frames == none == memory | {"memory": "none", "observation_change": False, "rewind_memory": False}
    assert f"All three agents see their last action and {seen}" in printed


def test_no_lead_comes_from_a_baseline_whose_likeliest_actions_get_stuck(command, monkeypatch):
    def evaluated(job, _):
        sampled = Result("", None, 0, np.full(4, 7.0), SAMPLED)
        return Result("", None, 0, np.full(4, 0.0 if job.folder.parent.name == "no_memory" else 7.0), LIKELIEST, sampled)

    monkeypatch.setattr("sb3_recurrent.cli.compare.train_all", lambda *_: None)
    monkeypatch.setattr("sb3_recurrent.cli.compare._draw_curves", lambda *_: None)
    monkeypatch.setattr("sb3_recurrent.cli.compare._evaluated", evaluated)
    printed = command(f"{COMPARE} --env CueRecall-v0")
    assert "is not clearly different from no memory or 4 frames" in printed and "the likeliest: no memory." in printed
    assert printed.split("sampled actions  ")[1].split()[2:9] == ["no", "memory", "0.000", "0.000", "to", "0.000", "7.000"]


def test_the_baselines_do_not_get_back_the_options_that_a_flag_has_emptied(command):
    assert "cannot be followed" in command(f"{COMPARE} --env CueRecall-v0 -params policy_kwargs:{{}}", exit_code=2)


def test_compare_needs_a_memory(command):
    Path("tiny.yml").write_text("default:\n  auto: true\n  policy_kwargs:\n    memory: none\n")
    assert "no memory to compare" in command(f"{COMPARE} --env CueRecall-v0", exit_code=1)


def test_parts_that_cannot_be_stacked_become_vectors():
    parts = {"a": spaces.Discrete(3, start=1), "b": spaces.Box(0, 1, ()), "c": spaces.Box(0, 1, (2, 1))}
    env = OneHotParts(Noise(spaces.Dict(parts)))
    seen = env.observation({"a": 2, "b": np.float32(0.5), "c": np.ones((2, 1), np.float32)})
    assert {key: part.tolist() for key, part in seen.items()} == {"a": [0, 1, 0], "b": [0.5], "c": [[1], [1]]}
    assert seen in env.observation_space
