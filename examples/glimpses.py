"""Classify large images through a small window that the agent moves, with memory and without.

python examples/glimpses.py --steps 250000 --seed 0
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_recurrent import RecurrentPPO, evaluate_policy

IMAGE, WINDOW, N_MOVES = 84, 12, 3
CENTRE = IMAGE // 2
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0), (0, 0)])

_rows, _columns = np.abs(np.mgrid[-3:4, -3:4])
SHAPES = [np.maximum(_rows, _columns) == 3, _rows == _columns, _rows + _columns <= 2]  # A frame, a cross and a diamond.
N_CLASSES = len(SHAPES) ** 2


def draw_images(n_images: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Noisy images in which a line leads from a shape in the centre to another. The class is the pair, in that order."""
    images, labels = rng.integers(100, size=(n_images, IMAGE, IMAGE), dtype=np.uint8), rng.integers(N_CLASSES, size=n_images)
    for image, label in zip(images, labels, strict=True):
        direction, length = rng.choice(MOVES[:4]), WINDOW * rng.integers(1, N_MOVES + 1)
        first, second = (CENTRE + distance * direction + rng.integers(-1, 2, size=2) for distance in (0, length))
        line = np.linspace(first + 4 * direction, second - 4 * direction, length).round().astype(int)
        image[line[:, 0], line[:, 1]] = 255
        for (row, column), shape in zip((first, second), divmod(label, len(SHAPES)), strict=True):
            image[row - 3 : row + 4, column - 3 : column + 4][SHAPES[shape]] = rng.integers(180, 256)
    return images, labels


class Glimpses(gym.Env):
    """The window starts in the centre. The agent moves it three times, then names the class, and earns 1 if it is right.

    No window shows both shapes, so one glimpse alone names the class one time in three at best.
    """

    def __init__(self, images: np.ndarray, labels: np.ndarray, in_order: bool = False) -> None:
        self.observation_space = spaces.Box(-1, 2, (WINDOW, WINDOW))
        self.action_space = spaces.Discrete(len(MOVES) + N_CLASSES)
        self.images, self.labels, self.in_order, self.index = images, labels, in_order, -1

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.index = (self.index + 1) % len(self.images) if self.in_order else int(self.np_random.integers(len(self.images)))
        self.corner, self.moves_left = np.full(2, CENTRE - WINDOW // 2), N_MOVES
        return self._glimpse(), {}

    def action_masks(self) -> np.ndarray:
        is_move = np.arange(len(MOVES) + N_CLASSES) < len(MOVES)
        return is_move if self.moves_left else ~is_move

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not self.moves_left:
            return self._glimpse(), float(action - len(MOVES) == self.labels[self.index]), True, False, {}
        self.corner, self.moves_left = self.corner + WINDOW * MOVES[action], self.moves_left - 1
        return self._glimpse(), 0.0, False, False, {}

    def _glimpse(self) -> np.ndarray:
        row, column = self.corner
        return self.images[self.index, row : row + WINDOW, column : column + WINDOW].astype(np.float32) / 128 - 0.4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=250_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    training, held_out = draw_images(5000, rng), draw_images(1000, rng)
    settings: dict[str, Any] = {"learning_rate": 4e-3, "n_steps": 32, "batch_size": 256, "n_epochs": 3, "ent_coef": 0.05}
    for name, algorithm, policy_kwargs in (
        ("with memory", RecurrentPPO, {"lstm_hidden_size": 64, "critic_memory": "shared", "net_arch": []}),
        ("without memory", MaskablePPO, {"net_arch": [128, 64]}),
    ):
        env = make_vec_env(lambda: Glimpses(*training), n_envs=32)
        model = algorithm("MlpPolicy", env, policy_kwargs=policy_kwargs, seed=args.seed, **settings).learn(args.steps)
        accuracy, _ = evaluate_policy(model, Monitor(Glimpses(*held_out, in_order=True)), n_eval_episodes=1000)
        print(f"Held-out accuracy {name}: {accuracy:.1%}")


if __name__ == "__main__":
    main()
