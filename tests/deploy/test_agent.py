import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_recurrent import Agent
from sb3_recurrent.memory import MEMORY_KINDS
from tests.deploy.helpers import IMAGE, VECTOR, MaskedNoise, Noise, lively_model, vec_env

CONTINUOUS = spaces.Box(-50, 50, (2,))


def warmed_up(normalizer):
    normalizer.seed(0)
    normalizer.reset()
    for _ in range(10):
        normalizer.step(np.zeros((normalizer.num_envs, 2), np.float32))
    normalizer.training = False
    return normalizer


@pytest.mark.parametrize("memory", MEMORY_KINDS)
@pytest.mark.parametrize("tell", ["dones", "indices", "episode_start"])
def test_a_batch_acts_like_separate_loops_over_predict(memory, tell):
    env = vec_env(action_space=CONTINUOUS)
    model = lively_model(env, memory=memory)
    agent, states, obs, dones = Agent(model), [None] * 3, env.reset(), np.ones(3, bool)
    for _ in range(12):
        if tell != "episode_start":
            agent.reset(dones if tell == "dones" else np.flatnonzero(dones))
        actions = agent.act(obs, episode_start=dones if tell == "episode_start" else None)
        for e in range(3):
            expected, states[e] = model.predict(obs[e], None if dones[e] else states[e], dones[e], deterministic=True)
            np.testing.assert_allclose(actions[e], expected, atol=1e-4)
        obs, _, dones, _ = env.step(actions)


def test_only_reset_clears_a_memory_that_spans_episodes():
    agent = Agent(lively_model(Noise(action_space=CONTINUOUS), policy_kwargs={"reset_memory": False}))
    obs = np.ones((2, 3), np.float32)
    first = agent.act(obs)
    assert not np.allclose(agent.act(obs, episode_start=True), first)
    agent.reset(1)
    third = agent.act(obs)
    np.testing.assert_array_equal(third[1], first[1])
    assert not np.allclose(third[0], first[0])
    agent.reset()
    assert agent.state is None
    np.testing.assert_allclose(agent.act(obs[0]), first[0], atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_episodes_of_one_step_are_not_taken_for_a_dropped_state():
    agent = Agent(lively_model(Noise(action_space=CONTINUOUS)))
    first = agent.act(np.ones(3))
    for _ in range(10):
        agent.reset()
        np.testing.assert_array_equal(agent.act(np.ones(3)), first)


def test_stochastic_actions_keep_to_the_masks():
    agent = Agent(lively_model(MaskedNoise()))
    actions = {int(agent.act(np.zeros(3), deterministic=False, action_masks=[True, False, True])) for _ in range(50)}
    assert actions == {0, 2}


@pytest.mark.parametrize("source", ["wrapper", "file"])
def test_saved_statistics_are_applied_to_raw_observations(source, tmp_path):
    env = warmed_up(VecNormalize(vec_env(action_space=CONTINUOUS), clip_obs=1.0))
    model = lively_model(env)
    env.save(tmp_path / "statistics.pkl")
    agent = Agent(model, env if source == "wrapper" else tmp_path / "statistics.pkl")
    scaled = env.reset()
    np.testing.assert_array_equal(agent.act(env.get_original_obs()), model.predict(scaled, deterministic=True)[0])


def test_dict_statistics_with_a_channel_last_image_and_without_the_critics_key():
    space = spaces.Dict({"camera": IMAGE, "joints": VECTOR, "secret": VECTOR, "gear": spaces.Discrete(3, start=5)})
    env = warmed_up(
        VecNormalize(vec_env(1, observation_space=space, action_space=CONTINUOUS), norm_obs_keys=["joints", "secret"])
    )
    model = lively_model(env, policy_kwargs={"critic_only_keys": ["secret"]})
    scaled = env.reset()
    raw = {key: part[0] for key, part in env.get_original_obs().items() if key != "secret"}
    np.testing.assert_array_equal(Agent(model, env).act(raw), model.predict(scaled, deterministic=True)[0][0])


def test_statistics_that_do_not_fit_are_refused(tmp_path):
    env = VecFrameStack(VecNormalize(vec_env()), 2)
    with pytest.raises(ValueError, match=r"shape \(3,\).*VecFrameStack"):
        Agent(lively_model(env), env)
    (tmp_path / "empty.pkl").touch()
    for wrong in vec_env(), tmp_path / "empty.pkl", True:
        with pytest.raises(TypeError, match="must be a `VecNormalize`"):
            Agent(lively_model(Noise()), wrong)


@pytest.mark.parametrize("envs", [3, -1, [True, False], 0.5, [0, 1, 0]])
def test_reset_refuses_what_names_no_environments(envs):
    agent = Agent(lively_model(Noise()))
    agent.act(np.zeros((3, 3)))
    with pytest.raises(ValueError, match="`reset`"):
        agent.reset(envs)


def test_other_libraries_models_are_refused():
    with pytest.raises(TypeError, match="one of sb3_recurrent's models"):
        Agent(PPO("MlpPolicy", Noise()))
