"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of our extras, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'This needs `{error.name}`, from the `{extra}` extra. In a clone of sb3_recurrent, run: pip install ".[{extra}]"'
        ) from error
