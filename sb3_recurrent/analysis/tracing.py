"""What an agent saw, thought and did at each step, and the figure of that."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import Tensor

from sb3_recurrent.analysis.figures import LITERAL, Shown, new_panels, saved, wrapped
from sb3_recurrent.analysis.playing import MAX_STEPS, Player, playing, warn_of_cut
from sb3_recurrent.batches import RNNStates
from sb3_recurrent.checks import count, known_names
from sb3_recurrent.envs.nested import lists_in
from sb3_recurrent.envs.paths import leaves
from sb3_recurrent.memory import MEMORY_KINDS, Memory
from sb3_recurrent.memory.action_history import ActionHistory
from sb3_recurrent.memory.composite import CompositeMemory
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.spaces.distributions import ActionDistribution, Bernoulli, Categorical, Combinations, Joint
from sb3_recurrent.spaces.grids import Grid, is_surely_grid
from sb3_recurrent.spaces.observations import SMALLEST_CNN_IMAGE
from sb3_recurrent.vec_env.normalization import observation_statistics

Names = Iterable[str | None] | Mapping[str, Iterable[str | None]]
_MEMORY_NAMES = {kind: name for name, kind in MEMORY_KINDS.items()} | {ActionHistory: "action history"}
_MOST_LINES = 6
_MOST_ROWS = 64
_MOST_FRAMES = 10


@dataclass(frozen=True)
class Trace(Shown):
    """`T` steps of one environment. Every array has time on axis 0. A notebook shows the figure.

    There a transformer shows the newest entry of its window, a grid is drawn as pictures, and a list by its length.
    """

    observations: np.ndarray | dict[str, np.ndarray]
    """As the model took them: after any `VecNormalize`, and images with their channels first."""
    actions: np.ndarray | dict[str, np.ndarray]
    """As the environment took them. A mixed space's parts are under their keys."""
    probabilities: np.ndarray | None
    """`[T, options]`, laid out like an action mask. `None` if no part of the action is discrete."""
    log_probs: np.ndarray
    """Of the actions taken; a density for continuous ones."""
    values: np.ndarray | None
    """`None` if the policy has no critic."""
    rewards: np.ndarray
    """What each action earned, before any `VecNormalize`."""
    episode_starts: np.ndarray
    states: tuple[np.ndarray, ...]
    """The actor's state after reading each observation, without the batch axis: `[T, layers, size]` for an LSTM."""
    raw_observations: np.ndarray | dict[str, np.ndarray] | None = None
    """The observations in the environment's own units, before any `VecNormalize`. The figure shows these."""
    raw_values: np.ndarray | None = None
    """The values in the rewards' own units. `None` under a `VecNormalize` whose `norm_reward` is off: it may have been on."""
    names: dict[str, list[str | None]] | None = None
    """The names of the observation's columns, for each part that has some. A simple space's one key is empty."""

    state_names: tuple[str | None, ...] | None = None
    """The memory that each part of `states` belongs to. `None` for what only counts steps or repeats an input."""
    list_keys: tuple[str, ...] = ()
    grid_keys: tuple[str, ...] = ()
    """The parts of the observation that are padded lists, and those that are grids."""

    def __len__(self) -> int:
        return len(self.rewards)

    def __str__(self) -> str:
        n_episodes = int(self.episode_starts.sum())
        return f"A trace of {len(self):,} step(s) in {n_episodes} episode(s). Its rewards add up to {self.rewards.sum():,.6g}."

    def plot(self, path: str | os.PathLike | None = None) -> Any:
        """Draw everything against time. Returns the matplotlib figure, and saves it if `path` is given."""
        observations = self.observations if self.raw_observations is None else self.raw_observations
        drawings = list(_drawings("observation", observations, self.names or {}, self.list_keys, self.grid_keys))
        drawings += _drawings("action", self.actions, {})
        if self.probabilities is not None:
            draw_options = partial(_heat_map, rows=self.probabilities.T, cmap="Blues", vmin=0, vmax=1)
            drawings += [("probability\nof each option", draw_options)]
        label, values = ("value, as learnt", self.values) if self.raw_values is None else ("value", self.raw_values)
        if values is not None:
            drawings += [(label, partial(_series, values=values))]
        drawings += [("reward", partial(_series, values=self.rewards))]
        for name, part in zip(self.state_names or ["state"] * len(self.states), self.states, strict=True):
            if name is not None:  # All but the newest entry of a transformer's window repeat earlier steps.
                drawings += [(name, partial(_units, values=part[:, :, -1] if name == "transformer" else part))]

        figure, panels = new_panels(len(drawings), 1, (10, 0.4 + 1.15 * len(drawings)), sharex=True)
        for panel, (label, draw) in zip(panels, drawings, strict=True):
            draw(panel)
            panel.set_ylabel(wrapped(label, 20), rotation=0, ha="right", va="center", **LITERAL)
            for start in np.flatnonzero(self.episode_starts)[1:]:
                panel.axvline(start - 0.5, color="black", linewidth=0.8, linestyle=":")
        panels[-1].set(xlabel="step", xlim=(-0.5, len(self) - 0.5))
        panels[-1].locator_params(axis="x", integer=True)
        figure.align_ylabels()
        return saved(figure, path)


