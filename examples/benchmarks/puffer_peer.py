"""Time pufferlib-core's recurrent trainer on a POPGym task, and print the result.

It needs another version of torch, so this script runs in an environment of its own and imports nothing of ours.
"""

import argparse
import io
import json
import tempfile
import time
from collections import deque
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from pufferlib import emulation, models, pufferl, vector

# PufferLib 3.0's config/default.ini, which pufferlib-core leaves out. Its minibatch takes 256 environments to fill.
DEFAULTS = {
    **{"optimizer": "muon", "learning_rate": 0.015, "anneal_lr": True, "total_timesteps": 100_000_000},
    **{"adam_beta1": 0.95, "adam_beta2": 0.999, "adam_eps": 1e-8, "max_grad_norm": 1.5},
    **{"gamma": 0.995, "gae_lambda": 0.9, "clip_coef": 0.2, "vf_coef": 2.0, "vf_clip_coef": 0.2, "ent_coef": 0.001},
    **{"batch_size": "auto", "bptt_horizon": 64, "minibatch_size": 16384, "max_minibatch_size": 32768, "update_epochs": 1},
    **{"vtrace_rho_clip": 1.0, "vtrace_c_clip": 1.0, "prio_alpha": 0.8, "prio_beta0": 0.2},
    **{"device": "cpu", "precision": "float32", "cpu_offload": False, "compile": False, "torch_deterministic": True},
    **{"use_rnn": True, "checkpoint_interval": 200},
}


def make_env(env_id: str, buf: Any = None, seed: int = 0) -> gym.Env:
    """Return the task with one-hot codes for discrete observations, as our policy reads them."""
    env: gym.Env = gym.wrappers.RecordEpisodeStatistics(gym.make(env_id))
    if isinstance(env.observation_space, gym.spaces.Discrete):
        codes = np.eye(int(env.observation_space.n), dtype=np.float32)
        env = gym.wrappers.TransformObservation(env, codes.__getitem__, gym.spaces.Box(0, 1, codes.shape[1:]))
    return emulation.GymnasiumPufferEnv(env, buf=buf)


def new_trainer(args: argparse.Namespace, folder: str) -> Any:
    torch.manual_seed(args.seed)
    # Its workers wait busily, so on two cores they would only take time from torch's threads.
    env = vector.make(partial(make_env, args.env), num_envs=args.envs, seed=args.seed, backend="Serial")
    policy = models.LSTMWrapper(env.driver_env, models.Default(env.driver_env))
    return pufferl.PuffeRL(DEFAULTS | args.settings | {"env": args.env, "seed": args.seed, "data_dir": folder}, env, policy)


def steps_per_second(trainer: Any, seconds: float) -> float:
    trainer.evaluate()
    trainer.train()
    start, first = time.perf_counter(), trainer.global_step
    while time.perf_counter() < start + seconds:
        trainer.evaluate()
        trainer.train()
    return (trainer.global_step - first) / (time.perf_counter() - start)


def seconds_to_score(trainer: Any, score: float, seconds: float) -> float | None:
    """Return when the last 100 training episodes first had this mean return, or `None` if they did not in time."""
    returns: deque[float] = deque([-np.inf], maxlen=100)
    start = time.perf_counter()
    while time.perf_counter() < start + seconds:
        returns.extend(trainer.evaluate().pop("episode/r", []))
        if np.mean(returns) >= score:
            return time.perf_counter() - start
        trainer.train()
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("--envs", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", type=json.loads, default={}, help="changes to the defaults, as JSON")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--score", type=float, help="print the seconds to this return, and not the steps a second")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):  # The trainer draws a dashboard.
        trainer = new_trainer(args, folder)
        try:
            timed = steps_per_second if args.score is None else partial(seconds_to_score, score=args.score)
            value = timed(trainer, seconds=args.seconds)
        finally:
            trainer.close()
    print(json.dumps(value))


if __name__ == "__main__":
    main()
