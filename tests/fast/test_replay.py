"""`evaluate_sequences`, `replay_actor` and `replay_critic` against plain torch, in outputs and all gradients."""

import copy
import tracemalloc
from functools import reduce
from unittest.mock import patch

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from sb3_recurrent import DenseExtractor, Memory, RecurrentA2C, RecurrentActorCriticPolicy, RecurrentPPO, RNNStates
from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.memory import MEMORY_KINDS
from tests.fast.networks import LIKE_AUTO, WITH_CHANGE, WITH_HISTORY, linear_layers_in_torch
from tests.precision import assert_as_accurate, doubled, float64_policy
from tests.scripted import ACTION_SPACES, CRITIC_MODES, KINDS, collected, scripted_envs, small_model, weights

WITH_EXTRACTOR = {"features_extractor_class": DenseExtractor, "features_extractor_kwargs": {"features_dim": 5}}


def unsettled_batch(model):
    """A minibatch that starts in mid-episode. Each weight is then moved, so that none is exactly 0 or 1."""
    collected(model).policy.set_training_mode(True)
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return next(model.learner.minibatches(30))


def in_torch(policy, batch):
    """The values, log-probabilities and entropies, by loops over `step` and a call of each module."""
    features = policy.extract_feature_pair(batch.observations)
    outputs = [
        Memory.unroll(memory, policy.memory_input(x, batch), state, batch.lengths)[0]
        for memory, x, state in zip(policy.memories, features, batch.states, strict=False)
    ]
    distribution = policy.action_distribution(outputs[0], batch.fields.get("action_masks"))
    log_prob, entropy = distribution.log_prob(batch.actions), distribution.entropy()
    values = policy._values(policy._critic_input(features[1], lambda: outputs[-1])).flatten()
    return values, log_prob, -log_prob if entropy is None else entropy


def together(policy, batch):
    return tuple(policy.evaluate_sequences(batch))


def apart(policy, batch):
    distribution = policy.replay_actor(batch)
    log_prob, entropy = distribution.log_prob(batch.actions), distribution.entropy()
    return policy.replay_critic(batch), log_prob, -log_prob if entropy is None else entropy


def loss_of(outputs):
    return sum((output * torch.linspace(-1, 2, len(output))).mean() for output in outputs)


def with_gradients(policy, outputs):
    """The outputs, which weights a loss of them reaches, and the gradients."""
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss_of(outputs), trained, allow_unused=True)
    return outputs, torch.tensor([it is not None for it in gradients]), [it for it in gradients if it is not None]


def assert_same_as_torch(model, batch=None, used=slice(None), ways=(together, apart)):
    batch, policy = batch or unsettled_batch(model), model.policy
    fields = dict(zip(batch.fields, doubled(batch.fields.values()), strict=True))
    wide_policy, wide_batch = (
        float64_policy(policy),
        SequenceBatch(fields, RNNStates(*map(doubled, batch.states)), batch.lengths),
    )
    plain = with_gradients(policy, in_torch(policy, batch)[used])
    exact = with_gradients(wide_policy, in_torch(wide_policy, wide_batch)[used])
    for way in ways:
        assert_as_accurate(with_gradients(policy, way(policy, batch)[used]), plain, exact, min_scale=0.3)


def assert_compiled_and_same(model, batch=None, n_layers_in_torch=0):
    """Check a minibatch whole, and then with each lone stack's sequences in two halves."""
    batch = batch or unsettled_batch(model)
    with linear_layers_in_torch() as calls:
        together(model.policy, batch)
    assert len(calls) == n_layers_in_torch
    assert_same_as_torch(model, batch)
    with in_halves():
        assert_same_as_torch(model, batch)


def in_halves():
    return patch("sb3_recurrent.kernels.autograd._WORK_WORTH_HALVING", -1)


