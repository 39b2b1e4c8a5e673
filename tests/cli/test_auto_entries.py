from pathlib import Path

import pytest

from sb3_recurrent import RecurrentPPO, Soap
from sb3_recurrent.memory import MEMORY_KINDS

RUN = "logs/ppo_lstm/NestedNoise-v0_{}/NestedNoise-v0.zip"
BRIEFLY = "--env NestedNoise-v0 -n 32 --eval-freq -1"


def test_an_environment_without_an_entry_gets_autos_settings_and_can_go_on(command):
    assert "has no entry, so those of `RecurrentPPO.auto`" in command(f"train {BRIEFLY} --hyperparams n_steps:2")
    model = RecurrentPPO.load(RUN.format(1), allow_code=False)
    assert (model.n_envs, model.n_steps, model.gae_lambda, type(model.policy.optimizer)) == (16, 2, "auto", Soap)
    command(f"train {BRIEFLY} --trained-agent {RUN.format(1)}")
    assert RecurrentPPO.load(RUN.format(2))._n_updates == 2 * model._n_updates
    assert "Mean reward" in command("enjoy --env NestedNoise-v0 --no-render -n 40")


def test_an_entrys_keys_override_autos_and_its_policy_kwargs_are_merged(command):
    Path("own.yml").write_text(
        "default:\n  auto: true\n  n_envs: 2\n  n_steps: 16\n  normalize_advantage: false\n"
        "  policy_kwargs:\n    memory: [lstm, sb3_recurrent.memory.gru.GruMemory]\n"
        "    clock: false\n    optimizer_class: Soap\n"
    )
    command(f"train {BRIEFLY} --conf-file own.yml")
    model = RecurrentPPO.load(RUN.format(1))
    assert (model.n_envs, model.normalize_advantage, model.normalize_value) == (2, False, "balanced")
    options = [model.policy_kwargs[name] for name in ("memory", "clock", "previous_action")]
    assert options == [["lstm", MEMORY_KINDS["gru"]], False, True]


def test_the_default_entry_without_auto_says_what_it_lacks(command):
    assert "the default entry lacks `policy`" in command(f"train {BRIEFLY} --hyperparams auto:False", exit_code=1)


def test_an_algorithm_without_auto_is_not_advised_to_use_it(command):
    Path("own.yml").write_text("default:\n  n_steps: 8\n")
    assert "lacks `policy`. Add a line" in command(f"train {BRIEFLY} --conf-file own.yml --algo a2c_lstm", exit_code=1)


@pytest.mark.parametrize(
    ("value", "algo", "message"),
    [
        ("maybe", "ppo_lstm", "line 2: `auto` must be True"),
        ("false", "ppo_lstm", "lacks `policy`. Add `auto: true`"),
        ("true", "a2c_lstm", "`auto`"),
    ],
)
def test_a_misplaced_auto_is_explained(command, value, algo, message):
    Path("own.yml").write_text(f"default:\n  auto: {value}\n")
    assert message in command(f"train {BRIEFLY} --conf-file own.yml --algo {algo}", exit_code=1)
