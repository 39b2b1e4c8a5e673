"""Callbacks, interruptions, changes of environment, and randomness."""

import copy
import math
import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper, VecNormalize
from torch import nn

import sb3_recurrent
from sb3_recurrent import RecurrentPPO
from tests.scripted import (
    ACTION_SPACES,
    EachStep,
    Scripted,
    assert_replays,
    collected,
    plain_values,
    scripted_envs,
    small_model,
    weights,
)

LOCALS = ["rewards", "dones", "infos", "actions", "clipped_actions", "values", "log_probs", "new_obs", "obs_tensor"]


@pytest.mark.parametrize("action_space", [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))])
def test_callbacks_get_the_locals_that_sb3_contrib_gives_them(action_space):
    def seen_by(algorithm):
        model = algorithm("MlpLstmPolicy", scripted_envs(action_space=action_space), device="cpu")
        callback = EachStep(lambda callback: callback.n_calls < 3)
        model.learn(100, callback)
        seen = callback.locals
        assert seen["env"] is model.env and seen["rollout_buffer"] is model.rollout_buffer
        values = [*map(seen.get, LOCALS), seen["episode_starts"], *seen["lstm_states"].pi, *seen["lstm_states"].vf]
        return seen["n_steps"], [
            (type(value), getattr(value, "shape", None), getattr(value, "dtype", None)) for value in values
        ]

    assert seen_by(RecurrentPPO) == seen_by(sb3_contrib.RecurrentPPO)


def test_a_callback_sees_the_observation_acted_on_and_its_edits_to_rewards_count():
    def edit(callback):
        np.testing.assert_array_equal(callback.model._last_obs, callback.locals["obs_tensor"])
        callback.locals["rewards"][:] = 7

    assert (small_model(scripted_envs([[5]])).learn(1, EachStep(edit)).rollout_buffer.rewards == 7).all()


def test_sb3s_callbacks_and_evaluation(tmp_path):
    evaluation = EvalCallback(
        Monitor(Scripted([4])), eval_freq=12, n_eval_episodes=2, best_model_save_path=str(tmp_path), verbose=0
    )
    small_model().learn(72, [evaluation, CheckpointCallback(5, str(tmp_path))])
    assert RecurrentPPO.load(tmp_path / "rl_model_15_steps").num_timesteps == 15
    assert evaluate_policy(RecurrentPPO.load(tmp_path / "best_model"), Monitor(Scripted([4])), 2, return_episode_rewards=True)[
        1
    ] == [4, 4]


def sb3s_function(env):
    return EachStep(lambda it: it.n_calls != 7 or evaluate_policy(it.model, it.training_env, 1))


def our_function(env):
    return EachStep(lambda it: it.n_calls != 7 or sb3_recurrent.evaluate_policy(it.model, env, 1))


def sb3s_callback(env):
    return EvalCallback(env, eval_freq=7, n_eval_episodes=1, verbose=0)


@pytest.mark.filterwarnings("ignore:The evaluation callback uses the training environment")
@pytest.mark.parametrize("evaluation", [sb3s_function, our_function, sb3s_callback])
def test_evaluating_in_the_training_environment_cuts_its_episode_short(evaluation):
    env = Monitor(Scripted([5]))
    model = small_model(env, learning_rate=0).learn(1, evaluation(env))
    buffer, log, trained_on = model.rollout_buffer, env.env.log, [*range(7), *range(12, 17)]  # The evaluation took five steps.
    np.testing.assert_array_equal(buffer.observations[:, 0], [log[step][0] for step in trained_on])
    assert buffer.episode_starts[:, 0].nonzero()[0].tolist() == [0, 5, 7]
    env.log = log  # Where `plain_values` looks for it.
    values, next_values = plain_values(model, 0)
    np.testing.assert_allclose(buffer.values[:, 0], np.array(values)[trained_on], atol=1e-5)
    assert buffer.rewards[6, 0] == pytest.approx(log[6][3] + model.gamma * next_values[6], abs=1e-5)