def trace(
    model: BaseAlgorithm,
    env: gym.Env | VecEnv | gym.vector.VectorEnv | str,
    n_episodes: int = 1,
    *,
    deterministic: bool = True,
    seed: int = 0,
    max_steps: int | None = None,
    names: Names | None = None,
) -> Trace:
    """Play `n_episodes` in a row and record every step. Of a vectorised environment, the first is recorded.

    Args:
        seed: Chooses the episode, as `env.reset(seed=seed)` does.
        max_steps: Where the trace stops. Without it, that is after 10,000 steps, with a warning.
        names: A name for each column of the observation, which then gets a panel of its own; `None` hides a column. For a
            Dict or Tuple observation, `{key: names}`.
    """
    n_episodes, limit = count("n_episodes", n_episodes), count("max_steps", MAX_STEPS if max_steps is None else max_steps)
    seed = count("seed", seed, low=0)
    steps: list[dict[str, Any]] = []
    with playing(model, env, deterministic) as player:
        player.env.seed(seed)
        recorder = _Recorder(player)
        outcomes = (outcome for outcome in player.play(seed, recorder.decide) if outcome.is_real[0])
        for outcome in itertools.islice(outcomes, limit):
            steps.append(recorder.last_step | {"rewards": outcome.rewards[0], "episode_starts": outcome.episode_starts[0]})
            n_episodes -= int(outcome.dones[0])
            if not n_episodes:
                break
    if n_episodes and max_steps is None:
        warn_of_cut("The trace stops in the middle of an episode,")
    fields = _stacked(steps)
    fields["raw_values"] = _raw_values(fields["values"], model, player.env)
    fields["state_names"] = tuple(_state_names(player.policy.actor_memory))
    space = player.policy.observation_adapter.space
    fields["list_keys"] = tuple(lists_in(space))
    fields["grid_keys"] = tuple(key for key, part in leaves(space).items() if is_surely_grid(part))
    return Trace(**fields, names=None if names is None else _checked_names(names, fields["raw_observations"]))


def _state_names(memory: Memory) -> list[str | None]:
    """Return the name of each part of a memory's state, or `None` for a part that is not worth a picture."""
    initial = memory.initial_state(1)
    if isinstance(memory, CompositeMemory):
        names = [name for member in (*memory.memories, *memory.tails) for name in _state_names(member)]
        return names + [None] * (len(initial) - len(names))
    kind = _MEMORY_NAMES.get(type(memory), type(memory).__name__)
    if kind in ("lstm", "ln_lstm"):
        return [f"{kind}\noutput", f"{kind}\ncell"]
    is_shown = [part.is_floating_point() and kind != "none" for part in initial]
    numbered = [f"{kind} {index}" if sum(is_shown) > 1 else kind for index in range(len(initial))]
    return [name if shown else None for name, shown in zip(numbered, is_shown, strict=True)]


