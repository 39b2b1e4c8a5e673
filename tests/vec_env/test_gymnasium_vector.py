"""`gymnasium.vector` environments, checked against the environments' own logs and against SB3's `DummyVecEnv`."""

import os
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from stable_baselines3.common import evaluation
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_recurrent import (
    EvalCallback,
    RecurrentA2C,
    RecurrentACKTR,
    RecurrentPPO,
    RecurrentTRPO,
    evaluate_policy,
    probe_memory,
    trace,
)
from sb3_recurrent.envs import FlattenNestedObservation
from sb3_recurrent.vec_env.gymnasium_vector import check_autoreset
from tests.scripted import IMAGE, VECTOR, Scripted, assert_replay, collected, epoch, small_model, weights

SCRIPTS = ((5, -3, 1, 9), (-2, 30), (1, 1, -4))
needs_modes = pytest.mark.skipif(not hasattr(gym.vector, "AutoresetMode"), reason="Gymnasium 1.0 has only next-step mode")
MODES = ["wrapped", *(pytest.param(mode, marks=needs_modes) for mode in ("NextStep", "SameStep", "Disabled"))]


def vector_env(mode="wrapped", task=Scripted, **kwargs):
    """A wrapped environment in next-step mode is never reset in part, so it has resetting steps."""
    makers = [partial(task, lengths, **kwargs) for lengths in SCRIPTS]
    return VectorWrapper(SyncVectorEnv(makers)) if mode == "wrapped" else SyncVectorEnv(makers, autoreset_mode=mode)


def model_of(env, **settings):
    has_parts = isinstance(env.single_observation_space, spaces.Dict | spaces.Tuple)
    return small_model(env, policy="MultiInputLstmPolicy" if has_parts else "MlpLstmPolicy", **settings)


def episodes_of(env):
    """Each finished episode's return and length, from the logs."""
    episodes = []
    for single in env.unwrapped.envs:
        rewards = []
        for *_, reward, _, terminated, truncated in single.log:
            rewards.append(reward)
            if terminated or truncated:
                episodes.append((np.cumsum(rewards)[-1], len(rewards)))  # From Python 3.12, `sum` rounds otherwise.
                rewards = []
    return sorted(episodes)


@needs_modes
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {
            "observation_space": spaces.Tuple([IMAGE, spaces.Dict(a=VECTOR, b=spaces.Discrete(3))]),
            "action_space": spaces.Dict(a=spaces.Discrete(3, start=2), b=spaces.Tuple([VECTOR])),
        },
    ],
)
def test_training_equals_that_in_a_dummy_vec_env(mode, kwargs):
    theirs = DummyVecEnv([lambda lengths=it: FlattenNestedObservation(Scripted(lengths, **kwargs)) for it in SCRIPTS])
    expected = weights(small_model(theirs).learn(72))
    assert torch.equal(weights(model_of(vector_env(mode, **kwargs)).learn(72)), expected)


@pytest.mark.parametrize("memory", ["lstm", "transformer"])
def test_training_sees_each_real_step_once_and_no_resetting_step(memory):
    model = collected(model_of(env := vector_env(), memory=memory, gae_lambda=0.9, head_gain=100), n_rollouts=3)
    batches = epoch(model, 5)
    assert_replay(model, batches)
    served = {
        tuple(obs.tolist()): pair
        for it in batches
        for obs, *pair in zip(it.observations, it.old_values, it.advantages, strict=True)
    }

    expected = {}
    for single in env.unwrapped.envs:
        # An episode's end costs one more step. The last rollout holds the environment's steps 24 to 35.
        ends = np.array([terminated or truncated for *_, terminated, truncated in single.log])
        n_in_rollout = np.count_nonzero(np.arange(len(ends)) + ends.cumsum() - ends >= 24)
        deltas, state = [], None
        for obs, is_first, _, reward, next_obs, terminated, _ in single.log:
            value, state = value_of(model, obs, None if is_first else state)
            deltas.append((value, reward + (0 if terminated else model.gamma * value_of(model, next_obs, state)[0]) - value))
        advantage = 0
        for step in reversed(range(len(ends) - n_in_rollout, len(ends))):
            advantage = deltas[step][1] + (0 if ends[step] else model.gamma * 0.9 * advantage)
            expected[tuple(single.log[step][0].tolist())] = deltas[step][0], advantage
    assert served.keys() == expected.keys() and sum(len(batch.actions) for batch in batches) == len(expected) < 36
    np.testing.assert_allclose([served[key] for key in expected], list(expected.values()), atol=1e-4)


