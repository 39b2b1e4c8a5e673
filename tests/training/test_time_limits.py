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
from tests.scripted import EachStep, small_model
from tests.toy_tasks import reloaded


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
        ("auto", 10, (-2, 3, -2), [1, 1 + 5, 1, 1, 1, 1, 1]),  # From the episode of 3 on, finishing is known to be better.
        ("auto", 10, (3, 1, -2), [1, 1, 1, 1, 1, 1]),  # A later failure does not change that.
        ("auto", 10, (2, -3, -1), [1, 1, 1, 1, 1 + 5, 1 + 5]),  # A better episode that is cut off does.
        ("auto", -10, (3, -2), [1, 1, 1, 1, 1 - 5]),  # Costs are still charged.
    ],
)
def test_the_rewards_that_are_stored(bootstrap, value, lengths, expected):
    assert next_rewards(valuing(value, Endings(*lengths), len(expected), bootstrap_time_limits=bootstrap)) == expected


@pytest.mark.parametrize("algorithm", [RecurrentPPO, RecurrentA2C, RecurrentTRPO, RecurrentACKTR])
def test_every_algorithm_bootstraps_unless_told_otherwise(algorithm):
    assert next_rewards(valuing(10, Endings(3, -2), 5, algorithm=algorithm))[-1] == 1 + 5
    assert next_rewards(valuing(10, Endings(3, -2), 5, algorithm=algorithm, bootstrap_time_limits="auto"))[-1] == 1


def with_next_step_resets(env):
    """A vector wrapper keeps the model from avoiding the resetting steps."""
    return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([lambda: env]))


@pytest.mark.parametrize("wrap", [lambda env: DummyVecEnv([lambda: env]), with_next_step_resets])
def test_the_returns_need_no_monitor(wrap):
    assert max(next_rewards(valuing(10, wrap(Endings(3, -2)), 8, bootstrap_time_limits=True))) == 1 + 5
    assert max(next_rewards(valuing(10, wrap(Endings(3, -2)), 8, bootstrap_time_limits="auto"))) == 1


def test_a_time_limit_outside_the_monitor_is_seen():
    env = make_vec_env(lambda: Endings(1, 9), wrapper_class=TimeLimit, wrapper_kwargs={"max_episode_steps": 2})
    assert next_rewards(valuing(10, env, 3, bootstrap_time_limits="auto")) == [1, 1, 1 + 5]


def test_a_resetting_step_is_no_episode_that_beats_every_loss():
    env = with_next_step_resets(TransformReward(Endings(-2), lambda reward: -reward))
    assert next_rewards(valuing(10, env, 5, bootstrap_time_limits="auto")) == [-1, -1 + 5, 0, -1, -1 + 5]


def test_returns_are_compared_before_they_are_normalised():
    env = VecNormalize(make_vec_env(lambda: Endings(2, -3)))  # It makes its first two rewards far larger than the next.
    rewards = next_rewards(valuing(1000, env, 5, bootstrap_time_limits="auto"))
    assert rewards[-1] > 500 and sum(rewards[:2]) > sum(rewards[2:]) - 500


def test_a_loaded_run_knows_its_returns_so_far():
    model = valuing(10, Endings(2, -3, -1), 4, bootstrap_time_limits="auto").learn(1)
    model = reloaded(model, model.env, allow_code=False, force_reset=False)
    assert next_rewards(model, reset_num_timesteps=False) == [1 + 5, 1 + 5, 1, 1]  # Two of the three steps came before.


@pytest.mark.parametrize("start_over", ["no", "new run", "set_env"])
def test_only_a_new_run_or_environment_forgets_the_best_returns(start_over):
    model = reloaded(valuing(10, Endings(3), 3, bootstrap_time_limits="auto").learn(1), Endings(-1))
    if start_over == "set_env":
        model.set_env(Endings(-1))
    assert next_rewards(model, reset_num_timesteps=start_over == "new run") == [1 if start_over == "no" else 1 + 5] * 3


def test_auto_does_not_pay_for_running_out_of_time():
    model = RecurrentPPO.auto(Endings(3, -2), n_steps=5, gamma=0.5, device="cpu")
    model.policy.value_net.bias.data.fill_(10)
    assert next_rewards(model) == [1] * 5


def test_a_misspelt_setting_is_refused():
    with pytest.raises(TypeError, match=r"`bootstrap_time_limits` must be .* It may also be 'auto'"):
        small_model(bootstrap_time_limits="Auto")


def test_so_is_one_that_a_callback_assigns():
    with pytest.raises(TypeError, match="`bootstrap_time_limits` must be"):
        small_model().learn(100, EachStep(lambda callback: setattr(callback.model, "bootstrap_time_limits", "Auto")))
