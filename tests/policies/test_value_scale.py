import itertools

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


def bounded(usual, *rare):
    """What becomes of some rewards, in a rollout of others, in 16 environments and with episodes of 32 steps."""
    rewards, starts = np.full((128, 16), usual, np.float32), np.zeros((128, 16))
    rewards[100, : len(rare)], starts[::32] = rare, 1
    ValueScale().bound_outliers(rewards, starts)
    assert (np.delete(rewards, 100, axis=0) == np.float32(usual)).all()
    return rewards[100, : len(rare)].tolist()


def test_rare_rewards_that_dwarf_all_others_are_bounded_and_keep_their_order():
    with pytest.warns(UserWarning, match="over 1,000 times the usual"):
        assert bounded(2, 1e6, -1e6) == [10, -10]
        assert bounded(0, 1e6, 3, 3) == [15, 3, 3]
        assert bounded(2, 1e6, 500) == [500, 500]
        assert bounded(2**-20, 1e6) == [5 * 2**-20]
        assert bounded(0, 1e6) == [1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("usual", "rare"), [(-0.01, [100]), (0, [100]), (1e-6, [-100, 10]), (1e6, [1e8]), (0, [1e6, 3e6])])
def test_goals_and_crashes_count_in_full(usual, rare):
    assert bounded(usual, *rare) == rare


@pytest.mark.filterwarnings("error")
def test_a_huge_reward_that_ends_most_episodes_counts_in_full():
    rewards, starts = np.ones((500, 2)), np.zeros((500, 2))
    rewards[[199, 399]], starts[::200] = 1e6, 1
    ValueScale().bound_outliers(rewards, starts)
    assert rewards.max() == 1e6


@pytest.mark.filterwarnings("error")
def test_a_jackpot_that_ends_one_episode_in_twelve_counts_in_full_and_so_does_the_next():
    """Bounded to five times the sure prize, it would be the worse choice."""
    rewards, starts, scale = np.full((128, 16), -0.01), np.zeros((128, 16)), ValueScale()
    rewards[31::32], starts[::32] = 5, 1
    later = rewards.copy()
    rewards[31, :4] = later[31, 0] = 10_000
    scale.bound_outliers(rewards, starts)
    scale.update(rewards.mean(), rewards.var(), rewards.size, nn.Linear(1, 1))
    scale.bound_outliers(later, starts)
    assert rewards.max() == later.max() == 10_000


def test_a_bounded_jackpot_outweighs_the_costs_of_a_hundred_steps():
    rewards, scale = np.full((128, 16), -0.01), ValueScale()
    scale.update(-0.01 / (1 - 0.99), 0, rewards.size, nn.Linear(1, 1))
    rewards[50, 0] = 10_000
    with pytest.warns(UserWarning, match="over 1,000 times the usual"):
        scale.bound_outliers(rewards, np.zeros((128, 16)))
    assert 100 * 0.01 < rewards.max() < 10


def scale_after(reward_at, n_steps):
    steps = itertools.count(1)
    env = gym.wrappers.TransformReward(Scripted([10]), lambda noise: reward_at(next(steps), noise))
    return small_model(env, normalize_value=True, n_steps=250, batch_size=250, n_epochs=1).learn(n_steps).policy.value_scale


@pytest.mark.filterwarnings("ignore:A few rewards")
def test_a_glitch_in_every_thousand_steps_hardly_moves_the_scale():
    clean = scale_after(lambda step, noise: noise, 3000)
    glitchy = scale_after(lambda step, noise: 1e6 if step % 1000 == 7 else noise, 3000)
    assert glitchy.std.item() == pytest.approx(clean.std.item(), rel=0.2)


def test_large_rewards_that_last_are_followed_at_once():
    assert scale_after(lambda step, noise: noise * (1e6 if step > 250 else 1), 500).std.item() > 1e6
