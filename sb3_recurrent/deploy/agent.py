"""A trained model that holds its own state."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_recurrent.deploy.models import Normalization, Statistics, policy_of
from sb3_recurrent.fast.prediction import fastest_predict
from sb3_recurrent.memory.base import reset_where


class Agent:
    """Acts in one environment or a batch of them, and carries the memory from each step to the next.

    Args:
        model: A trained model. Several agents can share one.
        vec_normalize: A `VecNormalize` or its saved file, in place of the statistics that the model was trained under. `act`
            takes raw observations, unless this is `False`.
        allow_code: Let that file run code.
    """

    def __init__(self, model: BaseAlgorithm, vec_normalize: Statistics = None, *, allow_code: bool = False) -> None:
        self._policy = policy_of(model)
        self._normalization = Normalization(model, vec_normalize, allow_code)
        self._followed: Any = model if vec_normalize is None else None
        """The model whose statistics are in use. They change with its weights, in `learn` and `set_parameters`."""
        self._timesteps, self._kept = _progress(self._followed)
        self._state: tuple[np.ndarray, ...] | None = None

    @property
    def state(self) -> tuple[np.ndarray, ...] | None:
        """The memory as `predict` takes it, with the environments on axis 1. `None` before the first step."""
        return self._state

    def act(self, obs: Any, deterministic: bool = True, *, episode_start: Any = None, action_masks: Any = None) -> Any:
        """Return the action for one observation, or the actions for a batch.

        `episode_start` is `predict`'s: it clears the memory where it is true, unless the model has `reset_memory=False`.
        """
        timesteps, kept = _progress(self._followed)
        if timesteps != self._timesteps or kept is not self._kept:
            self._normalization, self._timesteps, self._kept = Normalization(self._followed, None), timesteps, kept
        if self._normalization.moments:
            obs = self._normalized(obs)
        starts = True if self._state is None else episode_start  # Otherwise `predict` would suspect a dropped state.
        masks = {} if action_masks is None else {"action_masks": action_masks}  # A policy's own `predict` may take none.
        action, self._state = fastest_predict(self._policy)(obs, self._state, starts, deterministic, **masks)
        return action

    def reset(self, envs: Any = None) -> None:
        """Clear the memory of some environments: an index, several, or one truth value for each, such as `dones`.

        Without an argument it clears all, and the next batch may be of another size.
        """
        if envs is None or self._state is None:
            self._state = None
            return
        chosen = _as_truth_values(envs, n_envs=self._state[0].shape[1])
        if chosen.any():
            initial = tuple(part.cpu() for part in self._policy.initial_states(1).pi)
            state = reset_where(torch.from_numpy(chosen), initial, tuple(map(torch.from_numpy, self._state)))
            self._state = tuple(part.numpy() for part in state)

    def _normalized(self, obs: Any) -> Any:
        adapter = self._policy.observation_adapter
        batch, is_batch = adapter.to_batch(obs, optional_keys=self._policy.critic_only_keys)
        parts = {key: self._normalization.apply(key, values) for key, values in adapter.to_parts(batch).items()}
        return adapter.from_parts(parts if is_batch else {key: values[0] for key, values in parts.items()})


def _progress(model: Any) -> tuple[int, Any]:
    """Return two things of which one changes whenever a model's statistics do."""
    return getattr(model, "num_timesteps", 0), getattr(model, "_normalization", None)


def _as_truth_values(envs: Any, n_envs: int) -> np.ndarray:
    given = np.ravel(envs)
    if given.dtype == bool and len(given) == n_envs:
        return given.copy()
    if given.size and not (given.dtype.kind in "iu" and given.min() >= 0 and given.max() < n_envs):
        raise ValueError(
            f"`reset` takes indices from 0 to {n_envs - 1}, or one truth value for each of the {n_envs} environment(s); "
            f"got {envs!r}."
        )
    if len(set(given.tolist())) < len(given):
        raise ValueError(f"`reset` got an index twice in {envs!r}. If these are truth values, pass them with dtype bool.")
    return np.isin(np.arange(n_envs), given)
