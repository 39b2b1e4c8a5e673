import functools
import importlib
import pickle
import sys
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import optuna
import pytest
import rl_zoo3
import torch

import sb3_recurrent
from sb3_recurrent import RecurrentPPO
from sb3_recurrent.cli import main, registration
from sb3_recurrent.cli.environments import start_workers
from sb3_recurrent.cli.registration import ALGORITHMS, is_our_off_policy

TRAIN = "train --conf-file tiny.yml --seed 0"
# Its copies share a connection and the global generator, and its `info` cannot leave the process.
SIMULATOR = """
import gymnasium as gym, numpy as np, weakref
from sb3_recurrent.envs import CueRecall
MADE = []

class Sharing(CueRecall):
    def __init__(self):
        super().__init__()
        MADE.append(np.random.rand())
        Sharing.is_open = len(MADE) == 1 or Sharing.is_open

    def step(self, action):
        assert self.is_open
        return *super().step(action)[:4], {"noise": np.random.rand(), "unpicklable": weakref.ref(self)}

    def close(self):
        Sharing.is_open = False

gym.register("Sharing-v0", Sharing, disable_env_checker=True)
"""
ON_POLICY = [algo for algo in ALGORITHMS if not is_our_off_policy(algo)]


def observations_counted(path):
    return round(pickle.loads(Path(path).read_bytes()).obs_rms.count)


@pytest.mark.parametrize("algo", ON_POLICY)
def test_a_masked_environment_trains_evaluates_and_plays(command, algo):
    """The environment asserts that every action is legal."""
    command(f"{TRAIN} --algo {algo} --env MaskedNoise-v0 --eval-freq 32")
    assert np.load(f"logs/{algo}/MaskedNoise-v0_1/evaluations.npz")["timesteps"].tolist() == [32, 64, 64]
    played = command(f"enjoy --algo {algo} --env MaskedNoise-v0 --no-render --stochastic -n 60 --n-envs 2")
    assert f"{algo}/MaskedNoise-v0_1/MaskedNoise-v0.zip" in played and "Mean reward" in played


def test_nested_observations_need_no_wrapper(command):
    command(f"{TRAIN} --env NestedNoise-v0 --hyperparams policy:MultiInputLstmPolicy")
    assert "Mean reward" in command("enjoy --env NestedNoise-v0 --no-render -n 20")


@pytest.mark.parametrize("env", ["CartPoleNoVel-v1", "MountainCar-v0"], ids=["tuned", "default"])
def test_the_zoos_entries_train_alike_by_our_command_and_by_the_zoos(command, env, monkeypatch, capsys):
    flags = f"--algo ppo_lstm --env {env} --seed 0 -n 1 --eval-freq -1 --hyperparams n_epochs:1 n_steps:32"
    if env == "MountainCar-v0":  # Without the file, our command would give it `auto`'s settings.
        flags += f" --conf-file {Path(rl_zoo3.__file__).with_name('hyperparams') / 'ppo_lstm.yml'}"
    assert str(Path("rl_zoo3", "hyperparams")) in command(f"train {flags}")
    monkeypatch.setitem(rl_zoo3.ALGOS, "ppo_lstm", None)
    monkeypatch.delitem(sys.modules, "sb3_recurrent.zoo", raising=False)
    monkeypatch.setattr(sys, "argv", ["train", *flags.split(), "--gym-packages", "sb3_recurrent.zoo"])
    importlib.import_module("rl_zoo3.train").train()
    ours, theirs = (RecurrentPPO.load(f"logs/ppo_lstm/{env}_{number}/{env}.zip") for number in (1, 2))
    torch.testing.assert_close(ours.policy.state_dict(), theirs.policy.state_dict())

    play = f"--algo ppo_lstm --env {env} -f logs --no-render -n 200 --gym-packages sb3_recurrent.zoo"
    monkeypatch.setattr(sys, "argv", ["enjoy", *play.split()])
    importlib.import_module("rl_zoo3.enjoy").enjoy()
    monkeypatch.setattr("sb3_recurrent.cli.enjoy.seed_for_evaluation", lambda env, seed: env.seed(seed))  # The zoo's episodes.
    assert capsys.readouterr().out.splitlines()[-2:] == command(f"enjoy {play}").splitlines()[-2:]


