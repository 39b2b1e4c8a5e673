"""Policies that were written for sb3-contrib, checked against sb3-contrib running the same class."""

import copy
import io
import warnings

import cloudpickle
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy as PeerPolicy
from sb3_contrib.common.recurrent.policies import RecurrentMultiInputActorCriticPolicy as PeerDictPolicy
from sb3_contrib.common.wrappers import ActionMasker
from torch import nn

from sb3_recurrent import (
    Agent,
    RecurrentA2C,
    RecurrentActorCriticPolicy,
    RecurrentPPO,
    RecurrentTRPO,
    evaluate_policy,
    export_onnx,
    probe_memory,
    trace,
)
from tests.scripted import VECTOR, Scripted, assert_replay, collected, epoch, scripted_envs, small_model, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*on padded batches")
BASES = pytest.mark.parametrize("base", [PeerPolicy, RecurrentActorCriticPolicy], ids=["theirs", "ours"])


class Extended:
    """Adds modules after the parent's constructor and makes the optimizer anew, as public code does."""

    def __init__(self, observation_space, action_space, lr_schedule, **kwargs):
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self.extend()
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)


class AttentionFirst(Extended):
    def extend(self):
        self.attention = nn.MultiheadAttention(1, 1, batch_first=True)

    def _process_sequence(self, features, lstm_states, episode_starts, lstm):
        tokens = features[:, :, None]
        features = features + self.attention(tokens, tokens, tokens)[0][:, :, 0]
        return super()._process_sequence(features, lstm_states, episode_starts, lstm)


class Gru(Extended):
    def extend(self):
        self.lstm_actor, self.lstm_critic = nn.GRU(3, 8, 2), nn.GRU(3, 8, 2)
        self.lstm_hidden_state_shape = (2, 1, 8)

    @staticmethod
    def _process_sequence(features, lstm_states, episode_starts, lstm):
        h, outputs = lstm_states[0], []
        runs = h.shape[1]
        for x, starts in zip(features.reshape(runs, -1, 3).unbind(1), episode_starts.reshape(runs, -1).T, strict=True):
            y, h = lstm(x[None], h * (1 - starts)[None, :, None])
            outputs.append(y[0])
        return torch.stack(outputs, 1).flatten(0, 1), (h, torch.zeros_like(h))


class SoftReset:
    """It needs the states from before each reset."""

    def _process_sequence(self, features, lstm_states, episode_starts, lstm):
        kept = 1 - 0.5 * episode_starts.reshape(lstm_states[0].shape[1], -1)[None, :, :1]
        return super()._process_sequence(features, tuple(kept * part for part in lstm_states), 0 * episode_starts, lstm)


class MaskInForward:
    def forward(self, obs, lstm_states, episode_starts, deterministic=False):
        distribution, pi = self.get_distribution(obs, lstm_states.pi, episode_starts)
        actions = distribution.get_actions(deterministic)
        log_prob = distribution.log_prob(actions)
        _, values, _, states = super().forward(obs, lstm_states, episode_starts, True)
        return actions, values, log_prob, states._replace(pi=pi)

    def get_distribution(self, obs, lstm_states, episode_starts):
        distribution, state = super().get_distribution(obs, lstm_states, episode_starts)
        return distribution.proba_distribution(distribution.distribution.logits - 50 * (obs < obs.median(1, True)[0])), state

    def evaluate_actions(self, obs, actions, lstm_states, episode_starts):
        distribution, _ = self.get_distribution(obs, lstm_states.pi, episode_starts)
        return self.predict_values(obs, lstm_states.vf, episode_starts), distribution.log_prob(actions), None


class ExtraHead:
    """Its own `_build` and `mlp_extractor`, and an auxiliary loss that it hides in the entropy."""

    def _build(self, lr_schedule):
        self.mlp_extractor = Trunk(self.lstm_output_dim)
        self.action_net, self.value_net, self.forecast = nn.Linear(5, 3), nn.Linear(5, 1), nn.Linear(8, 3)

    def evaluate_actions(self, obs, actions, lstm_states, episode_starts):
        values, log_prob, entropy = super().evaluate_actions(obs, actions, lstm_states, episode_starts)
        hidden, _ = self._process_sequence(self.extract_features(obs), lstm_states.pi, episode_starts, self.lstm_actor)
        return values, log_prob, entropy - (self.forecast(hidden) - obs).square().sum(1)


class Trunk(nn.Linear):
    def __init__(self, n_inputs):
        super().__init__(n_inputs, 5)

    forward_actor = forward_critic = nn.Linear.forward


class OffsetValues:
    def predict_values(self, obs, lstm_states, episode_starts):
        return super().predict_values(obs, lstm_states, episode_starts) + 1


