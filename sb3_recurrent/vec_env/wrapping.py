"""Turning what a user passes as `env` into a `VecEnv` that is ready to be reset."""

import itertools
import warnings
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.vector.async_vector_env import AsyncState, AsyncVectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecTransposeImage,
    unwrap_vec_wrapper,
)
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_recurrent.checks import suggestion
from sb3_recurrent.envs.nested import MAX_ENTITIES, Flattening, lists_in
from sb3_recurrent.envs.paths import flatten, leaves
from sb3_recurrent.vec_env.copies import Copies, EpisodeRecord
from sb3_recurrent.vec_env.gymnasium_vector import GymnasiumVecEnv
from sb3_recurrent.vec_env.supersuit import complete_supersuit
from sb3_recurrent.vec_env.worker_choice import TimedCopies
from sb3_recurrent.vec_env.workers import WorkerVecEnv, skip_to_answer


def make_env(env: Any, verbose: int = 0) -> Any:
    """Return the environment that `env` is or names. Raise an error for a kind that cannot be used."""
    if isinstance(env, gym.vector.VectorEnv):
        return GymnasiumVecEnv.of(env)
    if isinstance(env, str):
        with warnings.catch_warnings():  # It is SB3 that asks for pictures, and not the user.
            warnings.filterwarnings("ignore", ".*render_mode='rgb_array' that is not in the possible render_modes")
            env = maybe_make_env(env, verbose)
    if not isinstance(env, type | VecEnv | gym.Env) and hasattr(env, "possible_agents"):
        raise TypeError(
            "Got a PettingZoo game, which has several agents. Let one policy play them all, each as one environment:\n"
            "    env = supersuit.pettingzoo_env_to_vec_env_v1(parallel_env)\n"
            "    env = supersuit.concat_vec_envs_v1(env, 1, base_class='stable_baselines3')\n"
            "For a turn-based game, write a Gymnasium environment whose `step` also plays the opponents' moves: see "
            "examples/self_play.py."
        )
    if isinstance(env, type) or not hasattr(env, "observation_space"):
        fix = " SB3's `make_vec_env(env, n_envs)` makes one from a class or a function." if callable(env) else ""
        raise TypeError(f"`env` must be a Gymnasium environment, its id, or an SB3 `VecEnv`; got {env!r}.{fix}")
    if not isinstance(env, VecEnv):
        return _patch_env(env)  # As in SB3, shimmy converts an OpenAI Gym environment.
    complete_supersuit(env)
    return env


def is_maker(env: Any) -> bool:
    """Return whether `env` is a function or a class that makes an environment."""
    return callable(env) and not isinstance(env, gym.Env | VecEnv)


def one_of(maker: Any, env_kwargs: dict[str, Any], flattening: Flattening) -> gym.Env:
    """Return a new environment, with flat observations, from an id or a function."""
    if isinstance(maker, str) and env_kwargs:
        maker = partial(gym.make, maker)
    env = maker if isinstance(maker, str) else maker(**env_kwargs)
    if env is None:
        raise TypeError("The function given as `env` returned `None`. It must return an environment.")
    env = make_env(env)
    if isinstance(env, VecEnv):
        raise TypeError("The function given as `env` must make one environment. Pass a `VecEnv` itself instead.")
    return flattening.wrap(env)


def copies_of(
    maker: Any,
    n_envs: int,
    flattening: Flattening,
    env_kwargs: dict[str, Any] | None = None,
    first: gym.Env | None = None,
    n_workers: int | None = None,
) -> VecEnv:
    """Return `n_envs` environments from an id or a function. The `first` may have been made already.

    They are spread over `n_workers` processes. With `None` they stay in this one, and time their steps for `learn`'s advice.
    """
    env: VecEnv
    if n_workers:
        if first is not None:
            first.close()
        env = _copies_in_workers(maker, n_envs, flattening, env_kwargs or {}, n_workers)
    else:
        new = (one_of(maker, env_kwargs or {}, flattening) for _ in itertools.count())
        copies = itertools.chain([] if first is None else [first], new)
        env = (TimedCopies if n_workers is None else Copies)([lambda: EpisodeRecord(next(copies))] * n_envs)
    env.seed()
    return env


def n_workers_of(env: VecEnv | None) -> int | None:
    """Return the `n_workers` with which `copies_of` makes environments like these."""
    copies = None if env is None else env.unwrapped
    if isinstance(copies, WorkerVecEnv):
        return copies.n_workers
    return 0 if type(copies) is Copies else None


def _copies_in_workers(maker: Any, n_envs: int, flattening: Flattening, env_kwargs: dict[str, Any], n_workers: int) -> VecEnv:
    spec = gym.registry.get(maker) if isinstance(maker, str) else None

    def make() -> gym.Env:
        if spec is not None:  # A worker lacks what a notebook or a function has registered.
            gym.registry.setdefault(spec.id, spec)
        return EpisodeRecord(one_of(maker, env_kwargs, flattening))

    return WorkerVecEnv([make] * n_envs, n_workers)


