"""Real processes, over loopback. What they do is in worker.py."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from filelock import FileLock
from stable_baselines3.common.env_util import make_vec_env

from sb3_recurrent import RecurrentPPO, RNNStates, distributed
from sb3_recurrent.analysis import plot_learning_curves
from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.cli import main
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.distributed.parallel import DataParallel
from sb3_recurrent.distributed.ranks import Ranks
from sb3_recurrent.memory.base import join_states
from sb3_recurrent.vec_env.seeding import seed_for_training
from tests.distributed import worker
from tests.distributed.worker import N_ENVS, N_STEPS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The launches fork, and name Linux's loopback interface.")
ROLLOUT = N_ENVS * N_STEPS
"""The steps of one rank's rollout."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run(*arguments, **environment):
    root = str(Path(__file__).parents[2])  # The worker is a script, and imports from `tests`.
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": root} | environment
    with psutil.Popen([sys.executable, *arguments], env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            errors = process.communicate(timeout=300)[1]
        except subprocess.TimeoutExpired:
            for stuck in *process.children(recursive=True), process:
                stuck.kill()
            raise
        assert process.returncode == 0, errors


def reader(folder):
    return lambda scene: [torch.load(path, weights_only=False) for path in sorted(folder.glob(f"{scene}_?.pt"))]


def run_once(mark, *line, **environment):
    """Run a launch that all of pytest's processes share, unless its file `mark` says that one has."""
    with FileLock(f"{mark}.lock"):
        if not mark.exists():
            run(*line, **environment)
            mark.touch()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "ranks"
    folder.mkdir(exist_ok=True)
    where = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    run_once(
        folder.with_suffix(".two"), "-m", "torch.distributed.run", "--nproc-per-node", "2", *where, worker.__file__, folder
    )
    return folder


@pytest.fixture(scope="module")
def two(folder):
    return reader(folder)


@pytest.fixture(scope="module")
def three(folder):
    run_once(folder.with_suffix(".three"), worker.__file__, folder, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    return reader(folder)


def assert_one_model(ranks, timesteps):
    assert len(ranks) > 1
    for seen in ranks:
        torch.testing.assert_close(seen["weights"], ranks[0]["weights"], atol=0, rtol=0)
        assert (seen["timesteps"], seen["updates"]) == (timesteps, ranks[0]["updates"])


def assert_own_randomness(ranks):
    for values in zip(*(seen["draws"] for seen in ranks), strict=True):
        assert len(set(values)) == len(ranks)
    seeds = [seed for seen in ranks for env in seen["seeds"] for seed in env]
    assert len(set(seeds)) == len(seeds)


@pytest.mark.parametrize("algorithm", worker.ONE_STEP)
def test_two_ranks_step_like_one_process_on_the_joined_data(two, algorithm):
    ranks = [seen[algorithm] for seen in two("one_step")]
    assert_one_model(ranks, 2 * ROLLOUT)
    fields, states, lengths = zip(*(seen["batch"] for seen in ranks), strict=True)
    joined = SequenceBatch(
        {name: torch.cat([part[name] for part in fields]) for name in fields[0]},
        RNNStates(*map(join_states, zip(*states, strict=True))),
        np.concatenate(lengths),
    )
    model = worker.one_step_model(algorithm).learn(0)
    buffer = model.rollout_buffer
    buffer.minibatches = lambda *_, **__: iter([joined])
    buffer.values = buffer.returns = np.concatenate([seen["returns"] for seen in ranks])
    start = model.policy.action_net.bias.detach().clone()
    model.train()
    assert (model.policy.action_net.bias - start).abs().max() > 1e-4
    tolerance = 1e-6 if algorithm.__name__ != "RecurrentTRPO" else 2e-4  # Its solver starts from noise of 1e-4.
    torch.testing.assert_close(ranks[0]["weights"], model.policy.state_dict(), atol=tolerance, rtol=1e-5)


def test_kfacs_factors_are_those_of_the_joined_data(two):
    ranks = two("kfac")
    assert_one_model(ranks, 2 * ROLLOUT)
    states = ranks[0]["states"]
    torch.testing.assert_close(ranks[1]["states"], states, atol=0, rtol=0)
    joined = torch.as_tensor(np.concatenate([seen["observations"] for seen in ranks])).reshape(-1, 3)
    torch.testing.assert_close(
        states["features_extractor.always.weight"]["columns_covariance"], joined.T @ joined / len(joined)
    )
    assert states["features_extractor.seldom.weight"]["diagonal"].any()


def seeds_by_rank(seed, n_envs):
    """Rank 0 has the seeds that one process would have, and rank 1 derives its own from them."""
    main, other = make_vec_env("CartPole-v1", n_envs), make_vec_env("CartPole-v1", n_envs)
    seed_for_training(main, seed)
    seed_for_training(other, main._seeds[0], rank=1)
    return main._seeds, other._seeds


def test_a_seed_spreads_over_the_ranks_environments(two):
    ranks = [seen[RecurrentPPO] for seen in two("one_step")]
    assert [seen["seeds"] for seen in ranks] == [[[it] for it in own] for own in seeds_by_rank(0, n_envs=2)]
    assert_own_randomness(ranks)


def test_an_unseeded_model_learns_three_times(two):
    ranks = two("unseeded")
    assert_one_model(ranks, 64 + 32)
    assert_own_randomness(ranks)
    assert [env[0] for seen in ranks for env in seen["seeds"]] == np.ravel(seeds_by_rank(7, n_envs=2)).tolist()


def test_autos_statistics_are_those_of_all_ranks(two):
    ranks = two("auto")
    assert_one_model(ranks, 64)
    shown, weights = np.array([obs for seen in ranks for obs in seen["shown"]]), ranks[0]["weights"]
    np.testing.assert_allclose(weights["observation_adapter.part_modules.0.moments.mean"], shown.mean(0), atol=1e-5)
    np.testing.assert_allclose(weights["observation_adapter.part_modules.0.moments.std"], shown.std(0), atol=1e-5)


def test_a_new_environment_is_seeded_for_each_rank(two):
    ranks = two("new_env")
    assert_one_model(ranks, 2 * ROLLOUT + 2 * 3 * N_STEPS)
    assert [seen["seeds"] for seen in ranks] == [[[it] for it in own] for own in seeds_by_rank(20, n_envs=3)]


def test_longer_rollouts_take_no_more_collectives(two):
    short, long = two("collectives")[0]
    assert short == long > 0


def test_vec_normalize_holds_the_statistics_of_all_ranks_even_after_a_stop(two):
    main, other = two("normalized")
    # The first reset is the one thing that only rank 0 counts.
    observations = [obs for shown, _ in main["diaries"] for obs in shown]
    observations += [obs for shown, _ in other["diaries"] for obs in shown[1:]]
    returns = []
    for _, paid in main["diaries"] + other["diaries"]:
        total = 0
        for reward, is_last in paid:
            returns.append(total := 0.5 * total + reward)
            total *= not is_last
    for name, samples in ("obs", observations), ("ret", returns):
        np.testing.assert_equal(main[name], other[name])
        expected = {"mean": np.mean(samples, 0), "var": np.var(samples, 0), "count": len(samples)}
        for key, value in expected.items():
            np.testing.assert_allclose(main[name][key], value, rtol=1e-4)


def test_batch_norm_and_missing_gradients(two):
    ranks = two("uneven")
    assert_one_model(ranks, 64)
    weights = ranks[0]["weights"]
    assert weights["features_extractor.norm.running_mean"].ne(0).all()
    assert weights["features_extractor.sometimes"].ne(1).all()
    assert weights["features_extractor.never"].eq(1).all()  # A gradient of zero would have let AdamW decay it.


def test_one_ranks_divergence_stops_the_update_of_both(two):
    ranks = two("kl_stop")
    assert_one_model(ranks, 2 * ROLLOUT)
    torch.testing.assert_close(ranks[0]["weights"], worker.build().policy.state_dict(), atol=0, rtol=0)


def test_one_ranks_callback_stops_both_and_they_can_go_on(two):
    ranks, taken = two("callback_stop"), 3 * ROLLOUT + 3 * N_ENVS
    assert_one_model([seen["stopped"] for seen in ranks], taken)
    assert ranks[0]["stopped"]["updates"] == 2  # The two epochs of the first rollout.
    assert_one_model([seen["again"] for seen in ranks], taken + 2 * ROLLOUT)


def test_what_rank_0_has_cloned_reaches_the_others_with_its_warm_up(two):
    main, other = ranks = two("cloned")
    assert not torch.equal(other["actor"], main["actor"])
    assert torch.equal(other["warmed"]["weights"]["action_net.bias"], main["actor"])
    assert not torch.equal(other["trained"]["weights"]["action_net.bias"], main["actor"])
    assert_one_model([seen["trained"] for seen in ranks], 2 * ROLLOUT)


def test_only_rank_0_writes_and_prints(two, folder):
    main, other = two("files")
    checkpoints = {
        f"rl_model_{kind}{n}_steps.{end}" for n in (32, 64) for kind, end in (("", "zip"), ("vecnormalize_", "pkl"))
    }
    written = {path.name for path in (folder / "rank_0").iterdir()}
    assert written == {"board", "best_model.zip", "evaluations.npz", "final.zip"} | checkpoints
    assert not (folder / "rank_1").exists()
    assert [len((folder / f"log_{rank}/progress.csv").read_text().splitlines()) for rank in (0, 1)] == [3, 0]
    assert "total_timesteps" in main["printed"]
    assert other["printed"] == ""
    assert (main["bars"], other["bars"]) == ([64], [])
    assert other["in memory"] > 0


def test_a_script_can_load_what_it_has_just_saved(two):
    assert_one_model(two("save_then_load"), 64)


def test_it_can_do_so_before_any_learning(two):
    ranks = two("save_before_connecting")
    assert_one_model(ranks, 0)
    assert not any(seen["connected"] for seen in ranks)


def test_a_rank_says_why_a_path_of_its_own_was_never_written(two):
    assert ["Only rank 0 saves" in said for said in two("save_to_own_path")] == [False, True]


@pytest.mark.parametrize(("learning_rates", "n_warnings"), [((1e-2, 1e-2), 0), ((1e-2, 2e-2), 3)])
def test_weights_that_drift_apart_are_reported_and_reunited_after_each_update(two, learning_rates, n_warnings):
    ranks = [seen[learning_rates] for seen in two("drift")]
    assert_one_model(ranks, 96)
    assert [seen["n_warnings"] for seen in ranks] == [n_warnings] * 2


def test_ranks_that_differ_all_say_how(two):
    for in_steps, in_total in two("mismatch"):
        assert in_steps.startswith("ValueError: The ranks differ in `n_steps`: 8 on rank 0, 9 on rank 1.")
        assert in_total.startswith("ValueError: The ranks differ in `total_timesteps`")


def test_share_gives_rank_0s_value(two):
    assert two("helpers") == [{"from": 0}] * 2


@pytest.mark.parametrize("force_reset", [True, False])
def test_two_ranks_checkpoint_resumes_on_three(three, force_reset):
    ranks = [seen[force_reset] for seen in three("resumed")]
    assert_one_model(ranks, 64 + 3 * ROLLOUT)
    assert_own_randomness([seen | {"seeds": [env[-1:] for env in seen["seeds"]]} for seen in ranks])


def test_a_checkpoint_from_the_midst_of_learning_resumes_in_one_process(folder):
    model = RecurrentPPO.load(folder / "rank_0/rl_model_32_steps", make_vec_env(worker.Diary, N_ENVS), allow_code=False)
    assert model.learn(1, reset_num_timesteps=False).num_timesteps == 32 + ROLLOUT


def test_an_error_that_one_rank_survives_reaches_all_and_they_can_start_again(three):
    ranks = three("caught_error")
    assert [seen["error"].split(":")[0] for seen in ranks] == ["RuntimeError", "ZeroDivisionError", "RuntimeError"]
    assert_one_model(ranks, 3 * ROLLOUT)


def test_the_others_fail_when_a_rank_dies(three):
    assert ["lost contact with another rank" in error for error in three("death")] == [True, True]


def test_the_command_leaves_one_run_that_counts_the_steps_of_both_ranks(two, folder, capsys, monkeypatch):
    ranks = two("command")
    assert [(seen["exit_code"], seen["printed"].count("Saving to")) for seen in ranks] == [(0, 1), (0, 0)]
    (saved,) = (folder / "logs/ppo_lstm").iterdir()
    assert {path.name for path in saved.glob("rl_model_*.zip")} == {"rl_model_64_steps.zip", "rl_model_128_steps.zip"}
    assert RecurrentPPO.load(saved / "CueRecall-v0.zip").num_timesteps == 128
    assert plot_learning_curves({"": {"": [saved]}}).axes[0].lines[0].get_xdata()[-1] == 128
    monkeypatch.setattr(sys, "path", sys.path.copy())  # The command may add to it.
    assert main(["enjoy", str(saved), "--no-render", "-n", "8"]) == 0
    assert "Mean episode length: 4.00" in capsys.readouterr().out


def test_without_torchrun_a_process_is_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "3")
    distributed.barrier()
    assert (distributed.rank(), distributed.world_size(), distributed.is_main(), distributed.share("own")) == (
        0,
        1,
        True,
        "own",
    )
    assert worker.build().learn(1).num_timesteps == ROLLOUT
    assert not torch.distributed.is_initialized()


def test_each_rank_claims_the_gpu_of_its_number(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "4", "RANK": "3", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "set_device", (claimed := []).append)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert (connection.own_device(torch.device("cuda")), claimed) == (torch.device("cuda:1"), [1])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="a GPU of its own"):
        connection.own_device(torch.device("cuda"))


