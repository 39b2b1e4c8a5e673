"""How far back an agent remembers, found by taking the rest of its past away."""

import itertools
import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_recurrent.analysis.figures import Shown, new_panels, saved
from sb3_recurrent.analysis.playing import MAX_STEPS, Player, playing, warn_of_cut
from sb3_recurrent.analysis.progress import Progress
from sb3_recurrent.analysis.short_memory import ShortMemory
from sb3_recurrent.checks import count, flag
from sb3_recurrent.deploy.models import policy_of
from sb3_recurrent.vec_env.seeding import seed_for_evaluation

_NEGLIGIBLE_SHARE = 0.05
_NEGLIGIBLE_SHARE_OF_RETURN = 0.001
_MOST_COPIES = 25
_TRIAL_LENGTH = 50


@dataclass(frozen=True)
class MemoryProbe(Shown):
    """Returns against memory. Printing it gives a table, and a notebook adds the figure.

    Episode `i` has the same seed in every row.
    """

    returns: dict[int, np.ndarray]
    """For each `k` tried, the episodes' returns when the agent sees the present step and the `k` before it."""
    full_returns: np.ndarray
    """The episodes' returns with the whole memory."""

    @property
    def horizon(self) -> int | None:
        """The smallest `k` tried that does as well as the whole memory: 0 if memory is of no use, `None` if none does.

        That is within two standard errors, or with at most 5% of the worst `k`'s loss. A memory that is worth at most 0.1% of
        the return is of no use.
        """
        return min(filter(self._suffices, self.returns), default=None)

    def _suffices(self, k: int) -> bool:
        """Return whether the loss is within two standard errors of nothing, or a negligible share of what memory is worth."""
        if self._is_negligible(0) and self._is_negligible(k):
            return True
        loss = self.full_returns - self.returns[k]
        worth = self.full_returns.mean() - min(returns.mean() for returns in self.returns.values())
        return loss.mean() <= max(2 * _standard_error(loss), _NEGLIGIBLE_SHARE * worth)

    def _is_negligible(self, k: int) -> bool:
        """Return whether the loss, however certain, is a negligible share of the return itself."""
        full = self.full_returns.mean()
        return k in self.returns and full - self.returns[k].mean() <= _NEGLIGIBLE_SHARE_OF_RETURN * abs(full)

    def __str__(self) -> str:
        rows = {str(k): self.returns[k] for k in sorted(self.returns)} | {"all": self.full_returns}
        lines = [
            f"{k:>16}  {_figure(returns.mean(), 5):>11}  {_figure(_standard_error(returns), 3):>14}"
            for k, returns in rows.items()
        ]
        return "\n".join(["steps remembered  mean return  standard error", *lines, self._verdict()])

    def _verdict(self) -> str:
        if self.horizon is None:
            return f"The agent needs more than its last {max(self.returns)} step(s)."
        if self._is_negligible(0) and (worth := (self.full_returns - self.returns[0]).mean()) > 0:
            full = self.full_returns.mean()
            return f"The agent makes no real use of its memory: that is worth {worth:.2g} of a return of {full:,.6g}."
        if self.horizon == 0:
            return f"In {len(self.full_returns)} episodes, the agent is not clearly worse without its memory."
        loss = self.full_returns - self.returns[self.horizon]
        limit = f" for {1 - _NEGLIGIBLE_SHARE:.0%} of the gain" if loss.mean() > 2 * _standard_error(loss) else ""
        return f"The agent uses its memory: its last {self.horizon} step(s) are enough{limit}."

    def plot(self, path: str | os.PathLike | None = None) -> Any:
        """Draw return against `k`, with two standard errors. Returns the matplotlib figure, saved to `path` if given."""
        figure, (panel,) = new_panels(1, 1, (6.4, 4.1))
        ks = sorted(self.returns)
        full, margin = self.full_returns.mean(), 2 * _standard_error(self.full_returns)
        panel.axhline(full, color="gray", linestyle="--", label="whole memory")
        panel.axhspan(full - margin, full + margin, color="gray", alpha=0.2, linewidth=0)
        means, errors = [self.returns[k].mean() for k in ks], [2 * _standard_error(self.returns[k]) for k in ks]
        panel.errorbar(range(len(ks)), means, errors, marker="o", capsize=3, label="last k steps")
        panel.set_xticks(range(len(ks)), map(str, ks))
        panel.set(xlabel="earlier steps remembered, k", ylabel="mean return ± 2 standard errors")
        panel.set_title(self._verdict(), fontsize=10, wrap=True)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        return saved(figure, path)


