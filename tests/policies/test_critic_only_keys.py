import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_recurrent import WindowExtractor
from sb3_recurrent.memory import MEMORY_KINDS
from tests.toy_tasks import Everything, Recall, many, reloaded, replay_error, score, sharpen, tiny_model

SECRET = {"critic_only_keys": ["secret"]}


class SecretBonus(Recall):
    """`Recall`, plus a bonus of 0 or 1 that only the key "secret" foretells."""

    observation_space = spaces.Dict(cue=spaces.Box(-1, 1, (1,)), secret=spaces.Box(-1, 1, (1,)))

    def observe(self, sign):
        if sign:
            self.bonus = self.np_random.integers(2)
        return {"cue": super().observe(sign), "secret": np.array([self.bonus], np.float32)}

    def reward(self, action):
        return super().reward(action) + self.bonus


class WithoutSecret(Recall):
    observation_space = spaces.Dict(cue=spaces.Box(-1, 1, (1,)))

    def observe(self, sign):
        return {"cue": super().observe(sign)}


def first_value(model, secret):
    obs, _ = model.policy.obs_to_tensor({"cue": np.ones(1), "secret": np.array([secret])})
    return model.policy.predict_values(obs, model.policy.initial_states(1).vf, torch.ones(1)).item()


def test_the_critic_learns_the_secret_and_the_actor_the_task():
    model = reloaded(tiny_model(many(SecretBonus), policy_kwargs=SECRET).learn(2500))
    assert first_value(model, 1) - first_value(model, 0) == pytest.approx(1, abs=0.25)
    assert score(model, WithoutSecret()) > 0.9


@pytest.mark.parametrize(("memory", "critic_memory"), [*((memory, "separate") for memory in MEMORY_KINDS), ("lstm", "none")])
def test_no_action_depends_on_the_secret(memory, critic_memory):
    model = sharpen(tiny_model(SecretBonus(), memory, SECRET | {"critic_memory": critic_memory}))
    assert replay_error(model) < 1e-5
    batch = next(model.rollout_buffer.minibatches())
    inputs = [batch.observations[key].requires_grad_() for key in ("cue", "secret")]
    values, log_prob, _ = model.policy.evaluate_sequences(batch)
    by_cue, by_secret = torch.autograd.grad(log_prob.sum(), inputs, retain_graph=True, materialize_grads=True)
    assert by_cue.any()
    assert not by_secret.any()
    assert torch.autograd.grad(values.sum(), inputs[1])[0].any()


def test_predict_ignores_the_secret():
    model, cue = tiny_model(SecretBonus(), policy_kwargs=SECRET), {"cue": np.ones(1)}
    np.testing.assert_array_equal(model.predict(cue)[1], model.predict(cue | {"secret": np.full(1, np.nan)})[1])


@pytest.mark.parametrize(
    ("policy_kwargs", "message"),
    [
        (SECRET | {"critic_memory": "shared"}, "leaking them to the actor"),
        (SECRET | {"critic_memory": "detached"}, "leaking them to the actor"),
        (SECRET | {"shared_lstm": True}, "leaking them to the actor"),
        ({"critic_only_keys": ["secrt"]}, "Did you mean `secret`"),
        ({"critic_only_keys": ["secret", "cue"]}, "Leave the actor at least one"),
    ],
)
def test_leaks_and_wrong_keys_are_refused(policy_kwargs, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(SecretBonus(), policy_kwargs=policy_kwargs)


def test_all_features_are_learnt_together():
    """A privileged critic, a window in nested observations, masked mixed actions and schedules, with a save midway."""
    policy_kwargs = SECRET | {"features_extractor_class": WindowExtractor, "features_extractor_kwargs": {"features_dim": 8}}
    schedules = {"action_std": lambda left: 0.3 + 0.3 * left, "ent_coef": "lin_0.01", "critic_learning_rate": "lin_0.01"}
    model = tiny_model(many(Everything), "lstm", policy_kwargs, learning_rate=5e-3, **schedules).learn(1000)
    model = reloaded(model, many(Everything)).learn(1500, reset_num_timesteps=False)
    assert score(model, Everything()) > 0.8