@pytest.mark.parametrize("critic", CRITIC_MODES)
@pytest.mark.parametrize("memory", KINDS)
def test_every_memory_and_critic(memory, critic):
    model = small_model(memory=memory, critic=critic, policy_kwargs=WITH_EXTRACTOR | {"n_lstm_layers": 2})
    assert_compiled_and_same(model, n_layers_in_torch=1)


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_no_weights_before_the_heads(critic):
    assert_compiled_and_same(small_model(memory="none", critic=critic))


@pytest.mark.parametrize("name", [*ACTION_SPACES, "mixed"])
def test_every_distribution(name):
    space = ACTION_SPACES.get(name) or spaces.Dict({key: ACTION_SPACES[key] for key in ("box", "discrete")})
    assert_compiled_and_same(small_model(scripted_envs(action_space=space), policy_kwargs={"ortho_init": False}))


@pytest.mark.parametrize("options", [{}, {"squash_output": True, "log_std_init": -2}, {"use_expln": True, "full_std": False}])
def test_state_dependent_noise(options):
    assert_compiled_and_same(
        small_model(scripted_envs(action_space=ACTION_SPACES["box"]), use_sde=True, policy_kwargs=options)
    )


@pytest.mark.parametrize("name", ["discrete", "multi_discrete"])
def test_masks(name):
    model = small_model(scripted_envs(action_space=ACTION_SPACES[name]))
    batch, adapter = unsettled_batch(model), model.policy.action_adapter
    masks = (torch.rand(30, adapter.code_size) < 0.5) | adapter.code(batch.actions).bool()
    assert_compiled_and_same(model, SequenceBatch(batch.fields | {"action_masks": masks}, batch.states, batch.lengths))


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.SiLU, nn.ELU])
@pytest.mark.parametrize("net_arch", [[], {"pi": [33], "vf": [5, 70, 3]}])
def test_heads_keep_their_linear_layers_compiled_whatever_the_activation(net_arch, activation):
    options = {"net_arch": net_arch, "activation_fn": activation}
    assert_compiled_and_same(small_model(policy_kwargs=options, normalize_value=True))


@pytest.mark.parametrize("name", ["discrete", "multi_discrete", "box"])
@pytest.mark.parametrize("options", [{}, {"critic_memory": "separate", "encoder_size": None}, WITH_EXTRACTOR])
def test_autos_network(name, options):
    kwargs = (WITH_CHANGE | {"action_momentum": 0.9} if name == "box" else WITH_HISTORY) | options
    model = small_model(scripted_envs(action_space=ACTION_SPACES[name]), policy_kwargs=kwargs)
    assert_compiled_and_same(model, n_layers_in_torch=int(options is WITH_EXTRACTOR))


@pytest.mark.parametrize("critic", CRITIC_MODES)
def test_a_loss_of_one_output_reaches_only_its_own_weights(critic):
    model = small_model(scripted_envs(action_space=ACTION_SPACES["discrete"]), critic=critic, policy_kwargs=WITH_EXTRACTOR)
    batch = unsettled_batch(model)
    for index in range(3):
        assert_same_as_torch(model, batch, used=slice(index, index + 1), ways=[together])


def test_frozen_and_tied_weights():
    model = small_model()
    policy = model.policy
    policy.mlp_extractor.value_net[0].weight = policy.mlp_extractor.policy_net[0].weight
    policy.action_net.requires_grad_(False)
    frozen = policy.lstm_actor.weight_hh_l0.requires_grad_(False)
    assert_compiled_and_same(model)
    before = frozen.clone()
    assert torch.equal(model.learn(1).policy.lstm_actor.weight_hh_l0, before)


class OwnLstm(MEMORY_KINDS["lstm"]):
    def cell(self, x, state, weights):
        return super().cell(2 * x, state, weights)


class WithSpare(nn.Module):
    def forward(self, x):
        return 2 * x, None


class First(nn.Module):
    def forward(self, pair):
        return pair[0]


def tripled(_, __, output):
    return 3 * output


