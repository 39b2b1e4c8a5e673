"""Stepping the environments with an agent's actions, and telling how their episodes ended."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_recurrent.batches import RNNStates, as_array, map_parts
from sb3_recurrent.checks import all_finite
from sb3_recurrent.fast.act import Move
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.spaces.masks import check_masks
from sb3_recurrent.vec_env.faults import EnvironmentFault, check_step
from sb3_recurrent.vec_env.masks import read_masks
from sb3_recurrent.vec_env.slips import StepReader


class Position(NamedTuple):
    """Where the environments are: what the agent needs in order to take its next step."""

    obs: Any
    """`None` if that is unknown, which makes the next `learn` reset the environments."""
    episode_starts: Any
    states: RNNStates
    """The memories' states after the last step, not yet reset where an episode starts."""


class Transition(NamedTuple):
    """One step of `E` environments. Callbacks read the fields as locals, so the names are sb3-contrib's."""

    obs: Any
    starts: np.ndarray
    """Whether each environment's episode starts with `obs`."""
    action_masks: np.ndarray | None
    move: Move
    """The agent's part: its `actions`, and the memories' `states` that went into the step and `lstm_states` that came out."""
    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


class Endings(NamedTuple):
    """The environments whose episodes ended with a step, by cause. Only a terminated episode has no future."""

    terminated: list[int]
    truncated: list[int]
    """Cut off by a time limit. If the environment withholds the final observation, the episode counts as terminated."""
    interrupted: list[int]
    """Cut off because a callback has reset the environments."""


class Acting(Protocol):
    """The agent's part in collection."""

    policy: RecurrentActor
    is_watched: bool
    """Whether a user's code is handed each step. If not, a `Move` may hold arrays in place of tensors."""

    def move(self, obs: Any, starts: np.ndarray, states: RNNStates, masks: np.ndarray | None) -> Move:
        """Reset the states where an episode starts, and choose the actions."""

    def final_states(self, states: RNNStates) -> RNNStates:
        """Return the last move's states as they should be kept after the rollout."""


class Collector:
    """Steps the environments through one rollout, and keeps track of their `position`."""

    def __init__(self, acting: Acting, env: VecEnv, position: Position) -> None:
        self.env, self.is_watched = env, acting.is_watched
        self._acting, self._policy, self._reader = acting, acting.policy, StepReader(env)
        self._observation_adapter, self._is_cleaned = self._policy.observation_adapter, self._policy.has_finite_features
        self.position = position._replace(obs=self._reader.observations(position.obs))
        self.was_stopped = False
        """Whether a callback has stopped training."""
        self.after_step: Callable[[], None] | None = None
        """Called before any callback can use the environments again."""
        self._timestep, self._was_interrupted = 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        """Become `None` in a copy or a pickle: a model that a callback copies is not in the middle of a rollout."""
        return type(None), ()

    def step(self, timestep: int) -> Transition:
        """Choose an action for each environment and take it. `timestep` is for error messages."""
        policy, env = self._policy, self.env
        self._timestep, self._was_interrupted = timestep, False
        obs, starts, states = self.position
        obs, starts = map_parts(np.copy, obs), starts.copy()  # A VecEnv may write its next step into the same arrays.
        masks = check_masks(policy.action_adapter, read_masks(env), env.num_envs) if policy.requires_masks else None
        move = self._acting.move(obs, starts, states, masks)
        _check_finite(move.log_probs, timestep)

        self.position = Position(None, starts, states)  # If the step fails halfway, the environments must be reset.
        new_obs, rewards, dones, infos = self._reader.step(env.step(move.clipped_actions))
        check_step(env, self._observation_adapter, timestep, new_obs, rewards, self._is_cleaned)
        self.position = Position(new_obs, dones, move.lstm_states)
        self.last_step = Transition(obs, starts, masks, move, new_obs, rewards, dones, infos)
        if self.after_step is not None:
            self.after_step()
        return self.last_step

    def interrupt(self) -> None:
        """End all episodes with the last step, and reset the environments."""
        _, starts, states = self.position
        self.position, self._was_interrupted = Position(None, starts, states), True
        self.position = Position(self._reader.observations(self.env.reset()), np.ones_like(starts), states)

    def endings(self, step: Transition) -> Endings:
        """Return the episodes that ended with the last step."""
        terminated, truncated = [], []
        for env in step.dones.nonzero()[0].tolist():
            info = step.infos[env]
            if info.get("TimeLimit.truncated") and info.get("terminal_observation") is not None:
                truncated.append(env)
            else:
                terminated.append(env)
        return Endings(terminated, truncated, np.flatnonzero(~step.dones).tolist() if self._was_interrupted else [])

    def final_observations(self, step: Transition, envs: list[int]) -> Any:
        """Return the observations `[len(envs), ...]` at which these environments' episodes were cut off."""
        infos = [
            step.infos[env] if step.dones[env] else {"terminal_observation": map_parts(itemgetter(env), step.new_obs)}
            for env in envs
        ]
        obs = self._reader.last_observations(infos)
        fault = self._observation_adapter.find_fault(obs, self._is_cleaned)
        if fault:
            raise EnvironmentFault(envs[fault[0]], self._timestep, f"the episode's last {fault[1]}")
        return obs

    def final_position(self) -> Position:
        """Return the position to keep after the rollout."""
        return self.position._replace(states=self._acting.final_states(self.position.states))


def _check_finite(log_probs: Tensor, timestep: int) -> None:
    values = as_array(log_probs)
    if not all_finite(values):
        raise ValueError(
            f"In environment {np.isfinite(values).argmin()}, at timestep {timestep:,}, the policy's output is not finite. "
            "No action was sent. Look for huge observations, and check any custom extractor or memory."
        )
