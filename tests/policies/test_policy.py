"""sb3-contrib's methods and spellings, and subclasses."""

import copy

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from sb3_contrib.ppo_recurrent import MlpLstmPolicy as PeerPolicy
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, MlpExtractor
from torch import nn

from sb3_recurrent import RecurrentActorCriticPolicy, RecurrentPPO, RNNStates
from tests.scripted import IMAGE, VECTOR, Scripted, collected, scripted_envs, small_model, weights


@pytest.mark.parametrize("n_steps", [1, 5])
@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))])
@pytest.mark.parametrize(
    "options",
    [
        {"n_lstm_layers": 2},
        {"enable_critic_lstm": False},
        {"enable_critic_lstm": False, "shared_lstm": True},
        {"share_features_extractor": False, "lstm_kwargs": {"bias": False}},
    ],
)
def test_methods_equal_sb3_contribs_with_resets_anywhere(options, action_space, n_steps):
    torch.manual_seed(0)
    arguments = (VECTOR, action_space, lambda _: 0.0)
    ours, peer = (
        cls(*arguments, lstm_hidden_size=8, ortho_init=False, **options) for cls in (RecurrentActorCriticPolicy, PeerPolicy)
    )
    ours.load_state_dict(peer.state_dict())
    obs, starts = torch.randn(4 * n_steps, 3), (torch.arange(4 * n_steps) % 3 == 0).float()
    pi, vf = (tuple(torch.randn(2, options.get("n_lstm_layers", 1), 4, 8)) for _ in range(2))
    states = RNNStates(pi, vf if peer.lstm_critic else pi)
    actions = peer(obs, states, starts)[0]

    def results(policy):
        distribution, next_state = policy.get_distribution(obs, states.pi, starts)
        return [
            policy(obs, states, starts, deterministic=True),
            (distribution.log_prob(actions), next_state),
            policy.predict_values(obs, states.vf, starts),
            policy.evaluate_actions(obs, actions, states, starts),
            policy._predict(obs, states.pi, starts, deterministic=True),
            policy.lstm_actor(obs[:, None])[0],
            policy._process_sequence(obs, states.pi, starts, policy.lstm_actor),
        ]

    torch.testing.assert_close(results(ours), results(peer), atol=1e-5, rtol=1e-5)
    for name in "lstm_output_dim", "lstm_hidden_state_shape", "shared_lstm", "enable_critic_lstm":
        assert getattr(ours, name) == getattr(peer, name)


def test_shared_lstm_works_alone():
    policy = RecurrentPPO("MlpLstmPolicy", Scripted(), n_steps=8, policy_kwargs={"shared_lstm": True}).learn(8).policy
    assert policy.shared_lstm and policy.lstm_critic is None and policy.critic is None


@pytest.mark.parametrize("name", list(RecurrentPPO.policy_aliases))
def test_every_policy_name_trains(name):
    space = IMAGE if "Cnn" in name else spaces.Dict({"x": VECTOR}) if "MultiInput" in name else VECTOR
    model = RecurrentPPO(name, Scripted(observation_space=space), n_steps=8, n_epochs=1, policy_kwargs={"lstm_hidden_size": 8})
    before = weights(model)
    assert not torch.equal(weights(model.learn(8)), before)
    assert type(model.policy.actor_memory).__name__.startswith("Lstm") != ("Ln" in name)


def test_a_policy_survives_saving_and_copying(tmp_path):
    env = scripted_envs(action_space=spaces.Box(-1, 1, (2,)))
    policy = (
        small_model(env, policy_kwargs={"n_lstm_layers": 2}, critic="none", use_sde=True, normalize_value=True).learn(1).policy
    )
    policy.predict(np.ones(3))
    policy.save(tmp_path / "policy.pt")
    for other in type(policy).load(tmp_path / "policy.pt", device="cpu"), copy.deepcopy(policy):
        np.testing.assert_equal(other.predict(np.ones(3), deterministic=True), policy.predict(np.ones(3), deterministic=True))


