"""Reading recorded episodes into checked arrays."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent.checks import warn_user
from sb3_recurrent.envs.lists import PaddedList
from sb3_recurrent.envs.paths import flatten, leaves, unknown_paths
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.rollouts.experience import episode_rows
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.masks import are_legal, check_masks
from sb3_recurrent.vec_env.normalization import ObservationScaler, observation_statistics

T = TypeVar("T")
_FIELDS = (("observations", "obs"), ("actions", "acts"), ("action_masks",))
"""Each field's names: Minari's, and then that of the library `imitation`."""
_FORMS = "a pair `(observations, actions)`, or a dict or an object with those names, or with `obs` and `acts`"


class Demonstration(NamedTuple):
    """The `T` steps of one episode."""

    observations: dict[str, np.ndarray]
    """What the actor sees, by path. A simple space's one path is empty."""
    actions: np.ndarray
    """`[T, A]`, in the network's form."""
    masks: np.ndarray | None


def read_episodes(episodes: Iterable[Any], policy: RecurrentActor) -> list[Demonstration]:
    """Check and convert episodes. Either all of the results have masks, or none has."""
    read = _read_each(episodes, _read_episode, policy)
    if all(episode.masks is None for episode in read):
        return read
    return [_unrestricted(episode, policy.action_adapter) if episode.masks is None else episode for episode in read]


def read_experience(episodes: Iterable[Any], policy: RecurrentActor) -> list[dict[str, np.ndarray]]:
    """Check episodes that also give their rewards, final observation and ending. Return each as rows of an `Experience`."""
    return _read_each(episodes, _read_rows, policy)


def _read_each(episodes: Iterable[Any], read_one: Callable[[Any, RecurrentActor], T], policy: RecurrentActor) -> list[T]:
    if not isinstance(episodes, Iterable) or isinstance(episodes, Mapping | str):
        raise TypeError(f"`episodes` must be a list of episodes; got {type(episodes).__name__}. Put a single one in a list.")
    read = []
    for index, episode in enumerate(episodes):
        try:
            read.append(read_one(episode, policy))
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"Episode {index}: {error}") from None
    if not read:
        raise ValueError("`episodes` is empty. If it is a generator, it may have been used up.")
    return read


def _read_rows(episode: Any, policy: RecurrentActor) -> dict[str, np.ndarray]:
    _, actions, masks = _read_episode(episode, policy)
    adapter, n_steps = policy.observation_adapter, len(actions)
    observations = _arrays("observations", _fields(episode)[0], adapter.user_space, adapter.part_spaces())
    rewards, is_terminal = _read_outcome(episode, n_steps)
    n_rows = n_steps + (not is_terminal)
    if any(len(part) < n_rows for part in observations.values()):
        raise ValueError("It did not terminate, so its `observations` must end with the one that the last action led to.")
    observations = {key: part[:n_rows] for key, part in observations.items()}
    if fault := adapter.find_fault(adapter.from_parts(observations)):
        raise ValueError(f"At step {fault[0]}, {fault[1]}.")
    for key, space in adapter.part_spaces().items():
        _require_fit(_label("observations", key), observations[key], np.dtype(space.dtype))
    per_step = {"actions": actions, "rewards": rewards} | ({} if masks is None else {"masks": masks})
    return episode_rows(observations, per_step, is_terminal)


def _require_fit(label: str, values: np.ndarray, dtype: np.dtype) -> None:
    """Raise an error for finite values that would become others in this type, by more than a float's rounding."""
    with np.errstate(all="ignore"):
        stored = values.astype(dtype, copy=False)
    is_kept = np.isfinite(stored) if dtype.kind == "f" else stored == values
    if not is_kept.all():
        place = tuple(np.argwhere(~is_kept)[0])
        raise ValueError(f"At step {place[0]}, {label} has {values[place]}, which its type {dtype} cannot hold.")


def _read_outcome(episode: Any, n_steps: int) -> tuple[np.ndarray, bool]:
    """Return an episode's rewards, and whether it terminated."""
    given, terminations = _field(episode, ("rewards", "rews")), _field(episode, ("terminations", "terminated"))
    if given is None or terminations is None:
        raise TypeError(
            "It must give its `rewards`, and `terminations`: whether it terminated, for each step or for its last."
        )
    rewards = _array("`rewards`", given, spaces.Box(-np.inf, np.inf, ()))
    if len(rewards) != n_steps or not np.isfinite(rewards).all():
        raise ValueError(f"`rewards` must be {n_steps} finite numbers, one for each action.")
    _require_fit("`rewards`", rewards, np.dtype(np.float32))
    if not np.isin(terminations, (0, 1)).all():
        raise ValueError(f"`terminations` must hold only True and False, got {terminations!r}.")
    for endings in np.ravel(terminations), np.ravel(_field(episode, ("truncations",))):
        if len(endings) not in (1, n_steps) or endings[:-1].any():
            raise ValueError(
                "`terminations` and `truncations` must have an entry for each action, and only the last may be true."
            )
    return rewards, bool(np.ravel(terminations)[-1])