def test_training_goes_on_from_a_checkpoint_with_that_checkpoints_statistics(command):
    command(f"{TRAIN} --env CueRecall-v0 --save-freq 32 --eval-freq 48 --hyperparams normalize:True")
    first, second = Path("logs/ppo_lstm/CueRecall-v0_1"), Path("logs/ppo_lstm/CueRecall-v0_2")
    # A reset of two environments adds two observations to the steps.
    assert (
        observations_counted(first / "best_model_vecnormalize.pkl")
        == 2 + RecurrentPPO.load(first / "best_model").num_timesteps
    )
    assert observations_counted(first / "CueRecall-v0/vecnormalize.pkl") == 2 + 64
    command(f"{TRAIN} --env CueRecall-v0 -n 32 --hyperparams learning_rate:0 -i", first / "rl_model_32_steps.zip")
    assert observations_counted(second / "CueRecall-v0/vecnormalize.pkl") == (2 + 32) + (2 + 32)
    before, after = RecurrentPPO.load(first / "rl_model_32_steps.zip"), RecurrentPPO.load(second / "CueRecall-v0.zip")
    torch.testing.assert_close(after.policy.state_dict(), before.policy.state_dict())


def test_going_on_in_another_task_keeps_the_models_statistics(command):
    command(f"{TRAIN} --env CartPole-v1 --hyperparams normalize:True")
    gym.register("ShortCartPole-v0", gym.spec("CartPole-v1").entry_point, max_episode_steps=5)
    command(f"{TRAIN} --env ShortCartPole-v0 -i logs/ppo_lstm/CartPole-v1_1/CartPole-v1.zip")
    assert observations_counted("logs/ppo_lstm/ShortCartPole-v0_1/ShortCartPole-v0/vecnormalize.pkl") == 2 * (2 + 64)


def test_going_on_follows_the_entrys_normalize_as_far_as_the_network_can(command, capsys):
    command(f"{TRAIN} --env CueRecall-v0 --hyperparams normalize:dict(clip_reward=3)")
    go_on = f"{TRAIN} --env CueRecall-v0 -n 32 -i logs/ppo_lstm/CueRecall-v0_1/CueRecall-v0.zip --hyperparams"
    assert main(f"{go_on} normalize:dict(norm_reward=False,norm_obs=False,clip_obs=2) gamma:0.5".split()) == 0
    assert "`norm_obs=False`, but the model was trained with True" in capsys.readouterr().err
    used = pickle.loads(Path("logs/ppo_lstm/CueRecall-v0_2/CueRecall-v0/vecnormalize.pkl").read_bytes())
    assert (used.norm_reward, used.gamma, used.clip_obs, used.norm_obs, used.clip_reward) == (False, 0.5, 2, True, 3)
    assert main(f"{go_on} normalize:False".split()) == 0
    assert "`normalize` is off" in capsys.readouterr().err
    assert "Did you mean `norm_reward`?" in command(f"{go_on} normalize:dict(norm_rewards=False)", exit_code=1)


def test_borrowed_damaged_and_missing_statistics_are_named_where_the_zip_has_none(command, capsys):
    flags = "--algo ppo --resume run --save-freq 32 --hyperparams normalize:True policy:MlpPolicy policy_kwargs:{}"
    command(f"{TRAIN} --env CueRecall-v0 {flags}")
    own = Path("run/rl_model_vecnormalize_32_steps.pkl")
    play = "enjoy run --no-render -n 1 --load-checkpoint 32"
    own.write_bytes(own.read_bytes()[:200])
    assert own.name in command(play, exit_code=1)
    own.unlink()
    assert main(play.split()) == 0
    assert f"has no {own.name}" in capsys.readouterr().err
    Path("run/CueRecall-v0/vecnormalize.pkl").unlink()
    assert "Name one with --vec-normalize" in command(play, exit_code=1)
    assert "vecnormalize.pkl is missing" in command("train --resume run -n 96", exit_code=1)
    Path("run/CueRecall-v0.zip").rename("alone.zip")
    assert "no copy of the statistics" in command("enjoy alone.zip --no-render --env CueRecall-v0 --algo ppo", exit_code=1)