def test_learning_starts_new_episodes_after_an_evaluation_in_its_environment():
    model = small_model(env := Scripted([5])).learn(1)
    evaluate_policy(model, model.get_env(), 1)
    buffer = model.learn(1, reset_num_timesteps=False).rollout_buffer
    np.testing.assert_array_equal(buffer.observations[:, 0], [step[0] for step in env.log[-12:]])
    assert buffer.episode_starts[0, 0]


class Batched(VecEnv):
    """Counts the steps of episodes that all end together, after five, and begins the next ones by calling `reset`."""

    envs = object()  # The simulator's handle.
    close = step_async = set_attr = env_method = lambda *args, **kwargs: None

    def __init__(self):
        super().__init__(2, spaces.Box(0, 5, (1,)), spaces.Discrete(2))

    def reset(self):
        self._reset_seeds()
        self.time = 0
        return np.zeros((2, 1))

    def step_wait(self):
        self.time += 1
        is_over = self.time == 5
        return self.reset() if is_over else np.full((2, 1), self.time), np.ones(2), np.full(2, is_over), [{}, {}]

    def get_attr(self, name, indices=None):
        return [getattr(self, name, None) if name == "render_mode" else getattr(self, name)] * 2

    def env_is_wrapped(self, *args):
        return [False] * 2


def test_a_vec_env_may_reset_itself_and_have_any_envs():
    model = small_model(Batched()).learn(48)
    assert model.rollout_buffer.observations[:, 0, 0].tolist() == [step % 5 for step in range(12, 24)]
    assert sb3_recurrent.evaluate_policy(model, Batched(), 2, warn=False) == (5, 0)


def interrupt(callback):
    if callback.n_calls == 7:
        raise KeyboardInterrupt


@pytest.mark.parametrize("n_calls", [4, 5, "ctrl-c"])  # The fifth step ends an episode.
def test_learning_goes_on_in_step_after_a_stop_in_mid_rollout(n_calls):
    model = small_model(learning_rate=0)
    if n_calls == "ctrl-c":
        with pytest.raises(KeyboardInterrupt):
            model.learn(100, EachStep(interrupt))
    else:
        model.learn(100, EachStep(lambda callback: callback.n_calls < n_calls))
    buffer = model.learn(1, reset_num_timesteps=False).rollout_buffer
    for index, env in enumerate(model.env.envs):
        np.testing.assert_array_equal(buffer.observations[:, index], [step[0] for step in env.log[-12:]])
        np.testing.assert_array_equal(buffer.episode_starts[:, index], [step[1] for step in env.log[-12:]])
        np.testing.assert_allclose(buffer.values[:, index], plain_values(model, index)[0][-12:], atol=1e-5)
    assert not buffer.episode_starts[0, 1], "the environments were reset for no reason"


def test_an_interrupt_that_leaves_gradients_off_does_not_outlast_learn():
    def as_when_ctrl_c_comes_in_the_exit_of_no_grad(*_):
        torch.set_grad_enabled(False)
        raise KeyboardInterrupt

    model = small_model()
    with torch.enable_grad():  # Should this test fail, the others still have gradients.
        with pytest.raises(KeyboardInterrupt):
            model.learn(1, as_when_ctrl_c_comes_in_the_exit_of_no_grad)
        assert torch.is_grad_enabled()


def test_an_interrupt_inside_a_step_forces_a_reset():
    model = small_model()
    env = model.env.envs[1]

    def step_once(action):
        del env.step
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.learn(100, EachStep(lambda callback: setattr(env, "step", step_once) if callback.n_calls == 3 else None))
    assert model.learn(1, reset_num_timesteps=False).rollout_buffer.episode_starts[0].all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_forked_workers_learn_what_local_ones_do_and_survive_an_interrupt(set_threads):
    set_threads(2)
    local = small_model(VecNormalize(make_vec_env("CartPole-v1", 2))).learn(48)
    workers = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    forked = small_model(VecNormalize(workers)).learn(48)
    assert torch.equal(weights(local), weights(forked))
    workers.step_async(np.zeros(2, int))  # As after Ctrl-C between the two workers' replies.
    workers.remotes[0].recv()
    assert forked.learn(24).rollout_buffer.full
    workers.close()


