"""Files that earlier releases wrote. If one fails, mend the reader: never make the file again."""

import json
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_recurrent import (
    Agent,
    DenseExtractor,
    RecurrentA2C,
    RecurrentACKTR,
    RecurrentActorCriticPolicy,
    RecurrentPPO,
    RecurrentTRPO,
)
from sb3_recurrent.checkpoints.archive import FORMAT_VERSION
from sb3_recurrent.cli import main
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.pickles import classes
from tests.checkpoints.data.make_checkpoints import MAKERS
from tests.checkpoints.data.make_release_files import Noise
from tests.checkpoints.data.users_algorithm import PolicyGradient

DATA = Path(__file__).parent / "data"
RELEASE_0_2 = DATA / "release_0.2"
needs_python_3_11 = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the file holds Python 3.11's bytecode")
either_way = pytest.mark.parametrize("allow_code", [True, False])


def each_file(*names):
    paths = sorted(path for name in names for path in DATA.glob(f"v*/{name}"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}")


each_memory_kind = each_file(*(f"{kind}.zip" for kind in MEMORY_KINDS))


def assert_acts_as_recorded(model, path):
    expected, state = json.loads(path.with_suffix(".json").read_text()), None
    for observation, expected_action in zip(expected["observations"], expected["actions"], strict=True):
        action, state = model.predict(observation, state, deterministic=True)
        assert action.item() == pytest.approx(expected_action, abs=1e-5)
    if "last_state" in expected:
        np.testing.assert_allclose(state[0].ravel(), expected["last_state"], atol=1e-5)


def trained_by_one_rollout(model):
    """Train on, and return which of the actor's and the critic's last layers moved."""
    heads = {"actor": model.policy.action_net, "critic": model.policy.value_net}
    before, timesteps = {name: head.weight.clone() for name, head in heads.items()}, model.num_timesteps
    model.learn(1, reset_num_timesteps=False)
    assert timesteps > 0 and model.num_timesteps == timesteps + model.n_steps * model.n_envs
    return {name for name, head in heads.items() if not torch.equal(head.weight, before[name])}


def optimizer_steps(model):
    return {int(state["step"]) for state in model.policy.optimizer.state.values()}


def assert_acts_and_trains_on(model, path, n_optimizer_steps):
    """`n_optimizer_steps` counts those before the save too."""
    assert_acts_as_recorded(model, path)
    assert trained_by_one_rollout(model) == {"actor", "critic"}
    assert optimizer_steps(model) == {n_optimizer_steps}


def test_every_memory_kind_and_case_has_a_file():
    present = {path.name for path in DATA.glob(f"v{FORMAT_VERSION}/*") if path.suffix in (".zip", ".pt")}
    assert present == set(MAKERS), "run data/make_checkpoints.py"


@each_memory_kind
@either_way
def test_it_takes_the_expected_actions_and_trains_on(path, allow_code):
    model = RecurrentPPO.load(path, "Pendulum-v1", "cpu", force_reset=False, allow_code=allow_code)
    assert_acts_as_recorded(model, path)
    assert model._last_lstm_states.pi[0].any() == (path.stem != "none")

    model.set_env("Pendulum-v1")
    model.learn(16, reset_num_timesteps=False)
    # Three updates of two epochs, two of them before the save.
    assert {float(model.policy.optimizer.state[weight]["step"]) for weight in model.policy.parameters()} == {6}


@each_memory_kind
def test_sb3_still_reads_it(path):
    assert load_from_zip_file(path, device="cpu")[0]["policy_class"] is RecurrentPPO.policy_aliases["MlpLstmPolicy"]


@each_file("a2c.zip")
@either_way
def test_a2c(path, allow_code):
    model = RecurrentA2C.load(path, "Pendulum-v1", "cpu", allow_code=allow_code)
    assert type(model.policy.optimizer) is torch.optim.RMSprop
    assert_acts_and_trains_on(model, path, 3)


@each_file("trpo.zip")
@either_way
def test_trpo(path, allow_code):
    assert_acts_and_trains_on(RecurrentTRPO.load(path, "Pendulum-v1", "cpu", allow_code=allow_code), path, 6)


@each_file("pretrained.zip")
@either_way
def test_a_pretrained_model_finishes_its_critics_warm_up(path, allow_code):
    model = RecurrentPPO.load(path, "Pendulum-v1", "cpu", allow_code=allow_code)
    assert_acts_as_recorded(model, path)
    assert [trained_by_one_rollout(model) for _ in range(3)] == [{"critic"}, {"critic"}, {"actor", "critic"}]


@each_file("policy_alone.pt")
def test_a_policy_alone(path):
    policy = RecurrentActorCriticPolicy.load(path, "cpu")
    assert type(policy.features_extractor) is DenseExtractor
    assert_acts_as_recorded(policy, path)

    options = {"lstm_hidden_size": 4, "net_arch": [], "critic_memory": "shared", "features_extractor_class": DenseExtractor}
    options["features_extractor_kwargs"] = {"features_dim": 4}
    model = RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", n_steps=16, n_epochs=2, policy_kwargs=options, seed=0, device="cpu")
    model.learn(1).policy.load_state_dict(policy.state_dict())
    assert_acts_and_trains_on(model, path, 4)


@each_file("pickled_model.pt")
def test_a_model_that_torch_pickled_whole(path):
    model = torch.load(path, weights_only=False)
    model.set_env("Pendulum-v1")
    assert_acts_and_trains_on(model, path, 6)


@each_file("nested_env.zip")
@pytest.mark.parametrize("force_reset", [True, False])
def test_an_included_nested_environment(path, force_reset):
    model = RecurrentPPO.load(path, device="cpu", force_reset=force_reset, allow_code=True)
    assert list(model.get_env().observation_space) == ["0", "1", "2"]
    assert_acts_and_trains_on(model, path, 6)


@each_file("with_buffer.zip")
def test_an_included_rollout_buffer(path):
    assert_acts_and_trains_on(RecurrentPPO.load(path, "Pendulum-v1", "cpu"), path, 6)


@each_file("nested_env.zip", "with_buffer.zip")
def test_an_included_object_is_done_without(path):
    env = "Blackjack-v1" if path.stem == "nested_env" else "Pendulum-v1"
    model = RecurrentPPO.load(path, env, "cpu", allow_code=False)
    assert_acts_as_recorded(model, path)
    assert trained_by_one_rollout(model) == {"actor", "critic"}


@needs_python_3_11
@each_file("own_policy.zip")
def test_a_policy_class_of_the_users_script(path):
    model = RecurrentPPO.load(path, "Pendulum-v1", "cpu", allow_code=True)
    assert (type(model.policy).__module__, type(model.policy).__name__) == ("__main__", "Mirrored")
    assert_acts_and_trains_on(model, path, 6)


@each_file("own_policy.zip")
def test_a_policy_class_of_the_users_script_is_found_by_its_name(path, monkeypatch):
    class Mirrored(RecurrentActorCriticPolicy):
        def extract_features(self, obs, features_extractor=None):
            return -super().extract_features(obs, features_extractor)

    monkeypatch.setattr(sys.modules["__main__"], "Mirrored", Mirrored, raising=False)
    monkeypatch.setattr(classes, "_PICKLED_HERE", {})  # As in a process that has not unpickled it.
    model = RecurrentPPO.load(path, "Pendulum-v1", "cpu", allow_code=False)
    assert type(model.policy) is Mirrored
    assert_acts_and_trains_on(model, path, 6)


@each_file("own_update.zip")
@either_way
def test_an_algorithm_of_the_users_script_that_overrides_update(path, allow_code):
    model = PolicyGradient.load(path, "Pendulum-v1", "cpu", allow_code=allow_code)
    # Three updates, two of them before the save. Each has three epochs of two minibatches, and skips the last epoch's.
    assert_acts_and_trains_on(model, path, 12)
    assert model.steps_taken == 3 * [True, True, True, True, False, False]
    assert "train/ent_coef" in model.logger.name_to_value
    assert_acts_as_recorded(RecurrentPPO.load(path, device="cpu", allow_code=allow_code), path)


def test_a_run_of_the_command_plays_with_its_statistics_and_resumes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # The command adds the working folder.
    run = shutil.copytree(DATA / "runs_0.1", tmp_path / "logs") / "ppo_lstm" / "CartPoleHiddenVelocity-v0_1"
    assert main(["evaluate", str(run), "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"][0]["returns"] == [500, 500]

    # Its 100,000 steps took 391 rollouts of 8 x 32, which make 100,096.
    assert main(["train", "--resume", str(run), "-n", "100200"]) == 0
    assert RecurrentPPO.load(run / "CartPoleHiddenVelocity-v0.zip").num_timesteps == 100_096 + 256


def assert_plays_as_in_0_2(model, name, vec_normalize=None):
    expected, agent = json.loads((RELEASE_0_2 / f"{name}.json").read_text()), Agent(model, vec_normalize)
    for step in expected["steps"]:
        action = agent.act(np.float32(step["obs"]))
        np.testing.assert_allclose(spaces.flatten(model.action_space, action), step["action"], atol=1e-4)
    np.testing.assert_allclose(agent.state[0].ravel(), expected["last_state"], atol=1e-5)


@pytest.mark.parametrize("name", ["auto_discrete", "auto_continuous", "auto_mixed", "acktr"])
def test_a_model_of_0_2_plays_the_same_and_trains_on(name):
    algorithm = RecurrentACKTR if name == "acktr" else RecurrentPPO
    model = algorithm.load(RELEASE_0_2 / name, device="cpu", allow_code=False, learning_rate=0.01)
    assert_plays_as_in_0_2(model, name)
    model.set_env(Noise(model.action_space))
    assert trained_by_one_rollout(model) == {"actor", "critic"}


@needs_python_3_11
def test_a_function_as_schedule_of_0_2():
    model = RecurrentPPO.load(RELEASE_0_2 / "function_schedule", Noise(), "cpu", allow_code=True)
    assert_plays_as_in_0_2(model, "function_schedule")
    assert (model.lr_schedule(0.5), model.lr_schedule(0.25)) == (1e-2, 1e-3 * 0.25)
    assert_plays_as_in_0_2(RecurrentPPO.load(RELEASE_0_2 / "function_schedule", allow_code=False), "function_schedule")


def test_a_model_of_0_2_with_its_vecnormalize_file():
    model = RecurrentPPO.load(RELEASE_0_2 / "normalized", device="cpu")
    assert_plays_as_in_0_2(model, "normalized", RELEASE_0_2 / "normalized.pkl")


def test_a_policy_of_0_2():
    assert_plays_as_in_0_2(RecurrentActorCriticPolicy.load(RELEASE_0_2 / "autos_policy.pt", "cpu"), "autos_policy", False)


def test_an_extractor_of_the_users_script_of_0_2():
    # The file names `__main__.Squares`, and this program has it from `make_release_files`.
    assert_plays_as_in_0_2(RecurrentPPO.load(RELEASE_0_2 / "own_extractor", device="cpu", allow_code=False), "own_extractor")
    policy = RecurrentActorCriticPolicy.load(RELEASE_0_2 / "own_extractors_policy.pt", "cpu")
    assert_plays_as_in_0_2(policy, "own_extractors_policy", False)


def test_a_run_of_0_2_earns_the_same_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    run = shutil.copytree(RELEASE_0_2 / "runs", tmp_path / "logs") / "ppo_lstm" / "Pendulum-v1_1"
    agent = Agent(RecurrentPPO.load(run / "Pendulum-v1.zip", device="cpu"), run / "Pendulum-v1" / "vecnormalize.pkl")
    env = gym.make("Pendulum-v1")
    obs, total = env.reset(seed=0)[0], 0.0
    for _ in range(200):
        obs, reward, *_ = env.step(agent.act(obs))
        total += reward
    assert total == pytest.approx(json.loads((RELEASE_0_2 / "run.json").read_text())["runs"][0]["returns"][0], abs=0.1)

    assert main(["train", "--resume", str(run), "-n", "128"]) == 0
    assert RecurrentPPO.load(run / "Pendulum-v1.zip").num_timesteps == 128
