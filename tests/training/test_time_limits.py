"""What an episode that is cut off is paid for its future."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_recurrent import RecurrentA2C, RecurrentACKTR, RecurrentPPO, RecurrentTRPO
from sb3_recurrent.training import collector
from sb3_recurrent.training.time_limits import TimeLimits
from tests.scripted import EachStep, small_model
from tests.toy_tasks import reloaded

FINISHING_PAYS = (2,) * 4 + (-1,) * 20  # Luck would put the four on top less than once in a hundred times.
N_STEPS = 28


class Endings(gym.Env):
    """Pays 1 a step. The episodes have these lengths in turn, and a negative one is cut off by a time limit."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, *lengths):
        self.lengths, self.n_ended = lengths, 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        length = self.lengths[self.n_ended % len(self.lengths)]
        self.time += 1
        self.n_ended += self.time == abs(length)
        return np.zeros(1, np.float32), 1.0, self.time == length, self.time == -length, {}


def valuing(value, env, n_steps, **settings):
    """Return a model whose critic always says `value`, with a discount of a half."""
    model = small_model(env, n_steps=n_steps, gamma=0.5, learning_rate=0, **settings)
    with torch.no_grad():
        model.policy.value_net.weight.zero_()
        model.policy.value_net.bias.fill_(value)
    return model


def next_rewards(model, **kwargs):
    return model.learn(1, **kwargs).rollout_buffer.rewards.ravel().tolist()


@pytest.mark.parametrize(
    ("bootstrap", "value", "lengths", "expected"),
    [
        (True, 10, (3, -2), [1, 1, 1, 1, 1 + 5]),
        (False, 10, (1, -2), [1, 1, 1]),
        (False, -10, (1, -2), [1, 1, 1]),
        ("auto", 10, (1, -2), [1, 1, 1 + 5]),  # Ending early is a failure, as in balancing.
        ("auto", 10, (2, -2), [1, 1, 1, 1 + 5]),  # So is ending at the very last step.
        ("auto", 10, (-2, 3, -2), [1, 1 + 5, 1, 1, 1, 1, 1 + 5]),  # One episode proves nothing.
    ],
)
def test_the_rewards_that_are_stored(bootstrap, value, lengths, expected):
    assert next_rewards(valuing(value, Endings(*lengths), len(expected), bootstrap_time_limits=bootstrap)) == expected


def last_reward(value, lengths, **settings):
    """Return the reward that is stored for the last step of these episodes, under `"auto"`."""
    model = valuing(value, Endings(*lengths), sum(map(abs, lengths)), bootstrap_time_limits="auto", **settings)
    return next_rewards(model)[-1]


@pytest.mark.parametrize(
    ("value", "lengths", "expected"),
    [
        (10, FINISHING_PAYS, 1),
        (-10, FINISHING_PAYS, 1 - 5),  # Costs are still charged.
        (10, (*FINISHING_PAYS, 1, -1), 1),  # A later failure changes nothing,
        (10, (*FINISHING_PAYS, -9, -1), 1),  # nor does one lucky episode that is cut off.
        (10, (*FINISHING_PAYS, -9, -9, -1), 1 + 5),
        (10, (-1,) * 40 + (9, 9, -1), 1 + 5),  # Two lucky failures, however rare failures are.
        (10, (1,) * 30 + (2,) * 5 + (-1, -1), 1 + 5),  # Most episodes fail, so some lucky ones are to be expected.
    ],
)
def test_auto_stops_paying_once_finishing_has_clearly_earned_more(value, lengths, expected):
    assert last_reward(value, lengths) == expected


@pytest.mark.parametrize("share_of_failures", [0.1, 0.5, 0.9])
def test_auto_goes_on_paying_in_a_noisy_survival_task(share_of_failures):
    """Each of 100 steps pays 0.01 and far more noise. A failure comes in the last ten."""
    rng, env, n_unpaid = np.random.default_rng(0), DummyVecEnv([Endings]), 0
    for _ in range(10):
        limits = TimeLimits(env, "auto", {})
        for fails in rng.random(200) < share_of_failures:
            earned = rng.normal(0.01, 1, rng.integers(90, 100) if fails else 100).sum(keepdims=True)
            limits.record(
                np.ones(1, bool), earned, collector.Endings([0], [], []) if fails else collector.Endings([], [0], [])
            )
            n_unpaid += limits.highest_value == 0
    assert n_unpaid < 0.02 * 2000


