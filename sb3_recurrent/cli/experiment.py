"""rl-zoo's experiment manager, reading entries with our care and keeping statistics beside every model."""

import math
import shutil
import warnings
from collections import OrderedDict
from functools import partial
from pathlib import Path
from pprint import pprint
from typing import Any

import gymnasium as gym
from huggingface_sb3 import EnvironmentName
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, CheckpointCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.analysis.curves import RANKS_FILE
from sb3_recurrent.cli.entries import find_entry
from sb3_recurrent.cli.registration import ALGORITHMS
from sb3_recurrent.cli.runs import Settings
from sb3_recurrent.cli.statistics import BEST_STATISTICS, find_statistics, load_statistics
from sb3_recurrent.cli.values import evaluated, tidied
from sb3_recurrent.distributed import is_main, share, world_size
from sb3_recurrent.envs.nested import FlattenNestedObservation, is_nested


class Experiment(ExperimentManager):
    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        self._statistics = self._statistics_of(Path(self.trained_agent)) if self.continue_training else None
        self._read_entry()
        self._values = self._entry.mapped(evaluated)
        if is_main():
            self._claim_folder()
        self.seed, self.save_path = share((self.seed, self.save_path))
        self.params_path = f"{self.save_path}/{self.env_name}"
        result = None
        try:
            with self._entry.blaming():
                result = super().setup_experiment()
        finally:
            if result is None and is_main():  # After an error or before a search. It would pass for the latest run.
                shutil.rmtree(self.save_path)
        return result

    def _statistics_of(self, model_path: Path) -> Path | None:
        trained_on = Settings.of(model_path.parent).flags.get("env", self.env_name.gym_id)  # It may have been another task.
        return find_statistics(model_path, EnvironmentName(trained_on))

    def _read_entry(self) -> None:
        env_id = self.env_name.gym_id
        self._entry = entry = find_entry(self.args.conf_file, self.algo, env_id, self._is_atari)
        print(f"Hyperparameters: the entry `{entry.name}` of {entry.source}")
        if self.trial_id is not None:
            if not (self.storage and self.study_name):
                raise ValueError("--trial-id needs the --storage and --study-name of the search.")
            try:
                entry.update(self.load_trial(self.storage, self.study_name, self.trial_id), "--trial-id")
            except (KeyError, IndexError):
                raise ValueError(f"{self.storage} has no study {self.study_name!r} with a trial {self.trial_id}.") from None
        entry.update(self.custom_hyperparams or {}, "--hyperparams")
        if self.n_timesteps > 0:
            entry.update({"n_timesteps": self.n_timesteps}, "--n-timesteps")
        if self.env_kwargs:
            entry.update({"env_kwargs": self.env_kwargs}, "--env-kwargs")
        entry.check_keys(self.algo)
        entry.values = entry.mapped(partial(tidied, env_id=env_id))
        if self._statistics and not entry.values.get("normalize"):
            entry.update({"normalize": True}, "--trained-agent")  # Or the new run would not save the statistics that it uses.
        elif self.continue_training and entry.values.get("normalize") and not self._statistics:
            warnings.warn(
                f"{self.trained_agent} has no `VecNormalize` statistics beside it, so they start afresh.", stacklevel=1
            )

    def _claim_folder(self) -> None:
        """Runs that start together have all counted the same earlier runs."""
        number = int(Path(self.save_path).name.removeprefix(f"{self.env_name}_").partition("_")[0])
        Path(self.save_path).parent.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                return Path(self.save_path).mkdir()
            except FileExistsError:
                number += 1
                self.save_path = str(Path(self.log_path, f"{self.env_name}_{number}"))

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The values to use, and the values to save."""
        if self.verbose > 0:
            pprint(self._entry.values)
        self.eval_env_kwargs = self._eval_env_kwargs_args or self._values.get("env_kwargs", {})
        return self._values, OrderedDict(sorted(self._entry.values.items()))

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        # The zoo parses some schedules, and refuses `None` and functions there. Our algorithms read them all themselves.
        names = ("learning_rate", "clip_range", "clip_range_vf") if self.algo in ALGORITHMS else ()
        schedules = {name: hyperparams.pop(name) for name in names if name in hyperparams}
        hyperparams, wrapper, callbacks, vec_wrapper = super()._preprocess_hyperparams(hyperparams)

        def wrap(env: gym.Env) -> gym.Env:
            env = env if wrapper is None else wrapper(env)
            return FlattenNestedObservation(env) if is_nested(env.observation_space) else env

        return hyperparams | schedules, wrap, callbacks, vec_wrapper

    def create_log_folder(self) -> None:
        super().create_log_folder()
        if world_size() > 1:
            Path(self.save_path, RANKS_FILE).write_text(f"{world_size()}\n")

    def create_callbacks(self) -> None:
        n_given = len(self.callbacks)
        # Like `n_timesteps`, these count the steps of all ranks.
        self.save_freq, self.eval_freq = (math.ceil(steps / world_size()) for steps in (self.save_freq, self.eval_freq))
        super().create_callbacks()
        for callback in self.callbacks[n_given:]:
            if isinstance(callback, CheckpointCallback):
                callback.save_vecnormalize = True
            elif isinstance(callback, EvalCallback):
                paths = Path(self.params_path, "vecnormalize.pkl"), Path(self.save_path, BEST_STATISTICS)
                callback.callback_on_new_best = CallbackList(list(map(_SaveStatistics, paths)))

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        if self._statistics is None:
            return super()._maybe_normalize(env, eval_env)
        print(f"Loading the statistics {self._statistics}")
        normalizer = load_statistics(self._statistics, env)
        if eval_env:
            normalizer.training = normalizer.norm_reward = False
        return normalizer


class FollowingExperiment(Experiment):
    """For the ranks after the first, under `torchrun`. They train along, and write nothing."""

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        return super().create_envs(n_envs, eval_env, no_log=True)

    def _leave_to_main_rank(self, *_: Any, **__: Any) -> None:
        pass

    create_log_folder = create_callbacks = save_trained_model = _save_config = _leave_to_main_rank


class _SaveStatistics(BaseCallback):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def _on_step(self) -> bool:
        if normalizer := self.model.get_vec_normalize_env():
            normalizer.save(str(self.path))
        return True
