"""Copies in worker processes. Starting one takes seconds, so each test does much with the same ones."""

import copy
import gc
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.vec_env.masks import offers_masks
from sb3_recurrent.vec_env.worker_choice import best_workers, choose_workers
from tests.deploy.helpers import VECTOR, MaskedNoise, Noise

QUICK = {"n_steps": 8, "early_steps": 0, "n_epochs": 1, "seed": 0}
SPACE = spaces.Dict(things=spaces.Sequence(VECTOR), nested=spaces.Tuple([spaces.Discrete(3)]))


class Faulty(MaskedNoise):
    fault = learner = None

    def step(self, action):
        if self.fault == "interrupt":
            self.fault = None
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(self.learner, signal.SIGINT)
        elif self.fault:
            raise KeyError(self.fault)
        obs, reward, *rest = super().step(action)
        return obs, 1e-9 * reward, *rest


def weights(model):
    return torch.cat([weight.flatten() for weight in model.policy.parameters()])


@pytest.mark.skipif(os.name == "nt", reason="It sends signals.")
def test_workers_give_the_same_run_and_outlast_errors_and_interrupts():
    make = partial(Faulty, observation_space=SPACE)
    alone, spread = (RecurrentPPO.auto(make, 5, n_workers=n, **QUICK).learn(80) for n in (0, 2))
    assert torch.equal(weights(alone), weights(spread)) and spread.policy.requires_masks
    assert [it["r"] for it in spread.ep_info_buffer] == [it["r"] for it in alone.ep_info_buffer]

    env = spread.get_env()
    env.env_method("set_wrapper_attr", "fault", "broken", indices=[3])
    assert env.get_attr("fault", [3, 0, -2, 4]) == ["broken", None, "broken", None]
    env.set_attr("counts", defaultdict(lambda: 7))  # Plain pickles hold no lambda.
    assert env.get_attr("counts", 4)[0]["new"] == 7
    env.set_attr("action_masks", np.ones(3, bool), indices=2)
    with pytest.raises(TypeError, match="must be a method"):
        offers_masks(env)
    env.env_method("__delattr__", "action_masks", indices=2)
    with pytest.raises(TypeError, match="`save` and `load` it"):
        copy.deepcopy(spread)
    with pytest.raises(AttributeError):
        env.get_attr("missing")
    with pytest.raises(KeyError, match="broken"):
        spread.learn(40)
    env.env_method("set_wrapper_attr", "fault", "interrupt", indices=3)
    env.env_method("set_wrapper_attr", "learner", os.getpid())
    with pytest.raises(KeyboardInterrupt):
        spread.learn(40)
    assert env.get_attr("fault") == [None] * 5
    spread.learn(40)

    first, second = env.unwrapped._processes
    second.kill()
    with pytest.raises(EOFError, match=r"environments 2 to 4 has ended, with the exit code -9.*weights are intact"):
        spread.learn(40)
    spread.set_env(make)
    assert spread.learn(40).get_env().unwrapped.n_workers == 2
    del env
    gc.collect()
    assert first.exitcode == 0


SCRIPT = """
import enum, os
import gymnasium as gym
from sb3_recurrent import RecurrentPPO

class Phase(enum.Enum):
    FIRST = 1

class Broken(Exception):
    pass

class Own(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {"phase": Phase.FIRST, "level": os.environ["LEVEL"]}

    def step(self, action):
        raise Broken

if __name__ == "__main__":
    gym.register("Late-v0", Own)
    os.environ["LEVEL"] = "7"
    env = RecurrentPPO.auto("Late-v0", 1, n_workers=4).get_env()
    env.reset()
    print(env.reset_infos == [{"phase": Phase.FIRST, "level": "7"}])
    for expected in Broken, ValueError:
        try:
            env.step([0])
        except expected as error:
            print(repr(error)[:44])
        env.close()
"""


def test_a_scripts_own_id_classes_and_errors_pass_to_a_worker_and_back(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    if sys.version_info >= (3, 11):  # Older ones always import from the working folder.
        (elsewhere / "stable_baselines3.py").write_text("print('planted')")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=elsewhere)
    assert result.stdout.splitlines() == ["True", "Broken()", "ValueError('These environments have been clo"], result.stderr


