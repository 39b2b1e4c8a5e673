"""One run on a public task, built by rl-zoo from the YAML entry that `sb3-recurrent train` would read."""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from statistics import mean
from typing import Any

import minigrid  # noqa: F401  (registers its tasks)
import numpy as np
import popgym  # noqa: F401  (registers its tasks)
import rl_zoo3
import sb3_contrib
import yaml
from gymnasium import spaces
from rl_zoo3 import exp_manager
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization, unwrap_vec_normalize

import sb3_recurrent.zoo  # noqa: F401  (makes `ppo_lstm` ours)

TEST_SEED, N_TEST_ENVS, N_TEST_EPISODES = 10**6, 20, 200
N_CURVE_POINTS = 20
_MEMORY_OPTIONS = ("memory", "memory_kwargs", "critic_memory", "lstm_hidden_size", "enable_critic_lstm")


def plain_ppo(env: VecEnv, gamma: float = 0.99, normalize_value: bool = False, **arguments: Any) -> PPO:
    """SB3's PPO, which has no `normalize_value` and gets scaled rewards in its place."""
    if normalize_value:
        env = unwrap_vec_normalize(env) or VecNormalize(env, norm_obs=False, gamma=gamma)
        env.norm_reward = True
    if not np.issubdtype(env.observation_space.dtype, np.floating):  # SB3's buffer would round normalised observations.
        env.observation_space = spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return PPO(env=env, gamma=gamma, **arguments)


rl_zoo3.ALGOS.update(plain_ppo=plain_ppo, sb3_contrib=sb3_contrib.RecurrentPPO)


@dataclass(frozen=True)
class Learner:
    """One of rl-zoo's algorithms, and what it changes in the task's entry and in that entry's `policy_kwargs`."""

    algo: str = "ppo_lstm"
    settings: dict[str, Any] = field(default_factory=dict)
    policy_kwargs: dict[str, Any] = field(default_factory=dict)

    def changes_to(self, entry: dict[str, Any]) -> dict[str, Any]:
        policy_kwargs = eval(entry["policy_kwargs"], vars(exp_manager)) | self.policy_kwargs
        if self.algo != "plain_ppo":
            return self.settings | {"policy_kwargs": policy_kwargs}
        memoryless = {name: value for name, value in policy_kwargs.items() if name not in _MEMORY_OPTIONS}
        batch_size = entry.get("batch_size", 128)  # RecurrentPPO's default, which is twice PPO's.
        return self.settings | {"policy": "MlpPolicy", "batch_size": batch_size, "policy_kwargs": memoryless}


class TrainingCurve(BaseCallback):
    """The returns of the training episodes, by the share of the budget in which they ended."""

    def __init__(self, budget: int) -> None:
        super().__init__()
        self.budget = budget
        self.returns: list[list[float]] = [[] for _ in range(N_CURVE_POINTS)]

    def _on_step(self) -> bool:
        point = min(self.num_timesteps * N_CURVE_POINTS // self.budget, N_CURVE_POINTS - 1)
        self.returns[point] += [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        return True

    def means(self) -> list[float | None]:
        return [round(mean(returns), 3) if returns else None for returns in self.returns]


def find_entry(env_id: str) -> tuple[str, dict[str, Any]]:
    """Our file's entry or else the zoo's, with that file's path."""
    for package in "sb3_recurrent.cli", "rl_zoo3":
        path = files(package) / "hyperparams" / "ppo_lstm.yml"
        if entry := yaml.safe_load(path.read_text()).get(env_id):
            return str(path), entry
    raise ValueError(f"No ppo_lstm.yml has an entry for {env_id}.")


@contextlib.contextmanager
def experiment(env_id: str, learner: Learner, seed: int) -> Iterator[tuple[BaseAlgorithm, VecEnv, int]]:
    """The untrained model, the test environments and the budget."""
    path, entry = find_entry(env_id)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        options = {"config": path, "hyperparams": learner.changes_to(entry), "eval_freq": -1, "verbose": 0, "device": "cpu"}
        manager = exp_manager.ExperimentManager(argparse.Namespace(), learner.algo, env_id, folder, seed=seed, **options)
        model, _ = manager.setup_experiment()
        manager.seed, manager.eval_env_kwargs = TEST_SEED, manager.env_kwargs
        yield model, manager.create_envs(N_TEST_ENVS, eval_env=True), manager.n_timesteps


def train_and_test(env_id: str, learner: Learner, seed: int) -> dict[str, Any]:
    """The test plays the final weights deterministically. Nothing is chosen by it, or by any earlier evaluation."""
    with experiment(env_id, learner, seed) as (model, test_env, budget):
        curve = TrainingCurve(budget)
        model.learn(budget, curve)
        if unwrap_vec_normalize(test_env):
            sync_envs_normalization(model.get_env(), test_env)
        returns, _ = evaluate_policy(model, test_env, N_TEST_EPISODES, return_episode_rewards=True)
    rewarded = mean(float(value > 0) for value in returns)
    return {"budget": budget, "return": round(mean(returns), 3), "rewarded": rewarded, "curve": curve.means()}


def time_training(env_id: str, learner: Learner, n_steps: int) -> dict[str, Any]:
    """The wall time of the first `n_steps` of a run, after a throwaway rollout has loaded or compiled all code."""
    for steps in 1, n_steps:
        with experiment(env_id, learner, seed=0) as (model, _, _):
            start = time.perf_counter()
            model.learn(steps)
            seconds = time.perf_counter() - start
    return {"steps": model.num_timesteps, "seconds": round(seconds, 1)}
