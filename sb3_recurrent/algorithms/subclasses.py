"""Algorithm subclasses that were written for sb3-contrib, which has no `update` and no `learner`."""

import inspect
from typing import Any

from sb3_recurrent.checks import warn_user

_PACKAGE = __name__.partition(".")[0]
_RENAME = "Here `train` calls `update` to learn from each rollout, so give an unrelated method another name."


def check_learner(model: Any) -> None:
    """Raise an error if a script has given the name `learner` to something of its own."""
    if not hasattr(model.learner, "_ranks"):
        raise TypeError(
            f"`learner` is a {type(model.learner).__name__}, but training needs that attribute for its `Learner`. Keep yours "
            "under another name, and `del model.learner`."
        )


def run_update(model: Any) -> None:
    """Call `model.update`. A subclass's method of that name that needs arguments cannot be meant, and is passed over."""
    ours: Any = next(parent for parent in type(model).__mro__ if parent.__module__.startswith(f"{_PACKAGE}."))
    if "update" in vars(model) and callable(model.update):
        model.update()
    elif type(model).update is ours.update or not _can_be_called_bare(model.update):
        ours.update(model)
    else:
        _run_own_update(model)


def _run_own_update(model: Any) -> None:
    name, n_updates = type(model).__name__, model._n_updates
    if model._is_updating:
        raise TypeError(f"{name}.update calls `learn` or `train`, and so itself. {_RENAME}")
    model._is_updating = True
    try:
        model.update()
    finally:
        del model._is_updating
    if model._n_updates == n_updates and not model.rollout_buffer._tensors:
        warn_user(f"{name}.update took no minibatch from the rollout. {_RENAME}")


def _can_be_called_bare(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    return True
