"""The suites of timings, by name."""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from examples.benchmarks.beside_pufferlib import pufferlib, race
from examples.benchmarks.records import ROOT, Record
from examples.benchmarks.rounds import CHECKOUT, OURS, Options, chosen_workloads, in_turn, training
from examples.benchmarks.workloads import (
    AUTO,
    RECIPE,
    REPLAY,
    SIMULATORS,
    WORKLOADS,
    build,
    replay_memory,
)
from sb3_recurrent import Agent, RecurrentPPO, distributed, export_onnx

PEER_WORKLOADS = {"sb3-contrib": list(WORKLOADS), "ppo": ["cartpole", "pendulum"], "skrl": ["pendulum", "popgym"]}
# The suite `inference`'s timing of `predict`, for another checkout to run in its own process.
_TIME_PREDICT = """
import sys, time, timeit, numpy as np, torch, sb3_recurrent
torch.set_num_threads(1)
predict = sb3_recurrent.RecurrentPPO.load(sys.argv[1], device="cpu").predict
obs, start = np.array([[0.1, -0.02]], np.float32), np.array([False])
_, state = predict(obs)
print(1e4 * min(timeit.repeat(lambda: predict(obs, state, start, True), timer=time.process_time, number=100, repeat=9)))
"""


def speed(options: Options) -> Iterator[Record]:
    """Steps a second and peak memory, beside other libraries."""
    for name, workload in chosen_workloads(options).items():
        peers = [peer for peer in ["sb3-contrib", *options.also] if name in PEER_WORKLOADS[peer]]
        contestants = {library: (library, workload) for library in [OURS, *peers]}
        if options.checkout:
            contestants[CHECKOUT] = (str(options.checkout), workload)
        if workload is AUTO:
            contestants["one LSTM"] = (OURS, RECIPE)
        yield from training(name, contestants, options)


def simulators(options: Options) -> Iterator[Record]:
    """Steps a second where the environment costs much: `auto` with workers and without, and SAC beside SB3's."""
    for name, workload in chosen_workloads(options, SIMULATORS).items():
        n_workers = workload.n_envs if name.startswith("waits") else 2
        contestants = {f"{n_workers} workers": (OURS, replace(workload, n_workers=n_workers)), "one process": (OURS, workload)}
        if workload.policy == "sac":
            contestants = {"RecurrentSAC": (OURS, workload), "SB3's SAC": ("sac", replace(workload, settings={}))}
        yield from training(name, contestants, options, with_memory=False)  # It would leave out the workers'.


def gpu(options: Options) -> Iterator[Record]:
    """Steps a second on CUDA, beside the same machine's CPU and beside sb3-contrib on CUDA."""
    if not torch.cuda.is_available():
        sys.exit("The suite `gpu` needs a GPU and a CUDA build of torch.")
    wide = replace(WORKLOADS["default"], policy_kwargs={"lstm_hidden_size": 1024})  # The least that counts as large.
    for name, workload in chosen_workloads(options, WORKLOADS | {"auto": AUTO, "default, 1,024 units": wide}).items():
        on_gpu = replace(workload, settings=workload.settings | {"device": "cuda"})
        contestants = {"GPU": (OURS, on_gpu), "CPU": (OURS, workload)}
        contestants |= {"sb3-contrib, GPU": ("sb3-contrib", on_gpu)} if name in WORKLOADS else {}
        yield from training(name, contestants, options, with_memory=False)  # It would leave out the GPU's.


