"""What a model does differently for a policy, or an algorithm subclass, that was written for sb3-contrib."""

import inspect
from collections.abc import Sequence
from typing import Any

from sb3_recurrent.checks import warn_user
from sb3_recurrent.contrib.adapter import HOW_TO_PORT
from sb3_recurrent.memory import Memory

_PACKAGE = __name__.partition(".")[0]
_RENAME = "Here `train` calls `update` to learn from each rollout, so give an unrelated method another name."


# A policy with its own `forward`, `evaluate_actions` or the like.


def refuse_bypassing_settings(model: Any) -> None:
    """Raise an error for a setting whose code would not go through the policy's own methods."""
    settings = [f"`{name}`" for name in ("normalize_value", "refresh_states") if getattr(model, name)]
    settings += [f"`{name}`" for name in ("previous_action", "predict_reward") if model.policy_kwargs.get(name)]
    settings += ["TRPO"] if model._algorithm_name() == "RecurrentTRPO" else []
    if settings:
        model.policy.refuse_bypass(settings[0])


def slowness_notice(policy: Any) -> str | None:
    """Return what to tell the user about a policy that trains through its own methods."""
    names = policy.own_contrib_methods()
    if not names:
        return None
    return (
        f"{type(policy).__name__} has its own or sb3-contrib's `{names[0]}`, so it trains through its methods on padded "
        f"batches, which is slower. To get the speed back: {HOW_TO_PORT}"
    )


def stored_memories(policy: Any) -> list[Memory]:
    """Return the memories whose states the buffer keeps. A policy's own methods may use the critic's state for anything."""
    memories = policy.memories
    return [memories[0], memories[-1]] if policy.own_contrib_methods() else memories


def keeps_states(policy: Any, memories: Sequence[Memory]) -> bool:
    """Return whether the buffer should keep the states from before each reset, for a policy that resets them itself.

    A memory that stores only part of each state cannot restore one from before a reset.
    """
    return bool(policy.own_contrib_methods()) and all(type(memory).record is Memory.record for memory in memories)


# An algorithm subclass. sb3-contrib has no `learner` and no `update`, so it may use those names for something else.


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