@torch.no_grad()
def value_of(model, obs, state):
    policy, memory = model.policy, model.policy.memories[-1]
    output, state = memory.step(torch.tensor(obs)[None], state or memory.initial_state(1))
    return policy.value_net(policy.mlp_extractor.forward_critic(output)).item(), state


def test_statistics_leave_out_resetting_steps():
    options = {"normalize_observations": True, "predict_reward": True}
    model = model_of(env := vector_env(), normalize_value=True, policy_kwargs=options).learn(36)
    log = [step for single in env.unwrapped.envs for step in single.log]
    np.testing.assert_allclose(
        model.policy.observation_adapter.running_moments()[""].mean, np.mean([it[0] for it in log], 0), atol=1e-6
    )
    assert model.policy.reward_predictor.moments.mean.item() == pytest.approx(np.mean([it[3] for it in log]), abs=1e-6)
    assert model.policy.value_scale.count == len(log) < 36


@pytest.mark.parametrize("algorithm", [RecurrentA2C, RecurrentACKTR, RecurrentTRPO])
def test_every_algorithm_trains_with_resetting_steps(algorithm):
    model = model_of(vector_env(), algorithm=algorithm, n_steps=3)
    before = weights(model)
    assert not torch.equal(weights(model.learn(18)), before)


@pytest.mark.parametrize("mode", MODES)
def test_episodes_are_logged_and_evaluated_as_they_were_played(mode):
    model = model_of(env := vector_env(mode)).learn(72)
    np.testing.assert_allclose(sorted((it["r"], it["l"]) for it in model.ep_info_buffer), episodes_of(env))

    returns, lengths = evaluate_policy(model, env := vector_env(mode), 6, return_episode_rewards=True)
    assert sorted(lengths) == [1, 1, 2, 3, 5, 30]  # The first two of each script.
    assert set(zip(returns, lengths, strict=True)) <= set(episodes_of(env))


@pytest.mark.skipif(gym.__version__ == "1.0.0", reason="Its DictInfoToList fails on its own episode statistics")
def test_infos_may_already_be_a_list():
    def episodes(wrap):
        env = wrap(gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 2, "sync")))
        model = RecurrentPPO("MlpLstmPolicy", env, n_steps=64, n_epochs=1, policy_kwargs={"memory": "none"}, seed=0).learn(1)
        return [(episode["r"], episode["l"]) for episode in model.ep_info_buffer]

    assert episodes(gym.wrappers.vector.DictInfoToList) == episodes(lambda env: env) != []


def test_statistics_that_the_environment_records_are_kept():
    inner = vector_env()
    env = gym.wrappers.vector.TransformReward(gym.wrappers.vector.RecordEpisodeStatistics(inner), lambda reward: 7 * reward)
    model = model_of(env).learn(72)
    np.testing.assert_allclose(sorted(it["r"] for it in model.ep_info_buffer), [it[0] for it in episodes_of(inner)], atol=1e-5)


class Masked(Scripted):
    """One action is legal at each step, and none once the episode has ended."""

    def action_masks(self):
        return (np.arange(3) == self.time % 3) & (self.time < abs(self.length))

    def step(self, action):
        assert self.action_masks()[action + 1]
        *outcome, _ = super().step(action)
        return *outcome, {"is_success": self.length > 0}


