"""What may be passed as `env`, and what is said when it fails."""

import sys
import types
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, patch_gym

from sb3_recurrent import RecurrentPPO
from tests.scripted import EachStep, Scripted, small_model


def test_an_openai_gym_environment_goes_through_shimmy_before_its_spaces_are_read(monkeypatch):
    class OldEnv:
        observation_space = action_space = "a space of OpenAI Gym's"
        unwrapped = Scripted()

    monkeypatch.setattr(patch_gym, "gym_installed", True)
    monkeypatch.setattr(patch_gym, "gym", types.SimpleNamespace(Env=OldEnv), raising=False)
    monkeypatch.setitem(sys.modules, "shimmy", types.SimpleNamespace(GymV26CompatibilityV0=lambda env: env.unwrapped))
    with pytest.warns(UserWarning, match="OpenAI Gym"):
        small_model(OldEnv()).learn(1)
    assert len(OldEnv.unwrapped.log) == 12


def test_an_id_of_an_environment_that_cannot_be_drawn_gives_no_warning(monkeypatch):
    monkeypatch.setitem(gym.registry, "Undrawn-v0", gym.envs.registration.EnvSpec("Undrawn-v0", Scripted))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        RecurrentPPO("MlpLstmPolicy", "Undrawn-v0")
    assert not [warning for warning in caught if "render_mode" in str(warning.message)]


def test_a_pettingzoo_game_is_shown_the_way_in():
    game = types.SimpleNamespace(possible_agents=["a", "b"], observation_space=lambda agent: spaces.Discrete(2))
    with pytest.raises(TypeError, match=r"(?s)PettingZoo.*pettingzoo_env_to_vec_env_v1"):
        RecurrentPPO("MlpLstmPolicy", game)


@pytest.mark.skipif(sys.platform != "linux", reason="forks, to start quickly")
def test_a_dead_worker_is_named():
    """The first dies: a forked worker holds the later ones' pipes open, so SB3 would wait for ever for one of those."""
    env = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    try:
        with pytest.raises((EOFError, ConnectionError), match="environment 0 has ended, with the exit code -9"):
            small_model(env).learn(1, EachStep(lambda _: (env.processes[0].kill(), env.processes[0].join())))
    finally:
        for worker in env.processes:
            worker.kill()
            worker.join()


class OffHost(torch.Tensor):
    """As a tensor on a GPU, it cannot be read by NumPy before `cpu()`."""

    def __array__(self, *args, **kwargs):
        raise TypeError("Use Tensor.cpu() first.")

    def cpu(self):
        return self.as_subclass(torch.Tensor).cpu()


def test_masks_may_be_tensors_on_any_device(device):
    mask = torch.tensor([False, True, False], device=device)
    mask = mask.as_subclass(OffHost) if mask.is_cpu else mask
    env = Scripted(action_space=spaces.Discrete(3))
    env.action_masks = lambda: mask
    model = small_model(env, device=device).learn(1)
    assert {step[2] for step in env.log} == {1}
    assert model.predict(np.zeros(3), action_masks=mask)[0] == 1
    assert model.predict(np.zeros((2, 3)), action_masks=torch.stack([mask, mask]))[0].tolist() == [1, 1]
