"""Unpickling under `allow_code=True`, also of what was written under another Python, NumPy 1 or OpenAI Gym."""

import io
import pickle
import types
from typing import Any

from gymnasium import spaces

from sb3_recurrent.pickles.allow_list import SPACE_ARGUMENTS
from sb3_recurrent.pickles.classes import ZOO_SCHEDULE, ZooSchedule


class ForeignCode(Exception):
    """The pickle holds bytecode of another version of Python."""


class Unpickler(pickle.Unpickler):
    """Reads one pickle, and runs whatever code that asks for. It needs neither Gym nor rl-zoo.

    Args:
        same_python: Whether the pickle was written under this minor version of Python, as far as is known.
        copies_classes: Make a class that is stored by value anew. Otherwise cloudpickle rewrites the live one.
    """

    def __init__(self, pickled: bytes, same_python: bool = True, copies_classes: bool = False) -> None:
        super().__init__(io.BytesIO(pickled))
        self._same_python, self._copies_classes = same_python, copies_classes

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ZOO_SCHEDULE:
            return ZooSchedule
        if module.startswith("gym.spaces.") and name in SPACE_ARGUMENTS:
            return _gymnasium_space(name)
        if module == "gym.utils.seeding":
            return _Discarded
        if module.startswith("numpy.core."):
            module = module.replace("core", "_core", 1)
        found = super().find_class(module, name)
        if "cloudpickle" in module and name == "_builtin_type":
            return lambda kind: self._code if kind == "CodeType" else found(kind)
        if "cloudpickle" in module and name == "_make_skeleton_class" and self._copies_classes:
            return lambda *arguments: found(*arguments[:4], None, *arguments[5:])  # Without the id that it is tracked by.
        return found

    def _code(self, *fields: Any) -> types.CodeType:
        """Build a code object. Python would accept the bytecode of some other versions, and crash when it runs."""
        if not self._same_python:
            raise ForeignCode
        try:
            return types.CodeType(*fields)
        except TypeError:  # The fields are another version's, whatever the file says.
            raise ForeignCode from None


def _gymnasium_space(name: str) -> type:
    """Return a class that takes the pickled state of Gym's space of this name, and turns into Gymnasium's."""
    kind = getattr(spaces, name)

    def convert(space: Any, state: dict[str, Any]) -> None:
        space.__class__ = kind
        space.__init__(**SPACE_ARGUMENTS[name](state))

    return type(name, (kind,), {"__setstate__": convert})


class _Discarded:
    """Stands in for the random generator that a space of Gym's samples with."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass
