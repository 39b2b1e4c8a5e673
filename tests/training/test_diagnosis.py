"""`learn`'s warnings, on tasks whose faults are known."""

import io
import math
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_recurrent import RecurrentA2C, RecurrentACKTR, RecurrentPPO, RecurrentTRPO, TrainingWarning
from sb3_recurrent.training import diagnosis
from sb3_recurrent.training.return_history import ReturnHistory
from tests.scripted import EachStep, small_model, weights

CHECK = 256
ORDERS = spaces.Box(0, 200, (1,))


@pytest.fixture(autouse=True)
def check_often(monkeypatch):
    monkeypatch.setattr(diagnosis, "_CHECK_INTERVAL", CHECK)
    monkeypatch.setattr(diagnosis, "_PATIENCE", 2 * CHECK)


class Task(gym.Env):
    """Episodes of four steps, ended by a time limit, that show `[0, level]`. `pay(env, action)` is the reward."""

    def __init__(self, level=1.0, action_space=None, pay=lambda env, _: env.np_random.normal(), key=None):
        self.action_space, self.pay, self.n_steps = action_space or spaces.Discrete(2), pay, 0
        self.obs, self.observation_space = np.array([0, level], np.float32), spaces.Box(-np.inf, np.inf, (2,))
        if key:
            self.obs, self.observation_space = {key: self.obs}, spaces.Dict({key: self.observation_space})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.obs, {}

    def step(self, action):
        self.n_steps += 1
        return self.obs, float(self.pay(self, action)), False, self.n_steps % 4 == 0, {}


def tasks(task=Task, **kwargs):
    return make_vec_env(task, 8, env_kwargs=kwargs)


def raw_tasks(**kwargs):
    return tasks(level=300, action_space=ORDERS, pay=lambda env, _: env.np_random.normal(-1000), **kwargs)


def model_of(env, algorithm=RecurrentA2C, **settings):
    return small_model(env, algorithm=algorithm, **{"n_steps": 32} | settings)


class Figures(Logger):
    def __init__(self):
        super().__init__(None, [])

    def dump(self, step=0):
        pass


def learn(model, n_checks=1, callback=None):
    """Return the warnings' texts, and the last figures."""
    model.set_logger(logger := Figures())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(n_checks * CHECK, callback)
    ours = [it for it in caught if it.category is TrainingWarning]
    assert all(it.filename == __file__ and str(it.message).startswith("Diagnosis") for it in ours)
    figures = {key.removeprefix("diagnosis/"): value for key, value in logger.name_to_value.items() if "diagnosis/" in key}
    return [str(it.message) for it in ours], figures


def assert_says(texts, *patterns):
    assert len(texts) == len(patterns) and all(map(re.search, patterns, texts)), texts


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (RecurrentPPO, {"batch_size": 256}),
        (RecurrentA2C, {"n_steps": 8}),
        (RecurrentTRPO, {"cg_max_steps": 1, "n_critic_updates": 1}),
        (RecurrentACKTR, {}),
    ],
)
def test_raw_units_get_each_of_three_warnings_once(algorithm, settings):
    texts, _ = learn(model := model_of(raw_tasks(), algorithm, **settings), 2)
    assert_says(
        texts, r"`action\[0\]`.* 0 to 200.* [12]\.\d% .*scale_actions", r"`observation\[1\]`.* 300,", "normalize_value"
    )
    assert learn(model)[0] == []


