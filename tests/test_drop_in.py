"""Things that scripts written for sb3-contrib do to a model."""

import io
import math

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize
from torch import nn
from torch.nn.utils import prune

from sb3_recurrent import Memory, RecurrentActorCriticPolicy, RecurrentPPO, RecurrentRolloutBuffer
from sb3_recurrent.memory import MEMORY_KINDS
from tests.scripted import KINDS, EachStep, Scripted, collected, scripted_envs, sharpened, small_model, weights
from tests.test_promises import assert_gae, assert_replay, epoch

BOX = spaces.Box(-1, 1, (8,))


def assert_replays(model):
    assert_replay(collected(model), epoch(model, 5))


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_normalised_whole_numbers_are_stored_as_fractions(dtype):
    assert_replays(small_model(VecNormalize(scripted_envs(observation_space=spaces.Box(0, 255, (3,), dtype)))))


@pytest.mark.parametrize("memory", KINDS)
def test_a_collector_may_add_the_unreset_state(memory):
    class Unreset(RecurrentRolloutBuffer):
        def add(self, *step):
            super().add(*step[:-1], model._last_lstm_states)

    model = sharpened(small_model(memory=memory, rollout_buffer_class=Unreset))
    assert_replays(model)


class Thrifty(VecEnvWrapper):
    """Returns the same arrays each time, with Discrete observations as a column and no final observations."""

    def reset(self):
        self.obs, self.dones = self.venv.reset()[:, None], np.zeros(self.num_envs, bool)
        return self.obs

    def step_wait(self):
        self.obs[:, 0], rewards, self.dones[:], infos = self.venv.step_wait()
        return self.obs, rewards, self.dones, [info | {"terminal_observation": None} for info in infos]


def test_a_vec_env_that_reuses_its_arrays():
    assert_replays(small_model(Thrifty(scripted_envs(observation_space=spaces.Discrete(5)))))


def test_a_pickled_model_is_small_and_trains_from_the_right_states():
    model = sharpened(small_model(gym.make("CartPole-v1"), n_steps=256, n_epochs=1, batch_size=None))
    pickled = cloudpickle.dumps(collected(model, n_rollouts=1))
    assert len(pickled) < 500_000  # The states take 32 kB; a copy of them for each step would take 8 MB.
    assert_replays(cloudpickle.loads(pickled))


def test_a_deviation_shared_by_all_actions():
    model = small_model(scripted_envs(action_space=BOX))
    model.policy.log_std = nn.Parameter(torch.full((1,), -3.0))
    assert_replays(model)
    assert model.rollout_buffer.actions.std() == pytest.approx(math.exp(-3), rel=0.2)


def test_a_callback_may_replace_the_deviation_and_the_memorys_weights():
    def change(callback):
        if callback.n_calls == 4:
            policy = callback.model.policy
            policy.log_std.data = torch.full((8,), -6.0)
            for weight in policy.lstm_critic.parameters():
                weight.data = torch.zeros_like(weight)

    buffer = small_model(scripted_envs([[1]], action_space=BOX)).learn(1, EachStep(change)).rollout_buffer
    assert buffer.actions[:4].std() > 0.5 > 0.02 > buffer.actions[4:].std()
    assert buffer.values[:4].all() and not buffer.values[4:].any()


def test_stochastic_predict_uses_the_learnt_gsde_noise():
    model = small_model(scripted_envs(action_space=BOX), use_sde=True)
    model.policy.log_std.data.fill_(-8)
    sampled, likeliest = (model.learn(1 - mode).predict(np.ones(3), deterministic=mode)[0] for mode in (0, 1))
    assert 0 < np.abs(sampled - likeliest).max() < 1e-2


def test_changes_after_construction_that_training_would_miss_are_refused():
    model = small_model()
    with pytest.raises(TypeError, match=r"lstm_actor\.load_state_dict"):
        model.policy.lstm_actor = small_model().policy.lstm_actor
    prune.l1_unstructured(model.policy.lstm_actor, "weight_hh_l0", 0.5)
    with pytest.raises(TypeError, match="parametrize"):
        model.learn(1)
    model.policy.evaluate_actions = lambda *_: None
    with pytest.raises(TypeError, match="overrides `evaluate_actions`"):
        model.learn(1)