def test_sb3_contribs_own_class_means_ours():
    model = RecurrentPPO(sb3_contrib.ppo_recurrent.MlpLstmPolicy, Scripted())
    assert type(model.policy) is RecurrentActorCriticPolicy
    assert isinstance(model, sb3_contrib.RecurrentPPO) and isinstance(model.policy, PeerPolicy)


def test_plain_ppo_is_told_which_algorithm_to_use():
    with pytest.raises(TypeError, match="RecurrentPPO"):
        PPO(RecurrentActorCriticPolicy, "CartPole-v1", n_steps=8, batch_size=8).learn(8)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_process_sequence_is_static_and_runs_the_module_that_it_is_given(kind):
    rnn, steps, state = kind(3, 8), torch.randn(5, 3), (torch.randn(1, 1, 8), torch.randn(1, 1, 8))
    outputs, _ = RecurrentActorCriticPolicy._process_sequence(steps, state, torch.tensor([1, 0, 0, 1, 0]), rnn)
    torch.testing.assert_close(outputs, torch.cat([rnn(steps[:3])[0], rnn(steps[3:])[0]]))


def test_rebuilding_the_heads_keeps_the_lstm():
    policy = small_model().policy
    lstm, head = policy.lstm_actor, policy.action_net
    policy._build(lambda _: 1e-3)
    assert policy.lstm_actor is lstm and policy.action_net is not head


class OwnHeads(RecurrentActorCriticPolicy):
    def _build(self, lr_schedule):
        self._build_mlp_extractor()
        self.action_net, self.value_net = nn.Linear(8, 3), nn.Linear(8, 1)
        self.optimizer = torch.optim.Adam(self.parameters(), lr_schedule(1))


class NoOptimizer(RecurrentActorCriticPolicy):
    def _build(self, lr_schedule):
        self.mlp_extractor = MlpExtractor(8, [], nn.Tanh)
        self.action_net, self.value_net = nn.Linear(8, 3), nn.Linear(8, 1)


class OtherValueHead(RecurrentActorCriticPolicy):
    def _build(self, lr_schedule):
        super()._build(lr_schedule)
        self.value_net = nn.Linear(8, 1)
        self.lstm_hidden_state_shape = (1, 1, 8)


@pytest.mark.parametrize("policy", [OwnHeads, NoOptimizer, OtherValueHead])
def test_a_subclass_with_its_own_build_trains_every_weight(policy):
    model = small_model(policy=policy)
    before = copy.deepcopy(model.policy.state_dict())
    after = model.learn(1).policy.state_dict()
    assert "lstm_critic.weight_hh_l0" in after and not any(torch.equal(before[name], after[name]) for name in after)


LAST_ONLY = torch.tensor([-50.0, -50.0, 0.0])


class ByDistribution(RecurrentActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent):
        return self.action_dist.proba_distribution(self.action_net(latent) + LAST_ONLY)


class ByOurHook(RecurrentActorCriticPolicy):
    def action_distribution(self, recalled, masks):
        return super().action_distribution(recalled, (LAST_ONLY == 0).expand(len(recalled), 3))


class ByModuleHook(RecurrentActorCriticPolicy):
    def _build(self, lr_schedule):
        super()._build(lr_schedule)
        self.action_net.register_forward_hook(lambda module, inputs, logits: logits + LAST_ONLY)


@pytest.mark.parametrize("policy", [ByDistribution, ByOurHook, ByModuleHook])
def test_a_changed_distribution_is_honoured_in_collection_training_and_predict(policy):
    model = small_model(policy=policy).learn(1)
    assert {step[2] for step in model.env.envs[0].log} == {1}
    assert model.logger.name_to_value["train/entropy_loss"] == pytest.approx(0, abs=1e-6)
    assert model.predict(np.zeros((9, 3)))[0].tolist() == [1] * 9


def test_overridden_features_are_honoured():
    class Blind(RecurrentActorCriticPolicy):
        def extract_features(self, obs):
            return 0 * super().extract_features(obs)

    model = small_model(policy=Blind)
    before = model.policy.lstm_actor.weight_ih_l0.clone()
    assert torch.equal(model.learn(1).policy.lstm_actor.weight_ih_l0, before)
    np.testing.assert_equal(model.predict(np.ones(3))[1], model.predict(-np.ones(3))[1])


