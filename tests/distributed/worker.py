"""What each rank of test_ranks.py runs. Starting a process is slow, so one launch plays many scenes.

A scene returns what it saw, which goes to `FOLDER/SCENE_RANK.pt` for the tests to judge.
"""

import copy
import io
import multiprocessing
import os
import random
import sys
import time
import warnings
from contextlib import redirect_stdout
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EveryNTimesteps, ProgressBarCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_recurrent import EvalCallback, RecurrentA2C, RecurrentACKTR, RecurrentPPO, RecurrentTRPO
from sb3_recurrent.checkpoints import savable
from sb3_recurrent.cli import main
from sb3_recurrent.distributed import barrier, is_main, rank, share
from sb3_recurrent.distributed.connection import connection
from tests.scripted import small_model

N_ENVS, N_STEPS = 2, 8
ONE_STEP = {
    RecurrentPPO: {"n_epochs": 1, "batch_size": None, "max_grad_norm": np.inf},
    RecurrentA2C: {"normalize_advantage": True, "max_grad_norm": 0.1},
    RecurrentTRPO: {"n_critic_updates": 1, "batch_size": None, "cg_max_steps": 50},
}


class Diary(gym.Env):
    """Noise that differs in scale from rank to rank. It notes its seeds, what it shows and what it pays."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (3,)), spaces.Discrete(3)

    def __init__(self):
        self.seeds, self.shown, self.paid = [], [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds += [] if seed is None else [seed]
        self.steps_left = self.np_random.integers(2, 7)
        return self.show(), {}

    def step(self, action):
        self.steps_left -= 1
        self.paid.append((float(self.np_random.normal(action + 3 * rank())), self.steps_left == 0))
        obs = self.show() if self.steps_left else np.zeros(3, np.float32)
        return obs, *self.paid[-1], False, {}

    def show(self):
        self.shown.append(self.np_random.normal(rank(), 1 + rank(), 3).astype(np.float32))
        return self.shown[-1]


class Uneven(BaseFeaturesExtractor):
    """BatchNorm, a weight that only rank 1 uses, and one that nobody does."""

    def __init__(self, space):
        super().__init__(space, 3)
        self.norm, self.sometimes, self.never = nn.BatchNorm1d(3), nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))

    def forward(self, obs):
        return self.norm(obs) * (self.sometimes if rank() == 1 else 1)


class UnevenLayers(Uneven):
    """Also a linear layer that every rank uses, and one that only rank 1 does."""

    def __init__(self, space):
        super().__init__(space)
        self.always, self.seldom = nn.Linear(3, 3, bias=False), nn.Linear(3, 3)

    def forward(self, obs):
        return super().forward(self.always(obs)) + (self.seldom(obs) if rank() == 1 else 0)


class AtCall(BaseCallback):
    """Does something on one rank, at one step."""

    def __init__(self, on_rank, call, action):
        super().__init__()
        self.on_rank, self.call, self.action = on_rank, call, action

    def _on_step(self):
        return self.action() if (rank(), self.n_calls) == (self.on_rank, self.call) else True


def build(algorithm=RecurrentPPO, env=None, **kwargs):
    settings = {"hidden_size": 4, "net_arch": [4], "n_steps": N_STEPS} | (
        {"batch_size": 5} if algorithm is RecurrentPPO else {}
    )
    return small_model(env or make_vec_env(Diary, N_ENVS), algorithm=algorithm, **settings | kwargs)


def one_step_model(algorithm):
    """Plain gradient descent, so that the change of the weights shows the gradient."""
    options = {"learning_rate": 0.1, "normalize_value": True} | ONE_STEP[algorithm]
    return build(algorithm, policy_kwargs={"optimizer_class": torch.optim.SGD}, **options)


def summary(model, **more):
    return {
        "weights": copy.deepcopy(model.policy.state_dict()),
        "timesteps": model.num_timesteps,
        "updates": model._n_updates,
        "seeds": [list(env.unwrapped.seeds) for env in model.env.unwrapped.envs],
        "draws": (model._rng.random(), np.random.random(), random.random(), torch.rand(1).item()),
        **more,
    }


def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def one_step(folder):
    seen = {}
    for algorithm in ONE_STEP:
        model = one_step_model(algorithm).learn(1)
        buffer, batch = model.rollout_buffer, next(model.rollout_buffer.minibatches())
        seen[algorithm] = summary(model, batch=(batch.fields, batch.states, batch.lengths), returns=buffer.returns)
    return seen


def unseeded(folder):
    model = build(env=make_vec_env(Diary, N_ENVS, seed=7), seed=None, normalize_value=True)
    return summary(model.learn(64).learn(64).learn(32, reset_num_timesteps=False))


def auto(folder):
    model = RecurrentPPO.auto(Diary, N_ENVS, n_steps=N_STEPS, seed=0, device="cpu").learn(64)
    return summary(model, shown=[obs for env in model.env.envs for obs in env.unwrapped.shown[:-1]])


def new_env(folder):
    model = build(RecurrentA2C).learn(1)
    model.set_env(make_vec_env(Diary, 3, seed=20))
    return summary(model.learn(1, reset_num_timesteps=False))


def collectives(folder):
    counts = []
    for n_steps in 4, 32:
        before = connection._n_collectives
        build(RecurrentA2C, VecNormalize(make_vec_env(Diary, N_ENVS)), n_steps=n_steps).learn(1)
        counts.append(connection._n_collectives - before)
    return counts


def normalized(folder):
    env = VecNormalize(make_vec_env(Diary, N_ENVS), gamma=0.5)
    build(env=env).learn(1000, AtCall(1, 2 * N_STEPS + 3, lambda: False))
    diaries = [single.unwrapped for single in env.unwrapped.envs]
    return {"obs": vars(env.obs_rms), "ret": vars(env.ret_rms), "diaries": [(it.shown, it.paid) for it in diaries]}


def uneven(folder):
    options = {"features_extractor_class": Uneven, "optimizer_class": torch.optim.AdamW}
    return summary(build(policy_kwargs=options, batch_size=8).learn(64))


def kfac(folder):
    model = build(RecurrentACKTR, learning_rate=0.25, policy_kwargs={"features_extractor_class": UnevenLayers}).learn(1)
    states = {name: model.policy.optimizer.state[weight] for name, weight in model.policy.named_parameters()}
    return summary(model, states=states, observations=model.rollout_buffer.observations)


def kl_stop(folder):
    model = build(n_epochs=4, target_kl=0.01, batch_size=None, learning_rate=1e-5)

    class Stale(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            model.rollout_buffer.log_probs += rank()  # Rank 1 alone sees a large divergence.

    return summary(model.learn(1, Stale()))


def callback_stop(folder):
    model = build().learn(1000, AtCall(1, N_STEPS + 3, lambda: False))
    return {"stopped": summary(model), "again": summary(model.learn(1, reset_num_timesteps=False))}


def cloned(folder):
    model = build()
    if is_main():
        model.pretrain([(np.ones((4, 3)), [2] * 4)] * 3, n_epochs=3, critic_warmup=1)
    actor = model.policy.action_net.bias.detach().clone()
    return {"actor": actor, "warmed": summary(model.learn(1)), "trained": summary(model.learn(1))}


def files(folder):
    own = folder / f"rank_{rank()}"
    model = build(env=VecNormalize(make_vec_env(Diary, N_ENVS)), verbose=1, tensorboard_log=str(own / "board"))
    callbacks = [
        EveryNTimesteps(32, CheckpointCallback(1, str(own), save_vecnormalize=True)),
        EvalCallback(VecNormalize(make_vec_env(Diary)), eval_freq=8, log_path=str(own), best_model_save_path=str(own)),
    ]
    bars = []
    ProgressBarCallback._on_training_end = lambda self: (bars.append(self.pbar.n), self.pbar.close())
    with redirect_stdout(io.StringIO()) as printed:
        model.learn(64, callbacks, progress_bar=True)
    model.save(own / "final")
    model.set_logger(configure(str(folder / f"log_{rank()}"), ["csv"]))
    model.learn(64, lambda *_: True)
    if rank() == 1:
        model.save(own / "not collective")
    model.save(in_memory := io.BytesIO())
    return {"printed": printed.getvalue(), "bars": bars, "in memory": len(in_memory.getvalue())}


def slowly_saved_and_loaded(model, path):
    write = savable.write_checkpoint
    savable.write_checkpoint = lambda *args: (time.sleep(0.5), write(*args))
    model.save(path)
    savable.write_checkpoint = write
    return summary(RecurrentPPO.load(f"{path}.zip", make_vec_env(Diary, N_ENVS)))


def save_then_load(folder):
    return slowly_saved_and_loaded(build().learn(64), folder / "checkpoint")


def save_before_connecting(folder):
    return slowly_saved_and_loaded(build(seed=rank()), folder / "untrained") | {
        "connected": torch.distributed.is_initialized()
    }


def save_to_own_path(folder):
    model, path = build(), folder / f"own_{rank()}"
    model.save(path)
    with (
        patch.object(sys.modules["sb3_recurrent.distributed.connection"], "_LONGEST_SAVE", timedelta(seconds=0.1)),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        error_of(lambda: RecurrentPPO.load(path))
    return " ".join(str(warning.message) for warning in caught)


def drift(folder):
    seen = {}
    for learning_rates in (1e-2, 1e-2), (1e-2, 2e-2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = build(learning_rate=learning_rates[rank()]).learn(96)
        seen[learning_rates] = summary(model, n_warnings=sum("drifted apart" in str(warning.message) for warning in caught))
    return seen


def mismatch(folder):
    return [error_of(lambda: build(n_steps=N_STEPS + rank()).learn(1)), error_of(lambda: build().learn(1 + rank()))]


def helpers(folder):
    barrier()
    return share({"from": rank()})


def command(folder):
    flags = "--env CueRecall-v0 -n 128 --save-freq 64 --eval-freq 128 --env-kwargs delay:2"
    values = "normalize:True n_envs:2 n_steps:16 n_epochs:1"
    with redirect_stdout(io.StringIO()) as printed:
        exit_code = main(["train", "-f", str(folder / "logs"), *flags.split(), "--hyperparams", *values.split()])
    return {"exit_code": exit_code, "printed": printed.getvalue()}


def resumed(folder):
    seen = {}
    for force_reset in True, False:
        env = make_vec_env(Diary, N_ENVS, seed=5)
        if not force_reset:
            env.reset()
        model = RecurrentPPO.load(folder / "checkpoint", env, force_reset=force_reset)
        seen[force_reset] = summary(model.learn(1, reset_num_timesteps=False))
    return seen


def caught_error(folder):
    model = build()
    error = error_of(lambda: model.learn(1000, AtCall(1, N_STEPS + 1, lambda: 1 / 0)))
    # No rank goes on until all are out of `learn`, so none was freed by another's exit or next collective.
    (folder / f"out_{rank()}").touch()
    while len(list(folder.glob("out_*"))) < connection.size:
        time.sleep(0.01)
    return summary(model.learn(1), error=error)


def death(folder):
    return error_of(lambda: build().learn(1000, AtCall(2, N_STEPS + 1, lambda: os._exit(1))))


def play(folder, scenes, environment=()):
    os.environ.update(environment)
    torch.set_num_threads(1)
    for scene in scenes:
        torch.save(scene(folder), folder / f"{scene.__name__}_{rank()}.pt")


def three_without_an_agent(folder):
    """torchrun would itself end the survivors of a death. Here they have to notice."""
    build().learn(1)  # It imports torch's compiler and loads the kernels, which would take each rank seconds.
    launch = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "3"}
    ranks = [
        multiprocessing.get_context("fork").Process(
            target=play, args=(folder, [resumed, caught_error, death], launch | {"RANK": str(number)})
        )
        for number in range(3)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()


if __name__ == "__main__":
    if "RANK" in os.environ:
        learning = [one_step, unseeded, auto, new_env, collectives, normalized, uneven, kl_stop, callback_stop, cloned, drift]
        play(
            Path(sys.argv[1]),
            [save_before_connecting, *learning, kfac, files, save_then_load, save_to_own_path, mismatch, helpers, command],
        )
    else:
        three_without_an_agent(Path(sys.argv[1]))
