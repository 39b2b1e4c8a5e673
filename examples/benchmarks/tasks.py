"""The tasks that agents learn in the benchmarks, with their budgets."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TransformObservation

from examples.inventory import Inventory
from sb3_recurrent.envs import CueRecall, NBack, PassiveTMaze

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class TwoBack(gym.Env):
    """Name the digit of two steps ago, for 1,000 steps. A wrong digit costs its distance from the right one."""

    observation_space = action_space = spaces.Discrete(10)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.digits, self.time = self.np_random.integers(10, size=1001).tolist(), 0
        return self.digits[0], {}

    def step(self, action: int) -> Step:
        error = abs(int(action) - self.digits[self.time - 2]) if self.time >= 2 else 0
        self.time += 1
        return self.digits[self.time], -float(error), self.time == 1000, False, {}


class Sequence(gym.Env):
    """Play 0 0 0 0 1 1 1 1 without seeing anything. A wrong action costs 10 and ends the episode."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, action: int) -> Step:
        if action != self.time // 4:
            return 0, -10.0, True, False, {}
        self.time += 1
        return 0, 100.0 if self.time == 8 else 1.0, self.time == 8, False, {}


class BuriedCue(gym.Env):
    """Repeat the one marked bit of a stream, at the end. Each of eight sensors mixes the bit, the mark and noise."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (8,)), spaces.Discrete(2)
    mixing = np.linalg.qr(np.random.default_rng(5).normal(size=(8, 8)))[0]
    offset = np.random.default_rng(6).normal(size=8)

    def __init__(self, delay: int) -> None:
        self.length = delay + 10

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        rng, signals = self.np_random, np.zeros((self.length + 1, 8))
        marked = rng.integers(1, 10)
        signals[:, 0] = rng.choice([-1, 1], len(signals))
        signals[:, 3:] = rng.normal(0, 0.3, (len(signals), 5))
        signals[marked, 1] = signals[-2, 2] = 1
        self.answer, self.time = signals[marked, 0] > 0, 0
        self.readings = (signals @ self.mixing + self.offset).astype(np.float32)
        return self.readings[0], {}

    def step(self, action: int) -> Step:
        self.time += 1
        is_over = self.time == self.length
        return self.readings[self.time], float(is_over and action == self.answer), is_over, False, {}


class Switch(gym.Env):
    """Say whether an unseen light is on. Each of 100 steps brings nothing, a press of its switch, or the question.

    Without a question only action 2 is paid, so the agent cannot keep the answer in its own last action.
    """

    observation_space = action_space = spaces.Discrete(3)
    NOTHING, PRESS, QUESTION = range(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.event, self.is_on, self.time = self.NOTHING, False, 0
        return self.event, {}

    def step(self, action: int) -> Step:
        is_right = action == (self.is_on if self.event == self.QUESTION else 2)
        self.event, self.time = int(self.np_random.integers(3)), self.time + 1
        self.is_on ^= self.event == self.PRESS
        return self.event, float(is_right) / 100, self.time == 100, False, {}


class Neighbour(gym.Env):
    """Say on which side of the one mark (1) its neighbour (2) lies, on a board of 15x15. An episode is one question."""

    observation_space, action_space = spaces.Box(0, 2, (15, 15), np.int64), spaces.Discrete(4)
    SIDES = (-1, 0), (1, 0), (0, -1), (0, 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.side, mark = self.np_random.integers(4), self.np_random.integers(1, 14, 2)
        self.board = np.zeros((15, 15), np.int64)
        self.board[tuple(mark)], self.board[tuple(mark + self.SIDES[self.side])] = 1, 2
        return self.board, {}

    def step(self, action: int) -> Step:
        return self.board, float(action == self.side), True, False, {}


class NearestThing(gym.Env):
    """Say whether the nearest of up to twelve things is a friend. Each is its place, and 1 for a friend or 0 for a foe."""

    observation_space, action_space = spaces.Sequence(spaces.Box(-1, 1, (3,)), stack=True), spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        rng, n_things = self.np_random, self.np_random.integers(1, 13)
        self.things = np.column_stack([rng.uniform(-1, 1, (n_things, 2)), rng.integers(2, size=n_things)]).astype(np.float32)
        return self.things, {}

    def step(self, action: int) -> Step:
        nearest = np.square(self.things[:, :2]).sum(1).argmin()
        return self.things, float(action == self.things[nearest, 2]), True, False, {}


class GradedForce(gym.ActionWrapper):
    """Gives CartPole a continuous action: the share of its full force, from -1 to 1."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space, self.full_force = spaces.Box(-1, 1, (1,)), env.get_wrapper_attr("force_mag")

    def action(self, action: np.ndarray) -> int:
        self.env.set_wrapper_attr("force_mag", self.full_force * abs(action.item()))
        return int(action.item() > 0)


