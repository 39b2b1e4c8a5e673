import inspect
import math
import warnings

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common import evaluation
from stable_baselines3.common.callbacks import EveryNTimesteps, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sb3_recurrent import EvalCallback, RecurrentPPO, evaluate_policy
from sb3_recurrent.envs import CueRecall
from tests.scripted import Scripted, small_model, weights
from tests.toy_tasks import Everything, MaskedRecall, Recall, many, sharpen, tiny_model


def test_the_arguments_are_sb3s():
    ours, theirs = (inspect.signature(function).parameters for function in (evaluate_policy, evaluation.evaluate_policy))
    assert [(name, ours[name].default) for name in ours] == [*((it, theirs[it].default) for it in theirs), ("max_steps", None)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env", ["CueRecall-v0", CueRecall])
def test_an_id_or_a_function_is_evaluated_without_a_warning(env, tmp_path):
    model = tiny_model(CueRecall())
    assert evaluate_policy(model, env, 2, return_episode_rewards=True)[1] == [16 + 2] * 2
    model.learn(1, callback := EvalCallback(env, eval_freq=math.inf, log_path=tmp_path, n_eval_episodes=1, verbose=0))
    assert callback.evaluations_length == [[16 + 2]]


@pytest.mark.parametrize("make_env", [Recall, MaskedRecall, Everything])
def test_returns_equal_those_of_a_plain_loop(make_env):
    env = Monitor(make_env())
    model = sharpen(tiny_model(make_env()))
    env.reset(seed=0)
    expected = []
    for _ in range(20):
        (observation, _), state, done = env.reset(), None, False
        while not done:
            masks = None if make_env is Recall else env.unwrapped.action_masks()
            action, state = model.predict(observation, state, state is None, deterministic=True, action_masks=masks)
            observation, reward, done, _, _ = env.step(action)
        expected.append(reward)
    env.reset(seed=0)
    returns, lengths = evaluate_policy(model, env, 20, return_episode_rewards=True)
    assert returns == pytest.approx(expected, abs=1e-5)
    assert lengths == [2] * 20


def test_a_bare_policy_is_given_masks_too():
    env = Monitor(ActionMasker(Recall(), lambda env: np.arange(2) == env.answer()))
    assert evaluate_policy(tiny_model(env).policy, env, 20, deterministic=False) == (1, 0)


def test_a_model_that_takes_no_masks_is_given_none():
    env = Monitor(ActionMasker(Recall(), lambda env: np.ones(2)))
    assert evaluate_policy(PPO("MlpPolicy", env), env, 2, return_episode_rewards=True)[1] == [2, 2]


def test_sb3s_own_evaluation_of_a_masked_model_shows_the_fix():
    with pytest.raises(ValueError, match="from sb3_recurrent import evaluate_policy"):
        evaluation.evaluate_policy(tiny_model(MaskedRecall()).learn(1), Monitor(MaskedRecall()))


def test_the_callback_logs_saves_and_stops_once_the_task_is_solved(tmp_path):
    stop = StopTrainingOnRewardThreshold(1.0)
    callback = EvalCallback(many(MaskedRecall, 3), stop, None, 30, 32, str(tmp_path), str(tmp_path), verbose=0)
    model = tiny_model(many(MaskedRecall)).learn(5000, callback)
    assert model.num_timesteps < 5000
    assert callback.model is stop.model is model
    assert np.load(tmp_path / "evaluations.npz")["results"][-1].tolist() == [1] * 30
    assert evaluate_policy(RecurrentPPO.load(tmp_path / "best_model"), many(MaskedRecall), 30)[0] > 0.9


@pytest.mark.filterwarnings("error")
def test_the_callback_takes_nested_observations_and_mixed_actions():
    callback = EvalCallback(Monitor(Everything()), eval_freq=8, verbose=0)
    tiny_model(Everything()).learn(16, callback)
    assert 0 <= callback.last_mean_reward <= 1


def test_the_callback_shares_the_normalisation():
    env, eval_env = VecNormalize(many(MaskedRecall, 2)), VecNormalize(many(MaskedRecall, 2), training=False)
    tiny_model(env).learn(32, EvalCallback(eval_env, eval_freq=16, verbose=0))
    assert eval_env.obs_rms.count == env.obs_rms.count > 32


def test_an_evaluation_environment_without_masks_is_refused_at_once():
    model = tiny_model(ActionMasker(Recall(), lambda env: np.ones(2)))
    with pytest.raises(ValueError, match="the evaluation environment has not"):
        model.learn(16, EvalCallback(Recall()))
    assert model.num_timesteps == 0


def test_a_masked_model_is_not_evaluated_without_masks():
    model = tiny_model(ActionMasker(Recall(), lambda env: np.ones(2))).learn(1)
    with pytest.raises(ValueError, match="the evaluation environment has not"):
        evaluate_policy(model, Recall())


def test_a_subclass_that_passes_keywords_on_is_given_masks():
    class Subclass(RecurrentPPO):
        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs)

    env = Monitor(ActionMasker(Recall(), lambda env: np.arange(2) == env.answer()))
    model = Subclass("MlpLstmPolicy", env, policy_kwargs={"lstm_hidden_size": 4}, seed=0)
    assert evaluate_policy(model, env, 20, deterministic=False) == (1, 0)


