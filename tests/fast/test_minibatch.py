"""The compiled minibatch against PPO's loss in torch, in every logged term and every gradient."""

import copy
import math
from functools import reduce
from unittest.mock import patch

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_recurrent.fast.minibatch import CompiledLoss, fastest_loss
from torch import nn

from sb3_recurrent import DenseExtractor, RecurrentPPO, RNNStates
from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.fast import minibatch
from sb3_recurrent.memory import MEMORY_KINDS
from tests.precision import assert_as_accurate, doubled, float64_policy
from tests.scripted import ACTION_SPACES, CRITIC_MODES, KINDS, collected, scripted_envs, small_model, weights

SETTINGS = (0.2, None, 0.1, 0.7)


def loss_of(model, settings=SETTINGS):
    return fastest_loss(model._ppo_loss, model.policy, model.learner, settings)


def terms_and_gradients(policy, terms):
    policy.zero_grad()
    terms[0].backward()
    return [term.detach() for term in terms], [weight.grad for weight in policy.parameters() if weight.requires_grad]


def after_an_update(model):
    """A rollout, and weights so far from those that collected it that some steps are clipped."""
    collected(model).learner._prepare_update()
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return next(model.learner.minibatches(30))


def assert_same_as_torch(model, settings=SETTINGS, batch=None):
    batch = batch or after_an_update(model)
    advantages, policy = model.learner.normalized(batch.advantages), model.policy
    compiled = loss_of(model, settings)(batch, advantages)
    assert isinstance(compiled[0], CompiledLoss)
    fast = terms_and_gradients(policy, compiled)
    plain = terms_and_gradients(policy, model._ppo_loss(batch, advantages, settings))

    fields = dict(zip(batch.fields, doubled(batch.fields.values()), strict=True))
    wide = SequenceBatch(fields, RNNStates(*map(doubled, batch.states)), batch.lengths)
    with patch.object(model, "policy", float64_policy(policy)):
        exact = terms_and_gradients(model.policy, model._ppo_loss(wide, advantages.double(), settings))
    assert_as_accurate(fast, plain, exact, min_scale=0.3)
    return plain[0]


@pytest.fixture(params=["whole", "halves"])
def each_split(request, monkeypatch):
    if request.param == "halves":
        monkeypatch.setattr(minibatch, "_PRODUCTS_WORTH_HALVING", -1)


@pytest.mark.parametrize("critic", CRITIC_MODES)
@pytest.mark.parametrize("memory", KINDS)
def test_every_memory_and_critic(memory, critic, each_split):
    options = {"features_extractor_class": DenseExtractor, "features_extractor_kwargs": {"features_dim": 5}}
    assert_same_as_torch(small_model(memory=memory, critic=critic, policy_kwargs=options | {"n_lstm_layers": 2}))


def test_no_weights_before_the_heads():
    assert_same_as_torch(small_model(memory="none", critic="shared"))


@pytest.mark.parametrize("name", ["discrete", "multi_discrete", "box", "box_grid", "box_scalar"])
def test_every_distribution_with_steps_clipped_and_not(name):
    model = small_model(scripted_envs(action_space=ACTION_SPACES[name]), policy_kwargs={"ortho_init": False})
    log_ratio = assert_same_as_torch(model, (0.05, 0.1, 0.1, 0.7))[-1]
    assert 0 < (log_ratio.expm1().abs() > 0.05).float().mean() < 1


def test_state_dependent_noise():
    assert_same_as_torch(small_model(scripted_envs(action_space=ACTION_SPACES["box"]), use_sde=True), (math.inf, None, 0.1, 1))


@pytest.mark.parametrize("name", ["discrete", "multi_discrete"])
def test_masks(name):
    model = small_model(scripted_envs(action_space=ACTION_SPACES[name]))
    batch, adapter = after_an_update(model), model.policy.action_adapter
    masks = (torch.rand(30, adapter.code_size) < 0.5) | adapter.code(batch.actions).bool()
    assert_same_as_torch(model, batch=SequenceBatch(batch.fields | {"action_masks": masks}, batch.states, batch.lengths))


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.SiLU])
@pytest.mark.parametrize("net_arch", [[], {"pi": [33], "vf": [5, 70, 3]}])
def test_heads(net_arch, activation):
    assert_same_as_torch(small_model(policy_kwargs={"net_arch": net_arch, "activation_fn": activation}, normalize_value=True))


@pytest.mark.parametrize("name", ["discrete", "box"])
@pytest.mark.parametrize(
    "options", [{}, {"critic_memory": "separate", "encoder_size": None}, {"features_extractor_class": DenseExtractor}]
)
@pytest.mark.filterwarnings("ignore:`predict_reward` has no effect")
def test_auto(name, options, each_split):
    options = options | {"predict_reward": True, "memory_kwargs": {"hidden_size": 12, "window": 5}}
    model = RecurrentPPO.auto(
        scripted_envs(action_space=ACTION_SPACES[name]), n_steps=12, seed=0, device="cpu", policy_kwargs=options
    )
    batch = after_an_update(model)
    batch.rewards[:2] = torch.tensor([-300, 300]) * batch.rewards.std()  # Where Huber's loss is straight.
    assert_same_as_torch(model, batch=batch)
    compiled, plain, _ = model.learner._auxiliary_losses
    assert compiled.item() == pytest.approx(plain.item(), rel=1e-5)