def flat_env(env: Any, flattening: Flattening) -> Any:
    """Return an environment or a `VecEnv` with flat observations."""
    if not isinstance(env, VecEnv):
        return flattening.wrap(env)
    kept = [part for path, part in leaves(env.observation_space).items() if not flattening.ignores(path)]
    if any(isinstance(part, spaces.Sequence) for part in kept):
        raise TypeError(
            "A `VecEnv` cannot hold lists of different lengths. Wrap each of its environments in "
            "`sb3_recurrent.envs.FlattenNestedObservation`, which pads them."
        )
    space = flattening.space(env.observation_space)
    return env if space is env.observation_space else _VecFlattenNested(env, space, flattening)


def wrap_env(env: Any, flattening: Flattening, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """Make the observations flat, then apply SB3's usual wrappers."""
    return BaseAlgorithm._wrap_env(flat_env(make_env(env, verbose), flattening), verbose, monitor_wrapper)


def require_spaces(env: VecEnv, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Raise an error unless the environment has a model's spaces."""
    try:
        check_for_correct_spaces(env, observation_space, action_space)
    except ValueError as error:
        raise ValueError(
            f"{error}. The first is the model's. Make the environment as in training, with its `env_kwargs` and wrappers."
        ) from None


def ignored_paths(env: VecEnv) -> list[str]:
    """Return the parts of the observation that our wrappers leave out, around the `VecEnv` or inside it."""
    paths = list(getattr(unwrap_vec_wrapper(env, _VecFlattenNested), "ignored_paths", []))
    # Any other's `get_attr` may be a stub.
    is_known = isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv | WorkerVecEnv | GymnasiumVecEnv)
    if is_known and isinstance(env.observation_space, spaces.Dict) and env.has_attr("ignored_paths"):
        paths += env.get_attr("ignored_paths")[0]
    return paths


def all_ignored_keys(env: VecEnv, given: list[str]) -> list[str]:
    """Return the `given` keys, each of which must name a part, and any others that the user's own wrapper leaves out."""
    ignored = ignored_paths(env)
    for key in given:
        if not any(map(Flattening([key]).ignores, ignored)):
            paths = [path for path in (*leaves(env.observation_space), *ignored) if path]
            raise ValueError(f"`ignore_keys` names {key!r}, but the observation's keys are {paths}.{suggestion(key, paths)}")
    return given + list(itertools.filterfalse(Flattening(given).ignores, ignored))


def flattening_for(player: Any, space: spaces.Space) -> Flattening:
    """Return how observations of `space` are made flat for a model, or for a policy alone, which knows only its own space."""
    own_space = getattr(player, "observation_space", None)
    if hasattr(player, "max_entities") or own_space is None:
        return Flattening.of(getattr(player, "__dict__", {}))
    unused = [path for path, part in leaves(space).items() if part.shape is None and path not in leaves(own_space)]
    return Flattening(unused, max((part.max_entities for part in lists_in(own_space).values()), default=MAX_ENTITIES))


def transposed_keys(env: VecEnv) -> list[str]:
    """Return the keys of the images that the environment gives with their channels last. A simple space's key is empty."""
    wrapper = unwrap_vec_wrapper(env, VecTransposeImage)
    if wrapper is None:
        return []
    given = leaves(wrapper.venv.observation_space)
    return [key for key, shown in leaves(wrapper.observation_space).items() if shown.shape != given[key].shape]


class _VecFlattenNested(VecEnvWrapper):
    def __init__(self, venv: VecEnv, space: spaces.Space, flattening: Flattening) -> None:
        super().__init__(venv, observation_space=space)
        self.ignored_paths = list(filter(flattening.ignores, leaves(venv.observation_space)))

    def _flat(self, obs: Any) -> dict[str, Any]:
        kept: Any = self.observation_space
        return {key: part for key, part in flatten(self.venv.observation_space, obs).items() if key in kept.spaces}

    def reset(self) -> Any:
        return self._flat(self.venv.reset())

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self._flat(info["terminal_observation"])
        return self._flat(obs), rewards, dones, infos


def drain_replies(env: VecEnv) -> None:
    """Read the workers' late replies to an interrupted call, which `reset` would mistake for its own.

    Some have been read and some not, so each worker is asked one more question, and whatever precedes the answer is stale.
    The question is `env < None`, since no other reply is `NotImplemented`.
    """
    inner: Any = env.unwrapped
    inner = inner.env.unwrapped if isinstance(inner, GymnasiumVecEnv) else inner
    question: Any = "__lt__", (None,), {}
    if isinstance(inner, AsyncVectorEnv) and not inner.closed:
        for pipe in inner.parent_pipes:
            skip_to_answer(pipe, ("_call", question), answer=(NotImplemented, True))
        inner._state = AsyncState.DEFAULT
    elif isinstance(inner, SubprocVecEnv) and not inner.closed:
        for pipe in inner.remotes:
            skip_to_answer(pipe, ("env_method", question), answer=NotImplemented)
        inner.waiting = False


def refuse_other_count(n_envs: int, n_envs_before: int) -> None:
    if n_envs != n_envs_before:
        raise ValueError(
            f"`force_reset=False` goes on with the {n_envs_before} environment(s) that the model had, but got {n_envs}. "
            "Use `force_reset=True`."
        )
