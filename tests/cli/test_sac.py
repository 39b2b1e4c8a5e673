"""`--algo sac_lstm`: its runs keep their experience, and every command takes them."""

import errno
import importlib
import json
import os
import pickle
import runpy
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import rl_zoo3
import yaml

from sb3_recurrent import RecurrentSAC
from sb3_recurrent.cli import main, saves
from sb3_recurrent.cli.train import plan_of
from sb3_recurrent.envs import CueRecall

SMALL = """\
default:
  policy: MlpLstmPolicy
  n_timesteps: 32
  buffer_size: 1000
  learning_starts: 24
  batch_size: 8
  gradient_steps: 1
  train_freq: 8
  policy_kwargs: dict(lstm_hidden_size=8, net_arch=[8])
"""
SAC = "--algo sac_lstm -conf small.yml"
START = f"train {SAC} --env CueRecall-v0 --env-kwargs delay:2 --seed 0 --eval-freq -1"  # Episodes of four steps.
RUN = Path("logs/sac_lstm/CueRecall-v0_1")
BUFFER, FINAL = RUN / "replay_buffer.pkl", RUN / "CueRecall-v0.zip"


@pytest.fixture(autouse=True)
def small_entry(command):
    Path("small.yml").write_text(SMALL)


def saved_observations(file=BUFFER):
    """Return the observations at which an action was taken, as NumPy alone reads them."""
    with np.load(file, allow_pickle=False) as arrays:
        (name,) = [name for name in arrays if name.startswith("observations/")]
        return arrays[name][(arrays["ahead"] > 0) | arrays["is_terminal"]]


def at_step(monkeypatch, number, event):
    """Call `event()` when the environments are asked for their step of this number."""
    step, calls = CueRecall.step, []

    def eventful(env, action):
        calls.append(action)
        if len(calls) == number:
            event()
        return step(env, action)

    monkeypatch.setattr(CueRecall, "step", eventful)


def test_an_environment_without_an_entry_gets_one_environment_and_several_evaluations(command):
    plan = plan_of(["--algo", "sac_lstm", "--env", "NestedNoise-v0"])
    assert (plan.entry.values, plan.args.eval_freq) == ({"auto": True, "n_envs": 1, "n_timesteps": 50_000}, 5_000)
    assert plan_of(["--env", "NestedNoise-v0"]).args.eval_freq == 25_000
    printed = command("train --algo sac_lstm --env NestedNoise-v0 -n 8 --memory lstm -params tau:0.5 buffer_size:1000")
    model = RecurrentSAC.load("logs/sac_lstm/NestedNoise-v0_1/NestedNoise-v0.zip")
    assert "those of `RecurrentSAC.auto`" in printed
    assert (model.n_envs, model.tau, model.policy_kwargs["memory"]) == (1, 0.5, "lstm")
    assert "`n_steps`" in command(f"{START} -params n_steps:8", exit_code=1).replace("'", "`")


def test_a_longer_run_and_a_new_one_go_on_with_the_experience(command):
    command(f"{START} --save-freq 16 -params normalize:True")
    first = saved_observations()
    command(f"train --resume {RUN} -n 48")
    longer = saved_observations()
    command(f"{START} -n 8 --trained-agent {FINAL}")
    inherited = saved_observations("logs/sac_lstm/CueRecall-v0_2/replay_buffer.pkl")
    assert (len(first), len(longer), len(saved_observations()), len(inherited)) == (32, 48, 48, 56)
    np.testing.assert_array_equal(longer[:32], first)
    np.testing.assert_array_equal(inherited[:48], longer)
    assert RecurrentSAC.load(FINAL)._n_updates == 4  # At steps 24, 32, 40 and 48, without a new wait for `learning_starts`.
    assert list(RUN.glob("*buffer*")) == [BUFFER]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "exit_code"), [("SIGINT", 0), ("SIGTERM", 143)])
def test_a_signal_costs_no_step(command, monkeypatch, name, exit_code):
    at_step(monkeypatch, 22, lambda: signal.raise_signal(getattr(signal, name)))
    assert main(START.split()) == exit_code
    assert len(saved_observations()) == RecurrentSAC.load(FINAL).num_timesteps == 21
    command(f"train --resume {RUN}")
    assert len(saved_observations()) == RecurrentSAC.load(FINAL).num_timesteps == 21 + 2 * 8