def _raw_values(values: np.ndarray | None, model: BaseAlgorithm, env: VecEnv) -> np.ndarray | None:
    normalizer = getattr(model, "_vec_normalize_env", None) or unwrap_vec_normalize(env)
    if normalizer is None or values is None:
        return values
    return normalizer.unnormalize_reward(values) if normalizer.norm_reward else None


def _checked_names(names: Names, observations: Any) -> dict[str, list[str | None]]:
    parts = observations if isinstance(observations, dict) else {"": observations}
    if isinstance(names, Mapping) != isinstance(observations, dict):
        form = f"a dict of lists, with keys among {list(parts)}" if isinstance(observations, dict) else "a list"
        raise TypeError(f"For this observation, `names` must be {form}; got {names!r}.")
    checked = {}
    for key, given in names.items() if isinstance(names, Mapping) else [("", names)]:
        key = str(key)
        known_names("key of `names`", [key], parts)
        checked[key] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        n_names, n_columns = len(checked[key]), parts[key][0].size
        if n_names != n_columns:
            part = f"observation[{key!r}]" if key else "the observation"
            raise ValueError(f"`names` has {n_names} name(s), but {part} has {n_columns} column(s). `None` hides a column.")
    return checked


class _Recorder:
    """Chooses the actions of all environments, and notes what the policy computed for the first."""

    def __init__(self, player: Player) -> None:
        self._player = player
        self._states = self._initial = player.policy.initial_states(player.env.num_envs)
        self.last_step: dict[str, Any] = {}

    def decide(self, obs: Any, masks: Tensor | None, starts: np.ndarray) -> Tensor:
        player, policy = self._player, self._player.policy
        states = policy.reset_states(self._states, starts, self._initial)
        states = states._replace(pi=policy.rewound_where_due(states.pi))
        distribution, next_state = policy.step_actor(obs, states.pi, masks)
        actions = player.choose(distribution)
        values, next_states = None, RNNStates(next_state, next_state)
        if isinstance(policy, RecurrentActorCriticPolicy):
            decision = policy.act(obs, states, masks, player.noise)  # For the critic's part. Its actions are not taken.
            values, next_states = decision.values[:, 0], decision.states
        self._states = policy.remember_in_both(next_states, actions)
        decoded, probabilities = policy.action_adapter.decode(actions), _probabilities(distribution)
        record = {
            "observations": obs,
            "actions": decoded if policy.action_adapter.is_mixed else decoded[""],
            "probabilities": torch.cat(probabilities, dim=1) if probabilities else None,
            "log_probs": distribution.log_prob(actions),
            "values": values,
            "states": tuple(part.transpose(0, 1) for part in self._states.pi),
        }
        self.last_step = _first_row(record)
        self.last_step["raw_observations"] = self._raw(self.last_step["observations"])
        return actions

    def _raw(self, obs: Any) -> Any:
        """Replace the parts that `VecNormalize` scaled by what it was given, which it has not clipped."""
        adapter, normalizer = self._player.policy.observation_adapter, unwrap_vec_normalize(self._player.env)
        parts = dict(adapter.to_parts(obs))
        if normalizer is not None:
            given = normalizer.get_original_obs()
            for key in parts.keys() & observation_statistics(normalizer).keys():
                parts[key] = (given[key] if isinstance(given, dict) else given)[0]
        return adapter.from_parts(parts)


def _probabilities(distribution: ActionDistribution) -> list[Tensor]:
    if isinstance(distribution, Categorical):
        return [distribution.log_probs.exp()]
    if isinstance(distribution, Bernoulli):
        return [torch.stack([-distribution.logits, distribution.logits], dim=2).sigmoid().flatten(1)]
    if isinstance(distribution, Combinations):
        joint = distribution.categorical.log_probs.exp().unflatten(1, distribution.choices)
        return [joint.movedim(axis, 1).flatten(2).sum(2) for axis in range(1, joint.ndim)]
    if isinstance(distribution, Joint):
        return [columns for part in distribution.parts for columns in _probabilities(part)]
    return []


