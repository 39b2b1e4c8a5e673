"""`scale_actions="log"`."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_recurrent.spaces.actions import ActionAdapter
from tests.scripted import assert_replays_while_training, small_auto

SPACE = spaces.Box(np.float32([-100, -4000, -1e9, -2, 0]), np.float32([100, 4000, 1e9, 2, 200]))


def test_only_wide_ranges_around_0_are_curved():
    adapter = ActionAdapter(SPACE, is_squashed=True, is_logarithmic=True)
    actions = torch.tensor([[0.0], [0.5], [-1], [50]]).expand(-1, 5)
    halfway = [math.sinh(math.asinh(bound) / 2) for bound in (100, 4000)]
    expected = [[0, 0, 0, 0, 100], [halfway[0], halfway[1], halfway[0], 1, 150], [-100, -4000, -100, -2, 0], SPACE.high]
    values = adapter.to_env(actions)
    np.testing.assert_allclose(values, expected, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(adapter.code(actions[:3]), actions[:3])
    torch.testing.assert_close(adapter.encode({"": torch.tensor(values[:2])}), actions[:2])


@pytest.mark.parametrize("space", [SPACE, spaces.Box(-500, 500, (2,), np.int64), spaces.Dict(a=SPACE, b=spaces.Discrete(2))])
def test_auto_replays_and_its_actions_are_legal(space):
    model = small_auto(action_space=space)
    assert_replays_while_training(model)
    assert all(space.contains(step[2]) for env in model.env.envs for step in env.log)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("low", "high"), [(0, 1e9), (-1e12, 1), (-np.finfo(np.float32).max, np.finfo(np.float32).max)])
def test_bounds_that_nobody_means_start_with_small_actions(low, high):
    space = spaces.Box(low, high, (2,))
    model = small_auto(action_space=space)
    assert_replays_while_training(model)
    actions = np.array([step[2] for env in model.env.envs for step in env.log[:12]])
    assert all(map(space.contains, actions)) and 1 < np.abs(actions).mean() < 1000
