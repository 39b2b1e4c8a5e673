"""rl-zoo's experiment manager, changed to check entries and to keep statistics beside every model."""

import math
import shutil
import uuid
import warnings
from collections import OrderedDict
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from pprint import pprint
from typing import Any

import gymnasium as gym
import torch
import yaml
from huggingface_sb3 import EnvironmentName
from rl_zoo3.exp_manager import ExperimentManager
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.algorithms.auto import auto_arguments
from sb3_recurrent.analysis.logs import RANKS_FILE
from sb3_recurrent.cli.closing import close_environment
from sb3_recurrent.cli.continuing import continue_evaluations, continue_monitors, continue_tensorboard, rewind_monitors
from sb3_recurrent.cli.plan import Plan
from sb3_recurrent.cli.registration import ALGORITHMS
from sb3_recurrent.cli.runs import Settings, latest_run_number
from sb3_recurrent.cli.saves import Checkpoints, CompleteBest, Saves, locked
from sb3_recurrent.cli.signals import StopSignals
from sb3_recurrent.cli.stacking import OneHotParts
from sb3_recurrent.cli.statistics import apply_options, find_statistics, load_statistics
from sb3_recurrent.cli.values import evaluated, merged
from sb3_recurrent.distributed import is_main, share, world_size
from sb3_recurrent.envs.nested import FlattenNestedObservation, is_nested
from sb3_recurrent.files import write_file


