"""Noticing the common reasons why an agent does not learn. docs/troubleshooting.md explains each warning."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent.checks import TrainingWarning, warn_user
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.policies.extractors import DenseExtractor
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.training.return_history import Episodes, ReturnHistory
from sb3_recurrent.vec_env.normalization import ObservationScaler

_CHECK_INTERVAL = 2000  # Steps. Short rollouts are pooled, which steadies the figures and spreads their cost.
_MOST_NUMBERS = 2**16  # Of each part of the observation, in one check.
_LEAST_COVERAGE, _MOST_CLIPPED = 0.1, 0.8
_LARGEST_OBSERVATION, _LARGEST_RETURN, _SMALLEST = 30, 500, 0.01
_PATIENCE = 20_000
_LONG_EPISODE = 5000  # Steps to wait for a first episode's end, which may bring the only reward.
_LEAST_EXPLORATION = 0.05
_UNSCALING_EXTRACTORS = (FlattenExtractor, CombinedExtractor, NatureCNN, DenseExtractor)
_PLACEHOLDER, _ONE_SIDED_PLACEHOLDER = 100, 1e6  # Simulators write "unbounded" as bounds from these sizes on.


class Diagnosis:
    """Reads a model's rollouts, measures them, and gives each `TrainingWarning` at most once.

    It changes nothing. Under `torchrun`, rank 0 alone judges, from its own rollouts.

    Args:
        is_untrained: A trained agent may rightly keep to a few actions and earn one return, so some checks are for a new one.
        step_size_name: The argument that decides how far an update moves the policy.
        patience: The steps in which rewards need not vary, if not the usual number.
    """

    def __init__(self, is_untrained: bool, step_size_name: str, patience: int | None = None) -> None:
        self._step_size_name, self._patience = step_size_name, patience or _PATIENCE
        self._said: set[str] = set()
        self.start_over(None)
        self._began_untrained = is_untrained

    def start_over(self, earlier_episodes: Episodes | None) -> None:
        """Forget the run so far, since the model has been given other weights or another environment."""
        self._began_untrained = False
        self._history = ReturnHistory(earlier_episodes or [])
        self._figures: dict[str, float] = {}
        self._fields: dict[str, list[np.ndarray]] = defaultdict(list)
        self._observations: dict[str, list[np.ndarray]] = defaultdict(list)
        self._unscaled_keys: list[str] | None = None
        self._n_steps = self._n_steps_checked = self._n_settled_blocks = 0
        self._first_entropy: float | None = None
        self._reward_range, self._n_starts = (math.inf, -math.inf), 0

    def read(
        self,
        buffer: RecurrentRolloutBuffer,
        policy: RecurrentActorCriticPolicy,
        normalizer: VecNormalize | None,
        episodes: Episodes | None,
        timestep: int,
    ) -> dict[str, float]:
        """Take in a whole rollout, before the update. Return the figures to log, if it is time for a check."""
        if connection.rank:
            return {}
        for name in "actions", "log_probs", "rewards", "returns", "episode_starts":
            self._fields[name].append(buffer.real(getattr(buffer, name)).copy())
        if self._unscaled_keys is None:
            self._unscaled_keys = _unscaled_keys(policy, normalizer)
        for key in self._unscaled_keys:
            values = buffer.real(policy.observation_adapter.to_parts(buffer.observations)[key])
            stride = math.ceil(values[0].size * max(len(values), _CHECK_INTERVAL) / _MOST_NUMBERS)
            self._observations[key].append(values[:: stride | 1].copy())  # An even stride would miss some environments.
        self._n_steps += len(self._fields["rewards"][-1])
        if self._n_steps < self._n_steps_checked + _CHECK_INTERVAL:
            return {}

        fields, observations = _joined(self._fields), _joined(self._observations)
        is_untrained = self._began_untrained and not self._n_steps_checked
        self._fields, self._observations, self._n_steps_checked = defaultdict(list), defaultdict(list), self._n_steps
        self._figures = {}
        with np.errstate(all="ignore"):  # Under an "error" filter, an overflow in a figure would end the run.
            has_new_block = self._history.add(episodes or [], timestep)
            self._check_actions(policy.action_adapter, fields["actions"], is_untrained)
            self._check_observations(policy, observations)
            self._check_returns(policy, fields["returns"], fields["rewards"], is_untrained)
            self._check_variation(fields["rewards"], fields["episode_starts"], buffer.n_envs)
            self._check_exploration(policy.action_adapter, -fields["log_probs"].mean(), has_new_block, timestep)
            self._check_collapse(timestep)
        return self._figures

    def read_rewards(
        self, rewards: np.ndarray, episode_starts: np.ndarray, n_envs: int, episodes: Episodes | None, timestep: int
    ) -> dict[str, float]:
        """Make only the checks of what the agent earns, on some new steps `[N]`. Return the figures to log."""
        self._figures, self._n_steps = {}, self._n_steps + len(rewards)
        with np.errstate(all="ignore"):
            self._history.add(episodes or [], timestep)
            self._check_variation(rewards, episode_starts, n_envs)
            self._check_collapse(timestep)
        return self._figures

    def _check_actions(self, adapter: ActionAdapter, actions: np.ndarray, is_untrained: bool) -> None:
        coverages, shares = [], []
        by_part = np.split(actions, np.cumsum(adapter.widths)[:-1], axis=1)
        for (key, part), values in zip(adapter.parts.items(), by_part, strict=True):
            box = part.space
            if not isinstance(box, spaces.Box):
                continue
            for index in np.flatnonzero((box.high > box.low) & np.isfinite(box.low) & np.isfinite(box.high)):
                low, high = float(box.low.flat[index]), float(box.high.flat[index])
                name = f"{_entry('action', key, index, part.shape)}, whose range is {low:g} to {high:g},"
                low, high = (-1, 1) if part.is_squashed else (low, high)
                kept = values[:, index].clip(low, high)
                coverages.append((np.ptp(kept) / (high - low), name, low, high))
                shares.append((np.mean(kept != values[:, index]), name, low, high))
        if not coverages:
            return
        (coverage, narrowest, *narrowest_range), (share, most_clipped, *clipped_range) = min(coverages), max(shares)
        self._figures.update(action_coverage=coverage, action_clipping=share)
        if is_untrained and share > _MOST_CLIPPED:
            fix = _fix_for_range(adapter, clipped_range, std_change="Lower")
            self._warn("actions", f"The untrained policy's {most_clipped} is clipped in {share:.0%} of steps. {fix}")
        elif is_untrained and coverage < _LEAST_COVERAGE:
            fix = _fix_for_range(adapter, narrowest_range, std_change="Raise")
            self._warn("actions", f"The untrained policy's {narrowest} covers only {coverage:.1%} of that range. {fix}")

    def _check_observations(self, policy: RecurrentActorCriticPolicy, observations: dict[str, np.ndarray]) -> None:
        sizes = []
        for key, values in observations.items():
            values = np.nan_to_num(values)
            entries = np.sqrt(np.square(values).sum(0) / np.maximum(np.count_nonzero(values, 0), 1))
            sizes.append((entries.max(), _entry("observation", key, entries.argmax(), entries.shape)))
        if not sizes:
            return
        size, name = max(sizes)
        self._figures.update(observation_size=size)
        is_whole_observation = len(sizes) == len(policy.observation_adapter.parts)
        if size > _LARGEST_OBSERVATION or (0 < size < _SMALLEST and is_whole_observation):
            fix = _new_model(policy.action_adapter, "policy_kwargs=dict(normalize_observations=True)")
            self._warn(
                "observations",
                f"Observations are far from unit scale: the largest, {name}, has a typical size of {_figure(size)}, and the "
                f"network expects about 1. {fix}",
            )

    def _check_returns(
        self, policy: RecurrentActorCriticPolicy, returns: np.ndarray, rewards: np.ndarray, is_untrained: bool
    ) -> None:
        size = np.sqrt(np.square(returns).mean())
        self._figures.update(return_size=size)
        if policy.value_scale is not None:
            return
        fix = _new_model(policy.action_adapter, 'normalize_value="balanced"')
        if policy.for_training() is not policy:  # A policy that needs an adapter refuses that option.
            fix = "Train a new model under `VecNormalize`."
        if size > _LARGEST_RETURN:
            figure = f"their typical size is {_figure(size)}, which the critic needs very many updates to reach"
            self._warn("returns", f"Discounted returns are far from unit scale: {figure}. {fix}")
        # The buffer's returns hold the critic's guesses, which hide small rewards.
        largest = max(abs(self._history.lowest), abs(self._history.highest))
        if is_untrained and largest < _SMALLEST and rewards.any() and np.median(np.abs(rewards[rewards != 0])) < _SMALLEST:
            figure = f"no episode's has been larger than {_figure(largest)}, so the critic's errors drown the rewards"
            self._warn("returns", f"Returns are far from unit scale: {figure}. {fix}")

    def _check_variation(self, rewards: np.ndarray, episode_starts: np.ndarray, n_envs: int) -> None:
        """Judge by episodes where there are some: CartPole's rewards are all alike, and its returns are not."""
        history, (lowest, highest) = self._history, self._reward_range
        lowest, highest = self._reward_range = min(lowest, rewards.min()), max(highest, rewards.max())
        self._n_starts += int(episode_starts.sum())
        n_ended = self._n_starts - n_envs
        if history.n_episodes:
            self._figures.update(return_spread=history.highest - history.lowest)
        is_too_early = self._n_steps < self._patience or (n_ended < n_envs and self._n_steps < _LONG_EPISODE * n_envs)
        if not self._began_untrained or is_too_early:
            return
        if lowest == highest and not (highest and n_ended):
            figure = f"each has been {highest:.6g}"
        elif history.first is not None and math.isclose(history.lowest, history.highest):
            figure = f"each of the {history.n_episodes:,} episodes checked has the return {history.highest:.6g}"
        else:
            return
        self._warn(
            "variation",
            f"Rewards have not varied in {self._n_steps:,} steps: {figure}. No action looks better than another. Check that "
            "the reward depends on the actions. If it is only rare, reward progress too, or give demonstrations to "
            "`pretrain` or to SAC's `add_episodes`.",
        )

    def _check_exploration(self, adapter: ActionAdapter, entropy: float, has_new_block: bool, timestep: int) -> None:
        """A policy that has solved its task stops exploring too, so this needs a sign that it could do better."""
        history, is_continuous = self._history, any(adapter.continuous_widths)
        first = self._first_entropy = entropy if self._first_entropy is None else self._first_entropy
        if is_continuous:
            exploration = float(np.exp((entropy - first) / sum(adapter.widths)))  # For a Gaussian, the deviations' ratio.
        else:
            exploration = abs(entropy) / first if first > 0 else 1.0
        self._figures.update(exploration=exploration)
        is_settled = exploration < _LEAST_EXPLORATION
        self._n_settled_blocks = self._n_settled_blocks + has_new_block if is_settled else 0
        # The first block that ends after the policy has settled still holds episodes from before.
        if self._began_untrained and self._n_settled_blocks >= 3 and history.first and history.could_be_better():
            # A Gaussian's entropy has no limit, so a bonus for it can blow the deviation up. TRPO has no bonus.
            has_safe_bonus = not is_continuous and self._step_size_name == "learning_rate"
            more_entropy = " or a slightly higher `ent_coef`" if has_safe_bonus else ""
            self._warn(
                "exploration",
                f"The policy has stopped exploring by timestep {timestep:,}: "
                f"{'its actions have' if is_continuous else 'it has'} {exploration:.1%} of the "
                f"{'spread' if is_continuous else 'entropy'} that it began with. Its mean return is "
                f"{_figure(history.recent[-1].mean)}; that began at {_figure(history.first.mean)}, and one episode has earned "
                f"{_figure(history.highest)}. Start again with a lower `{self._step_size_name}`{more_entropy}.",
            )

    def _check_collapse(self, timestep: int) -> None:
        history, best = self._history, self._history.best
        if best is None:
            return
        self._figures.update(best_return=best.mean)
        if history.has_collapsed(self._began_untrained):
            self._warn(
                "collapse",
                f"The mean return has collapsed from {_figure(best.mean)} at timestep {best.timestep:,} to "
                f"{_figure(history.recent[-1].mean)} at {timestep:,}. Take smaller steps, with "
                f"a lower `{self._step_size_name}`. `EvalCallback(best_model_save_path=...)` keeps the best model.",
            )

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn_user(f"Diagnosis: {text}", TrainingWarning)  # `PYTHONWARNINGS` can name a prefix, but not our class.


