"""Each kind of action is learnt, and a task that needs memory is learnt from each kind of observation."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_recurrent import RecurrentPPO

SEED = 0
SETTINGS = {"n_steps": 16, "batch_size": 64, "n_epochs": 4, "gamma": 0.5, "device": "cpu"}


class Identity(gym.Env):
    """Repeat the observation. An episode pays at most 1."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.observation_space.sample()
        return self.target, {}

    def step(self, action):
        error = (
            np.abs(action - self.target).mean() if isinstance(self.action_space, spaces.Box) else np.any(action != self.target)
        )
        return self.target, 1 - float(error), True, False, {}


@pytest.mark.parametrize(
    ("space", "use_sde"),
    [
        (spaces.Discrete(3, start=-1), False),
        (spaces.MultiDiscrete([3, 2], start=[1, -1]), False),
        (spaces.MultiBinary(3), False),
        (spaces.Box(-1, 1, (2, 1)), False),
        (spaces.Box(-1, 1, (2,)), True),
    ],
)
def test_identity(space, use_sde):
    env = make_vec_env(lambda: Identity(space), 8, seed=SEED)
    options = {"lstm_hidden_size": 16, "net_arch": [], "log_std_init": -1}
    model = RecurrentPPO(
        "MlpLstmPolicy", env, 1e-2, use_sde=use_sde, sde_sample_freq=1, policy_kwargs=options, seed=SEED, **SETTINGS
    )
    assert evaluate_policy(model.learn(4000), env, 200)[0] > 0.8  # A constant action scores at most 0.5.


class Recall(gym.Env):
    """A bit shows at the first of four steps, and the last action must repeat it."""

    def __init__(self, form):
        self.form, self.action_space = form, spaces.Discrete(2)
        self.observation_space = {
            "vector": spaces.Box(0, 1, (2,)),
            "dict": spaces.Dict({"cue": spaces.Discrete(3), "time": spaces.Box(0, 1, (1,))}),
            "image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
        }[form]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.time = int(self.np_random.integers(2)), 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), float(self.time == 4 and action == self.bit), self.time == 4, False, {}

    def observe(self):
        lamps = np.eye(2, dtype=np.float32)[self.bit] * (self.time == 0)
        if self.form == "dict":
            return {"cue": self.bit if self.time == 0 else 2, "time": np.float32([self.time / 4])}
        return lamps if self.form == "vector" else np.tile(255 * lamps.astype(np.uint8).repeat(18), (36, 1))[..., None]


@pytest.mark.parametrize(("form", "policy"), [("vector", "MlpPolicy"), ("dict", "MultiInputPolicy"), ("image", "CnnPolicy")])
def test_a_task_that_needs_memory_is_learnt(form, policy):
    env = make_vec_env(lambda: Recall(form), 8, seed=SEED)
    options = {"lstm_hidden_size": 16} | ({"features_extractor_kwargs": {"features_dim": 16}} if form == "image" else {})
    model = RecurrentPPO(policy, env, 1e-3 if form == "image" else 3e-3, policy_kwargs=options, seed=SEED, **SETTINGS)
    assert evaluate_policy(model.learn(2500), env, 200)[0] > 0.95  # The last observation is the same for both bits.
