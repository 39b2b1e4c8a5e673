import numpy as np
import pytest

from sb3_recurrent.rollouts.buffer import choose_gae_lambda
from tests.scripted import collected, small_model

COINS = np.tile([1.0, -1.0], 50)


@pytest.mark.parametrize(
    ("errors", "rewards", "expected"),
    [
        (COINS, COINS, 0.3),  # The kurtosis is 1, and 1 - 2 / 1 is below the floor.
        (np.r_[COINS, np.zeros(900)], np.r_[COINS, np.zeros(900)], 0.8),  # One step in ten: 1 - 2 / 10.
        (np.r_[COINS, np.zeros(9900)], np.r_[COINS, np.zeros(9900)], 0.95),
        (COINS, np.ones(100), 0.95),
        (COINS, np.tile([1.0, 1, -1, -1], 25), 0.95),  # The rewards explain none of the errors.
        (np.zeros(100), COINS, 0.95),
    ],
)
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_lambda_is_low_only_where_surprising_rewards_are_dense(errors, rewards, expected, unit):
    assert choose_gae_lambda(unit * errors, unit * rewards) == pytest.approx(expected)


def test_the_advantages_are_those_of_the_lambda_that_was_chosen():
    chosen = collected(small_model(gae_lambda="auto"), 1).rollout_buffer
    fixed = collected(small_model(gae_lambda=chosen.last_gae_lambda), 1).rollout_buffer
    assert chosen.gae_lambda == "auto" and 0.3 <= chosen.last_gae_lambda < 0.95  # The scripted rewards are pure noise.
    np.testing.assert_array_equal(chosen.advantages, fixed.advantages)
