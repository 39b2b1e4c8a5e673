"""Wrote the files in `release_0.2/`, with that release. Each `.json` holds what it predicted for raw observations.

Run it as `python make_release_files.py FOLDER`, under Python 3.11. It is a script, so its classes are those of `__main__`.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from sb3_recurrent import Agent, RecurrentACKTR, RecurrentPPO

VECTOR = spaces.Box(-1, 5, (3,), np.float32)
CHOICE, TORQUE = spaces.Discrete(3), spaces.Box(-9, 9, (2,), np.float32)
MIXED = spaces.Dict(gear=CHOICE, torque=TORQUE)
SMALL = {"lstm_hidden_size": 4, "net_arch": [], "critic_memory": "shared"}


class Noise(gym.Env):
    observation_space = VECTOR

    def __init__(self, action_space=TORQUE):
        self.action_space, self.n_steps = action_space, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 5, 3).astype(np.float32), {}

    def step(self, action):
        self.n_steps += 1
        return self.reset()[0], float(spaces.flatten(self.action_space, action)[0]), self.n_steps % 5 == 0, False, {}


class Squares(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim=2):
        super().__init__(observation_space, features_dim)
        self.layer = nn.Linear(3, features_dim)

    def forward(self, observations):
        return self.layer(observations**2)


def plain(env=None, algorithm=RecurrentPPO, policy_kwargs=None, **kwargs):
    policy_kwargs = SMALL | (policy_kwargs or {})
    return algorithm("MlpLstmPolicy", env or Noise(), n_steps=16, seed=0, policy_kwargs=policy_kwargs, **kwargs).learn(32)


def auto(action_space):
    policy_kwargs = {"memory_kwargs": {"hidden_size": 4, "window": 3}, "net_arch": [4]}
    return RecurrentPPO.auto(lambda: Noise(action_space), n_envs=2, n_steps=16, seed=0, policy_kwargs=policy_kwargs).learn(96)


def write(path, model, normalizer=None):
    getattr(model, "policy", model).action_net.weight.data *= 30  # A nearly fresh head would hide a change in the memory.
    model.save(path)
    agent, steps = Agent(model, normalizer), []
    for obs in np.random.default_rng(0).uniform(-1, 5, (6, 3)).round(2):
        action = spaces.flatten(model.action_space, agent.act(obs.astype(np.float32)))
        steps.append({"obs": obs.tolist(), "action": action.astype(float).round(6).tolist()})
    last_state = agent.state[0].astype(float).ravel().round(7).tolist()
    path.with_suffix(".json").write_text(json.dumps({"steps": steps, "last_state": last_state}) + "\n")


def write_run(folder):
    def command(line):
        arguments = [sys.executable, "-m", "sb3_recurrent", *line.split()]
        return subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    settings = "n_envs:2 n_steps:16 normalize:True learning_rate:'lin_0.01'"
    network = "policy_kwargs:dict(memory='gru',memory_kwargs=dict(hidden_size=4),net_arch=[],encoder_size=4)"
    saves = "--eval-freq 64 --eval-episodes 1 --save-freq 64"
    command(f"train --env Pendulum-v1 -n 96 --seed 0 -f logs {saves} --hyperparams {settings} {network}")
    (folder / "run.json").write_text(command("evaluate logs/ppo_lstm/Pendulum-v1_1 --episodes 2 --json"))
    shutil.move(folder / "logs", folder / "runs")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    for name, action_space in ("discrete", CHOICE), ("continuous", TORQUE), ("mixed", MIXED):
        write(folder / f"auto_{name}.zip", auto(action_space))
    write(folder / "acktr.zip", plain(algorithm=RecurrentACKTR))
    write(folder / "function_schedule.zip", plain(learning_rate=lambda left: 1e-2 if left > 0.3 else 1e-3 * left))
    normalizer = VecNormalize(DummyVecEnv([Noise]))
    write(folder / "normalized.zip", plain(normalizer), normalizer)
    normalizer.save(folder / "normalized.pkl")
    own_extractor = {"features_extractor_class": Squares, "activation_fn": nn.ELU}
    write(folder / "own_extractor.zip", plain(policy_kwargs=own_extractor))
    write(folder / "own_extractors_policy.pt", plain(policy_kwargs=own_extractor).policy)
    write(folder / "autos_policy.pt", auto(MIXED).policy)
    write_run(folder)
