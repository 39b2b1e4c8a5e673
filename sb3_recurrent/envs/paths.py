"""Tuple and nested Dict spaces as flat Dicts, whose keys are paths such as `"0"` or `"robot/joints"`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gymnasium import spaces

_Path = tuple[str | int, ...]


def is_nested(space: spaces.Space) -> bool:
    """Return whether the space has more structure than SB3 can take, which is one level of Dict with text for keys."""
    if isinstance(space, spaces.Dict):
        return any(isinstance(part, spaces.Dict | spaces.Tuple) or not isinstance(key, str) for key, part in space.items())
    return isinstance(space, spaces.Tuple)


def leaves(space: spaces.Space) -> dict[str, spaces.Space]:
    """Return the space's simple parts, in its own order."""
    found = list(_walk(space))
    by_key = {_key(path): part for path, part in found}
    if len(by_key) < len(found):
        raise ValueError(f"Two parts of {space} have the same path once keys are joined by '/'. Rename one of them.")
    return by_key


def flatten(space: spaces.Space, value: Any) -> dict[str, Any]:
    """Return the parts of a value of `space`, under the keys of `leaves(space)`. Parts that it lacks are left out.

    Either of the two may be flat already.
    """
    parts = {}
    for path, _ in _walk(space):
        try:
            parts[_key(path)] = _follow(space, value, path)
        except (KeyError, IndexError, TypeError):
            if (part := _find(value, _key(path))) is not None:
                parts[_key(path)] = part
    return parts


def unknown_paths(space: spaces.Space, value: Any) -> list[str]:
    """Return the parts of `value`, other than `None`, that lie in none of the space's."""
    known = tuple(f"{key}/" for key in leaves(space))
    return [key for key, part in _by_key(value).items() if part is not None and not f"{key}/".startswith(known)]


def unflatten(space: spaces.Space, parts: Mapping[str, Any], path: _Path = ()) -> Any:
    """Rebuild a value of `space` from its parts: the inverse of `flatten`."""
    if isinstance(space, spaces.Dict):
        return {key: unflatten(part, parts, (*path, key)) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(unflatten(part, parts, (*path, index)) for index, part in enumerate(space))
    return parts[_key(path)]


def _walk(space: spaces.Space, path: _Path = ()) -> Iterator[tuple[_Path, spaces.Space]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for step, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _walk(part, (*path, step))
    else:
        yield path, space


def _follow(space: Any, value: Any, path: _Path) -> Any:
    for step in path:
        if isinstance(space, spaces.Tuple) and not isinstance(value, Mapping) and len(value) > len(space):
            raise ValueError(f"Got {len(value)} entries for {space}, which has {len(space)} parts. Give one for each part.")
        space, value = space[step], value[step]
    return value


def _find(value: Any, key: str) -> Any:
    """Return the part of a value under a path, going by its own dicts and tuples; or `None`."""
    for step, child in _children(value):
        if key == str(step):
            return child
        if key.startswith(f"{step}/") and (part := _find(child, key.removeprefix(f"{step}/"))) is not None:
            return part
    return None


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple) else ()


def _by_key(value: Any, path: _Path = ()) -> dict[str, Any]:
    """Return the parts of a value, going by its own dicts and tuples."""
    if not isinstance(value, Mapping | tuple):
        return {_key(path): value}
    return {key: part for step, child in _children(value) for key, part in _by_key(child, (*path, step)).items()}


def _key(path: _Path) -> str:
    return "/".join(map(str, path))