def test_a_kill_between_any_two_writes_leaves_a_run_that_goes_on_with_all_its_steps(command, monkeypatch):
    replace, copies = os.replace, []

    def replace_and_copy(draft, target):
        replace(draft, target)
        if Path(target).suffix in (".zip", ".pkl"):
            copies.append(shutil.copytree(RUN, Path(f"killed_{len(copies)}")))

    with monkeypatch.context() as patch:
        patch.setattr(saves, "_SHORTEST_PAUSE", np.inf)  # One checkpoint, at step 8.
        patch.setattr(os, "replace", replace_and_copy)
        command(f"{START} -n 16")
    totals = []
    for folder in copies:
        command(f"train --resume {folder} -n 24")
        totals.append(len(saved_observations(folder / BUFFER.name)))
    assert totals == [8 + 24, 8 + 16, 16 + 16, 16 + 8]  # The buffer's steps, and those that the model had yet to take.


class Marker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


@pytest.mark.parametrize("damage", [lambda whole: whole[:-40], lambda _: pickle.dumps(Marker())], ids=["cut", "pickle"])
def test_an_unreadable_buffer_is_kept_and_costs_no_model(command, capsys, damage):
    command(START)
    BUFFER.write_bytes(damaged := damage(BUFFER.read_bytes()))
    for line in f"{START} -n 8 -i {FINAL}", f"train --resume {RUN} -n 40":
        assert main([*line.split(), "--allow-code"]) == 0
        assert "The replay buffer starts empty" in capsys.readouterr().err
    assert (RUN / "replay_buffer_unread_1.pkl").read_bytes() == damaged and not Path("marker").exists()
    assert (RecurrentSAC.load(FINAL).num_timesteps, len(saved_observations())) == (40, 8)


def test_a_disk_without_room_for_the_buffer_costs_no_model(command, monkeypatch, capsys):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patch:
        patch.setattr(RecurrentSAC, "save_replay_buffer", fail)
        assert main(f"{START} --save-freq 16".split()) == 1
    assert "without a new copy of the replay buffer" in capsys.readouterr().err
    assert (RUN / "rl_model_16_steps.zip").is_file() and RecurrentSAC.load(FINAL).num_timesteps == 32
    assert main(f"train --resume {RUN} -n 40".split()) == 0
    assert "The replay buffer starts empty" in capsys.readouterr().err


def test_what_a_kill_left_of_a_save_is_removed(command):
    command(f"{START} -n 8")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "replace", lambda *_: sys.exit())
        RecurrentSAC.load(FINAL).save_replay_buffer(BUFFER)
    assert len(list(RUN.glob("*buffer*"))) == 2
    command(f"train --resume {RUN} -n 16")
    assert list(RUN.glob("*buffer*")) == [BUFFER]


def test_every_command_takes_a_masked_run_and_needs_no_buffer(command):
    """The environment asserts that every action is legal."""
    command(f"train {SAC} --env MaskedNoise-v0 --eval-freq 16 --eval-episodes 1")
    Path("logs/sac_lstm/MaskedNoise-v0_1/replay_buffer.pkl").unlink()
    run = "logs/sac_lstm/MaskedNoise-v0_1"
    assert "Mean reward" in command("enjoy --algo sac_lstm --env MaskedNoise-v0 --no-render --stochastic --load-best -n 20")
    assert json.loads(command(f"evaluate {run} --episodes 2 --json"))["runs"][0]["steps"] == 32
    assert "action_masks" in command(f"export {run}")
    command(f"probe {run} -k 1 --episodes 2 --trace episode.png")
    assert command("plot").startswith("MaskedNoise-v0_1\n") and Path("episode.png").is_file()


