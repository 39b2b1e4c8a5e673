"""`--memory`, and the search over memories."""

from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend
from torch import nn

from sb3_recurrent import RecurrentPPO
from sb3_recurrent.cli import registration
from sb3_recurrent.cli.values import evaluated, with_memory

HEADING = "# The best trial, as an entry for --conf-file:"


@pytest.mark.parametrize(
    ("written", "name", "size", "expected"),
    [
        (None, "gru+sums", 8, {"memory": ["gru", "sums"], "memory_kwargs": {"hidden_size": 8}}),
        ("dict(memory='linear', activation_fn=nn.ELU)", "gru", None, {"memory": "gru", "activation_fn": nn.ELU}),
        ("{'lstm_hidden_size': 4}", "gru", 8, {"memory": "gru", "lstm_hidden_size": 8}),
        ("dict(**{'memory': 'lstm'})", "gru", None, {"memory": "gru"}),
        ({"memory_kwargs": {"window": 4, "n_layers": 2}}, "gru", None, {"memory": "gru", "memory_kwargs": {"n_layers": 2}}),
        ({"lstm_kwargs": {"dropout": 0.1}}, "gru", None, {"memory": "gru", "lstm_kwargs": None}),
        ({"action_momentum": 0.9}, "none", None, {"memory": "none", "action_momentum": None}),
    ],
)
def test_only_the_memory_changes_however_the_options_are_written(written, name, size, expected):
    assert evaluated("policy_kwargs", with_memory({"policy_kwargs": written}, name, size)["policy_kwargs"]) == expected


@pytest.mark.parametrize(
    ("entry", "flags"),
    [
        ("{auto: true, n_envs: 2, n_timesteps: 16}", "transformer linear -params policy_kwargs:dict(activation_fn=nn.ELU)"),
        ("{policy: MlpLnLstmPolicy, n_timesteps: 16, policy_kwargs: 'dict(net_arch=[4], activation_fn=nn.ELU)'}", "gru lstm"),
    ],
    ids=["auto", "plain"],
)
def test_the_printed_entry_builds_the_best_trials_model(command, monkeypatch, entry, flags):
    monkeypatch.setattr(RecurrentPPO, "collect_rollouts", collect_briefly)
    Path("own.yml").write_text(f"CueRecall-v0: {entry}")
    study = "train --env CueRecall-v0 -conf own.yml --seed 0 --storage s.log --study-name s"
    searching = f"{study} --max-total-trials 2 --optimization-log-path trials --no-optim-plots --optimize-memory {flags}"
    printed = command(searching).split(HEADING)[1]
    assert command(searching).split(HEADING)[1] == printed  # The study is complete, so it is only read.
    Path("best.yml").write_text(printed)
    best = optuna.load_study(study_name="s", storage=optuna.storages.JournalStorage(JournalFileBackend("s.log"))).best_trial
    command("train --env CueRecall-v0 -conf best.yml")
    command(f"{study} --trial-id {best.number}", *flags.split()[2:])

    tried = RecurrentPPO.load(f"trials/trial_{best.number}/best_model.zip")
    options = tried.policy_kwargs
    assert (options["memory"], options["activation_fn"]) == (best.params["memory"], nn.ELU)
    assert options["memory_kwargs"]["hidden_size"] == 2 ** best.params["memory_size_pow"]
    for number in 1, 2:
        trained = RecurrentPPO.load(f"logs/ppo_lstm/CueRecall-v0_{number}/CueRecall-v0.zip")
        for name in "policy_kwargs", "early_steps", *registration.to_arguments(best.params).keys() - {"clip_range"}:
            assert getattr(trained, name) == getattr(tried, name)


def collect_briefly(model, env, callback, buffer, n_rollout_steps):
    """Stop after the steps that a trial's evaluation needs, since a drawn rollout can be long."""
    callback.on_rollout_start()
    for _ in range(16):
        model.num_timesteps += env.num_envs
        callback.on_step()
    return False
