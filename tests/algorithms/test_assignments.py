"""What scripts and callbacks set on a model that has been built."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent import buffers as contrib_buffers
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import prune

from sb3_recurrent import RecurrentPPO, RecurrentTRPO
from tests.scripted import EachStep, assert_gae, assert_replays, collected, scripted_envs, small_model, weights


def rate(model):
    return model.policy.optimizer.param_groups[0]["lr"]


def test_an_assigned_schedule_survives_an_assigned_learning_rate_but_not_a_later_one():
    model = small_model()
    model.learning_rate, model.lr_schedule = 1e-3, lambda remaining: 1e-5 + 1e-3 * remaining
    assert rate(model.learn(36)) == pytest.approx(1e-5)
    model.learning_rate = 1e-2
    assert rate(model.learn(36)) == 1e-2


def test_what_a_callback_assigns_takes_effect():
    def change(callback):
        vars(callback.model).update(learning_rate=1e-6, gamma=0.5, gae_lambda=0.6, n_steps=5)

    model = small_model().learn(37, EachStep(change))
    buffer = model.rollout_buffer
    assert (rate(model), buffer.gamma, buffer.gae_lambda, buffer.buffer_size, model.num_timesteps) == (1e-6, 0.5, 0.6, 5, 51)


def test_arguments_assigned_between_calls_take_effect():
    model = small_model().learn(1)
    model.n_steps, model.gamma = 5, 0.0
    buffer = model.learn(1).rollout_buffer
    assert buffer.rewards.shape == (5, 3)
    np.testing.assert_allclose(buffer.returns, buffer.rewards, atol=1e-6)


def test_a_setting_may_be_a_property():
    class Farsighted(RecurrentPPO):
        gamma = property(lambda self: 0.9 if self.num_timesteps else 0.5, lambda self, value: None)

    assert small_model(algorithm=Farsighted).learn(72).rollout_buffer.gamma == 0.9


def test_a_discount_given_to_the_buffer_is_kept():
    model = small_model()
    model.rollout_buffer.gae_lambda = 0.5
    assert model.learn(1).rollout_buffer.gae_lambda == 0.5


def test_another_action_space_is_reported():
    model = small_model(scripted_envs(action_space=spaces.Box(-1, 1, (2,))))
    model.action_space = spaces.Box(-2, 2, (2,))
    with pytest.warns(UserWarning, match="`action_space` was changed"):
        model.learn(1)


def test_weights_that_the_optimizer_does_not_hold_are_reported():
    model = small_model()
    model.policy.load_state_dict(copy.deepcopy(model.policy.state_dict()), assign=True)
    with pytest.warns(UserWarning, match="optimizer does not hold") as caught:
        model.learn(72)
    assert len(caught) == 1


def test_a_head_that_a_callback_replaces_is_reported():
    with pytest.warns(UserWarning, match=r"does not hold `value_net\.weight` and 1 more"):
        small_model().learn(1, EachStep(lambda callback: setattr(callback.model.policy, "value_net", nn.Linear(8, 1))))


@pytest.mark.parametrize("module", [nn.LSTM(3, 8), nn.LSTM(3, 8, 2, batch_first=True), nn.GRU(3, 8)], ids=str)
def test_a_replaced_lstm_acts_and_trains(module):
    model, module = small_model(), copy.deepcopy(module)
    model.policy.lstm_actor = module
    model.policy.optimizer = torch.optim.Adam(model.policy.parameters())
    before = module.weight_hh_l0.clone()
    model.learn(1)
    assert model.policy.lstm_actor is module and not torch.equal(module.weight_hh_l0, before)
    obs = np.ones(3, np.float32)
    np.testing.assert_allclose(model.predict(obs)[1][0][-1], module(torch.tensor(obs)[None])[0].detach(), atol=1e-6)
    assert_replays(model)


def test_the_critic_may_be_switched_to_the_actors_lstm():
    model = small_model()
    model.policy.lstm_critic, model.policy.shared_lstm, model.policy.enable_critic_lstm = None, True, False
    assert model.policy.shared_lstm and len(model.policy.memories) == 1
    assert_gae(collected(model))


@pytest.mark.parametrize("algorithm", [RecurrentPPO, RecurrentTRPO])
def test_a_hook_on_the_lstm_is_honoured_everywhere(algorithm):
    model = small_model(algorithm=algorithm, n_steps=12, batch_size=36)
    model.policy.lstm_actor.register_forward_pre_hook(lambda _, inputs: (0 * inputs[0], inputs[1]))
    before = model.policy.lstm_actor.weight_ih_l0.clone()
    torch.testing.assert_close(
        model.learn(1).policy.lstm_actor.weight_ih_l0, before, atol=1e-3 * (algorithm is RecurrentTRPO), rtol=0
    )
    np.testing.assert_equal(model.predict(np.ones(3))[1], model.predict(-np.ones(3))[1])
    assert_replays(model)


def test_a_pruned_lstm_trains_and_stays_pruned():
    model = small_model()
    lstm = prune.l1_unstructured(model.policy.lstm_actor, "weight_hh_l0", 0.5)
    before = lstm.weight_hh_l0.detach().clone()
    model.learn(1).predict(np.ones(3))
    assert torch.equal(lstm.weight_hh_l0 == 0, before == 0) and not torch.equal(lstm.weight_hh_l0, before)


def test_a_hook_on_the_policy_sees_every_step():
    model, calls = small_model(), []
    model.policy.register_forward_hook(lambda *_: calls.append(1))
    assert_gae(collected(model))
    assert len(calls) == 24
    assert_replays(model)


def test_a_hook_that_kernels_may_skip_is_reported():
    model = small_model(memory="linear")
    model.policy.actor_memory.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="hook on the memory"):
        model.learn(1)


def test_a_global_hook_sees_the_heads_and_the_lstm_in_training():
    model, seen = small_model(), set()
    with every_module.register_module_forward_hook(lambda module, *_: seen.add(module) if module.training else None):
        model.learn(1)
    assert {model.policy.action_net, model.policy.value_net, model.policy.lstm_critic} <= seen


def test_a_backward_pre_hook_runs():
    model = small_model()
    model.policy.value_net.register_full_backward_pre_hook(lambda _, gradients: (0 * gradients[0],))
    before = model.policy.value_net.weight.clone()
    assert torch.equal(model.learn(1).policy.value_net.weight, before)


def test_sb3_contribs_buffer_is_replaced_and_a_subclass_of_it_is_explained():
    model = small_model()
    arguments = (12, model.observation_space, model.action_space, (12, 1, 3, 8), "cpu", 0.95, 0.99, 3)
    model.rollout_buffer = contrib_buffers.RecurrentRolloutBuffer(*arguments)
    assert torch.equal(weights(model.learn(1)), weights(small_model().learn(1)))
    model.rollout_buffer = type("Own", (contrib_buffers.RecurrentRolloutBuffer,), {})(*arguments)
    with pytest.raises(TypeError, match="sb3-contrib's"):
        model.learn(1)


@pytest.mark.parametrize(
    "settings", [{"clip_range": np.inf, "clip_range_vf": np.inf}, {"target_kl": 0}, {"stats_window_size": 0}]
)
def test_arguments_that_sb3_contrib_handles_are_taken(settings):
    options = {"lstm_kwargs": {"device": "cpu", "dtype": torch.float32}, "net_arch": {"pi": [4], "vf": [4], "qf": [4]}}
    model = small_model(policy_kwargs=options, **settings).learn(36.5)
    assert model.num_timesteps == 72 and weights(model).isfinite().all()
