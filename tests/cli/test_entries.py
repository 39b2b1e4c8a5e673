"""YAML as people write it."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import rl_zoo3
import torch
import yaml
from rl_zoo3.utils import get_wrapper_class

from sb3_recurrent import RecurrentPPO, StepSchedule
from sb3_recurrent.analysis.logs import read_episodes
from sb3_recurrent.cli.entries import find_entry
from sb3_recurrent.cli.registration import ALGORITHMS, register
from sb3_recurrent.cli.trust import OWN
from sb3_recurrent.cli.values import evaluated, merged, tidied
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer

CLEAN = """\
# Café
CueRecall-v0:
  policy: MlpLstmPolicy
  n_timesteps: 100
  n_envs: 2
  n_steps: 10
  n_epochs: 1
  learning_rate: 0.0003
  normalize: true
  env_kwargs:
    delay: 10
  env_wrapper:
    - sb3_recurrent.envs.Trials:
        n_episodes: 2
  policy_kwargs:
    net_arch: [10]
    memory_kwargs: {hidden_size: 10}
"""
TRAIN = "train --env CueRecall-v0 --seed 0 --eval-freq -1 --conf-file"


def test_a_file_saved_or_spelt_otherwise_gives_the_same_run(command):
    variants = [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0").encode("cp1252"),
        CLEAN.replace("0.0003", "3e-4").replace("100", "1e2").replace("10", "1e1").encode(),
        CLEAN.replace("0.0003", '"3e-4"').replace("10\n", "'10'\n").replace("[10]", "['10']").replace(": 2", ': "2"').encode(),
        CLEAN.replace("true", '"True"').replace("10\n", "010\t# Not octal.\n").replace("n_envs: 2", "n_envs: 2.0").encode(),
    ]
    results = []
    for number, contents in enumerate(variants, start=1):
        Path("variant.yml").write_bytes(contents)
        command(f"{TRAIN} variant.yml")
        run = Path(f"logs/ppo_lstm/CueRecall-v0_{number}")
        results.append(((run / "CueRecall-v0/config.yml").read_text(), RecurrentPPO.load(run / "CueRecall-v0.zip")))
    clean_config, clean = results[0]
    assert (clean.learning_rate, clean.num_timesteps, clean.policy.lstm_actor.hidden_size) == (0.0003, 100, 10)
    assert "sb3_recurrent.cli" not in clean_config
    for config, model in results[1:]:
        assert config == clean_config
        torch.testing.assert_close(model.policy.state_dict(), clean.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  n_envs", "\tn_envs", "bad.yml, line 5: YAML does not allow a tab"),
        (CLEAN, "# Nothing.\n", "bad.yml is empty"),
        (CLEAN, "- a list", "bad.yml is not a table"),
        (CLEAN, "CueRecall-v0:\n", "line 1: `CueRecall-v0` needs lines"),
        ("n_steps", "n_step", "line 6: Unknown key `n_step`. Did you mean `n_steps`?"),
        ("n_epochs", "clock", "line 7: `clock` is an option of the policy"),
        ("n_epochs", "n_steps", "line 7: `n_steps` was already given on line 6"),
        ("n_epochs", "seed", "line 7: `seed` is not a hyperparameter"),
        ("CueRecall-v0", "CueRecal-v0", "no entry for CueRecall-v0, and no `default`. Did you mean `CueRecal-v0`?"),
        ("  policy_kwargs", "policy_kwargs", "line 15: `policy_kwargs` is outside any entry"),
        ("  n_timesteps: 100\n", "", "lacks `n_timesteps`"),
        ("100", "1,000", "line 4: `n_timesteps` must be a number"),
        ("0.0003", "0,0003", "line 8: `learning_rate` must be a number"),
        ("true", "dict(norm_obs=Yes)", "line 9: `normalize` is evaluated as Python, which failed with NameError"),
        ("Trials", "Trails", "line 12: `env_wrapper` names 'sb3_recurrent.envs.Trails'"),
        (
            "        n_episodes",
            "      n_episodes",
            "line 12: `env_wrapper` has sb3_recurrent.envs.Trials, n_episodes side by side",
        ),
        ("[10]", "[10", "line 17: expected ',' or ']'"),
    ],
)
def test_a_mistake_gets_its_cause_and_place_and_leaves_no_run(command, old, new, message):
    Path("bad.yml").write_text(CLEAN.replace(old, new), encoding="utf-8")
    error = command(f"{TRAIN} bad.yml", exit_code=1)
    assert message in error and error.count("bad.yml") == 1
    assert not list(Path().glob("logs/*/*"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MlpLstm", "MLPLSTM", "MLPLSTMPolicy"),
        ("delay", "dealy", "CueRecall.__init__() got an unexpected keyword argument 'dealy'"),
        ("0.0003", "lin_fast", "`learning_rate` must be a number"),
        ("n_epochs: 1", "gamma: 2", "`gamma` must be between 0 and 1"),
        ("hidden_size", "hiden_size", "Unknown LstmMemory option `hiden_size`"),
    ],
)
def test_what_the_model_or_the_environment_refuses_is_named_and_leaves_no_run(command, old, new, message):
    Path("bad.yml").write_text(CLEAN.replace(old, new), encoding="utf-8")
    assert message in command(f"{TRAIN} bad.yml", exit_code=1)
    assert not list(Path().glob("logs/*/*"))


def test_all_our_arguments_can_be_written(command):
    Path("all.yml").write_text("""\
