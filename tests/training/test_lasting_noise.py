import numpy as np
import pytest
from gymnasium import spaces

from sb3_recurrent.training.lasting_noise import LastingNoise
from tests.scripted import assert_replay, collected, epoch, scripted_envs, small_model

WIDE = spaces.Box(-100, 100, (2,))


def correlations(noise):
    """Of each environment's noise `[T, E, A]` with its value one step before."""
    return (noise[1:] * noise[:-1]).mean((0, 2)) / np.square(noise).mean((0, 2))


def test_the_environments_take_turns_and_every_draw_is_standard_normal():
    source = LastingNoise(0.25, n_envs=8, width=20, time=0, seed=0)
    turns = np.array([source.draw() for _ in range(2048)]).reshape(2, 1024, 8, 20)
    np.testing.assert_allclose(correlations(turns[0]), [0.95, 0, 0, 0] * 2, atol=0.03)
    np.testing.assert_allclose(correlations(turns[1]), [0, 0, 0, 0.95] * 2, atol=0.03)
    np.testing.assert_allclose(turns.std((1, 3)), 1, atol=0.1)


def test_a_single_environment_has_its_share_of_the_turns():
    sources = [LastingNoise(0.25, n_envs=1, width=200, time=1024 * turn, seed=0) for turn in range(8)]
    lasts = [correlations(np.array([source.draw() for _ in range(8)])).item() > 0.5 for source in sources]
    assert lasts == [True, False, False, False] * 2


@pytest.mark.parametrize("space", [WIDE, spaces.Dict(a=spaces.Discrete(3), b=WIDE)])
def test_it_reaches_the_actions_and_the_rollout_replays(space):
    model = collected(small_model(scripted_envs(action_space=space), lasting_noise=1 / 3, n_steps=200), n_rollouts=1)
    np.testing.assert_allclose(correlations(model.rollout_buffer.actions[..., -2:]), [0.95, 0, 0], atol=0.2)
    assert_replay(model, epoch(model, 200))


@pytest.mark.parametrize(("space", "use_sde"), [(spaces.Discrete(2), False), (WIDE, True)])
def test_it_needs_plain_continuous_actions(space, use_sde):
    with pytest.raises(ValueError, match="`lasting_noise` is for continuous actions without gSDE"):
        small_model(scripted_envs(action_space=space), lasting_noise=0.5, use_sde=use_sde)
