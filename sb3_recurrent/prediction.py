"""Checking the states, flags and masks that users pass to `predict`."""

import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

from sb3_recurrent.checks import warn_user
from sb3_recurrent.memory import State
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.masks import check_masks

_LOOP_EXAMPLE = """
    state, episode_start = None, True
    while ...:
        action, state = model.predict(obs, state, episode_start)
        obs, reward, episode_start, info = vec_env.step(action)"""

OUTPUT_NOT_FINITE = "The policy's output is not finite: either its state holds NaN (pass None) or its weights do."
_MASKS_REQUIRED = (
    "This model was trained with action masks, and without them it would play illegal actions. Pass them: "
    "`model.predict(obs, state, episode_start, action_masks=env.action_masks())`. To evaluate, use "
    "`from sb3_recurrent import evaluate_policy, EvalCallback`, which carry the masks."
)


def count_envs(batch: Any) -> int:
    return len(next(iter(batch.values())) if isinstance(batch, dict) else batch)


def check_state(state: Any, initial: State) -> State:
    """Return a user's state as tensors like those of `initial`."""
    expected = [tuple(part.shape) for part in initial]
    has_parts = isinstance(state, tuple | list | np.ndarray)
    if not (has_parts and all(isinstance(part, np.ndarray | torch.Tensor) for part in state)):
        raise TypeError(f"`state` must be None or the tuple that `predict` returned:{_LOOP_EXAMPLE}")
    if (shapes := [tuple(part.shape) for part in state]) != expected:
        raise ValueError(
            f"`state` has the shapes {shapes}, but observations of {expected[0][1]} environment(s) need {expected}, with the "
            "environments on axis 1. Pass the state that this model returned for the same environments, or None."
        )
    return tuple(
        (part if isinstance(part, torch.Tensor) else torch.from_numpy(np.array(part))).to(like)
        for part, like in zip(state, initial, strict=True)
    )


def check_episode_start(episode_start: Any, n_envs: int) -> np.ndarray:
    """Return `[E]` truth values. A single one counts for all environments."""
    if episode_start is None:
        return np.zeros(n_envs, dtype=bool)
    starts = np.asarray(episode_start.cpu() if isinstance(episode_start, torch.Tensor) else episode_start).ravel()
    if starts.dtype.kind not in "biuf" or len(starts) not in (1, n_envs):
        raise ValueError(
            f"`episode_start` must be one truth value, or one for each of {n_envs} environment(s); got {episode_start!r}."
        )
    return starts.astype(bool).repeat(n_envs // len(starts))


def check_action_masks(masks: Any, adapter: ActionAdapter, required: bool, n_envs: int, is_batch: bool) -> np.ndarray | None:
    """Return a user's masks as `[E, options]`. They are required of a policy that was trained with masks."""
    if masks is None:
        if required:
            raise ValueError(_MASKS_REQUIRED)
        return None
    is_one = not is_batch or isinstance(masks, dict) or (n_envs == 1 and len(masks) != 1)
    return check_masks(adapter, [masks] if is_one else masks, n_envs)


class DroppedStateWatch:
    """Warns once about a loop that throws the state away.

    Several calls in a row without a state are no proof, as each might start another environment. But then the states
    that they returned would still be held somewhere.
    """

    _PATIENCE = 5

    def __init__(self) -> None:
        self._returned: deque[weakref.ref[np.ndarray]] = deque(maxlen=self._PATIENCE)
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def note(self, lacked_state: bool, returned: np.ndarray) -> None:
        if not lacked_state or self._has_warned:
            self._returned.clear()
            return
        self._returned.append(weakref.ref(returned))
        if len(self._returned) == self._PATIENCE and self._returned[0]() is None:
            self._has_warned = True
            warn_user(
                "`predict` keeps being called without `state`, so the agent acts without its memory. Pass the state back:"
                f"{_LOOP_EXAMPLE}\nIf each call does start a new episode, say so with `episode_start=True`."
            )
