"""What the agent is paid for the future that a time limit cuts off."""

import math
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_recurrent.vec_env.resetting import was_resetting


class TimeLimits:
    """Applies `bootstrap_time_limits` to the values of the last observations of truncated episodes.

    No step follows such an observation, so nothing corrects its value: the critic assumes that the last rewards go on for
    ever. That suits a task without an end, such as balancing. In a task that can be finished it can outgrow the reward for
    finishing, and the agent learns to run out of time. So while some terminated episode has earned more than every truncated
    one, `"auto"` pays nothing for the future. It still charges the future's costs.

    Args:
        returns: The best `"terminated"` and `"truncated"` return so far, and those `"in progress"`. The model saves this
            dict, so it is updated in place.
    """

    def __init__(self, env: VecEnv, bootstrap: bool | str, returns: dict[str, Any]) -> None:
        self.env, self.bootstrap, self.returns, self._normalizer = env, bootstrap, returns, unwrap_vec_normalize(env)
        if bootstrap == "auto" and len(returns.get("in progress", ())) != env.num_envs:
            returns["in progress"] = np.zeros(env.num_envs)

    def record(self, starts: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Add up a step's rewards. A `Monitor`'s sums would not do, since the time limit may lie outside it."""
        if self.bootstrap != "auto":
            return
        rewards = rewards if self._normalizer is None else self._normalizer.get_original_reward()
        sums = self.returns["in progress"] = np.where(starts, 0, self.returns["in progress"]) + rewards
        for env in dones.nonzero()[0]:
            if not was_resetting(self.env)[env]:
                ending = "truncated" if infos[env].get("TimeLimit.truncated") else "terminated"
                self.returns[ending] = max(self._best(ending), float(sums[env]))

    @property
    def highest_value(self) -> float:
        """The most that a truncated episode's future may be worth."""
        return 0.0 if self.bootstrap == "auto" and self._best("terminated") > self._best("truncated") else math.inf

    def _best(self, ending: str) -> float:
        return self.returns.get(ending, -math.inf)
