"""The suites that time PufferLib, which runs `puffer_peer.py` under a Python of its own."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from examples.benchmarks.records import Record
from examples.benchmarks.rounds import OURS, Options, in_turn
from examples.benchmarks.workloads import (
    WORKLOADS,
    Timer,
    popgym_task,
)
from sb3_recurrent import RecurrentPPO

_RACE_SCORE, _RACE_SECONDS = 0.9, 120


def pufferlib(options: Options) -> Iterator[Record]:
    """Steps a second beside PufferLib, with a network of the same size and the same gradient steps."""
    network = {"encoder_size": 128, "lstm_hidden_size": 128, "net_arch": [], "critic_memory": "shared"}
    workload = replace(WORKLOADS["popgym"], policy_kwargs=network)
    same = {"optimizer": "adam", "learning_rate": 3e-4, "bptt_horizon": 128, "minibatch_size": 2048, "update_epochs": 4}
    flags = "--envs", workload.n_envs, "--settings", json.dumps(same), "--seconds", options.seconds
    theirs = partial(_run_pufferlib, _python(options), "RepeatPreviousEasy", *flags)
    with closing(Timer(OURS, workload)) as timer:
        contestants = {OURS: partial(timer.sample, options.seconds, with_memory=False), "PufferLib": theirs}
        yield from in_turn("popgym", contestants, options.repeats)


def race(options: Options) -> Iterator[Record]:
    """Seconds until the last 100 training episodes have a mean return of 0.9, with each library's own settings."""

    def ours(task: str, seed: int) -> Record:
        model = RecurrentPPO.auto(partial(popgym_task, task), seed=seed, device="cpu", n_workers=0)
        start, returns = time.perf_counter(), [-np.inf]
        while np.mean(returns) < _RACE_SCORE and time.perf_counter() < start + _RACE_SECONDS:
            model.learn(1, reset_num_timesteps=False)
            returns = [-np.inf, *(episode["r"] for episode in model.ep_info_buffer or ())][-100:]
        return {"value": time.perf_counter() - start if np.mean(returns) >= _RACE_SCORE else None, "settings": "auto"}

    python = _python(options)
    for task in options.workloads or ("RepeatPreviousEasy", "PositionOnlyCartPoleEasy"):
        RecurrentPPO.auto(partial(popgym_task, task), device="cpu").learn(1)  # Start-up has a suite of its own.
        for seed in range(options.repeats):
            flags = "--score", _RACE_SCORE, "--seconds", _RACE_SECONDS
            theirs = partial(_run_pufferlib, python, task, *flags, seed=seed)
            yield from in_turn(task, {"auto": partial(ours, task, seed), "PufferLib": theirs}, 1)


def _python(options: Options) -> Path:
    if options.pufferlib is None:
        sys.exit("Give --pufferlib the Python of an environment that has pufferlib-core, popgym and heavyball<2.2.")
    return options.pufferlib


def _run_pufferlib(python: Path, task: str, *flags: Any, seed: int = 0) -> Record:
    script, arguments = Path(__file__).with_name("puffer_peer.py"), [f"popgym:popgym-{task}-v0", *map(str, flags)]
    output = subprocess.check_output([python, script, *arguments, "--seed", str(seed)], text=True)
    return {"value": json.loads(output.splitlines()[-1]), "settings": " ".join(arguments)}
