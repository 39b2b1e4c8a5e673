"""The suites of learning runs: which learner meets which task, on how many seeds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sb3_contrib
import torch

from examples.benchmarks.tasks import (
    LONG_CARTPOLES,
    MINATAR,
    POPGYM_EASY,
    POPGYM_MEDIUM,
    PYBULLET,
    REAL,
    SAC_BUDGETS,
    SHAPES,
    TUNING,
)
from examples.benchmarks.training import Command, InPython, RandomPlay
from sb3_recurrent import RecurrentSAC

KINDS = ("lstm", "gru", "ln_lstm", "linear", "transformer")
CARTPOLE, PENDULUM = "CartPoleNoVel-v1", "PendulumNoVel-v1"
NEW_SEEDS = range(30, 33)  # Settings are tuned on seeds below 30, and from 100.


class Cell(NamedTuple):
    task: str
    learner: str
    seeds: Sequence[int] = range(3)


def on_new_seeds(task: str, learner: str) -> Cell:
    """Return a cell for a task that `auto` was tuned on. Where a run either fails or succeeds, it gets ten seeds."""
    n_seeds = 10 if task in ("cartpole", "mountaincar", *LONG_CARTPOLES) else len(NEW_SEEDS)
    return Cell(task, learner, range(NEW_SEEDS.start, NEW_SEEDS.start + n_seeds))


def auto_with(**policy_kwargs: Any) -> InPython:
    return InPython({"policy_kwargs": policy_kwargs})


# Each changes one ingredient of `auto`, on tasks where that ingredient should matter.
ABLATIONS = {
    "normalize_observations=False": (auto_with(normalize_observations=False), ["short inventory"]),
    "scale_actions=False": (auto_with(scale_actions=False), ["inventory"]),
    "previous_action=False": (auto_with(previous_action=False), ["mines"]),
    "action_history=False": (auto_with(action_history=False), ["BattleshipEasy"]),
    "observation_change=False": (auto_with(observation_change=False), ["cheetah", "short pendulum"]),
    "lasting_noise=0": (InPython({"lasting_noise": 0}), ["mountaincar"]),
    "min_action_std=None": (InPython({"min_action_std": None}), ["mountaincar"]),
    "early_steps=0": (InPython({"early_steps": 0}), ["fetch", "short twoback"]),
    "average_weights=0": (InPython({"average_weights": 0}), ["hopper"]),
    "settle_after=None": (InPython({"settle_after": None}), [*LONG_CARTPOLES]),
    "n_sums=32": (auto_with(memory_kwargs={"n_sums": 32}), ["long cartpole, continuous"]),
    "rewind_memory=False": (auto_with(rewind_memory=False), ["long twoback"]),
    "clock=False": (auto_with(clock=False), ["autoencode", "tmaze"]),
    "encoder_size=None": (auto_with(encoder_size=None), ["minigrid", "ConcentrationEasy"]),
    "no gru": (auto_with(memory=["transformer", "sums"]), ["switch"]),
    "no transformer": (auto_with(memory=["gru", "sums"]), ["previous"]),
    "no sums, n_steps=1024": (InPython({"n_steps": 1024, "policy_kwargs": {"memory": ["gru", "transformer"]}}), ["cue500"]),
    "predict_reward=False": (auto_with(predict_reward=False), ["autoencode"]),
    "Adam for Soap": (auto_with(optimizer_class=torch.optim.Adam), ["autoencode"]),
    "gae_lambda=0.95": (InPython({"gae_lambda": 0.95}), ["count"]),
    "usual normalisation": (InPython({"normalize_advantage": True, "normalize_value": True}), ["tmaze"]),
}


def sac(**arguments: Any) -> InPython:
    return InPython(arguments, n_envs=1, algorithm=RecurrentSAC, budgets=dict.fromkeys(PYBULLET, 200_000) | SAC_BUDGETS)


SAC_ABLATIONS = {
    "SAC, predict_step=False": (sac(policy_kwargs={"predict_step": False}), ["pendulum_v"]),
    "SAC, refresh_states=False": (sac(refresh_states=False), ["pendulum_v"]),
    "SAC, Adam for Soap": (sac(policy_kwargs={"optimizer_class": torch.optim.Adam}), ["pendulum_v"]),
    "SAC, observation_change=False": (sac(policy_kwargs={"observation_change": False}), ["pendulum"]),
    "SAC, observation_change=True": (sac(policy_kwargs={"observation_change": True}), ["short cue20"]),
    "SAC, normalize_observations=False": (sac(policy_kwargs={"normalize_observations": False}), ["inventory"]),
    "SAC, previous_action=False": (sac(policy_kwargs={"previous_action": False}), ["inventory"]),
    "SAC, average_weights=0": (sac(average_weights=0), ["inventory"]),
    "SAC, td_lambda=0": (sac(td_lambda=0), ["short cue20", "inventory"]),
    "SAC, context_length=0": (sac(context_length=0), ["short cue20"]),
    "SAC, no maxima": (sac(policy_kwargs={"memory": "gru"}), ["short cue20"]),
}


def peer_for_robots() -> InPython:
    """Return sb3-contrib with rl-zoo's settings for PyBullet's HalfCheetah."""
    network = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "net_arch": [], "lstm_hidden_size": 128}
    settings = {"policy": "MlpLstmPolicy", "n_steps": 256, "gae_lambda": 0.9, "policy_kwargs": network}
    return InPython(settings, auto=False, normalizes=True, algorithm=sb3_contrib.RecurrentPPO)


def one_memory(memory: str = "lstm", sequence_length: int | None = None, **memory_kwargs: Any) -> InPython:
    """Return the plain constructor with one memory of 64 units, and the settings of the shipped entry for cue recall."""
    rollout = {"n_steps": 256, "batch_size": 512, "n_epochs": 4, "sequence_length": sequence_length}
    loss = {"learning_rate": "lin_0.003", "gae_lambda": 0.8, "ent_coef": 0.2, "normalize_value": True}
    policy_kwargs = {"memory": memory, "memory_kwargs": {"hidden_size": 64} | memory_kwargs, "net_arch": [64]}
    return InPython({"policy": "MlpLstmPolicy", "policy_kwargs": policy_kwargs} | rollout | loss, auto=False)


def algorithm(name: str, n_timesteps: int, **settings: Any) -> Command:
    network = "dict(ortho_init=False, activation_fn=nn.ReLU, lstm_hidden_size=64, net_arch=[64])"
    shared = {"policy": "MlpLstmPolicy", "n_envs": 8, "normalize": True, "gamma": 0.98, "policy_kwargs": network}
    return Command(f"sb3_recurrent train --algo {name}", shared | {"n_timesteps": n_timesteps} | settings)


LEARNERS: dict[str, InPython | Command | RandomPlay] = {
    "auto": InPython(),
    "auto, no memory": auto_with(memory="none"),
    "random play": RandomPlay(),
    "sb3-contrib, for robots": peer_for_robots(),
    "auto, one environment": InPython(n_envs=1),
    "auto, in calls of 10,000 steps": InPython(steps_per_call=10_000),
    "auto, then loaded for 10,000 steps in one environment": InPython(further_steps=10_000),
    "SAC": sac(),
    "SAC, for longer": InPython(n_envs=1, algorithm=RecurrentSAC, budgets={"cartpole": 60_000}),
    "auto, with SAC's budget": InPython(budgets=SAC_BUDGETS),
    "auto, n_steps=1024": InPython({"n_steps": 1024}),
    **{name: learner for name, (learner, _) in (ABLATIONS | SAC_ABLATIONS).items()},
    "sb3_recurrent": Command("rl_zoo3.train --algo ppo_lstm --gym-packages sb3_recurrent.zoo"),
    "sb3-contrib": Command("rl_zoo3.train --algo ppo_lstm"),
    **{kind: one_memory(kind) for kind in KINDS},
    "transformer": one_memory("transformer", window=256),
    'lstm, init="torch"': one_memory(init="torch"),
    "lstm, sequence_length=8": one_memory(sequence_length=8),
    "A2C": algorithm("a2c_lstm", 150_000, n_steps=16, gae_lambda=0.9, learning_rate="lin_0.002"),
    "ACKTR": algorithm("acktr_lstm", 150_000, n_steps=16, gae_lambda=0.9, kfac_update=10),
    "TRPO": algorithm("trpo_lstm", 50_000, n_steps=64, sequence_length=16, batch_size=512, gae_lambda=0.8),
}

SUITES = {
    "real": [on_new_seeds(task, "auto") for task in REAL],
    "shapes": [on_new_seeds(task, "auto") for task in SHAPES],
    "in_use": [
        *(
            on_new_seeds(task, learner)
            for task in ("hopper", "cartpole")
            for learner in ("auto, in calls of 10,000 steps", "auto, then loaded for 10,000 steps in one environment")
        ),
        *(on_new_seeds(task, "auto, one environment") for task in ("twoback", "sequence")),
    ],
    "sac": [
        *(
            Cell(task, learner, range(30, 36) if task == "lunar" else NEW_SEEDS)  # The lander's seeds differ widely.
            for task in SAC_BUDGETS
            for learner in ("SAC", "auto, with SAC's budget")
        ),
        on_new_seeds("cartpole", "SAC, for longer"),
    ],
    "popgym": [on_new_seeds(task, "auto") for task in POPGYM_EASY],
    "popgym_medium": [
        Cell(task, learner, range(2)) for task in POPGYM_MEDIUM for learner in ("auto", "auto, no memory", "random play")
    ],
    "pybullet": [Cell(task, learner, range(2)) for task in PYBULLET if task not in REAL for learner in ("auto", "SAC")],
    "minatar": [Cell(task, "auto", range(2)) for task in MINATAR],
    "cheetah": [on_new_seeds("cheetah", learner) for learner in ("sb3-contrib, for robots", "auto, no memory")],
    "zoo": [
        Cell(task, learner, seeds)
        for task, seeds in ((CARTPOLE, [*range(5), *range(100, 105)]), (PENDULUM, range(5)))
        for learner in ("sb3_recurrent", "sb3-contrib")
    ],
    "tuning": [on_new_seeds(task, "auto") for task in TUNING],
    "delayed": [
        *(on_new_seeds(task, "auto") for task in ("mountaincar", "tmaze", "minigrid")),
        on_new_seeds("cue500", "auto, n_steps=1024"),
    ],
    "ablation": [
        *(on_new_seeds(task, name) for name, (_, tasks) in ABLATIONS.items() for task in tasks),
        *(
            on_new_seeds(task, "auto")
            for task in ("switch", *LONG_CARTPOLES, "long twoback", "short twoback", "short pendulum", "short inventory")
        ),
    ],
    "sac_ablation": [
        *(on_new_seeds(task, name) for name, (_, tasks) in SAC_ABLATIONS.items() for task in tasks),
        on_new_seeds("short cue20", "SAC"),
    ],
    "memories": [
        *(Cell("delay 200", learner) for learner in (*KINDS, 'lstm, init="torch"')),
        Cell("delay 200, no flag", "lstm"),
        *(
            Cell(task, learner)
            for task in ("delay 32", "delay 32, no flag")
            for learner in ("lstm", 'lstm, init="torch"', "lstm, sequence_length=8")
        ),
    ],
    "algorithms": [Cell(CARTPOLE, name, range(5)) for name in ("A2C", "ACKTR", "TRPO")],
}


def run(task: str, learner: str, seed: int) -> dict[str, Any]:
    return {"task": task, "learner": learner, "seed": seed} | LEARNERS[learner].run(task, seed)