def replay(options: Options) -> Iterator[Record]:
    """MiB of RAM at the peak, above the cost of imports, as SAC's buffer of images fills and then goes round."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for n_steps, sizes in pool.submit(replay_memory).result().items():
            contestants = {name: partial(dict, value=size, settings=REPLAY.describe()) for name, size in sizes.items()}
            yield from in_turn(f"{n_steps:,} steps", contestants, 1)


def startup(options: Options) -> Iterator[Record]:
    """Seconds from launching Python to the end of the first update, with an empty cache of kernels and then a full one."""

    def launch(folder: Path, model: str, cache: str) -> Record:
        # The script reports its own end, so that Python's exit is not counted.
        script = f"import time; from sb3_recurrent import RecurrentPPO; {model}.learn(1); print(time.time())"
        start, environment = time.time(), os.environ | {"NUMBA_CACHE_DIR": cache}
        output = subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=environment, text=True)
        return {"value": float(output.split()[-1]) - start, "settings": model}

    plain = 'RecurrentPPO("MlpLstmPolicy", "CartPole-v1", seed=0, device="cpu")'
    models = {OURS: (ROOT, plain), "auto": (ROOT, 'RecurrentPPO.auto("CartPole-v1", seed=0, device="cpu")')}
    if options.checkout:
        models |= {f"{CHECKOUT}, {name}": (options.checkout, model) for name, (_, model) in models.items()}
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as caches:
            launches = {name: partial(launch, *pair, f"{caches}/{name}") for name, pair in models.items()}
            for task in "empty cache", "full cache":
                yield from in_turn(task, launches, 1)


def inference(options: Options) -> Iterator[Record]:
    """Microseconds of processor time for one step of one environment, on one thread and the same weights."""
    import sb3_contrib

    from examples.onnx_inference import OnnxAgent

    settings = "CartPoleHiddenVelocity-v0, deterministic"

    def microseconds(step: Callable[[], Any]) -> Record:
        return {"value": 1e4 * min(timeit.repeat(step, timer=time.process_time, number=100, repeat=9)), "settings": settings}

    def in_checkout(path: str) -> Record:
        output = subprocess.check_output([sys.executable, "-c", _TIME_PREDICT, path], cwd=options.checkout, text=True)
        return {"value": float(output.split()[-1]), "settings": settings}

    torch.set_num_threads(1)
    RecurrentPPO("MlpLstmPolicy", "CartPoleHiddenVelocity-v0", device="cpu").learn(1)  # `predict` compiles no kernels itself.
    obs, start = np.array([[0.1, -0.02]], np.float32), np.array([False])
    for size in 64, 256:
        arguments = {"policy_kwargs": {"lstm_hidden_size": size}, "seed": 0, "device": "cpu"}
        peer = sb3_contrib.RecurrentPPO("MlpLstmPolicy", "CartPoleHiddenVelocity-v0", **arguments)
        with tempfile.TemporaryDirectory() as folder:
            peer.save(path := f"{folder}/peer.zip")
            model = RecurrentPPO.load(path, device="cpu")
            export_onnx(model, f"{folder}/agent.onnx")
            _, state = peer.predict(obs)
            steps = {
                "predict": partial(model.predict, obs, state, start, deterministic=True),
                "Agent.act": partial(Agent(model).act, obs),
                "onnxruntime": partial(OnnxAgent(f"{folder}/agent.onnx").act, obs, start),
                "sb3-contrib": partial(peer.predict, obs, state, start, deterministic=True),
            }
            contestants = {name: partial(microseconds, step) for name, step in steps.items()}
            contestants |= {f"{CHECKOUT}'s predict": partial(in_checkout, path)} if options.checkout else {}
            yield from in_turn(f"LSTM of {size}", contestants, options.repeats)


def scaling(options: Options) -> Iterator[Record]:
    """Steps a second of two ranks under `torchrun`, beside one rank and two processes that share nothing."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    output = subprocess.check_output([*launch, "-m", __name__, str(options.repeats)], cwd=ROOT, text=True)
    yield from json.loads(output.splitlines()[-1])


def scaling_on_this_rank(repeats: int) -> None:
    workload, n_ranks = WORKLOADS["popgym"], distributed.world_size()
    torch.set_num_threads(1)
    model = build(RecurrentPPO, workload).learn(1)

    def steps_per_second(n_busy: int, group_size: int) -> Record:
        distributed.barrier()
        start = time.perf_counter()
        if distributed.rank() < n_busy:
            with patch.dict(os.environ, WORLD_SIZE=str(group_size)):
                model.learn(2 * group_size * workload.rollout_size, reset_num_timesteps=False)
        distributed.barrier()
        return {"value": 2 * n_busy * workload.rollout_size / (time.perf_counter() - start), "settings": workload.describe()}

    ways = {"two ranks": (n_ranks, n_ranks), "one rank": (1, 1), "two independent processes": (n_ranks, 1)}
    records = list(in_turn("popgym", {name: partial(steps_per_second, *way) for name, way in ways.items()}, repeats))
    if distributed.is_main():
        print(json.dumps(records))


TIMINGS = {suite.__name__: suite for suite in (speed, simulators, pufferlib, race, gpu, replay, startup, inference, scaling)}

if __name__ == "__main__":
    scaling_on_this_rank(int(sys.argv[1]))
