import numpy as np
import pytest
from gymnasium import spaces

from sb3_recurrent.training.lasting_noise import LastingNoise
from tests.scripted import assert_gae, assert_replay, collected, epoch, scripted_envs, small_model
from tests.toy_tasks import reloaded

WIDE = spaces.Box(-100, 100, (2,))
NEW = np.True_  # Every step starts an episode.


def source_of(share, shape, age, time):
    slow = np.random.default_rng(1).standard_normal(shape, np.float32)
    return LastingNoise(share, age, time, slow, np.zeros(shape[0], int), seed=0)


def correlations(noise):
    """Of each environment's noise `[T, E, A]` with its value one step before."""
    return (noise[1:] * noise[:-1]).mean((0, 2)) / np.square(noise).mean((0, 2))


def test_the_environments_take_turns_and_every_draw_is_standard_normal():
    source = source_of(0.25, (8, 20), age=0, time=0)
    turns = np.array([source.draw(NEW) for _ in range(2048)]).reshape(2, 1024, 8, 20)
    np.testing.assert_allclose(correlations(turns[0]), [0.95, 0, 0, 0] * 2, atol=0.03)
    np.testing.assert_allclose(correlations(turns[1]), [0, 0, 0, 0.95] * 2, atol=0.03)
    np.testing.assert_allclose(turns.std((1, 3)), 1, atol=0.1)


@pytest.mark.parametrize(("age", "slow_part"), [(50_000, 0.125), (10**6, 0.25)])
def test_a_part_of_the_other_environments_noise_lasts_as_the_model_ages(age, slow_part):
    source = source_of(0.5, (2, 50), age=age, time=0)
    noise = np.array([source.draw(NEW) for _ in range(1024)])
    np.testing.assert_allclose(correlations(noise), [0.95, 0.95 * slow_part], atol=0.02)
    np.testing.assert_allclose(noise.std((0, 2)), 1, atol=0.05)


def test_that_part_lasts_only_early_in_an_episode():
    source = source_of(0.5, (2, 200), age=10**6, time=0)
    noise = np.array([source.draw(np.full(2, step == 512)) for step in range(768)]).reshape(3, 256, 2, 200)
    np.testing.assert_allclose([correlations(it) for it in noise], 0.95 * np.array([[1, 0.25], [1, 0], [1, 0.25]]), atol=0.02)


def test_steps_in_which_all_the_noise_lasts_count_less_for_the_actor_alone():
    model = collected(small_model(scripted_envs(action_space=WIDE), lasting_noise=1 / 3))
    assert_gae(model)
    (batch,), advantages = epoch(model, None), model.rollout_buffer.advantages
    expected = (advantages - advantages.mean()) * [0.3, 1, 1] + advantages.mean()
    np.testing.assert_allclose(batch.advantages, expected.ravel()[batch.where], atol=1e-6)


def test_a_single_environment_has_its_share_of_the_turns():
    sources = [source_of(0.25, (1, 200), age=0, time=1024 * turn) for turn in range(8)]
    lasts = [correlations(np.array([source.draw(NEW) for _ in range(8)])).item() > 0.5 for source in sources]
    assert lasts == [True, False, False, False] * 2


@pytest.mark.parametrize("space", [WIDE, spaces.Dict(a=spaces.Discrete(3), b=WIDE)])
def test_it_reaches_the_actions_and_the_rollout_replays(space):
    model = collected(small_model(scripted_envs(action_space=space), lasting_noise=1 / 3, n_steps=200), n_rollouts=1)
    np.testing.assert_allclose(correlations(model.rollout_buffer.actions[..., -2:]), [0.95, 0, 0], atol=0.2)
    assert_replay(model, epoch(model, 200))


def test_it_lasts_from_one_rollout_to_the_next_and_through_a_file():
    env = scripted_envs([(7,)], action_space=spaces.Box(-100, 100, (400,)))
    model = collected(small_model(env, lasting_noise=1, n_steps=1))
    collected(reloaded(model, env), n_rollouts=1)
    assert correlations(np.array([[step[2]] for step in env.envs[0].log])) == pytest.approx(0.95, abs=0.05)


@pytest.mark.parametrize(("space", "use_sde"), [(spaces.Discrete(2), False), (WIDE, True)])
def test_it_needs_plain_continuous_actions(space, use_sde):
    with pytest.raises(ValueError, match="`lasting_noise` is for continuous actions without gSDE"):
        small_model(scripted_envs(action_space=space), lasting_noise=0.5, use_sde=use_sde)
