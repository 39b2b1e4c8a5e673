"""The suites of timings. Contestants take turns in rounds, so that a busy moment of the machine's hits all alike."""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from torch.utils.flop_counter import FlopCounterMode

from examples.benchmarks.records import ROOT, Record
from examples.benchmarks.workloads import (
    AUTO,
    EPISODE_PATTERNS,
    RECIPE,
    SIMULATORS,
    WORKLOADS,
    Timer,
    Workload,
    build,
    popgym_task,
)
from sb3_recurrent import Agent, RecurrentPPO, RNNStates, distributed, export_onnx
from sb3_recurrent.fast.optimizers import CompiledStep
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.spaces.distributions import Noise
from sb3_recurrent.training import learner

OURS, CHECKOUT = "sb3_recurrent", "checkout"
PEER_WORKLOADS = {"sb3-contrib": list(WORKLOADS), "ppo": ["cartpole", "pendulum"], "skrl": ["pendulum", "popgym"]}
_RACE_SCORE, _RACE_SECONDS = 0.9, 120
# The suite `inference`'s timing of `predict`, for another checkout to run in its own process.
_TIME_PREDICT = """
import sys, time, timeit, numpy as np, torch, sb3_recurrent
torch.set_num_threads(1)
predict = sb3_recurrent.RecurrentPPO.load(sys.argv[1], device="cpu").predict
obs, start = np.array([[0.1, -0.02]], np.float32), np.array([False])
_, state = predict(obs)
print(1e4 * min(timeit.repeat(lambda: predict(obs, state, start, True), timer=time.process_time, number=100, repeat=9)))
"""


class Options(NamedTuple):
    repeats: int = 3
    seconds: float = 3
    workloads: Sequence[str] | None = None
    also: Sequence[str] = ()
    checkout: Path | None = None
    pufferlib: Path | None = None


def in_turn(task: str, contestants: dict[str, Callable[[], Record]], repeats: int) -> Iterator[Record]:
    for _ in range(repeats):
        round_id = uuid.uuid4().hex[:8]
        yield from [{"task": task, "learner": name, "round": round_id} | measure() for name, measure in contestants.items()]


def training(task: str, contestants: dict[str, tuple[str, Workload]], options: Options) -> Iterator[Record]:
    """Time each library on its workload, in a process of its own."""
    with ExitStack() as stack:
        timers = {name: stack.enter_context(closing(Timer(*pair))) for name, pair in contestants.items()}
        samplers = {name: partial(timer.sample, options.seconds) for name, timer in timers.items()}
        yield from in_turn(task, samplers, options.repeats)


