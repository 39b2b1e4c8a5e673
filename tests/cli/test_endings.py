"""However `train` ends, it leaves a model and statistics that load."""

import io
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from multiprocessing import forkserver
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.cli import main
from sb3_recurrent.cli.signals import StopSignals, Terminated
from sb3_recurrent.vec_env.seeding import pending_seed, seed_for_training
from tests.deploy.helpers import Noise, vec_env

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
RUN = Path("logs/ppo_lstm/Eventful-v0_1")
N_TIMESTEPS = 40_000
SEND = """
import os, sys, time
for delay in sys.argv[3:]:
    time.sleep(float(delay))
    os.kill(int(sys.argv[1]), int(sys.argv[2]))
"""


@pytest.fixture
def train(command, monkeypatch):
    """Trains in environments of which the first calls `event()` at its 40th step. Returns the exit code."""

    seed_for_training(seeded := vec_env(2), 0)

    def run(event, flags=""):
        class Eventful(Noise):
            n_steps, is_first = 0, False

            def reset(self, *, seed=None, options=None):
                self.is_first |= seed == pending_seed(seeded)
                return super().reset(seed=seed)

            def step(self, action):
                self.n_steps += 1
                obs, reward, *rest = super().step(action)
                return obs, (self.is_first and self.n_steps == 40 and event()) or reward, *rest

        spec = gym.envs.registration.EnvSpec("Eventful-v0", Eventful, disable_env_checker=True)
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return main(f"train --env {spec.id} -conf tiny.yml --seed 0 -n {N_TIMESTEPS} -params normalize:True {flags}".split())

    # A signal that comes after the command must not end the tests.
    before = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for number, handler in before.items():
        signal.signal(number, handler)


def saved_timesteps(run=RUN):
    """Check that the run's model and statistics belong together and train on, and return how far it got."""
    env = VecNormalize.load(run / "Eventful-v0/vecnormalize.pkl", vec_env(2))
    model = RecurrentPPO.load(run / "Eventful-v0.zip", env)
    n_timesteps = model.num_timesteps
    assert abs(env.obs_rms.count - 2 - n_timesteps) <= 32.01  # A fault takes the statistics back to the rollout's start.
    assert np.isfinite([*env.obs_rms.var, env.ret_rms.var]).all()
    assert np.isfinite(model.learn(32).policy.parameters_to_vector()).all()
    return n_timesteps


def raising(error):
    def event():
        raise error

    return event


@pytest.mark.parametrize(
    ("event", "message"), [(raising(RuntimeError("The simulator is gone.")), "simulator"), (lambda: np.nan, "reward is nan")]
)
def test_an_error_in_the_environment(train, capsys, event, message):
    assert train(event) == 1
    assert message in capsys.readouterr().err
    assert saved_timesteps() == 78


def test_an_environment_that_exits(train):
    with pytest.raises(SystemExit):
        train(sys.exit)
    assert saved_timesteps() == 78


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("with_ctrl_c", [False, True])
def test_a_worker_that_dies(train, monkeypatch, with_ctrl_c):
    def die():
        if with_ctrl_c:
            os.kill(os.getppid(), signal.SIGINT)
        os._exit(1)

    monkeypatch.setattr("rl_zoo3.exp_manager.SubprocVecEnv", partial(SubprocVecEnv, start_method="fork"))
    forkserver.ensure_running()  # Python's own helpers last as long as the process.
    children = set(psutil.Process().children())
    assert train(die, "--vec-env subproc") == (0 if with_ctrl_c else 1)
    assert saved_timesteps() == 78
    assert set(psutil.Process().children()) <= children


@posix_only
@pytest.mark.parametrize("n_threads", [1, 2])
def test_real_signals_at_random_moments(train, set_threads, n_threads, n_runs=2):
    """Each comes three times, so that the later ones may meet the save."""
    rng, senders = np.random.default_rng(n_threads), []
    set_threads(n_threads)
    for index in range(n_runs):
        number, exit_code = [(signal.SIGINT, {0, 130}), (signal.SIGTERM, {143})][index % 2]
        arguments = os.getpid(), int(number), rng.uniform(0, 0.2), *rng.uniform(0, 0.01, 2)
        send = partial(subprocess.Popen, [sys.executable, "-S", "-c", SEND, *map(str, arguments)])
        actual = train(lambda send=send: senders.append(send()))
        senders.pop().wait()
        assert actual in exit_code
        assert 78 <= saved_timesteps(RUN.with_name(f"Eventful-v0_{index + 1}")) < N_TIMESTEPS


