"""One run: train an agent on one thread, then score its final weights on new episodes, with the likeliest actions."""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecNormalize

from examples.benchmarks.tasks import TASKS, Task
from sb3_recurrent import RecurrentPPO, RecurrentSAC, TrainingWarning, evaluate_policy
from sb3_recurrent.algorithms.auto import auto_arguments, auto_env, policy_name_for

N_CURVE_POINTS, N_TEST_ENVS, TEST_SEED = 20, 50, 10**6


@dataclass(frozen=True)
class InPython:
    """An algorithm's `auto`, or else PPO's plain constructor, with these arguments, on one of `TASKS`.

    Attributes:
        budgets: The steps for each task, in place of its own.
        steps_per_call: Train in several calls of `learn`, each of which starts new episodes.
        further_steps: Then save the model, load it with one environment, and train it for this many more.
        normalizes: Train under `VecNormalize`, as rl-zoo does.
    """

    arguments: dict[str, Any] = field(default_factory=dict)
    n_envs: int = 16
    auto: bool = True
    steps_per_call: int | None = None
    further_steps: int = 0
    normalizes: bool = False
    algorithm: Any = RecurrentPPO
    budgets: dict[str, int] = field(default_factory=dict)

    def run(self, name: str, seed: int) -> dict[str, Any]:
        torch.set_num_threads(1)
        task = TASKS[name]._replace(n_steps=self.budgets.get(name, TASKS[name].n_steps))
        given = self.arguments | ({"ignore_keys": task.ignore_keys} if task.ignore_keys else {})
        env = auto_env(task.make_env, self.n_envs, given={"ignore_keys": task.ignore_keys})
        env = VecNormalize(env) if self.normalizes else env
        if self.algorithm is RecurrentSAC:
            arguments = {"policy": policy_name_for(env.observation_space)} | given
        else:
            arguments = auto_arguments(env, given) if self.auto else given
        settings = {"n_envs": self.n_envs, "n_timesteps": task.n_steps} | json.loads(json.dumps(arguments, default=repr))
        model, start = self.algorithm(env=env, seed=seed, device="cpu", **arguments), time.process_time()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TrainingWarning)
            n_steps = 0
            while n_steps < task.n_steps:
                n_steps += model.learn(self.steps_per_call or task.n_steps).num_timesteps
            if self.further_steps:
                model.save(file := io.BytesIO())
                model = self.algorithm.load(file, task.make_env(), device="cpu").learn(self.further_steps)
        seconds = time.process_time() - start

        times, lengths, returns = (
            np.concatenate(env.env_method(f"get_episode_{name}")) for name in ("times", "lengths", "rewards")
        )
        return {
            "score": round(score(model, task), 3),
            **learning_curve(times, lengths, (returns - task.low) / (task.high - task.low), task.n_steps),
            "cpu_seconds": round(seconds),
            "warnings": [str(warning.message) for warning in caught if warning.category is TrainingWarning],
            "settings": settings,
        }


@dataclass(frozen=True)
class Command:
    """A command line that trains on an environment's id, from this YAML `entry` or else from the one that it finds."""

    line: str = "sb3_recurrent train"
    entry: dict[str, Any] | None = None

    def run(self, env_id: str, seed: int) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--env", env_id, "--seed", str(seed), "--eval-freq", "-1", "--device", "cpu", "-f", folder]
            if self.entry:
                (path := Path(folder, "entry.yml")).write_text(yaml.safe_dump({env_id: self.entry}))
                flags += ["--conf-file", str(path)]
            start = os.times()
            output = run_module(*self.line.split(), *flags)
            end = os.times()

            (config,) = Path(folder).glob("*/*/*/config.yml")
            run, entry = config.parents[1], dict(yaml.unsafe_load(config.read_text()))
            flags = ["--episodes", "200", "--seed", str(TEST_SEED), "--deterministic", "--json"]
            test = run_module("sb3_recurrent", "evaluate", str(run), *flags)
            episodes = load_results(str(run))
        return {
            "score": round(json.loads(test.stdout)["runs"][0]["mean"], 3),
            **learning_curve(*(episodes[column].to_numpy() for column in "tlr"), int(entry["n_timesteps"])),
            "cpu_seconds": round(end.children_user + end.children_system - start.children_user - start.children_system),
            "warnings": re.findall(r"Diagnosis: .*", output.stderr),
            "settings": {"command": self.line} | json.loads(json.dumps(entry, default=repr)),
        }


class RandomPlay:
    """Takes each action at random, and learns nothing."""

    def run(self, name: str, seed: int) -> dict[str, Any]:
        task, total = TASKS[name], 0.0
        env = task.make_env()
        env.action_space.seed(seed)
        for episode in range(task.n_test_episodes):
            env.reset(seed=TEST_SEED + episode)
            terminated = truncated = False
            while not (terminated or truncated):
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                total += float(reward)
        return {"score": round((total / task.n_test_episodes - task.low) / (task.high - task.low), 3), "settings": {}}


def score(model: RecurrentPPO | RecurrentSAC, task: Task) -> float:
    n_envs, successes = min(N_TEST_ENVS, task.n_test_episodes), []
    env = auto_env(task.make_test_env or task.make_env, n_envs, given={"ignore_keys": task.ignore_keys})
    env.seed(TEST_SEED)
    if normalizer := model.get_vec_normalize_env():
        env = VecNormalize(env, training=False, norm_reward=False)
        env.obs_rms = normalizer.obs_rms

    def note_success(variables: dict[str, Any], _: Any) -> None:
        if variables["done"]:
            successes.append(variables["info"].get("is_success", False))

    mean_return, _ = evaluate_policy(model, env, task.n_test_episodes, callback=note_success)
    return float(np.mean(successes) if task.scores_success else (mean_return - task.low) / (task.high - task.low))


def run_module(*line: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.run([sys.executable, "-m", *line], env=environment, capture_output=True, text=True)
    if output.returncode:
        raise RuntimeError(f"`{' '.join(line)}` failed:\n{output.stderr}")
    return output


def learning_curve(times: np.ndarray, lengths: np.ndarray, scores: np.ndarray, n_steps: int) -> dict[str, Any]:
    """Summarise the training episodes that lie within the budget: their mean score, and a point for each twentieth.

    A point is the mean score of the episodes that ended in it, and the second at which the last of them did.
    """
    order = times.argsort(kind="stable")
    times, scores, points = times[order], scores[order], (lengths[order].cumsum() - 1) * N_CURVE_POINTS // n_steps
    members = [points == point for point in range(N_CURVE_POINTS)]
    return {
        "training_score": round(float(scores[points < N_CURVE_POINTS].mean()), 3),
        "curve": [round(float(scores[within].mean()), 3) if within.any() else None for within in members],
        "curve_seconds": [round(float(times[within].max()), 1) if within.any() else None for within in members],
    }