def normalize(episodes: list[Demonstration], normalizer: VecNormalize) -> None:
    """Replace raw observations by what `normalizer` would show the agent.

    Unless its statistics are frozen they take in the episodes first, or they would shift under the clone as `learn` begins.
    """
    if not normalizer.norm_obs:
        return
    statistics = observation_statistics(normalizer)
    keys = statistics.keys() & episodes[0].observations.keys()
    if any(statistics[key].mean.shape != episodes[0].observations[key].shape[1:] for key in keys):
        raise ValueError(
            "A wrapper around `VecNormalize` changes the observations' shape, so its statistics do not fit the episodes. "
            "Make it the outermost wrapper, as in `VecNormalize(VecFrameStack(env, 4))`."
        )
    if normalizer.training:
        for episode in episodes:
            for key in keys:
                statistics[key].update(episode.observations[key])
    scaler = ObservationScaler(normalizer)
    for episode in episodes:
        episode.observations.update({key: scaler.apply(key, episode.observations[key]) for key in keys})


def _read_episode(episode: Any, policy: RecurrentActor) -> Demonstration:
    given_observations, given_actions, given_masks = _fields(episode)
    adapter = policy.observation_adapter
    parts = adapter.part_spaces(without=policy.critic_only_keys)
    observations = _arrays("observations", given_observations, adapter.user_space, parts)
    actions = _read_actions(given_actions, policy.action_adapter)
    observations = {key: _per_action(_label("observations", key), part, len(actions)) for key, part in observations.items()}
    if fault := adapter.find_fault(adapter.from_parts(observations)):
        raise ValueError(f"At step {fault[0]}, {fault[1]}.")
    for key, space in parts.items():
        if np.dtype(space.dtype).kind == "f":
            _require_fit(_label("observations", key), observations[key], np.dtype(space.dtype))
    masks = None if given_masks is None else _read_masks(given_masks, actions, policy.action_adapter)
    return Demonstration(observations, actions, masks)


def _unrestricted(episode: Demonstration, adapter: ActionAdapter) -> Demonstration:
    return episode._replace(masks=np.ones((len(episode.actions), sum(adapter.choices)), bool))


def _fields(episode: Any) -> list[Any]:
    fields = [_field(episode, names) for names in _FIELDS]
    is_named = fields[0] is not None and fields[1] is not None
    if not is_named and isinstance(episode, tuple | list) and len(episode) in (2, 3):
        fields = [*episode, None][:3]
    if fields[0] is None or fields[1] is None:
        found = f"the keys {list(episode)}" if isinstance(episode, Mapping) else type(episode).__name__
        raise TypeError(f"An episode must be {_FORMS}; got {found}. Put a single episode in a list.")
    dones = _field(episode, ("dones",))
    if dones is not None and any(dones[:-1]):
        raise ValueError("Its `dones` say that it holds several episodes. Cut it at each, so that no memory crosses them.")
    return fields


def _field(episode: Any, names: tuple[str, ...]) -> Any:
    """Return the episode's key or attribute of the first of these names that it has, or `None`."""
    values = (episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None) for name in names)
    return next((value for value in values if value is not None), None)