class Contrary:
    def _predict(self, observation, lstm_states, episode_starts, deterministic=False):
        actions, states = super()._predict(observation, lstm_states, episode_starts, deterministic)
        return 2 - actions, states


KINDS = [AttentionFirst, Gru, SoftReset, MaskInForward, ExtraHead, OffsetValues, Contrary]


def derived(kind, base):
    return type(kind.__name__, (kind, base), {})


def env_of(action_space=None, **kwargs):
    return scripted_envs(action_space=action_space or spaces.Discrete(3), **kwargs)


def assert_replays(model):
    assert_replay(collected(model), epoch(model, 5, rng=np.random.default_rng(0)))


def actions_and_state(model):
    rng, state, actions = np.random.default_rng(0), None, []
    for step in range(6):
        action, state = model.predict(rng.uniform(-1, 1, (4, 3)), state, np.arange(4) == step, deterministic=True)
        actions.append(action)
    return np.array(actions), state[0]


def assert_same_predictions(first, second):
    (actions, state), (other_actions, other_state) = actions_and_state(first), actions_and_state(second)
    np.testing.assert_allclose(actions, other_actions, atol=1e-5)
    np.testing.assert_allclose(state, other_state, atol=1e-5)


def assert_learns_as_the_peer(ours, peer, monkeypatch):
    """From the same weights and random draws, through two rollouts and updates. A minibatch is the whole rollout."""
    ours.policy.load_state_dict(peer.policy.state_dict())
    monkeypatch.setattr(np.random, "randint", lambda *_: 0)  # The peer would cut the rollout at a random step.
    for model in ours, peer:
        torch.manual_seed(1)
        model.learn(72)
    assert peer.logger.name_to_value.keys() <= ours.logger.name_to_value.keys()
    for key in "loss", "value_loss", "policy_gradient_loss", "entropy_loss":
        assert ours.logger.name_to_value[f"train/{key}"] == pytest.approx(peer.logger.name_to_value[f"train/{key}"], abs=1e-4)
    own = ours.policy.state_dict(keep_vars=True)
    for name, weight in peer.policy.named_parameters():
        torch.testing.assert_close(own[name].grad, weight.grad, atol=1e-5, rtol=1e-3)
        torch.testing.assert_close(own[name], weight, atol=1e-5, rtol=1e-3)


def pair(ours, theirs, make_env=env_of, policy_kwargs=None, **settings):
    settings |= {"batch_size": 36, "ent_coef": 0.1, "max_grad_norm": 1e3, "learning_rate": 0.01}
    options = {"optimizer_class": torch.optim.SGD} | (policy_kwargs or {})
    return (
        small_model(make_env(), policy=ours, policy_kwargs=options, **settings),
        small_model(make_env(), policy=theirs, policy_kwargs=options, algorithm=sb3_contrib.RecurrentPPO, **settings),
    )


@BASES
@pytest.mark.parametrize("kind", KINDS)
def test_losses_gradients_and_predictions_equal_sb3_contribs(kind, base, monkeypatch):
    ours, peer = pair(derived(kind, base), derived(kind, PeerPolicy))
    # The two libraries draw actions differently from one seed, so both take the likeliest.
    for model in ours, peer:
        model.policy.register_forward_pre_hook(lambda _, inputs: (*inputs, True))
    assert_learns_as_the_peer(ours, peer, monkeypatch)
    assert_same_predictions(ours, peer)


@pytest.mark.parametrize(
    ("base", "spaces_", "options"),
    [
        (PeerPolicy, {"action_space": spaces.Box(-1, 1, (2,))}, {"shared_lstm": True, "enable_critic_lstm": False}),
        (PeerPolicy, {"action_space": spaces.MultiDiscrete([2, 3])}, {"share_features_extractor": False}),
        (PeerDictPolicy, {"observation_space": spaces.Dict(a=VECTOR, b=spaces.Discrete(3))}, {"enable_critic_lstm": False}),
    ],
)
def test_other_spaces_and_critics_equal_sb3_contribs(base, spaces_, options, monkeypatch):
    policy = type("Preset", (base,), {})
    assert_learns_as_the_peer(*pair(policy, policy, lambda: env_of(**spaces_), options), monkeypatch)


