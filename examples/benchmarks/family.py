"""How well A2C and TRPO learn CartPole without its velocities.

python examples/benchmarks/family.py --algorithms a2c trpo --seeds 0 1 2
"""

import argparse
import time
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from workloads import SMALL

from sb3_recurrent import RecurrentA2C, RecurrentTRPO, evaluate_policy

TASK, N_ENVS, N_EPISODES = "CartPoleHiddenVelocity-v0", 8, 20
RUNS: dict[str, tuple[Any, int, dict[str, Any]]] = {
    "a2c": (RecurrentA2C, 150_000, {"n_steps": 16, "gamma": 0.98, "gae_lambda": 0.9, "learning_rate": "lin_0.002"}),
    "trpo": (
        RecurrentTRPO,
        50_000,
        {"n_steps": 64, "sequence_length": 16, "batch_size": 512, "gamma": 0.98, "gae_lambda": 0.8},
    ),
}


def final_return(algorithm: str, seed: int) -> float:
    """The last policy's mean return, acting deterministically in episodes that training did not see."""
    algorithm_class, n_timesteps, settings = RUNS[algorithm]
    env = VecNormalize(make_vec_env(TASK, N_ENVS), gamma=settings["gamma"])
    model = algorithm_class("MlpLstmPolicy", env, policy_kwargs=SMALL, seed=seed, **settings).learn(n_timesteps)
    test_env = VecNormalize(make_vec_env(TASK, N_EPISODES, seed=10_000), training=False)
    test_env.obs_rms = env.obs_rms
    returns, _ = evaluate_policy(model, test_env, N_EPISODES, return_episode_rewards=True)
    return float(np.mean(returns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for algorithm in args.algorithms:
        for seed in args.seeds:
            start = time.process_time()
            result = final_return(algorithm, seed)
            print(f"{algorithm}, seed {seed}: return {result:.0f} in {time.process_time() - start:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
