import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from sb3_recurrent.policies.value_scale import ValueScale
from tests.scripted import Scripted, small_model


def test_statistics_are_those_of_all_returns_and_values_do_not_move():
    rng, scale, head, x = np.random.default_rng(0), ValueScale(), nn.Linear(4, 1), torch.randn(6, 4)
    before, rollouts = scale(head(x)), [rng.normal(30, 5, 100), rng.normal(-10, 20, 300)]
    for returns in rollouts:
        scale.update(returns.mean(), returns.var(), len(returns), head)
    everything = np.concatenate(rollouts)
    assert [scale.mean.item(), scale.std.item()] == pytest.approx([everything.mean(), everything.std()], rel=1e-5)
    torch.testing.assert_close(scale(head(x)), before)


def test_old_returns_fade():
    scale, head = ValueScale(), nn.Linear(1, 1)
    for mean in [1000] * 100 + [0] * 100:
        scale.update(mean, 1, 1000, head)
    assert abs(scale.mean.item()) < 1


@pytest.mark.parametrize(("normalize_value", "is_learnt"), [(True, True), (False, False)])
def test_large_values_are_learnt_quickly_and_reported_in_reward_units(normalize_value, is_learnt):
    env = gym.wrappers.TransformReward(Scripted([1]), lambda noise: 1000 + 500 * noise)
    model = small_model(env, normalize_value=normalize_value, learning_rate=0.01, n_steps=64, batch_size=16).learn(640)
    assert (abs(model.rollout_buffer.values.mean() - 1000) < 250) == is_learnt


def rollout(rng, glitch=0.0, unit=1.0):
    """Returns and rewards of 16 environments for 128 steps."""
    rewards = unit * rng.normal(1, 1, (128, 16))
    rewards[100, 0] += glitch
    returns = np.triu(0.94 ** (np.arange(128) - np.arange(128)[:, None])) @ rewards
    return returns.ravel(), rewards.ravel()


@pytest.mark.parametrize("when", [0, 1, 8])
def test_one_huge_reward_changes_little(when):
    stds = []
    for glitch in 0, 1e6:
        rng, scale, head = np.random.default_rng(0), ValueScale(is_balanced=True), nn.Linear(1, 1)
        for index in range(when + 1):
            for_the_loss = scale.take_in(*rollout(rng, glitch * (index == when)), head)
        stds.append(scale.std.item())
    assert stds[1] < 5**0.5 * stds[0] and for_the_loss > 1e4  # The past's variance, and four times as much.


def test_large_rewards_that_last_are_followed_and_the_first_reward_at_once():
    rng, scale, head = np.random.default_rng(0), ValueScale(is_balanced=True), nn.Linear(1, 1)
    scale.take_in(*rollout(rng, unit=0), head)
    returns, rewards = rollout(rng)
    scale.take_in(returns, rewards, head)
    assert scale.std.item() == pytest.approx(np.concatenate([0 * returns, returns]).std(), rel=1e-4)
    for _ in range(20):
        scale.take_in(*rollout(rng, unit=1000), head)
    assert scale.std.item() > 1000 * returns.std()
