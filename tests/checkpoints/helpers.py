import io
import json
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.scripted import small_model

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
CHOICE = spaces.Discrete(3)
TORQUE = spaces.Box(-1, 1, (2,), np.float32)


class Noise(gym.Env):
    """Random observations in episodes of 3 to 9 steps, with rewards that depend on the action."""

    def __init__(self, observation_space=VECTOR, action_space=CHOICE):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = self.np_random.integers(3, 10)
        return self._observe(), {}

    def step(self, action):
        self.steps_left -= 1
        ends, times_out = self.steps_left == 0, self.np_random.random() < 0.5
        return self._observe(), float(np.sum(action)) + self.np_random.normal(), ends and not times_out, ends and times_out, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


def make_env(observation_space=VECTOR, action_space=CHOICE, n_envs=2):
    return DummyVecEnv([lambda: Noise(observation_space, action_space)] * n_envs)


make_model = partial(small_model, default_env=make_env, net_arch=[4], n_steps=8)


def saved(model, **kwargs):
    stream = io.BytesIO()
    model.save(stream, **kwargs)
    return stream


def members_of(stream):
    with zipfile.ZipFile(stream) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream


def with_entries(stream, **entries):
    members = members_of(stream)
    return zipped(members | {"data": json.dumps(json.loads(members["data"]) | entries)})


def with_tensors(stream, name, state):
    content = io.BytesIO()
    torch.save(state, content)
    return zipped(members_of(stream) | {name: content.getvalue()})


def play(model, n_steps=6):
    """Every action and state on a fixed run of observations, with a new episode half-way, as one vector."""
    state, outputs = None, []
    for step in range(n_steps):
        model.observation_space.seed(step)
        action, state = model.predict(model.observation_space.sample(), state, np.array([step % 4 == 0]), deterministic=True)
        outputs += [np.ravel(part) for part in (action, *state)]
    return np.concatenate(outputs)


def assert_same_parameters(model, other):
    ours, theirs = model.get_parameters(), other.get_parameters()
    torch.testing.assert_close(ours["policy"], theirs["policy"], rtol=0, atol=0)
    torch.testing.assert_close(moments_by_name(ours), moments_by_name(theirs), rtol=0, atol=0)


def moments_by_name(parameters):
    """The optimizer's state. A parameter's position in it depends on whether the critic has a group of its own."""
    optimizer = parameters["policy.optimizer"]
    groups = optimizer["param_groups"]
    names = {at: name for group in groups for at, name in zip(group["params"], group["param_names"], strict=True)}
    return {names[at]: moments for at, moments in optimizer["state"].items()}
