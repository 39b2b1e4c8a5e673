"""Absurd sizes are refused before anything is made for them. They run under a cap, so that a mistake cannot fill the RAM."""

import gymnasium as gym
import psutil
import pytest

from sb3_recurrent import DenseExtractor, RecurrentPPO, WindowExtractor
from tests.scripted import small_model

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="needs a cap on the address space")


@pytest.fixture(autouse=True)
def two_more_gib():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2 * 2**30, before[1]))
    yield
    process.rlimit(psutil.RLIMIT_AS, before)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"n_envs": 10**9}, "n_envs=1,000,000,000 environments with their rollout would need"),
        ({"n_envs": 20_000}, "The memory's states would need 3.7 GiB, but this machine has [12].[09] GiB"),
        ({"n_steps": 10**10}, "Lower `n_envs` or `n_steps`"),
        ({"policy_kwargs": {"memory_kwargs": {"window": 10**9}}}, "Lower its window"),
        ({"policy_kwargs": {"memory_kwargs": {"window": 10**20}}}, "`window` must be between"),
        ({"policy_kwargs": {"lstm_hidden_size": 10**12}}, "`hidden_size` must be between"),
        ({"policy_kwargs": {"n_lstm_layers": 10**9}}, "`n_layers` must be between"),
    ],
)
def test_auto_refuses_an_absurd_size_before_it_makes_a_second_environment(given, message):
    once = iter([gym.make("CartPole-v1")])
    with pytest.raises(ValueError, match=message):
        RecurrentPPO.auto(lambda: next(once), **given)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"encoder_size": 10**9}, "encoder_size"),
        ({"net_arch": [10**7]}, "net_arch"),
        ({"features_extractor_class": DenseExtractor, "features_extractor_kwargs": {"features_dim": 10**9}}, "features_dim"),
        ({"features_extractor_class": WindowExtractor, "features_extractor_kwargs": {"features_dim": 10**6}}, "features_dim"),
    ],
)
def test_an_absurd_layer_is_refused(options, name):
    with pytest.raises(ValueError, match=f"would need .* `{name}`"):
        RecurrentPPO.auto("CartPole-v1", 1, policy_kwargs=options)


def test_huge_limits_are_no_limits_or_are_named():
    assert small_model(sequence_length=10**30).learn(1).num_timesteps == 36
    for name, value in ("stats_window_size", 10**30), ("n_steps", 10**400):
        with pytest.raises(ValueError, match=name):
            small_model(**{name: value})