@pytest.mark.parametrize("mode", MODES)
def test_masks_and_successes_reach_training_evaluation_and_traces(mode):
    evaluator = EvalCallback(vector_env(mode, Masked), n_eval_episodes=6, eval_freq=13, verbose=0)
    with pytest.warns(UserWarning, match="never comes due"):  # So it evaluates once, at the end.
        model = model_of(vector_env(mode, Masked)).learn(36, evaluator)
    assert sorted(evaluator._is_success_buffer) == [False, False, True, True, True, True]
    assert len(model.ep_success_buffer) == len(model.ep_info_buffer)

    steps = trace(model, env := vector_env(mode, Masked), n_episodes=3)
    assert np.flatnonzero(steps.episode_starts).tolist() == [0, 5, 8]
    np.testing.assert_array_equal(steps.observations, [step[0] for step in env.unwrapped.envs[0].log])

    probe = probe_memory(model, env := vector_env(mode, Masked), [1], n_episodes=3, trial_length=2)
    first_two = [sum(step[3] for step in single.log[:n]) / 2 for single, n in zip(env.unwrapped.envs, (8, 32, 2), strict=True)]
    np.testing.assert_allclose(probe.full_returns, first_two, atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="forks, to start quickly")
@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(("task", "shared_memory"), [(Scripted, True), (Masked, False)])
def test_workers_train_as_one_process_does_and_survive_a_missing_attribute(task, shared_memory):
    makers = [partial(task, lengths) for lengths in SCRIPTS]
    model = model_of(AsyncVectorEnv(makers, shared_memory=shared_memory, context="fork"))
    try:
        with pytest.raises(AttributeError, match="missing"):
            model.env.get_attr("missing")
        model.env.set_attr("note", 3)
        assert model.env.get_attr("note", 1) == [3] and model.env.get_attr("lengths") == list(SCRIPTS)
        twin = SyncVectorEnv([partial(task, lengths) for lengths in SCRIPTS])
        actual = weights(model.learn(72))
        assert torch.equal(actual, weights(model_of(twin if shared_memory else VectorWrapper(twin)).learn(72)))
    finally:
        model.env.close()


class Countdown(VectorEnv):
    """Natively batched. Environment `e` has episodes of `e + 2` steps, and only the action `e % 2` is legal there."""

    num_envs, single_observation_space, single_action_space = 3, spaces.Box(0, 4, (1,)), spaces.Discrete(2)

    def __init__(self, mode="NextStep", resets_at_once=False):
        self.metadata, self.resets_at_once = {"autoreset_mode": mode} if mode else {}, resets_at_once

    def reset(self, *, seed=None, options=None):
        self.left = np.arange(2, 5)
        return self.left[:, None].astype(np.float32), {}

    def action_masks(self):
        return np.arange(3)[:, None] % 2 == np.arange(2)

    def step(self, actions):
        assert actions.tolist() == [0, 1, 0]
        rewards, ended = (self.left > 0).astype(float), self.left == 1
        self.left = np.where(ended if self.resets_at_once else self.left == 0, np.arange(2, 5), self.left - 1)
        return self.left[:, None].astype(np.float32), rewards, np.zeros(3, bool), ended, {"level": 1, "left": self.left}


def test_a_natively_batched_environment_may_have_masks_and_any_info():
    model = small_model(Countdown(), policy="MlpLstmPolicy").learn(36)
    assert {(it["r"], it["l"]) for it in model.ep_info_buffer} == {(2, 2), (3, 3), (4, 4)}
    env = model.get_env()
    env.reset()
    assert env.step(np.array([0, 1, 0]))[3] == [{"level": 1, "left": left} for left in (1, 2, 3)]


def test_cartpoles_vector_entry_point_is_seeded_and_resumes_exactly(tmp_path):
    def make(seed):
        return small_model(gym.make_vec("CartPole-v1", 8, max_episode_steps=3), policy="MlpLstmPolicy", n_steps=7, seed=seed)

    whole, half = make(1).learn(112), make(1).learn(56)  # Steps 0 to 2 and 4 to 6 are episodes, so the next step resets.
    assert not np.array_equal(make(2).learn(56).rollout_buffer.observations[0], half.rollout_buffer.observations[0])
    half.save(tmp_path / "half")
    resumed = RecurrentPPO.load(tmp_path / "half", half.env.env, force_reset=False).learn(56, reset_num_timesteps=False)
    assert torch.equal(weights(resumed), weights(whole))
    assert evaluation.evaluate_policy(resumed, resumed.get_env(), 16) == (3, 0)
    resumed.set_env(vector := gym.make_vec("CartPole-v1", 2))
    assert resumed.learn(1).rollout_buffer.values.shape == (7, 2)
    assert RecurrentPPO.auto(vector).n_envs == 2


