"""`train --resume`, and several seeds."""

import importlib
import os
import pickle
import re
import shutil
import signal
import sys
import warnings
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.analysis.logs import read_episodes
from sb3_recurrent.cli import main, side_by_side
from sb3_recurrent.cli.saves import Saves, locked
from sb3_recurrent.cli.settings import Settings
from sb3_recurrent.envs import CueRecall

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and locks")
# Episodes of four steps, in rollouts of 32.
START = "train --env CueRecall-v0 -conf tiny.yml --env-kwargs delay:2"
RUN = Path("logs/ppo_lstm/CueRecall-v0_1")
DOOMED = """
import os, pathlib, signal, sys, time
import gymnasium as gym
from sb3_recurrent.envs import CueRecall

class Doomed(CueRecall):
    '''At its 30th step, the run of seed 0 is killed. Then the run of seed 10 asks the command to stop.'''
    n_steps = 0

    def step(self, action):
        self.n_steps += 1
        if self.n_steps == 30 and "--seed=0" in sys.argv:
            pathlib.Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if self.n_steps == 30 and "--seed=10" in sys.argv:
            for _ in range(1200):
                time.sleep(0 if pathlib.Path("killed").exists() else 0.1)
            os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(120)
        return super().step(action)

if "Doomed-v0" not in gym.registry:
    gym.register("Doomed-v0", Doomed, kwargs={"delay": 2})
"""


def final_model(run=RUN):
    return RecurrentPPO.load(next(run.glob("*-v0.zip")))


def observations_counted(run=RUN):
    return round(pickle.loads(next(run.glob("*/vecnormalize.pkl")).read_bytes()).obs_rms.count)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def killed(command, monkeypatch):
    """Runs a command line that leaves the files of a kill at the very end."""

    def run(line):
        with monkeypatch.context() as patch:
            patch.setattr(Saves, "save_final", lambda *_: None)
            command(line)

    return run


def test_a_run_goes_on_to_a_larger_total_with_its_schedules_statistics_and_logs(command):
    command(f"{START} --seed 0 --eval-freq 48 -params normalize:True learning_rate:lin_0.01")
    Path("tiny.yml").unlink()
    first_episodes = read_episodes(RUN)
    command(f"train --resume {RUN} -n 150")
    model, episodes = final_model(), read_episodes(RUN)
    assert list(RUN.parent.iterdir()) == [RUN] and not list(RUN.glob("checkpoint*"))
    assert (model.num_timesteps, model._n_updates, observations_counted()) == (160, 5 * 10, 160 + 2 + 2)  # With two resets.
    assert episodes.lengths.sum() == 160
    np.testing.assert_array_equal(episodes.seconds[:16], first_episodes.seconds)
    assert np.load(RUN / "evaluations.npz")["timesteps"].tolist() == [48, 64, 96, 144, 160]  # With each ending.
    assert "has trained 160 steps of 150" in command(f"train --resume {RUN}")


def test_a_finished_run_keeps_its_last_update_although_other_models_have_as_many_steps(command):
    command(f"{START} --save-freq 64 --eval-freq 64 --eval-episodes 1")
    command(f"train --resume {RUN} -n 96")
    assert final_model()._n_updates == 3 * 10


def test_extending_a_run_keeps_the_model_that_it_had_finished_with(command):
    command(f"{START} --save-freq 64 --eval-freq -1 -params normalize:True")
    finished, checkpoint = ((RUN / name).read_bytes() for name in ("CueRecall-v0.zip", "rl_model_64_steps.zip"))
    command(f"train --resume {RUN} -n 96")
    assert (RUN / "finished_64_steps.zip").read_bytes() == finished != checkpoint
    assert (RUN / "rl_model_64_steps.zip").read_bytes() == checkpoint
    assert round(pickle.loads((RUN / "finished_vecnormalize_64_steps.pkl").read_bytes()).obs_rms.count) == 64 + 2
    assert "finished_64_steps.zip" in command(f"enjoy {RUN} --load-checkpoint 64 --no-render -n 1")

    finished, flags_file = (RUN / "CueRecall-v0.zip").read_bytes(), RUN / "CueRecall-v0/args.yml"
    flags_file.write_text(re.sub(r"(n_timesteps\s+- )96", r"\g<1>128", flags_file.read_text()))  # Raised by hand.
    command(f"train --resume {RUN}")
    assert (RUN / "finished_96_steps.zip").read_bytes() == finished