@pytest.mark.parametrize("algorithm", [RecurrentPPO, RecurrentA2C, RecurrentTRPO, RecurrentACKTR])
def test_every_algorithm_bootstraps_unless_told_otherwise(algorithm):
    assert next_rewards(valuing(10, Endings(*FINISHING_PAYS), N_STEPS, algorithm=algorithm))[-1] == 1 + 5
    assert last_reward(10, FINISHING_PAYS, algorithm=algorithm) == 1


def with_next_step_resets(env):
    """A vector wrapper keeps the model from avoiding the resetting steps."""
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([lambda: env]))


@pytest.mark.parametrize("wrap", [lambda env: DummyVecEnv([lambda: env]), with_next_step_resets])
def test_the_returns_need_no_monitor(wrap):
    rewards = next_rewards(valuing(10, wrap(Endings(*FINISHING_PAYS, *[-1] * 40)), 52, bootstrap_time_limits="auto"))
    assert max(rewards) == 1 + 5 and max(rewards[-2:]) == 1


def test_a_time_limit_outside_the_monitor_is_seen():
    env = make_vec_env(lambda: Endings(1, 9), wrapper_class=TimeLimit, wrapper_kwargs={"max_episode_steps": 2})
    model = valuing(10, env, 3, bootstrap_time_limits="auto").learn(1)
    assert model._returns_by_ending["best"] == {"terminated": [1], "truncated": [2]}


def test_a_resetting_step_is_no_episode_that_beats_every_loss():
    env = with_next_step_resets(TransformReward(Endings(-2), lambda reward: -reward))
    model = valuing(10, env, 5, bootstrap_time_limits="auto").learn(1)
    assert model._returns_by_ending["best"] == {"terminated": [], "truncated": [-2, -2]}


def test_returns_are_compared_before_they_are_normalised():
    model = valuing(10, VecNormalize(make_vec_env(lambda: Endings(2, -3))), 5, bootstrap_time_limits="auto").learn(1)
    assert model._returns_by_ending["best"] == {"terminated": [2], "truncated": [3]}


def test_a_loaded_run_knows_its_returns_so_far():
    model = valuing(10, Endings(2, -3, -1), 4, bootstrap_time_limits="auto").learn(1)
    model = reloaded(model, model.env, allow_code=False, force_reset=False).learn(1, reset_num_timesteps=False)
    assert model._returns_by_ending["best"] == {"terminated": [2, 2], "truncated": [1, 3]}  # Two of the three came before.


@pytest.mark.parametrize("start_over", ["no", "new run", "set_env"])
def test_only_a_new_run_or_environment_forgets_the_best_returns(start_over):
    model = reloaded(valuing(10, Endings(*FINISHING_PAYS), N_STEPS, bootstrap_time_limits="auto").learn(1), Endings(-1))
    if start_over == "set_env":
        model.set_env(Endings(-1))
    assert set(next_rewards(model, reset_num_timesteps=start_over == "new run")) == {1 if start_over == "no" else 1 + 5}


def test_auto_does_not_pay_for_running_out_of_time():
    model = RecurrentPPO.auto(Endings(*FINISHING_PAYS), n_steps=N_STEPS, gamma=0.5, device="cpu")
    model.policy.value_net.bias.data.fill_(10)
    assert next_rewards(model)[-1] == 1


def test_a_misspelt_setting_is_refused():
    with pytest.raises(TypeError, match=r"`bootstrap_time_limits` must be .* It may also be 'auto'"):
        small_model(bootstrap_time_limits="Auto")


def test_so_is_one_that_a_callback_assigns():
    with pytest.raises(TypeError, match="`bootstrap_time_limits` must be"):
        small_model().learn(100, EachStep(lambda callback: setattr(callback.model, "bootstrap_time_limits", "Auto")))
