import copy
import inspect
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import TRPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import distributions, nn
from torch.autograd.function import once_differentiable

from sb3_recurrent import RecurrentActorCriticPolicy, RecurrentTRPO, WindowExtractor
from sb3_recurrent.algorithms.trpo import fisher_product
from sb3_recurrent.memory import MEMORY_KINDS
from tests.deploy.helpers import MaskedNoise, Noise, vec_env
from tests.scripted import small_model


class NoisyExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))

    def forward(self, obs):
        return self.layers(obs)


class AttentionExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)

    def forward(self, obs):
        return self.layer(obs).mean(1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    @once_differentiable
    def backward(context, gradient):
        return 2 * gradient


class FusedExtractor(NoisyExtractor):
    def forward(self, obs):
        return Doubled.apply(self.layers(obs))


trpo = partial(
    small_model,
    algorithm=RecurrentTRPO,
    default_env=partial(vec_env, 2),
    hidden_size=4,
    net_arch=[4],
    n_steps=8,
    n_critic_updates=2,
    device="auto",
)


def collected(model):
    """A batch of the second rollout, whose sequences start from states in use, by a policy that is far from uniform."""
    with torch.no_grad():
        model.policy.action_net.weight.mul_(100)
    model.update = lambda: None
    model.learn(2 * model.n_envs * model.n_steps)
    del model.update
    model.policy.set_training_mode(False)
    return next(model.rollout_buffer.minibatches())


def actor_of(policy):
    critic = set(policy.critic_parameters())
    return [parameter for parameter in policy.parameters() if parameter not in critic]


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def gradient(output, parameters):
    return flat(torch.autograd.grad(output, parameters, retain_graph=True, materialize_grads=True))


def step_by_step(policy, batch):
    """Each real step's distribution, as torch's own, from a plain loop."""
    row = 0
    for column, length in enumerate(batch.lengths):
        state = tuple(part[:, [column]] for part in batch.states.pi)
        for _ in range(length):
            recalled, state = policy.actor_memory.step(policy.features_extractor(batch.observations[[row]]), state)
            outputs = policy.action_net(policy.mlp_extractor.forward_actor(recalled))[0]
            if hasattr(policy, "log_std"):
                yield distributions.Normal(outputs, policy.log_std.exp())
            else:
                legal = batch.action_masks[row] if "action_masks" in batch.fields else slice(None)
                yield distributions.Categorical(logits=outputs[legal])
            row += 1


def explicit_fisher(policy, batch):
    """`mean(E[score score^T])`, from first derivatives alone."""
    actor, scores = actor_of(policy), []
    for step in step_by_step(policy, batch):
        if isinstance(step, distributions.Categorical):
            weighted = zip(step.probs, step.logits, strict=True)
        else:  # A normal's information is 1 / std^2 about its mean, and 2 about the logarithm of its deviation.
            weighted = [*zip(step.scale**-2, step.loc, strict=True), *((2, log_std) for log_std in step.scale.log())]
        scores += [torch.as_tensor(weight).detach().sqrt() * gradient(output, actor) for weight, output in weighted]
    return torch.stack(scores).T @ torch.stack(scores) / batch.lengths.sum()


def assert_exact_products(model):
    batch = collected(model)
    assert len(set(batch.lengths)) > 1
    fisher, product = explicit_fisher(model.policy, batch), fisher_product(model.policy, actor_of(model.policy), batch)
    for vector in torch.randn(3, len(fisher), generator=torch.Generator().manual_seed(0)):
        expected = fisher @ vector
        assert (product(vector) - expected).norm() < 1e-4 * expected.norm()


def measured_kl(old, new, batch):
    pairs = zip(step_by_step(old, batch), step_by_step(new, batch), strict=True)
    return np.mean([distributions.kl_divergence(*pair).sum().item() for pair in pairs])


def test_the_arguments_are_sb3_contribs():
    ours, theirs = (
        [(it.name, it.default) for it in inspect.signature(kind).parameters.values()] for kind in (RecurrentTRPO, TRPO)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("memory", "task"),
    [
        *((memory, {}) for memory in MEMORY_KINDS),
        ("lstm", {"env_class": MaskedNoise}),
        ("gru", {"action_space": spaces.Box(-9, 9, (2,))}),
    ],
)
def test_the_fisher_product_is_that_of_the_explicit_matrix(memory, task):
    memory_kwargs = {"hidden_size": 4, "n_layers": 2} | ({"window": 3, "n_heads": 2} if memory == "transformer" else {})
    model = trpo(vec_env(2, **task), memory, {"memory_kwargs": memory_kwargs})
    assert_exact_products(model)


@pytest.mark.parametrize(
    ("extractor", "options"), [(AttentionExtractor, {}), (WindowExtractor, {"encoder": "lstm", "features_dim": 4})]
)
def test_torchs_fused_layers_may_be_in_the_extractor(extractor, options):
    env = vec_env(2, observation_space=spaces.Box(-1, 1, (3, 4)))
    assert_exact_products(
        trpo(env, policy_kwargs={"features_extractor_class": extractor, "features_extractor_kwargs": options})
    )


def test_an_actor_without_second_derivatives_is_refused():
    with pytest.raises(ValueError, match="second derivatives"):
        trpo(policy_kwargs={"features_extractor_class": FusedExtractor}).learn(1)


def test_an_override_that_only_ppo_would_call_is_refused():
    class ForPpo(RecurrentActorCriticPolicy):
        def evaluate_sequences(self, batch):
            return super().evaluate_sequences(batch)

    class ForBoth(ForPpo):
        def replay_critic(self, batch):
            return super().replay_critic(batch)

    with pytest.raises(TypeError, match="`replay_actor`"):
        RecurrentTRPO(ForPpo, vec_env(2))
    RecurrentTRPO(ForBoth, vec_env(2))


@pytest.mark.parametrize("reward_scale", [1, 1e-6])
def test_the_step_follows_the_natural_gradient(reward_scale):
    model = trpo(target_kl=1e-4, cg_max_steps=50, normalize_advantage=False, line_search_max_iter=1)
    batch, actor = collected(model), actor_of(model.policy)
    steps = zip(step_by_step(model.policy, batch), batch.actions[:, 0], batch.advantages, strict=True)
    policy_gradient = gradient(
        torch.stack([step.log_prob(action) * advantage for step, action, advantage in steps]).mean(), actor
    )
    damped = explicit_fisher(model.policy, batch) + 0.1 * torch.eye(len(policy_gradient))
    direction = torch.linalg.solve(damped, policy_gradient)
    expected = direction * (2e-4 / (direction @ damped @ direction)).sqrt()
    start = flat(actor).detach()
    model.rollout_buffer.advantages *= reward_scale
    model.train()
    assert (flat(actor) - start - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize(
    ("policy_kwargs", "options"),
    [
        ({"memory": "transformer"}, {}),
        ({}, {"sub_sampling_factor": 4}),
        ({}, {"env": vec_env(2, action_space=spaces.Box(-9, 9, (2,)))}),
        ({"features_extractor_class": NoisyExtractor}, {}),
    ],
)
def test_every_accepted_step_keeps_the_bound(policy_kwargs, options):
    """With hardly any damping the full step is often too long, so that it is the line search which keeps the bound."""
    model, n_accepted = (
        trpo(policy_kwargs=policy_kwargs, target_kl=0.05, cg_damping=1e-3, line_search_max_iter=20, **options),
        0,
    )
    for _ in range(4):
        old = copy.deepcopy(model.policy).eval()
        model.learn(16, reset_num_timesteps=False)
        kl = measured_kl(old, model.policy.eval(), next(model.rollout_buffer.minibatches()))
        assert kl < 0.05
        assert model.logger.name_to_value["train/kl_divergence_loss"] == pytest.approx(kl, abs=1e-5)
        n_accepted += kl > 1e-4
    assert n_accepted >= 3


@pytest.mark.parametrize(
    "policy_kwargs",
    [
        *({"critic_memory": mode, "features_extractor_class": NoisyExtractor} for mode in ("separate", "detached", "none")),
        {"features_extractor_class": NoisyExtractor, "share_features_extractor": False},
        {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5}},
    ],
)
def test_after_a_failed_search_only_the_critic_has_moved(policy_kwargs):
    model = trpo(policy_kwargs=policy_kwargs)
    collected(model)
    model.rollout_buffer.advantages[:] = 0  # No step can improve on that.
    policy = model.policy
    actor, critic = [*actor_of(policy), *policy.pi_features_extractor.buffers()], policy.critic_parameters()
    actor_before, critic_before = flat(actor).detach(), [weight.detach().clone() for weight in critic]
    model.train()
    assert model.logger.name_to_value["train/is_line_search_success"] == 0
    assert torch.equal(flat(actor), actor_before)
    assert not any(map(torch.equal, critic, critic_before))
    assert all(weight.requires_grad for weight in policy.parameters())


def test_sub_sampling_shortens_the_fisher_products_alone():
    model, sizes = trpo(sub_sampling_factor=3), {False: set(), True: set()}
    replay = model.policy.replay_actor

    def spy(batch, twice_differentiable=False):
        sizes[twice_differentiable].add(len(batch.actions))
        return replay(batch, twice_differentiable)

    model.policy.replay_actor = spy
    model.learn(16)
    assert sizes[True] == {6}  # A third of 16, rounded up.
    assert 16 in sizes[False]


def test_a_non_finite_gradient_leaves_the_weights_intact():
    model = trpo(vec_env(2, Noise))
    collected(model)
    model.rollout_buffer.advantages[0, 0] = math.inf
    before = flat(model.policy.parameters()).detach()
    with pytest.raises(ValueError, match="Non-finite"):
        model.train()
    assert torch.equal(flat(model.policy.parameters()), before)


def test_a_memory_that_the_critic_would_train_is_refused():
    with pytest.raises(ValueError, match="critic_memory='detached'"):
        trpo(policy_kwargs={"critic_memory": "shared"})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("critic_learning_rate", 1e-3),
        ("target_kl", None),
        ("target_kl", math.inf),
        ("cg_max_steps", 0),
        ("cg_damping", -1),
        ("line_search_shrinking_factor", 1.5),
        ("line_search_shrinking_factor", 0),
        ("line_search_max_iter", 0),
        ("n_critic_updates", -1),
        ("sub_sampling_factor", 0.5),
    ],
)
def test_senseless_arguments_are_refused(name, value):
    with pytest.raises((ValueError, TypeError), match=f"`{name}`"):
        trpo(**{name: value})
    model = trpo()
    setattr(model, name, value)
    with pytest.raises((ValueError, TypeError), match=f"`{name}`"):
        model.learn(1)