def probe_memory(
    model: BaseAlgorithm,
    env: gym.Env | VecEnv | gym.vector.VectorEnv | str,
    horizons: Iterable[int] | None = None,
    n_episodes: int = 50,
    *,
    deterministic: bool = True,
    seed: int = 0,
    trial_length: int | None = None,
    max_steps: int | None = None,
    progress_bar: bool = True,
) -> MemoryProbe:
    """Measure the return when, at every step, the memory has read only that step and the `k` before it.

    Args:
        model: A trained model.
        env: An environment, its id, or a vectorised one. The last two play episodes side by side, which is much faster.
        horizons: The values of `k`, to which 0 is added. `None` doubles `k` until it is enough, then bisects.
        n_episodes: Independent episodes for each `k`.
        deterministic: As in `predict`.
        seed: Chooses the episodes. They are those of the command's `evaluate`, and no training has them.
        trial_length: Play this many episodes in a row for each of `n_episodes`, and take their mean return. The default is
            1, or 50 for a model with `reset_memory=False`, whose memory spans episodes.
        max_steps: Where an episode or a trial is cut off. Without it, that is after 10,000 steps, with a warning.
        progress_bar: Show one while a measurement takes long.
    """
    n_episodes = count("n_episodes", n_episodes, low=2)
    limit = count("max_steps", MAX_STEPS if max_steps is None else max_steps)
    seed = count("seed", seed, low=0)
    default_length = 1 if policy_of(model).reset_memory else _TRIAL_LENGTH
    n_in_a_row = count("trial_length", default_length if trial_length is None else trial_length)
    if horizons is not None and not isinstance(horizons, Iterable):
        raise TypeError(f"`horizons` must be several numbers of steps, such as `[1, 4, 16]`; got {horizons!r}.")
    ks = None if horizons is None else sorted({0, *(count("horizons", k, low=0) for k in horizons)})

    with playing(model, env, deterministic, n_copies=min(n_episodes, _MOST_COPIES)) as player:
        episodes = _Episodes(player, n_episodes, n_in_a_row, seed, limit)
        probe = MemoryProbe({}, episodes.returns(None, flag("progress_bar", progress_bar)))
        longest = episodes.longest
        if episodes.were_cut_off and max_steps is None:
            warn_of_cut("Some episodes count with their return so far, since they were cut off")

        def measure(k: int) -> np.ndarray:
            """A memory that reaches back to every episode's start is the whole one."""
            return probe.full_returns.copy() if k + 1 >= longest else episodes.returns(k, progress_bar)

        if ks is None:
            _search(probe, measure, limit)
        else:
            probe.returns.update({k: measure(k) for k in ks})
    return MemoryProbe(dict(sorted(probe.returns.items())), probe.full_returns)


def _search(probe: MemoryProbe, measure: Callable[[int], np.ndarray], longest: int) -> None:
    """Search for the smallest `k` that is enough.

    Try 0, 1, 2, 4, ... until two in a row are enough, then halve the gap below the first that is.
    """
    tried = probe.returns
    for k in 0, *(2**power for power in range(longest.bit_length() + 1)):
        tried[k] = measure(k)
        if len(tried) > 2 and all(map(probe._suffices, list(tried)[-2:])):
            break
    while (enough := probe.horizon) and enough - 1 not in tried:
        middle = (max(k for k in tried if k < enough) + enough) // 2
        tried[middle] = measure(middle)


class _Episodes:
    """Plays the same episodes for each `k`. Each of them is a trial of `n_in_a_row`."""

    def __init__(self, player: Player, n_episodes: int, n_in_a_row: int, seed: int, max_steps: int) -> None:
        self._player, self._n_episodes, self._n_in_a_row = player, n_episodes, n_in_a_row
        self._seed, self._max_steps = seed, max_steps
        self.longest = 0
        """The most steps that a memory has had to read."""
        self.were_cut_off = False

    def returns(self, k: int | None, shows_progress: bool) -> np.ndarray:
        title = "whole memory" if k is None else f"last {k} step(s)"
        with closing(Progress(title, self._n_episodes, shows_progress)) as progress:
            rounds = [self._round(k, first, progress) for first in range(0, self._n_episodes, self._player.env.num_envs)]
        return np.concatenate(rounds)[: self._n_episodes]

    def _round(self, k: int | None, first: int, progress: Progress) -> np.ndarray:
        """Return each environment's mean return over its first `n_in_a_row` episodes."""
        player, policy, n_envs = self._player, self._player.policy, self._player.env.num_envs
        memory, totals, n_finished = ShortMemory(policy, n_envs, k), np.zeros(n_envs), np.zeros(n_envs, dtype=int)

        def decide(obs: Any, masks: Tensor | None, starts: np.ndarray) -> Tensor:
            is_playing = n_finished < self._n_in_a_row
            output = memory.read(policy.extract_actor_features(obs), starts, is_playing)
            self.longest = max(self.longest, int(memory.ages[is_playing].max()))
            actions = player.choose(policy.action_distribution(output, masks))
            memory.remember(actions)
            return actions

        seed_for_evaluation(player.env, self._seed, first)
        for outcome in itertools.islice(player.play(self._seed + first, decide), self._max_steps):
            totals += np.where(n_finished < self._n_in_a_row, outcome.rewards, 0)
            n_finished += outcome.dones
            progress.step(n_finished=int(np.count_nonzero(n_finished >= self._n_in_a_row)))
            if n_finished.min() >= self._n_in_a_row:
                break
        else:
            self.were_cut_off = True
        progress.finish(n_envs)
        return totals / np.minimum(n_finished + 1, self._n_in_a_row)


def _figure(value: float, n_digits: int) -> str:
    """Round to `n_digits`, but write a large number out in full."""
    return f"{value:,.0f}" if abs(value) >= 10**n_digits - 0.5 else f"{value:.{n_digits}g}"


def _standard_error(samples: np.ndarray) -> float:
    return samples.std(ddof=1) / np.sqrt(len(samples))
