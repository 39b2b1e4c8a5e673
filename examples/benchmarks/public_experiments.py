"""The public benchmarks: tasks, learners, and which of them meet on how many seeds.

Seeds count from 0. Settings were tuned on seeds from 100, and on other test episodes.
"""

from typing import NamedTuple

from public_runs import Learner

OURS, PEER, PPO, STACKED = "sb3_recurrent", "sb3-contrib", "PPO", "PPO, 2 frames"
TORCH_INIT, SLOWEST_INIT = "init=torch", "time_scale=2048"
CARTPOLE, PENDULUM, MOUNTAIN_CAR = "CartPoleNoVel-v1", "PendulumNoVel-v1", "MountainCarContinuousNoVel-v0"
MINIGRID = "MiniGrid-MemoryS9-v0"
POPGYM = [
    f"popgym-{name}-v0"
    for name in (
        *("RepeatPreviousEasy", "RepeatPreviousMedium", "RepeatFirstEasy"),
        *("PositionOnlyCartPoleEasy", "CountRecallEasy", "AutoencodeEasy"),
    )
]

COMPARED = {
    f"{memory}, {critic}": Learner(
        settings={"n_timesteps": 150_000}, policy_kwargs={"memory": memory, "critic_memory": critic}
    )
    for memory, critic in (
        *[("lstm", critic) for critic in ("separate", "detached", "none")],
        *[(memory, "shared") for memory in ("lstm", "gru", "ln_lstm", "linear", "transformer")],
    )
}
LEARNERS = {
    OURS: Learner(),
    PEER: Learner("sb3_contrib"),
    PPO: Learner("plain_ppo"),
    STACKED: Learner("plain_ppo", {"frame_stack": 2}),
    TORCH_INIT: Learner(policy_kwargs={"memory_kwargs": {"init": "torch"}}),
    SLOWEST_INIT: Learner(policy_kwargs={"memory_kwargs": {"time_scale": 2048}}),
    **COMPARED,
}


class Row(NamedTuple):
    task: str
    learner: str
    n_seeds: int


SUITES = {
    "novel": [
        Row(task, learner, n_seeds)
        for task, seeds in ((CARTPOLE, (5, 2, 3, 3)), (PENDULUM, (5, 0, 3, 3)), (MOUNTAIN_CAR, (3, 0, 1, 1)))
        for learner, n_seeds in zip((OURS, PEER, STACKED, PPO), seeds, strict=True)
        if n_seeds
    ],
    "popgym": [row for task in POPGYM for row in (Row(task, OURS, 3), Row(task, PPO, 3 if task in POPGYM[4:] else 1))],
    "minigrid": [Row(MINIGRID, OURS, 3)],
    "comparison": [Row(task, learner, 2) for task in POPGYM[2:4] for learner in COMPARED],
    "init": [Row(CARTPOLE, learner, 10) for learner in (OURS, TORCH_INIT, SLOWEST_INIT)],
}

TIMED_STEPS = {CARTPOLE: 30_000, PENDULUM: 8_192, MOUNTAIN_CAR: 16_384}
