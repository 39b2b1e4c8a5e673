import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_recurrent import RecurrentA2C, RecurrentPPO, RecurrentSAC
from sb3_recurrent.spaces.actions import ActionAdapter
from tests.deploy.helpers import Noise

OPEN = spaces.Box(np.float32([-np.inf, 5, -np.inf, 0]), np.float32([np.inf, np.inf, -2, 10]))


def test_scaled_actions_start_at_0_or_at_their_one_bound():
    adapter, actions = ActionAdapter(OPEN, is_squashed=True), torch.tensor([[0.0] * 4, [1.0] * 4, [-1.0] * 4])
    np.testing.assert_allclose(adapter.to_env(actions), [[0, 5, -2, 5], [100, 105, -2, 10], [-100, 5, -102, 0]], rtol=1e-5)
    np.testing.assert_allclose(adapter.code(actions), [[0, 0, 0, 0], [1, 1, 0, 1], [-1, 0, -1, -1]], atol=1e-5)


def test_actions_that_are_not_scaled_are_only_clipped():
    adapter, actions = ActionAdapter(OPEN), torch.tensor([[-1e6, 0, 0, 7.5]])
    assert adapter.to_env(actions).tolist() == [[-1e6, 5, -2, 7.5]]
    np.testing.assert_allclose(adapter.code(actions)[0], [*np.arcsinh([-1e6, 5, -2]), 0.5], rtol=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda env: RecurrentPPO.auto(env, n_steps=16, early_steps=0),
        lambda env: RecurrentA2C("MlpLstmPolicy", env, policy_kwargs={"previous_action": True}),
        lambda env: RecurrentSAC.auto(env, learning_starts=8, batch_size=16, buffer_size=500),
    ],
)
@pytest.mark.parametrize("space", [OPEN, spaces.Box(-np.inf, np.inf, (2,), np.float64)])
def test_a_model_trains_and_plays_the_same_once_loaded(build, space, tmp_path):
    model, obs = build(Noise(action_space=space)).learn(32), np.float32([1, 2, 3])  # The environment checks each action.
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", Noise(action_space=space))
    actions = [it.predict(obs, episode_start=True, deterministic=True)[0] for it in (model, loaded)]
    assert actions[0] in space and np.isfinite(actions).all() and np.array_equal(*actions)