@pytest.mark.parametrize(("flag", "expected"), [("", "cpu"), ("--device cuda", "cuda")])
def test_a_small_network_trains_on_the_cpu_of_a_machine_with_a_gpu(command, monkeypatch, flag, expected):
    """With a mock: the model notes the device that it is given, and then stays on the CPU."""
    given, build = [], RecurrentPPO.__init__

    @functools.wraps(build)
    def init(model, *arguments, device, **options):
        given.append(device)
        build(model, *arguments, device="cpu", **options)

    monkeypatch.setattr("sb3_recurrent.devices.get_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(RecurrentPPO, "__init__", init)
    assert "Device: cpu" in command(f"{TRAIN} --env CueRecall-v0 -n 1 --eval-freq -1 {flag}")
    assert given == [expected]


def test_frequencies_beyond_the_budget_leave_a_best_model_and_advice_in_the_flags_units(command, capsys):
    assert main(f"{TRAIN} --env CueRecall-v0 --save-freq 1000 --resume run".split()) == 0
    assert capsys.readouterr().err.endswith("The run ends before --save-freq 1000 comes due. Use 6, for example.\n")
    assert RecurrentPPO.load("run/best_model.zip").num_timesteps == 64


def test_dots_and_brackets_in_names_are_text(command):
    gym.register("Task0.5-v0", gym.spec("CartPole-v1").entry_point)
    runs, flags = Path("arch[64,64]/ppo_lstm"), "--env Task0.5-v0 -f arch[64,64]"
    (runs / "Task0.5-v0_7").mkdir(parents=True)
    command(f"{TRAIN} {flags} --save-freq 32")
    assert str(runs / "Task0.5-v0_8/Task0.5-v0.zip") in command(f"enjoy {flags} --no-render -n 1")
    (runs / "Task0.5-v0_8/rl_model_old_steps.zip").touch()
    assert "rl_model_64_steps.zip" in command(f"enjoy {flags} --no-render -n 1 --load-last-checkpoint")
    assert "Task0.5-v0_8" in command("plot arch[64,64]")


def test_evaluation_and_play_use_the_entrys_environment_arguments(command):
    with open("tiny.yml", "a") as file:
        file.write("  env_kwargs: {delay: 1}\n")
    command(f"{TRAIN} --env CueRecall-v0 --eval-freq 64")
    assert set(np.load("logs/ppo_lstm/CueRecall-v0_1/evaluations.npz")["ep_lengths"].ravel()) == {3}
    assert "Mean episode length: 3.00" in command("enjoy --env CueRecall-v0 -n 9 --no-render")
    assert "Mean episode length: 6.00" in command("enjoy --env CueRecall-v0 -n 9 --no-render --env-kwargs delay:4")


def test_a_search_keeps_the_memory_and_the_masks_and_its_trials_can_be_trained(command):
    memory = "policy_kwargs:dict(memory='gru',lstm_hidden_size=6)"
    study = f"{TRAIN} --env MaskedNoise-v0 --storage study.log --study-name s --hyperparams {memory}"
    command(f"{study} --optimize --n-trials 1 --optimization-log-path trials --no-optim-plots")
    command(f"{study} --trial-id 0")
    tried, trained = (
        RecurrentPPO.load("trials/trial_0/best_model.zip"),
        RecurrentPPO.load("logs/ppo_lstm/MaskedNoise-v0_1/MaskedNoise-v0"),
    )
    assert tried.policy_kwargs == trained.policy_kwargs == {"memory": "gru", "lstm_hidden_size": 6, "net_arch": []}
    assert (tried.sequence_length, tried.gamma) == (trained.sequence_length, trained.gamma) != (None, 0.99)
    assert "no study 's' with a trial 5" in command(f"{study} --trial-id 5", exit_code=1)


@pytest.mark.parametrize("algo", ON_POLICY)
def test_every_draw_of_a_search_is_a_valid_model(algo):
    study, (model_class, space, _) = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), ALGORITHMS[algo]
    draws = [registration.sample(space, study.ask()) for _ in range(10)]
    models = [model_class("MlpPolicy", "CueRecall-v0", policy_kwargs={"lstm_hidden_size": 2}, **draw) for draw in draws]
    assert all(model.sequence_length <= model.n_steps for model in models)
    assert len({model.sequence_length for model in models}) > 2