def test_the_baselines_of_compare_are_sac_with_the_same_small_memories(command):
    Path("small.yml").write_text(SMALL.replace("  policy: MlpLstmPolicy", "  policy: MlpLstmPolicy\n  normalize: true"))
    printed = command(f"compare {SAC} --env CueRecall-v0 --env-kwargs delay:2 --seed 0 --episodes 2 --n-jobs 1 --stochastic")
    root = Path("logs/compare/CueRecall-v0")
    models = [RecurrentSAC.load(root / agent / "seed_0/CueRecall-v0.zip") for agent in ("memory", "no_memory", "4_frames")]
    options = [[model.policy_kwargs[name] for name in ("memory", "previous_action", "clock")] for model in models]
    assert options == [[["gru", "sums"], True, True], ["none", True, True], ["none", True, True]]
    assert "All three agents see their last action and the time" in printed


def test_the_entry_that_a_search_prints_trains(command):
    Path("small.yml").write_text(SMALL.replace("policy: MlpLstmPolicy", "auto: true"))
    printed = command(f"{START} --optimize-memory lstm --n-trials 2 --eval-episodes 1 --no-optim-plots")
    Path("small.yml").write_text(printed.partition("as an entry for --conf-file:")[2])
    best = yaml.safe_load(Path("small.yml").read_text())["CueRecall-v0"]
    command(START)
    model = RecurrentSAC.load(FINAL)
    assert (model.tau, model.batch_size, model.policy_kwargs["memory"]) == (best["tau"], best["batch_size"], "lstm")
    assert model.tau != 0.02 and model.batch_size != 8


@pytest.fixture
def zoos_train(monkeypatch):
    """Runs `python -m sb3_recurrent.zoo`, with a zoo that has not heard of `sac_lstm`."""

    def run(flags):
        monkeypatch.delitem(rl_zoo3.ALGOS, "sac_lstm", raising=False)
        monkeypatch.delitem(sys.modules, "sb3_recurrent.zoo", raising=False)
        monkeypatch.setattr(sys, "argv", ["zoo", *f"{SAC} --env CueRecall-v0 --eval-freq -1 {flags}".split()])
        runpy.run_module("sb3_recurrent.zoo", run_name="__main__")

    return run


def test_a_run_of_the_zoos_trainer_goes_on_with_its_buffer(command, zoos_train, monkeypatch, capsys):
    zoos_train("--save-replay-buffer")
    command(f"train --resume {RUN} -n 40")
    assert len(saved_observations()) == 40
    line = "enjoy --algo sac_lstm --env CueRecall-v0 -f logs --no-render -n 40"
    monkeypatch.setattr(sys, "argv", line.split())
    importlib.import_module("rl_zoo3.enjoy").enjoy()
    assert "Mean reward" in capsys.readouterr().out


def test_the_zoos_trainer_goes_on_with_our_buffer(command, zoos_train):
    command(START)
    zoos_train(f"-n 8 --save-replay-buffer -i {FINAL}")
    assert len(saved_observations("logs/sac_lstm/CueRecall-v0_2/replay_buffer.pkl")) == 40


def test_an_option_of_ppos_policy_is_not_sent_to_sacs(command):
    assert "Unknown key" in command(f"{START} --hyperparams use_sde:True", exit_code=1)


def test_a_zip_names_its_own_algorithm(command):
    assert "Stopped" not in command(START)
    shutil.copy(FINAL, "moved.zip")
    assert "Mean reward" in command("enjoy moved.zip --env CueRecall-v0 --no-render -n 40")


@pytest.mark.parametrize(
    ("settings", "advice"), [("normalize:True frame_stack:2", "normalize: false"), ("buffer_size:20", "must be at least")]
)
def test_settings_that_the_buffer_cannot_serve_are_refused_and_leave_no_run(command, settings, advice):
    assert advice in command(f"{START} -params {settings}", exit_code=1)
    assert not RUN.exists()


@pytest.mark.parametrize(("size", "advice"), [(20, "must be at least"), (2 * 10**9, "Lower `buffer_size`")])
def test_a_trained_agent_with_a_buffer_of_the_wrong_size_leaves_no_run(command, monkeypatch, size, advice):
    command(START)
    monkeypatch.setattr("sb3_recurrent.capacity.host_capacity", lambda: 2**30)
    assert advice in command(f"{START} --trained-agent {FINAL} -params buffer_size:{size}", exit_code=1)
    assert list(RUN.parent.iterdir()) == [RUN]