def cartpole(is_continuous: bool = False, n_steps: int = 500) -> gym.Env:
    env = gym.make("CartPole-v1", max_episode_steps=n_steps, disable_env_checker=True)
    return GradedForce(env) if is_continuous else env


def showing(env_id: str, entries: list[int]) -> gym.Env:
    """Return a Gymnasium task of whose observation only these entries are shown."""
    space = spaces.Box(-np.inf, np.inf, (len(entries),))
    return TransformObservation(gym.make(env_id, disable_env_checker=True), lambda obs: obs[entries], space)


def popgym_task(name: str) -> gym.Env:
    return gym.make(f"popgym:popgym-{name}-v0", disable_env_checker=True)


def minigrid_memory() -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper, OneHotPartialObsWrapper

    env = gym.make("MiniGrid-MemoryS9-v0", agent_view_size=3, disable_env_checker=True)
    return FlattenObservation(ImgObsWrapper(OneHotPartialObsWrapper(env)))


def minigrid_as_it_comes() -> gym.Env:
    return gym.make("minigrid:MiniGrid-MemoryS9-v0", agent_view_size=3, disable_env_checker=True)


def minatar_game(name: str) -> gym.Env:
    from minatar.gym import BaseEnv

    return BaseEnv(name, use_minimal_action_set=True)


def occluded(name: str) -> gym.Env:
    """Return a PyBullet robot as in Ni et al. (2022, arXiv:2110.05038). `V` shows only its velocities, and `P` the rest."""
    robot, shown = name.split("-")
    env = gym.make(f"pybullet_envs_gymnasium:{robot}BulletEnv-v0", disable_env_checker=True)
    n_joints = spaces.flatdim(env.action_space)
    velocities = [3, 4, 5, *range(9, 8 + 2 * n_joints, 2)]  # The body's, and then each joint's, which follows its angle.
    entries = [entry for entry in range(spaces.flatdim(env.observation_space)) if (entry in velocities) == (shown == "V")]
    return TransformObservation(env, lambda obs: obs[entries], spaces.Box(-np.inf, np.inf, (len(entries),)))


def fetch_reach() -> gym.Env:
    return gym.make("gymnasium_robotics:FetchReachDense-v4", disable_env_checker=True)


def unflagged_cue(delay: int) -> gym.Env:
    """Return cue recall with `is_cue` always 0, so that only its coming first sets the cue apart."""
    env = CueRecall(delay)
    return TransformObservation(env, lambda obs: obs * np.array([1, 0, 1], np.float32), env.observation_space)


class Task(NamedTuple):
    """An environment and a budget of steps. The return `low` scores 0, and the return `high` scores 1."""

    make_env: Callable[[], gym.Env]
    n_steps: int = 300_000
    low: float = 0
    high: float = 1
    n_test_episodes: int = 200
    scores_success: bool = False
    """Whether the score is instead the share of episodes that end with `is_success`."""
    make_test_env: Callable[[], gym.Env] | None = None
    """If the agent is scored in another environment than it trained in."""
    ignore_keys: tuple[str, ...] = ()


TUNING = {
    "twoback": Task(TwoBack, low=-2495, high=0, n_test_episodes=50),
    "sequence": Task(Sequence, low=-6, high=107, n_test_episodes=50),
    "cue20": Task(partial(BuriedCue, 20), low=0.5),
    "cue100": Task(partial(BuriedCue, 100), low=0.5),
    "cartpole": Task(partial(showing, "CartPole-v1", [0, 2]), low=42, high=500, n_test_episodes=50),
    "pendulum": Task(partial(showing, "Pendulum-v1", [0, 1]), low=-1100, high=-150, n_test_episodes=100),
    "inventory": Task(Inventory, low=-58560, high=-9216, n_test_episodes=100),
    "first": Task(partial(popgym_task, "RepeatFirstEasy"), low=-0.45),
    "previous": Task(partial(popgym_task, "RepeatPreviousMedium"), low=-0.5, n_test_episodes=100),
    "count": Task(partial(popgym_task, "CountRecallEasy"), low=-0.9),
    "autoencode": Task(partial(popgym_task, "AutoencodeEasy"), low=-0.5),
    "mines": Task(partial(popgym_task, "MineSweeperEasy"), low=-0.2),
}
DELAYED = {
    "mountaincar": Task(partial(showing, "MountainCarContinuous-v0", [0]), high=100, n_test_episodes=50),
    "tmaze": Task(partial(PassiveTMaze, 50), 500_000),
    "minigrid": Task(minigrid_memory, 1_000_000),
    "cue500": Task(partial(BuriedCue, 500), 3_000_000),
}
REAL = {
    "hopper": Task(partial(showing, "Hopper-v5", list(range(5))), n_test_episodes=50),
    "cheetah": Task(partial(showing, "HalfCheetah-v5", list(range(8))), n_test_episodes=50),
    "lunar": Task(partial(showing, "LunarLander-v3", [0, 1, 4, 6, 7]), 500_000, n_test_episodes=100),
    "fetch": Task(fetch_reach, 30_000, n_test_episodes=100, scores_success=True),
    **{name: Task(partial(occluded, name), 1_000_000, n_test_episodes=50) for name in ("Hopper-V", "Walker2D-P")},
}
SHAPES = {
    "neighbour": Task(Neighbour, 50_000, n_test_episodes=2000),
    "nearest": Task(NearestThing, 50_000, n_test_episodes=2000),
    "breakout": Task(partial(minatar_game, "breakout"), 1_000_000, n_test_episodes=100),
    "minigrid, as it comes": Task(minigrid_as_it_comes, 1_000_000, ignore_keys=("mission",)),
}

