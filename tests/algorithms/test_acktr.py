"""What is ACKTR's own. `test_family.py` has what it shares with the others."""

import copy
import math
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn

from sb3_recurrent import Kfac, RecurrentA2C, RecurrentACKTR, RecurrentActorCriticPolicy
from tests.scripted import CRITIC_MODES, IMAGE, KINDS, Scripted, collected, scripted_envs, small_model, weights
from tests.toy_tasks import reloaded

acktr = partial(small_model, algorithm=RecurrentACKTR)
BOX = spaces.Box(-1, 1, (2,))
EXTRAS = {"previous_action": True, "clock": True, "encoder_size": 6, "predict_reward": True, "normalize_observations": True}


def factors(model, weight):
    state = model.policy.optimizer.state[weight]
    return state["rows_covariance"], state["columns_covariance"]


def test_the_defaults_are_those_of_stable_baselines_2_without_clipping():
    model = acktr()
    names = ["gamma", "n_steps", "ent_coef", "vf_coef", "vf_fisher_coef", "max_grad_norm", "kfac_clip", "kfac_update"]
    assert [getattr(model, name) for name in names] == [0.99, 20, 0.01, 0.25, 1, math.inf, 0.001, 1]
    assert model.lr_schedule(1) == 0.25
    assert [model.policy.optimizer.defaults[name] for name in ("momentum", "damping", "decay")] == [0.9, 0.01, 0.99]
    continuous = acktr(scripted_envs(action_space=BOX))
    assert [it.normalize_advantage for it in (model, continuous, reloaded(continuous))] == [False, True, True]


def test_the_gradient_is_a2cs():
    settings = {"n_steps": 12, "ent_coef": 0.1, "vf_coef": 0.3, "normalize_advantage": True, "policy_kwargs": EXTRAS}
    settings["max_grad_norm"] = math.inf
    ours, a2c = (
        [weight.grad for weight in small_model(algorithm=algorithm, **settings).learn(1).policy.parameters()]
        for algorithm in (RecurrentACKTR, RecurrentA2C)
    )
    torch.testing.assert_close(ours, a2c)


@pytest.mark.parametrize("normalize_value", [False, True])
def test_the_heads_factors_are_those_of_gaussians(normalize_value):
    """The deviations are 0.5 for the actions, and 1/3 for the critic. The rollout's own actions must play no part."""
    options = {"n_steps": 40, "vf_fisher_coef": 1.5, "action_std": 0.5, "learning_rate": 0, "normalize_value": normalize_value}
    model = collected(acktr(scripted_envs(action_space=BOX), **options), 1)
    model.rollout_buffer.actions += 10
    model.rollout_buffer.returns *= 10
    for _ in range(20):
        model.train()
    torch.testing.assert_close(factors(model, model.policy.action_net.weight)[0], 4 * torch.eye(2), atol=0.6, rtol=0)
    assert factors(model, model.policy.value_net.weight)[0].item() == pytest.approx(9, rel=0.15)


def test_an_illegal_action_is_never_sampled():
    class Masked(Scripted):
        def action_masks(self):
            return [True, False, True]

    model = acktr(Masked()).learn(1)
    variances = factors(model, model.policy.action_net.weight)[0].diagonal()
    assert variances.tolist() == pytest.approx([0.25, 0, 0.25], abs=0.01) and variances[1] == 0


@pytest.mark.parametrize("critic", CRITIC_MODES)
def test_the_memorys_input_factor_counts_each_real_step_once(critic):
    model = acktr(critic=critic).learn(1)
    observations = torch.as_tensor(model.rollout_buffer.observations).reshape(-1, 3)
    _, inputs = factors(model, model.policy.actor_memory.rnn.weight_ih_l0)
    torch.testing.assert_close(inputs[:3, :3], observations.T @ observations / 60)


