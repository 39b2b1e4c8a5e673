import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent.vec_env.episodes import play
from sb3_recurrent.vec_env.normalization import ObservationScaler
from tests.scripted import VECTOR, scripted_envs


def test_play_tells_the_actor_where_episodes_start():
    env, told = scripted_envs([[2], [-3]]), []

    def act(obs, starts):
        told.append(starts.tolist())
        return np.zeros(2, int)

    outcomes = list(itertools.islice(play(env, act), 4))
    assert told == [[True, True], [False, False], [True, False], [False, True]]
    assert [outcome.episode_starts.tolist() for outcome in outcomes] == told
    assert [len(single.log) for single in env.envs] == [4, 4]


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_the_scaler_does_what_vec_normalize_did_when_it_was_made(convert):
    env = VecNormalize(scripted_envs(observation_space=spaces.Dict(a=VECTOR, b=VECTOR)), clip_obs=1.2, norm_obs_keys=["a"])
    env.reset()
    raw = {key: 2 * part for key, part in env.get_original_obs().items()}
    scaler, expected = ObservationScaler(env), env.normalize_obs(raw)
    env.step(np.zeros(3, int))
    for key, part in raw.items():
        np.testing.assert_allclose(scaler.apply(key, convert(part)), expected[key], atol=1e-6)
