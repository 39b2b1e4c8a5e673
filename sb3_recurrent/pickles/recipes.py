"""A pickle as a recipe: a tree of the names and calls that it asks for, none of which is looked up or made.

Python's own unpickler is not used even with a restricted `find_class`. It lets a pickle call any class that it is handed,
with any arguments, and set that class's attributes.
"""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from sb3_recurrent.pickles.limits import Budget


@dataclass(frozen=True)
class Name:
    """A class or function, as the pickle names it."""

    module: str
    name: str


@dataclass(eq=False)
class Call:
    """An object, as the call that would make it and what would then be put into it. Dicts and sets are calls too."""

    maker: Any
    arguments: tuple[Any, ...] = ()
    items: list[Any] = field(default_factory=list)
    """What is appended. For a mapping, keys and values in turn."""
    state: Any = None

    def fields(self) -> dict[str, Any]:
        """Return a mapping's values by their keys, as far as those are text."""
        pairs = zip(self.items[::2], self.items[1::2], strict=True)
        return {key: value for key, value in pairs if isinstance(key, str)}


STORAGE = Name("torch", "persistent storage")
"""Makes what torch keeps outside the pickle: the numbers of a tensor."""

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


def read_recipe(stream: IO[bytes], budget: Budget) -> Any:
    """Return the recipe of the stream's next pickle. Numbers, text, bytes, lists and tuples stand for themselves."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(stream):
        budget.spend(1)
        if opcode.name in ("PROTO", "FRAME", "STOP", "READONLY_BUFFER"):
            continue
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name in ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif opcode.name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        else:
            start = _first_operand(opcode, len(stack), marks)
            stack[start:] = _results(opcode.name, argument, stack[start:])
    return stack.pop()


def _first_operand(opcode: pickletools.OpcodeInfo, height: int, marks: list[int]) -> int:
    if pickletools.markobject in opcode.stack_before:
        return marks.pop() - opcode.stack_before.index(pickletools.markobject)
    return height - len(opcode.stack_before)


def _results(instruction: str, argument: Any, operands: list[Any]) -> list[Any]:
    """Return what an instruction leaves on the stack in place of its operands."""
    if instruction in _LITERALS:
        return [argument]
    if instruction in _CONSTANTS:
        return [_CONSTANTS[instruction]]
    match instruction, operands:
        case "POP" | "POP_MARK", _:
            return []
        case "EMPTY_LIST" | "LIST", _:
            return [operands]
        case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
            return [tuple(operands)]
        case "EMPTY_DICT" | "DICT", _:
            return [Call(Name("builtins", "dict"), items=operands)]
        case "EMPTY_SET", _:
            return [Call(Name("builtins", "set"))]
        case "FROZENSET", _:
            return [Call(Name("builtins", "frozenset"), (operands,))]
        case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS", [list() | Call() as target, *items]:
            (target.items if isinstance(target, Call) else target).extend(items)
            return [target]
        case "GLOBAL", _:
            return [_name(*argument.split(" ", 1))]
        case "STACK_GLOBAL", [str(module), str(name)]:
            return [_name(module, name)]
        case "REDUCE", [Name("cloudpickle", "_function_setstate" | "_class_setstate"), (Call() as target, state)]:
            target.state = state
            return [target]
        case "REDUCE" | "NEWOBJ", [maker, tuple(arguments)]:
            return [Call(maker, arguments)]
        case "NEWOBJ_EX", [maker, tuple(arguments), keywords]:
            return [Call(maker, (*arguments, keywords))]
        case "BUILD", [Call() as target, state]:
            target.state = state
            return [target]
        case "BINPERSID", [tuple(key)]:
            return [Call(STORAGE, key)]
    raise ValueError(f"the pickle has an unusable instruction, {instruction}")


def _name(module: str, name: str) -> Name:
    """Return one spelling for the names that differ between pickle's protocols and the libraries' releases."""
    package = module.partition(".")[0]
    if package in ("numpy", "cloudpickle"):
        return Name(package, name)
    return Name("builtins" if module == "__builtin__" else module, name)
