"""A task that needs both a set and a memory: vehicles pass out of view, and the agent must choose the lane without a lorry.

python examples/tunnel.py
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_recurrent import RecurrentPPO, evaluate_policy

N_LANES, N_STEPS, SPEED = 3, 12, 0.4
BICYCLE, LORRY = range(2)


class Tunnel(gym.Env):
    """Vehicles drive past into a tunnel. Each is in view for two or three steps, in a list of no order.

    Lorries block two of the three lanes. At the last step all are inside, and naming the third lane earns 1.
    """

    vehicle = spaces.Dict(lane=spaces.Discrete(N_LANES), kind=spaces.Discrete(2), place=spaces.Box(0, 1, (1,)))
    observation_space = spaces.Dict(vehicles=spaces.Sequence(vehicle), must_choose=spaces.Discrete(2))
    action_space = spaces.Discrete(N_LANES)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        rng, n_bicycles = self.np_random, self.np_random.integers(7)
        self.free_lane, *blocked = rng.permutation(N_LANES)
        self.lanes = np.array([*blocked, *rng.integers(N_LANES, size=n_bicycles)])
        self.kinds = np.array([LORRY] * len(blocked) + [BICYCLE] * n_bicycles)
        self.places, self.time = rng.uniform(-2, 0, len(self.lanes)), 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self.places, self.time = self.places + SPEED, self.time + 1
        is_over = self.time == N_STEPS
        return self.observe(), float(is_over and action == self.free_lane), is_over, False, {}

    def observe(self) -> dict[str, Any]:
        in_view = self.np_random.permutation(np.flatnonzero((self.places >= 0) & (self.places <= 1)))
        vehicles = tuple(
            {"lane": self.lanes[index], "kind": self.kinds[index], "place": np.float32([self.places[index]])}
            for index in in_view
        )
        return {"vehicles": vehicles, "must_choose": int(self.time == N_STEPS - 1)}


if __name__ == "__main__":
    for name, options in ("without a memory", {"memory": "none"}), ("with a memory", {}):
        model = RecurrentPPO.auto(Tunnel, seed=0, policy_kwargs=options).learn(50_000)
        share, _ = evaluate_policy(model, Tunnel(), n_eval_episodes=300, warn=False)
        print(f"Free lanes chosen {name}: {share:.0%}")
