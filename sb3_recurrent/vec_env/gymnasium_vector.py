"""A `gymnasium.vector` environment as an SB3 `VecEnv`."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array
from sb3_contrib.common.maskable.utils import EXPECTED_METHOD_NAME
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_recurrent.checks import choice
from sb3_recurrent.envs.paths import leaves
from sb3_recurrent.vec_env.slips import RESET_RULE, STEP_RULE, Slip, one_each

# The values of `AutoresetMode`, which Gymnasium 1.0 does not have.
_NEXT_STEP, _SAME_STEP, _DISABLED = _MODES = "NextStep", "SameStep", "Disabled"
_LAST_OBSERVATION_KEYS = "final_obs", "final_observation"  # The second is Gymnasium 0.29's, which ManiSkill keeps.


class GymnasiumVecEnv(VecEnv):
    """Steps all of a vector environment in one call, and reports episodes as SB3's `DummyVecEnv` and `Monitor` do.

    SB3 expects an episode's last step to return the next episode's first observation. In next-step mode that comes only from
    one more step, which ignores its action, and which the other environments cannot sit out. Such a *resetting step* is
    passed on as an episode of its own: it is `done`, so the memory is cleared after it, and it has no statistics.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not hasattr(env, "single_observation_space"):
            raise TypeError(
                f"{type(env).__name__} is a `gymnasium.vector` environment without a `single_observation_space`. If SuperSuit "
                "made it, finish with `supersuit.concat_vec_envs_v1(env, n_games, base_class='stable_baselines3')`."
            )
        for path, part in leaves(env.single_observation_space).items():
            if part.shape is None:
                raise TypeError(
                    f"The vector environment's observation has a {type(part).__name__}{f' under {path!r}' if path else ''}, "
                    "which is no array. Wrap each environment in `sb3_recurrent.envs.FlattenNestedObservation`, as with "
                    "`gym.make_vec(..., wrappers=[...])`. It pads lists, and its `ignore_keys` leaves other parts out."
                )
        self.env, self._mode = env, _autoreset_mode(env)
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.metadata |= {"render_fps": env.metadata["render_fps"]} if "render_fps" in env.metadata else {}
        self._device: torch.device | None = None
        """Where the environment wants its actions, if it deals in torch tensors."""
        self.was_resetting = self._will_reset = np.zeros(self.num_envs, bool)
        """For each environment, whether the last step only reset it."""
        self.resetting_log: list[np.ndarray] | None = None
        """While this is a list, each step adds its `was_resetting`."""
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._start_time, self._last_masks = time.time(), [None] * self.num_envs

    @classmethod
    def of(cls, env: VectorEnv) -> "GymnasiumVecEnv":
        """Return the environment's one adapter. A second would not know which episodes have just ended."""
        if "_as_vec_env" not in vars(env):
            vars(env)["_as_vec_env"] = cls(env)
        return vars(env)["_as_vec_env"]

    @property
    def has_resetting_steps(self) -> bool:
        return self._mode in (_NEXT_STEP, None)

    def reset(self) -> Any:
        result = self.env.reset(seed=self._seeds[0], options=self._options[0] or None)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise Slip(f"The vector environment's {RESET_RULE}.")
        obs, infos = _map(self._from_tensor, result)
        self._check_count(_first_part(obs))
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = _split_infos(infos, self.num_envs)
        self.was_resetting = self._will_reset = np.zeros(self.num_envs, bool)
        self._returns[:] = self._lengths[:] = 0
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._actions: Any = actions
        if isinstance(self.action_space, spaces.Dict | spaces.Tuple):  # SB3 batches these by environment, Gymnasium by part.
            batch: Any = create_empty_array(self.action_space, self.num_envs)
            self._actions = concatenate(self.action_space, actions, batch)
        if self._device is not None:
            self._actions = _map(lambda part: torch.as_tensor(part, device=self._device), self._actions)

    def step_wait(self) -> VecEnvStepReturn:
        result = self.env.step(self._actions)
        if len(result) != 5:
            raise Slip(f"The vector environment's {STEP_RULE}; got {len(result)} values.")
        if self._device is not None:
            result = _map(self._from_tensor, result)
        obs, rewards, terminated, truncated, batched_infos = result
        self._check_count(_first_part(obs))
        rewards = one_each("reward", rewards, self.num_envs, float)
        terminated = one_each("`terminated`", terminated, self.num_envs, bool)
        truncated = one_each("`truncated`", truncated, self.num_envs, bool)
        infos, ended = _split_infos(batched_infos, self.num_envs), terminated | truncated
        if self._mode is None and any(key in infos[index] for index in ended.nonzero()[0] for key in _LAST_OBSERVATION_KEYS):
            self._mode = _SAME_STEP  # No other mode has a use for that entry.
        self._returns += rewards
        self._lengths += 1
        for index in ended.nonzero()[0]:
            infos[index] = self._last_info(index, infos[index], obs, bool(truncated[index] and not terminated[index]))
        if self._mode == _DISABLED and ended.any():
            obs = _map(self._from_tensor, _reset_some(self.env, ended))
        if self.has_resetting_steps:
            self.was_resetting, self._will_reset = self._will_reset, ended
            self._note_resetting(rewards, infos)
        if self.resetting_log is not None:
            self.resetting_log.append(self.was_resetting)
        dones = ended | self.was_resetting
        self._returns[dones] = self._lengths[dones] = 0
        return obs, np.array(rewards, np.float32), dones, infos

    def _last_info(self, index: int, info: dict[str, Any], obs: Any, is_cut_off: bool) -> dict[str, Any]:
        """Return the `info` of an episode's last step. Statistics that the environment has recorded itself are kept."""
        if self._mode == _SAME_STEP:
            last_obs = next((info.pop(key) for key in _LAST_OBSERVATION_KEYS if key in info), None)
        else:
            last_obs = copy.deepcopy(_row(obs, index))
        if last_obs is None and is_cut_off:
            raise ValueError(
                "In same-step autoreset mode, an episode's last observation must be in `info['final_obs']`: a time limit "
                "needs its value. Put it there, or use `AutoresetMode.NEXT_STEP`."
            )
        episode = {"r": self._returns[index], "l": self._lengths[index], "t": round(time.time() - self._start_time, 6)}
        info |= info.pop("final_info", None) or {}
        recorded = info["episode"] if isinstance(info.get("episode"), dict) else {}
        info |= {"episode": episode | recorded, "TimeLimit.truncated": is_cut_off}
        return info if last_obs is None else info | {"terminal_observation": last_obs}

    def _note_resetting(self, rewards: np.ndarray, infos: list[dict[str, Any]]) -> None:
        for index in self.was_resetting.nonzero()[0]:
            if self._mode is None and rewards[index]:
                raise ValueError(
                    "The vector environment names no autoreset mode, so the step after an episode's end should only reset it "
                    f"and pay 0; but it paid {rewards[index]}. Set its `metadata['autoreset_mode']`: to 'SameStep' if an "
                    "episode's last step also resets, or else to 'NextStep'."
                )
            self.reset_infos[index], infos[index] = infos[index], {}

    def _from_tensor(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        self._device = self._device or value.device
        return value.numpy(force=True)

    def _check_count(self, rows: Any) -> None:
        if np.shape(rows)[:1] != (self.num_envs,):
            raise Slip(
                f"The vector environment has {self.num_envs} environments, but gave observations of shape {np.shape(rows)}. "
                "All must step together: with ale-py or EnvPool, leave out `batch_size`."
            )

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Any:
        return self.env.render()

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if isinstance(options, list):
            raise TypeError("A `gymnasium.vector` environment takes one dict of options for all its environments.")
        super().set_options(options)

    # An attribute is looked up on the vector environment and its wrappers, and then on the environments inside, if any.

    def which_have(self, name: str) -> list[bool]:
        """Return whether each environment has the attribute. Reading a missing one would end `AsyncVectorEnv`'s workers."""
        if (owner := self._owner(name)) is None and hasattr(self.env.unwrapped, "call"):
            return list(self._call("has_wrapper_attr", name))
        return [owner is not None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        return all(self.which_have(attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        owner = self._required_owner(attr_name)
        values = self._call("get_wrapper_attr", attr_name) if owner is None else [getattr(owner, attr_name)] * self.num_envs
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._refuse_indices(indices)
        if (owner := self._owner(attr_name)) is None and hasattr(self.env.unwrapped, "call"):
            self._call("set_wrapper_attr", attr_name, value)
        else:
            setattr(owner or self.env.unwrapped, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        self._refuse_indices(indices)
        if method_name == EXPECTED_METHOD_NAME:
            return self._masks()
        if (owner := self._required_owner(method_name)) is None:
            return list(self._call(method_name, *args, **kwargs))
        return [getattr(owner, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Answer yes for `Monitor`, so that SB3's evaluation counts only the episodes that have statistics."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _masks(self) -> list[Any]:
        """Return each environment's mask. An episode that has ended may have no legal action, so it keeps its last mask."""
        owner = self._owner(EXPECTED_METHOD_NAME)
        batch = self._call(EXPECTED_METHOD_NAME) if owner is None else getattr(owner, EXPECTED_METHOD_NAME)()
        masks = [_row(batch, index) for index in range(self.num_envs)] if isinstance(batch, dict) else list(batch)
        if self.has_resetting_steps:
            for index in self._will_reset.nonzero()[0]:
                masks[index] = masks[index] if self._last_masks[index] is None else self._last_masks[index]
            self._last_masks = copy.deepcopy(masks)  # The environment may write its next masks into the same arrays.
        return masks

    def _owner(self, name: str) -> VectorEnv | None:
        return next((layer for layer in _layers(self.env) if hasattr(layer, name)), None)

    def _required_owner(self, name: str) -> VectorEnv | None:
        if not self.has_attr(name):
            raise AttributeError(f"{self.env} has no attribute {name!r}.")
        return self._owner(name)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.env.unwrapped.call(name, *args, **kwargs)  # type: ignore[attr-defined]

    def _refuse_indices(self, indices: VecEnvIndices) -> None:
        if list(self._get_indices(indices)) != list(range(self.num_envs)):
            raise ValueError("A `gymnasium.vector` environment addresses all its environments at once. Leave out `indices`.")


def _autoreset_mode(env: VectorEnv) -> str | None:
    """Return the mode in which to drive the environment, or `None` if it names none, which means next-step mode."""
    # Gymnasium 1.1 shares one `metadata` among environments of different modes, so the attribute comes first.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        return None
    mode = choice("autoreset_mode", getattr(mode, "value", mode), _MODES)
    # These two can be reset in part, which spares them the resetting step. Their wrappers may refuse that.
    resets_in_part = type(env) is SyncVectorEnv or (type(env) is AsyncVectorEnv and env.shared_memory)
    return _DISABLED if mode == _NEXT_STEP and resets_in_part and hasattr(env, "autoreset_mode") else mode


class _NoOptions(dict):
    """Options that reach a worker process as `None`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _WithoutOptions(gym.Wrapper):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed)


def _reset_some(env: VectorEnv, which: np.ndarray) -> Any:
    """Reset some of the environments without options, and return the observations of all.

    Gymnasium takes the mask out of the options, and hands each environment the `{}` that remains, where they expect `None`.
    """
    inner = env.unwrapped
    if not isinstance(inner, SyncVectorEnv):
        kind = _NoOptions if isinstance(inner, AsyncVectorEnv) else dict
        return env.reset(options=kind(reset_mask=which.copy()))[0]
    singles = inner.envs
    inner.envs = [_WithoutOptions(single) if is_due else single for single, is_due in zip(singles, which, strict=True)]
    try:
        return env.reset(options={"reset_mask": which.copy()})[0]
    finally:
        inner.envs = singles


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each part of a value that may be nested in dicts and tuples."""
    if isinstance(value, dict):
        return {key: _map(function, part) for key, part in value.items()}
    return tuple(_map(function, part) for part in value) if isinstance(value, tuple) else function(value)


def _first_part(batch: Any) -> Any:
    while isinstance(batch, dict | tuple):
        batch = next(iter(batch.values() if isinstance(batch, dict) else batch))
    return batch


def _layers(env: VectorEnv) -> Iterator[VectorEnv]:
    yield env
    if isinstance(env, VectorWrapper):
        yield from _layers(env.env)


def _row(batch: Any, index: int) -> Any:
    return _map(lambda part: None if part is None else part[index], batch)


def _split_infos(batch: dict[str, Any] | list[dict[str, Any]], n_envs: int) -> list[dict[str, Any]]:
    """Return each environment's `info`. Gymnasium's `DictInfoToList` would refuse an entry that is one value for all."""
    if isinstance(batch, list):  # The user has applied it.
        return [dict(info) for info in batch]
    if not isinstance(batch, dict):
        raise Slip(f"The vector environment's `info` must be a dict; got {batch!r}.")
    infos: list[dict[str, Any]] = [{} for _ in range(n_envs)]
    for key, values in batch.items():
        if str(key).startswith("_") and key[1:] in batch:
            continue
        has_entry = batch.get(f"_{key}")
        if isinstance(values, dict):
            values = _split_infos(values, n_envs)
        elif not (isinstance(values, list) or getattr(values, "shape", None)) or len(values) != n_envs:
            values = [values] * n_envs
        for index in range(n_envs) if has_entry is None else np.flatnonzero(has_entry):
            infos[index][key] = values[index]
    return infos


def was_resetting(env: VecEnv) -> np.ndarray:
    """Return for each environment whether its last step only reset it."""
    source = _source(env)
    return np.zeros(env.num_envs, bool) if source is None else source.was_resetting


@contextmanager
def resetting_steps_marked(env: VecEnv, buffer: Any) -> Iterator[None]:
    """Set the buffer's `is_resetting` from the steps that are taken inside."""
    buffer.is_resetting = None
    if (source := _source(env)) is None:
        yield
        return
    log = source.resetting_log = []
    try:
        yield
    finally:
        source.resetting_log = None
    if len(log) > buffer.buffer_size:
        raise ValueError("A callback has stepped the training environment. Give it an environment of its own.")
    buffer.is_resetting = np.array(log)


def check_autoreset(env: VecEnv, policy: Any, n_steps: int | None = None, n_ranks: int = 1) -> None:
    """Raise an error if the environment has resetting steps, and they cannot be left out."""
    obstacles = {
        "With `reset_memory=False` the memory would read that step": not getattr(policy, "reset_memory", True),
        "With `n_steps=1` a rollout may hold no other step": n_steps == 1,
        "Under `torchrun` the ranks would be left with unequal numbers of steps": n_ranks > 1,
    }
    for obstacle, applies in obstacles.items():
        if applies and _source(env):
            raise ValueError(
                f"The vector environment spends a step on each reset, in next-step autoreset mode. {obstacle}. Use "
                "`AutoresetMode.SAME_STEP`, from Gymnasium 1.1 on, or SB3's `make_vec_env`:\n"
                "    gym.make_vec(id, n_envs, 'sync', vector_kwargs=dict(autoreset_mode='SameStep'))"
            )


def _source(env: VecEnv) -> GymnasiumVecEnv | None:
    inner = env.unwrapped
    return inner if isinstance(inner, GymnasiumVecEnv) and inner.has_resetting_steps else None
