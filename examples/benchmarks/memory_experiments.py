"""The memory experiments: tasks, learners, and which of them meet on which seeds. Settings were tuned on seeds from 100."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TransformObservation
from memory_runs import Learner, Task

from sb3_recurrent.envs import PreviousActionReward

SEQUENCES = ("010101", "000111", "00001111")
KINDS = ("lstm", "gru", "ln_lstm", "linear", "transformer")
SEQUENCE_LENGTHS = (2, 8, 16, 32, 64)
UNFLAGGED_DELAYS = (16, 32, 64)


def cue_recall(delay: int, budget: int, n_checks: int = 20) -> Task:
    return Task(partial(gym.make, "CueRecall-v0", delay=delay), budget, 200, target=0.95, stop_at=1, n_checks=n_checks)


def action_sequence(sequence: str, budget: int) -> Task:
    """It never stops early: there is only one episode, so a check would select on the test."""
    return Task(partial(gym.make, "ActionSequence-v0", sequence=sequence), budget, 1, target=99 + len(sequence))


def without_flag(delay: int) -> gym.Env:
    """Cue recall with `is_cue` always 0: only its coming first sets the cue apart, so no latch is triggered by it."""
    env = gym.make("CueRecall-v0", delay=delay)
    return TransformObservation(env, lambda seen: seen * np.array([1, 0, 1], np.float32), env.observation_space)


def bandit() -> gym.Env:
    return PreviousActionReward(gym.make("TwoArmedBandit-v0"), keep_across_episodes=True)


TASKS = {
    "cue 32": cue_recall(32, 41_000, n_checks=10),
    "cue 200": cue_recall(200, 500_000),
    "cue 200, short": cue_recall(200, 125_000, n_checks=5),
    **{f"cue {n}, no flag": replace(cue_recall(n, 150_000, 12), make_env=partial(without_flag, n)) for n in UNFLAGGED_DELAYS},
    "cue 200, no flag": replace(cue_recall(200, 500_000), make_env=partial(without_flag, 200)),
    "cue 1,000": cue_recall(1000, 3_000_000, n_checks=30),
    **{sequence: action_sequence(sequence, 100_000) for sequence in SEQUENCES},
    **{f"{sequence}, 30k": action_sequence(sequence, 30_000) for sequence in SEQUENCES},
    "two-back": Task(partial(gym.make, "NBack-v0"), 200_000, 20, target=-50, stop_at=-25, n_checks=10),
    "two-back, short": Task(partial(gym.make, "NBack-v0"), 30_000, 20, target=-50),
    **{f"{sequence}, short": action_sequence(sequence, 10_000) for sequence in SEQUENCES},
    "bandit": Task(bandit, 40_000, 20_000),
    "CartPoleHiddenVelocity": Task(partial(gym.make, "CartPoleHiddenVelocity-v0"), 100_000, 50),
    "PendulumHiddenVelocity": Task(partial(gym.make, "PendulumHiddenVelocity-v0"), 100_000, 50),
}

RECIPE = Learner(
    16,
    {
        "n_steps": 256,
        "batch_size": 512,
        "n_epochs": 4,
        "learning_rate": "lin_0.003",
        "gae_lambda": 0.8,
        "ent_coef": 0.2,
        "normalize_value": True,
    },
    {"lstm_hidden_size": 64, "net_arch": [64]},
)
SMALL_LSTM = Learner(
    16,
    {"n_steps": 512, "batch_size": 1024, "n_epochs": 4, "learning_rate": 1e-3, "ent_coef": 0.01},
    {"lstm_hidden_size": 32, "net_arch": [32]},
)


def with_settings(learner: Learner, **settings: Any) -> Learner:
    return replace(learner, settings=learner.settings | settings)


def with_policy(learner: Learner, **policy_kwargs: Any) -> Learner:
    return replace(learner, policy_kwargs=learner.policy_kwargs | policy_kwargs)


def with_kind(learner: Learner, kind: str) -> Learner:
    return with_policy(learner, memory=kind, memory_kwargs={"window": 256} if kind == "transformer" else {})


def torch_init(learner: Learner) -> Learner:
    return with_policy(learner, memory_kwargs={"init": "torch"})


def peer(learner: Learner, library: str) -> Learner:
    """The same settings, as far as `library` has them. It scales rewards in place of `normalize_value`."""
    settings = dict(learner.settings)
    scale_rewards = settings.pop("normalize_value", False)
    policy_kwargs = {"net_arch": learner.policy_kwargs["net_arch"]} if library == "ppo" else learner.policy_kwargs
    return Learner(learner.n_envs, settings, policy_kwargs, library, scale_rewards=scale_rewards)


CALM_RECIPE = with_settings(RECIPE, ent_coef=0.01, learning_rate=3e-3)
LONG_RECIPE = with_policy(with_settings(CALM_RECIPE, n_steps=1024, batch_size=2048), lstm_hidden_size=32, net_arch=[32])

LEARNERS = {
    "recipe": RECIPE,
    "calm recipe": CALM_RECIPE,
    "calm recipe, torch init": torch_init(CALM_RECIPE),
    "calm recipe, memory kept": with_policy(CALM_RECIPE, reset_memory=False),
    "calm recipe, sb3-contrib": peer(CALM_RECIPE, "sb3_contrib"),
    "calm recipe, PPO": peer(CALM_RECIPE, "ppo"),
    "long recipe": LONG_RECIPE,
    "small LSTM": SMALL_LSTM,
    "defaults": Learner(),
    "defaults, PPO": Learner(8, {"n_steps": 256, "batch_size": 256}, library="ppo"),
    **{f"calm recipe, {kind}": with_kind(CALM_RECIPE, kind) for kind in KINDS[1:]},
    **{
        f"{init} init, sequence_length={n}": with_settings(learner, sequence_length=n)
        for init, learner in (("long", CALM_RECIPE), ("torch", torch_init(CALM_RECIPE)))
        for n in SEQUENCE_LENGTHS
    },
}


class Row(NamedTuple):
    """Its seeds count from 0."""

    task: str
    learner: str
    n_seeds: int


PLOTTED = {
    'init="long"': ("cue 32", "long init"),
    'init="long", no flag': ("cue 32, no flag", "long init"),
    'init="torch"': ("cue 32", "torch init"),
}

TABLES = {
    "targets": [
        Row("cue 200", "small LSTM", 5),
        *[Row(task, "recipe", 5) for task in ("cue 200", *SEQUENCES, "two-back")],
        Row("cue 1,000", "long recipe", 3),
        Row("bandit", "calm recipe, memory kept", 5),
        Row("bandit", "calm recipe", 5),
    ],
    "peers": [
        *[Row(f"{sequence}, 30k", "calm recipe", 5) for sequence in SEQUENCES],
        *[
            Row(task, f"calm recipe, {library}", 1)
            for library in ("sb3-contrib", "PPO")
            for task in ("cue 200, short", *(f"{sequence}, 30k" for sequence in SEQUENCES), "two-back")
        ],
    ],
    "defaults": [Row(f"{task}, short", "defaults", 1) for task in (*SEQUENCES, "two-back")],
    "reach": [Row("cue 200, short", f"calm recipe, {kind}", 1) for kind in KINDS[1:]],
    "no_flag": [
        Row("cue 16, no flag", "calm recipe, torch init", 1),
        *[Row(f"cue {delay}, no flag", "calm recipe", 1) for delay in (*UNFLAGGED_DELAYS, 200)],
    ],
    "sequence_length": [
        Row(task, f"{learner}, sequence_length={n}", 1) for task, learner in PLOTTED.values() for n in SEQUENCE_LENGTHS
    ],
    "hidden_velocity": [Row(f"{name}HiddenVelocity", "defaults, PPO", 1) for name in ("CartPole", "Pendulum")],
}
