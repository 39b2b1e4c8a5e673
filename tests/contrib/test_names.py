"""An LSTM's weights are listed under sb3-contrib's names, and load under those or the module's own path."""

import re

import numpy as np
import pytest
import sb3_contrib
import torch
from torch import nn

from tests.scripted import small_model, weights


@pytest.mark.parametrize("options", [{}, {"enable_critic_lstm": False}, {"n_lstm_layers": 2}])
def test_the_state_dict_loads_in_sb3_contribs_policy(options):
    ours = small_model(policy_kwargs=options).policy
    peer = small_model(policy_kwargs=options, algorithm=sb3_contrib.RecurrentPPO, seed=1).policy
    peer.load_state_dict(ours.state_dict())
    assert dict(ours.named_parameters()).keys() == dict(peer.named_parameters()).keys()
    np.testing.assert_allclose(ours.predict(np.ones(3))[1], peer.predict(np.ones(3))[1], atol=1e-6)


def test_freezing_by_a_regular_expression_freezes_the_lstm_alone():
    model = small_model()
    for name, weight in model.policy.named_parameters():
        weight.requires_grad_(not re.match(r"lstm_actor\.", name))
    actor, critic = model.policy.actor_memory.rnn.weight_hh_l0, model.policy.critic_memory.rnn.weight_hh_l0
    before = actor.clone(), critic.clone()
    model.learn(1)
    assert torch.equal(actor, before[0]) and not torch.equal(critic, before[1])


@pytest.mark.parametrize(("memory", "path"), [("lstm", "lstm_actor"), ("gru", "actor_memory.rnn")])
def test_every_listed_name_leads_to_its_weight(memory, path):
    policy = small_model(memory=memory).policy
    assert dict(policy.named_modules())[path] is policy.actor_memory.rnn
    for name, weight in policy.named_parameters():
        assert policy.get_parameter(name) is weight is policy.state_dict(keep_vars=True)[name]


@pytest.mark.parametrize("prefix", ["lstm_actor", "actor_memory.rnn"])
@pytest.mark.parametrize("by_model", [True, False])
def test_an_entry_may_be_replaced_under_either_key(prefix, by_model):
    source, target = small_model(), small_model(seed=1)
    state_dict = source.policy.state_dict() | {f"{prefix}.weight_ih_l0": torch.ones(32, 3)}
    target.set_parameters({"policy": state_dict}, False) if by_model else target.policy.load_state_dict(state_dict)
    assert (target.policy.lstm_actor.weight_ih_l0 == 1).all()
    assert torch.equal(target.policy.lstm_actor.weight_hh_l0, source.policy.lstm_actor.weight_hh_l0)


def test_optimizer_state_under_the_modules_own_path_finds_its_weight():
    source, target = small_model().learn(1), small_model(seed=1)
    parameters = source.get_parameters()
    (group,) = parameters["policy.optimizer"]["param_groups"]
    group["param_names"] = [name.replace("lstm_actor", "actor_memory.rnn") for name in group["param_names"]]
    target.set_parameters(parameters)
    moments = (it.policy.optimizer.state[it.policy.lstm_actor.weight_hh_l0]["exp_avg"] for it in (source, target))
    assert torch.equal(*moments)


def test_a_policy_inside_another_module_is_copied():
    source, target = small_model(), small_model(seed=1)
    outer = nn.ModuleDict({"agent": source.policy})
    assert "agent.lstm_actor.bias_ih_l0" in outer.state_dict().keys() & dict(outer.named_parameters()).keys()
    nn.ModuleDict({"agent": target.policy}).load_state_dict(outer.state_dict())
    assert torch.equal(weights(source), weights(target))
