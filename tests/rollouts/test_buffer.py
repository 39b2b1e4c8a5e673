import numpy as np
import pytest
import torch

from sb3_recurrent import RecurrentRolloutBuffer
from tests.scripted import IMAGE, OBSERVATION_SPACES, collected, scripted_envs, small_model


def test_images_are_stored_and_served_as_uint8_in_the_shape_that_sb3_uses():
    model = collected(small_model(scripted_envs(observation_space=IMAGE)), n_rollouts=1)
    stored = model.rollout_buffer.observations
    assert (stored.dtype, stored.shape) == (np.uint8, (12, 3, 3, 36, 36))
    np.testing.assert_array_equal(stored[4, 1], model.env.unwrapped.envs[1].log[4][0].transpose(2, 0, 1))
    (batch,) = model.rollout_buffer.get()
    assert batch.observations.dtype == torch.uint8
    np.testing.assert_array_equal(batch.observations[:12], stored[:, 0])


def test_dict_observations_pad_key_by_key():
    (batch,) = collected(
        small_model(scripted_envs([[5, 7]], observation_space=OBSERVATION_SPACES["dict"]))
    ).rollout_buffer.get()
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
    assert next(model.rollout_buffer.get()).number.tolist() == list(range(100, 112))


def test_an_unfinished_rollout_is_refused():
    with pytest.raises(ValueError, match="holds 0 of 12 steps"):
        small_model().rollout_buffer.get()