def test_set_env_takes_another_number_of_environments():
    model = small_model().learn(1)
    model.set_env(scripted_envs([[4]] * 5))
    assert model.learn(1, reset_num_timesteps=False).num_timesteps == 36 + 60
    with pytest.raises(ValueError, match="force_reset=True"):
        model.set_env(scripted_envs(), force_reset=False)
    with pytest.raises(ValueError, match="spaces do not match"):
        model.set_env(gym.make("CartPole-v1"))


def test_squashed_actions_cover_the_same_range_in_training_and_in_predict():
    env = scripted_envs(action_space=spaces.Box(0, 10, (1,)))
    model = collected(
        small_model(env, use_sde=True, sde_sample_freq=1, policy_kwargs={"squash_output": True, "log_std_init": 2})
    )
    sent = np.array([step[2] for step in env.envs[0].log[-12:]])
    np.testing.assert_allclose(sent, 5 + 5 * model.rollout_buffer.actions[:, 0], atol=1e-5)
    assert sent.min() < 1 and sent.max() > 9
    assert model.predict(np.zeros(3), deterministic=True)[0] == pytest.approx(5, abs=0.1)


class Dropping(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.dropout = nn.Dropout(0.3)

    def forward(self, obs):
        return self.dropout(obs)


@pytest.mark.parametrize(("actions", "use_sde"), [("discrete", False), ("multi_binary", False), ("box", False), ("box", True)])
def test_nothing_else_in_the_process_changes_what_a_seeded_model_learns(actions, use_sde, device):
    def build(seed):
        env = scripted_envs(action_space=ACTION_SPACES[actions])
        return small_model(
            env, policy_kwargs={"features_extractor_class": Dropping}, use_sde=use_sde, seed=seed, device=device
        )

    def disturb(callback):
        callback.model.predict(np.zeros(3), episode_start=True)
        if use_sde:
            callback.model.policy.reset_noise()
        if callback.n_calls % 10 == 0:
            build(seed=5).learn(1)

    alone, disturbed = build(seed=0).learn(72), build(seed=0)
    build(seed=6)
    assert torch.equal(weights(alone), weights(disturbed.learn(72, EachStep(disturb))))


def test_learning_leaves_torchs_global_settings_alone():
    def global_settings():
        keeps_denormals = (torch.tensor(1e-40) * 1).item() > 0
        return (
            torch.get_num_threads(),
            torch.distributions.Distribution._validate_args,
            keeps_denormals,
            torch.is_grad_enabled(),
        )

    before, model = global_settings(), small_model()
    random_state = torch.get_rng_state()
    model.learn(72)
    assert global_settings() == before and torch.equal(torch.get_rng_state(), random_state)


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


def test_a_callback_may_change_the_environment_but_not_reset_it():
    model, harder = small_model(), scripted_envs([[2]] * 3)
    harder.reset()
    model.learn(72, EachStep(lambda callback: model.set_env(harder, force_reset=False) if callback.n_calls == 5 else None))
    assert len(harder.envs[0].log) == 12
    with pytest.raises(ValueError, match="Stop `learn`"):
        model.learn(72, EachStep(lambda _: model.set_env(harder)))


def test_learning_without_an_end_until_a_callback_stops_it():
    assert small_model().learn(math.inf, EachStep(lambda callback: callback.n_calls < 30)).num_timesteps == 90


@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_callback_may_copy_the_model_and_the_copy_learns_alone(copy_of):
    copies = []
    model = small_model().learn(1, EachStep(lambda callback: copies or copies.append(copy_of(callback.model))))
    trained, untrained = weights(model), weights(copies[0])
    assert not torch.equal(weights(copies[0].learn(1)), untrained)
    assert torch.equal(weights(model), trained)
