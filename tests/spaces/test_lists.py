"""Observations that list things, and parts that are left out."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent import Agent, EvalCallback, RecurrentPPO, RecurrentSAC, SetExtractor, evaluate_policy, probe_memory, trace
from sb3_recurrent.envs import FlattenNestedObservation
from sb3_recurrent.envs.lists import PaddedList
from tests.deploy.helpers import Noise, lively_model, vec_env

POINT = spaces.Box(-5, 20, (2,))
CAR = spaces.Dict(kind=spaces.Discrete(3, start=-1), place=POINT)
FORCE = spaces.Box(-50, 50, (1,))
THINGS = [POINT, spaces.Box(0, 9, (), np.int64), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), CAR]
QUICK = {"n_steps": 8, "early_steps": 0, "n_epochs": 1, "seed": 0}


def traffic(stack=False, **others):
    return Noise(spaces.Dict(cars=spaces.Sequence(CAR, stack=stack), me=POINT, **others), FORCE)


def car(kind, x, y):
    return {"kind": kind, "place": np.float32([x, y])}


def action_for(model, obs):
    return model.predict(obs, episode_start=True, deterministic=True)[0]


def test_a_row_is_a_one_and_then_the_things_numbers():
    expected = [[1, 1, 0, 0, 2, 3], [1, 0, 0, 1, 4, 5], [0, 0, 0, 0, 0, 0]]
    assert PaddedList(CAR, False, 3).pad((car(-1, 2, 3), car(1, 4, 5))).tolist() == expected
    assert PaddedList(CAR, True, 3).pad({"kind": np.array([-1, 1]), "place": np.array([[2, 3], [4, 5]])}).tolist() == expected


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("thing", [*THINGS, spaces.Tuple([POINT, spaces.Discrete(2)])])
def test_rows_are_what_gymnasium_flattens_things_to(thing, stack):
    space, padded = spaces.Sequence(thing, stack=stack, seed=0), PaddedList(thing, stack, 4)
    for length in (1, 4) if stack else (0, 1, 4):  # Gymnasium cannot sample an empty stack.
        sample = space.sample(mask=(length, None))
        things = gym.vector.utils.iterate(space.stacked_feature_space, sample) if stack else sample
        rows = [[1, *spaces.flatten(thing, one)] for one in things] + [[0] * padded.shape[1]] * (4 - length)
        assert np.array_equal(padded.pad(sample), rows) and padded.pad(sample) in padded


@pytest.mark.parametrize(
    ("things", "message"),
    [
        ([car(2, 0, 0)], "lists 2, which Discrete"),
        ([{"kind": 0}], "each with the parts"),
        ([{"kind": 0, "place": [1, 2, 3]}], r"of the shape \(3,\)"),
        ([car(0, np.nan, 0)], "is nan"),
        ([car(0, 0, 0)] * 33, "33 things, but `max_entities` is 32"),
        (7, "must be a list of things"),
    ],
)
def test_a_bad_list_is_named(things, message):
    with pytest.raises(ValueError, match=rf"\['cars'\].*{message}"):
        action_for(lively_model(traffic(), policy="MultiInputLstmPolicy"), {"cars": things, "me": np.zeros(2)})


def test_actions_depend_on_the_things_and_on_neither_their_order_nor_the_padding(tmp_path):
    model = lively_model(traffic(), "gru", {"normalize_observations": True}, policy="MultiInputLstmPolicy").learn(16)
    assert type(model.policy.features_extractor) is SetExtractor
    cars, me = [car(-1, 1, 2), car(0, 9, 4), car(1, 5, -3)], np.float32([1, 1])
    lists = [cars, cars[::-1], cars[:2], []]
    alone = [action_for(model, {"cars": things, "me": me}).item() for things in lists]
    assert alone[0] == pytest.approx(alone[1], abs=1e-4)
    assert np.diff(np.sort(alone[1:])).min() > 0.01
    np.testing.assert_allclose(action_for(model, {"cars": lists, "me": [me] * 4}).ravel(), alone, atol=1e-4)
    model.save(tmp_path / "model")
    roomier = RecurrentPPO.load(tmp_path / "model", traffic, max_entities=50)
    assert action_for(roomier, {"cars": cars, "me": me}).item() == pytest.approx(alone[0], abs=1e-4)
    assert np.isfinite(action_for(roomier.learn(8), {"cars": cars * 16, "me": me})).all()


def test_the_extractor_reads_nothing_in_an_empty_place():
    torch.manual_seed(0)
    extractor, rows = SetExtractor(PaddedList(POINT, False, 5)), torch.randn(3, 5, 3)
    rows[:, :, 0] = torch.tensor([[1, 0, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]])
    features = extractor(rows)
    torch.testing.assert_close(features[0], extractor(rows[:1, [3, 0]])[0])
    assert not features[1].any()


def test_statistics_are_those_of_the_things_alone():
    model = RecurrentPPO.auto(lambda: Noise(spaces.Sequence(spaces.Box(100, 112, (1,)))), 4, **QUICK).learn(256)
    moments = model.policy.observation_adapter.running_moments()[""]
    assert moments.mean.item() == pytest.approx(106, abs=0.5)
    assert moments.std.item() == pytest.approx(12 / 12**0.5, abs=0.3)  # A uniform distribution's.


def test_a_list_of_two_dicts_is_no_pair_of_observation_and_info():
    model = lively_model(Noise(spaces.Sequence(CAR), FORCE))
    cars = car(0, 1, 2), car(1, 3, 4)
    assert action_for(model, cars) == action_for(model, list(cars))


def test_tuples_hold_lists_and_lists_hold_tuples():
    pair = spaces.Tuple([POINT, spaces.Discrete(3)])
    space = spaces.Tuple([spaces.Sequence(pair), spaces.Dict(view=spaces.Box(0, 255, (3, 7, 7), np.uint8))], seed=0)
    model, (things, rest) = lively_model(Noise(space, FORCE), policy="MultiInputLstmPolicy"), space.sample()
    three = [things[0]] * 3
    alone = action_for(model, (three, rest))
    assert action_for(model, [three, rest]) == alone
    assert action_for(model, ([three, []], {"view": [rest["view"]] * 2}))[0] == pytest.approx(alone, abs=1e-4)


def test_a_replay_buffer_goes_on_with_more_places(tmp_path):
    model = RecurrentSAC.auto(traffic, buffer_size=500).learn(16)
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    roomier = RecurrentSAC.load(tmp_path / "model", max_entities=40)
    roomier.load_replay_buffer(tmp_path / "buffer")
    before, after = (it.replay_buffer.experience.observations["cars"][:16] for it in (model, roomier))
    assert np.array_equal(after[:, :32], before) and before.any() and not after[:, 32:].any()


def test_too_long_a_list_in_training_names_the_argument():
    with pytest.raises(ValueError, match="`max_entities` is 1"):
        RecurrentPPO.auto(traffic, max_entities=1, **QUICK).learn(64)


@pytest.mark.parametrize("algorithm", [RecurrentPPO, RecurrentSAC])
def test_a_model_with_a_list_and_an_ignored_key_is_whole(algorithm, tmp_path):
    def make():
        return traffic(stack=True, note=spaces.Text(5), extra=spaces.Dict(a=POINT, b=POINT))

    options = QUICK if algorithm is RecurrentPPO else {"learning_starts": 8, "batch_size": 16, "buffer_size": 500}
    model = algorithm.auto(make, 2, ignore_keys=["note", "extra"], max_entities=40, **options)
    evaluating = EvalCallback(make(), n_eval_episodes=2, eval_freq=8, warn=False, verbose=0)
    model.learn(32, evaluating).save(tmp_path / "model")
    assert list(model.observation_space) == ["cars", "me"] and np.isfinite(evaluating.last_mean_reward)
    model.policy.save(tmp_path / "policy")
    loaded, (obs, _) = algorithm.load(tmp_path / "model", make()), make().reset(seed=0)
    expected = action_for(model, obs)
    assert action_for(loaded, obs) == Agent(loaded).act(obs) == expected
    assert action_for(type(model.policy).load(tmp_path / "policy"), obs) == pytest.approx(expected, abs=1e-4)
    for player in loaded, loaded.policy:
        assert np.isfinite(evaluate_policy(player, make(), 2, warn=False)).all()
    assert trace(loaded, make()).observations["cars"].shape[1:] == (40, 6)
    assert len(probe_memory(loaded, make(), [1], n_episodes=2).returns) == 2


def test_recorded_lists_are_cloned():
    env, model = traffic(), RecurrentPPO.auto(traffic, 1, **QUICK)
    observations = [env.reset(seed=seed)[0] for seed in range(6)]
    losses = model.pretrain([(observations, np.zeros((6, 1)))], n_epochs=20, held_out=0)
    assert losses.training[-1] < losses.training[0]


def test_a_part_that_cannot_be_read_is_named_with_the_way_out():
    for build in RecurrentPPO.auto, RecurrentSAC.auto, lambda env: RecurrentPPO("MultiInputLstmPolicy", env):
        with pytest.raises(TypeError, match=r"'mission' is a MissionSpace.*ignore_keys=\['mission'\]"):
            build("minigrid:MiniGrid-Empty-5x5-v0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ignore_keys": ["mee"]}, "Did you mean `me`"),
        ({"ignore_keys": ["me", "cars"]}, "Leave at least one"),
        ({"max_entities": 0}, "max_entities"),
        ({"max_entities": 10**6}, "Lower `max_entities`"),
        ({"policy_kwargs": {"ignore_keys": ["me"]}}, "Move it out of `policy_kwargs`"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RecurrentPPO.auto(traffic, 1, **arguments)


def test_a_vec_env_is_padded_by_the_user_and_may_lose_keys_later():
    noted, options = partial(traffic, note=spaces.Text(3)), {"max_entities": 48, "ignore_keys": ["note"]}
    env = make_vec_env(noted, 2, wrapper_class=FlattenNestedObservation, wrapper_kwargs=options)
    model = RecurrentPPO.auto(env, ignore_keys="me", **QUICK).learn(16)
    assert (model.max_entities, list(model.observation_space)) == (48, ["cars"])
    assert model.ignore_keys == ["me", "note"]
    assert np.isfinite(evaluate_policy(model, noted(), 1, warn=False)).all()


def test_what_would_spoil_a_list_is_refused():
    with pytest.raises(ValueError, match="`VecNormalize` cannot scale"):
        RecurrentPPO.auto(VecNormalize(vec_env(1, traffic)), **QUICK).learn(8)
    RecurrentPPO.auto(VecNormalize(vec_env(1, traffic), norm_obs_keys=["me"]), **QUICK).learn(8)
    with pytest.raises(ValueError, match="leaves 'me' out, but `VecNormalize` scales it"):
        RecurrentPPO.auto(VecNormalize(vec_env(1, traffic), norm_obs_keys=["me"]), ignore_keys=["me"], **QUICK).learn(8)
    with pytest.raises(TypeError, match="FlattenNestedObservation"):
        RecurrentPPO.auto(gym.vector.SyncVectorEnv([traffic] * 2))
    with pytest.raises(TypeError, match="A Sequence of Text"):
        RecurrentPPO.auto(Noise(spaces.Sequence(spaces.Text(3))))
