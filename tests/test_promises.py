"""The six promises, on whole models. `tests/fast` and `tests/memory` hold more on the sixth."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_recurrent import Memory
from tests.precision import assert_as_accurate, doubled, float64_policy
from tests.scripted import (
    ACTION_SPACES,
    CRITIC_MODES,
    KINDS,
    OBSERVATION_SPACES,
    ORDERS,
    REMEMBERING_KINDS,
    assert_gae,
    assert_replay,
    assert_replays_while_training,
    collected,
    epoch,
    evaluated_as_in_training,
    plain_values,
    scripted_envs,
    sharpened,
    small_auto,
    small_model,
)


def assert_minibatches(model, batches, batch_size, sequence_length=None):
    starts, n_envs = model.rollout_buffer.episode_starts.ravel(), model.n_envs
    assert sorted(torch.cat([batch.where for batch in batches]).tolist()) == list(range(starts.size))
    n_full, rest = divmod(starts.size, batch_size)
    assert [len(batch.actions) for batch in batches] == [batch_size] * n_full + [rest] * bool(rest)
    for batch in batches:
        for where in batch.where.split(batch.lengths.tolist()):
            assert (where.diff() == n_envs).all(), "a sequence is consecutive steps of one environment"
            assert not (model.policy.reset_memory and starts[where[1:].numpy()].any()), "a sequence contains a reset"
            assert len(where) <= (sequence_length or model.n_steps)


def assert_isolation(model, batch):
    """The gradient of one sequence's outputs reaches its own observations and no other's."""
    batch.observations.requires_grad_()
    values, log_prob, _ = evaluated_as_in_training(model, batch)
    owners = np.repeat(np.arange(len(batch.lengths)), batch.lengths)
    own = torch.from_numpy(owners == batch.lengths.argmax())
    (gradient,) = torch.autograd.grad((values + log_prob)[own].sum(), batch.observations)
    reached = gradient.flatten(1).abs().sum(1) > 0
    assert reached[own].all() and not reached[~own].any()


def plain_replay(policy, batch, states):
    features = policy.extract_features(batch.observations)
    recalled = [
        Memory.unroll(memory, features, state, batch.lengths)[0]
        for memory, state in zip(policy.memories, states, strict=False)
    ]
    critic_input = {"none": lambda: policy.critic(features), "detached": recalled[0].detach}.get(
        policy.critic_mode, lambda: recalled[-1]
    )
    distribution = policy.action_distribution(recalled[0], None)
    return (
        policy.value_net(policy.mlp_extractor.forward_critic(critic_input())).squeeze(1),
        distribution.log_prob(batch.actions),
    )


def assert_fast_equals_plain(model, batch):
    def with_gradients(policy, values, log_prob):
        return values, log_prob, torch.autograd.grad(values.sin().mean() + log_prob.cos().mean(), list(policy.parameters()))

    policy, exact = model.policy, float64_policy(model.policy)
    fast = evaluated_as_in_training(model, batch)
    assert_as_accurate(
        with_gradients(policy, *fast[:2]),
        with_gradients(policy, *plain_replay(policy, batch, batch.states)),
        with_gradients(exact, *plain_replay(exact, batch, map(doubled, batch.states))),
    )


@pytest.mark.parametrize("critic", CRITIC_MODES)
@pytest.mark.parametrize("memory", KINDS)
def test_every_memory_in_every_critic_mode(memory, critic, device):
    model = collected(
        sharpened(
            small_model(
                memory=memory, policy_kwargs={"n_lstm_layers": 2}, critic=critic, gamma=0.9, gae_lambda=0.8, device=device
            )
        )
    )
    for batch_size in 1, 7, 36:
        assert_replay(model, epoch(model, batch_size))
    assert_gae(model)
    assert_isolation(model, *epoch(model, None))
    if device != "cpu":
        assert_fast_equals_plain(model, *epoch(model, None))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_an_update_replays_exactly_though_the_program_allows_tf32(memory):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        model = sharpened(small_model(memory=memory, device="cuda"))
        model.update = lambda: assert_replay(model, epoch(model, 7))
        model.learn(72)


@pytest.fixture(params=["plain", "auto"])
def replayed(request, device):
    """Returns a function that collects rollouts in an environment, checks their replay, and returns the model."""

    def plain(env):
        model = collected(sharpened(small_model(env, device=device)))
        assert_replay(model, epoch(model, 7))
        assert_gae(model)
        return model

    def auto(env):
        model = small_auto(env=env, device=device, learning_rate=1e-3)
        assert_replays_while_training(model)
        return model

    return plain if request.param == "plain" else auto


MORE_OBSERVATIONS = {"scalar": spaces.Box(0, 9, ()), "small_image": spaces.Box(0, 255, (7, 7, 3), np.uint8)}
MIXED = spaces.Dict(kind=spaces.Discrete(3, start=1), amount=ORDERS, flags=spaces.MultiBinary(2))


@pytest.mark.parametrize("name", OBSERVATION_SPACES | MORE_OBSERVATIONS)
def test_every_observation_space_replays_and_predicts(name, replayed):
    space = (OBSERVATION_SPACES | MORE_OBSERVATIONS)[name]
    model = replayed(scripted_envs(observation_space=space))
    assert model.predict(space.sample())[0] in model.action_space


@pytest.mark.parametrize("name", [*ACTION_SPACES, "mixed"])
def test_every_action_space_replays_and_the_environment_gets_legal_actions(name, replayed):
    space = ACTION_SPACES.get(name, MIXED)
    model = replayed(scripted_envs(action_space=space))
    actions = [step[2] for env in model.env.envs for step in env.log]
    assert all(space.contains(action if name == "mixed" else np.asarray(action)) for action in actions)


def test_no_gradient_crosses_a_reset_in_auto():
    model = collected(small_auto())
    assert_isolation(model, *epoch(model, None))


@pytest.mark.parametrize(
    "options", [{}, {"full_std": False}, {"use_expln": True}, {"squash_output": True, "log_std_init": -2}]
)
def test_replay_with_gsde(options, device):
    env = scripted_envs(action_space=ACTION_SPACES["box"])
    model = collected(sharpened(small_model(env, use_sde=True, sde_sample_freq=4, policy_kwargs=options, device=device)))
    assert_replay(model, epoch(model, 7))


@pytest.mark.parametrize("memory", REMEMBERING_KINDS)
def test_the_replay_check_notices_a_lost_state(memory):
    model = collected(sharpened(small_model(memory=memory)))
    batches = epoch(model, 7)
    for batch in batches:
        for part in batch.states.pi:
            part.zero_()
    with pytest.raises(AssertionError):
        assert_replay(model, batches)


episode_scripts = st.lists(st.integers(-9, 14).filter(bool), min_size=1, max_size=4)


@settings(max_examples=60)
@given(
    scripts=st.lists(episode_scripts, min_size=1, max_size=4),
    n_steps=st.integers(1, 14),
    batch_size=st.integers(1, 40),
    sequence_length=st.none() | st.integers(1, 8),
    observations=st.sampled_from(["box", "float64", "discrete", "multi_discrete_grid", "multi_binary"]),
    actions=st.sampled_from(list(ACTION_SPACES)),
    memory=st.sampled_from(KINDS),
    critic=st.sampled_from(CRITIC_MODES),
    reset_memory=st.sampled_from([True, True, False]),
)
def test_promises_hold_for_any_rollout(
    scripts, n_steps, batch_size, sequence_length, observations, actions, memory, critic, reset_memory
):
    env = scripted_envs(scripts, observation_space=OBSERVATION_SPACES[observations], action_space=ACTION_SPACES[actions])
    model = small_model(
        env, memory, {"reset_memory": reset_memory}, critic=critic, n_steps=n_steps, batch_size=batch_size, gamma=0.9
    )
    batches = epoch(collected(sharpened(model)), batch_size, sequence_length=sequence_length)
    assert_minibatches(model, batches, batch_size, sequence_length)
    assert_replay(model, batches)
    assert_gae(model)
    assert_fast_equals_plain(model, batches[0])
    assert_padding_holds_the_same_steps(batches[0])
    if observations in ("box", "float64"):
        assert_isolation(model, batches[0])
    model.train()
    assert all(weight.isfinite().all() for weight in model.policy.parameters())


def assert_padding_holds_the_same_steps(batch):
    padded = batch.padded()
    assert padded.mask.sum(0).tolist() == batch.lengths.tolist()
    assert torch.equal(padded.observations.transpose(0, 1)[padded.mask.T], batch.observations)
    assert not padded.advantages[~padded.mask].any()
    assert padded.states is batch.states


def test_sequences_are_shuffled_anew_each_epoch():
    model = collected(small_model())
    orders = {tuple(torch.cat([batch.where for batch in epoch(model, 8, rng=model._rng)]).tolist()) for _ in range(5)}
    assert len(orders) == 5


def test_a_single_long_episode_is_not_replayed_in_order():
    model = collected(small_model(scripted_envs([[1000]]), n_steps=64))
    firsts = [batch.where[0].item() for batch in epoch(model, 8, rng=model._rng)]
    assert sorted(firsts) == list(range(0, 64, 8)) != firsts


def test_lambda_one_gives_monte_carlo_returns():
    model = collected(small_model(scripted_envs([[5, 1, 6]]), gamma=0.9, gae_lambda=1), n_rollouts=1)
    rewards = [step[3] for step in model.env.envs[0].log]
    episodes = [rewards[:5], rewards[5:6], rewards[6:]]
    expected = [
        sum(0.9**k * reward for k, reward in enumerate(episode[t:])) for episode in episodes for t in range(len(episode))
    ]
    np.testing.assert_allclose(model.rollout_buffer.returns[:, 0], expected, atol=1e-5)


class Counting(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.norm, self.rows_seen = nn.BatchNorm1d(3, momentum=None), []

    def forward(self, obs):
        if self.training:
            self.rows_seen.append(len(obs))
        return self.norm(obs)


def test_padding_never_reaches_an_extractor_or_its_statistics():
    env = scripted_envs([[64], [1, 2]], observation_space=spaces.Box(4, 6, (3,)))
    model = small_model(env, policy_kwargs={"features_extractor_class": Counting}, n_steps=64, batch_size=32).learn(1)
    extractor = model.policy.features_extractor
    assert extractor.rows_seen == [32] * 8
    np.testing.assert_allclose(extractor.norm.running_mean, model.rollout_buffer.observations.mean((0, 1)), rtol=1e-5)


def test_sequence_length_cuts_the_gradient_but_not_the_state():
    model = collected(sharpened(small_model(scripted_envs([[1000]]))))
    (batch,) = epoch(model, None, sequence_length=4)
    assert batch.lengths.tolist() == [4, 4, 4]
    assert_replay(model, [batch])
    assert_isolation(model, batch)


@pytest.mark.parametrize(("memory", "reset_memory"), list(itertools.product(REMEMBERING_KINDS, [True, False])))
def test_refreshed_states_are_those_of_the_current_weights(memory, reset_memory):
    model = collected(small_model(memory=memory, policy_kwargs={"reset_memory": reset_memory}), n_rollouts=1)
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    expected = torch.tensor([plain_values(model, env)[0] for env in range(3)]).T.flatten()

    def worst_error(**kwargs):
        batches = epoch(model, 5, sequence_length=3, **kwargs)
        return max((model.policy.evaluate_sequences(batch).values - expected[batch.where]).abs().max() for batch in batches)

    assert worst_error(refresh=model.learner._final_states) < 1e-5
    assert worst_error() > 1e-3
