"""Several ranks against one, with one thread and the same work each.

    torchrun --nproc-per-node 2 examples/benchmarks/scaling_out.py

Three ways of running take turns, so that a busy moment of the machine's hits all alike: rank 0 while the others rest; all
ranks on models of their own, which is the most that the machine allows; and all ranks on one model.
"""

import argparse
import math
import os
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from workloads import WORKLOADS

from sb3_recurrent import RecurrentPPO, distributed


def seconds_per_rollout(model: RecurrentPPO, n_rollouts: int, team_size: int, takes_part: bool = True) -> float:
    """Whole `learn` calls, until the slowest rank is done."""
    distributed.barrier()
    start = time.perf_counter()
    if takes_part:
        with patch.dict(os.environ, WORLD_SIZE=str(team_size)):
            model.learn(n_rollouts * team_size * model.n_envs * model.n_steps, reset_num_timesteps=False)
    distributed.barrier()
    return (time.perf_counter() - start) / n_rollouts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, default="popgym")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rollouts", type=int, default=2, help="in each timed call")
    parser.add_argument("--pin", action="store_true", help="keep each rank on a core of its own (Linux)")
    args = parser.parse_args()
    if (n_ranks := distributed.world_size()) == 1:
        parser.error("start this with `torchrun --nproc-per-node 2`")
    if args.pin:  # Before connecting, so that gloo's threads inherit it.
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[int(os.environ["LOCAL_RANK"])]})
    torch.set_num_threads(1)
    workload = WORKLOADS[args.workload]
    model = RecurrentPPO(
        workload.policy, workload.vec_env(), policy_kwargs=workload.policy_kwargs, seed=0, **workload.settings
    )

    seconds_per_rollout(model, 1, n_ranks)  # Compiles and connects.
    ways = {"one rank": (1, distributed.is_main()), "independent": (1, True), "data-parallel": (n_ranks, True)}
    rounds = []
    for _ in range(args.repeats):
        rounds.append({name: seconds_per_rollout(model, args.rollouts, *way) for name, way in ways.items()})
        if distributed.is_main():
            print(", ".join(f"{name} {seconds:.3f} s" for name, seconds in rounds[-1].items()), flush=True)
    if distributed.is_main():
        report(model, rounds)
    report_costs(model)


def report(model: RecurrentPPO, rounds: list[dict[str, float]]) -> None:
    for name in rounds[0]:
        n_ranks = 1 if name == "one rank" else distributed.world_size()
        seconds = statistics.median(times[name] for times in rounds)
        gains = [n_ranks * times["one rank"] / times[name] for times in rounds]
        print(
            f"{name:14} {seconds:.3f} s per rollout, {n_ranks * model.n_envs * model.n_steps / seconds:7,.0f} steps/s, "
            f"{statistics.median(gains):.2f}x (from {min(gains):.2f} to {max(gains):.2f})"
        )


def report_costs(model: RecurrentPPO) -> None:
    """What the exchanges cost when no rank has to wait for another."""
    n_minibatches = math.ceil(model.n_envs * model.n_steps / model.batch_size) if model.batch_size else 1
    gradient, moments = torch.zeros(sum(weight.numel() for weight in model.policy.parameters())), torch.zeros(2)
    costs: dict[str, Callable[[], Any]] = {
        f"Averaging a gradient of {gradient.nbytes:,} bytes": lambda: torch.distributed.all_reduce(gradient),
        "Averaging two numbers": lambda: torch.distributed.all_reduce(moments),
        "Starting and ending `learn`": lambda: model.learn(0, reset_num_timesteps=False),
    }
    lines = [
        f"{name}: {1e3 * statistics.median(timeit.repeat(call, number=1, repeat=21)):.2f} ms" for name, call in costs.items()
    ]
    if distributed.is_main():
        print(f"A rollout takes {model.n_epochs * n_minibatches} gradient steps.", *lines, sep="\n")


if __name__ == "__main__":
    main()