def test_a_compiled_policy_trains_and_saves_as_a_plain_one():
    plain, model, file = small_model().learn(1), small_model(), io.BytesIO()
    model.policy = torch.compile(model.policy)
    with pytest.warns(UserWarning, match=r"torch\.compile"):
        model.learn(1).save(file)
    assert torch.equal(weights(RecurrentPPO.load(file, device="cpu")), weights(plain))


def test_a_compiled_policy_takes_parameters():
    trained, model = small_model().learn(1), small_model(seed=1)
    model.policy = torch.compile(model.policy)
    model.set_parameters(trained.get_parameters())
    assert torch.equal(weights(model), weights(trained))
    torch.testing.assert_close(*(list(each.policy.optimizer.state.values()) for each in (model, trained)), rtol=0, atol=0)


def test_learning_rates_assigned_between_calls_take_effect():
    model = small_model().learn(1)
    model.learning_rate, model.critic_learning_rate = 1e-6, 0.1
    assert [group["lr"] for group in model.learn(1).policy.optimizer.param_groups] == [1e-6, 0.1]
    model.lr_schedule = lambda _: 0.5
    assert model.learn(1).policy.optimizer.param_groups[0]["lr"] == 0.5


def test_a_callback_may_change_the_environment_but_not_reset_it():
    model, harder = small_model(), scripted_envs([[2]] * 3)
    harder.reset()
    model.learn(72, EachStep(lambda callback: model.set_env(harder, force_reset=False) if callback.n_calls == 5 else None))
    assert len(harder.envs[0].log) == 12
    with pytest.raises(ValueError, match="Stop `learn`"):
        model.learn(72, EachStep(lambda _: model.set_env(harder)))


def test_fields_replaced_after_a_look_at_the_batches_are_trained_on():
    model = collected(small_model(normalize_advantage=False))
    next(model.rollout_buffer.get())
    model.rollout_buffer.advantages = np.zeros_like(model.rollout_buffer.advantages)
    model.train()
    assert model.logger.name_to_value["train/policy_gradient_loss"] == 0


def test_learning_without_an_end_until_a_callback_stops_it():
    assert small_model().learn(math.inf, EachStep(lambda callback: callback.n_calls < 30)).num_timesteps == 90


class Narrow(RecurrentActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs, lstm_hidden_size=5)


def test_a_policy_that_fixes_an_argument_saves_and_loads(tmp_path):
    RecurrentPPO(Narrow, Scripted(), policy_kwargs={"n_lstm_layers": 2}).policy.save(tmp_path / "policy")
    assert Narrow.load(tmp_path / "policy").lstm_hidden_state_shape == (2, 1, 5)


def test_values_of_single_steps_have_second_derivatives():
    policy, obs = small_model().policy, torch.randn(4, 3, requires_grad=True)
    (slope,) = torch.autograd.grad(
        policy.predict_values(obs, policy.initial_states(4).vf, torch.zeros(4)).sum(), obs, create_graph=True
    )
    assert torch.autograd.grad(slope.square().sum(), obs)[0].any()


class Negating:
    def step(self, x, state):
        return super().step(-x, state)


@pytest.mark.parametrize("memory", ["lstm", "gru", "transformer"])
def test_a_subclass_of_a_built_in_memory_is_honoured(memory):
    model = small_model(memory=type("Negated", (Negating, MEMORY_KINDS[memory]), {}))
    assert_replays(model)
    assert_gae(model)


@pytest.mark.parametrize(
    ("start", "step", "message"),
    [
        (0, lambda x, h: (x, (h + x,)), r"which is \[\(torch.int64"),
        (0.0, lambda x, h: (x, (h.add_(x),)), "changes the state"),
        (0.0, lambda x, h: (h + x, (h + x,)), r"got torch.float32 of \[1, 3, 3\]"),
        (0.0, lambda x, h: (x, h + x), "must return a tuple like"),
    ],
)
def test_a_memory_that_breaks_the_interface_is_told_how(start, step, message):
    class Broken(Memory):
        output_size = 3

        def __init__(self, input_size):
            super().__init__()

        def initial_state(self, batch_size):
            return (torch.full((1, batch_size, 3), start),)

        def step(self, x, state):
            return step(x, *state)

    with pytest.raises(TypeError, match=message):
        RecurrentPPO("MlpLstmPolicy", Scripted(), policy_kwargs={"memory": Broken})
