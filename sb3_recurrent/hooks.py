"""torch's hooks and wrappers, which it keeps in private attributes. Code that stands in for a call would skip them.

Where a version of torch lacks one of these names, anything may be hooked. The stand-ins then leave the work to torch.
"""

from importlib import import_module
from typing import Any

from torch import nn
from torch.optim import Optimizer

_EVERY_MODULE, _EVERY_OPTIMIZER = import_module(nn.Module.__module__), import_module(Optimizer.__module__)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)

BOOKKEEPING = vars(nn.Module()).keys() - {"training", *_HOOKS[:2]}
"""The attributes that every module has, less those that scripts assign to change what a call does."""
HAS_MEMBER_TABLES = {"_modules", "_parameters", "_buffers"} <= BOOKKEEPING
"""Whether a module keeps its members under the names that we know."""


def has_own_hooks(module: nn.Module) -> bool:
    """Return whether the module is known to have a hook."""
    return any(getattr(module, name, None) for name in _HOOKS)


def may_have_own_hooks(module: nn.Module) -> bool:
    return _may_hold_any(module, _HOOKS)


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(getattr(module, "_forward_pre_hooks", None))


def hook_tables(module: nn.Module) -> list[dict]:
    return [getattr(module, name, {}) for name in _HOOKS]


def global_hook_tables() -> list[dict]:
    return [getattr(_EVERY_MODULE, name, {}) for name in _GLOBAL_HOOKS]


def has_hooks(module: nn.Module) -> bool:
    """Return whether calling the module may run more than its class's `forward`: a hook, a global hook or a patch."""
    return "forward" in vars(module) or _may_hold_any(module, _HOOKS) or _may_hold_any(_EVERY_MODULE, _GLOBAL_HOOKS)


def was_changed_in_place(tensors: Any) -> bool:
    """Return whether torch may have written to a tensor since making it, or to one in a dict, which may be nested."""
    if isinstance(tensors, dict):
        return any(map(was_changed_in_place, tensors.values()))
    return getattr(tensors, "_version", 1) > 0


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Return whether `optimizer.step` may have hooks or is wrapped, as torch's learning-rate schedulers wrap it."""
    return (
        "step" in vars(optimizer)
        or _may_hold_any(optimizer, ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"))
        or _may_hold_any(_EVERY_OPTIMIZER, ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"))
    )


def _may_hold_any(owner: Any, tables: tuple[str, ...]) -> bool:
    for name in tables:  # noqa: SIM110  # This runs for each module in each update, and `any` takes twice as long.
        if getattr(owner, name, True):
            return True
    return False
