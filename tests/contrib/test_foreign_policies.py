"""Scripts that patch, replace or extend sb3-contrib's policy in other ways than overriding a method."""

import io

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent import policies as contrib
from torch import nn

from sb3_recurrent import RecurrentActorCriticPolicy, RecurrentPPO
from tests.scripted import VECTOR, scripted_envs, small_model, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*which is slower")


class Foreign(contrib.RecurrentActorCriticPolicy):
    pass


class CopiedSetup(RecurrentPPO):
    _setup_model = sb3_contrib.RecurrentPPO._setup_model


def plain_envs(**kwargs):
    return scripted_envs(action_space=spaces.Discrete(3), **kwargs)


def test_a_copied_setup_with_a_foreign_policy_saves_before_learning_and_loads():
    model, file = small_model(plain_envs(), algorithm=CopiedSetup, policy=Foreign), io.BytesIO()
    model.save(file)
    assert torch.equal(weights(CopiedSetup.load(file, device="cpu")), weights(model))


def test_a_foreign_policy_survives_two_rounds_of_saving(tmp_path):
    policy = first = small_model(plain_envs(), policy=Foreign).policy
    for _ in range(2):
        policy.save(tmp_path / "policy")
        policy = type(policy).load(tmp_path / "policy", "cpu")
    torch.testing.assert_close(policy.state_dict(), first.state_dict(), atol=0, rtol=0)


def with_attribute(base, name):
    def __init__(self, *args, **kwargs):
        base.__init__(self, *args, **kwargs)
        setattr(self, name, nn.Identity())

    return type("Own", (base,), {"__init__": __init__})


@pytest.mark.parametrize("base", [contrib.RecurrentActorCriticPolicy, RecurrentActorCriticPolicy])
def test_a_users_own_reward_predictor_is_left_alone(base):
    assert small_model(plain_envs(), policy=with_attribute(base, "reward_predictor")).learn(1)._n_updates == 2


def test_an_attribute_that_we_would_overwrite_is_named():
    with pytest.raises(TypeError, match="`action_adapter`"):
        small_model(plain_envs(), policy=with_attribute(contrib.RecurrentActorCriticPolicy, "action_adapter"))


def test_a_patch_of_the_distribution_decides_the_actions():
    model = small_model(plain_envs())
    stock = model.policy.action_dist.proba_distribution
    model.policy.action_dist.proba_distribution = lambda action_logits: stock(action_logits + torch.tensor([0, 0, 50]))
    assert (model.learn(1).rollout_buffer.actions == 2).all()


def test_an_own_reset_noise_makes_the_noise_in_collection():
    class Quiet(RecurrentActorCriticPolicy):
        def reset_noise(self, n_envs=1):
            super().reset_noise(n_envs)
            self.action_dist.exploration_matrices.zero_()

    model = small_model(scripted_envs(action_space=spaces.Box(-1, 1, (2,))), policy=Quiet, use_sde=True)
    nn.init.zeros_(model.policy.action_net.weight)
    assert not model.learn(1).rollout_buffer.actions.any()


def test_a_pre_hook_on_every_module_runs_where_it_can_and_is_warned_about():
    model, calls = small_model(), []
    model.policy.apply(lambda module: module.register_forward_pre_hook(lambda module, _: calls.append(type(module))))
    with pytest.warns(UserWarning, match="hook"):
        model.learn(1)
    assert nn.LSTM in calls


@pytest.mark.skipif(torch.backends.quantized.engine == "none", reason="torch has no quantised kernels here")
@pytest.mark.filterwarnings("ignore")
def test_a_quantised_policy_predicts():
    policy = small_model().policy
    quantised = torch.ao.quantization.quantize_dynamic(policy, {nn.LSTM, nn.Linear})
    np.testing.assert_allclose(quantised.predict(np.ones(3))[1], policy.predict(np.ones(3))[1], atol=0.1)


def test_our_policies_count_as_sb3_contribs_of_the_same_name():
    policy = small_model(scripted_envs(observation_space=spaces.Dict(a=VECTOR))).policy
    assert isinstance(policy, contrib.RecurrentMultiInputActorCriticPolicy)
    assert not isinstance(policy, contrib.RecurrentActorCriticCnnPolicy)
