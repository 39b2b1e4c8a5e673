"""The speed workloads, and timing a library on one. sb3_recurrent is imported late, so that it can be another checkout's."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import nn

SMALL = {"ortho_init": False, "activation_fn": nn.ReLU, "lstm_hidden_size": 64, "net_arch": {"pi": [64], "vf": [64]}}


class Frames(gym.Env):
    """64x64 colour frames that cost nothing to make, in episodes of 2 to 128 steps."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.Box(0, 255, (64, 64, 3), np.uint8), spaces.Discrete(4)
        self.frames = np.random.default_rng(0).integers(0, 256, (16, 64, 64, 3), np.uint8)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps_left = round(2 ** self.np_random.uniform(1, 7))
        return self.frames[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.steps_left -= 1
        return self.frames[self.steps_left % 16], float(action == self.steps_left % 4), self.steps_left == 0, False, {}


class Slow(gym.Wrapper):
    """CartPole as a simulator that computes, or waits, for so long at each step."""

    def __init__(self, computing: float = 0, waiting: float = 0) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.computing, self.waiting = computing, waiting

    def step(self, action: int) -> Any:
        end = time.thread_time() + self.computing
        while time.thread_time() < end:
            pass
        time.sleep(self.waiting)
        return super().step(action)


def benchmark_task(name: str) -> gym.Env:
    return import_module("examples.benchmarks.tasks").TASKS[name].make_env()


def without_velocity(env_id: str) -> gym.Env:
    """rl-zoo's NoVel task."""
    from rl_zoo3.wrappers import MaskVelocityWrapper

    return MaskVelocityWrapper(gym.make(env_id))


def popgym_task(name: str = "RepeatPreviousEasy") -> gym.Env:
    import popgym  # noqa: F401  (registers its tasks)

    return gym.make(f"popgym-{name}-v0")


@dataclass(frozen=True)
class Workload:
    """An environment, and the arguments that every library gets."""

    make_env: Callable[[], gym.Env]
    n_envs: int
    settings: dict[str, Any] = field(default_factory=dict)
    policy_kwargs: dict[str, Any] = field(default_factory=dict)
    policy: str = "MlpLstmPolicy"
    """`"auto"` stands for `RecurrentPPO.auto`, and `"sac"` for each library's SAC with its defaults."""
    normalize: bool = False
    n_workers: int = 0

    @property
    def rollout_size(self) -> int:
        if self.policy == "sac":
            return 512  # Enough for its updates to begin.
        return self.n_envs * self.settings.get("n_steps", 128)

    def describe(self) -> str:
        scaling = (", VecNormalize" if self.normalize else "") + (f", {self.n_workers} workers" if self.n_workers else "")
        return f"{self.policy}, {self.n_envs} environments{scaling}, {self.settings}, {self.policy_kwargs}"

    def vec_env(self) -> VecEnv:
        env = make_vec_env(self.make_env, self.n_envs, seed=0)
        return VecNormalize(env, gamma=self.settings.get("gamma", 0.99)) if self.normalize else env


WORKLOADS = {
    "default": Workload(partial(gym.make, "CartPole-v1"), 1),
    "cartpole": Workload(
        partial(without_velocity, "CartPole-v1"),
        8,
        {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gae_lambda": 0.8, "gamma": 0.98, "learning_rate": 1e-3},
        SMALL,
        normalize=True,
    ),
    "pendulum": Workload(
        partial(without_velocity, "Pendulum-v1"),
        4,
        {"n_steps": 1024, "gamma": 0.9, "use_sde": True, "sde_sample_freq": 4, "learning_rate": 1e-3},
        SMALL,
        normalize=True,
    ),
    "popgym": Workload(popgym_task, 64, {"batch_size": 2048, "n_epochs": 4}, {"lstm_hidden_size": 128}),
    "pixels": Workload(
        Frames,
        8,
        {"n_steps": 128, "batch_size": 256, "n_epochs": 4},
        {"lstm_hidden_size": 128, "enable_critic_lstm": False},
        "CnnLstmPolicy",
    ),
}

AUTO = Workload(partial(popgym_task, "RepeatPreviousMedium"), 16, policy="auto")
RECIPE = Workload(
    AUTO.make_env,
    16,
    {"n_steps": 256, "batch_size": 512, "n_epochs": 4, "gae_lambda": 0.8, "ent_coef": 0.2, "normalize_value": True},
    {"lstm_hidden_size": 64, "net_arch": [64]},
)
"""Plain settings for the same task, which `auto`'s cost is compared with."""

SIMULATORS = {
    "Hopper-V": Workload(partial(benchmark_task, "Hopper-V"), 16, policy="auto"),
    "breakout": Workload(partial(benchmark_task, "breakout"), 16, policy="auto"),
    # Shorter rollouts, which only make a sample quicker.
    "computes for 5 ms": Workload(partial(Slow, computing=0.005), 16, {"n_steps": 32}, policy="auto"),
    "waits for 20 ms": Workload(partial(Slow, waiting=0.02), 16, {"n_steps": 32}, policy="auto"),
    "cheetah": Workload(partial(benchmark_task, "cheetah"), 1, policy="sac"),
    # The updates that `gradient_steps="auto"` takes from an age of 20,000.
    "cheetah, later": Workload(partial(benchmark_task, "cheetah"), 1, {"train_freq": 16, "gradient_steps": 4}, policy="sac"),
}

# Few updates, which only make the buffer fill sooner.
REPLAY = Workload(Frames, 16, {"buffer_size": 100_000, "train_freq": 64, "gradient_steps": 1}, policy="CnnLstmPolicy")


def build(algorithm: Any, workload: Workload) -> Any:
    settings = {"seed": 0, "device": "cpu", "policy_kwargs": dict(workload.policy_kwargs)} | workload.settings
    if workload.policy != "auto":
        return algorithm(workload.policy, workload.vec_env(), **settings)
    workers = {"n_workers": workload.n_workers} if workload.n_workers else {}  # Older checkouts have none.
    model = algorithm.auto(workload.make_env, workload.n_envs, **workers, **settings)
    model.age = getattr(model, "early_steps", 0)  # It is the usual updates that are timed.
    return model


def learner(library: str, workload: Workload) -> Callable[[int], Any]:
    """Return a function that trains `library`'s agent for so many more steps."""
    if library == "skrl":
        return import_module("examples.benchmarks.skrl_peer").learner(workload)
    if workload.policy == "sac":
        algorithm = import_module("stable_baselines3").SAC if library == "sac" else import_module(library).RecurrentSAC
        return partial(build(algorithm, replace(workload, policy="MlpPolicy")).learn, reset_num_timesteps=False)
    if library == "ppo":  # SB3's, without memory, at RecurrentPPO's settings.
        policy_kwargs = {name: value for name, value in workload.policy_kwargs.items() if "lstm" not in name}
        settings = {"n_steps": 128, "batch_size": 128} | workload.settings
        workload = replace(workload, policy="MlpPolicy", policy_kwargs=policy_kwargs, settings=settings)
        algorithm = import_module("stable_baselines3").PPO
    else:
        algorithm = import_module(library.replace("-", "_")).RecurrentPPO
    return partial(build(algorithm, workload).learn, reset_num_timesteps=False)


class Timer:
    """A process that has warmed up for one rollout, and times a whole `learn` call whenever it is asked.

    `library` is a name that `learner` takes, or the folder of another checkout of this project.
    """

    def __init__(self, library: str, workload: Workload) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, library, workload))  # A daemon could have no workers.
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def sample(self, seconds: float, with_memory: bool = True) -> dict[str, Any]:
        """Time about this many seconds of learning, or one rollout if that takes longer."""
        self._pipe.send(seconds)
        speed, memory = self._pipe.recv()
        return speed | memory if with_memory else speed

    def close(self) -> None:
        self._process.terminate()
        self._process.join()