PendulumHiddenVelocity-v0:
  policy: MlpPolicy
  n_timesteps: 16
  n_steps: 16
  batch_size: None
  clip_range_vf: null
  sequence_length: 4
  refresh_states: yes
  normalize_value: true
  learning_rate: "lambda remaining: 0.002 * remaining**2"
  critic_learning_rate: lin_1e-2
  ent_coef: lin_0.1
  action_std: StepSchedule(0.6, decrement=0.1, every=0.25, floor=0.4)
  rollout_buffer_class: sb3_recurrent.RecurrentRolloutBuffer
  policy_kwargs:
    memory: sb3_recurrent.memory.gru.GruMemory
    memory_kwargs: {hidden_size: 4, init: torch}
    critic_memory: none
    reset_memory: false
    activation_fn: nn.ELU
""")
    command("train --env PendulumHiddenVelocity-v0 --conf-file all.yml --hyperparams clip_range:lin_0.4 n_epochs:2")
    model = RecurrentPPO.load("logs/ppo_lstm/PendulumHiddenVelocity-v0_1/PendulumHiddenVelocity-v0.zip")
    assert (model.batch_size, model.sequence_length, model.n_epochs) == (None, 4, 2)
    assert model.refresh_states and model.normalize_value and model.rollout_buffer_class is RecurrentRolloutBuffer
    halfway = [schedule(0.5) for schedule in (model.lr_schedule, model.critic_learning_rate, model.ent_coef, model.clip_range)]
    assert halfway == pytest.approx([0.0005, 0.005, 0.05, 0.2])
    assert model.action_std == StepSchedule(0.6, 0.1, 0.25, 0.4)
    policy = model.policy
    assert type(policy.actor_memory) is MEMORY_KINDS["gru"] and policy.activation_fn is torch.nn.ELU
    assert policy.critic is not None and not policy.reset_memory


def test_flags_change_single_keys_of_the_entrys_dicts(command):
    Path("own.yml").write_text(CLEAN.replace("delay: 10", "delay: 10\n    max_episode_steps: 3"))
    changes = "-params policy_kwargs:dict(activation_fn=nn.ELU) policy_kwargs:dict(memory_kwargs=dict(n_layers=2))"
    command(f"{TRAIN} own.yml -n 20 --eval-freq 20 --env-kwargs delay:5 --eval-env-kwargs delay:6 {changes}")
    run = Path("logs/ppo_lstm/CueRecall-v0_1")
    expected = {"net_arch": [10], "memory_kwargs": {"hidden_size": 10, "n_layers": 2}, "activation_fn": torch.nn.ELU}
    assert RecurrentPPO.load(run / "CueRecall-v0.zip").policy_kwargs == expected
    # The time limit cuts each episode to three steps.
    assert {*read_episodes(run).lengths} == {3} and np.load(run / "evaluations.npz")["ep_lengths"].max() <= 6


@pytest.mark.parametrize(
    ("key", "written", "change", "expected"),
    [
        ("policy_kwargs", "dict(net_arch=[4], clock=True)", "dict(clock=False)", {"net_arch": [4], "clock": False}),
        (
            "policy_kwargs",
            {"memory_kwargs": {"hidden_size": 4}},
            {"lstm_hidden_size": 8},
            {"memory_kwargs": {}, "lstm_hidden_size": 8},
        ),
        (
            "policy_kwargs",
            {"lstm_hidden_size": 8},
            {"memory_kwargs": {"hidden_size": 4}},
            {"memory_kwargs": {"hidden_size": 4}},
        ),
        ("policy_kwargs", {"net_arch": [4]}, {}, {}),
        ("normalize", "{'norm_obs': False}", {"clip_reward": 2}, {"norm_obs": False, "clip_reward": 2}),
        ("normalize", "true", {"clip_reward": 2}, {"clip_reward": 2}),
        ("env_wrapper", {"a.B": {}}, {"c.D": {}}, {"c.D": {}}),
    ],
)
def test_how_a_change_meets_the_entrys_value(key, written, change, expected):
    assert merged(key, written, change) == expected


def test_text_that_looks_like_a_number_stays_text_where_text_is_due():
    assert tidied("env_kwargs", {"sequence": "0110"}, "ActionSequence-v0") == {"sequence": "0110"}
    assert tidied("policy_kwargs", {"critic_only_keys": ["1"]}, "") == {"critic_only_keys": ["1"]}


def test_a_quoted_time_limit_is_a_number():
    assert tidied("env_kwargs", {"max_episode_steps": "5"}, "CueRecall-v0") == {"max_episode_steps": 5}


def test_indented_keys_become_what_python_would_have():
    assert evaluated("monitor_kwargs", {"info_keywords": ["is_success"]}) == {"info_keywords": ("is_success",)}
    options = evaluated("policy_kwargs", {"features_extractor_kwargs": {"activation_fn": "nn.ELU"}})
    assert options == {"features_extractor_kwargs": {"activation_fn": torch.nn.ELU}}


@pytest.mark.parametrize("value", ["auto", "auto_0.1"])
def test_the_entropy_of_the_zoos_sac_entries_is_left_to_sac(value):
    assert evaluated("ent_coef", value) == value


@pytest.mark.parametrize("name", ["settings.py", "settings"])
def test_python_files_and_modules_hold_entries_too(command, name):
    Path("settings.py").write_text("hyperparams = {'CueRecall-v0': dict(policy='MlpPolicy', n_timesteps=8, n_steps=8)}")
    assert "'n_steps': 8" in command(f"{TRAIN} {name}")


def test_every_entry_of_the_zoos_file_reads_as_the_zoo_reads_it():
    register()
    path = Path(rl_zoo3.__file__).with_name("hyperparams") / "ppo_lstm.yml"
    for name, values in yaml.safe_load(path.read_text()).items():
        entry = find_entry(str(path) if name == "default" else None, "ppo_lstm", name, is_atari=False)
        entry.complete("ppo_lstm")
        assert {key: tidied(key, value, name) for key, value in entry.values.items()} == values
        assert isinstance(evaluated("policy_kwargs", values.get("policy_kwargs", {})), dict)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_shipped_entry_builds_its_model(algo):
    register()
    OWN.import_packages(["popgym", "minigrid"])
    for name, values in yaml.safe_load(
        (Path(__file__).parents[2] / f"sb3_recurrent/cli/hyperparams/{algo}.yml").read_text()
    ).items():
        entry = find_entry(None, algo, name, is_atari=False)
        entry.complete(algo)
        assert entry.values == values
        left_out = {"n_timesteps", "n_envs", "normalize", "env_wrapper", "env_kwargs", "auto"}
        arguments = {key: evaluated(key, value) for key, value in values.items() if key not in left_out}
        wrap = get_wrapper_class(values) or gym.Wrapper
        env = gym.make("CartPole-v1" if name == "default" else name, **values.get("env_kwargs", {}))
        model_class = ALGORITHMS[algo].model_class
        (model_class.auto if values.get("auto") else model_class)(env=wrap(env), **arguments)
