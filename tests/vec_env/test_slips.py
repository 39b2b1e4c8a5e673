"""Environments that return the wrong thing, and `VecEnv`s that convert nothing."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecExtractDictObs, VecFrameStack, VecNormalize

from sb3_recurrent import RecurrentPPO, evaluate_policy
from tests.scripted import IMAGE, VECTOR, Scripted, scripted_envs, small_model, weights

PAIR = spaces.Box(-1, 1, (2,))


class Slipping(Scripted):
    """Passes the results of `reset` and of its third step through functions."""

    def __init__(self, step=None, reset=None, space=VECTOR):
        super().__init__([9], space)
        self.spoil_step, self.spoil_reset = step, reset

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        return self.spoil_reset(*result) if self.spoil_reset else result

    def step(self, action):
        result = super().step(action)
        return self.spoil_step(*result) if self.spoil_step and self.time == 3 else result


def giving(position, value, **kwargs):
    return {"step": lambda *result: (*result[:position], value, *result[position + 1 :]), **kwargs}


SLIPS = {
    "two rewards": (giving(1, np.ones(2)), "reward"),
    "no reward": (giving(1, None), "reward"),
    "a word": (giving(1, "good"), "reward"),
    "two tensors": (giving(1, torch.ones(2)), "reward"),
    "no info": (giving(4, None), "`info`"),
    "a list": (giving(4, []), "`info`"),
    "two flags": (giving(2, np.zeros(2, bool)), "`terminated`"),
    "shape": (giving(0, np.ones(4, np.float32)), "observation.* fit its space"),
    "keys": (giving(0, {"b": np.ones(3)}, space=spaces.Dict(a=VECTOR)), "observation.* fit its space"),
    "four values": ({"step": lambda *result: result[:3] + result[4:]}, "got 4.*truncated"),
    "bare": ({"reset": lambda obs, _: obs}, "`reset` must return"),
    "a bare pair": ({"reset": lambda obs, _: obs, "space": PAIR}, "`reset` must return"),
}
WAYS = {
    "plain": lambda make: small_model(make()),
    "auto": lambda make: RecurrentPPO.auto(make, n_envs=2, n_steps=12, policy_kwargs={"memory": "none"}),
    "no monitor": lambda make: small_model(DummyVecEnv([make])),
    "wrapped": lambda make: small_model(VecNormalize(make_vec_env(lambda: TimeLimit(make(), 9), 2))),
    "gymnasium": lambda make: RecurrentPPO.auto(SyncVectorEnv([make] * 2), n_steps=12, policy_kwargs={"memory": "none"}),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_named(slip, way):
    options, pattern = SLIPS[slip]
    model = WAYS[way](lambda: Slipping(**options))
    with pytest.raises(ValueError, match=pattern):
        model.learn(1)


def test_evaluation_names_a_slip_too():
    with pytest.raises(ValueError, match=r"in `.*reward.*`.* reward must be one number"):
        evaluate_policy(small_model(), make_vec_env(lambda: Slipping(**giving(1, None))))


@pytest.mark.parametrize("value", [(it for it in ()), 2 * torch.ones(1, requires_grad=True)], ids=["generator", "graph"])
def test_an_info_that_cannot_be_copied_is_named(value):
    with pytest.raises(ValueError, match="`info` must be a dict that can be copied"):
        small_model(Slipping(**giving(4, {"extra": value}))).learn(1)


def test_an_environments_own_error_is_left_alone():
    with pytest.raises(KeyError, match="level"):
        small_model(Slipping(step=lambda *_: {}["level"])).learn(1)


@pytest.mark.parametrize(
    ("space", "obs", "pattern"),
    [
        (spaces.Box(-1, 1, (2,), np.int64), np.array([1, 0.5]), "holds 0.5.* int64 0"),
        (spaces.Dict(a=spaces.Discrete(3)), {"a": 1.5}, "'a' holds 1.5"),
        (spaces.Box(0, 255, (1,), np.uint8), np.array([300]), "holds 300.* uint8 44"),
        (IMAGE, np.full(IMAGE.shape, 0.5), "holds 0.5"),
    ],
)
def test_values_that_whole_numbers_cannot_hold_are_refused(space, obs, pattern):
    model = small_model(Slipping(**giving(0, obs, space=space)))
    with pytest.raises(ValueError, match=pattern):
        model.learn(1)
    assert "_save_obs" not in vars(model.env.unwrapped)


@pytest.mark.parametrize(
    ("space", "obs"), [(spaces.Box(-1, 1, (2,), np.int64), [1.0, 0.0]), (IMAGE, np.full(IMAGE.shape, 99.5))]
)
def test_whole_floats_and_bright_pixels_pass(space, obs):
    model = small_model(Slipping(**giving(0, obs, space=space)), n_steps=4).learn(1)
    assert model.rollout_buffer.observations[3].max() == int(np.max(obs))


class Raw(VecEnvWrapper):
    """Passes observations through `convert`, and gives rewards as a column and dones as numbers."""

    def __init__(self, venv, convert):
        super().__init__(venv)
        self.convert = convert

    def reset(self):
        return self.convert(self.venv.reset())

    def step_wait(self):
        obs, rewards, dones, infos = self.venv.step_wait()
        for info in (info for info in infos if "terminal_observation" in info):
            info["terminal_observation"] = self.convert(info["terminal_observation"][None])[0]
        return self.convert(obs), torch.tensor(rewards)[:, None], dones.astype(int), infos


@pytest.mark.parametrize(
    "convert", [lambda obs: obs.astype(object), lambda obs: obs[:, 0], torch.tensor, lambda obs: obs[:, None].tolist()]
)
def test_any_vec_env_trains_as_a_dummy_vec_env_does(convert):
    def envs():
        return scripted_envs(observation_space=spaces.Box(-1, 1, (1,)))

    assert torch.equal(weights(small_model(Raw(envs(), convert)).learn(1)), weights(small_model(envs()).learn(1)))


@pytest.mark.parametrize(
    ("convert", "pattern"),
    [(lambda obs: (obs, {}), "observations alone"), (lambda obs: obs[:, :2], r"shape \(2,\)"), (lambda obs: obs / 2, "int64")],
)
def test_a_vec_envs_own_slips_are_named(convert, pattern):
    with pytest.raises(ValueError, match=pattern):
        small_model(Raw(scripted_envs(observation_space=spaces.Box(1, 1, (3,), np.int64)), convert)).learn(1)


def test_vec_normalize_may_make_fractions_of_whole_numbers():
    env = VecNormalize(scripted_envs(observation_space=spaces.Box(0, 9, (3,), np.int64)))
    assert (small_model(env).learn(1).rollout_buffer.observations % 1).any()


def test_vec_normalizes_fractions_pass_through_other_wrappers():
    space = spaces.Dict(a=spaces.Box(0, 9, (3,), np.int64))
    env = VecExtractDictObs(VecNormalize(scripted_envs(observation_space=space)), "a")
    assert (small_model(env).learn(1).rollout_buffer.observations % 1).any()


def test_a_stack_that_would_drop_vec_normalizes_fractions_is_refused():
    envs = scripted_envs(observation_space=spaces.Box(0, 9, (3,), np.int64))
    with pytest.raises(ValueError, match="cut it to int64"):
        small_model(VecFrameStack(VecNormalize(envs), 2)).learn(1)
    assert (small_model(VecNormalize(VecFrameStack(envs, 2))).learn(1).rollout_buffer.observations % 1).any()