class Viewing(BaseFeaturesExtractor):
    def __init__(self, space, features_dim=2 * 4 * 4):
        super().__init__(space, features_dim)
        self.convolution = nn.Conv2d(3, 2, 9, 9)

    def forward(self, images):
        return self.convolution(images).view(len(images), -1)


def test_a_custom_image_extractor_may_call_view_and_both_copies_train():
    options = {"features_extractor_class": Viewing, "share_features_extractor": False}
    policy = small_model(scripted_envs(observation_space=IMAGE), policy_kwargs=options).learn(1).policy
    assert (
        policy.pi_features_extractor.convolution.weight.grad.any()
        and policy.vf_features_extractor.convolution.weight.grad.any()
    )


def test_an_extractor_with_the_wrong_width_is_explained():
    options = {"features_extractor_class": Viewing, "features_extractor_kwargs": {"features_dim": 9}}
    with pytest.raises(ValueError, match="features_dim"):
        small_model(scripted_envs(observation_space=IMAGE), policy_kwargs=options).learn(1)


def test_observations_are_encoded_from_their_start():
    space = spaces.MultiDiscrete([2, 3], start=[-1, 4])
    policy = collected(small_model(Scripted(observation_space=space))).policy
    assert policy.extract_features(torch.tensor([[-1, 6], [0, 4]])).tolist() == [[1, 0, 0, 0, 1], [0, 1, 1, 0, 0]]


@pytest.mark.parametrize("n_steps", [1, 2])
def test_values_have_second_derivatives(n_steps):
    policy, obs = small_model().policy, torch.randn(4 * n_steps, 3, requires_grad=True)
    values = policy.predict_values(obs, policy.initial_states(4).vf, torch.zeros(4 * n_steps))
    (slope,) = torch.autograd.grad(values.sum(), obs, create_graph=True)
    assert torch.autograd.grad(slope.square().sum(), obs)[0].any()


class Cleaner(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)

    def forward(self, obs):
        return obs.nan_to_num(posinf=1.0)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_extractor_may_clean_observations(bad):
    def learnt(first_entry):
        env = TransformObservation(Scripted(), lambda obs: np.array([first_entry, *obs[1:]], np.float32), VECTOR)
        model = small_model(env, policy_kwargs={"features_extractor_class": Cleaner}).learn(1)
        return weights(model), torch.tensor(model.predict(np.array([first_entry, 0, 0]))[1][0])

    torch.testing.assert_close(learnt(bad), learnt(1.0 if bad == np.inf else 0.0))


def test_complex_weights_train():
    class Spectral(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)
            self.filter = nn.Parameter(torch.ones(3, dtype=torch.cfloat))

        def forward(self, obs):
            return (torch.fft.fft(obs) * self.filter).real

    assert (
        small_model(policy_kwargs={"features_extractor_class": Spectral}).learn(1).policy.features_extractor.filter != 1
    ).any()


@pytest.mark.parametrize("key", ["joint.pos", "type", "values", "training"])
def test_a_dict_key_need_not_be_a_module_name(key):
    def learnt(name):
        space = spaces.Dict([(name, VECTOR), ("b", spaces.Discrete(2))])
        return weights(small_model(Scripted(observation_space=space)).learn(1))

    assert torch.equal(learnt(key), learnt("plain"))


def test_float64_is_refused_with_its_cause():
    model = small_model()
    model.policy.double()
    with pytest.raises(TypeError, match=r"float64.*policy\.float"):
        model.learn(1)


@pytest.mark.parametrize("spaces_", [{"action_space": spaces.Discrete(2**40)}, {"observation_space": spaces.Discrete(2**42)}])
def test_an_oversize_space_is_refused_before_it_is_allocated(spaces_):
    with pytest.raises(ValueError, match="would need"):
        small_model(Scripted(**spaces_))


def test_oversize_states_are_refused_before_they_are_allocated():
    with pytest.raises(ValueError, match="states would need"):
        small_model(memory="transformer", policy_kwargs={"memory_kwargs": {"hidden_size": 256, "window": 10**9}})