def _read_actions(given: Any, adapter: ActionAdapter) -> np.ndarray:
    parts = leaves(adapter.space)
    arrays = _arrays("actions", given, adapter.space, parts)
    lengths = {key: len(values) for key, values in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The parts of `actions` have different numbers of steps: {lengths}.")
    valid = {key: _valid_actions(_label("actions", key), values, parts[key]) for key, values in arrays.items()}
    tensors = {key: torch.tensor(values, device=adapter.device) for key, values in valid.items()}
    return adapter.encode(tensors).float().cpu().numpy()


def _valid_actions(label: str, values: np.ndarray, space: Any) -> np.ndarray:
    is_valid = np.isfinite(values) if isinstance(space, spaces.Box) else _is_option(values, space)
    if not is_valid.all():
        step = np.argwhere(~is_valid)[0, 0]
        raise ValueError(f"At step {step}, {label} is {values[step]}, which {space} does not allow.")
    if not isinstance(space, spaces.Box):
        return values.astype(np.int64)
    clipped = values.clip(space.low, space.high)
    if not np.allclose(clipped, values, rtol=1e-3):
        warn_user(f"Some of the episodes' {label} lie outside {space}, and are clipped to it.")
    _require_fit(label, clipped, np.dtype(np.float32))
    return clipped.astype(np.float32)


def _is_option(values: np.ndarray, space: Any) -> np.ndarray:
    if isinstance(space, spaces.MultiBinary):
        return (values == 0) | (values == 1)
    n_options = space.n if isinstance(space, spaces.Discrete) else space.nvec
    counted = values.astype(np.float64) - space.start
    return (counted >= 0) & (counted < n_options) & (counted == np.floor(counted))


def _read_masks(given: Any, actions: np.ndarray, adapter: ActionAdapter) -> np.ndarray:
    n_steps = len(actions)
    if _is_by_part(given, adapter.space):
        if unknown := unknown_paths(adapter.space, given):
            raise ValueError(f"`action_masks` has the parts {unknown}, but the action space has {list(adapter.parts)}.")
        parts = {
            key: _per_action(_label("action_masks", key), part, n_steps)
            for key, part in flatten(adapter.space, given).items()
            if part is not None
        }
        given = [{key: part[step] for key, part in parts.items()} for step in range(n_steps)]
    masks = check_masks(adapter, _per_action("`action_masks`", given, n_steps), n_steps, row_name="step")
    if not (is_legal := are_legal(adapter, actions, masks)).all():
        raise ValueError(
            f"The action at step {is_legal.argmin()} is one that its mask forbids. Record each mask before the step is taken."
        )
    return masks


def _per_action(label: str, steps: Any, n_actions: int) -> Any:
    """Return one entry for each action. Recordings often end with the final observation, on which nobody acted."""
    if len(steps) not in (n_actions, n_actions + 1):
        raise ValueError(f"{label} has {len(steps)} steps for {n_actions} actions. It needs as many, or one more.")
    return steps[:n_actions]


def _arrays(name: str, given: Any, space: spaces.Space, parts: Mapping[str, spaces.Space]) -> dict[str, np.ndarray]:
    """Return an array `[T, *shape]` for each of `parts`."""
    if hasattr(given, "unwrap"):  # `imitation` keeps a Dict's arrays in a class of its own.
        given = given.unwrap()
    if not isinstance(given, Collection) or isinstance(given, str) or getattr(given, "ndim", 1) == 0 or len(given) == 0:
        raise ValueError(f"`{name}` must hold one entry for each step, and at least one; got {given!r}.")
    by_path = _by_path(given, space)
    if missing := [key for key in parts if key not in by_path]:
        raise ValueError(f"`{name}` lacks {missing}. The model's space is {space}.")
    return {key: _array(_label(name, key), by_path[key], part) for key, part in parts.items()}


def _is_by_part(given: Any, space: spaces.Space) -> bool:
    """Return whether a Dict or Tuple was recorded part by part, as a dict or tuple of arrays, rather than step by step."""
    top_level = {path.partition("/")[0] for path in leaves(space)}
    return isinstance(given, Mapping) or (isinstance(given, tuple) and top_level == set(map(str, range(len(given)))))


def _by_path(given: Any, space: spaces.Space) -> dict[str, Any]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {"": given}
    if _is_by_part(given, space):
        return flatten(space, given)
    steps = [flatten(space, step) for step in given]
    return {key: [step[key] for step in steps] for key in steps[0] if all(key in step for step in steps)}


def _array(label: str, given: Any, space: Any) -> np.ndarray:
    if isinstance(space, PaddedList):
        return space.pad_each(given, label)
    try:
        values = given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
    except ValueError:
        raise ValueError(f"The steps of {label} differ in shape. Each must be {space.shape}.") from None
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{label} must be numbers, for {space}; got an array of {values.dtype}.")
    if values.ndim == 4 and is_image_space(space) and values.shape[1:] != space.shape:
        channels_first = values.transpose(0, 3, 1, 2)
        values = channels_first if channels_first.shape[1:] == space.shape else values
    if values.ndim in (1, 2) and values.size == len(values) and math.prod(space.shape) == 1:
        values = values.reshape(len(values), *space.shape)
    if values.shape[1:] != space.shape or values.ndim == 0 or len(values) == 0:
        raise ValueError(f"{label} has shape {values.shape}, but must be ({', '.join(['steps', *map(str, space.shape)])}).")
    return values


def _label(name: str, key: str) -> str:
    return f"`{name}[{key!r}]`" if key else f"`{name}`"
