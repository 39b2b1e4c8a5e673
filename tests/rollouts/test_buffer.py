import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent import RecurrentRolloutBuffer
from sb3_recurrent.rollouts.buffer import choose_gae_lambda
from tests.scripted import IMAGE, KINDS, OBSERVATION_SPACES, assert_replays, collected, scripted_envs, sharpened, small_model


def test_images_are_stored_and_served_as_uint8_in_the_shape_that_sb3_uses():
    model = collected(small_model(scripted_envs(observation_space=IMAGE)), n_rollouts=1)
    stored = model.rollout_buffer.observations
    assert (stored.dtype, stored.shape) == (np.uint8, (12, 3, 3, 36, 36))
    np.testing.assert_array_equal(stored[4, 1], model.env.unwrapped.envs[1].log[4][0].transpose(2, 0, 1))
    (batch,) = model.rollout_buffer.minibatches()
    assert batch.observations.dtype == torch.uint8
    np.testing.assert_array_equal(batch.observations[:12], stored[:, 0])


def test_dict_observations_pad_key_by_key():
    (batch,) = collected(
        small_model(scripted_envs([[5, 7]], observation_space=OBSERVATION_SPACES["dict"]))
    ).rollout_buffer.minibatches()
    shapes = {key: part.shape for key, part in batch.padded().observations.items()}
    assert shapes == {"image": (7, 2, 3, 36, 36), "symbol": (7, 2), "vector": (7, 2, 3)}


def test_a_subclass_can_add_a_field():
    class Numbered(RecurrentRolloutBuffer):
        def __init__(self, *args, first, **kwargs):
            super().__init__(*args, **kwargs)
            self.first = first

        def add(self, *args, **extras):
            super().add(*args, **extras, number=np.full(self.n_envs, self.first + self.pos))

    model = small_model(scripted_envs([[99]]), rollout_buffer_class=Numbered, rollout_buffer_kwargs={"first": 100}).learn(1)
    assert next(model.rollout_buffer.minibatches()).number.tolist() == list(range(100, 112))


def test_an_argument_that_the_buffer_lacks_is_named():
    with pytest.raises(TypeError, match=r"RecurrentRolloutBuffer.*'first'"):
        small_model(rollout_buffer_kwargs={"first": 100})


def test_an_unfinished_rollout_is_refused():
    with pytest.raises(ValueError, match="holds 0 of 12 steps"):
        small_model().rollout_buffer.minibatches()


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


def test_a_pickled_model_is_small_and_trains_from_the_right_states():
    model = sharpened(small_model(gym.make("CartPole-v1"), n_steps=256, n_epochs=1, batch_size=None))
    pickled = cloudpickle.dumps(collected(model, n_rollouts=1))
    assert len(pickled) < 500_000  # The states take 32 kB; a copy of them for each step would take 8 MB.
    assert_replays(cloudpickle.loads(pickled))


def test_fields_replaced_after_a_look_at_the_batches_are_trained_on():
    model = collected(small_model(normalize_advantage=False))
    next(model.rollout_buffer.minibatches())
    model.rollout_buffer.advantages = np.zeros_like(model.rollout_buffer.advantages)
    model.train()
    assert model.logger.name_to_value["train/policy_gradient_loss"] == 0


COINS = np.tile([1.0, -1.0], 50)


@pytest.mark.parametrize(
    ("errors", "rewards", "expected"),
    [
        (COINS, COINS, 0.3),  # The kurtosis is 1, and 1 - 2 / 1 is below the floor.
        (np.r_[COINS, np.zeros(900)], np.r_[COINS, np.zeros(900)], 0.8),  # One step in ten: 1 - 2 / 10.
        (np.r_[COINS, np.zeros(9900)], np.r_[COINS, np.zeros(9900)], 0.95),
        (COINS, np.ones(100), 0.95),
        (COINS, np.tile([1.0, 1, -1, -1], 25), 0.95),  # The rewards explain none of the errors.
        (np.zeros(100), COINS, 0.95),
    ],
)
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_lambda_is_low_only_where_surprising_rewards_are_dense(errors, rewards, expected, unit):
    assert choose_gae_lambda(unit * errors, unit * rewards) == pytest.approx(expected)


@pytest.mark.parametrize(("steps_per_surprise", "expected"), [(1, 0.9), (16, 1 - 1 / 16), (100, 0.95)])
def test_in_steering_lambda_is_lower_where_any_surprises_are_dense(steps_per_surprise, expected):
    errors, rewards = (np.r_[it, np.zeros(100 * steps_per_surprise - 100)] for it in (COINS, np.tile([1.0, 1, -1, -1], 25)))
    assert choose_gae_lambda(errors, rewards, is_steering=True) == pytest.approx(expected)


def test_the_advantages_are_those_of_the_lambda_that_was_chosen():
    chosen = collected(small_model(gae_lambda="auto"), 1).rollout_buffer
    fixed = collected(small_model(gae_lambda=chosen.last_gae_lambda), 1).rollout_buffer
    assert chosen.gae_lambda == "auto" and 0.3 <= chosen.last_gae_lambda < 0.95  # The scripted rewards are pure noise.
    np.testing.assert_array_equal(chosen.advantages, fixed.advantages)