def _first_row(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: _first_row(part) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(_first_row, batch))
    return None if batch is None else batch[0].cpu().numpy().copy()


def _stacked(rows: Any) -> Any:
    if isinstance(rows[0], dict):
        return {key: _stacked([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(map(_stacked, zip(*rows, strict=True)))
    return None if rows[0] is None else np.stack(rows)


def _drawings(
    title: str,
    field: Any,
    names: dict[str, list[str | None]],
    list_keys: Collection[str] = (),
    grid_keys: Collection[str] = (),
) -> Iterator[tuple[str, Callable[[Any], None]]]:
    """Yield a label and a drawing for each part of a field; or for each named column, since their units may differ."""
    for key, values in field.items() if isinstance(field, dict) else [("", field)]:
        if key in names:
            columns = zip(names[key], values.reshape(len(values), -1).T, strict=True)
            yield from ((name, partial(_series, values=column)) for name, column in columns if name is not None)
        elif key in list_keys:
            yield f"things listed\n{key}".strip(), partial(_series, values=np.count_nonzero(values[:, :, 0], axis=1))
        else:
            is_image = values.ndim == 4 or key in grid_keys
            yield f"{title}\n{key}".strip(), partial(_frames if is_image else _series, values=values)


def _series(panel: Any, values: np.ndarray) -> None:
    columns = values.reshape(len(values), -1)
    if columns.shape[1] > _MOST_LINES:
        return _heat_map(panel, columns.T)
    edges = np.arange(len(columns) + 1) - 0.5
    lines = panel.plot(edges.repeat(2)[1:-1], columns.repeat(2, axis=0), linewidth=1.2)  # Flat across each step.
    if columns.dtype.kind in "iub":
        panel.locator_params(axis="y", integer=True, nbins=4)
    if len(lines) > 1:
        panel.legend(lines, map(str, range(len(lines))), loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7, frameon=False)


def _units(panel: Any, values: np.ndarray) -> None:
    """Draw the units that vary most, with those that move together side by side."""
    units = values.reshape(len(values), -1).T.astype(np.float32)
    if len(units) <= _MOST_LINES:
        return _series(panel, values)
    units = units[np.argsort(-units.std(axis=1))[:_MOST_ROWS]]
    main_direction = np.linalg.svd(units, full_matrices=False)[0][:, 0]
    limit = np.abs(units).max() or 1
    _heat_map(panel, units[np.argsort(main_direction)], cmap="RdBu_r", vmin=-limit, vmax=limit)
    panel.set_yticks([])


def _heat_map(panel: Any, rows: np.ndarray, **colours: Any) -> None:
    image = panel.imshow(rows, aspect="auto", origin="lower", interpolation="nearest", **colours)
    panel.locator_params(axis="y", integer=True, nbins=4)
    panel.figure.colorbar(image, cax=panel.inset_axes([1.01, 0, 0.012, 1]))


def _frames(panel: Any, values: np.ndarray) -> None:
    """Draw evenly spaced images or grids, each starting at its step."""
    stride = -(-len(values) // _MOST_FRAMES)
    grid: Any = Grid.of(gym.spaces.Box(0, 1, values.shape[1:]))
    frames = grid.with_channels_last(values[::stride]).astype(float)
    if grid.n_channels > 1 and np.isin(frames, (0, 1)).all():  # A channel for each kind of thing, and so a colour.
        frames = (frames * np.arange(1, grid.n_channels + 1)).max(3, keepdims=True)
    frames = (frames - frames.min()) / (np.ptp(frames) or 1)
    colours = "gray" if min(grid.height, grid.width) >= SMALLEST_CNN_IMAGE else "viridis"
    for step, frame in zip(range(0, len(values), stride), frames, strict=True):
        extent = (step - 0.5, step - 0.5 + 0.95 * stride, 0, 1)
        image = frame if frame.shape[2] == 3 else frame[:, :, -1]
        panel.imshow(image, extent=extent, aspect="auto", interpolation="nearest", cmap=colours, vmin=0, vmax=1)
    panel.set_yticks([])
