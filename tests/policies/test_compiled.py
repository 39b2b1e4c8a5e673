"""The compiled heads and collection step against the torch modules that they stand in for."""

import numpy as np
import pytest
import torch
from torch import nn

from sb3_recurrent.policies.compiled_act import fastest_act
from tests.scripted import ACTION_SPACES, CRITIC_MODES, KINDS, EachStep, scripted_envs, sharpened, small_model


def assert_acts_alike(model, n_envs):
    policy, act = model.policy, fastest_act(model.policy)
    assert act != policy.act
    states = policy.initial_states(n_envs)
    with torch.no_grad():
        for seed in range(4):
            obs = torch.randn(n_envs, 3)
            fast, plain = (
                f(obs, states, None, policy.draw_noise(n_envs, torch.Generator().manual_seed(seed))) for f in (act, policy.act)
            )
            torch.testing.assert_close(fast, plain, atol=1e-5, rtol=1e-5)
            states = plain.states


@pytest.mark.parametrize("n_envs", [1, 3, 37])
@pytest.mark.parametrize(("actions", "use_sde"), [*((name, False) for name in ACTION_SPACES), ("box", True)])
def test_the_compiled_step_samples_what_torch_does(actions, use_sde, n_envs):
    options = {"memory_kwargs": {"hidden_size": 35, "n_layers": 2}, "net_arch": {"pi": [33, 5], "vf": []}}
    assert_acts_alike(
        sharpened(small_model(scripted_envs(action_space=ACTION_SPACES[actions]), policy_kwargs=options, use_sde=use_sde)),
        n_envs,
    )


@pytest.mark.parametrize("critic", CRITIC_MODES)
@pytest.mark.parametrize("memory", KINDS)
def test_the_compiled_step_with_every_memory(memory, critic):
    assert_acts_alike(sharpened(small_model(memory=memory, critic=critic, normalize_value=True).learn(1)), 5)


@pytest.mark.parametrize("n_rows", [1, 7, 700])
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("net_arch", [[], [64, 64], {"pi": [33], "vf": [5, 70, 3]}])
def test_compiled_heads_give_torchs_outputs_and_gradients(net_arch, activation, n_rows):
    policy = small_model(policy_kwargs={"net_arch": net_arch, "activation_fn": activation, "ortho_init": False}).policy
    inputs = [torch.randn(n_rows, 8, requires_grad=True) for _ in range(2)]
    latent = policy.mlp_extractor.forward_actor(inputs[0])
    plain = policy.action_net(latent), policy.value_net(policy.mlp_extractor.forward_critic(inputs[1])), latent
    fast = policy._compile_heads()(*inputs)
    torch.testing.assert_close(fast, plain)
    sources = [*inputs, *policy.mlp_extractor.parameters(), *policy.action_net.parameters(), *policy.value_net.parameters()]
    gradients = [
        torch.autograd.grad(outputs.sin().mean() + values.cos().mean(), sources) for outputs, values, _ in (fast, plain)
    ]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


def test_other_activations_are_left_to_torch():
    policy = small_model(policy_kwargs={"activation_fn": nn.GELU}).learn(1).policy
    assert policy._compile_heads() is None and fastest_act(policy) == policy.act


@pytest.mark.parametrize("in_place", [True, False])
def test_weights_that_a_callback_changes_count_from_the_next_step(in_place):
    def change(callback):
        bias = callback.model.policy.value_net.bias
        if callback.n_calls == 5:
            bias.data = bias.data.add_(100) if in_place else bias.data + 100

    values = small_model().learn(1, EachStep(change)).rollout_buffer.values
    np.testing.assert_array_equal(values[:, 0] > 50, np.arange(12) >= 5)