class Experiment(ExperimentManager):
    def __init__(self, plan: Plan, signals: StopSignals, cleanup: ExitStack, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._plan, self._entry, self._signals, self._cleanup = plan, plan.entry, signals, cleanup
        self._open_envs: list[VecEnv] = []
        self._steps_before = plan.start.steps if plan.start else 0
        if plan.start:
            self.seed = (self.seed + plan.start.steps) % 2**31  # The first seed would replay the run's first episodes.

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        if self._entry.source is None:
            print(f"Hyperparameters: {self.env_name.gym_id} has no entry, so those of `RecurrentPPO.auto` are used")
        else:
            print(f"Hyperparameters: the entry `{self._entry.name}` of {self._entry.source}")
        if self._plan.is_resumed:
            print(f"Resuming at step {self._steps_before:,} of {self._plan.budget:,}")
        self._statistics = self._statistics_of(Path(self.trained_agent)) if self.continue_training else None
        self._follow_statistics()
        self._values = self._entry.mapped(evaluated)
        if is_main():
            self._claim_folder()
        self.seed, self.save_path = share((self.seed, self.save_path))
        self.params_path = f"{self.save_path}/{self.env_name}"
        self._saves = Saves(Path(self.save_path), self.env_name)
        result = None
        try:
            with self._entry.blaming():
                result = super().setup_experiment()
        finally:
            if result is None:  # Setup failed, or a search follows.
                self._close_envs()  # First, since Windows deletes no open file.
                self._cleanup.close()
                if is_main() and not self._plan.is_resumed:
                    with suppress(OSError):
                        shutil.rmtree(self.save_path)  # If left, it would pass for the latest run.
        return result

    def learn(self, model: BaseAlgorithm) -> None:
        """Train, and save the model however that ends.

        The zoo's `learn` would first close the workers, which can fail or hang.
        """
        # These write several files that belong together, so a signal waits for them.
        writers: list[Any] = [Saves.save_checkpoint, CheckpointCallback._on_step, EvalCallback._on_step]
        self._signals.hold(except_in=[Experiment._train, evaluate_policy], even_in=writers)
        try:
            with torch.enable_grad():  # An interrupt inside `no_grad`'s own code would leave gradients off for the caller.
                self._train(model)
        except BaseException as error:
            if self.callbacks:
                with suppress(Exception):
                    self.callbacks[0].on_training_end()  # As the zoo does, to take down its progress bar.
            # A signal may also end the workers, and so come as an error.
            if not (self._signals.received or isinstance(error, KeyboardInterrupt)):
                raise
        finally:
            try:
                self._save(model)
            finally:
                self._signals.release()
                self._close_envs()

    def _train(self, model: BaseAlgorithm) -> None:
        options: dict[str, Any] = {}
        if self.log_interval != -1:  # In the zoo -1 is the algorithm's default, and anything below it is never.
            options["log_interval"] = self.log_interval if self.log_interval > -1 else None
        if self.algo == "ars" and self.n_envs > 1:
            options["async_eval"] = AsyncEval([partial(self.create_envs, 1, no_log=True)] * self.n_envs, model.policy)
        if self._plan.start:
            options["reset_num_timesteps"] = False
        if self._plan.folder:  # Runs that start together would all count the same earlier ones.
            options["tb_log_name"] = "_".join(self._plan.folder.resolve().parts[-2:])
        model.learn(max(self.n_timesteps - self._steps_before, 0), [*self.callbacks, _StopAtSignal(self._signals)], **options)

    def _save(self, model: Any) -> None:
        self._saves.save_final(model)
        if self.save_replay_buffer and hasattr(model, "save_replay_buffer"):
            model.save_replay_buffer(Path(self.save_path, "replay_buffer.pkl"))
        with suppress(OSError):  # The terminal or the pipe may be gone.
            print(f"Saving to {self.save_path}")

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        """Do nothing, since `learn` has saved it."""

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        self._signals.hold()  # There is a model now, and `learn` will save it.
        if not self._plan.is_resumed:
            return super()._save_config(saved_hyperparams)
        # The budget may have grown. The zoo would write in place, where a kill leaves half a file.
        flags = OrderedDict(sorted(vars(self._plan.args).items()))
        for name, values in ("config.yml", saved_hyperparams), ("args.yml", flags):
            write_file(Path(self.params_path, name), yaml.dump(values).encode())

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        model = super()._load_pretrained_agent(hyperparams, env)
        if self._plan.start and is_main():
            continue_tensorboard(model, self._saves.tensorboard_folder())
            if getattr(model, "replay_buffer", None) and not model.replay_buffer.size():  # type: ignore[attr-defined]
                warnings.warn("The replay buffer starts empty. --save-replay-buffer saves it when a run ends.", stacklevel=1)
        return model

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        env = super().create_envs(n_envs, eval_env, no_log)
        if not self.optimize_hyperparameters:  # A search closes its own environments.
            self._open_envs.append(env)
        return env

    def _close_envs(self) -> None:
        while self._open_envs:
            close_environment(self._open_envs.pop())

    def _statistics_of(self, model_path: Path) -> Path | None:
        trained_on = Settings.of(model_path.parent).flags.get("env", self.env_name.gym_id)  # It may have been another task.
        return find_statistics(model_path, EnvironmentName(trained_on))

    def _follow_statistics(self) -> None:
        """Keep `normalize` on for a model that was trained with it, and warn where model and entry disagree."""
        entry = self._entry
        self._entry_normalizes = bool(entry.values.get("normalize"))
        if self._statistics and not self._entry_normalizes:
            if entry.values.get("normalize") is False:
                warnings.warn("`normalize` is off, but the model was trained with it, so it stays on.", stacklevel=1)
            entry.update({"normalize": True}, "--trained-agent")  # Or the new run would not save the statistics that it uses.
        elif self.continue_training and self._entry_normalizes and not self._statistics:
            warnings.warn(
                f"{self.trained_agent} has no `VecNormalize` statistics beside it, so they start afresh.", stacklevel=1
            )

    def _claim_folder(self) -> None:
        if folder := self._plan.folder:
            folder.mkdir(parents=True, exist_ok=True)
        else:
            folder = claim_folder(Path(self.log_path), self.env_name.gym_id, self.args.uuid)
        self._cleanup.enter_context(locked(folder))
        self.save_path = str(folder)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the values to use, and the values to save."""
        if self.verbose > 0:
            pprint(self._entry.values)
        env_kwargs = self._values.get("env_kwargs", self.env_kwargs)  # The zoo's script saves the flag apart.
        self.eval_env_kwargs = merged("env_kwargs", env_kwargs, self._eval_env_kwargs_args) or env_kwargs
        return self._values, OrderedDict(sorted(self._entry.values.items()))

    def _preprocess_hyperparams(self, hyperparams: dict[str, Any]) -> Any:
        # The zoo parses some schedules, and refuses `None` and functions there. Our algorithms read them all themselves.
        names = ("learning_rate", "clip_range", "clip_range_vf") if self.algo in ALGORITHMS else ()
        schedules = {name: hyperparams.pop(name) for name in names if name in hyperparams}
        hyperparams.pop("auto", None)
        hyperparams, wrapper, callbacks, vec_wrapper = super()._preprocess_hyperparams(hyperparams)
        is_stacked, seconds_before = self.frame_stack is not None, 0.0
        if self._plan.start and is_main():
            # A wrapper may repeat actions, and the `Monitor` below it then counts more steps than the model.
            most_steps = math.inf if wrapper or vec_wrapper else self._steps_before / (self.n_envs * world_size())
            rewind_monitors(Path(self.save_path), self._saves.log_sizes(self._steps_before), most_steps)
            self.monitor_kwargs = (self.monitor_kwargs or {}) | {"override_existing": False}
            seconds_before = continue_monitors(Path(self.save_path), self.n_envs, self.monitor_kwargs)

        def wrap(env: gym.Env) -> gym.Env:
            env.t_start -= seconds_before  # type: ignore[attr-defined]  # It is the `Monitor`, whose clock goes on.
            env = env if wrapper is None else wrapper(env)
            env = FlattenNestedObservation(env) if is_nested(env.observation_space) else env
            return OneHotParts(env) if is_stacked else env

        return hyperparams | schedules, wrap, callbacks, vec_wrapper

    def _preprocess_action_noise(self, hyperparams: dict[str, Any], saved: dict[str, Any], env: VecEnv) -> dict[str, Any]:
        """Add `auto`'s settings. The zoo calls this once it has the environment, just before it builds or loads the model."""
        hyperparams = super()._preprocess_action_noise(hyperparams, saved, env)
        if not self._entry.is_auto:
            return hyperparams
        if self.continue_training:
            return {"policy": None} | hyperparams  # The file has the settings. The zoo deletes this key, and needs it there.
        return auto_arguments(env, self.n_envs, hyperparams)

    def create_log_folder(self) -> None:
        super().create_log_folder()
        if world_size() > 1:
            Path(self.save_path, RANKS_FILE).write_text(f"{world_size()}\n")

    def create_callbacks(self) -> None:
        # Like `n_timesteps`, the two frequencies count the steps of all ranks.
        n_envs, save_freq, n_given = self.n_envs * world_size(), self.save_freq, len(self.callbacks)
        self.save_freq, self.eval_freq = -1, math.ceil(self.eval_freq / world_size())
        super().create_callbacks()
        if save_freq is None or save_freq > 0:
            self.callbacks.append(Checkpoints(self._saves, max(save_freq // n_envs, 1) if save_freq else 0))
        for callback in self.callbacks[n_given:]:
            callback.n_calls = self._steps_before // n_envs
            if isinstance(callback, EvalCallback):
                callback.callback_on_new_best = CompleteBest(self._saves)
                if self._plan.start:
                    continue_evaluations(callback, Path(self.save_path), self._steps_before)

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        if self._statistics is None:
            return super()._maybe_normalize(env, eval_env)
        print(f"Loading the statistics {self._statistics}")
        normalizer = load_statistics(self._statistics, env)
        both = {"norm_obs": True, "norm_reward": True} if self._entry_normalizes else {}
        apply_options(normalizer, both | self.normalize_kwargs)  # The zoo has added the entry's `gamma`.
        if eval_env:
            normalizer.training = normalizer.norm_reward = False
        return normalizer


class FollowingExperiment(Experiment):
    """The experiment of the ranks after the first, under `torchrun`. They train along, and write nothing."""

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        return super().create_envs(n_envs, eval_env, no_log=True)

    def _leave_to_main_rank(self, *_: Any, **__: Any) -> None:
        pass

    create_log_folder = create_callbacks = _save = _save_config = _leave_to_main_rank


def claim_folder(runs: Path, env_id: str, is_unique: bool) -> Path:
    """Create a run's folder under the next free number. Runs that start together have all counted the same earlier runs."""
    env_name, suffix = EnvironmentName(env_id), f"_{uuid.uuid4()}" if is_unique else ""
    number = latest_run_number(runs, env_name)
    runs.mkdir(parents=True, exist_ok=True)
    while True:
        number += 1
        with suppress(FileExistsError):
            (folder := runs / f"{env_name}_{number}{suffix}").mkdir()
            return folder


class _StopAtSignal(BaseCallback):
    """Ends training after a signal that had to wait, or whose `KeyboardInterrupt` the environment has swallowed."""

    def __init__(self, signals: StopSignals) -> None:
        super().__init__()
        self._signals = signals

    def _on_step(self) -> bool:
        return not self._signals.received