def chosen_workloads(options: Options, known: dict[str, Workload] = WORKLOADS | {"auto": AUTO}) -> dict[str, Workload]:
    if unknown := set(options.workloads or ()) - known.keys():
        sys.exit(f"There is no workload {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    return {name: known[name] for name in options.workloads or known}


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
            contestants = {"RecurrentSAC": (OURS, workload), "SB3's SAC": ("sac", workload)}
        for record in training(name, contestants, options):
            del record["peak_mib"], record["fixed_mib"]  # They leave out the workers.
            yield record


def pufferlib(options: Options) -> Iterator[Record]:
    """Steps a second beside PufferLib, with its network and the same gradient steps."""
    network = {"encoder_size": 128, "lstm_hidden_size": 128, "net_arch": [], "critic_memory": "shared"}
    workload = replace(WORKLOADS["popgym"], policy_kwargs=network)
    same = {"optimizer": "adam", "learning_rate": 3e-4, "bptt_horizon": 128, "minibatch_size": 2048, "update_epochs": 4}
    flags = "--envs", workload.n_envs, "--settings", json.dumps(same), "--seconds", options.seconds
    theirs = partial(_run_pufferlib, options, "RepeatPreviousEasy", *flags)
    with closing(Timer(OURS, workload)) as timer:
        contestants = {
            OURS: lambda: {key: value for key, value in timer.sample(options.seconds).items() if "mib" not in key},
            "PufferLib": theirs,
            "PufferLib, 2 workers": partial(theirs, "--workers", 2),
        }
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

    for task in "RepeatPreviousEasy", "PositionOnlyCartPoleEasy":
        RecurrentPPO.auto(partial(popgym_task, task), device="cpu").learn(1)  # Start-up has a suite of its own.
        for seed in range(options.repeats):
            flags = "--score", _RACE_SCORE, "--seconds", _RACE_SECONDS
            theirs = partial(_run_pufferlib, options, task, *flags, seed=seed)
            yield from in_turn(task, {"auto": partial(ours, task, seed), "PufferLib": theirs}, 1)


def _run_pufferlib(options: Options, task: str, *flags: Any, seed: int = 0) -> Record:
    if options.pufferlib is None:
        sys.exit("Give --pufferlib the Python of an environment that has pufferlib-core, popgym and heavyball<2.2.")
    script, arguments = Path(__file__).with_name("puffer_peer.py"), [f"popgym:popgym-{task}-v0", *map(str, flags)]
    output = subprocess.check_output([options.pufferlib, script, *arguments, "--seed", str(seed)], text=True)
    return {"value": json.loads(output.splitlines()[-1]), "settings": " ".join(arguments)}


def gpu(options: Options) -> Iterator[Record]:
    """Steps a second on CUDA, beside the same machine's CPU and beside sb3-contrib on CUDA."""
    if not torch.cuda.is_available():
        sys.exit("The suite `gpu` needs a GPU and a CUDA build of torch.")
    for name, workload in chosen_workloads(options).items():
        on_gpu = replace(workload, settings=workload.settings | {"device": "cuda"})
        contestants = {"GPU": (OURS, on_gpu), "CPU": (OURS, workload)}
        contestants |= {"sb3-contrib, GPU": ("sb3-contrib", on_gpu)} if name in WORKLOADS else {}
        for record in training(name, contestants, options):
            del record["peak_mib"], record["fixed_mib"]  # They count the host's memory alone.
            yield record


def growth(options: Options) -> Iterator[Record]:
    """The same, as the rollout grows, with uneven episodes, and for each kind of memory."""
    base, small = replace(WORKLOADS["popgym"], n_envs=16), WORKLOADS["cartpole"]
    comparisons = {
        "popgym": {
            "16 environments, 128 steps": base,
            "160 environments": replace(base, n_envs=160),
            "1,280 steps": replace(base, settings=base.settings | {"n_steps": 1280}),
        },
        "pixels": EPISODE_PATTERNS,
        "cartpole": {kind: replace(small, policy_kwargs=small.policy_kwargs | {"memory": kind}) for kind in MEMORY_KINDS},
    }
    for task, workloads in comparisons.items():
        contestants = {name: (OURS, workload) for name, workload in workloads.items()}
        if options.checkout and task == "popgym":
            contestants |= {f"{CHECKOUT}, {name}": (str(options.checkout), workload) for name, workload in workloads.items()}
        yield from training(task, contestants, options)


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
    models |= {CHECKOUT: (options.checkout, plain)} if options.checkout else {}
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


def vector(options: Options) -> Iterator[Record]:
    """Steps a second on CartPole, whose vector entry point steps all environments in one NumPy call."""
    settings = {"n_steps": 32, "batch_size": 512, "n_epochs": 4, "policy_kwargs": {"lstm_hidden_size": 64}}

    def steps_per_second(make: Callable[[str, int], Any], n_envs: int) -> Record:
        model, counts = RecurrentPPO("MlpLstmPolicy", make("CartPole-v1", n_envs), seed=0, device="cpu", **settings), []

        def count_real_steps(names: dict[str, Any], _: Any) -> bool:
            counts.append(np.count_nonzero(names["rewards"]))  # CartPole pays for every step that does not only reset.
            return True

        model.learn(1)
        start = time.process_time()
        model.learn(32_768, count_real_steps)
        return {"value": sum(counts) / (time.process_time() - start), "settings": settings}

    torch.set_num_threads(1)
    for n_envs in 16, 256:
        makers = {"make_vec_env": make_vec_env, "gym.make_vec": gym.make_vec}
        contestants = {name: partial(steps_per_second, make, n_envs) for name, make in makers.items()}
        yield from in_turn(f"{n_envs} environments", contestants, options.repeats)


def breakdown(options: Options) -> Iterator[Record]:
    """Each part's percentage of the time, and the arithmetic's percentage of torch's best rate on large matrices."""
    square = torch.randn(1024, 1024)
    peak = 2 * 1024**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=50))
    for name, workload in chosen_workloads(options).items():
        model = build(RecurrentPPO, workload).learn(1)
        spent = time_parts(model, options.seconds)
        total, update = spent.pop("total"), spent.pop("update")
        spent["rest of collection"] = total - update - spent["environment"]
        spent["rest of update"] = update - spent["network and loss"] - spent["optimizer"]
        spent["arithmetic"] = flops_per_step(model) * (model.num_timesteps - workload.rollout_size) / peak
        for part in "environment", "rest of collection", "network and loss", "optimizer", "rest of update", "arithmetic":
            figures = {"value": 100 * spent[part] / total, "peak_gflops": round(peak / 1e9)}
            yield {"task": name, "learner": part, "settings": workload.describe()} | figures


def time_parts(model: RecurrentPPO, seconds: float) -> Counter[str]:
    """Train for about so long, and return the seconds that each part took."""
    spent: Counter[str] = Counter()
    parts = {
        "total": [(model, "learn")],
        "environment": [(model.env, "step")],
        "update": [(model, "train")],
        "network and loss": [(model.learner, "evaluate"), (torch.Tensor, "backward")],
        "optimizer": [(learner, "compiled_step"), *((CompiledStep, name) for name in ("renew", "gradient_norm", "take"))],
    }

    def timed(function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[part] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as stack:
        for part, places in parts.items():
            for owner, name in places:
                stack.enter_context(patch.object(owner, name, timed(getattr(owner, name), part)))
        while spent["total"] < seconds:
            model.learn(1, reset_num_timesteps=False)
    return spent


def flops_per_step(model: RecurrentPPO) -> float:
    """Count products and convolutions: one forward pass to act, then a forward and a backward pass in each epoch."""
    policy = model.policy
    obs, _ = policy.obs_to_tensor(model.observation_space.sample())
    states = RNNStates(
        *(tuple(part.requires_grad_(part.is_floating_point()) for part in state) for state in policy.initial_states(1))
    )
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # The counter misses its LSTM.
    with FlopCounterMode(display=False) as counter, without_onednn:
        decision = policy.act(obs, states, None, policy.draw_noise(1, torch.Generator()) if model.use_sde else Noise())
        forward = counter.get_total_flops()
        (decision.values + decision.log_probs).sum().backward()
    return forward + model.n_epochs * counter.get_total_flops()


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


TIMINGS = {
    suite.__name__: suite
    for suite in (speed, simulators, pufferlib, race, gpu, growth, breakdown, startup, inference, vector, scaling)
}

if __name__ == "__main__":
    scaling_on_this_rank(int(sys.argv[1]))
