"""Observations as SB3's `VecEnv`s can hold them: arrays of one size, in at most one level of Dict."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium import spaces

from sb3_recurrent.checks import count
from sb3_recurrent.envs.lists import PaddedList
from sb3_recurrent.envs.paths import flatten, is_nested, leaves

MAX_ENTITIES = 32


class Flattening(NamedTuple):
    """A model's two arguments that say how its environments' observations are made flat."""

    ignore_keys: Any = ()
    max_entities: int = MAX_ENTITIES

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Flattening":
        """Return it from a model's arguments or attributes."""
        given = {name: settings[name] for name in cls._fields if name in settings}
        keys, max_entities = cls(**given)
        return cls(checked_keys("ignore_keys", keys), count("max_entities", max_entities))

    def ignores(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{key}/") for key in self.ignore_keys)

    def space(self, space: spaces.Space) -> spaces.Space:
        """Return the flat space. It is `space` itself if that needs no change."""
        given = leaves(space)
        parts = {path: self._padded(part) for path, part in given.items() if not self.ignores(path)}
        if given and not parts:
            raise ValueError(f"`ignore_keys={self.ignore_keys}` names every part of the observation. Leave at least one.")
        if not is_nested(space) and all(parts.get(path) is part for path, part in given.items()):
            return space
        if not isinstance(space, spaces.Dict | spaces.Tuple):
            return parts[""]
        # A plain dict's keys are sorted. A space that is flat already keeps its order.
        return spaces.Dict(parts if is_nested(space) else list(parts.items()))

    def wrap(self, env: gym.Env) -> gym.Env:
        """Return the environment with flat observations. Name a part that SB3's `VecEnv` would only trip over."""
        space = self.space(env.observation_space)
        for path, part in leaves(space).items():
            if part.shape is None:
                raise unreadable(path, part)
        return env if space is env.observation_space else FlattenNestedObservation(env, *self)

    def _padded(self, part: spaces.Space) -> spaces.Space:
        return PaddedList(part.feature_space, part.stack, self.max_entities) if isinstance(part, spaces.Sequence) else part


def checked_keys(name: str, keys: Any) -> list[str]:
    """Return one key or several, or `None`, as a list of paths."""
    if isinstance(keys, str | int):
        return [str(keys)]
    if keys is not None and not isinstance(keys, Iterable):
        raise TypeError(f"`{name}` must be a list of the observation's keys, got {keys!r}.")
    return list(map(str, keys or ()))


def unreadable(key: str, space: spaces.Space) -> TypeError:
    supported = "Box, Discrete, MultiDiscrete, MultiBinary, Sequence, Dict or Tuple"
    if not key:
        return TypeError(f"Observations of {space} are not supported. Use {supported}.")
    return TypeError(
        f"The observation's part {key!r} is a {type(space).__name__}, which is not supported. Leave it out with the model's "
        f"argument `ignore_keys=[{key!r}]` (in the command, `--hyperparams ignore_keys:{key}`), or give it as {supported}."
    )


def lists_in(space: spaces.Space) -> dict[str, PaddedList]:
    """Return a flat space's lists, by key."""
    return {key: part for key, part in leaves(space).items() if isinstance(part, PaddedList)}


def with_max_entities(space: spaces.Space, max_entities: int) -> spaces.Space:
    """Return a flat space with another number of places in each list."""
    resized = {key: part.resized(max_entities) for key, part in lists_in(space).items()}
    if not resized:
        return space
    return spaces.Dict(list((leaves(space) | resized).items())) if isinstance(space, spaces.Dict) else resized[""]


class FlattenNestedObservation(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Turn Tuple and nested Dict observations into a flat Dict, and pad lists. Other observations pass unchanged.

    The algorithms apply it to a single environment themselves. SB3's `make_vec_env` needs it as `wrapper_class`.

    Args:
        ignore_keys: The parts to leave out.
        max_entities: The most things that a `Sequence` may list.
    """

    def __init__(self, env: gym.Env, ignore_keys: Iterable[str] = (), max_entities: int = MAX_ENTITIES) -> None:
        flattening = Flattening.of({"ignore_keys": ignore_keys, "max_entities": max_entities})
        gym.utils.RecordConstructorArgs.__init__(self, **flattening._asdict())
        gym.ObservationWrapper.__init__(self, env)
        self.observation_space = flattening.space(env.observation_space)
        self._is_needed = self.observation_space is not env.observation_space
        self.ignored_paths = list(filter(flattening.ignores, leaves(env.observation_space)))

    def observation(self, observation: Any) -> Any:
        if not self._is_needed:
            return observation
        space: Any = self.observation_space
        if isinstance(space, PaddedList):
            return space.pad(observation)
        parts = flatten(self.env.observation_space, observation)
        return {
            key: part.pad(parts[key], f"observation[{key!r}]") if isinstance(part, PaddedList) else parts[key]
            for key, part in space.items()
            if key in parts
        }
