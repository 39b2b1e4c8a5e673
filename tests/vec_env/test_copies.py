from functools import partial
from threading import Lock
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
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


def test_autos_copies_keep_a_monitors_records_without_stepping_through_it():
    def play(env):
        env.seed(0)
        reports = []
        for _ in range(2):  # The second reset cuts episodes short.
            env.reset()
            infos = [info for _ in range(17) for info in env.step(np.ones((2, 1), np.float32))[3]]
            reports += [(info["episode"]["r"], info["episode"]["l"]) for info in infos if "episode" in info]
        records = [env.env_method(f"get_{name}") for name in ("episode_rewards", "episode_lengths", "total_steps")]
        return reports, [*records, env.get_attr("rewards"), list(map(len, env.env_method("get_episode_times")))]

    make = partial(gym.make, "Pendulum-v1", max_episode_steps=5)
    expected_reports, expected_records = play(make_vec_env(make, 2))
    env = RecurrentPPO.auto(make, 2).get_env()
    with patch.object(Monitor, "step", None):
        reports, records = play(env)
    assert len(reports) == 12 and records == expected_records
    np.testing.assert_allclose(reports, expected_reports, rtol=0, atol=1e-6)  # `Monitor` rounds.
    assert env.env_is_wrapped(Monitor) == [True, True]


def test_a_wrapper_that_is_put_around_a_copy_takes_effect():
    env = RecurrentPPO.auto("CartPole-v1", 2, env_kwargs={"max_episode_steps": 1}).get_env()
    env.envs[1] = gym.wrappers.TransformReward(env.envs[1], np.negative)
    env.reset()
    _, rewards, _, infos = env.step([0, 0])
    assert rewards.tolist() == [1, -1] and [info["episode"]["r"] for info in infos] == [1, 1]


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
