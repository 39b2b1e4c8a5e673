"""What the agent is paid for the future that a time limit cuts off."""

import math
from typing import Any

import numpy as np


class TimeLimits:
    """Applies `bootstrap_time_limits` to the values of the last observations of episodes that were cut off.

    No step follows such an observation, so nothing corrects its value: the critic assumes that the last rewards go on for
    ever. That suits a task without an end, such as balancing. In a task that can be finished it can outgrow the reward for
    finishing, and the agent learns to run out of time. So once an episode that ended by itself has earned more than every
    episode that was cut off, `"auto"` pays nothing for the future. It still charges the future's costs.

    Args:
        best_returns: The highest return so far for each way of ending. It is updated in place, as the model saves it.
    """

    def __init__(self, bootstrap: bool | str, best_returns: dict[str, float]) -> None:
        self.bootstrap, self.best_returns = bootstrap, best_returns

    def record(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Take in the returns that SB3's `Monitor` reports for the episodes that end with this step."""
        if self.bootstrap != "auto":
            return
        for info in (infos[env] for env in dones.nonzero()[0]):
            if "r" in (info.get("episode") or {}):
                ending = "truncated" if info.get("TimeLimit.truncated") else "terminated"
                self.best_returns[ending] = max(self._best(ending), float(info["episode"]["r"]))

    def paid(self, values: np.ndarray) -> np.ndarray:
        """Return what is added to the last rewards, before discounting."""
        if not self.bootstrap:
            return np.zeros_like(values)
        is_deadline = self.bootstrap == "auto" and self._best("terminated") > self._best("truncated")
        return np.minimum(values, 0) if is_deadline else values

    def _best(self, ending: str) -> float:
        return self.best_returns.get(ending, -math.inf)