def test_an_environment_that_was_made_cannot_be_spread():
    with pytest.raises(ValueError, match="`n_workers` needs an id or a function"):
        RecurrentPPO.auto(Noise(), n_workers=2)


def test_the_estimate_follows_the_cores_unless_the_simulator_waits():
    # Of 100 seconds, 80 are the simulators'. Four cores leave 20 + 20, and the messages of 100 steps add 0.04.
    assert best_workers(16, 4, 100, 100, 80, 80) == (4, pytest.approx(100 / 40.04))
    assert best_workers(16, 4, 100, 100, 80, 1) == (16, pytest.approx(100 / 25.1))
    assert best_workers(16, 4, 200_000, 100, 20, 20)[1] < 1  # The messages cost more than they save.


@pytest.mark.parametrize(
    ("wall", "processor", "n_timesteps", "expected"),
    [(1e-5, 1e-5, 10**7, 0), (5e-3, 5e-3, 10**5, 4), (0.02, 0, 10**5, 16), (5e-3, 5e-3, 2000, 0)],
    ids=["cheap", "computes", "waits", "ends before the workers have started"],
)
def test_workers_are_chosen_by_the_cost_of_legal_random_steps(wall, processor, n_timesteps, expected, monkeypatch):
    n_steps = []

    class Counting(MaskedNoise):
        def step(self, action):
            n_steps.append(1 if n_steps else 1000)  # The first step is much slower.
            return super().step(action)

    clocks = SimpleNamespace(perf_counter=lambda: wall * sum(n_steps), process_time=lambda: processor * sum(n_steps))
    monkeypatch.setattr("sb3_recurrent.vec_env.worker_choice.time", clocks)
    assert choose_workers(make_vec_env(Counting), 16, n_timesteps, n_cores=4) == expected


class Global(Noise):
    def __init__(self):
        super().__init__()
        self.layout = np.random.rand(), random.random(), torch.rand(1).item()

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.rand() + random.random(), *rest


def test_load_spreads_its_copies_and_a_seed_repeats_their_global_draws(tmp_path):
    RecurrentPPO.auto(Global, 3, **QUICK).save(tmp_path / "model")
    first, second = (RecurrentPPO.load(tmp_path / "model", Global, n_workers=2, seed=1).learn(48) for _ in range(2))
    assert (first.n_envs, len(first.env.unwrapped._processes)) == (3, 2) and torch.equal(weights(first), weights(second))
    with closing(make_vec_env(Global, 2, vec_env_cls=SubprocVecEnv)) as sb3s:  # Its workers come from the same server.
        assert len(np.unique([*first.env.get_attr("layout"), *sb3s.get_attr("layout")])) == 5 * 3
    with pytest.raises(ValueError, match="`n_workers` needs an id or a function"):
        RecurrentPPO.load(tmp_path / "model", Global(), n_workers=2)


class Waiting(Noise):
    def step(self, action):
        time.sleep(0.005)
        return super().step(action)


@pytest.mark.parametrize(("n_workers", "n_cores", "gains"), [(None, 4, ["about"]), (None, 2, ["up to"]), (0, 4, [])])
def test_learn_advises_workers_once(n_workers, n_cores, gains, monkeypatch, recwarn):
    monkeypatch.setattr("sb3_recurrent.vec_env.worker_choice.count_cores", lambda: n_cores)
    monkeypatch.setattr("sb3_recurrent.vec_env.worker_choice._SECONDS_TO_JUDGE", 0.01)
    monkeypatch.setattr("sb3_recurrent.vec_env.worker_choice.best_workers", lambda *_: (4, 2.5))
    model = RecurrentPPO.auto(Waiting, 2, n_workers=n_workers, **QUICK)
    model.set_env(Waiting)
    model.learn(48).learn(32)
    advice = [it for it in recwarn if "n_workers=4" in str(it.message)]
    assert [re.search(r"would be (.*) 2\.5 times", str(it.message))[1] for it in advice] == gains
    assert all(it.filename == __file__ for it in advice)
