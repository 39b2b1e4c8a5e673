import itertools
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3.common.env_checker import check_env as check_env_for_sb3
from stable_baselines3.common.env_util import make_vec_env

from sb3_recurrent.envs import ActionSequence, CueRecall, NBack, PassiveTMaze, PreviousActionReward, Trials, TwoArmedBandit

SMALL_TASKS = ["CueRecall-v0", "NBack-v0", "ActionSequence-v0", "PassiveTMaze-v0", "TwoArmedBandit-v0"]
TASKS = [*SMALL_TASKS, "CartPoleHiddenVelocity-v0", "PendulumHiddenVelocity-v0"]
RIGHT, UP, LEFT, DOWN = range(4)


@pytest.fixture(autouse=True)
def no_screen(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")


def play(env, policy, seed=None):
    """One episode of `policy(observations so far)`: the observations acted on, the rewards, and how it ended."""
    observations, rewards = [env.reset(seed=seed)[0]], []
    while True:
        observation, reward, terminated, truncated, _ = env.step(policy(observations))
        rewards.append(reward)
        assert observation in env.observation_space
        if terminated or truncated:
            return observations, rewards, "terminated" if terminated else "truncated"
        observations.append(observation)


def mean_return(env, policy, n_episodes):
    env.reset(seed=0)
    return np.mean([sum(play(env, policy)[1]) for _ in range(n_episodes)])


def script(actions):
    return lambda seen: int(actions[len(seen) - 1])


@pytest.mark.parametrize("task", TASKS)
def test_passes_both_checkers_without_warnings(task):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", ".*symmetric and normalized")  # Gymnasium's Pendulum has torques up to 2.
        check_env(gym.make(task).unwrapped)
        check_env_for_sb3(gym.make(task))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("task", TASKS)
def test_renders_a_picture(task):
    env = make_vec_env(task, seed=0)
    env.reset()
    picture = env.render()
    assert picture.dtype == np.uint8 and picture.shape[2:] == (3,) and picture.any()


def test_a_small_task_draws_its_observation():
    env = CueRecall(render_mode="rgb_array")
    cue = env.reset(seed=0)[0][0]
    assert env.render()[16, 16::32, 0].tolist() == [255 if cue > 0 else 0, 255, 127]


@pytest.mark.parametrize("task", [task for task in TASKS if task != "NBack-v0"])
def test_overwriting_an_observation_changes_nothing(task):
    spoilt, clean = gym.make(task), gym.make(task)
    action = np.zeros(clean.action_space.shape, clean.action_space.dtype)
    for _ in range(2):
        for call in (lambda env: env.reset(seed=0), lambda env: env.step(action)):
            observation = call(spoilt)[0]
            np.testing.assert_array_equal(observation, call(clean)[0])
            observation[:] = 7


@pytest.mark.parametrize("delay", [0, 1, 16])
def test_cue_recall_pays_for_the_first_bit(delay):
    env = CueRecall(delay)
    for seed in range(8):
        seen, rewards, end = play(env, lambda seen: int(seen[0][0] > 0), seed)
        assert rewards == [0] * (delay + 1) + [1] and end == "terminated"
        assert np.array(seen)[:, 1:].tolist() == [[1, 0]] + [[0, 0]] * delay + [[0, 1]]
        assert np.abs(seen)[:, 0].tolist() == [1] * (delay + 1) + [0]
        assert sum(play(env, lambda seen: int(seen[0][0] < 0), seed)[1]) == 0


@pytest.mark.parametrize("policy", [lambda seen: 1, lambda seen: int(len(seen) > 1 and seen[-2][0] > 0)])
def test_cue_recall_is_chance_without_the_cue(policy):
    assert mean_return(CueRecall(1), policy, 1000) == pytest.approx(0.5, abs=0.06)  # The standard error is 0.016.


@pytest.mark.parametrize("n", [0, 2, 5])
def test_n_back_charges_the_distance_to_the_old_symbol(n):
    seen, rewards, end = play(NBack(n, length=100), lambda seen: len(seen) % 10, seed=0)
    assert rewards == [0] * n + [-abs((t + 1) % 10 - seen[t - n]) for t in range(n, 100)]
    assert end == "truncated" and set(seen) == set(range(10))


def test_n_back_with_and_without_memory():
    assert mean_return(NBack(), lambda seen: seen[-3] if len(seen) > 2 else 0, 1) == 0
    # The median guess is off by (4+3+2+1+0+1+2+3+4+5) / 10 = 2.5, on 998 steps.
    assert mean_return(NBack(), lambda seen: 4, 5) == pytest.approx(-2495, abs=100)


@pytest.mark.parametrize(
    ("sequence", "actions", "expected"),
    [
        ("010101", "010101", [1, 1, 1, 1, 1, 100]),
        ("010101", "010100", [1, 1, 1, 1, 1, -10]),
        ("000111", "1", [-10]),
        ("0", "1", [-10]),
        ("203", "203", [1, 1, 100]),
    ],
)
def test_action_sequence(sequence, actions, expected):
    seen, rewards, end = play(ActionSequence(sequence), script(actions))
    assert (rewards, end) == (expected, "terminated")
    assert np.unique(seen).tolist() == [1]


def test_action_sequence_without_memory():
    returns = {actions: sum(play(ActionSequence(), script(actions))[1]) for actions in itertools.product([0, 1], repeat=6)}
    p = np.linspace(0, 1, 101)  # All that a memoryless policy can choose is how often it plays 1.
    expected = sum(value * p ** sum(actions) * (1 - p) ** (6 - sum(actions)) for actions, value in returns.items())
    assert expected.max() == pytest.approx(-7.3, abs=0.05)


@pytest.mark.parametrize("length", [1, 10])
def test_t_maze_pays_for_following_the_sign(length):
    for seed in range(8):
        seen, rewards, end = play(
            PassiveTMaze(length), lambda seen: RIGHT if not seen[-1][0] else UP if seen[0][1] > 0 else DOWN, seed
        )
        assert rewards == [0] * length + [1] and end == "terminated"
        assert np.array(seen)[1:].tolist() == [[0, 0]] * (length - 1) + [[1, 0]]


def test_t_maze_is_chance_without_memory():
    assert mean_return(PassiveTMaze(2), lambda seen: UP if seen[-1][0] else RIGHT, 1000) == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        ([LEFT] * 5, [-0.25, -0.25, -0.25, -0.25, 0]),
        ([RIGHT, UP, RIGHT, RIGHT, RIGHT], [0, -0.25, -0.25, -0.25, 0]),
        ([RIGHT, RIGHT, LEFT, LEFT, DOWN], [0, 0, -0.25, -0.25, 0]),
        ([RIGHT] * 5, [0, 0, 0, 0, 0]),
    ],
)
def test_t_maze_charges_for_falling_behind_and_shows_the_sign_once(actions, expected):
    for seed in range(4):
        seen, rewards, _ = play(PassiveTMaze(4), script(actions), seed)
        assert rewards == expected and not np.array(seen)[1:, 1].any()


