"""What follows the steps of a model's whole life, and the number of its environments."""

import io
import warnings

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env

from sb3_recurrent import DecaySchedule, RecurrentACKTR, RecurrentPPO
from sb3_recurrent.memory.inputs import Change
from tests.scripted import ORDERS, Scripted, scripted_envs, small_auto, small_model, weights
from tests.toy_tasks import reloaded

STEADY = DecaySchedule(0.01, halved_at=1, floor=0.01)


def rate_of(model):
    return model.policy.optimizer.param_groups[0]["lr"]


def decaying(**settings):
    """Its rollouts have 36 steps."""
    return small_model(learning_rate=DecaySchedule(0.012, halved_at=36, floor=0.002), **settings)


@pytest.mark.parametrize("resets", [True, False])
def test_the_rate_goes_on_falling_over_calls_and_after_load(resets):
    model, rates = decaying(), []
    for call in range(6):
        model = reloaded(model, scripted_envs()) if call == 2 else model
        rates.append(rate_of(model.learn(36, reset_num_timesteps=resets)))
    assert rates == pytest.approx([0.006, 0.004, 0.003, 0.0024, 0.002, 0.002]) and model.age == 216


def test_the_age_comes_with_the_parameters_and_a_shared_schedule_serves_each_model():
    old = decaying().learn(72)
    old.save(file := io.BytesIO())
    for source in old.get_parameters(), file:
        new = small_model(learning_rate=old.learning_rate)
        new.set_parameters(source)
        assert rate_of(new.learn(36)) == pytest.approx(0.003)
    assert rate_of(small_model(learning_rate=old.learning_rate).learn(36)) == pytest.approx(0.006)


def test_an_age_given_to_load_counts():
    assert rate_of(reloaded(decaying().learn(72), scripted_envs(), age=0).learn(36)) == pytest.approx(0.006)


def test_a_schedule_of_progress_starts_over_with_each_call():
    model = small_model(learning_rate=lambda left: 0.001 + left / 100)
    assert [rate_of(model.learn(36)) for _ in range(2)] == pytest.approx([0.001, 0.001])


@pytest.mark.parametrize(
    "build",
    [
        lambda: RecurrentPPO.auto(scripted_envs(action_space=ORDERS), n_steps=12, early_steps=36, seed=0),
        lambda: small_model(algorithm=RecurrentACKTR, n_steps=12),
    ],
    ids=["auto", "ACKTR"],
)
def test_by_default_many_short_calls_equal_one(build):
    looped = build()
    untrained = weights(looped)
    for _ in range(3):
        looped.learn(36, reset_num_timesteps=False)
    assert torch.equal(weights(looped), weights(build().learn(108))) and not torch.equal(weights(looped), untrained)


def test_early_updates_take_six_times_the_steps_at_half_the_rate():
    model, seen = small_model(early_steps=72, n_epochs=1, batch_size=18, learning_rate=STEADY), []
    for _ in range(3):
        state = model.learn(36).policy.optimizer.state[model.policy.action_net.bias]
        seen.append((int(state["step"]), rate_of(model)))
    assert seen == [(12, 0.005), (24, 0.005), (26, 0.01)]


@pytest.mark.parametrize(("kl", "n_steps"), [(0.07, 12), (0.08, 4), (0.31, 0)])
def test_the_added_epochs_end_at_a_quarter_of_the_kl_limit(monkeypatch, kl, n_steps):
    monkeypatch.setattr("sb3_recurrent.algorithms.ppo.approximate_kl", lambda _: torch.tensor(kl))
    model = small_model(early_steps=36, n_epochs=1, batch_size=18, target_kl=0.2).learn(36)  # The limit is 0.3.
    assert model.policy.optimizer.state[model.policy.action_net.bias].get("step", 0) == n_steps


def test_settled_statistics_weigh_a_rollout_against_a_million_steps():
    model = RecurrentPPO.auto("CartPole-v1", 2, n_steps=16, n_epochs=1, settle_after=64, seed=0).learn(32)
    (moments,), changes = model.policy.observation_adapter.running_moments().values(), model.policy.stage(Change).moments
    assert moments.count == 32
    model.learn(32)
    assert moments.count == changes.count == 1_000_000
    before = moments.mean.clone()
    seen = torch.from_numpy(model.learn(32).rollout_buffer.observations).reshape(32, 4)
    torch.testing.assert_close(moments.mean - before, (seen - before).sum(0) / 1_000_032, rtol=0.05, atol=1e-7)