def replay_memory() -> dict[int, dict[str, float]]:
    """Return the MiB of the stored images and of the peak, after each of several numbers of steps."""
    algorithm, size, sizes = import_module("sb3_recurrent").RecurrentSAC, REPLAY.settings["buffer_size"], {}
    algorithm("MlpLstmPolicy", "CartPole-v1", buffer_size=1000).learn(600)
    fixed, model = _start_counting_memory(), build(algorithm, REPLAY)
    for n_steps in size // 10, size, 2 * size:
        model.learn(n_steps - model.num_timesteps, reset_num_timesteps=False)
        stored = min(model.replay_buffer.experience.end, size) * model.observation_space.sample().nbytes / 2**20
        sizes[n_steps] = {"stored images": stored, "peak": _peak_mib() - fixed}
    return sizes


def _serve(pipe: Connection, library: str, workload: Workload) -> None:
    if library not in ("sb3_recurrent", "sb3-contrib", "ppo", "sac", "skrl"):
        sys.path.insert(0, library)
        library = "sb3_recurrent"
    # A tiny run pays for everything that is imported or compiled on first use.
    if library != "sac":
        learner(library, replace(WORKLOADS["pendulum"], settings={"n_steps": 8, "batch_size": 32, "n_epochs": 1}))(1)
    workload.make_env()
    fixed = _start_counting_memory()

    learn = learner(library, workload)
    rate = _steps_per_second(learn, workload.rollout_size)
    pipe.send("ready")
    while True:
        n_rollouts = max(round(pipe.recv() * rate / workload.rollout_size), 1)
        rate = _steps_per_second(learn, n_rollouts * workload.rollout_size)
        memory = {"peak_mib": round(_peak_mib() - fixed, 1), "fixed_mib": round(fixed)}
        pipe.send(({"value": rate, "settings": workload.describe()}, memory))


def _steps_per_second(learn: Callable[[int], Any], n_steps: int) -> float:
    start = time.perf_counter()
    learn(n_steps)
    return n_steps / (time.perf_counter() - start)


def _start_counting_memory() -> float:
    """Return the MiB that the process holds now."""
    with suppress(OSError):  # Linux can forget the peak so far.
        Path("/proc/self/clear_refs").write_text("5")
    return psutil.Process().memory_info().rss / 2**20


def _peak_mib() -> float:
    if sys.platform == "linux":  # `ru_maxrss` would include the parent's peak.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
