"""Environments whose episodes follow a script, and a plain step-by-step replay of a rollout to check training against."""

import copy
import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.memory import MEMORY_KINDS

KINDS = list(MEMORY_KINDS)
CRITIC_MODES = ["separate", "shared", "detached", "none"]
VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)

OBSERVATION_SPACES = {
    "box": VECTOR,
    "float64": spaces.Box(-1, 1, (2, 3), np.float64),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([3, 4]),
    "multi_discrete_grid": spaces.MultiDiscrete([[3, 4], [2, 2]], start=[[1, -2], [0, 5]]),
    "multi_binary": spaces.MultiBinary((2, 2)),
    "image": IMAGE,
    "dict": spaces.Dict({"vector": VECTOR, "symbol": spaces.Discrete(4, start=2), "image": IMAGE}),
}
ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([2, 3], start=[5, -1]),
    "multi_binary": spaces.MultiBinary(3),
    "multi_binary_grid": spaces.MultiBinary((2, 2)),
    "box": spaces.Box(-1, 1, (2,)),
    "box_grid": spaces.Box(0.1, 0.3, (2, 2), np.float64),
    "box_scalar": spaces.Box(-1, 1, ()),
}


class Scripted(gym.Env):
    """Random observations and rewards. Episodes have the given lengths, over and over; a negative one ends by time limit."""

    def __init__(self, lengths=(5, -3, 1, 9), observation_space=VECTOR, action_space=ACTION_SPACES["discrete"]):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.lengths = itertools.cycle(lengths)
        # For each step: observation, whether it began an episode, action, reward, next observation, terminated, truncated.
        self.log = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.length, self.time, self.obs = next(self.lengths), 0, self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        self.time += 1
        before, self.obs, is_over = self.obs, self.observation_space.sample(), self.time == abs(self.length)
        outcome = float(self.np_random.normal()), is_over and self.length > 0, is_over and self.length < 0
        self.log.append((before, self.time == 1, action, outcome[0], self.obs, *outcome[1:]))
        return self.obs, *outcome, {}


def scripted_envs(scripts=((5, -3, 1, 9), (-2, 30), (1, 1, -4)), **kwargs):
    return DummyVecEnv([partial(Scripted, lengths, **kwargs) for lengths in scripts])


def small_model(env=None, memory="lstm", critic="separate", policy_kwargs=None, n_layers=1, algorithm=RecurrentPPO, **kwargs):
    env = scripted_envs() if env is None else env
    space = env.observation_space
    policy = (
        "MultiInputLstmPolicy" if isinstance(space, spaces.Dict) else "CnnLstmPolicy" if space == IMAGE else "MlpLstmPolicy"
    )
    memory_kwargs = {"hidden_size": 8, "n_layers": n_layers} | ({"window": 4, "n_heads": 2} if memory == "transformer" else {})
    options = {"memory": memory, "memory_kwargs": memory_kwargs, "critic_memory": critic, "net_arch": [8]}
    settings = {"policy": policy, "n_steps": 12, "batch_size": 8, "n_epochs": 2, "seed": 0, "device": "cpu"} | kwargs
    return algorithm(env=env, policy_kwargs=options | (policy_kwargs or {}), **settings)


def sharpened(model):
    """A fresh policy is nearly uniform, which would hide a broken state."""
    with torch.no_grad():
        model.policy.action_net.weight.mul_(100)
    return model


def collected(model, n_rollouts=2):
    """The model with rollouts collected and its weights unchanged. The second starts in mid-episode."""
    model.update = lambda: None
    model.learn(n_rollouts * model.n_steps * model.n_envs)
    del model.update
    return model


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


class EachStep(BaseCallback):
    """Calls a function with the callback at every step; only `False` stops training."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


@torch.no_grad()
def plain_values(model, env_index):
    """For each logged step, the value of its observation, and of the next one with no reset between."""
    policy, memory = model.policy, model.policy.memories[-1]
    values, next_values, state = [], [], memory.initial_state(1)

    def value_of(obs, state):
        features = policy.extract_features(policy.obs_to_tensor(obs)[0])
        recalled, state = (policy.critic(features), state) if policy.critic is not None else memory.step(features, state)
        return policy.value_net(policy.mlp_extractor.forward_critic(recalled)).item(), state

    for obs, is_first, _, _, next_obs, _, _ in model.env.unwrapped.envs[env_index].log:
        value, state = value_of(obs, memory.initial_state(1) if is_first and policy.reset_memory else state)
        values.append(value)
        next_values.append(value_of(next_obs, state)[0])
    return values, next_values