@pytest.mark.parametrize(
    ("damaged", "kept_as"),
    [
        (["evaluations.npz", "best_model_vecnormalize.pkl", "CueRecall-v0/vecnormalize.pkl"], "best_model.zip"),
        (["CueRecall-v0/saves.json"], "best_model.zip"),
        (["evaluations.npz", "CueRecall-v0/saves.json"], "best_32_steps.zip"),
    ],
)
def test_damaged_side_files_do_not_cost_the_best_model(command, monkeypatch, damaged, kept_as):
    command(f"{START} -n 32 --eval-episodes 1 -params normalize:True")  # Its only evaluation is the one at its end.
    best, step = (RUN / "best_model.zip").read_bytes(), CueRecall.step
    for name in damaged:
        (RUN / name).write_bytes(b"[1]")
    monkeypatch.setattr(CueRecall, "step", lambda *arguments: ((result := step(*arguments))[0], -1.0, *result[2:]))
    command(f"train --resume {RUN} -n 64")
    assert (RUN / kept_as).read_bytes() == best


def test_a_killed_run_goes_on_from_its_checkpoint_with_its_schedule(command, killed, monkeypatch):
    monkeypatch.setattr("sb3_recurrent.cli.saves._SHORTEST_PAUSE", np.inf)
    killed(f"{START} -n 128 --eval-freq 32 --eval-episodes 1 -params learning_rate:lin_0.01")
    for path in RUN.glob("best_model*"):
        path.unlink()
    with open(RUN / "0.monitor.csv", "a") as file:
        file.write("1.0,")
    rates, train = [], RecurrentPPO.train
    monkeypatch.setattr(RecurrentPPO, "train", lambda it: (train(it), rates.append(it.policy.optimizer.param_groups[0]["lr"])))
    assert "Resuming at step 32 of 128" in command(f"train --resume {RUN}")
    assert rates == pytest.approx([0.01 * (1 - steps / 128) for steps in (64, 96, 128)])
    assert read_episodes(RUN).lengths.sum() == 128
    assert np.load(RUN / "evaluations.npz")["timesteps"].tolist() == [
        32,
        64,
        96,
        128,
        128,
    ]  # The last is after the last update.


def test_only_the_newest_checkpoint_is_kept_beside_those_asked_for(command, killed, monkeypatch):
    monkeypatch.setattr("sb3_recurrent.cli.saves._SHORTEST_PAUSE", 0)
    monkeypatch.setattr("sb3_recurrent.cli.saves._SHARE_OF_TIME", np.inf)
    killed(f"{START} -n 128 --eval-freq -1 --save-freq 80 -params normalize:True")
    assert sorted(path.name for path in RUN.glob("*_steps.*")) == [
        "checkpoint_96_steps.zip",
        "checkpoint_vecnormalize_96_steps.pkl",
        "rl_model_80_steps.zip",
        "rl_model_vecnormalize_80_steps.pkl",
    ]
    assert "checkpoint_96_steps.zip" in command(f"enjoy {RUN} --load-last-checkpoint --no-render -n 1")
    (RUN / "checkpoint_96_steps.zip").write_bytes(b"PK")
    assert "Resuming at step 80" in command(f"train --resume {RUN} -n 170")
    assert read_episodes(RUN).lengths.sum() == 80 + 3 * 32
    assert sorted(path.name for path in RUN.glob("*_steps.zip")) == ["rl_model_160_steps.zip", "rl_model_80_steps.zip"]


def test_a_killed_run_without_notes_on_its_logs_repeats_no_episodes(command, killed):
    """That is what release 0.1 and the zoo leave."""
    killed(f"{START} -n 96 --save-freq 64 --eval-freq -1")
    for path in RUN.glob("checkpoint*"):
        path.unlink()
    (RUN / "CueRecall-v0/saves.json").unlink()
    assert "Resuming at step 64 of 96" in command(f"train --resume {RUN}")
    assert read_episodes(RUN).lengths.sum() == 96


def test_a_run_without_a_model_starts_again(command, killed):
    killed(f"{START} --save-freq -1 --eval-freq -1")
    assert not list(RUN.glob("*.zip"))
    assert "Resuming at step 0 of 64" in command(f"train --resume {RUN}")
    assert read_episodes(RUN).lengths.sum() == final_model().num_timesteps == 64