@pytest.mark.parametrize(
    ("task", "original", "kept"),
    [("CartPoleHiddenVelocity-v0", "CartPole-v1", [0, 2]), ("PendulumHiddenVelocity-v0", "Pendulum-v1", [0, 1])],
)
def test_hidden_velocity_is_the_original_without_velocities(task, original, kept):
    hidden, full = gym.make(task), gym.make(original)
    full.action_space.seed(0)
    actions = [full.action_space.sample() for _ in range(500)]
    (seen, *outcome), (seen_in_full, *expected) = (play(env, lambda s: actions[len(s) - 1], 0) for env in (hidden, full))
    np.testing.assert_array_equal(seen, np.array(seen_in_full)[:, kept])
    np.testing.assert_array_equal(hidden.observation_space.high, full.observation_space.high[kept])
    assert outcome == expected and hidden.spec.max_episode_steps == full.spec.max_episode_steps


def test_bandit_redraws_the_better_arm_per_trial():
    env = TwoArmedBandit(trial_length=5, p_better=1)
    episodes = [play(env, lambda seen: 0, seed=None if i else 0) for i in range(1000)]
    rewards = np.reshape([rewards for _, rewards, _ in episodes], (200, 5))
    assert (rewards == rewards[:, :1]).all() and rewards.mean() == pytest.approx(0.5, abs=0.13)
    assert [seen[0][0] for seen, _, _ in episodes] == [1, 0, 0, 0, 0] * 200


