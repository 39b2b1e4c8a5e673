"""What A2C, TRPO and ACKTR get from the shared base."""

import copy

import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_recurrent import RecurrentA2C, RecurrentACKTR, RecurrentPPO, RecurrentTRPO
from sb3_recurrent.envs import CueRecall
from tests.deploy.helpers import IMAGE, Noise
from tests.scripted import REMEMBERING_KINDS, small_model
from tests.toy_tasks import AnyActionRecall, Everything, MaskedRecall, Recall, many, play, reloaded, score

SEED = 0
BOX = spaces.Box(-1, 1, (1,))
QUICK = {
    RecurrentA2C: {"n_steps": 4, "learning_rate": 5e-3},
    RecurrentTRPO: {"n_steps": 16, "n_critic_updates": 2, "cg_max_steps": 5, "target_kl": 0.05, "learning_rate": 1e-2},
    RecurrentACKTR: {"n_steps": 16, "learning_rate": 0.5, "kfac_clip": 0.05},
}


@pytest.fixture(params=QUICK)
def algorithm(request):
    return request.param


def tiny(algorithm, env, **kwargs):
    settings = {"hidden_size": 16, "net_arch": [], "seed": SEED, "device": "auto"} | QUICK[algorithm]
    return small_model(env, algorithm=algorithm, **settings | kwargs)


def weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach()


def test_cue_recall_is_learnt_at_the_defaults(algorithm):
    env, n_steps = (
        make_vec_env(lambda: CueRecall(delay=3), 8),
        {RecurrentA2C: 8, RecurrentTRPO: 64, RecurrentACKTR: 20}[algorithm],
    )
    model = algorithm("MlpLstmPolicy", env, n_steps=n_steps, policy_kwargs={"lstm_hidden_size": 32}, seed=SEED)
    for _ in range(10):
        if (accuracy := score(model.learn(3584, reset_num_timesteps=False), CueRecall(delay=3))) > 0.95:
            break
    assert accuracy > 0.95  # Without memory the best is 0.5.


@pytest.mark.parametrize("memory", REMEMBERING_KINDS)
def test_acktr_learns_with_every_memory(memory):
    """For each memory, A2C's own tests compare it with PPO, and TRPO's check its Fisher matrix."""
    options = {"memory_kwargs": {"hidden_size": 16} | ({"window": 4} if memory == "transformer" else {})}
    model = tiny(RecurrentACKTR, many(Recall), memory=memory, policy_kwargs=options).learn(2000)
    assert score(reloaded(model), Recall()) > 0.95


@pytest.mark.parametrize("algorithm", [RecurrentTRPO, RecurrentACKTR])  # A2C is a special case of PPO.
@pytest.mark.parametrize(
    ("make_env", "options"),
    [
        pytest.param(MaskedRecall, {}, id="masks"),
        pytest.param(lambda: AnyActionRecall(spaces.Tuple([BOX, spaces.Discrete(2)])), {}, id="mixed"),
        pytest.param(lambda: AnyActionRecall(spaces.MultiBinary(2)), {"normalize_value": True}, id="bits"),
        pytest.param(lambda: AnyActionRecall(BOX), {"action_std": 0.5}, id="fixed deviation"),
        pytest.param(
            lambda: AnyActionRecall(BOX),
            {"use_sde": True, "sde_sample_freq": 1, "policy_kwargs": {"squash_output": True, "log_std_init": -1}},
            id="squashed gSDE",
        ),
    ],
)
def test_every_kind_of_action_is_learnt(algorithm, make_env, options):
    assert score(tiny(algorithm, many(make_env), **options).learn(3000), make_env()) > 0.8


@pytest.mark.parametrize(
    ("make_env", "options"),
    [
        pytest.param(Everything, {"policy_kwargs": {"critic_only_keys": ["secret"]}}, id="nested"),
        pytest.param(lambda: Noise(IMAGE), {"policy": "CnnLstmPolicy"}, id="images"),
        pytest.param(Noise, {"policy_kwargs": {"critic_memory": "detached", "reset_memory": False}}, id="detached"),
        pytest.param(Noise, {"policy_kwargs": {"critic_memory": "none"}, "sequence_length": 2}, id="no critic memory"),
    ],
)
def test_policy_options_train_actor_and_critic(algorithm, make_env, options):
    model = tiny(algorithm, many(make_env, 2), **options)
    modules = model.policy.actor_memory, model.policy.value_net
    before = [weights(module) for module in modules]
    model.learn(32)
    assert not any(map(torch.equal, map(weights, modules), before))


def test_a_loaded_model_goes_on_exactly(algorithm):
    model = tiny(algorithm, many(lambda: Recall(length=3), 2), normalize_value=True).learn(32)
    twin = reloaded(model, copy.deepcopy(model.get_env()), force_reset=False)
    for each in model, twin:
        each.learn(64, reset_num_timesteps=False)
    assert torch.equal(weights(twin.policy), weights(model.policy))


def test_another_algorithms_file_is_refused(algorithm, tmp_path):
    tiny(algorithm, Recall()).save(tmp_path / "model")
    with pytest.raises(ValueError, match=algorithm.__name__):
        RecurrentPPO.load(tmp_path / "model")


def test_cloning_hands_over_through_the_critics_warm_up(algorithm):
    model = tiny(algorithm, many(Recall, 2))
    model.pretrain(play(Recall(), lambda env: env.answer(), 32), n_epochs=30, learning_rate=3e-2, critic_warmup=1)
    cloned = weights(model.policy.actor_memory)
    assert torch.equal(weights(model.learn(1).policy.actor_memory), cloned)
    assert not torch.equal(weights(model.learn(1).policy.actor_memory), cloned)
    assert score(model, Recall()) > 0.95
