import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_recurrent import RecurrentPPO
from tests.toy_tasks import Recall, many, reloaded, replay_error, score, sharpen, tiny_model


class NestedRecall(Recall):
    observation_space = spaces.Dict(
        noise=spaces.Box(0, 1, (1,)),
        robot=spaces.Tuple([spaces.MultiBinary(2), spaces.Dict(sign=spaces.Discrete(3, start=-1))]),
    )

    def observe(self, sign):
        return {"noise": self.np_random.random(1, np.float32), "robot": (np.zeros(2, np.int8), {"sign": sign})}


class TupleRecall(Recall):
    observation_space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 255, (36, 40, 3), np.uint8)])

    def observe(self, sign):
        return sign, self.np_random.integers(256, size=(36, 40, 3), dtype=np.uint8)


class ScalarRecall(Recall):
    observation_space = spaces.Box(-1, 1, ())

    def observe(self, sign):
        return np.array(sign, np.float32)


class NumberedRecall(Recall):
    observation_space = spaces.Dict({1: spaces.Box(-1, 1, ()), 2: spaces.Discrete(2)})

    def observe(self, sign):
        return {1: np.array(sign, np.float32), 2: 0}


def test_a_deeply_nested_cue_is_learnt():
    model = tiny_model(many(NestedRecall), learning_rate=5e-3, ent_coef=0.02).learn(2500)
    assert score(reloaded(model), NestedRecall()) > 0.9


@pytest.mark.parametrize(
    "make_env",
    [
        NestedRecall,
        TupleRecall,
        lambda: DummyVecEnv([TupleRecall] * 2),
        lambda: many(TupleRecall, 2),
        lambda: DummyVecEnv([lambda: gym.wrappers.TimeLimit(TupleRecall(length=9), 3)]),
    ],
)
def test_nested_environments_train_and_resume(make_env):
    model = sharpen(tiny_model(make_env()))
    assert replay_error(model) < 1e-5
    resumed = reloaded(model, make_env()).learn(1, reset_num_timesteps=False)
    assert resumed.num_timesteps == 2 * model.num_timesteps


@pytest.mark.parametrize("make_env", [NestedRecall, lambda: many(NestedRecall, 2)])
def test_predict_takes_the_nested_form_and_the_flat_one(make_env):
    model = tiny_model(make_env())
    nested, _ = NestedRecall().reset(seed=0)
    flat = {"noise": nested["noise"], "robot/0": nested["robot"][0], "robot/1/sign": nested["robot"][1]["sign"]}
    np.testing.assert_array_equal(model.predict(nested)[1], model.predict(flat)[1])
    with pytest.raises(ValueError, match=r"lacks \['robot/1/sign'\]"):
        model.predict({"noise": nested["noise"], "robot": (nested["robot"][0], {})})


@pytest.mark.parametrize("make_env", [ScalarRecall, NumberedRecall])
def test_scalar_boxes_and_numbers_for_keys_are_read(make_env):
    model = sharpen(tiny_model(make_env()))
    assert replay_error(model) < 1e-5
    model = reloaded(model, DummyVecEnv([make_env] * 2)).learn(1)
    up, down = (model.predict(make_env().observe(sign))[1][0] for sign in (1, -1))
    assert not np.allclose(up, down)


def test_a_list_of_tuples_is_not_taken_for_one_tuple():
    with pytest.raises(ValueError, match=r"Got 4 entries for Tuple.*, which has 3 parts"):
        tiny_model(gym.make("Blackjack-v1")).predict([(1, 1, 0)] * 4)


def test_the_model_keeps_the_nested_space():
    assert reloaded(tiny_model(NestedRecall())).observation_space == NestedRecall.observation_space


def test_the_wrong_policy_name_is_explained():
    with pytest.raises(ValueError, match="need `MultiInputLstmPolicy`"):
        RecurrentPPO("MlpLstmPolicy", TupleRecall())


# One task for each kind of space that POPGym has.
@pytest.mark.parametrize("task", ["Autoencode", "Battleship", "Concentration", "CountRecall", "PositionOnlyPendulum"])
def test_popgym_trains(task):
    env = getattr(pytest.importorskip("popgym.envs"), f"{task}Easy")()
    model = tiny_model(env)
    before = model.policy.parameters_to_vector()
    after = model.learn(32).policy.parameters_to_vector()
    assert np.isfinite(after).all()
    assert (after != before).any()
    assert env.action_space.contains(model.predict(env.reset()[0])[0])