def test_an_update_moves_the_policy_as_far_as_the_trust_region_allows():
    """With one layer under Gaussian actions K-FAC is exact but for sampling, so the true divergence shows the bound."""
    options = {"optimizer_kwargs": {"momentum": 0, "damping": 1e-6}}
    settings = {"n_steps": 400, "learning_rate": 100, "kfac_clip": 0.004, "action_std": 0.5, "policy_kwargs": options}
    model = collected(acktr(scripted_envs(action_space=BOX), **settings), 1)
    model.policy.requires_grad_(False).action_net.requires_grad_(True)
    (batch,) = model.learner.minibatches(None)
    before = model.policy.replay_actor(batch)
    model.train()
    assert before.kl_divergence(model.policy.replay_actor(batch)).mean().item() == pytest.approx(0.002, rel=0.2)


@pytest.mark.parametrize(
    "options",
    [
        *({"memory": kind, "policy_kwargs": {"n_lstm_layers": 2}} for kind in KINDS),
        {"memory": ["gru", "sums"], "policy_kwargs": EXTRAS},
        {
            "default_env": partial(scripted_envs, observation_space=IMAGE),
            "policy_kwargs": {"features_extractor_kwargs": {"features_dim": 4}},
        },
    ],
    ids=[*KINDS, "composite", "images"],
)
def test_every_linear_map_is_factored_and_training_resumes_exactly(options):
    model = acktr(n_steps=6, learning_rate=0.25, kfac_update=2, critic_learning_rate=0.1, **options).learn(1)
    policy = model.policy
    for name, module in policy.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d) and not name.startswith("reward_predictor"):
            assert factors(model, module.weight)[0].any(), name
        if isinstance(module, nn.RNNBase):
            assert all(factors(model, layer[0])[0].any() for layer in module.all_weights), name
            assert not any("diagonal" in policy.optimizer.state[weight] for weight in module.parameters())
        if isinstance(module, nn.LayerNorm):
            assert policy.optimizer.state[module.weight]["diagonal"].any(), name

    twin = reloaded(model, copy.deepcopy(model.get_env().unwrapped), force_reset=False, allow_code=False)
    for each in model, twin:
        each.learn(36, reset_num_timesteps=False)
    assert torch.equal(weights(twin), weights(model))


def test_load_can_change_the_trust_region():
    model = reloaded(acktr().learn(1), scripted_envs(), kfac_clip=0.5, kfac_update=3).learn(1)
    assert [model.policy.optimizer.param_groups[0][name] for name in ("kl_clip", "refresh_every")] == [0.5, 3]


@pytest.mark.parametrize(("name", "value"), [("kfac_clip", 0), ("kfac_update", 0), ("vf_fisher_coef", -1)])
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        acktr(**{name: value})
    with pytest.raises(ValueError, match=name):
        reloaded(acktr(), scripted_envs(), **{name: value}).learn(1)


def test_only_kfac_can_be_the_optimizer():
    assert type(acktr().policy.optimizer) is Kfac
    with pytest.raises(TypeError, match="must be `Kfac`, not Adam"):
        acktr(policy_kwargs={"optimizer_class": torch.optim.Adam}).learn(1)


@pytest.mark.filterwarnings("ignore:.*which is slower")
def test_a_policy_with_sb3_contribs_methods_is_refused():
    class Own(RecurrentActorCriticPolicy):
        def evaluate_actions(self, *args):
            return super().evaluate_actions(*args)

    with pytest.raises(TypeError, match=r"ACKTR.*`evaluate_actions`"):
        acktr(policy=Own).learn(1)


def test_an_optimizer_option_that_the_model_would_overwrite_is_refused():
    with pytest.raises(ValueError, match="`kfac_clip`"):
        RecurrentACKTR("MlpLstmPolicy", "CartPole-v1", policy_kwargs={"optimizer_kwargs": {"kl_clip": 0.5}})


def test_a_wide_one_hot_observation_gets_no_large_factor():
    model = acktr(scripted_envs(observation_space=spaces.Discrete(5000)), memory="gru").learn(1)
    _, inputs = factors(model, model.policy.actor_memory.rnn.weight_ih_l0)
    counts = torch.as_tensor(model.rollout_buffer.observations).flatten().long().bincount(minlength=5000)
    torch.testing.assert_close(inputs, 2 * torch.cat([counts / 60, torch.ones(1)]))  # Each step has its code and a bias.