SAC_BUDGETS = {
    **dict.fromkeys(["pendulum", "cartpole", "inventory", "pendulum_v", "fetch"], 20_000),
    **dict.fromkeys(["twoback", "cue20"], 50_000),
    **dict.fromkeys(["cheetah", "hopper", "lunar"], 100_000),
    **dict.fromkeys(["Hopper-V", "Walker2D-P"], 200_000),
}

# What the POPGym paper (arXiv:2303.01859, table 3) gives for its GRU and for the best of its 13 models.
POPGYM_EASY = {
    "AutoencodeEasy": (-0.283, -0.283),
    "BattleshipEasy": (-0.320, -0.226),
    "ConcentrationEasy": (-0.039, 0.253),
    "CountRecallEasy": (0.177, 0.509),
    "HigherLowerEasy": (0.529, 0.529),
    "MineSweeperEasy": (0.693, 0.693),
    "MultiarmedBanditEasy": (0.619, 0.631),
    "NoisyPositionOnlyCartPoleEasy": (0.995, 0.995),
    "NoisyPositionOnlyPendulumEasy": (0.894, 0.894),
    "PositionOnlyCartPoleEasy": (1, 1),
    "PositionOnlyPendulumEasy": (0.913, 0.913),
    "RepeatFirstEasy": (1, 1),
    "RepeatPreviousEasy": (1, 1),
}
POPGYM_MEDIUM = [name.replace("Easy", "Medium") for name in POPGYM_EASY]

# After 1.5M steps: PPO with a GRU, Ni et al.'s agent, and RESeL. From the README of FanmingL/Recurrent-Offpolicy-RL.
PYBULLET = {
    "Ant-P": (2103, 352, 2829),
    "Ant-V": (690, 1137, 1971),
    "HalfCheetah-P": (1460, 2802, 2900),
    "HalfCheetah-V": (1072, 2073, 2678),
    "Hopper-P": (1592, 2234, 2769),
    "Hopper-V": (438, 1003, 2480),
    "Walker2D-P": (651, 940, 2505),
    "Walker2D-V": (423, 160, 1901),
}
MINATAR = {"asterix": 15, "freeway": 58, "space_invaders": 131}
"""The PPO of the library gymnax, after about 10M steps."""

CUES = {
    "delay 32": Task(partial(CueRecall, 32), 150_000),
    "delay 200": Task(partial(CueRecall, 200), 200_000),
    "delay 32, no flag": Task(partial(unflagged_cue, 32), 150_000),
    "delay 200, no flag": Task(partial(unflagged_cue, 200), 200_000),
}

LONG_CARTPOLES = {
    name: Task(partial(cartpole, is_continuous), 100_000, 0, 1, 10, make_test_env=partial(cartpole, is_continuous, 10_000))
    for name, is_continuous in (("long cartpole", False), ("long cartpole, continuous", True))
}

TASKS = {
    **TUNING,
    **DELAYED,
    **REAL,
    **SHAPES,
    "pendulum_v": Task(partial(showing, "Pendulum-v1", [2]), n_test_episodes=100),
    "switch": Task(Switch, low=5 / 6),
    **LONG_CARTPOLES,
    "short twoback": TUNING["twoback"]._replace(n_steps=20_000),
    "short cue20": TUNING["cue20"]._replace(n_steps=20_000),
    "short pendulum": TUNING["pendulum"]._replace(n_steps=40_000),
    "short inventory": TUNING["inventory"]._replace(n_steps=100_000),
    "long twoback": Task(partial(NBack, length=50), 100_000, -2495, 0, n_test_episodes=50, make_test_env=NBack),
    **{name: Task(partial(popgym_task, name), 1_000_000, n_test_episodes=1000) for name in POPGYM_EASY},
    **{name: Task(partial(popgym_task, name), 1_000_000) for name in POPGYM_MEDIUM},
    **{name: Task(partial(occluded, name), 1_000_000, n_test_episodes=50) for name in PYBULLET},
    **{name: Task(partial(minatar_game, name), 2_000_000, n_test_episodes=50) for name in MINATAR},
    **CUES,
}
