"""What the agent is paid for the future that a time limit cuts off."""

import bisect
import math
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_recurrent.training.collector import Endings
from sb3_recurrent.vec_env.gymnasium_vector import was_resetting

_N_BEST = {"terminated": 200, "truncated": 2}  # How many returns of each ending are kept.
_FEWEST_FINISHES, _LUCK = 3, 0.01


class TimeLimits:
    """Applies `bootstrap_time_limits` to the values of the last observations of truncated episodes.

    No step follows such an observation, so nothing corrects its value: the critic assumes that the last rewards go on for
    ever. That suits a task without an end, such as balancing. In a task that can be finished it can outgrow the reward for
    finishing, and the agent learns to run out of time. So while the best episodes are clearly those that terminated,
    `"auto"` pays nothing for the future. It still charges the future's costs.

    Args:
        returns: For the endings `"terminated"` and `"truncated"`, the `"count"` of episodes and the `"best"` returns in rising
            order; and the returns `"in progress"`. The model saves this dict, so it is updated in place.
    """

    def __init__(self, env: VecEnv, bootstrap: bool | str, returns: dict[str, Any]) -> None:
        self.env, self.bootstrap, self.returns, self._normalizer = env, bootstrap, returns, unwrap_vec_normalize(env)
        if bootstrap == "auto" and len(returns.get("in progress", ())) != env.num_envs:
            returns["in progress"] = np.zeros(env.num_envs)
        if bootstrap == "auto" and "count" not in returns:
            returns["count"], returns["best"] = dict.fromkeys(_N_BEST, 0), {ending: [] for ending in _N_BEST}

    def record(self, starts: np.ndarray, rewards: np.ndarray, endings: Endings) -> None:
        """Add up a step's rewards. A `Monitor`'s sums would not do, since the time limit may lie outside it."""
        if self.bootstrap != "auto":
            return
        rewards = rewards if self._normalizer is None else self._normalizer.get_original_reward()
        sums = self.returns["in progress"] = np.where(starts, 0, self.returns["in progress"]) + rewards
        for env in endings.terminated + endings.truncated:
            if not was_resetting(self.env)[env]:
                ending = "truncated" if env in endings.truncated else "terminated"
                self.returns["count"][ending] += 1
                bisect.insort(self.returns["best"][ending], float(sums[env]))
                del self.returns["best"][ending][: -_N_BEST[ending]]

    @property
    def highest_value(self) -> float:
        """The most that a truncated episode's future may be worth."""
        return 0.0 if self.bootstrap == "auto" and self._is_finishing_better() else math.inf

    def _is_finishing_better(self) -> bool:
        """Return whether more terminated episodes beat the second best truncated one than luck explains.

        Against the very best, one lucky episode would decide. If the ending had no bearing on the return, each of the best
        episodes would be a terminated one as often as any episode is, which makes this a rank test.
        """
        count, best = self.returns["count"], self.returns["best"]
        if count["truncated"] < 2:
            return False
        n_better = len(best["terminated"]) - bisect.bisect_right(best["terminated"], best["truncated"][0])
        share = count["terminated"] / (count["terminated"] + count["truncated"])
        # The chance that at most one of the best `n_better + 1` episodes is truncated.
        chance = share**n_better * (1 + n_better * (1 - share))
        return n_better >= _FEWEST_FINISHES and chance < _LUCK
