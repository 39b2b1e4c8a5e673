"""Building the value that a pickle's recipe describes, from the parts that are allowed and no others."""

import codecs
import datetime
import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_recurrent.pickles.classes import ZooSchedule, check_kinds, find_part, find_record
from sb3_recurrent.pickles.limits import MAX_DEPTH, Budget, NeedsCode, too_deep
from sb3_recurrent.pickles.recipes import STORAGE, Call, Name, read_recipe

# For each space, the constructor's arguments from the pickled attributes, Gym's too. A list keeps the order of a Dict's keys.
SPACE_ARGUMENTS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "Box": lambda old: {"low": old["low"], "high": old["high"], "shape": old["low"].shape, "dtype": old["dtype"]},
    "Discrete": lambda old: {"n": old["n"], "start": old.get("start", 0)} | _unusual_dtype(old),
    "MultiDiscrete": lambda old: {"nvec": old["nvec"], "dtype": old["dtype"], "start": old.get("start")},
    "MultiBinary": lambda old: {"n": old["n"]},
    "Dict": lambda old: {"spaces": list(old["spaces"].items())},
    "Tuple": lambda old: {"spaces": old["spaces"]},
}
_FACTORIES: dict[str, Any] = {"int": int, "float": float, "list": list, "dict": dict, "set": set}
_TORCH_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid")
_INITIALIZERS = [name for name in vars(torch.nn.init) if name.endswith("_") and not name.startswith("_")]
_STORAGE_DTYPES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool", "Byte": "uint8"},
    **{"Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}
_HOMES_OF_OLD_SCHEDULES = ("stable_baselines3.common.utils", "rl_zoo3.utils", "utils.utils")


def read_pickle(pickled: bytes, budget: Budget | None = None, read_storage: Callable[[str], bytes] | None = None) -> Any:
    """Return a pickle's value without running any code from it. Raise `NeedsCode` for a part that is not allowed.

    Args:
        budget: What is left of the limits, if the file holds several pickles.
        read_storage: For a file of `torch.save`, returns the bytes of a tensor by their key.
    """
    budget = budget or Budget()
    return _Builder(budget, read_storage).build(read_recipe(io.BytesIO(pickled), budget))


class _Builder:
    def __init__(self, budget: Budget, read_storage: Callable[[str], bytes] | None) -> None:
        self._budget, self._read_storage, self._depth = budget, read_storage, 0
        self._built: dict[int, tuple[Any, Any, int]] = {}
        """By a recipe's id: the recipe, its value and its cost. What the pickle shares stays shared, and is paid each time."""
        self._storages: dict[tuple[str, torch.dtype], torch.Tensor] = {}

    def build(self, recipe: Any) -> Any:
        if not isinstance(recipe, list | tuple | Name | Call):
            self._budget.spend(1)
            return recipe
        if id(recipe) in self._built:
            _, value, cost = self._built[id(recipe)]
            self._budget.spend(cost)
            return value
        if self._depth == MAX_DEPTH:
            raise too_deep("a pickle")
        spent_before = self._budget.spent
        self._budget.spend(1)
        self._depth += 1
        value = self._new(recipe)
        self._depth -= 1
        self._built[id(recipe)] = recipe, value, self._budget.spent - spent_before
        return value

    def _new(self, recipe: Any) -> Any:
        """Return a recipe's value. This is the allow-list, together with the kinds of class in `classes.py`."""
        build = self.build
        match recipe:
            case Name("torch", name) if name in _TORCH_DTYPES:
                return _TORCH_DTYPES[name]
            case Name("numpy", name) if name in np.sctypeDict:
                return np.sctypeDict[name]
            case Name("torch.nn.functional" | "torch._C._nn", name) if name in _ACTIVATIONS:
                return getattr(torch.nn.functional, name)
            case Name("torch.nn.init", name) if name in _INITIALIZERS:
                return getattr(torch.nn.init, name)
            case Call(Name("builtins", "getattr"), (Name(_, "_VariableFunctionsClass"), name)) if name in _ACTIVATIONS:
                return getattr(torch, name)
            case Name() | Call(Name("pkgutil", "resolve_name") | Name("_operator", "getitem")):
                return find_part(recipe)
            case Call(Name("cloudpickle", "_make_skeleton_class")):
                return find_part(recipe)
            case list() | tuple():
                return type(recipe)(map(build, recipe))

            case Call(Name("builtins", "dict")):
                return self._mapping(recipe)
            case Call(Name("collections", "OrderedDict"), ()):
                return OrderedDict(self._mapping(recipe))
            case Call(Name("builtins", "set" | "frozenset" as name), () | (list(),)):
                members = build(recipe.arguments[0] if recipe.arguments else recipe.items)
                return set(members) if name == "set" else frozenset(members)
            case Call(Name("collections", "deque"), () | ((), int())):
                return deque(build(recipe.items), *recipe.arguments[1:])
            case Call(Name("collections", "defaultdict"), (Name("builtins", factory),)) if factory in _FACTORIES:
                return defaultdict(_FACTORIES[factory], self._mapping(recipe))
            case Call(Name("collections", "Counter"), (Call() as counts,)):
                return Counter(self._mapping(counts))
            case Call(Name("builtins", "bytes"), ()):
                return b""
            case Call(Name("_codecs", "encode"), (str(text), "latin1" | "rot13" as encoding)):  # Bytes, and an LSTM's names.
                self._budget.spend_bytes(len(text))
                return codecs.encode(text, encoding)
            case Call(Name("builtins", "slice"), (_, _, _)):
                return slice(*build(recipe.arguments))
            case Call(Name("builtins", "range" | "xrange"), (int(), int(), int())):
                numbers = range(*recipe.arguments)
                self._budget.spend(len(numbers))
                return numbers
            case Call(Name("builtins", "complex"), (float(), float())):
                return complex(*recipe.arguments)
            case Call(Name("datetime", "date" | "datetime" | "time" | "timedelta" | "timezone" as name)):
                return getattr(datetime, name)(*build(recipe.arguments))
            case Call(Name("pathlib" | "pathlib._local", "PosixPath" | "WindowsPath" | "Path"), parts):
                return Path(*build(parts))

            case Call(Name("numpy", "__generator_ctor"), (Call(_, (Name("numpy", "PCG64"),), state=(state, _)),)):
                generator = np.random.default_rng()
                generator.bit_generator.state = build(state)
                return generator
            case Call(Name("numpy", "__randomstate_ctor")):
                return _random_state(build(recipe.state))
            case Call(Name("numpy", "dtype"), (str(code), *_)):
                return _dtype(code, byte_order=recipe.state[1])
            case Call(Name("numpy", "scalar"), (dtype, content)):
                return self._array(content, dtype, (), "C")[()]
            case Call(Name("numpy", "_frombuffer"), (content, dtype, shape, "C" | "F" as order)):
                return self._array(content, dtype, shape, order)
            case Call(Name("numpy", "_reconstruct"), (Name("numpy", "ndarray"), *_)):
                _, shape, dtype, is_fortran, content = recipe.state
                return self._array(content, dtype, shape, "F" if is_fortran else "C")

            case Call(Name("torch", "device"), (str(), *_)):
                return torch.device(*build(recipe.arguments))
            case Call(Name("torch", "Size"), (sizes,)):
                return torch.Size(build(sizes))
            case Call(Name("torch._utils", "_rebuild_tensor_v2"), (storage, offset, shape, strides, bool(requires_grad), *_)):
                tensor = self._storage(storage).as_strided(build(shape), build(strides), build(offset))
                self._budget.spend_bytes(max(tensor.nbytes - tensor.untyped_storage().nbytes(), 0))  # A stride may be 0.
                return tensor.requires_grad_(requires_grad)
            case Call(Name("torch._utils", "_rebuild_parameter"), (tensor, bool(requires_grad), _)):
                return torch.nn.Parameter(build(tensor), requires_grad)

            case Call(Name("cloudpickle", "_make_function") | Call(_, ("LambdaType" | "FunctionType",))):
                return _rebuilt_schedule(recipe, build)
            case Call(Name("builtins", "getattr"), (_, "_dummy_schedule")):  # In the file of a policy.
                return ConstantSchedule(0.0)
            case Call(Name("functools", "partial"), state=(Name("_operator", "mul"), (float(initial_value),), _, _)):
                return ZooSchedule(initial_value)
            case Call(Name("functools", "partial"), state=(kind, arguments, keywords, _)):
                return _partial(find_part(kind), build(arguments), build(keywords))

            case Call(Name(module, name)) if (
                module.startswith(("gym.spaces.", "gymnasium.spaces.")) and name in SPACE_ARGUMENTS
            ):
                return getattr(spaces, name)(**SPACE_ARGUMENTS[name](self._space_state(recipe)))
        return self._record(recipe)

    def _mapping(self, recipe: Call) -> dict[Any, Any]:
        items = [self.build(item) for item in recipe.items]
        mapping = dict(zip(items[::2], items[1::2], strict=True))
        check_kinds(mapping)
        return mapping

    def _array(self, content: Any, dtype: Any, shape: Any, order: Any) -> np.ndarray:
        content, dtype, shape = self.build(content), self.build(dtype), self.build(shape)
        if dtype.hasobject:
            return np.fromiter(content, object).reshape(shape)
        self._budget.spend_bytes(len(content))
        return np.frombuffer(content, dtype).reshape(shape, order=order).copy(order)

    def _storage(self, recipe: Call) -> torch.Tensor:
        """Return the numbers that a tensor is a view of."""
        if recipe.maker == STORAGE and self._read_storage is not None:
            key, dtype = _key_and_dtype(recipe)
            if (key, dtype) not in self._storages:
                self._storages[key, dtype] = self._numbers(self._read_storage(key), dtype)
            return self._storages[key, dtype]
        if recipe.maker != Name("torch.storage", "_load_from_bytes"):
            raise NeedsCode("a tensor of an unusual kind")
        # A tensor in an ordinary pickle has torch's old format: five pickles, eight bytes of length, and the numbers.
        stream = io.BytesIO(self.build(recipe.arguments[0]))
        _, _, _, storage, _ = (read_recipe(stream, self._budget) for _ in range(5))
        return self._numbers(stream.read()[8:], _key_and_dtype(storage)[1])

    def _numbers(self, content: bytes, dtype: torch.dtype) -> torch.Tensor:
        self._budget.spend_bytes(len(content))
        return torch.frombuffer(bytearray(content), dtype=dtype).clone() if content else torch.empty(0, dtype=dtype)

    def _space_state(self, recipe: Call) -> dict[str, Any]:
        """Return a space's attributes, without the random generator that it samples with."""
        fields = recipe.state.fields()
        return {name: None if name.endswith("np_random") else self.build(value) for name, value in fields.items()}

    def _record(self, recipe: Call) -> Any:
        """Return an object that is given its attributes without a call of its class."""
        kind: Any = find_record(recipe.maker)
        if issubclass(kind, Enum):
            (value,) = self.build(recipe.arguments)
            return next(member for member in kind if member.value == value)
        if issubclass(kind, tuple):
            return tuple.__new__(kind, self.build(recipe.arguments))
        restorer = getattr(kind, "__setstate__", None)
        # By its class, since exporting or compiling a network replaces the method of `nn.Module`.
        owner = next((parent for parent in kind.__mro__ if "__setstate__" in vars(parent)), None)
        is_restorer_known = owner is None or owner.__module__.startswith(("torch.nn.", "stable_baselines3.", "gymnasium."))
        if recipe.arguments or recipe.items or not isinstance(recipe.state, Call | None) or not is_restorer_known:
            raise NeedsCode(f"a `{kind.__name__}`, which restores itself in its own way")
        record = kind.__new__(kind)
        if recipe.state is not None:
            state = self._space_state(recipe) if issubclass(kind, spaces.Space) else self.build(recipe.state)
            vars(record).update(state) if restorer is None else restorer(record, state)
        return record


def _partial(kind: type, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> partial:
    """Return a class with fixed arguments. Only torch's own may get text, which another class might take for a path."""
    allowed = int | float | str | None if kind.__module__.startswith("torch.") else int | float | None
    groups = [given if isinstance(given, tuple | list) else [given] for given in (*arguments, *keywords.values())]
    if not all(isinstance(value, allowed) for group in groups for value in group):
        raise NeedsCode(f"a `partial` that gives `{kind.__name__}` more than numbers")
    return partial(kind, *arguments, **keywords)


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    if not 0 <= state["state"]["pos"] <= 624:  # NumPy would read past its table of that many numbers.
        raise ValueError("a `RandomState` has an impossible position")
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


def _key_and_dtype(storage: Call) -> tuple[str, torch.dtype]:
    match storage.arguments:
        case _, Name("torch", name), str(key), *_ if name.removesuffix("Storage") in _STORAGE_DTYPES:
            return key, _TORCH_DTYPES[_STORAGE_DTYPES[name.removesuffix("Storage")]]
    raise NeedsCode("a tensor of an unusual type")


def _dtype(code: str, byte_order: str) -> np.dtype:
    """Return a simple type. NumPy's own `__setstate__` would let a pickle pass off bytes as pointers to objects."""
    dtype = np.dtype(code)
    if dtype.kind not in "biufcUSO":
        raise NeedsCode(f"an array of the type {dtype}")
    return dtype.newbyteorder(">") if byte_order == ">" else dtype


def _unusual_dtype(state: dict[str, Any]) -> dict[str, Any]:
    """Return a `Discrete`'s type as an argument, only if it needs one: early Gymnasium has no such argument."""
    return {} if state["dtype"] == np.int64 else {"dtype": state["dtype"]}


def _rebuilt_schedule(function: Call, build: Callable[[Any], Any]) -> Any:
    """Rebuild a schedule that SB3 or rl-zoo once pickled as a function, from its name and closure and not its bytecode."""
    slots = function.state[1].fields()
    maker = slots["__qualname__"].partition(".")[0]
    if slots["__module__"] in _HOMES_OF_OLD_SCHEDULES and slots["__closure__"]:
        *_, free_variables, _ = function.arguments[0].arguments
        contents = [build(cell.arguments[0]) for cell in slots["__closure__"]]
        closure = dict(zip(build(free_variables), contents, strict=True))
        if maker == "get_schedule_fn":
            return FloatSchedule(closure["value_schedule"])
        if maker == "constant_fn":
            return ConstantSchedule(closure["val"])
        if maker == "get_linear_fn":
            return LinearSchedule(**closure)
        if maker == "linear_schedule" and len(contents) == 1:
            return LinearSchedule(contents[0], 0.0, 1.0)
    raise NeedsCode(f"the function `{slots['__qualname__']}`")
