"""Tasks whose episodes may never end."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_recurrent import EvalCallback, RecurrentPPO, RecurrentSAC, evaluate_policy, probe_memory, trace


class Counting(gym.Env):
    """Shows the time, and pays 2 at each step. Its episodes have these lengths in turn, and `None` never ends."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, lengths=(None,)):
        self.lengths, self.n_episodes = lengths, 0

    def reset(self, *, seed=None, options=None):
        self.length, self.time = self.lengths[self.n_episodes % len(self.lengths)], 0
        self.n_episodes += 1
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 2.0, self.time == self.length, False, {}


class Watcher:
    """Stands in for a model, and checks that it is told of each new episode."""

    def predict(self, obs, state, episode_start, deterministic):
        assert episode_start[obs[:, 0] == 0].all()
        return np.zeros(len(obs), int), None


def played(envs, n_episodes, max_steps, model=None):
    env = DummyVecEnv([lambda env=env: env for env in envs]) if isinstance(envs, list) else envs
    results = evaluate_policy(
        model or Watcher(), env, n_episodes, return_episode_rewards=True, warn=False, max_steps=max_steps
    )
    return sorted(zip(*results, strict=True))


@pytest.mark.parametrize("wrap", [Monitor, lambda env: env])
def test_episodes_are_cut_off_and_those_that_end_in_time_count_in_full(wrap):
    assert played([wrap(Counting()) for _ in range(2)], 5, 7) == [(14, 7)] * 5
    # The first environment is cut off while the second is in the middle of its second episode, and must wait for it.
    assert played([wrap(Counting([None, 2])), wrap(Counting([4, 5]))], 4, 7) == [(4, 2), (8, 4), (10, 5), (14, 7)]
    assert played([wrap(Counting([7, 3]))], 3, 7) == played([wrap(Counting([7, 3]))], 3, None) == [(6, 3), (14, 7), (14, 7)]


def test_a_return_so_far_is_in_the_monitors_units():
    env = VecNormalize(DummyVecEnv([lambda: TransformReward(Monitor(Counting()), np.sign)]), norm_obs=False)
    assert played(env, 2, 5) == [(10, 5)] * 2


def test_a_game_with_lives_starts_anew_after_a_cut():
    def game():
        env = Counting()
        env.ale = SimpleNamespace(lives=lambda: 3 - env.time // 4)
        return EpisodicLifeEnv(Monitor(env))

    model = SimpleNamespace(predict=lambda obs, **_: ([0], None))
    assert [score for score, _ in played([game()], 3, 6, model)] == [2 * 7] * 3  # Going on after a lost life takes a step.

    # The probe plays the first life of a new game for each `k`.
    env = TransformReward(game(), lambda _: float(env.unwrapped.time))
    probe = probe_memory(RecurrentPPO("MlpLstmPolicy", Counting()), env, [1], n_episodes=2)
    assert {*probe.full_returns, *probe.returns[0], *probe.returns[1]} == {1 + 2 + 3 + 4}


def test_a_step_that_only_resets_does_not_count():
    env = gym.wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([lambda: Counting([3, None])]))
    assert played(env, 2, 5) == [(6, 3), (10, 5)]


def test_an_evaluation_without_a_limit_says_what_to_do(monkeypatch):
    monkeypatch.setattr("sb3_recurrent.vec_env.step_limit._PATIENCE", 20)
    with pytest.warns(UserWarning, match="has not ended in 20 steps.*max_steps"):
        assert played([Counting([25])], 1, None) == [(50, 25)]


@pytest.mark.filterwarnings("error:An episode of the evaluation")
def test_an_episode_that_ends_just_in_time_is_not_called_endless(monkeypatch):
    monkeypatch.setattr("sb3_recurrent.vec_env.step_limit._PATIENCE", 20)
    assert played([Counting([20])], 1, None) == [(40, 20)]


class Dumps(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, values, excluded, step=0):
        self.rows.append(dict(values))


@pytest.mark.parametrize(
    "build",
    [
        lambda env: RecurrentPPO.auto(env, n_steps=1000, early_steps=0, n_epochs=1),
        lambda env: RecurrentSAC.auto(env, learning_starts=5000, buffer_size=5000),
    ],
)
def test_training_logs_the_raw_reward_per_step_and_evaluates_within_a_limit(build):
    model, dumps = build(VecNormalize(DummyVecEnv([Counting]))), Dumps()
    model.set_logger(Logger(None, [dumps]))
    evaluating = EvalCallback(Monitor(Counting()), n_eval_episodes=2, eval_freq=1500, max_steps=6, verbose=0)
    model.learn(2000, evaluating, log_interval=1)
    assert [row["rollout/reward_per_step"] for row in dumps.rows if "time/fps" in row] == [2, 2]
    assert evaluating.last_mean_reward == 12


def test_a_trace_and_a_probe_warn_only_at_the_default_limit(monkeypatch, recwarn):
    model = RecurrentPPO.auto(Counting())
    assert len(trace(model, Counting(), max_steps=4)) == 4
    assert probe_memory(model, Counting(), n_episodes=2, max_steps=4).full_returns.tolist() == [8, 8]
    assert not recwarn
    for module, call in ("tracing", trace), ("probe", probe_memory):
        monkeypatch.setattr(f"sb3_recurrent.analysis.{module}.MAX_STEPS", 3)
        with pytest.warns(UserWarning, match="never ends.*give `max_steps`"):
            call(model, Counting())
