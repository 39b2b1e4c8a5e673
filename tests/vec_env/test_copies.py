from functools import partial
from threading import Lock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.vec_env.copies import Copies


@pytest.mark.parametrize("is_dict", [False, True])
def test_copies_return_what_a_dummy_vec_env_does(is_dict):
    def make(limit):
        env = gym.make("CartPole-v1", max_episode_steps=limit)
        space = spaces.Dict(a=env.observation_space)
        return gym.wrappers.TransformObservation(env, lambda obs: {"a": obs}, space) if is_dict else env

    results = []
    for kind in Copies, DummyVecEnv:
        env = kind([partial(make, limit) for limit in (5, 100)])
        env.seed(0)
        results.append([env.reset(), *(env.step(np.ones(2, int)) for _ in range(30))])
    np.testing.assert_equal(*results)
    assert {info["TimeLimit.truncated"] for step in results[0][1:] for info in step[3] if len(info) > 1} == {False, True}


class Reusing(gym.Env):
    """Counts to 2 in one array, and returns the same `info` each time."""

    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.count = np.zeros(1, np.float32)
        self.info = {"array": self.count, "nested": [self.count]}

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.count, self.info

    def step(self, action):
        self.count += 1
        return self.count, 1.0, False, self.count[0] == 2, self.info


def test_later_steps_change_nothing_that_was_returned():
    env = Copies([Reusing])
    env.reset()
    steps = [env.step([0]) for _ in range(3)]
    assert [obs.item() for obs, *_ in steps] == [1, 0, 1]
    infos = [infos[0] for *_, infos in steps]
    assert [(info["array"].item(), info["nested"][0].item()) for info in infos] == [(1, 1), (2, 2), (1, 1)]
    assert infos[1]["terminal_observation"] == 2 and "terminal_observation" not in infos[2]


@pytest.mark.parametrize(
    "result",
    [(0, 1.0, False, {}), (0, [1, 2], False, False, {}), (0, 1.0, False, False, None), (0, 1.0, False, False, {"a": Lock()})],
)
def test_a_slip_is_named(result):
    class Slipping(Reusing):
        def step(self, action):
            return result

    with pytest.raises(ValueError, match="`step` must return"):
        RecurrentPPO.auto(Slipping, 2).learn(1)
