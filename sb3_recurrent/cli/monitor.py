"""Reporting every episode, with its exact return."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor


class ExactMonitor(Monitor):
    """A `Monitor` that does not round returns to six decimals, which makes a small one 0.

    It takes over the environment and the file of one that the zoo has made, since that takes no other class.
    """

    def __init__(self, replaced: Monitor) -> None:
        vars(self).update(vars(replaced))
        self._writer, self.results_writer = replaced.results_writer, None

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        if terminated or truncated:
            info["episode"]["r"] = self.episode_returns[-1]
            if self._writer:
                self._writer.write_row(info["episode"])
        return obs, reward, terminated, truncated, info

    def close(self) -> None:
        super().close()
        if self._writer:
            self._writer.close()


class ReportCutEpisodes(gym.Wrapper):
    """Reports the episodes that a wrapper above the `Monitor` ends. SB3's evaluation would wait for a report forever."""

    def reset(self, **kwargs: Any) -> Any:
        self._total, self._length = 0.0, 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._total += float(reward)
        self._length += 1
        if terminated or truncated:
            info = {"episode": {"r": self._total, "l": self._length}} | info
        return obs, reward, terminated, truncated, info
