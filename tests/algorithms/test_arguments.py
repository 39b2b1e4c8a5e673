import inspect

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_recurrent import RecurrentA2C, RecurrentActorCriticPolicy, RecurrentPPO, RecurrentTRPO
from tests.scripted import OBSERVATION_SPACES, Scripted, small_model, weights

BAD_ARGUMENTS = [
    ("batch_size", 0),
    ("n_epochs", 0),
    ("n_steps", 12.5),
    ("n_steps", None),
    ("n_steps", True),
    ("gamma", 1.5),
    ("gae_lambda", -0.1),
    ("gamma", np.nan),
    ("learning_rate", -1e-3),
    ("learning_rate", "fast"),
    ("clip_range", -0.2),
    ("clip_range_vf", 0),
    ("vf_coef", lambda _: 0.5),
    ("max_grad_norm", 0),
    ("target_kl", -1),
    ("sequence_length", 0),
    ("normalize_advantage", "maybe"),
    ("stats_window_size", -1),
    ("seed", -1),
    ("rollout_buffer_class", RolloutBuffer),
    ("action_std", 0.5),
    ("use_sde", True),
    ("tensorboard_log", True),
]


@pytest.mark.parametrize(("name", "value"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named_at_construction(name, value):
    with pytest.raises((ValueError, TypeError), match=f"`{name}"):
        small_model(**{name: value})


@pytest.mark.parametrize("algorithm", [RecurrentPPO, RecurrentA2C, RecurrentTRPO])
def test_every_argument_reaches_the_model(algorithm):
    names = inspect.signature(algorithm).parameters.keys() - {"policy", "env", "device", "verbose", "_init_setup_model"}
    given = {name: object() for name in names}
    model = algorithm("MlpLstmPolicy", None, device="meta", verbose=-1, _init_setup_model=False, **given)
    assert {name: getattr(model, name.replace("stats_", "_stats_")) for name in names} == given
    assert (model.device.type, model.verbose, hasattr(model, "policy")) == ("meta", -1, False)


def test_numbers_as_yaml_writes_them_give_the_same_run():
    clean = small_model(n_steps=12, learning_rate=3e-4, batch_size=10, normalize_advantage=False, gamma=0.9).learn(50)
    typed = small_model(n_steps=12.0, learning_rate="3e-4", batch_size="1e1", normalize_advantage="False", gamma="0.9").learn(
        "5e1"
    )
    assert torch.equal(weights(clean), weights(typed))


@pytest.mark.parametrize(
    ("policy_kwargs", "message"),
    [
        ({"lstm_kwargs": {"bidirectional": True}}, "`bidirectional`: an agent cannot read its future"),
        ({"lstm_kwargs": {"batch_first": True}}, "`batch_first`"),
        ({"lstm_kwargs": {"proj_size": 4}}, "`proj_size`"),
        ({"memory": "gur"}, "'lstm'.*Did you mean `gru`"),
        ({"memory": nn.LSTM}, "subclass of `Memory`"),
        ({"memory_kwargs": {"hiden_size": 4}}, "Did you mean `hidden_size`"),
        ({"memory_kwargs": {"init": "slow"}}, "'long', 'torch'"),
        ({"lstm_hiden_size": 4}, "Did you mean `lstm_hidden_size`"),
        ({"lstm_hidden_size": 0}, "`lstm_hidden_size` must be at least 1"),
        ({"lstm_hidden_size": 4, "memory_kwargs": {"hidden_size": 8}}, "disagrees"),
        ({"shared_lstm": True, "enable_critic_lstm": True}, "disagree"),
        ({"shared_lstm": True, "critic_memory": "separate"}, "disagree"),
        ({"enable_critic_lstm": False, "critic_memory": "separate"}, "disagree"),
        ({"shared_lstm": True, "share_features_extractor": False}, "share_features_extractor"),
        ({"squash_output": True}, "use_sde=True"),
        ({"net_arch": {"pi": [8], "value": [8]}}, "`net_arch` key `value`"),
        ({"activation_fn": nn.ReLU()}, "`activation_fn` must be a class"),
        ({"use_sde": True}, "Move it out of `policy_kwargs`"),
        ({"lstm_hidden_size": 10**6}, r"would need [\d,.]+ GiB"),
        ({"net_arch": [10**6, 10**6]}, r"would need [\d,.]+ GiB"),
        ("dict(lstm_hidden_size=8)", "`policy_kwargs` must be a dict"),
    ],
)
def test_bad_policy_kwargs_are_explained(policy_kwargs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RecurrentPPO("MlpLstmPolicy", Scripted(), policy_kwargs=policy_kwargs)


@pytest.mark.parametrize(
    ("policy", "env", "message"),
    [
        ("MlpLstmPolicy", Scripted(observation_space=OBSERVATION_SPACES["dict"]), "need `MultiInputLstmPolicy`"),
        ("MlpPolicy", Scripted(observation_space=OBSERVATION_SPACES["dict"]), "need `MultiInputLstmPolicy`"),
        ("MultiInputLstmPolicy", Scripted(), "use `MlpLstmPolicy`"),
        ("CnnLstmPolicy", Scripted(), "needs uint8 images"),
        ("CnnLstmPolicy", Scripted(observation_space=spaces.Box(0, 255, (7, 7, 3), np.uint8)), "at least 36 pixels"),
        ("MlpLSTMPolicy", Scripted(), "'CnnLstmPolicy'.*Did you mean `MlpLstmPolicy`"),
        (ActorCriticPolicy, Scripted(), "subclass of `sb3_recurrent.RecurrentActorCriticPolicy`"),
        ("MlpLstmPolicy", Scripted(action_space=spaces.Text(5)), "not supported"),
        ("MlpLstmPolicy", Scripted(observation_space=spaces.Text(5)), "not supported"),
        ("MlpLstmPolicy", Scripted, "must be a Gymnasium environment.*make_vec_env"),
        ("MlpLstmPolicy", None, r"RecurrentPPO\.load"),
    ],
)
def test_a_policy_or_environment_that_does_not_fit_is_explained(policy, env, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RecurrentPPO(policy, env)


def test_a_rollout_that_cannot_fit_is_refused_with_its_size():
    # Each step: 3 floats observed, one int64 action, 6 scalars and 4 states of 256 floats, 4,140 bytes in all.
    with pytest.raises(ValueError, match=r"n_steps=10,000,000,000 in 1 environment\(s\) would need 38,556\.8 GiB"):
        RecurrentPPO("MlpLstmPolicy", Scripted(), n_steps=1e10, device="cpu")


def test_a_schedule_that_turns_bad_is_named():
    with pytest.raises(ValueError, match="`learning_rate` must be at least 0"):
        small_model(learning_rate=lambda left: left - 0.5).learn(200)
    with pytest.raises(ValueError, match="`clip_range` must be at least 0"):
        small_model(clip_range=lambda left: left - 0.5).learn(200)


def test_the_users_policy_kwargs_are_left_as_they_were():
    policy_kwargs = {"features_extractor_kwargs": {}, "normalize_images": False, "lstm_kwargs": {"batch_first": False}}
    env = Scripted(observation_space=spaces.Box(0, 1, (1, 36, 36)))
    RecurrentPPO("CnnLstmPolicy", env, policy_kwargs=policy_kwargs, normalize_value=True)
    assert policy_kwargs == {"features_extractor_kwargs": {}, "normalize_images": False, "lstm_kwargs": {"batch_first": False}}


@pytest.mark.parametrize(
    ("n_steps", "batch_size", "given", "expected"),
    [(8, 64, {}, 32), (100, 200, {}, 100), (100, 50, {}, 50), (4096, 4096, {}, 2048), (8, 8, {"time_scale": 500}, 500)],
)
def test_the_memorys_time_scale_follows_the_rollout_and_minibatch_unless_it_is_given(n_steps, batch_size, given, expected):
    options = {"memory_kwargs": {"hidden_size": 8} | given}
    model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_steps=n_steps, batch_size=batch_size, policy_kwargs=options)
    assert [memory.time_scale for memory in model.policy.memories] == [expected, expected]
    assert model.policy_kwargs == {"memory_kwargs": {"hidden_size": 8} | given}


def test_a_policy_class_that_lists_its_arguments_is_given_no_others():
    class Fixed:
        def __init__(self, observation_space, action_space, lr_schedule, use_sde=False):
            super().__init__(observation_space, action_space, lr_schedule, use_sde=use_sde, lstm_hidden_size=8)

    class Forwarding(Fixed, RecurrentActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    assert RecurrentPPO(Forwarding, "CartPole-v1").policy.actor_memory.time_scale == 2048


def test_learning_rates_assigned_between_calls_take_effect():
    model = small_model().learn(1)
    model.learning_rate, model.critic_learning_rate = 1e-6, 0.1
    assert [group["lr"] for group in model.learn(1).policy.optimizer.param_groups] == [1e-6, 0.1]
    model.lr_schedule = lambda _: 0.5
    assert model.learn(1).policy.optimizer.param_groups[0]["lr"] == 0.5
