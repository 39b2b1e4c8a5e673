"""Training speed and peak memory beside sb3-contrib's RecurrentPPO, and optionally SB3's PPO and skrl."""

import argparse
from statistics import geometric_mean, median

from timing import Sample, compare
from workloads import WORKLOADS

PEER_WORKLOADS = {"sb3_contrib": list(WORKLOADS), "ppo": ["cartpole", "pendulum"], "skrl": ["pendulum", "popgym"]}


def speed(samples: list[Sample]) -> float:
    return median(sample.steps_per_second for sample in samples)


def table_row(workload: str, library: str, samples: list[Sample], ours: list[Sample]) -> str:
    rates, last = [sample.steps_per_second for sample in samples], samples[-1]
    cells = [
        workload,
        library,
        f"{speed(samples):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})",
        f"{speed(ours) / speed(samples):.2f}x",
        f"{last.peak_mib:,.0f} + {last.fixed_mib:,.0f}",
        f"{ours[-1].peak_mib / last.peak_mib:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--also", nargs="+", choices=["ppo", "skrl"], default=[], help="further peers; skrl must be installed")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="length of each timed call, if a rollout is not longer")
    args = parser.parse_args()

    print("| Workload | Library | Steps/s, median (range) | Our speed over it | Peak + fixed MiB | Our peak over it |")
    print("|---|---|---|---|---|---|")
    ratios = []
    for name in args.workloads:
        libraries = ["sb3_recurrent", *(peer for peer in ["sb3_contrib", *args.also] if name in PEER_WORKLOADS[peer])]
        results = compare({library: (library, WORKLOADS[name]) for library in libraries}, args.repeats, args.seconds)
        for library, samples in results.items():
            print(table_row(name, library, samples, results["sb3_recurrent"]), flush=True)
        ratios.append(speed(results["sb3_recurrent"]) / speed(results["sb3_contrib"]))
    print(f"\nSpeed over sb3-contrib: geometric mean {geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
