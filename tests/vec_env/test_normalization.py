"""The reference is always `predict` on what the training environment's own wrapper gives."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize

from sb3_recurrent import Agent, EvalCallback, RecurrentPPO, evaluate_policy, export_onnx
from sb3_recurrent.checkpoints.other_files import saved_statistics
from tests.checkpoints.helpers import TORQUE, Noise, make_env, make_model, saved, with_entries

FAR = spaces.Box(40, 60, (3,), np.float32)
RAW = np.float32([43, 50, 58])


def far_env():
    return make_env(FAR, TORQUE)


def action_for(model, scaled):
    return model.predict(scaled, None, True, deterministic=True)[0]


def scaled_by(statistics):
    return (RAW - statistics.mean) / np.sqrt(statistics.var + 1e-8)


def returns_in(model, env):
    env.seed(0)
    return evaluate_policy(model, env, 2, return_episode_rewards=True, warn=False)[0]


@pytest.fixture(scope="module")
def trained():
    return make_model(VecNormalize(far_env(), clip_obs=1.0)).learn(16)


def test_the_zip_is_the_whole_agent_however_often_it_is_saved(trained):
    loaded = RecurrentPPO.load(saved(trained))
    expected = action_for(trained, trained.env.normalize_obs(RAW))
    for model in (
        trained,
        loaded,
        RecurrentPPO.load(saved(loaded)),
        RecurrentPPO.load(saved(RecurrentPPO.load(saved(loaded), far_env()))),
    ):
        np.testing.assert_array_equal(Agent(model).act(RAW), expected)
    np.testing.assert_array_equal(Agent(loaded, False).act(RAW), action_for(trained, RAW))
    np.testing.assert_array_equal(action_for(loaded, RAW), action_for(trained, RAW))
    np.testing.assert_array_equal(saved_statistics(saved(loaded)).normalize_obs(RAW), trained.env.normalize_obs(RAW))
    assert saved_statistics(saved(make_model())) is None


def test_a_policy_alone_needs_to_be_told_its_statistics(trained, tmp_path):
    trained.policy.save(tmp_path / "policy.pt")
    for policy in trained.policy, RecurrentPPO.load(saved(trained)).policy, trained.policy.load(tmp_path / "policy.pt"):
        for use in Agent, lambda it: export_onnx(it, tmp_path / "agent.onnx"):
            with pytest.raises(TypeError, match="Pass its model"):
                use(policy)
    np.testing.assert_array_equal(Agent(trained.policy, trained.env).act(RAW), Agent(trained).act(RAW))


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: VecNormalize(env, norm_obs=False)], ids=["raw", "rewards"])
def test_a_policy_that_saw_raw_observations_plays_alone(wrap):
    model = make_model(wrap(far_env())).learn(16)
    for policy in model.policy, RecurrentPPO.load(saved(model)).policy:
        np.testing.assert_array_equal(Agent(policy).act(RAW), action_for(model, RAW))


def test_parameters_come_with_their_statistics(trained):
    model = make_model(far_env())
    earlier = Agent(model)
    model.set_parameters(saved(trained))
    for agent in Agent(model), earlier:
        np.testing.assert_array_equal(agent.act(RAW), action_for(trained, trained.env.normalize_obs(RAW)))


def test_a_wrapper_that_was_only_reset_gets_the_statistics_and_one_that_has_played_keeps_its_own(trained):
    fresh, used = VecNormalize(far_env()), make_model(VecNormalize(far_env())).learn(32).env
    fresh.reset()
    own = used.obs_rms.mean.copy()
    for env, expected in (fresh, trained.env.obs_rms.mean), (used, own):
        RecurrentPPO.load(saved(trained), env)
        np.testing.assert_array_equal(env.obs_rms.mean, expected)


def test_models_that_are_evaluated_in_one_frozen_wrapper_each_get_their_statistics(trained):
    other = make_model(VecNormalize(far_env())).learn(32)
    env = VecNormalize(far_env(), training=False, norm_reward=False)
    loaded = {model: RecurrentPPO.load(saved(model), env) for model in (other, trained)}
    for model, copy in loaded.items():
        np.testing.assert_array_equal(saved_statistics(saved(copy)).obs_rms.mean, model.env.obs_rms.mean)
        returns_in(copy, env)
        np.testing.assert_array_equal(env.obs_rms.mean, model.env.obs_rms.mean)


def test_checkpoints_best_models_and_an_earlier_agent_have_the_statistics_of_their_time(tmp_path):
    model = make_model(VecNormalize(far_env()))
    agent = Agent(model)
    best = EvalCallback(
        VecNormalize(far_env()), eval_freq=8, n_eval_episodes=1, best_model_save_path=tmp_path, warn=False, verbose=0
    )
    model.learn(16, [CheckpointCallback(3, tmp_path, save_vecnormalize=True), best])
    beside = VecNormalize.load(tmp_path / "rl_model_vecnormalize_6_steps.pkl", far_env())
    np.testing.assert_array_equal(saved_statistics(tmp_path / "rl_model_6_steps").obs_rms.mean, beside.obs_rms.mean)
    np.testing.assert_array_equal(saved_statistics(tmp_path / "best_model").obs_rms.mean, model.env.obs_rms.mean)
    np.testing.assert_array_equal(agent.act(RAW), action_for(model, model.env.normalize_obs(RAW)))


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize], ids=["raw", "a new wrapper"])
@pytest.mark.parametrize("route", ["load", "set_env"])
def test_training_goes_on_with_the_statistics(trained, wrap, route):
    model = RecurrentPPO.load(saved(trained), wrap(far_env()) if route == "load" else None)
    if route == "set_env":
        model.set_env(wrap(far_env()))
    normalizer = model.learn(16).get_vec_normalize_env()
    assert normalizer.obs_rms.count == pytest.approx(2 * 18, abs=0.01)  # Twice a reset and 8 steps of two environments.
    assert normalizer.ret_rms.count == pytest.approx(2 * 16, abs=0.01)
    assert np.abs(model.rollout_buffer.observations).max() < 3


def test_a_dict_with_a_transposed_image_trains_on_in_a_raw_environment():
    space = spaces.Dict(place=FAR, camera=spaces.Box(0, 255, (36, 36, 1), np.uint8))
    model = make_model(VecNormalize(make_env(space), norm_obs_keys=["place"]), policy="MultiInputLstmPolicy").learn(16)
    model = RecurrentPPO.load(saved(model), make_env(space)).learn(16)
    assert np.abs(model.rollout_buffer.observations["place"]).max() < 3


def test_a_wrapper_that_does_not_scale_observations_is_the_way_to_train_without(trained):
    model = RecurrentPPO.load(saved(trained), VecNormalize(far_env(), norm_obs=False)).learn(16)
    assert model.rollout_buffer.observations.min() >= 40
    np.testing.assert_array_equal(Agent(RecurrentPPO.load(saved(model))).act(RAW), action_for(model, RAW))


def test_evaluation_brings_the_statistics(trained, tmp_path):
    trained.env.save(tmp_path / "statistics.pkl")
    by_hand = VecNormalize.load(tmp_path / "statistics.pkl", far_env())
    by_hand.training = by_hand.norm_reward = False
    model, expected = RecurrentPPO.load(saved(trained)), returns_in(trained, by_hand)
    assert returns_in(model, far_env()) == expected
    assert returns_in(model, VecNormalize(far_env(), training=False, norm_reward=False, clip_obs=1.0)) == expected


def test_without_a_usable_copy_nothing_goes_on_in_silence(trained):
    old = RecurrentPPO.load(with_entries(saved(trained), _normalization="VecNormalize"), far_env())
    stacked = RecurrentPPO.load(saved(make_model(VecFrameStack(VecNormalize(far_env()), 2)).learn(16)))
    for model, env, message in (
        (old, far_env(), "no copy of the statistics"),
        (stacked, VecFrameStack(far_env(), 2), "FrameStack"),
    ):
        model.set_env(env)
        for use in Agent, lambda it: it.learn(16), lambda it: evaluate_policy(it, it.env):
            with pytest.raises(ValueError, match=message):
                use(model)


class VecDoubling(VecEnvWrapper):
    def reset(self):
        return 2 * self.venv.reset()

    def step_wait(self):
        obs, *rest = self.venv.step_wait()
        return 2 * obs, *rest


def test_a_wrapper_that_may_change_normalised_observations_is_named():
    model = RecurrentPPO.load(saved(make_model(VecDoubling(VecNormalize(far_env()))).learn(16)), VecDoubling(far_env()))
    for use in Agent, lambda it: it.learn(16), lambda it: evaluate_policy(it, it.env):
        with pytest.raises(ValueError, match="`VecDoubling` around"):
            use(model)
    model = make_model(VecMonitor(VecNormalize(VecDoubling(far_env())))).learn(16)
    np.testing.assert_array_equal(Agent(model).act(RAW), action_for(model, model.env.normalize_obs(RAW)))


def normalized_noise():
    return gym.wrappers.NormalizeObservation(Noise(FAR, TORQUE))


def test_gymnasiums_vector_wrapper_is_kept():
    env = gym.wrappers.vector.NormalizeObservation(SyncVectorEnv([lambda: Noise(FAR, TORQUE)] * 2))
    model = make_model(env).learn(16)
    agent = Agent(RecurrentPPO.load(saved(model)))
    np.testing.assert_allclose(agent.act(RAW), action_for(model, scaled_by(env.obs_rms)), atol=1e-6)
    new = normalized_noise()
    new.observation_space = env.single_observation_space  # In Gymnasium 1.0 the vector wrapper keeps the raw bounds.
    RecurrentPPO.load(saved(model), new)
    np.testing.assert_array_equal(new.obs_rms.mean, env.obs_rms.mean)


@pytest.mark.parametrize("vectorize", [DummyVecEnv, SyncVectorEnv])
def test_gymnasiums_wrappers_in_the_copies_are_pooled(vectorize):
    env = vectorize([normalized_noise] * 2)
    kept, (first, second) = saved_statistics(saved(make_model(env).learn(16))).obs_rms, (it.obs_rms for it in env.envs)
    mean = (first.count * first.mean + second.count * second.mean) / (first.count + second.count)
    np.testing.assert_allclose(kept.mean, mean, rtol=1e-6)


def test_wrappers_that_leave_observations_alone_may_lie_outside_gymnasiums():
    inner = normalized_noise()
    env = gym.Wrapper(gym.wrappers.ClipReward(gym.wrappers.NormalizeReward(gym.wrappers.TimeLimit(inner, 5)), -1, 1))
    model = make_model(env).learn(16)
    np.testing.assert_allclose(Agent(model).act(RAW), action_for(model, scaled_by(inner.obs_rms)), atol=1e-6)


class Doubling(gym.Wrapper):
    def step(self, action):
        obs, *rest = super().step(action)
        return 2 * obs, *rest


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.wrappers.TransformObservation(normalized_noise(), np.tanh, None),
        lambda: Doubling(normalized_noise()),
        lambda: AsyncVectorEnv([normalized_noise]),
    ],
    ids=["under an observation wrapper", "under a plain wrapper", "in a worker"],
)
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_gymnasiums_wrapper_out_of_reach_is_named_before_training_and_refused_after(make):
    env = make()
    with pytest.warns(UserWarning, match="cannot be saved with the model"):
        model = make_model(env).learn(8)
    env.close()
    with pytest.raises(ValueError, match="trained under `NormalizeObservation`, and has no copy"):
        Agent(RecurrentPPO.load(saved(model)))
