import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tests.scripted import VECTOR, EachStep, Scripted, small_model, weights


class Spoilt(gym.Wrapper):
    """Passes the outcome of one step through `spoil`."""

    def __init__(self, env, at, spoil):
        super().__init__(env)
        self.steps_left, self.spoil = at, spoil

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.steps_left -= 1
        return *(self.spoil(obs, reward) if self.steps_left == 0 else (obs, reward)), *rest


def second_spoilt(spoil, at=15, lengths=(50,), **kwargs):
    return DummyVecEnv([lambda: Scripted(lengths, **kwargs), lambda: Spoilt(Scripted(lengths, **kwargs), at, spoil)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda obs, _: (obs, np.nan), "the reward is nan"),
        (lambda obs, _: (obs, -np.inf), "the reward is -inf"),
        (lambda obs, reward: ({"speed": obs["speed"] + [0, np.inf, 0]}, reward), r"observation\['speed'\]\[1\] is inf"),
    ],
)
def test_a_bad_number_from_an_environment_is_named_and_nothing_is_lost(spoil, message, normalize):
    def build(spoil):
        env = second_spoilt(spoil, observation_space=spaces.Dict({"speed": VECTOR}))
        return small_model(VecNormalize(env) if normalize else env)

    one_update, model = build(lambda *outcome: outcome).learn(1), build(spoil)
    with pytest.raises(ValueError, match=f"In environment 1, at timestep 30, {message}"):
        model.learn(100)
    assert torch.equal(weights(model), weights(one_update))
    assert weights(model.learn(48, reset_num_timesteps=False)).isfinite().all()


def test_the_last_observation_of_a_time_limit_is_checked_too():
    with pytest.raises(ValueError, match=r"environment 1, at timestep 8, the episode's last observation\[0\] is nan"):
        small_model(second_spoilt(lambda obs, reward: (obs * np.nan, reward), at=4, lengths=[-4])).learn(100)


def test_the_first_observation_is_checked_too():
    with pytest.raises(ValueError, match=r"environment 0, at timestep 0, observation\[0\] is nan"):
        small_model(gym.wrappers.TransformObservation(Scripted(), lambda obs: obs * np.nan, VECTOR)).learn(100)


def test_a_category_outside_the_space_is_named():
    with pytest.raises(ValueError, match=r"environment 1, at timestep 30, observation is 4, which Discrete\(4\)"):
        small_model(second_spoilt(lambda _, reward: (4, reward), observation_space=spaces.Discrete(4))).learn(100)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflowing_loss_stops_before_the_step():
    model = small_model(second_spoilt(lambda obs, _: (obs, 1e30)), batch_size=None).learn(1)
    before = weights(model)
    with pytest.raises(ValueError, match=r"timestep 48, in the loss \(inf\)"):
        model.learn(1, reset_num_timesteps=False)
    assert torch.equal(weights(model), before)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.RMSprop])
def test_a_bad_gradient_is_named_and_the_optimizer_keeps_its_state(optimizer, device):
    model = small_model(policy_kwargs={"optimizer_class": optimizer}, device=device).learn(1)
    before = copy.deepcopy([model.policy.state_dict(), model.policy.optimizer.state_dict()["state"]])
    model.policy.value_net.bias.register_hook(lambda gradient: gradient * np.nan)
    with pytest.raises(ValueError, match=r"the gradient of `value_net\.bias`"):
        model.learn(1)
    torch.testing.assert_close(
        [model.policy.state_dict(), model.policy.optimizer.state_dict()["state"]], before, atol=0, rtol=0
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_reward_that_a_callback_spoils_stops_training_too():
    with pytest.raises(ValueError, match="the rollout's `rewards`"):
        small_model(normalize_value=True).learn(1, EachStep(lambda callback: callback.locals["rewards"].fill(np.nan)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_value_statistics_survive_returns_that_overflow():
    model = small_model(second_spoilt(lambda obs, _: (obs, 3e38)), normalize_value=True).learn(1)
    with pytest.raises(ValueError, match="Non-finite"):
        model.learn(1, EachStep(lambda callback: callback.locals["rewards"].fill(3e38)), reset_num_timesteps=False)
    assert all(tensor.isfinite().all() for tensor in model.policy.state_dict().values())


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.MultiBinary(2), spaces.Box(-1, 1, (2,))])
def test_a_policy_that_gives_nan_sends_no_action(action_space):
    env = Scripted(action_space=action_space)
    model = small_model(env)
    model.policy.action_net.bias.data[-1] = np.nan
    with pytest.raises(ValueError, match="policy's output is not finite"):
        model.learn(1)
    assert not env.log


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_target_kl_ends_an_update_whose_ratios_overflow():
    def make_actions_unlikely(callback):
        callback.locals["log_probs"].fill_(-100)  # The ratio is then about exp(99), beyond float32.

    model = small_model(target_kl=0.2)
    before = weights(model)
    model.learn(1, EachStep(make_actions_unlikely))
    assert torch.equal(weights(model), before)
    after = weights(model.learn(1))
    assert after.isfinite().all() and not torch.equal(after, before)