def test_the_figures_are_those_of_the_rollout_and_of_the_manual():
    taken = []
    model = model_of(tasks(level=7, action_space=spaces.Box(-0.5, 9.5, (1,)), pay=lambda env, _: env.n_steps))
    _, figures = learn(model, callback=EachStep(lambda it: taken.extend(it.locals["clipped_actions"].ravel())))
    assert figures == pytest.approx(
        {
            "action_coverage": (max(taken) + 0.5) / 10,
            "action_clipping": taken.count(-0.5) / CHECK,
            "observation_size": 7,
            "return_size": math.sqrt(np.mean(model.rollout_buffer.returns**2)),
            "return_spread": (29 + 30 + 31 + 32) - (1 + 2 + 3 + 4),
            "best_return": 4 * 16.5,
            "exploration": 1,
        }
    )
    manual = (Path(__file__).parents[2] / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    rows = manual.split("| Warning | When | Figure |")[1].split("\n\n")[0].splitlines()
    assert {name for row in rows[1:] for name in re.findall(r"`(\w+)`", row.split("|")[3])} == figures.keys()


def test_each_fix_silences_its_warning():
    options = {"scale_actions": True, "normalize_observations": True}
    assert learn(model_of(raw_tasks(), normalize_value="balanced", policy_kwargs=options))[0] == []
    assert learn(RecurrentPPO.auto(raw_tasks(), n_steps=32, n_epochs=1, seed=0))[0] == []
    assert_says(learn(model_of(VecNormalize(raw_tasks(key="a"))))[0], "scale_actions")
    assert_says(learn(model_of(VecNormalize(raw_tasks(key="a"), norm_obs=False)))[0], "action", r"observation\['a'\]\[1\]")


def test_a_users_extractor_may_scale_the_observations():
    class Scaling(FlattenExtractor):
        def forward(self, observations):
            return observations / 300

    assert learn(model_of(tasks(level=300), policy_kwargs={"features_extractor_class": Scaling}))[0] == []


def test_tiny_units():
    texts, _ = learn(model_of(tasks(level=1e-4, pay=lambda env, _: 1e-5 * env.np_random.integers(2))))
    assert_says(texts, "typical size of 0.0001,", "larger than 4e-05")


@pytest.mark.parametrize(
    ("space", "settings", "patterns"),
    [
        (
            spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(np.float32([-1, 5]), np.float32([1, 6]))),
            {},
            [r"\['b'\]\[1\].*100%"],
        ),
        (spaces.Box(np.float32([-1, 3]), np.float32([1, 3])), {}, []),
        (spaces.Box(-1, 1, ()), {"policy_kwargs": {"log_std_init": -5}}, ["`action`.*covers only.*log_std_init"]),
        (ORDERS, {"use_sde": True}, ["covers only"]),
        (ORDERS, {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": 2}}, []),
    ],
)
def test_actions_are_judged_column_by_column(space, settings, patterns):
    assert_says(learn(model_of(tasks(action_space=space), **settings))[0], *patterns)


@pytest.mark.parametrize(
    ("reward", "figure"), [(0, "has been 0|has the return 0"), (-1, "128 episodes checked has the return -4")]
)
@pytest.mark.parametrize("wrap", [VecNormalize, lambda env: env])
def test_rewards_that_never_vary(wrap, reward, figure):
    model = model_of(wrap(tasks(pay=lambda *_: reward)))
    assert learn(model)[0] == []
    assert_says(learn(model, 2)[0], f"not varied in 512 steps.*({figure})")


class Endless(Task):
    def step(self, action):
        return *super().step(action)[:3], False, {}


def test_a_constant_reward_in_episodes_that_never_end(monkeypatch):
    monkeypatch.setattr(diagnosis, "_LONG_EPISODE", 96)  # For each of 8 environments, that is three checks.
    assert_says(learn(model_of(tasks(Endless, pay=lambda *_: -1)), 3)[0], "not varied in 768 steps: each has been -1")


def test_a_reward_that_has_not_had_time_to_come_is_no_fault():
    env = tasks(Endless, pay=lambda env, _: env.n_steps == 80)  # Two checks are 64 steps of each environment.
    assert learn(model_of(env), 3)[0] == []


def test_cartpole_is_healthy_although_its_rewards_are_all_alike():
    assert learn(model_of(make_vec_env("CartPole-v1", 8)), 6)[0] == []


def settling_on(action):
    """A callback that makes the policy certain of one action after the first check."""

    def settle(callback):
        if callback.num_timesteps == CHECK:
            callback.model.policy.action_net.bias.data[action] = 50
            getattr(callback.model.policy, "log_std", torch.zeros(1)).data.fill_(-4)

    return EachStep(settle)


@pytest.mark.parametrize(
    ("rewards", "patterns"),
    [([0, 1], ["0.0% of the entropy.* mean return is 0;"]), ([1, 0], []), ([3, 0, 0, 0, 5], []), ([3, 0, 8, 0], ["stopped"])],
)
def test_a_settled_policy_is_reported_only_if_it_could_do_better(rewards, patterns):
    """The last two pay at an episode's end. In one a mask forbids the best action; in the other 3 beats chance, but not 8."""

    class Choice(Task):
        def action_masks(self):
            return np.arange(len(rewards)) < 4

    def pay(env, action):
        return rewards[action] * (len(rewards) == 2 or env.n_steps % 4 == 0)

    model = model_of(tasks(Choice, action_space=spaces.Discrete(len(rewards)), pay=pay), learning_rate=0.0)
    assert_says(learn(model, 4, settling_on(0))[0], *patterns)


def test_continuous_exploration_is_the_ratio_of_deviations():
    env = tasks(action_space=spaces.Box(-1, 1, (2,)), pay=lambda _, action: -action[0])
    texts, figures = learn(model_of(env, learning_rate=0.0), 4, settling_on(0))
    assert_says(texts, "stopped exploring.*of the spread")
    assert figures["exploration"] == pytest.approx(math.exp(-4), rel=0.15)


def test_a_collapse_is_reported_but_not_a_change_of_environment():
    def rise_and_fall(env, _):
        return {1: 10}.get((env.n_steps - 1) // 32, 1)

    texts, _ = learn(model_of(tasks(pay=rise_and_fall)), 6)
    assert_says(texts, "collapsed from 40 at timestep 512 to 4 at 1,280")

    learn(model := model_of(tasks(pay=rise_and_fall)), 2)
    model.set_env(tasks(pay=lambda *_: 1))
    assert learn(model, 4)[0] == []


@pytest.mark.parametrize(
    ("means", "deviation", "began_untrained", "expected"),
    [
        ([-900, -100, -850, -880, -850], 100, True, True),
        ([-900, -100, -850, -500, -850], 100, True, False),  # Only dips.
        ([35, 280, 75, 70, 75], 10, True, False),  # It keeps 14% of its gain.
        ([0, 1, -1, -1, -1], 3, True, False),  # Noise.
        ([-50, -200, -200, -200], 10, True, False),  # The first episodes to end are the short ones.
        ([500, 20, 20, 20], 10, False, True),
        ([500, 300, 300, 300], 10, False, False),
    ],
)
def test_what_counts_as_a_collapse(means, deviation, began_untrained, expected):
    history, episodes = ReturnHistory([]), []
    for mean in means:
        episodes += [{"r": mean + sign * deviation} for sign in (1, -1) * 10]
        history.add(episodes, 0)
    assert history.n_episodes == len(episodes) and history.has_collapsed(began_untrained) == expected


def test_a_trained_model_may_keep_to_a_few_actions_and_one_return():
    def env():
        return tasks(action_space=ORDERS, pay=lambda *_: 1)

    assert_says(learn(model := model_of(env()), 2)[0], "covers only", "not varied")
    model.save(file := io.BytesIO())
    assert learn(RecurrentA2C.load(file, env()), 2)[0] == []
    (cloned := model_of(env())).pretrain([(np.zeros((2, 2)), np.ones((2, 1)))] * 2, n_epochs=1, critic_warmup=0)
    assert learn(cloned, 2)[0] == []


def test_training_is_the_same_without_it_and_other_ranks_are_silent(monkeypatch):
    assert learn(judged := model_of(raw_tasks()), 2)[0]
    monkeypatch.setattr(diagnosis, "connection", SimpleNamespace(rank=1))
    assert learn(unjudged := model_of(raw_tasks()), 2) == ([], {})
    assert torch.equal(weights(judged), weights(unjudged))


@pytest.mark.parametrize(
    "space", [spaces.Box(-100, 100, (1,)), spaces.Box(0, 1e9, (1,)), spaces.Box(np.float32([5, -1e6]), np.float32([6, 1e6]))]
)
def test_no_advice_scales_actions_to_bounds_that_may_stand_for_unbounded(space):
    texts, _ = learn(model_of(tasks(level=300, action_space=space)))
    assert_says(texts, "unbounded", "normalize_observations")
    assert not re.search("scale_actions|auto", " ".join(texts))


@pytest.mark.parametrize(
    ("info", "logged"),
    [
        ({"episode": 3, "is_success": "yes"}, set()),
        ({"episode": {"r": None, "l": 1}}, set()),
        ({"episode": {"number": 1}}, set()),
        ({"episode": {"r": 1e200, "l": torch.tensor(4)}}, {1e200}),
        ({"episode": {"r": np.arange(8.0), "l": np.ones(8)}, "is_success": np.ones(8)}, set(range(8))),  # As ManiSkill's.
    ],
)
def test_no_info_and_no_filter_lets_advice_end_a_run(info, logged):
    class Unusual(Task):
        def step(self, action):
            return *super().step(action)[:4], dict(info)

    model = model_of(DummyVecEnv([lambda: Unusual(level=300)] * 8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        model.learn(2 * CHECK)
    assert caught[0].category is TrainingWarning and {it["r"] for it in model.ep_info_buffer} == logged