def test_runs_that_torchrun_starts_can_be_independent(monkeypatch, tmp_path):
    for name, value in {
        "TORCHELASTIC_RUN_ID": "test",
        "WORLD_SIZE": "4",
        "RANK": "3",
        "SB3_RECURRENT_INDEPENDENT": "0",
    }.items():
        monkeypatch.setenv(name, value)
    assert (distributed.rank(), distributed.world_size()) == (3, 4)
    monkeypatch.setenv("SB3_RECURRENT_INDEPENDENT", "1")
    assert (distributed.rank(), distributed.world_size()) == (0, 1)
    worker.build().learn(1).save(tmp_path / "own.zip")
    assert RecurrentPPO.load(tmp_path / "own.zip").num_timesteps == ROLLOUT
    assert not torch.distributed.is_initialized()
    monkeypatch.setenv("SB3_RECURRENT_INDEPENDENT", "no")
    with pytest.raises(ValueError, match="Set SB3_RECURRENT_INDEPENDENT to 1"):
        worker.build().learn(1)


def test_a_rank_that_fails_aborts_its_group_before_destroying_it(monkeypatch):
    """Under NCCL, destroying a live group waits for the other ranks."""
    events = []
    monkeypatch.setattr(connection, "_group", SimpleNamespace(abort=lambda: events.append("abort")))
    monkeypatch.setattr(connection, "gather", lambda value: [value])
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda _: events.append("destroy"))
    with pytest.raises(ZeroDivisionError), DataParallel(None, Ranks()).connected():
        raise ZeroDivisionError
    assert events == ["abort", "destroy"]
