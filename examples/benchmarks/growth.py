"""How time and memory grow with environments, rollout length, uneven episodes and running time; each memory's speed."""

import argparse
from dataclasses import replace

from speed import speed
from timing import Timer, compare
from workloads import EPISODE_PATTERNS, WORKLOADS, Workload

from sb3_recurrent.memory import MEMORY_KINDS

BASE = replace(WORKLOADS["popgym"], n_envs=16, settings=WORKLOADS["popgym"].settings | {"n_steps": 128})
CARTPOLE = WORKLOADS["cartpole"]


def ours(workloads: dict[str, Workload]) -> dict[str, tuple[str, Workload]]:
    return {name: ("sb3_recurrent", workload) for name, workload in workloads.items()}


COMPARISONS = {
    "size": ours(
        {
            "16 environments, 128 steps": BASE,
            "160 environments": replace(BASE, n_envs=160),
            "1,280 steps": replace(BASE, settings=BASE.settings | {"n_steps": 1280}),
        }
    ),
    "episodes": ours(EPISODE_PATTERNS),
    "kinds": {"sb3-contrib's LSTM": ("sb3_contrib", CARTPOLE)}
    | ours({kind: replace(CARTPOLE, policy_kwargs=CARTPOLE.policy_kwargs | {"memory": kind}) for kind in MEMORY_KINDS}),
}


def report_comparison(name: str, repeats: int, seconds: float) -> None:
    results = compare(COMPARISONS[name], repeats, seconds)
    first = next(iter(results.values()))
    print(f"\n| {name} | Steps/s | Over the first | Peak MiB | Over the first |\n|---|---|---|---|---|")
    for label, samples in results.items():
        rate, peak = speed(samples), samples[-1].peak_mib
        print(
            f"| {label} | {rate:,.0f} | {rate / speed(first):.2f} | {peak:,.0f} | {peak / first[-1].peak_mib:.2f} |",
            flush=True,
        )


def report_long_run(seconds: float) -> None:
    timer = Timer("sb3_recurrent", BASE)
    print("\nPeak MiB after each tenth of a long run:", *(f"{timer.sample(seconds).peak_mib:.0f}" for _ in range(10)))
    timer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*COMPARISONS, "long"], default=[*COMPARISONS, "long"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    for part in args.parts:
        report_long_run(args.seconds) if part == "long" else report_comparison(part, args.repeats, args.seconds)
