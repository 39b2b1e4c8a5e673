import io
import sys
import types

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_recurrent import RecurrentActorCriticPolicy, RecurrentPPO
from tests.checkpoints.helpers import CHOICE, IMAGE, TORQUE, VECTOR, make_env, make_model, play, saved, with_tensors

SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 8}}
CASES = {
    "separate": (VECTOR, CHOICE, {}),
    "shared": (VECTOR, TORQUE, {"policy_kwargs": {"shared_lstm": True, "enable_critic_lstm": False}}),
    "no critic memory": (VECTOR, CHOICE, {"policy_kwargs": {"enable_critic_lstm": False}}),
    "layers": (VECTOR, spaces.MultiDiscrete([2, 3]), {"policy_kwargs": {"n_lstm_layers": 3}}),
    "gsde": (VECTOR, TORQUE, {"use_sde": True}),
    "rmsprop": (VECTOR, CHOICE, {"policy_kwargs": {"optimizer_class": torch.optim.RMSprop}}),
    "dict": (spaces.Dict(b=VECTOR, a=spaces.Discrete(4), c=IMAGE), TORQUE, {"policy": "MultiInputLstmPolicy"}),
    "shared cnn": (IMAGE, CHOICE, {"policy": "CnnLstmPolicy", "policy_kwargs": SMALL_CNN}),
    "two cnns": (IMAGE, TORQUE, {"policy": "CnnLstmPolicy", "policy_kwargs": SMALL_CNN | {"share_features_extractor": False}}),
}


def trained_peer(case="separate", **kwargs):
    observation_space, action_space, settings = CASES[case]
    peer = make_model(
        make_env(observation_space, action_space), algorithm=sb3_contrib.RecurrentPPO, **settings, **kwargs
    ).learn(16)
    peer.policy.action_net.weight.data *= 30  # A fresh head would hide a wrong state.
    return peer


def assert_same_moments(model, peer):
    """Parameters are paired by their values, which owes nothing to names or positions."""
    for theirs in peer.policy.parameters():
        (ours,) = [parameter for parameter in model.policy.parameters() if torch.equal(parameter, theirs)]
        assert peer.policy.optimizer.state[theirs]
        torch.testing.assert_close(model.policy.optimizer.state[ours], peer.policy.optimizer.state[theirs], rtol=0, atol=0)


def values(model):
    model.observation_space.seed(0)
    obs, _ = model.policy.obs_to_tensor(model.observation_space.sample())
    state = tuple(torch.full(model.policy.lstm_hidden_state_shape, 0.3) for _ in range(2))
    return model.policy.predict_values(obs, state, torch.zeros(1))


@pytest.mark.parametrize("case", CASES)
def test_same_actions_and_states_and_training_goes_on(case):
    peer = trained_peer(case)
    model = RecurrentPPO.load(saved(peer), peer.env, "cpu")
    assert isinstance(model.policy, RecurrentActorCriticPolicy)
    np.testing.assert_allclose(play(model), play(peer), rtol=0, atol=1e-5)
    torch.testing.assert_close(values(model), values(peer), rtol=0, atol=1e-5)
    assert_same_moments(model, peer)
    model.learn(16, reset_num_timesteps=False)
    # Two updates of two epochs of two minibatches.
    assert {float(state["step"]) for state in model.policy.optimizer.state.values()} == {8}
    assert model.num_timesteps == 32


@pytest.mark.parametrize("case", ["separate", "no critic memory", "two cnns"])
@pytest.mark.parametrize("source", [saved, lambda peer: peer.get_parameters()], ids=["file", "dict"])
def test_set_parameters_into_two_parameter_groups(case, source):
    peer = trained_peer(case)
    model = make_model(peer.env, **CASES[case][2], seed=1, critic_learning_rate=1e-3)
    model.set_parameters(source(peer))
    np.testing.assert_allclose(play(model), play(peer), rtol=0, atol=1e-5)
    assert_same_moments(model, peer)
    model.learn(16)
    assert {float(state["step"]) for state in peer.policy.optimizer.state.values()} == {4}


def test_another_kind_of_optimizer_starts_afresh():
    model = make_model()
    with pytest.warns(UserWarning, match="starts afresh"):
        model.set_parameters(saved(trained_peer("rmsprop")))
    assert {float(state["step"]) for state in model.learn(16).policy.optimizer.state.values()} == {4}


def test_old_files_list_a_shared_extractor_once():
    peer = trained_peer("shared cnn")
    weights = {name: weight for name, weight in peer.policy.state_dict().items() if not name.startswith(("pi_", "vf_"))}
    assert_same_moments(RecurrentPPO.load(with_tensors(saved(peer), "policy.pth", weights), device="cpu"), peer)


def test_going_on_without_the_memory_warns_and_resets():
    peer = trained_peer()
    with pytest.warns(UserWarning, match="holds no memory"):
        model = RecurrentPPO.load(saved(peer), peer.env, force_reset=False)
    assert model.learn(16, reset_num_timesteps=False).rollout_buffer.episode_starts[0].all()


def test_a_start_that_sb3_contrib_ignored_stays_ignored_unless_it_is_asked_for():
    peer = make_model(make_env(action_space=spaces.Discrete(3, start=-1)), algorithm=sb3_contrib.RecurrentPPO)
    np.testing.assert_allclose(play(RecurrentPPO.load(saved(peer))), play(peer), rtol=0, atol=1e-5)
    with pytest.raises(ValueError, match=r"counts from 0.*custom_objects=\{'action_space'"):
        RecurrentPPO.load(saved(peer), peer.env)
    shifted = RecurrentPPO.load(saved(peer), peer.env, custom_objects={"action_space": peer.env.action_space})
    assert play(shifted, 1)[0] == play(peer, 1)[0] - 1


def test_the_zoos_schedule_needs_no_zoo(monkeypatch):
    utils = types.ModuleType("rl_zoo3.utils")
    members = {"__module__": "rl_zoo3.utils", "__call__": lambda self, progress: progress * self.initial_value}
    utils.SimpleLinearSchedule = type("SimpleLinearSchedule", (), members)
    schedule = utils.SimpleLinearSchedule()
    schedule.initial_value = 0.3
    monkeypatch.setitem(sys.modules, "rl_zoo3", types.ModuleType("rl_zoo3"))
    monkeypatch.setitem(sys.modules, "rl_zoo3.utils", utils)
    theirs, ours = (
        saved(make_model(algorithm=cls, learning_rate=schedule, clip_range=schedule))
        for cls in (sb3_contrib.RecurrentPPO, RecurrentPPO)
    )
    for name in "rl_zoo3", "rl_zoo3.utils":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError):
        load_from_zip_file(io.BytesIO(theirs.getvalue()))

    converted = RecurrentPPO.load(theirs)
    for model in converted, *(RecurrentPPO.load(stream, allow_code=False) for stream in (ours, saved(converted))):
        assert model.lr_schedule(0.7) == model.clip_range(0.7) == 0.7 * 0.3
    assert load_from_zip_file(saved(converted))[0]["learning_rate"](0.7) == 0.7 * 0.3


def test_the_file_of_a_policy_opens(tmp_path):
    peer = sb3_contrib.RecurrentPPO("MlpLstmPolicy", make_env(VECTOR, TORQUE), n_steps=8, batch_size=8, device="cpu").policy
    peer.save(tmp_path / "policy.pt")
    ours, obs = RecurrentActorCriticPolicy.load(tmp_path / "policy.pt", "cpu"), np.ones(3, np.float32)
    np.testing.assert_allclose(ours.predict(obs, deterministic=True)[0], peer.predict(obs, deterministic=True)[0], atol=1e-6)