def _fix_for_range(adapter: ActionAdapter, bounds: list[float], std_change: str) -> str:
    if bounds == [-1, 1]:
        return f"{std_change} `log_std_init` in `policy_kwargs`."
    if _may_have_placeholders(adapter):
        return (
            'Wide bounds that only stand for "unbounded" need no change. Where the task needs the whole range, let the '
            "environment take -1 to 1 and scale it."
        )
    return f"The policy starts near 0. {_new_model(adapter, 'policy_kwargs=dict(scale_actions=True)')}"


def _may_have_placeholders(adapter: ActionAdapter) -> bool:
    """Return whether some bounds may only stand for "unbounded". An agent whose actions are scaled to those is lost."""
    for part in adapter.parts.values():
        if isinstance(part.space, spaces.Box):
            reach = np.array([-1.0 * part.space.low, part.space.high], dtype=float)
            if reach.min(0).max() >= _PLACEHOLDER or reach.max() >= _ONE_SIDED_PLACEHOLDER:
                return True
    return False


def _new_model(adapter: ActionAdapter, option: str) -> str:
    """Advise an option that changes the network's units, which a trained model would not survive."""
    or_auto = "" if _may_have_placeholders(adapter) else ", or with `RecurrentPPO.auto` (in YAML, `auto: true`)"
    return f"Build a new model with `{option}`{or_auto}."


def _joined(pieces: dict[str, list[np.ndarray]]) -> dict[str, np.ndarray]:
    return {key: np.concatenate(arrays, dtype=float) for key, arrays in pieces.items()}


def _unscaled_keys(policy: RecurrentActorCriticPolicy, normalizer: VecNormalize | None) -> list[str]:
    """Return the observation's Boxes that reach the network as they are. A user's extractor may scale any of them."""
    if policy.features_extractor_class not in _UNSCALING_EXTRACTORS:
        return []
    scaled = ObservationScaler(normalizer).moments
    parts = policy.observation_adapter.parts.items()
    return [
        key
        for key, part in parts
        if isinstance(part.space, spaces.Box) and not part.is_scaled and key not in scaled and all(part.shape)
    ]


def _entry(name: str, key: str, index: Any, shape: tuple[int, ...]) -> str:
    """Return a name such as `observation['speed'][1]`, for an index into the flattened part."""
    indices = [int(position) for position in np.unravel_index(index, shape)] if shape else ""
    return f"`{name}{[key] if key else ''}{indices}`"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
