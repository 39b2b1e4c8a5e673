"""Toy environments with known answers, for masks, mixed actions, nested observations, windows and cloning."""

import copy
import io
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_recurrent import evaluate_policy
from sb3_recurrent.envs import FlattenNestedObservation
from tests.scripted import sharpened, small_model

SEED = 0


# Settings that learn these tasks within seconds.
tiny_model = partial(
    small_model,
    hidden_size=16,
    net_arch=[],
    short_window=False,
    n_steps=16,
    batch_size=64,
    n_epochs=4,
    learning_rate=1e-2,
    seed=SEED,
)
sharpen = partial(sharpened, gain=200)


def many(make_env, n_envs=8):
    return make_vec_env(make_env, n_envs, wrapper_class=FlattenNestedObservation)


def score(model, env, n_episodes=100, deterministic=True):
    env.reset(seed=1234)
    return evaluate_policy(model, env, n_episodes, deterministic=deterministic, warn=False)[0]


def reloaded(model, env=None, **kwargs):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return type(model).load(file, env, device="cpu", **kwargs)


def replay_error(model):
    """After one rollout with unchanged weights, how far training's log-probabilities are from the collected ones."""
    model.update = lambda: None
    model.learn(1)
    del model.update
    with torch.no_grad():
        batches = model.rollout_buffer.minibatches(7)
        return max((model.policy.evaluate_sequences(b).log_prob - b.old_log_prob).abs().max().item() for b in batches)


def play(env, choose, n_episodes, seed=0):
    """Episodes as dicts of lists, recorded step by step from `choose(env)`."""
    episodes = []
    for index in range(n_episodes):
        episode = {"observations": [env.reset(seed=seed + index)[0]], "actions": []}
        done = False
        while not done:
            if env.has_wrapper_attr("action_masks"):
                episode.setdefault("action_masks", []).append(env.get_wrapper_attr("action_masks")())
            episode["actions"].append(choose(env.unwrapped))
            observation, _, terminated, truncated, _ = env.step(episode["actions"][-1])
            episode["observations"].append(observation)
            done = terminated or truncated
        episodes.append(episode)
    return episodes


class Recall(gym.Env):
    """A sign of -1 or 1, then blanks; the last action earns up to 1 for matching the sign. Without memory the best is 0.5."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=2):
        self.length = length
        self.action_space = copy.deepcopy(self.action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.sign = 0, int(self.np_random.choice([-1, 1]))
        return self.observe(self.sign), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        reward = self.reward(action) if self.time == self.length else 0.0
        return self.observe(0), reward, self.time == self.length, False, {}

    def observe(self, sign):
        return np.array([sign], np.float32)

    def reward(self, action):
        return float(action == self.answer())

    def answer(self):
        return int(self.sign > 0)


class AnyActionRecall(Recall):
    """`Recall` in any action space. The answer is each part's highest value for 1, and its lowest for -1."""

    def __init__(self, action_space, length=2):
        self.action_space = action_space
        super().__init__(length)

    def answer(self):
        return _extreme(self.action_space, self.sign > 0)

    def reward(self, action):
        return _closeness(self.action_space, action, self.answer())


def _extreme(space, is_high):
    if isinstance(space, spaces.Dict):
        return {key: _extreme(part, is_high) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_extreme(part, is_high) for part in space)
    if isinstance(space, spaces.Box):
        return space.high if is_high else space.low
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, is_high, np.int8)
    return space.start + is_high * ((space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1)


def _closeness(space, action, answer):
    """That of the worst part."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        return min(_closeness(space[key], action[key], answer[key]) for key in keys)
    if isinstance(space, spaces.Box):
        return float(1 - (np.abs(action - answer) / (space.high - space.low)).max())
    return float(np.array_equal(action, answer))


class MaskedRecall(Recall):
    """`Recall` among `n_actions`, of which the answers 0 and 1 and two random others are legal."""

    def __init__(self, n_actions=6):
        self.action_space = spaces.Discrete(n_actions)
        super().__init__()

    def observe(self, sign):
        self.mask = np.zeros(self.action_space.n, bool)
        self.mask[[0, 1, *self.np_random.integers(2, self.action_space.n, size=2)]] = True
        return super().observe(sign)

    def step(self, action):
        assert self.mask[action], "illegal action"
        return super().step(action)

    def action_masks(self):
        return self.mask


class Everything(Recall):
    """`Recall` with nested observations that hold a window and a secret for the critic, and masked mixed actions."""

    observation_space = spaces.Dict(
        market=spaces.Tuple([spaces.Box(-1, 1, (6, 2)), spaces.Discrete(3, start=-1)]), secret=spaces.Box(-1, 1, (1,))
    )
    action_space = spaces.Dict(amount=spaces.Box(-1, 1, (1,)), order=spaces.Discrete(4, start=1))

    def observe(self, sign):
        self.forbidden = self.np_random.integers(3, 5)
        window = np.zeros((6, 2), np.float32)
        window[:3] = sign
        return {"market": (window, int(self.np_random.integers(-1, 2))), "secret": np.array([self.sign], np.float32)}

    def step(self, action):
        assert action["order"] != self.forbidden, "illegal action"
        return super().step(action)

    def action_masks(self):
        return {"order": np.arange(1, 5) != self.forbidden}

    def answer(self):
        return {"amount": np.array([self.sign], np.float32), "order": 1 + (self.sign > 0)}

    def reward(self, action):
        return _closeness(self.action_space, action, self.answer())
