"""An environment for any spaces, and untrained models whose actions depend visibly on their state."""

import copy

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.envs import FlattenNestedObservation

VECTOR = spaces.Box(-5, 20, (3,))
IMAGE = spaces.Box(0, 255, (36, 38, 3), np.uint8)


class Noise(gym.Env):
    """Random observations, in episodes of 2 to 6 steps. It checks every action."""

    def __init__(self, observation_space=VECTOR, action_space=None):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps_left = self.np_random.integers(2, 7)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.steps_left -= 1
        return self.observation_space.sample(), float(self.np_random.normal(5)), self.steps_left == 0, False, {}


class MaskedNoise(Noise):
    """Of the first three options, one is illegal at each step."""

    def __init__(self, n_options=3, **kwargs):
        super().__init__(**kwargs)
        self.n_options = n_options

    def action_masks(self):
        return np.arange(self.n_options) != self.steps_left % 3

    def step(self, action):
        assert self.action_masks()[action] if isinstance(self.action_space, spaces.Discrete) else True
        return super().step(action)


def vec_env(n_envs=3, env_class=Noise, **kwargs):
    return DummyVecEnv([lambda: FlattenNestedObservation(env_class(**kwargs))] * n_envs)


def lively_model(env, policy="MlpLstmPolicy", use_sde=False, **policy_kwargs):
    """A fresh policy is nearly uniform, which would hide a wrong state, so the head is enlarged."""
    policy_kwargs = {"memory_kwargs": {"hidden_size": 8}, "net_arch": [8]} | policy_kwargs
    model = RecurrentPPO(policy, env, n_steps=8, n_epochs=1, seed=0, use_sde=use_sde, policy_kwargs=policy_kwargs)
    with torch.no_grad():
        model.policy.action_net.weight.mul_(500)
    return model
