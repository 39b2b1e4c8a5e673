"""SB3's evaluation, which carries the memory's state, made to carry action masks as well."""

import inspect
import io
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    sync_envs_normalization,
    unwrap_vec_normalize,
)

from sb3_recurrent.checks import count, warn_user
from sb3_recurrent.envs.nested import Flattening
from sb3_recurrent.envs.paths import leaves
from sb3_recurrent.files import write_file
from sb3_recurrent.vec_env.episodes import own_number, reported_episode, restore_small_return
from sb3_recurrent.vec_env.gymnasium_vector import check_autoreset
from sb3_recurrent.vec_env.masks import offers_masks, read_masks
from sb3_recurrent.vec_env.normalization import normalized_as_in_training
from sb3_recurrent.vec_env.seeding import pending_seed, seed_for_evaluation
from sb3_recurrent.vec_env.sharing import share_simulators
from sb3_recurrent.vec_env.slips import slips_named
from sb3_recurrent.vec_env.step_limit import StepLimit, is_monitored, warn_if_endless
from sb3_recurrent.vec_env.wrapping import drain_replies, flat_env, flattening_for, is_maker, make_env, wrap_env

AnyEnv = gym.Env | VecEnv | VectorEnv | str | Callable[[], gym.Env]


def evaluate_policy(
    model: PolicyPredictor,
    env: AnyEnv,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    *,
    max_steps: int | None = None,
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """Run SB3's `evaluate_policy`, with the same arguments and results, and also pass the environment's action masks.

    `env` may also be an id, or a function that makes one. Small returns are exact, where SB3's `Monitor` rounds them to six
    places.

    Args:
        max_steps: Where an episode is cut off. It counts with its return so far. A task that never ends needs this.
    """
    max_steps = None if max_steps is None else count("max_steps", max_steps)
    env = _made(env)
    env = _vectorized(env, flattening_for(model, env.observation_space))
    drain_replies(env)
    env = normalized_as_in_training(model, env)
    _check_env(model, env)
    if warn and not is_monitored(env):
        warn_user("The evaluation environment has no `Monitor`, so returns include what wrappers do to the rewards.")
    if hasattr(model, "_reset_watch") and model.env is not None and share_simulators(env, model.env):  # type: ignore[attr-defined]
        model._reset_watch.report()

    def after_step(variables: dict[str, Any], names: dict[str, Any]) -> None:
        index, info = variables["i"], variables["info"]
        if variables["done"]:
            restore_small_return(env, index, info)
            episode = reported_episode(info, index, env.num_envs, is_done=True)
            if episode is not None:
                info["episode"] = episode
        else:
            warn_if_endless(variables["current_lengths"][index], max_steps)
        if callback is not None:
            callback(variables, names)

    with slips_named(env):
        return evaluation.evaluate_policy(
            _with_masks(model, env),
            env if max_steps is None else StepLimit(env, max_steps, n_eval_episodes),
            n_eval_episodes=n_eval_episodes,
            deterministic=deterministic,
            render=render,
            callback=after_step,
            reward_threshold=reward_threshold,
            return_episode_rewards=return_episode_rewards,
            warn=False,
        )


class EvalCallback(callbacks.EvalCallback):
    """SB3's `EvalCallback`, with the same arguments. It also passes the environment's action masks.

    It evaluates once more when training ends, so there always is a best model. A `best_model.zip` that was in the folder
    before is kept as `best_model_1.zip`, or under the next free number. `eval_freq=math.inf` evaluates only at the end,
    and 0 never. `max_steps` is that of `evaluate_policy`.
    """

    carries_masks_and_state: ClassVar[bool] = True
    _evaluated_at: tuple[int, int] | None = None
    """The model's timesteps and updates at the last evaluation."""

    def __init__(self, eval_env: AnyEnv, *args: Any, max_steps: int | None = None, **kwargs: Any) -> None:
        # Only the model knows which parts to leave out, and how to pad lists. Until then, whatever is no array is left out.
        self._given_env = env = _made(eval_env)
        parts = leaves(env.observation_space).items()
        unreadable = [path for path, part in parts if part.shape is None and not isinstance(part, spaces.Sequence)]
        self._first_env = _vectorized(env, Flattening(unreadable))
        super().__init__(self._first_env, *args, **kwargs)
        self.max_steps = None if max_steps is None else count("max_steps", max_steps)

    def _init_callback(self) -> None:
        flattening = Flattening.of(vars(self.model))
        if flattening != Flattening.of({}) and self.eval_env is self._first_env:
            self.eval_env = _vectorized(self._given_env, flattening)
        _check_env(self.model, self.eval_env)
        self._share_statistics()  # If that cannot be done, it is better said before training than after.
        self._avoid_training_seed()
        self._evaluated_at = None
        for folder in self.best_model_save_path, self.log_path and Path(self.log_path).parent:
            if folder is not None:
                Path(folder).mkdir(parents=True, exist_ok=True)
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.init_callback(self.model)

    def _on_step(self) -> bool:
        return self._evaluate() if self.eval_freq > 0 and self.n_calls % self.eval_freq == 0 else True

    def _on_training_end(self) -> None:
        self.num_timesteps = self.model.num_timesteps  # Inside `EveryNTimesteps` it has not seen the last steps.
        has_trained = self.num_timesteps > self.model._num_timesteps_at_start
        if self.eval_freq > 0 and has_trained and self._evaluated_at != (self.num_timesteps, self.model._n_updates):
            self._evaluate()

    def _evaluate(self) -> bool:
        """Evaluate the model, keep it if it is the best, and return whether training should go on."""
        self._share_statistics()
        self._is_success_buffer = []
        options: dict[str, Any] = {"deterministic": self.deterministic, "render": self.render, "warn": self.warn}
        options |= {"callback": self._log_success_callback, "return_episode_rewards": True, "max_steps": self.max_steps}
        results: Any = evaluate_policy(self.model, self.eval_env, self.n_eval_episodes, **options)
        returns, lengths = results
        self.last_mean_reward, self._evaluated_at = float(np.mean(returns)), (self.num_timesteps, self.model._n_updates)
        self._write_log(returns, lengths)
        self._report(returns, lengths)
        goes_on = self._keep_as_best() if self.last_mean_reward > self.best_mean_reward else True
        return goes_on and self._on_event()

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        """Note a finished episode's success, as SB3 does, but only if it is a number."""
        success = own_number(locals_["info"].get("is_success"), locals_["i"], self.eval_env.num_envs)
        if locals_["done"] and success is not None:
            self._is_success_buffer.append(success)

    def _share_statistics(self) -> None:
        if self.model.get_vec_normalize_env() is None:
            return
        if unwrap_vec_normalize(self.eval_env) is None:
            normalized_as_in_training(self.model, self.eval_env)  # `evaluate_policy` will do so. This raises if it cannot.
            return
        try:
            sync_envs_normalization(self.training_env, self.eval_env)
        except (AssertionError, AttributeError) as error:
            raise ValueError(
                "The training environment has a `VecNormalize`. Give the evaluation environment the same `VecEnv` wrappers, "
                "in the same order, with `VecNormalize(..., training=False, norm_reward=False)`."
            ) from error

    def _avoid_training_seed(self) -> None:
        """A single training environment has the model's seed itself, which `make_vec_env(seed=...)` may give this one too."""
        first, seed = pending_seed(self.eval_env), self.model.seed
        if first is not None and seed is not None and first <= seed < first + self.eval_env.num_envs:
            seed_for_evaluation(self.eval_env, first)

    def _write_log(self, returns: list[float], lengths: list[int]) -> None:
        if self.log_path is None:
            return
        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_results.append(returns)
        self.evaluations_length.append(lengths)
        log: dict[str, Any] = {"timesteps": self.evaluations_timesteps, "results": self.evaluations_results}
        log["ep_lengths"] = self.evaluations_length
        if self._is_success_buffer:
            self.evaluations_successes.append(self._is_success_buffer)
            # Some episodes may not report one, and then the evaluations' rows differ in length.
            log["successes"] = np.transpose(list(itertools.zip_longest(*self.evaluations_successes, fillvalue=np.nan)))
        content = io.BytesIO()  # `savez` would write in place, where an interrupt leaves half a file.
        np.savez(content, **log)
        write_file(f"{str(self.log_path).removesuffix('.npz')}.npz", content.getvalue())

    def _report(self, returns: list[float], lengths: list[int]) -> None:
        mean, form = self.last_mean_reward, ".3g" if 0 < abs(self.last_mean_reward) < 0.1 else ".2f"
        lines = [
            f"Eval num_timesteps={self.num_timesteps}, episode_reward={mean:{form}} +/- {np.std(returns):{form}}",
            f"Episode length: {np.mean(lengths):.2f} +/- {np.std(lengths):.2f}",
        ]
        self.logger.record("eval/mean_reward", mean)
        self.logger.record("eval/mean_ep_length", np.mean(lengths))
        if self._is_success_buffer:
            lines.append(f"Success rate: {np.mean(self._is_success_buffer):.2%}")
            self.logger.record("eval/success_rate", np.mean(self._is_success_buffer))
        if self.verbose >= 1:
            print("\n".join(lines))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _keep_as_best(self) -> bool:
        if self.verbose >= 1:
            print("New best mean reward!")
        if self.best_model_save_path is not None:
            path = Path(self.best_model_save_path, "best_model.zip")
            if self.best_mean_reward == -np.inf and path.exists():  # Its return is unknown, and may be the higher one.
                _set_aside(path)
            self.model.save(str(path))
        self.best_mean_reward = self.last_mean_reward
        return self.callback_on_new_best is None or self.callback_on_new_best.on_step()


def _set_aside(path: Path) -> None:
    numbered = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(1))
    free = next(candidate for candidate in numbered if not candidate.exists())
    path.rename(free)
    warn_user(f"{path} was there already, and may be the better model. It is kept as {free.name}.")