def test_frozen_and_tied_weights():
    model = small_model()
    policy = model.policy
    policy.mlp_extractor.value_net[0].weight = policy.mlp_extractor.policy_net[0].weight
    frozen = policy.lstm_actor.weight_hh_l0.requires_grad_(False)
    assert_same_as_torch(model)
    before = frozen.clone()
    assert torch.equal(model.learn(1).policy.lstm_actor.weight_hh_l0, before)


class OwnLstm(MEMORY_KINDS["lstm"]):
    def cell(self, x, state, weights):
        return super().cell(2 * x, state, weights)


CHANGES = {
    "hook on a head": lambda model: model.policy.value_net.register_forward_hook(lambda *_: None),
    "hook on a sequence of layers": lambda model: model.policy.mlp_extractor.policy_net.register_forward_hook(lambda *_: None),
    "hook on the LSTM": lambda model: model.policy.lstm_actor.register_forward_hook(lambda *_: None),
    "hook on a gradient": lambda model: model.policy.lstm_critic.bias_hh_l0.register_hook(torch.zeros_like),
    "hook after a gradient": lambda model: model.policy.action_net.bias.register_post_accumulate_grad_hook(lambda _: None),
    "weight norm": lambda model: nn.utils.parametrizations.weight_norm(model.policy.action_net),
    "activation": lambda model: model.policy.mlp_extractor.policy_net.append(nn.GELU()),
    "memory": lambda model: setattr(model.policy, "critic_memory", OwnLstm(3, 8, 2)),
    "dropout": lambda model: setattr(model.policy.lstm_actor, "dropout", 0.5),
    "bias that broadcasts": lambda model: setattr(model.policy.action_net, "bias", nn.Parameter(torch.zeros(1))),
    "value loss": lambda model: setattr(model.learner, "value_loss", nn.functional.l1_loss),
    "hook on the values' scale": lambda model: model.policy.value_scale.register_forward_hook(lambda *_: None),
    "scripted head": lambda model: setattr(model.policy, "value_net", torch.jit.script(model.policy.value_net)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_anything_custom_is_left_to_torch(change):
    model = small_model(policy_kwargs={"n_lstm_layers": 2}, normalize_value=True)
    batch = after_an_update(model)
    assert isinstance(loss_of(model)(batch, batch.advantages)[0], CompiledLoss)
    CHANGES[change](model)
    assert loss_of(model)(batch, batch.advantages)[0].grad_fn


METHODS = ["_ppo_loss", "learner.value_loss", "learner.step", "policy.evaluate_sequences", "policy.action_distribution"]
METHODS += ["policy._values", "policy.mlp_extractor.forward_critic", "policy.value_net.forward"]
METHODS += ["policy.action_adapter.distribution"]


@pytest.mark.parametrize("is_on_class", [False, True])
@pytest.mark.parametrize("path", METHODS)
def test_a_replaced_method_is_called(path, is_on_class, monkeypatch):
    model = collected(small_model(), 1)
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, model)
    monkeypatch.setattr(type(owner) if is_on_class else owner, name, lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.update()


def test_a_critic_whose_memory_is_taken_away_trains_the_actors():
    model = small_model()
    model.policy.critic_memory = None
    assert_same_as_torch(model)


def test_weights_without_an_address_may_lie_unused():
    model = small_model()
    batch = after_an_update(model)
    model.policy.lazy, model.policy.sparse = nn.LazyLinear(2), nn.Parameter(torch.eye(2).to_sparse())
    assert isinstance(loss_of(model)(batch, batch.advantages)[0], CompiledLoss)


def test_fields_that_a_buffer_has_edited_are_read_as_torch_reads_them():
    model = small_model(scripted_envs(action_space=ACTION_SPACES["box"]))
    batch = after_an_update(model)
    batch = SequenceBatch(batch.fields | {"actions": batch.actions.double()}, batch.states, batch.lengths)
    batch.fields["returns"] = 5 * batch.returns  # The attribute stays.
    compiled, plain = loss_of(model)(batch, batch.advantages), model._ppo_loss(batch, batch.advantages, SETTINGS)
    assert compiled[0].value.item() == pytest.approx(plain[0].item(), rel=1e-4)


def test_an_empty_sequence_is_refused():
    model = small_model(memory="transformer")
    batch = after_an_update(model)
    batch.lengths[:2] = 0, batch.lengths[:2].sum()
    with pytest.raises(ValueError, match="must be positive"):
        loss_of(model)(batch, batch.advantages)


def test_an_optimizer_that_replaces_the_weights_storage():
    class Replacing(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data = weight.data - self.param_groups[0]["lr"] * weight.grad

    kinds = Replacing, torch.optim.SGD
    models = [small_model(policy_kwargs={"optimizer_class": kind}, learning_rate=0.1).learn(1) for kind in kinds]
    torch.testing.assert_close(*map(weights, models), atol=1e-5, rtol=0)


@pytest.mark.parametrize("action", [-1, 3])
def test_an_action_outside_the_options_is_refused(action):
    model = small_model(scripted_envs(action_space=spaces.Discrete(3)))
    batch = after_an_update(model)
    batch.actions[7] = action
    with pytest.raises(ValueError, match="not among the options"):
        loss_of(model)(batch, batch.advantages)


@pytest.mark.filterwarnings("ignore:`predict_reward` has no effect")
def test_one_thread_and_two_give_the_same_bits(set_threads, each_split):
    model = RecurrentPPO.auto(scripted_envs(), n_steps=12, seed=0, device="cpu")
    batch, results = after_an_update(model), []
    for n_threads in 1, 2:
        set_threads(n_threads)
        results.append(copy.deepcopy(terms_and_gradients(model.policy, loss_of(model)(batch, batch.advantages))[1]))
    assert all(map(np.array_equal, *results))
