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
