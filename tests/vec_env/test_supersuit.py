import importlib
import sys
from types import ModuleType

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from stable_baselines3.common.vec_env import VecMonitor

from sb3_recurrent import trace
from tests.scripted import collected, small_model


class Pair(ParallelEnv):
    """Two players see random numbers for three steps, and earn nothing. Then one has lost, and time is up for the other."""

    metadata, render_mode, possible_agents = {}, None, ["loser", "survivor"]

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        terminated, truncated = {"loser": self.time == 3, "survivor": False}, dict.fromkeys(self.agents, self.time == 3)
        return self.observe(), dict.fromkeys(self.agents, 0), terminated, truncated, {agent: {} for agent in self.agents}

    def observe(self):
        return {agent: self.rng.random(1, np.float32) for agent in self.agents}


@pytest.fixture
def games(monkeypatch):
    monkeypatch.setitem(sys.modules, "tinyscaler", ModuleType("tinyscaler"))  # Only for images, and not for every Python.
    supersuit = importlib.import_module("supersuit")
    players = supersuit.pettingzoo_env_to_vec_env_v1(Pair())
    return lambda: VecMonitor(supersuit.concat_vec_envs_v1(players, 2, base_class="stable_baselines3"))


def test_a_time_limit_is_paid_its_future_and_a_true_ending_is_not(games):
    model = small_model(games(), n_steps=3, gamma=0.5)
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(8)
    assert collected(model, 1).rollout_buffer.rewards.tolist() == [[0, 0, 0, 0], [0, 0, 0, 0], [0, 0.5 * 8, 0, 0.5 * 8]]


def test_a_seed_decides_the_games_and_they_do_not_repeat(games):
    first, again, other = (collected(small_model(games(), seed=seed), 1).rollout_buffer.observations for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) == first.size + other.size


def test_a_game_can_be_traced(games):
    model = small_model(games())
    np.testing.assert_array_equal(*(trace(model, games(), seed=3).observations for _ in range(2)))