@BASES
@pytest.mark.parametrize("kind", [Gru, ExtraHead])
def test_it_saves_loads_and_is_copied(kind, base, tmp_path):
    policy_class, pickled = derived(kind, base), io.BytesIO()
    model = small_model(env_of(), policy=policy_class).learn(1)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = RecurrentPPO.load(tmp_path / "model", env_of(), "cpu")
    torch.save(model.policy, pickled, pickle_module=cloudpickle)
    pickled.seek(0)
    alone = [kind.load(tmp_path / "policy", "cpu") for kind in (policy_class, type(model.policy))]
    for other in loaded, *alone, torch.load(pickled, weights_only=False):
        assert_same_predictions(model, other)
    assert isinstance(loaded.policy, policy_class)
    assert {state["step"].item() for state in loaded.learn(1).policy.optimizer.state.values()} == {20}
    assert_same_predictions(
        small_model(env_of(), policy=policy_class), copy.deepcopy(small_model(env_of(), policy=policy_class))
    )


def test_sb3_contribs_file_of_a_subclass_opens(tmp_path):
    peer = small_model(env_of(), policy=derived(Gru, PeerPolicy), algorithm=sb3_contrib.RecurrentPPO).learn(1)
    peer.save(tmp_path / "peer")
    model = RecurrentPPO.load(tmp_path / "peer", env_of(), "cpu")
    assert_same_predictions(model, peer)
    moments = (it.policy.optimizer.state[it.policy.lstm_critic.weight_hh_l1]["exp_avg"] for it in (model, peer))
    torch.testing.assert_close(*moments)


@BASES
def test_there_is_one_notice(base):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = small_model(env_of(), policy=derived(OffsetValues, base)).learn(72).learn(1)
        Agent(model).act(np.zeros(3))
    (notice,) = (str(warning.message) for warning in caught)
    assert "slower" in notice and "`Memory` subclass" in notice


@BASES
def test_gsde_and_a2c(base):
    env = env_of(spaces.Box(-1, 1, (2,)))
    model = small_model(env, policy=derived(SoftReset, base), algorithm=RecurrentA2C, use_sde=True, sde_sample_freq=2)
    before = weights(model)
    assert not torch.equal(weights(model.learn(1)), before)
    assert_replays(model)


@pytest.mark.parametrize("memory", ["gru", "transformer"])
def test_other_memories_replay_through_an_override(memory):
    assert_replays(small_model(env_of(), memory, policy=derived(AttentionFirst, RecurrentActorCriticPolicy)))


def test_a_method_assigned_to_the_policy_is_used():
    model, rows = small_model(), []
    evaluate = model.policy.evaluate_actions
    model.policy.evaluate_actions = lambda obs, *args: rows.append(len(obs)) or evaluate(obs, *args)
    model.learn(1)
    assert len(rows) == 10 and sum(rows) > 72, "every minibatch, with its padding"


def test_a_policy_of_sb3_contribs_may_be_assigned():
    model, peer = small_model(env_of()), small_model(env_of(), algorithm=sb3_contrib.RecurrentPPO, hidden_size=6)
    model.policy, before = peer.policy, weights(peer)
    assert not torch.equal(weights(model.learn(1)), before)
    assert_replays(model)


def masked_env():
    return ActionMasker(Scripted(action_space=spaces.Discrete(3)), lambda _: [False, True, False])


def test_the_environments_masks_are_passed_if_the_methods_take_them():
    class Forwarding(RecurrentActorCriticPolicy):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    env = masked_env()
    model = small_model(env, policy=Forwarding).learn(24)
    assert_replays(model)
    evaluate_policy(model, env, 2, deterministic=False, warn=False)
    assert {int(step[2]) for step in env.unwrapped.log} == {1}


@pytest.mark.parametrize("policy", [derived(OffsetValues, PeerPolicy), derived(Contrary, RecurrentActorCriticPolicy)])
def test_a_policy_whose_methods_take_no_masks_plays_no_step_where_there_are_some(policy):
    env = masked_env()
    model = small_model(env, policy=policy)
    uses = [lambda: model.learn(1), lambda: evaluate_policy(model, env, warn=False)]
    for use in *uses, lambda: model.predict(np.zeros(3), action_masks=[0, 1, 0]):
        with pytest.raises(TypeError, match="takes no `action_masks`"):
            use()
    assert not env.unwrapped.log


@BASES
def test_what_would_bypass_the_methods_is_refused(base, tmp_path):
    policy = derived(OffsetValues, base)
    for settings in {"normalize_value": True}, {"refresh_states": True}, {"algorithm": RecurrentTRPO}:
        with pytest.raises(TypeError, match="does not work with OffsetValues"):
            small_model(env_of(), policy=policy, **settings)
    model = small_model(env_of(), policy=policy)
    uses = [lambda: model.pretrain([]), lambda: trace(model, env_of()), lambda: probe_memory(model, env_of())]
    for use in *uses, lambda: export_onnx(model, tmp_path / "model.onnx"):
        with pytest.raises(TypeError, match="does not work with OffsetValues"):
            use()