def test_what_cannot_work_names_the_mode_to_use():
    keeps_memory = model_of(vector_env(), policy_kwargs={"reset_memory": False})
    for attempt, message in [
        (lambda: keeps_memory.learn(1), "reset_memory=False.*SAME_STEP"),
        (lambda: evaluate_policy(keeps_memory, vector_env()), "reset_memory=False.*SAME_STEP"),
        (lambda: trace(keeps_memory, vector_env()), "reset_memory=False.*SAME_STEP"),
        (lambda: model_of(vector_env(), n_steps=1).learn(1), "n_steps=1.*SAME_STEP"),
        (lambda: check_autoreset(keeps_memory.env, None, n_ranks=2), "torchrun.*SAME_STEP"),
        (lambda: model_of(Countdown("SameStep", resets_at_once=True)).learn(1), "final_obs.*NEXT_STEP"),
        (lambda: model_of(Countdown(None, resets_at_once=True)).learn(1), "names no autoreset mode.*'SameStep'"),
        (lambda: model_of(Countdown("next_step")), "must be one of 'NextStep'"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()


class Strict(Scripted):
    def reset(self, *, seed=None, options=None):
        assert options is None
        return super().reset(seed=seed)


@pytest.mark.parametrize("mode", MODES)
def test_episodes_are_reset_without_options(mode):
    model_of(env := vector_env(mode, Strict)).learn(36)
    assert env.unwrapped.envs[2].n_episodes > 3


@pytest.mark.skipif(sys.platform != "linux", reason="forks, to start quickly")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_workers_go_on_after_ctrl_c_in_a_step_and_a_dead_one_is_named():
    env = AsyncVectorEnv([partial(Strict, lengths) for lengths in SCRIPTS], context="fork")

    def interrupt_once():
        del env.step_wait
        env.parent_pipes[0].recv()
        os.read(env.parent_pipes[1].fileno(), 4)  # The second reply is half read, and the third not at all.
        raise KeyboardInterrupt

    model, env.step_wait = model_of(env), interrupt_once
    try:
        with pytest.raises(KeyboardInterrupt):
            model.learn(36)
        rewards = model.learn(36, reset_num_timesteps=False).rollout_buffer.rewards
        assert rewards[-1, 1] == pytest.approx(env.get_attr("log")[1][-1][3])
        env.processes[0].kill()
        env.processes[0].join()
        with pytest.raises((EOFError, ConnectionError), match="environment 0 has ended"):
            model.learn(36)
    finally:
        env.close(terminate=True)


class LikeManiSkill(VectorEnv):
    """Counts to 3, resets in the same step without naming a mode, and may deal in tensors."""

    num_envs, single_observation_space, single_action_space = 2, spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def __init__(self, convert, batch_size=2):
        self.convert, self.batch_size, self.metadata = convert, batch_size, {}

    def full(self, value, *shape):
        return self.convert(np.full((self.batch_size, *shape), value))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.full(0.0, 1), {}

    def step(self, actions):
        assert type(actions) is type(self.full(0))
        self.time = (self.time + 1) % 3
        last = {"final_observation": self.full(3.0, 1), "final_info": {"episode": {"return": self.full(3.0)}}}
        return self.full(self.time, 1), self.full(1.0), self.full(False), self.full(not self.time), {} if self.time else last


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_a_final_observation_means_that_the_same_step_resets(convert):
    model = model_of(LikeManiSkill(convert), gamma=0.5, learning_rate=0).learn(24)
    buffer, state = model.rollout_buffer, None
    assert buffer.real(buffer.observations)[::2, 0].tolist() == [0, 1, 2] * 4
    for time in range(4):
        value, state = value_of(model, np.float32([time]), state)
    np.testing.assert_allclose(buffer.rewards[:, 0], [1, 1, 1 + 0.5 * value] * 4, atol=1e-5)
    assert {(it["r"], it["l"]) for it in model.ep_info_buffer} == {(3, 3)}
    assert evaluate_policy(model, LikeManiSkill(convert), 4) == (3, 0)


def test_environments_that_do_not_step_together_are_refused():
    with pytest.raises(ValueError, match="batch_size"):
        model_of(LikeManiSkill(np.asarray, batch_size=1)).learn(1)
