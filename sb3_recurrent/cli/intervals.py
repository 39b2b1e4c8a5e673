"""95% confidence intervals by Student's t, and tables of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_recurrent.extras import require


class Estimate(NamedTuple):
    mean: float
    interval: tuple[float, float] | None
    """`None` where a single value shows no spread."""


def mean_of(values: np.ndarray) -> Estimate:
    return _estimate(values.mean(), _margin(values))


def mean_of_runs(returns: np.ndarray) -> Estimate:
    """Return the mean of `[seeds, episodes]`. The interval allows for the luck of both, since all seeds share the episodes."""
    return _estimate(returns.mean(), _margin(returns.mean(axis=1)), _margin(returns.mean(axis=0)))


def difference(first: np.ndarray, second: np.ndarray) -> Estimate:
    """Return how much higher the first agent's mean return is, from each one's returns `[seeds, episodes]`.

    The interval allows for the luck of each agent's seeds, and of the episodes, which are the same for all. Without the
    last, two agents that each always make one guess would seem to differ for certain.
    """
    by_episode = first.mean(axis=0) - second.mean(axis=0)
    return _estimate(by_episode.mean(), _margin(first.mean(axis=1), second.mean(axis=1)), _margin(by_episode))


def excludes_0(estimate: Estimate) -> bool:
    low, high = estimate.interval or (0, 0)
    return low > 0 or high < 0


def _estimate(mean: float, *margins: float) -> Estimate:
    """Combine the margins of independent kinds of luck, as the root of their summed squares."""
    margin = math.hypot(*margins)
    return Estimate(float(mean), None if math.isnan(margin) else (float(mean - margin), float(mean + margin)))


def _margin(*samples: np.ndarray) -> float:
    """Return half the interval's width for one sample's mean, or for the difference of two, as in Welch's t-test."""
    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2:
        return math.nan
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    if not (total := variances.sum()):
        return 0.0
    degrees = 1 / ((variances / total) ** 2 / (sizes - 1)).sum()
    return require("scipy.special", "zoo").stdtrit(degrees, 0.975) * math.sqrt(total)


def decimals_for(values: Sequence[float] | np.ndarray) -> int:
    """Return the decimals that show four digits of the largest value."""
    largest = np.abs(values).max()
    return max(3 - math.floor(math.log10(largest)), 0) if 0 < largest < math.inf else 0


def figure(value: float, decimals: int, sign: str = "", separator: str = ",") -> str:
    """Write a number with so many decimals; or with three digits, where those would show fewer than two."""
    is_too_small = 0 < abs(value) < 10.0 ** (1 - decimals)
    return f"{value:{sign}.3g}" if is_too_small else f"{value:{sign}{separator}.{decimals}f}"


def cells(estimate: Estimate, decimals: int, sign: str = "") -> list[str]:
    """Return the mean and its interval as text. With `sign="+"` each number has one."""
    return [
        figure(estimate.mean, decimals, sign),
        " to ".join(figure(end, decimals, sign) for end in estimate.interval or ()) or "-",
    ]


def table(rows: list[list[str]]) -> str:
    """Align the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(map(str.rstrip, lines))