def torchs_switches():
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        cudnn.enabled,
        cudnn.benchmark,
        getattr(cudnn, "fp32_precision", None),
        cuda.flash_sdp_enabled(),
        cuda.math_sdp_enabled(),
    )


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has no such switch")
def test_it_trains_whatever_precision_is_set(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    before, model = torchs_switches(), trpo()
    start = model.policy.action_net.weight.clone()
    assert not torch.equal(model.learn(1).policy.action_net.weight, start)
    assert torchs_switches() == before


def test_models_in_two_threads_leave_torchs_switches_alone():
    """The first model offers the second to enter after it and to leave after it, which would leave cuDNN off for good."""
    models, before = [trpo(), trpo()], torchs_switches()
    first_is_in, second_is_in, first_has_ended = (threading.Event() for _ in range(3))

    def when_cudnn_is_off(model, announce, wait_for):
        def hook(*_):
            if torch.is_grad_enabled() and not torch.backends.cudnn.enabled and not announce.is_set():
                announce.set()
                wait_for.wait(0.5)

        model.policy.action_net.register_forward_hook(hook)

    when_cudnn_is_off(models[0], first_is_in, second_is_in)
    when_cudnn_is_off(models[1], second_is_in, first_has_ended)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(lambda: first_is_in.wait(60) and models[1].learn(1))
        models[0].learn(1)
        first_has_ended.set()
        assert second.result() is models[1]
    assert second_is_in.is_set() and torchs_switches() == before


@pytest.mark.parametrize("is_critic_frozen", [False, True])
def test_the_half_that_is_not_frozen_trains(is_critic_frozen):
    model = trpo()
    critic, parameters = set(model.policy.critic_parameters()), list(model.policy.parameters())
    before = [parameter.requires_grad_((parameter in critic) != is_critic_frozen).clone() for parameter in parameters]
    model.learn(1)
    assert [not torch.equal(*pair) for pair in zip(before, parameters, strict=True)] == [it.requires_grad for it in parameters]
    model.policy.requires_grad_(False)
    with pytest.raises(ValueError, match="all of its weights are frozen"):
        model.learn(1)