def test_signals_while_the_handlers_are_put_back():
    before = signal.getsignal(signal.SIGTERM)
    signals = StopSignals().__enter__()
    handler = signal.getsignal(signal.SIGTERM)

    def signal_at_each_call(frame, event, _):
        if event == "call" and signal.getsignal(signal.SIGTERM) == handler:
            handler(signal.SIGTERM, frame)

    try:
        sys.setprofile(signal_at_each_call)
        signals.__exit__(None, None, None)
    except BaseException as error:
        ending = error
    finally:
        sys.setprofile(None)
    assert signal.signal(signal.SIGTERM, before) == before
    assert isinstance(ending, Terminated)


def test_signals_during_the_save(train, monkeypatch, capsys):
    def signalled(_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(os, "fsync", signalled)
    assert train(partial(signal.raise_signal, signal.SIGTERM), "--save-freq -1") == 143
    assert saved_timesteps() == 78
    assert "Stopped at step 78 of" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "statistics"),
    [
        ("--save-freq 16", "rl_model_vecnormalize_16_steps.pkl"),
        ("--eval-freq 16", "best_model_vecnormalize.pkl"),
        ("-conf callback.yml", "own_vecnormalize_16_steps.pkl"),
    ],
)
def test_a_signal_waits_for_a_checkpoint_and_its_statistics(train, monkeypatch, flags, statistics):
    def signalled_save(*arguments, save=RecurrentPPO.save):
        signal.raise_signal(signal.SIGINT)
        save(*arguments)

    options = f"{{save_freq: 8, save_path: {RUN.as_posix()}, name_prefix: own, save_vecnormalize: true}}"
    callback = f"  callback: [{{stable_baselines3.common.callbacks.CheckpointCallback: {options}}}]\n"
    Path("callback.yml").write_text(Path("tiny.yml").read_text() + callback)
    monkeypatch.setattr(RecurrentPPO, "save", signalled_save)
    assert train(lambda: None, flags) == 0
    assert round(VecNormalize.load(RUN / statistics, vec_env(2)).obs_rms.count) == 2 + 16
    assert RecurrentPPO.load(RUN / statistics.replace("_vecnormalize", "").replace(".pkl", ".zip")).num_timesteps == 16
    assert saved_timesteps() == 16


def test_a_signal_while_the_evaluations_are_written_leaves_the_earlier_ones(train, monkeypatch):
    def savez(file, real=np.savez, **log):
        if len(log["timesteps"]) == 2:
            real(file)
            signal.raise_signal(signal.SIGINT)
        real(file, **log)

    monkeypatch.setattr(np, "savez", savez)
    assert train(lambda: None, "--eval-freq 16") == 0
    assert np.load(RUN / "evaluations.npz")["timesteps"].tolist() == [16]


def test_a_second_signal_lets_the_tidying_up_finish(train):
    def interrupted():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)
            Path("tidied").touch()

    assert train(interrupted) == 0
    assert Path("tidied").exists() and saved_timesteps() == 78


def test_a_signal_waits_for_the_newest_checkpoint(train, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    assert train(lambda: None) == 143
    assert saved_timesteps() == 32 + 2  # One rollout, and the step at which the signal is noticed.


def test_a_ctrl_c_that_the_environment_swallows(train):
    def swallow():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    assert train(swallow) == 0
    assert saved_timesteps() == 80


def test_a_ctrl_c_on_entering_no_grad_leaves_gradients_on(train):
    def interrupted():
        torch.no_grad().__enter__()
        raise KeyboardInterrupt

    assert train(interrupted) == 0
    assert torch.is_grad_enabled()


@posix_only
def test_a_closed_terminal(train, monkeypatch):
    class Gone(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    def hang_up():
        monkeypatch.setattr(sys, "stdout", Gone())
        signal.raise_signal(signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert train(hang_up) == 129
        assert signal.signal(signal.SIGHUP, signal.SIG_IGN) == signal.SIG_DFL
        assert train(partial(signal.raise_signal, signal.SIGHUP), "-n 96") == 0  # As under `nohup`.
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (saved_timesteps(), saved_timesteps(RUN.with_name("Eventful-v0_2"))) == (78, 96)


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_bad_value_is_reported_where_open_files_cannot_be_deleted(command, monkeypatch, is_locked):
    def as_on_windows(folder, delete=shutil.rmtree):
        if is_locked or any(Path(folder).resolve() in Path(file.path).parents for file in psutil.Process().open_files()):
            raise PermissionError("The file is being used by another process.")
        delete(folder)

    monkeypatch.setattr(shutil, "rmtree", as_on_windows)
    assert "`gamma`" in command("train --env CueRecall-v0 -conf tiny.yml --hyperparams gamma:2", exit_code=1)
    assert Path("logs/ppo_lstm/CueRecall-v0_1").exists() == is_locked