def test_every_algorithm_of_the_package_has_a_name():
    exported = {getattr(sb3_recurrent, name) for name in sb3_recurrent.__all__ if name.startswith("Recurrent")}
    algorithms = {kind for kind in exported if hasattr(kind, "learn") and not kind.__name__.endswith("Algorithm")}
    assert algorithms == {algorithm.model_class for algorithm in ALGORITHMS.values()}


def test_runs_that_start_together_get_folders_of_their_own(command, monkeypatch):
    monkeypatch.setattr("rl_zoo3.exp_manager.get_latest_run_id", lambda *_: 0)
    command(f"{TRAIN} --env CueRecall-v0")
    command(f"{TRAIN} --env CueRecall-v0")
    assert sorted(path.parent.name for path in Path().glob("logs/*/*/*-v0.zip")) == ["CueRecall-v0_1", "CueRecall-v0_2"]


def test_a_run_with_a_lambda_on_the_command_line_can_be_opened(command):
    command(f"{TRAIN} --env CueRecall-v0 --hyperparams", "ent_coef:lambda remaining: remaining / 4")
    assert RecurrentPPO.load("logs/ppo_lstm/CueRecall-v0_1/CueRecall-v0.zip").ent_coef(1) == 0.25
    assert "Mean reward" in command("enjoy --env CueRecall-v0 --no-render -n 20")


@pytest.mark.parametrize("flags", ["--optimize", "--algo ppo", "--algo sac_lstm"])
def test_what_cannot_be_shared_between_ranks_is_refused(command, flags, monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert "under torchrun" in command(f"train {flags}", exit_code=2)


def test_timing_a_spare_leaves_no_trace_and_one_that_fails_in_a_worker_gets_none(command, monkeypatch):
    Path("slow_sims.py").write_text(SIMULATOR)
    train = f"{TRAIN} --env Sharing-v0 --gym-packages slow_sims --eval-freq -1"
    monkeypatch.setattr("sb3_recurrent.vec_env.worker_choice.best_workers", lambda *_: (2, 100))
    monkeypatch.setattr("sb3_recurrent.vec_env.worker_choice._SECONDS_TO_START", 0)
    made = importlib.import_module("slow_sims").MADE
    assert "Workers" not in command(train)
    (_, *with_spare), made[:] = made, []
    command(f"{train} --workers 0")
    assert with_spare == made and len(set(made)) == 2


def test_ars_evaluates_in_processes_of_its_own(command):
    Path("ars.yml").write_text("Pendulum-v1: {policy: LinearPolicy, n_timesteps: 100, n_envs: 2, n_delta: 1, n_top: 1}")
    command("train --env Pendulum-v1 --algo ars --conf-file ars.yml")
    assert Path("logs/ars/Pendulum-v1_1/Pendulum-v1.zip").is_file()


def test_the_command_chooses_workers_and_they_change_nothing_in_a_run(command, monkeypatch):
    train = "train --env CueRecall-v0 -conf tiny.yml --seed 0"
    assert "Workers" not in command(train)
    monkeypatch.setattr("sb3_recurrent.cli.environments.choose_workers", lambda *_: 2)
    with patch("sb3_recurrent.cli.experiment.start_workers", wraps=start_workers) as made:
        assert "Workers: 2" in command(train) and "Workers" not in command(f"{train} --workers 0")
    assert made.call_count == 1
    runs = [Path(f"logs/ppo_lstm/CueRecall-v0_{number}") for number in (1, 2)]
    alone, spread = (RecurrentPPO.load(run / "CueRecall-v0.zip").policy.state_dict() for run in runs)
    assert all(alone[name].equal(spread[name]) for name in alone)
    assert len((runs[1] / "1.monitor.csv").read_text().splitlines()) > 2
    assert "only one of them" in command("train --env CueRecall-v0 --workers 2 --vec-env subproc", exit_code=2)
