"""Seeding environments so that runs share no episodes, with each other or with evaluation.

A `VecEnv` gives environment `e` the seed `first + e`. If `first` were the run's seed, runs 0 and 1 would have all but one of
their environments in common. So `first` is drawn from the run's seed, in one range for training and another for evaluation.
"""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

# Both lie above the seeds that people type, and leave room for `+ e` below 2**31, which is the most that some simulators take.
_EVALUATION_SEEDS = (2**28, 2**29)
_TRAINING_SEEDS = (2**30, 2**31 - 2**24)


def seed_for_training(env: VecEnv, seed: int, *, rank: int = 0, timestep: int = 0) -> None:
    """Seed the next reset. Each rank, and a run that goes on from `timestep`, gets episodes of its own.

    A new run's single environment gets the seed itself.
    """
    if env.num_envs == 1 and rank == 0 and timestep == 0:
        env.seed(seed)
    else:
        env.seed(int(np.random.default_rng([seed, rank, timestep]).integers(*_TRAINING_SEEDS)))


def seed_for_evaluation(env: VecEnv, seed: int, first: int = 0) -> None:
    """Seed the next reset, so that environment `e` plays episode number `first + e` of those that belong to `seed`."""
    env.seed(first_evaluation_seed(seed) + first)


def first_evaluation_seed(seed: int) -> int:
    return int(np.random.default_rng(seed).integers(*_EVALUATION_SEEDS))


def spread_pending_seed(env: VecEnv) -> None:
    """Take a seed that the environment comes with, as from `make_vec_env(seed=...)`, for a run's seed."""
    seed = pending_seed(env)
    if seed is not None:
        seed_for_training(env, seed)


def pending_seed(env: VecEnv) -> int | None:
    """Return the seed that `env.seed` or `make_vec_env` has left for the first environment's next reset."""
    return getattr(env.unwrapped, "_seeds", [None])[0]