@pytest.mark.parametrize(("changed", "count"), [({}, 1_000_064), ({"age": 0}, 64), ({"settle_after": None}, 192)])
def test_statistics_move_freely_again_in_a_model_that_is_no_longer_settled(changed, count):
    RecurrentPPO.auto("CartPole-v1", 2, n_steps=16, n_epochs=1, settle_after=128).learn(128).save(file := io.BytesIO())
    model = RecurrentPPO.load(file, make_vec_env("CartPole-v1", 2))
    for name, value in changed.items():
        setattr(model, name, value)
    (moments,) = model.learn(64).policy.observation_adapter.running_moments().values()
    assert moments.count == count


def test_both_statistics_of_a_smooth_change_settle():
    options = {"observation_change": "smooth"}
    model = RecurrentPPO.auto("CartPole-v1", 2, n_steps=16, n_epochs=1, settle_after=0, policy_kwargs=options).learn(32)
    change = model.policy.stage(Change)
    assert change.moments.count == change.input_moments.count == 1_000_000


@pytest.mark.parametrize(("env", "age"), [("CartPole-v1", 16_384), ("Pendulum-v1", 16_384), ("FrozenLake-v1", None)])
def test_auto_settles_the_statistics_of_sensors(env, age):
    assert RecurrentPPO.auto(env, 1).settle_after == age


def test_automatic_n_steps_follows_the_number_of_environments():
    model = small_model(make_vec_env(Scripted, 32), n_steps="auto")
    assert model.n_steps == 128
    model = reloaded(model, Scripted())
    assert (model.n_steps, model.rollout_buffer.buffer_size) == (2048, 2048)
    model.set_env(make_vec_env(Scripted, 4))
    assert (model.n_steps, model.rollout_buffer.buffer_size) == (512, 512)


def test_a_given_n_steps_stays():
    automatic = small_model(make_vec_env(Scripted, 16), n_steps="auto")
    assert reloaded(automatic, Scripted(), n_steps=128).n_steps == 128
    assert reloaded(small_auto(env=scripted_envs(), n_steps=128), Scripted()).n_steps == 128
    automatic.n_steps = 64
    automatic.set_env(Scripted())
    assert automatic.n_steps == 64


def test_a_function_is_called_for_as_many_environments_as_the_model_had():
    model = small_model()
    assert [reloaded(model, Scripted, **given).env.num_envs for given in ({}, {"n_envs": 5})] == [3, 5]
    model.set_env(Scripted)
    assert len({id(env.unwrapped) for env in model.env.envs}) == 3


def test_an_id_gives_one_environment_unless_n_envs_is_given():
    model = small_model(make_vec_env("CartPole-v1", 3), n_steps="auto")
    loaded = [reloaded(model, "CartPole-v1", **given) for given in ({}, {"n_envs": 4})]
    assert [(it.env.num_envs, it.n_steps) for it in loaded] == [(1, 2048), (4, 512)]


def test_too_many_environments_for_the_budget_are_named_once():
    def learn(model):
        model.learn(25_000, callback=lambda *_: False)

    crowded = small_model(make_vec_env(Scripted, 64), n_steps="auto")
    with pytest.warns(UserWarning, match="With 64 environments.* only 4 times.* 81,920 steps"):
        learn(crowded)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        learn(crowded)
        learn(small_model(make_vec_env(Scripted, 16), n_steps="auto"))


@pytest.mark.parametrize("rate", [1e-4, lambda left: 1e-4])
def test_a_rate_that_is_given_later_is_used_as_it_is(rate):
    model = RecurrentPPO.auto(scripted_envs(), n_steps=12, policy_kwargs={"memory": "none"})
    loaded, model.learning_rate = reloaded(model, scripted_envs(), learning_rate=rate), rate
    assert rate_of(loaded.learn(1)) == rate_of(model.learn(1)) == 1e-4


def test_the_deviation_shrinks_only_as_the_model_ages_unless_it_starts_below_the_floor():
    def trained(first, **floor):  # A negative `ent_coef` pays for a small deviation.
        settings = {"ent_coef": -100, "learning_rate": 0.1, "n_epochs": 20, "policy_kwargs": {"log_std_init": np.log(first)}}
        env = scripted_envs(action_space=ORDERS)
        return reloaded(small_model(env, **settings, **floor), env).learn(1).policy.log_std.exp()

    floor = DecaySchedule(0.8, halved_at=36)  # After the rollout's 36 steps it is 0.4.
    assert trained(1.0, min_action_std=floor).tolist() == pytest.approx([0.4, 0.4]) and trained(1.0).max() < 0.2
    assert trained(0.1, min_action_std=floor).equal(trained(0.1))


def test_a_floor_needs_a_deviation():
    with pytest.raises(ValueError, match="`min_action_std` is for continuous actions without gSDE"):
        RecurrentPPO("MlpLstmPolicy", "CartPole-v1", min_action_std=0.1)
