"""Which seeds the environments are reset with."""

import itertools

import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env

from sb3_recurrent.vec_env.seeding import seed_for_evaluation, seed_for_training
from tests.scripted import Scripted, small_model
from tests.toy_tasks import reloaded


def seeds_of(env):
    env.reset()
    return [single.np_random_seed for single in getattr(env, "env", env).envs]


def built(seed):
    return small_model(make_vec_env(Scripted, 4), seed=seed)


def reseeded(seed):
    model = built(7)
    model.set_random_seed(seed)
    return model


def moved(seed):
    model = built(7)
    model.set_env(make_vec_env(Scripted, 4, seed=seed))
    return model


@pytest.mark.parametrize(
    "build",
    [
        built,
        reseeded,
        moved,
        lambda seed: small_model(make_vec_env(Scripted, 4, seed=seed), seed=None),
        lambda seed: small_model(SyncVectorEnv([Scripted] * 4), policy="MlpLstmPolicy", seed=seed),
        lambda seed: reloaded(built(7), make_vec_env(Scripted, 4), seed=seed),
    ],
)
def test_neighbouring_seeds_share_no_environment_and_one_seed_repeats(build):
    first, again, second = (seeds_of(build(seed).env) for seed in (0, 0, 1))
    assert first == again and len({*first, *second}) == 8


def test_a_single_environment_gets_the_seed_itself():
    assert seeds_of(small_model(Scripted(), seed=5).env) == [5]
    assert seeds_of(reloaded(small_model(Scripted()).learn(1), Scripted(), seed=5).env) == [5]


def test_a_loaded_run_does_not_replay_its_first_episodes():
    model = small_model(Scripted(), seed=5).learn(1)
    assert seeds_of(reloaded(model, Scripted()).env) == seeds_of(reloaded(model, Scripted()).env) != [5]


def test_ranks_and_evaluation_have_seeds_of_their_own_that_any_simulator_takes():
    seeds = []
    for env, seed in itertools.product([make_vec_env(Scripted, 1), make_vec_env(Scripted, 16)], range(20)):
        for rank in range(3):
            seed_for_training(env, seed + 100 * env.num_envs, rank=rank)
            seeds += env._seeds
        for first in 0, 16:
            seed_for_evaluation(env, seed + 100 * env.num_envs, first)
            seeds += env._seeds
    assert len(set(seeds)) == len(seeds) == 17 * 20 * 5 and max(seeds) < 2**31


def test_an_evaluation_episode_does_not_depend_on_the_number_of_environments():
    one, many = make_vec_env(Scripted, 1), make_vec_env(Scripted, 3)
    seed_for_evaluation(one, 0, first=2)
    seed_for_evaluation(many, 0)
    assert seeds_of(one) == seeds_of(many)[2:]