class Paying(Scripted):
    """Episodes of two steps, each of which pays `reward`."""

    def __init__(self, reward):
        super().__init__([2])
        self.reward = reward

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.reward, *rest


def test_small_returns_are_exact_in_evaluation_and_in_the_log(capsys):
    def envs():
        return make_vec_env(lambda: Paying(1e-9), 2, wrapper_class=lambda env: TransformReward(env, lambda it: 1e9 * it))

    model = small_model(envs()).learn(1, callback := EvalCallback(envs(), eval_freq=12, n_eval_episodes=2))
    assert evaluate_policy(model, envs(), 2)[0] == callback.best_mean_reward == model.ep_info_buffer[-1]["r"] == 2e-9
    assert "episode_reward=2e-09" in capsys.readouterr().out


def test_the_last_weights_are_evaluated_and_no_warning_ends_the_run(tmp_path):
    callback = EvalCallback(Paying(1), log_path=str(tmp_path), best_model_save_path=str(tmp_path), verbose=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        model = small_model().learn(1, callback)
    assert "never comes due" in str(caught[0].message) and "no `Monitor`" in str(caught[1].message)
    assert torch.equal(weights(RecurrentPPO.load(tmp_path / "best_model")), weights(model))
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [36]


def test_weights_that_were_just_evaluated_are_not_evaluated_again(tmp_path):
    stop = StopTrainingOnRewardThreshold(0)
    callback = EvalCallback(Monitor(Paying(1)), stop, eval_freq=5, log_path=str(tmp_path), verbose=0)
    small_model().learn(100, callback)
    assert callback.evaluations_timesteps == [15]


def test_an_earlier_best_model_is_kept(tmp_path):
    def evaluating(reward):
        return EvalCallback(Monitor(Paying(reward)), eval_freq=12, best_model_save_path=str(tmp_path), verbose=0)

    model = small_model().learn(1, first := evaluating(5))
    best = (tmp_path / "best_model.zip").read_bytes()
    model.learn(1, first)
    with pytest.warns(UserWarning, match="kept as best_model_1.zip"):
        model.learn(1, evaluating(1))
    assert (tmp_path / "best_model_1.zip").read_bytes() == best and len(list(tmp_path.iterdir())) == 2


def test_the_callback_does_not_replay_a_single_environments_training():
    env = make_vec_env(Scripted, 2, seed=0)
    model = small_model(Scripted(), seed=1).learn(1, EvalCallback(env, eval_freq=12, verbose=0))
    assert model.env.get_attr("np_random_seed") == [1] and 1 not in env.get_attr("np_random_seed")


def test_an_evaluation_environment_that_cannot_take_the_statistics_is_refused_at_once():
    model = small_model(VecFrameStack(VecNormalize(make_vec_env(Scripted)), 2))
    with pytest.raises(ValueError, match="same `VecEnv` wrappers"):
        model.learn(1, EvalCallback(VecNormalize(make_vec_env(Scripted)), eval_freq=12))
    assert model.num_timesteps == 0


def test_a_callback_inside_a_timer_also_evaluates_at_the_end(tmp_path):
    callback = EvalCallback(Monitor(Paying(1)), eval_freq=1, log_path=str(tmp_path), verbose=0)
    small_model().learn(1, [EveryNTimesteps(30, callback)])
    assert callback.evaluations_timesteps == [30, 36]


def test_successes_that_are_missing_or_no_numbers_do_not_end_the_run(tmp_path):
    reports = iter([True, False, True, "yes"])

    class Reporting(Paying):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"is_success": next(reports)} if result[2] else {}

    callback = EvalCallback(Monitor(Reporting(1)), n_eval_episodes=2, eval_freq=12, log_path=str(tmp_path), verbose=0)
    small_model().learn(1, callback)
    np.testing.assert_array_equal(np.load(tmp_path / "evaluations.npz")["successes"], [[1, 0], [1, np.nan]])


def test_the_last_weights_of_an_algorithm_that_counts_no_updates_are_evaluated(tmp_path):
    model, callback = small_model(), EvalCallback(Monitor(Paying(1)), eval_freq=5, log_path=str(tmp_path), verbose=0)
    model.update = lambda: None
    model.learn(1, callback)
    assert callback.evaluations_timesteps == [15, 30, 36]


def test_a_wrapper_may_have_episode_returns_of_its_own():
    env = TransformReward(Monitor(Paying(0)), float)
    env.episode_returns = np.zeros(3)
    assert evaluate_policy(small_model(), env, 2) == (0, 0)


@pytest.mark.parametrize("vectorize", [DummyVecEnv, SyncVectorEnv])
def test_small_returns_are_exact_under_gymnasiums_statistics_too(vectorize):
    env = vectorize([lambda it=it: RecordEpisodeStatistics(Monitor(Paying(it)), stats_key="own") for it in (1e-9, 3e-9)])
    assert evaluate_policy(small_model(Paying(1)), env, 2, return_episode_rewards=True)[0] == [2e-9, 6e-9]
