"""Follow trends that change, from a window of noisy series: `WindowExtractor` against the flattened window.

python examples/time_series.py --steps 40000 --seed 0
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_recurrent import RecurrentPPO, WindowExtractor, evaluate_policy

WINDOW, N_SERIES, EPISODE_LENGTH = 60, 15, 400
DRIFT, FLIP_CHANCE, FEE = 0.25, 0.01, 0.02

Observation = dict[str, np.ndarray]


class TrendMarket(gym.Env):
    """Two assets drift up or down, and each reverses about once in 100 steps. An action is a position in each.

    The window holds the latest changes of 15 series: the two assets, eight series that drift with one of them, and five
    that are only noise. The noise is four times the drift, so a trend shows only over many rows.
    """

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            window=spaces.Box(-np.inf, np.inf, (WINDOW, N_SERIES)),
            positions=spaces.Box(-1, 1, (2,)),
            account=spaces.Box(-np.inf, np.inf, (2,)),
            clock=spaces.Box(0, 1, (1,)),
        )
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        n_rows, rng = WINDOW + EPISODE_LENGTH, self.np_random
        flips = np.where(rng.random((n_rows, 2)) < FLIP_CHANCE, -1, 1)
        trends = rng.choice([-1, 1], size=2) * flips.cumprod(axis=0)
        self.changes = rng.standard_normal((n_rows, N_SERIES), np.float32)
        self.changes[:, :10] += DRIFT * np.tile(trends, 5)
        self.time, self.positions, self.profit, self.fees = 0, np.zeros(2, np.float32), 0.0, 0.0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        fee = FEE * float(np.abs(action - self.positions).sum())
        reward = float(action @ self.changes[WINDOW + self.time, :2]) - fee
        self.time, self.positions, self.profit, self.fees = self.time + 1, action, self.profit + reward, self.fees + fee
        return self._observe(), reward, self.time == EPISODE_LENGTH, False, {}

    def _observe(self) -> Observation:
        return {
            "window": self.changes[self.time : self.time + WINDOW],
            "positions": self.positions,
            "account": np.array([self.profit, self.fees], np.float32) / EPISODE_LENGTH,
            "clock": np.array([self.time / EPISODE_LENGTH], np.float32),
        }


def profit(extractor_kwargs: dict[str, Any], steps: int, seed: int) -> float:
    """Train an agent, and measure its mean return on 50 new markets."""
    model = RecurrentPPO(
        "MultiInputLstmPolicy",
        make_vec_env(TrendMarket, n_envs=16),
        learning_rate=1e-3,
        n_steps=64,
        batch_size=256,
        n_epochs=3,
        gamma=0.5,  # A position pays at once, so later rewards mostly add noise.
        policy_kwargs={"lstm_hidden_size": 64, **extractor_kwargs},
        seed=seed,
    ).learn(steps)
    returns, _ = evaluate_policy(model, make_vec_env(TrendMarket, n_envs=50, seed=1_000_000), n_eval_episodes=50)
    return float(np.mean(returns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--encoder", choices=["convolution", "attention", "lstm"], default="convolution")
    args = parser.parse_args()

    windowed = {"features_extractor_class": WindowExtractor, "features_extractor_kwargs": {"encoder": args.encoder}}
    print(f"Return with WindowExtractor ({args.encoder}): {profit(windowed, args.steps, args.seed):.1f}")
    print(f"Return with the flattened window: {profit({}, args.steps, args.seed):.1f}")


if __name__ == "__main__":
    main()