@pytest.mark.parametrize("n_episodes", [3, 8])
def test_trials_set_the_bandits_trial(n_episodes):
    env = Trials(gym.make("TwoArmedBandit-v0", trial_length=5, p_better=1), n_episodes)
    env.reset(seed=0)
    returns = set()
    for _ in range(30):
        env.step(0)  # An abandoned trial must not shift the next.
        returns.add(sum(play(env, lambda seen: 0)[1]))
        env.reset()
    assert returns == {0, n_episodes}


def switch_after_a_loss(seen):
    *_, pulled_1, reward = seen[-1]
    return int(pulled_1 if reward else 1 - pulled_1)


def stay_after_the_first_win(seen):
    *_, pulled_1, _ = seen[-1]
    has_won = any(observation[-1] for observation in seen[1:])
    return int(pulled_1 if has_won else 1 - pulled_1)


# With memory: all 50 pulls at 0.3, less the 1/0.3 - 1/2 wasted before the first win, is 14.15.
# Without: the better arm is left 0.7 times as often as the worse, so it gets 1/1.7 of the pulls: 8.8.
@pytest.mark.parametrize(("policy", "expected"), [(stay_after_the_first_win, 14.15), (switch_after_a_loss, 8.8)])
@pytest.mark.parametrize("joined", [True, False])
def test_bandit_needs_more_than_the_last_pull(policy, expected, joined):
    bandit = gym.make("TwoArmedBandit-v0")
    env = PreviousActionReward(Trials(bandit, 50)) if joined else PreviousActionReward(bandit, keep_across_episodes=True)
    observation, total, seen = env.reset(seed=0)[0], 0, []
    for _ in range(200 * 50):
        seen = [observation] if observation[0] else [*seen, observation]
        observation, reward, terminated, _, _ = env.step(policy(seen))
        total += reward
        if terminated:
            observation, _ = env.reset()
    assert total / 200 == pytest.approx(expected, abs=1)  # The standard error is 0.25.


@pytest.mark.parametrize(
    ("task", "name", "value", "error"),
    [
        (CueRecall, "delay", -1, ValueError),
        (CueRecall, "delay", 1.5, ValueError),
        (CueRecall, "delay", float("nan"), ValueError),
        (CueRecall, "delay", True, TypeError),
        (CueRecall, "render_mode", "ansi", ValueError),
        (NBack, "n", "two", TypeError),
        (NBack, "n_symbols", 1, ValueError),
        (NBack, "length", 2, ValueError),
        (ActionSequence, "sequence", 101, TypeError),
        (ActionSequence, "sequence", "", ValueError),
        (ActionSequence, "sequence", "0 1", ValueError),
        (PassiveTMaze, "length", 0, ValueError),
        (TwoArmedBandit, "trial_length", 0, ValueError),
        (TwoArmedBandit, "p_better", 1.5, ValueError),
        (TwoArmedBandit, "p_worse", 0.3, ValueError),
    ],
)
def test_bad_arguments_are_named(task, name, value, error):
    with pytest.raises(error, match=f"`{name}`"):
        task(**{name: value})


@pytest.mark.parametrize("action", [-1, 4, 0.5])
def test_bad_actions_are_refused(action):
    env = PassiveTMaze()
    env.reset()
    with pytest.raises(ValueError, match="from 0 to 3"):
        env.step(action)


def test_a_finished_episode_needs_a_reset():
    env = CueRecall(0)
    play(env, lambda seen: 0)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
