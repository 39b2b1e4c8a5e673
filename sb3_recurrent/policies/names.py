"""The two names of an LSTM's weight: ours, `actor_memory.rnn.*`, and sb3-contrib's, `lstm_actor.*`."""

import codecs
import copy
from collections import OrderedDict
from collections.abc import Iterable, Iterator, KeysView
from contextlib import suppress
from typing import Any

_PREFIXES = {"actor_memory.rnn": "lstm_actor", "critic_memory.rnn": "lstm_critic"}


def our_name(name: str) -> str:
    """Return our name for a weight of sb3-contrib's policy. Other names pass unchanged."""
    for ours, theirs in _PREFIXES.items():
        if str.startswith(name, f"{theirs}."):  # A `TwoNames` is ours already, though it answers to both.
            return ours + name.removeprefix(theirs)
    return name


def contrib_name(name: str) -> str:
    """Return sb3-contrib's name for a weight or module of our policy. Other names pass unchanged."""
    for ours, theirs in _PREFIXES.items():
        if name == ours or name.startswith(f"{ours}."):
            return theirs + name.removeprefix(ours)
    return name


class TwoNames(str):
    """Our name, which also matches what sb3-contrib's would: `"lstm_actor" in name` is true.

    A parameter can be listed only once, or optimizers would step it twice; and programs rely on the text being ours.
    """

    other: str

    def __new__(cls, name: str, other: str) -> "TwoNames":
        self = super().__new__(cls, name)
        self.other = other
        return self

    def __contains__(self, part: Any) -> bool:
        return super().__contains__(part) or part in self.other

    def __eq__(self, text: object) -> bool:
        return text in (str(self), self.other)

    def __ne__(self, text: object) -> bool:
        return not self == text

    __hash__ = str.__hash__

    def startswith(self, *args: Any) -> bool:
        return super().startswith(*args) or self.other.startswith(*args)

    def endswith(self, *args: Any) -> bool:
        return super().endswith(*args) or self.other.endswith(*args)

    def replace(self, old: str, *args: Any) -> str:
        return (str(self) if old in str(self) or old not in self.other else self.other).replace(old, *args)

    def removeprefix(self, prefix: str) -> str:
        return (self.other if self.other.startswith(prefix) and prefix else str(self)).removeprefix(prefix)

    def lower(self) -> "TwoNames":
        return TwoNames(super().lower(), self.other.lower())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickled as plain text. `codecs.encode` is the one maker of text that `torch.load` allows by default; `str` is not.
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


def with_two_names(members: Iterable[tuple[str, Any]], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Pass on named parameters or modules, the LSTMs' under names that match both spellings."""
    prefix = f"{prefix}." if prefix else ""
    for name, member in members:
        is_lstm = "_memory.rnn" in name
        yield (TwoNames(name, prefix + contrib_name(name.removeprefix(prefix))) if is_lstm else name), member


class StateDict(OrderedDict):
    """A state dict that also finds an LSTM's weight by sb3-contrib's key.

    Each weight is listed once, so a loop over the values changes it once. It is pickled as a plain `OrderedDict`.
    """

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "StateDict":
        state_dict = cls(with_two_names(plain.items()))
        vars(state_dict).update(getattr(plain, "__dict__", {}))  # torch keeps its modules' versions there.
        return state_dict

    def _listed(self, key: Any) -> Any:
        return our_name(key) if isinstance(key, str) and super().__contains__(our_name(key)) else key

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._listed(key))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._listed(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(self._listed(key), value)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(self._listed(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._listed(key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(self._listed(key), *default)

    def keys(self) -> Any:
        return _Keys(self)

    def _plain(self) -> OrderedDict:
        plain = OrderedDict((str(key), value) for key, value in self.items())
        vars(plain).update(vars(self))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce__()

    def __copy__(self) -> "StateDict":
        return StateDict.of(self._plain())

    def __deepcopy__(self, memo: dict[int, Any]) -> "StateDict":
        return StateDict.of(copy.deepcopy(self._plain(), memo))


# So that `torch.func` and `tree_map` go through it as through any dict. torch may rename its private module.
with suppress(ImportError):
    from torch.utils._pytree import register_pytree_node

    register_pytree_node(
        StateDict,
        lambda given: (list(given.values()), list(given)),
        lambda values, keys: StateDict(zip(keys, values, strict=True)),
    )


class _Keys(KeysView):
    """Unlike a dict's own view of its keys, this asks the dict's `__contains__`."""

    def __reversed__(self) -> Iterator[Any]:
        return reversed(list(self))

    def __repr__(self) -> str:
        return f"odict_keys({list(self)})"


def under_our_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Return the weights under our names, in the given order. Of two entries for one weight, the later counts."""
    return {our_name(str(key)): weight for key, weight in given.items()}