def test_one_command_line_starts_a_job_and_resumes_it(command, killed):
    job = f"{START} --seed 1 --eval-freq -1 --resume job[1] -params clip_range:LinearSchedule(0.2,0.1,1) ent_coef:lin_0.01"
    killed(job)
    assert "Resuming at step 32 of 64" in command(job)
    before = contents("job[1]")
    assert "has trained 64 steps of 64" in command(job)
    refusals = {
        "--seed 2": "with `seed` as 1",
        "-params gamma:0.5": "without setting `gamma`",
        "--memory gru": "with `policy_kwargs`",
    }
    for change, refusal in refusals.items():
        assert f"was started {refusal}" in command(f"{job} -n 128 {change}", exit_code=1)
    assert contents("job[1]") == before


def test_a_smaller_total_does_not_replace_the_runs_budget(command, killed):
    killed(START)
    before = contents(RUN)
    assert "is a run of 64 steps, and -n is the total" in command(f"train --resume {RUN} -n 32", exit_code=1)
    assert contents(RUN) == before


def test_a_resume_that_fails_keeps_the_run(command, monkeypatch):
    command(START)
    monkeypatch.setitem(gym.registry, "CueRecall-v0", gym.envs.registration.EnvSpec("CueRecall-v0", lambda delay: 1 / 0))
    before = contents(RUN)
    assert "division by zero" in command(f"train --resume {RUN} -n 128", exit_code=1)
    assert contents(RUN) == before


def test_a_run_of_the_zoos_script_goes_on(command, monkeypatch):
    Path("ppo.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 1000, n_steps: 32, batch_size: 32, n_epochs: 1}")
    line = "train --algo ppo --env CueRecall-v0 -conf ppo.yml -n 32 -tb board"
    monkeypatch.setattr(sys, "argv", line.split())
    importlib.import_module("rl_zoo3.train").train()
    assert "has trained 32 steps of 32" in command("train --resume logs/ppo/CueRecall-v0_1")
    command("train --resume logs/ppo/CueRecall-v0_1 -n 64")
    assert PPO.load("logs/ppo/CueRecall-v0_1/CueRecall-v0.zip").num_timesteps == 64


def test_a_run_goes_on_in_its_own_tensorboard_folder_and_without_the_model_that_it_began_from(command):
    command(f"{START} -f first -tb board")
    command(f"{START} -tb board -i first/ppo_lstm/CueRecall-v0_1/CueRecall-v0.zip")
    shutil.rmtree("first")
    Path("board/CueRecall-v0/RecurrentPPO_3").mkdir()
    command(f"train --resume {RUN} -n 96")
    assert [len(list(run.iterdir())) for run in sorted(Path("board/CueRecall-v0").iterdir())] == [1, 2, 0]


def test_a_folder_in_use_is_refused(command):
    command(START)
    with locked(RUN):
        assert "Another process is training" in command(f"train --resume {RUN} -n 128", exit_code=1)


@pytest.mark.parametrize(
    ("flags", "exit_code", "message"),
    [
        ("--resume nowhere", 1, "no run in nowhere"),
        ("--resume tiny.yml", 1, "takes a run's folder"),
        ("--resume . --env CueRecall-v0", 1, "is not a run, and holds tiny.yml"),
        ("--resume a ./a", 2, "twice"),
        ("--resume a --seed 0 1", 2, "one folder for each seed"),
        ("--resume a --optimize", 2, "cannot go with --resume"),
        ("--seed 0 0", 2, "must differ"),
        ("--seed 0 1 -params gama:1", 1, "Did you mean `gamma`?"),
        ("--memory gur", 2, "gru"),
        ("--optimize-memory lstm gru+none", 2, "cannot stand beside"),
        ("--memory none --algo ppo", 1, "no memory to choose"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(command, flags, exit_code, message):
    assert message in command(f"train {flags}", exit_code=exit_code)
    assert os.listdir() == ["tiny.yml"]


def test_each_seed_gets_the_run_that_it_would_get_alone(command):
    command(f"{START} --seed 5 3 --n-jobs 1")
    command(f"{START} --seed 3")
    runs = [RUN.with_name(f"CueRecall-v0_{number}") for number in (1, 2, 3)]
    assert [Settings.of(run).flags["seed"] for run in runs] == [5, 3, 3]
    other, together, alone = (final_model(run).policy.parameters_to_vector() for run in runs)
    assert np.array_equal(together, alone) and not np.array_equal(other, alone)


def test_a_warning_names_the_run_that_gave_it(command, monkeypatch, capsys):
    monkeypatch.setattr(RecurrentPPO, "train", lambda _: warnings.warn("Stuck.", stacklevel=1))
    assert main(f"{START} -n 32 --seed 0 1 --n-jobs 1".split()) == 0
    warned = [line for line in capsys.readouterr().err.splitlines() if "Stuck" in line]
    assert warned == [f"sb3-recurrent: warning: {RUN.with_name(f'CueRecall-v0_{number}')}: Stuck." for number in (1, 2)]


def test_a_checkpoint_that_windows_cannot_delete_does_not_fail_the_run(command, monkeypatch):
    def unlink(path, *args, real=Path.unlink, **kwargs):
        if path.name.startswith("checkpoint"):
            raise PermissionError("The file is being used by another process.")
        real(path, *args, **kwargs)

    monkeypatch.setattr(Path, "unlink", unlink)
    command(START)
    assert final_model().num_timesteps == 64 and list(RUN.glob("checkpoint*"))
    assert "has trained 64 steps of 64" in command(f"train --resume {RUN}")


def test_ctrl_c_on_windows_reaches_each_seed_that_still_runs_as_a_ctrl_break(command, monkeypatch):
    """With mocks, and Windows' own numbers for the flag and the event."""
    processes = [mock.Mock(poll=lambda: None), mock.Mock(poll=lambda: None), mock.Mock()]
    processes[2].poll = lambda: signal.raise_signal(signal.SIGINT) or 0  # It ends just as Ctrl-C comes.
    popen = mock.Mock(side_effect=processes)
    monkeypatch.setattr(side_by_side, "sys", mock.Mock(platform="win32", path=[]))
    monkeypatch.setattr(side_by_side, "subprocess", mock.Mock(Popen=popen, CREATE_NEW_PROCESS_GROUP=512))
    monkeypatch.setattr(signal, "CTRL_BREAK_EVENT", 1, raising=False)
    assert main(f"{START} --seed 0 1 2 --n-jobs 3".split()) == 130
    assert popen.call_args.kwargs["creationflags"] == 512
    stopped = [mock.call.send_signal(1), mock.call.wait()]
    assert [process.method_calls for process in processes] == [stopped, stopped, [mock.call.wait()]]


@posix_only
def test_runs_side_by_side_write_utf_8_whatever_the_default(command, monkeypatch):
    """Windows' default for a file, cp1252, has no Greek. A shell script stands in for Python, and prints one letter."""
    Path("python").write_text(f"#!/bin/sh\nexec '{sys.executable}' -c 'print(chr(955))'\n")
    Path("python").chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(Path("python").resolve()))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    command(f"{START} --seed 0 1 --n-jobs 2")
    assert (RUN / "output.txt").read_bytes() == "λ\n".encode()


@posix_only
def test_a_process_that_fails_is_reported_and_no_more_are_started(command, monkeypatch):
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    monkeypatch.setattr("sb3_recurrent.cli.side_by_side.count_cores", lambda: 2)
    assert f"failed in {RUN} (exit code 1)" in command(f"{START} --seed 0 1 2 3 4 5 6 7 --n-jobs -1", exit_code=1)
    assert not RUN.with_name("CueRecall-v0_8").exists()


@posix_only
def test_seeds_side_by_side_survive_a_real_sigkill_and_sigterm(command):
    Path("doomed.py").write_text(DOOMED)
    flags = "--env Doomed-v0 --gym-packages doomed -conf tiny.yml -n 96 --eval-freq -1 -params normalize:True"
    flags += " --workers 0"  # Or a spare environment would reach its 30th step first.
    assert main(f"train {flags} --seed 0 10 --n-jobs 2".split()) == 128 + signal.SIGTERM
    killed, stopped = sorted(Path("logs/ppo_lstm").iterdir())
    assert [path.name for path in killed.glob("*.zip")] == ["checkpoint_32_steps.zip"]
    assert final_model(stopped).num_timesteps == 58 and read_episodes(killed).lengths.sum() == 56

    command(f"train --resume {killed} {stopped} --n-jobs 1")
    assert (final_model(killed).num_timesteps, read_episodes(killed).lengths.sum()) == (96, 96)
    assert observations_counted(killed) == 96 + 2 + 2
    assert final_model(stopped).num_timesteps == 58 + 2 * 32