class _MaskedModel:
    """Stands in for a model, and adds the environment's current masks to each `predict`."""

    def __init__(self, model: Any, env: VecEnv) -> None:
        self._model, self._env = model, env

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        masks: Any = read_masks(self._env)
        if all(isinstance(mask, np.ndarray) and mask.shape == masks[0].shape for mask in masks):
            masks = np.stack(masks)  # As sb3-contrib's MaskablePPO expects them.
        return self._model.predict(*args, action_masks=masks, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _policy(model: Any) -> Any:
    return getattr(model, "policy", model)


def _check_env(model: Any, env: VecEnv) -> None:
    check_autoreset(env, _policy(model))
    if getattr(_policy(model), "requires_masks", False) and not offers_masks(env):
        raise ValueError(
            "The training environment has `action_masks()`, but the evaluation environment has not. "
            "Make both the same way, with `ActionMasker` if you use it."
        )


def _with_masks(model: Any, env: VecEnv) -> Any:
    arguments = inspect.signature(model.predict).parameters
    passes_keywords_on = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    is_ours = hasattr(_policy(model), "requires_masks")
    wants_masks = "action_masks" in arguments or (passes_keywords_on and is_ours)
    has_choices = not all(isinstance(part, spaces.Box) for part in leaves(env.action_space).values())
    if not (wants_masks and has_choices and offers_masks(env)):
        return model
    return _MaskedModel(model, env)


def _made(given: AnyEnv) -> Any:
    """Return the environment. One that is made here gets a `Monitor`, as it would for training."""
    env = make_env(given() if is_maker(given) else given)  # type: ignore[operator]
    is_new = isinstance(given, str) or is_maker(given)
    return Monitor(env) if is_new and isinstance(env, gym.Env) and not is_wrapped(env, Monitor) else env


def _vectorized(given: gym.Env | VecEnv | VectorEnv, flattening: Flattening) -> VecEnv:
    env = make_env(given)
    flat = flat_env(env, flattening)
    if flat is not env:
        return wrap_env(flat, flattening, monitor_wrapper=False)
    return env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
