"""Balance a pole without seeing any velocity: train, save, reload and evaluate, with memory and without."""

import argparse
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_recurrent import RecurrentPPO

TASK = "CartPoleHiddenVelocity-v0"
SETTINGS = {
    "n_steps": 128,
    "batch_size": 512,
    "n_epochs": 10,
    "gae_lambda": 0.9,
    "gamma": 0.98,
    "learning_rate": LinearSchedule(3e-3, 0, 1),
    "device": "cpu",
}
NETWORK = {"ortho_init": False, "activation_fn": nn.ReLU, "net_arch": [64]}


def episode_return(model: BaseAlgorithm, normalizer: VecNormalize, seed: int) -> float:
    env = gym.make(TASK)
    obs, _ = env.reset(seed=seed)
    state, episode_start, total = None, True, 0.0
    while True:
        action, state = model.predict(normalizer.normalize_obs(obs), state, episode_start, deterministic=True)
        obs, reward, terminated, truncated, _ = env.step(action)
        episode_start, total = False, total + float(reward)
        if terminated or truncated:
            return total


def train_and_evaluate(algorithm: type[BaseAlgorithm], policy: str, network: dict, steps: int, seed: int) -> float:
    print(f"Training {algorithm.__name__} on {TASK}")
    env = VecNormalize(make_vec_env(TASK, n_envs=16), gamma=0.98)
    model = algorithm(policy, env, policy_kwargs=network, seed=seed, **SETTINGS).learn(steps, progress_bar=True)
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "agent")
        model = algorithm.load(Path(folder) / "agent", device="cpu")
    return float(np.mean([episode_return(model, env, seed=1000 + episode) for episode in range(10)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with_memory = train_and_evaluate(RecurrentPPO, "MlpLstmPolicy", NETWORK | {"lstm_hidden_size": 64}, args.steps, args.seed)
    without = train_and_evaluate(PPO, "MlpPolicy", NETWORK, args.steps, args.seed)
    print("\nMean return of 10 episodes, out of 500")
    print(f"  RecurrentPPO        {with_memory:5.0f}")
    print(f"  PPO without memory  {without:5.0f}")