def appended(*modules):
    return lambda policy: policy.mlp_extractor.policy_net.extend(modules)


CHANGES = {
    "hook on a head": lambda policy: policy.action_net.register_forward_hook(tripled),
    "hook on an activation": lambda policy: policy.mlp_extractor.value_net[1].register_forward_hook(tripled),
    "hook on a sequence of layers": lambda policy: policy.mlp_extractor.policy_net.register_forward_hook(tripled),
    "hook on the values' scale": lambda policy: policy.value_scale.register_forward_hook(tripled),
    "hook on the LSTM": lambda policy: policy.lstm_actor.register_forward_pre_hook(lambda _, given: (3 * given[0], given[1])),
    "weight norm": lambda policy: nn.utils.parametrizations.weight_norm(policy.action_net),
    "weight norm in the LSTM": lambda policy: nn.utils.parametrizations.weight_norm(policy.lstm_actor, "weight_hh_l0"),
    "new data": lambda policy: [setattr(weight, "data", 2 * weight.data) for weight in policy.parameters()],
    "bias that broadcasts": lambda policy: setattr(policy.action_net, "bias", nn.Parameter(torch.zeros(1))),
    "memory": lambda policy: setattr(policy, "critic_memory", OwnLstm(3, 8, 2)),
    "no critic's memory": lambda policy: setattr(policy, "critic_memory", None),
    "one memory twice": lambda policy: setattr(policy, "critic_memory", policy.actor_memory),
    "activation in place": appended(nn.Linear(8, 8), nn.ELU(inplace=True), nn.Linear(8, 8)),
    "normalisation": appended(nn.LayerNorm(8), nn.Tanh(), nn.LayerNorm(8, bias=False), nn.BatchNorm1d(8)),
    "groups": appended(nn.Unflatten(1, (2, 4)), nn.Linear(4, 4), nn.SiLU(), nn.Flatten()),
    "a pair between two modules": appended(WithSpare(), First()),
    "one layer twice": appended(*[nn.Linear(8, 8), nn.Tanh()] * 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:The policy's optimizer does not hold")
def test_a_change_after_a_first_replay_counts(change):
    model = small_model(policy_kwargs={"n_lstm_layers": 2}, normalize_value=True)
    batch = unsettled_batch(model)
    together(model.policy, batch)
    CHANGES[change](model.policy)
    assert_same_as_torch(model, batch)
    batch = next(collected(model).learner.minibatches(30))
    values, log_prob, _ = together(model.policy.eval(), batch)
    torch.testing.assert_close((values, log_prob), (batch.old_values, batch.old_log_prob))
    torch.testing.assert_close(*(it.predict(np.ones((2, 3)), deterministic=True) for it in (model, model.policy)))


def test_a_module_that_works_in_place_does_not_spoil_the_gradient_of_the_layer_before_it():
    class Doubled(nn.Module):
        def forward(self, x):
            return x.mul_(2) if self.is_in_place else 2 * x

    model, results = small_model(), []
    batch = unsettled_batch(model)
    model.policy.mlp_extractor.policy_net.append(Doubled())
    for is_in_place in False, True:
        model.policy.mlp_extractor.policy_net[-1].is_in_place = is_in_place
        results.append(with_gradients(model.policy, together(model.policy, batch)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kwargs", [{}, LIKE_AUTO | {"action_momentum": 0.9}])
def test_gradients_reach_observations_actions_and_states(kwargs):
    model = small_model(scripted_envs(action_space=ACTION_SPACES["box"]), policy_kwargs=kwargs)
    batch = unsettled_batch(model)
    for field in batch.observations, batch.actions, batch.states.pi[0]:
        field.requires_grad_()
        torch.testing.assert_close(
            *(torch.autograd.grad(loss_of(way(model.policy, batch)), field) for way in (together, in_torch))
        )
        field.requires_grad_(False)


def test_an_override_counts_though_one_of_torchs_decorators_wraps_it():
    class Own(RecurrentActorCriticPolicy):
        @torch.autocast("cpu", enabled=False)
        def action_distribution(self, memory_output, masks):
            return super().action_distribution(3 * memory_output, masks)

    assert_same_as_torch(small_model(policy=Own))


def test_a_memorys_own_unroll_many_is_called():
    class Own(MEMORY_KINDS["gru"]):
        unroll_many = classmethod(lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        small_model(memory=Own).learn(1)


def test_a_weight_to_which_its_module_assigns_new_data_learns_as_one_that_is_changed_in_place():
    def assign(module, _):
        module.weight.data = module.weight.data.clamp(-1, 1)

    def change(module, _):
        module.weight.data.clamp_(-1, 1)

    models = collected(small_model()), collected(small_model())
    for model, constrain in zip(models, (assign, change), strict=True):
        model.policy.action_net.register_forward_pre_hook(constrain)
        model.train()
    assert torch.equal(*map(weights, models))


def test_dropout_in_a_head_acts_in_training_alone():
    model = small_model(scripted_envs(action_space=ACTION_SPACES["box"]))
    model.policy.mlp_extractor.policy_net.insert(2, nn.Dropout(0.5))
    policy, batch, results = model.policy, unsettled_batch(model), []
    for way in together, in_torch:
        torch.manual_seed(0)
        results.append(with_gradients(policy, way(policy, batch)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    np.testing.assert_equal(*(model.predict(np.ones(3), deterministic=True) for _ in range(2)))


def test_dropout_between_a_memorys_layers_acts_in_training_alone():
    model = small_model(policy_kwargs={"n_lstm_layers": 2, "lstm_kwargs": {"dropout": 0.5}})
    batch = unsettled_batch(model)
    for is_training in False, True, False:
        model.policy.set_training_mode(is_training)
        assert torch.equal(*(together(model.policy, batch)[0] for _ in range(2))) != is_training


METHODS = ["learner.value_loss", "learner.step", "policy.evaluate_sequences", "policy.action_distribution", "policy._values"]
METHODS += ["policy.mlp_extractor.forward_critic", "policy.value_net.forward", "policy.action_adapter.distribution"]


@pytest.mark.parametrize("is_on_class", [False, True])
@pytest.mark.parametrize("path", METHODS)
def test_a_replaced_method_is_called(path, is_on_class, monkeypatch):
    model = small_model().learn(1)
    *owners, name = path.split(".")
    owner = reduce(getattr, owners, model)
    monkeypatch.setattr(type(owner) if is_on_class else owner, name, lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.update()


@pytest.mark.parametrize("memory", ["lstm", "gru", "ln_lstm", "linear", "transformer", "sums"])
def test_gradients_add_up_over_two_backward_passes(memory):
    model = small_model(memory=memory)
    policy, batch = model.policy, unsettled_batch(model)
    expected = with_gradients(policy, together(policy, batch))[-1]
    loss = loss_of(together(policy, batch))
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close([weight.grad / 2 for weight in policy.parameters()], expected)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_without_gradients_does_not_spoil_the_next(mode):
    model = small_model(policy_kwargs=LIKE_AUTO)
    batch = unsettled_batch(model)
    with mode():
        assert not any(output.requires_grad for output in together(model.policy, batch))
    assert_same_as_torch(model, batch)


def test_a_second_derivative_is_refused_with_the_way_to_get_one():
    model = small_model()
    policy, batch = model.policy, unsettled_batch(model)
    for output in together(policy, batch):
        with pytest.raises(RuntimeError, match="twice_differentiable=True"):
            torch.autograd.grad(output.sum(), list(policy.parameters()), create_graph=True, allow_unused=True)


@pytest.mark.parametrize("is_weight", [True, False])
def test_a_weight_or_an_input_that_is_changed_before_the_backward_pass_is_refused(is_weight):
    model = small_model(scripted_envs(action_space=ACTION_SPACES["discrete"]))
    batch = unsettled_batch(model)
    loss = loss_of(together(model.policy, batch))
    nn.init.zeros_(model.policy.action_net.weight if is_weight else batch.actions)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_backward_pass_frees_the_activations_though_the_loss_is_kept():
    model = small_model(net_arch=[4096], critic="shared")
    policy, batch, layer_size = model.policy, unsettled_batch(model), 30 * 4096 * 4
    together(policy, batch)
    tracemalloc.start()
    try:
        loss = loss_of(together(policy, batch))
        before = tracemalloc.get_traced_memory()[0]
        loss.backward()
        policy.zero_grad()
        assert before > 2 * layer_size > 10 * tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_copy_replays_with_its_own_weights():
    model = small_model()
    batch = unsettled_batch(model)
    together(model.policy, batch)
    model.policy, original = copy.deepcopy(model.policy), model.policy
    nn.init.zeros_(original.value_net.weight)
    assert_compiled_and_same(model, batch)


def test_weights_without_an_address_may_lie_unused():
    model = small_model()
    batch = unsettled_batch(model)
    model.policy.lazy, model.policy.sparse = nn.LazyLinear(2), nn.Parameter(torch.eye(2).to_sparse())
    with linear_layers_in_torch() as calls:
        together(model.policy, batch)
    assert not calls


def test_an_empty_sequence_is_refused():
    model = small_model(memory="transformer")
    batch = unsettled_batch(model)
    batch.lengths[:2] = 0, batch.lengths[:2].sum()
    with pytest.raises(ValueError, match="must be positive"):
        together(model.policy, batch)


@pytest.mark.parametrize("action", [-1, 3])
def test_an_action_outside_the_options_is_refused(action):
    model = small_model(scripted_envs(action_space=spaces.Discrete(3)))
    batch = unsettled_batch(model)
    batch.actions[7] = action
    with pytest.raises(ValueError, match="not among the options"):
        together(model.policy, batch)


@pytest.mark.parametrize("critic", ["shared", "separate"])
def test_two_threads_give_what_torch_does(critic, set_threads):
    set_threads(2)
    with patch("sb3_recurrent.kernels.autograd.WORK_WORTH_A_THREAD", -1):
        assert_compiled_and_same(small_model(policy_kwargs=LIKE_AUTO | {"critic_memory": critic}))


@pytest.mark.parametrize("algorithm", [RecurrentPPO, RecurrentA2C])
def test_an_elu_leaves_the_other_layers_compiled_in_learning_and_predicting(algorithm):
    model = small_model(algorithm=algorithm, policy_kwargs={"activation_fn": nn.ELU})
    with linear_layers_in_torch() as calls:
        action, _ = model.learn(1).predict(np.ones(3), deterministic=True)
    assert not calls
    assert action == model.policy.predict(np.ones(3), deterministic=True)[0]


def test_a_term_that_is_added_to_ppos_loss_takes_effect(monkeypatch):
    model = small_model(policy_kwargs={"optimizer_class": torch.optim.SGD}, learning_rate=0.01, max_grad_norm=1e6)
    bias = model.policy.action_net.bias
    monkeypatch.setattr("sb3_recurrent.algorithms.ppo.clipped_surrogate", lambda *_: bias.sum())
    # Two epochs of five minibatches each raise the bias by the learning rate.
    torch.testing.assert_close(model.learn(1).policy.action_net.bias.detach(), torch.full((3,), 0.1))


def test_an_optimizer_that_replaces_the_weights_storage():
    class Replacing(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data = weight.data - self.param_groups[0]["lr"] * weight.grad

    kinds = Replacing, torch.optim.SGD
    models = [small_model(policy_kwargs={"optimizer_class": kind}, learning_rate=0.1).learn(1) for kind in kinds]
    torch.testing.assert_close(*map(weights, models), atol=1e-5, rtol=0)
