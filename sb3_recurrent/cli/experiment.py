"""rl-zoo's experiment manager, changed to check entries and to keep statistics beside every model."""

import copy
import io
import math
import pickle
import shutil
import uuid
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import forkserver
from pathlib import Path
from pprint import pprint
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import yaml
from huggingface_sb3 import EnvironmentName
from rl_zoo3.exp_manager import ExperimentManager
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, ProgressBarCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_recurrent.algorithms.auto import auto_arguments, policy_name_for
from sb3_recurrent.algorithms.off_policy import RecurrentOffPolicyAlgorithm
from sb3_recurrent.analysis.logs import RANKS_FILE
from sb3_recurrent.capacity import count_cores
from sb3_recurrent.checkpoints.other_files import read_pickle_file
from sb3_recurrent.checks import known_names, warn_user
from sb3_recurrent.cli.buffers import BUFFER_FILE, inherit_buffer, resume_buffer
from sb3_recurrent.cli.environments import (
    ExactMonitor,
    OneHotParts,
    ReportCutEpisodes,
    close_environment,
    start_workers,
    workers_for,
)
from sb3_recurrent.cli.helper_processes import start_elsewhere
from sb3_recurrent.cli.plan import Plan
from sb3_recurrent.cli.registration import ALGORITHMS, is_our_off_policy
from sb3_recurrent.cli.runs import find_statistics, has_normalizing_wrapper, latest_run_number, load_model, statistics_file
from sb3_recurrent.cli.saves import (
    Checkpoints,
    SaveBest,
    Saves,
    continue_evaluations,
    continue_monitors,
    continue_tensorboard,
    locked,
    rewind_monitors,
)
from sb3_recurrent.cli.settings import Settings
from sb3_recurrent.cli.signals import StopSignals
from sb3_recurrent.cli.values import merged
from sb3_recurrent.devices import faster_device
from sb3_recurrent.distributed import is_main, share, world_size
from sb3_recurrent.envs.nested import Flattening
from sb3_recurrent.evaluation import EvalCallback
from sb3_recurrent.files import write_file
from sb3_recurrent.vec_env.copies import Copies
from sb3_recurrent.vec_env.seeding import seed_for_evaluation, seed_for_training

_FIRST_EPISODE_FOR_CHOOSING = 2**27
"""The best model is chosen on episodes far beyond those that `evaluate` then measures it on."""
# The options of `VecNormalize` that may change between runs, and those that say which observations the network gets scaled.
_ADJUSTABLE = ("training", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon")
_LEARNT_WITH = ("norm_obs", "norm_obs_keys")


class Experiment(ExperimentManager):
    def __init__(self, plan: Plan, signals: StopSignals, cleanup: ExitStack, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._plan, self._entry, self._signals, self._cleanup = plan, plan.entry, signals, cleanup
        self._open_envs: list[VecEnv] = []
        self._steps_before = plan.start.steps if plan.start else 0
        self._run_seed = self.seed
        self._n_workers = plan.args.workers
        if plan.args.vec_env == "dummy" or self._n_workers:
            self.vec_env_class: Any = self._copies
        if plan.args.vec_env == "subproc" or self.algo == "ars":
            start_elsewhere(forkserver.ensure_running)
        if plan.start:  # The run's seed would replay its first episodes, and a neighbouring number another run's.
            self.seed = int(np.random.default_rng([self.seed, plan.start.steps]).integers(2**30, 2**31))

    def setup_experiment(self) -> tuple[BaseAlgorithm, dict[str, Any]] | None:
        if self._entry.source is None:
            class_name = ALGORITHMS[self.algo].model_class.__name__
            print(f"Hyperparameters: {self.env_name.gym_id} has no entry, so those of `{class_name}.auto` are used")
        else:
            print(f"Hyperparameters: the entry `{self._entry.name}` of {self._entry.source}")
        if self._plan.is_resumed:
            print(f"Resuming at step {self._steps_before:,} of {self._plan.budget:,}")
        self._statistics = None
        if self.continue_training:
            path, use_zip = Path(self.trained_agent), not has_normalizing_wrapper(self._entry.values, self._entry.trust)
            self._statistics = find_statistics(path, Settings.of(path).folder, self.args.allow_code, use_zip)
        self._follow_statistics()
        self._values = self._entry.evaluated()
        if is_main():
            self._claim_folder()
        self.seed, self.save_path = share((self.seed, self.save_path))
        self.params_path = f"{self.save_path}/{self.env_name}"
        self._saves = Saves(Path(self.save_path), self.env_name)
        result = None
        try:
            built = super().setup_experiment()
            if built and isinstance(built[0], RecurrentOffPolicyAlgorithm):
                built[0].check_buffer()  # A loaded model would wait until `learn`, and leave a run that cannot go on.
                self._load_buffer(built[0])
            result = built
        finally:
            if result is None:  # Setup failed, or a search follows.
                self._close_envs()  # First, since Windows deletes no open file.
                self._cleanup.close()
                if is_main() and not self._plan.is_resumed:
                    with suppress(OSError):
                        shutil.rmtree(self.save_path)  # If left, it would pass for the latest run.
        print(f"Device: {result[0].device if result else self.device}")
        if result and self.algo not in ALGORITHMS:  # SB3 has given them the seed, the seed plus 1, and so on.
            seed_for_training(self._open_envs[-1], self.seed)
        return result

    def _load_buffer(self, model: RecurrentOffPolicyAlgorithm) -> None:
        """Give the model the run's experience, which may be there before any model is; or else that of `--trained-agent`."""
        if self._saves.buffer.is_file():
            resume_buffer(model, self._saves.buffer)
        elif self.continue_training:
            inherit_buffer(model, Path(self.trained_agent).with_name(BUFFER_FILE))

    def learn(self, model: BaseAlgorithm) -> None:
        """Train, and save the model however that ends.

        The zoo's `learn` would first close the workers, which can fail or hang.
        """
        try:
            try:
                self._signals.is_holding = False
                with torch.enable_grad():  # An interrupt inside `no_grad`'s own code would leave gradients off for the caller.
                    self._train(model)
            finally:
                self._signals.is_holding = True
        except BaseException as error:
            for callback in self.callbacks:
                if isinstance(callback, ProgressBarCallback):
                    with suppress(Exception):
                        callback.on_training_end()
            # A signal may also end the workers, and so come as an error.
            if not (self._signals.received or isinstance(error, KeyboardInterrupt)):
                raise
        finally:
            try:
                self._save(model)
            finally:
                self._signals.is_holding = False
                self._close_envs()

    def _train(self, model: BaseAlgorithm) -> None:
        options: dict[str, Any] = {}
        if self.log_interval != -1:  # In the zoo -1 is the algorithm's default, and anything below it is never.
            options["log_interval"] = self.log_interval if self.log_interval > -1 else None
        if self.algo == "ars" and self.n_envs > 1:
            maker = copy.copy(self)  # It is pickled, so it leaves behind what belongs to this process.
            vars(maker).update(_cleanup=None, _signals=None, _open_envs=[], callbacks=[], vec_env_class=Copies)
            options["async_eval"] = AsyncEval([partial(maker.create_envs, 1, no_log=True)] * self.n_envs, model.policy)
        if self._plan.start:
            options["reset_num_timesteps"] = False
        if self._plan.folder:  # Runs that start together would all count the same earlier ones.
            options["tb_log_name"] = "_".join(self._plan.folder.resolve().parts[-2:])
        model.learn(max(self.n_timesteps - self._steps_before, 0), [*self.callbacks, _StopAtSignal(self._signals)], **options)

    def _save(self, model: Any) -> None:
        self._saves.save_final(model)
        if self.save_replay_buffer and self._has_zoos_buffer(model):
            model.save_replay_buffer(self._saves.buffer)
        with suppress(OSError):  # The terminal or the pipe may be gone.
            print(f"Saving to {self.save_path}")
            if model.num_timesteps < self._plan.budget:
                print(
                    f"Stopped at step {model.num_timesteps:,} of {self._plan.budget:,}. `train --resume` goes on from there."
                )

    def _has_zoos_buffer(self, model: BaseAlgorithm) -> bool:
        """Return whether the model's replay buffer is SB3's, which is a pickle and saved only on request."""
        return isinstance(model, OffPolicyAlgorithm) and self.algo not in ALGORITHMS

    def save_trained_model(self, model: BaseAlgorithm) -> None:
        """Do nothing, since `learn` has saved it."""

    def _save_config(self, saved_hyperparams: dict[str, Any]) -> None:
        self._signals.is_holding = True  # There is a model now, and `learn` will save it.
        if not self._plan.is_resumed:
            return super()._save_config(saved_hyperparams)
        if self._plan.is_extended:
            self._saves.keep_final()
        # The budget may have grown. The zoo would write in place, where a kill leaves half a file.
        flags = OrderedDict(sorted(self._plan.saved_flags.items()))
        for name, values in ("config.yml", saved_hyperparams), ("args.yml", flags):
            write_file(Path(self.params_path, name), yaml.dump(values).encode())

    def _load_pretrained_agent(self, hyperparams: dict[str, Any], env: VecEnv) -> BaseAlgorithm:
        """Load as the zoo does, but run no code from the model or its replay buffer unless that is allowed."""
        path = Path(self.trained_agent)
        options = {key: value for key, value in hyperparams.items() if key not in ("policy", "policy_kwargs")}
        options |= {"seed": self.seed, "tensorboard_log": self.tensorboard_log, "verbose": self.verbose}
        model = load_model(self.algo, path, env, str(self.device), self.args.allow_code, options)
        if self._has_zoos_buffer(model) and (buffer_file := path.with_name(BUFFER_FILE)).is_file():
            print(f"Loading {buffer_file}")
            checked = pickle.dumps(read_pickle_file(buffer_file, self.args.allow_code))  # SB3 takes only a pickle.
            model.load_replay_buffer(io.BytesIO(checked), self.truncate_last_trajectory)
        if self._plan.start and is_main():
            if self.tensorboard_log:
                continue_tensorboard(model, self._saves.tensorboard_folder(self.tensorboard_log))
            if self._has_zoos_buffer(model) and not model.replay_buffer.size():
                warn_user("The replay buffer starts empty. --save-replay-buffer saves it when a run ends.")
        return model

    def create_envs(self, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
        if self._n_workers is None and not eval_env:
            self._n_workers = self._choose_workers()
            if self._n_workers:
                print(f"Workers: {self._n_workers}, since the environment is slow. --workers 0 keeps it in this process.")
        env = super().create_envs(n_envs, eval_env, no_log)
        if eval_env:
            seed_for_evaluation(env, self._run_seed, _FIRST_EPISODE_FOR_CHOOSING)
        elif self.algo not in ALGORITHMS:  # For a search, which does not seed its models. Ours do this themselves.
            seed_for_training(env, self.seed)
        if not self.optimize_hyperparameters:  # A search closes its own environments.
            self._open_envs.append(env)
        return env

    def _copies(self, env_fns: list[Callable[[], gym.Env]]) -> VecEnv:
        """Return the environments in any workers, unless there is only one, as for evaluation."""
        return start_workers(env_fns, self._n_workers) if self._n_workers and len(env_fns) > 1 else Copies(env_fns)

    def _choose_workers(self) -> int:
        """Return how many workers would pay. A search, ARS and `torchrun` have processes of their own."""
        may_reach_into_copies = self.specified_callbacks or self.vec_env_wrapper
        has_processes = self.args.vec_env == "subproc" or self.optimize_hyperparameters or self.algo == "ars"
        if self.n_envs == 1 or may_reach_into_copies or has_processes or world_size() > 1:
            return 0
        make = partial(gym.spec(self.env_name.gym_id).make, **self.env_kwargs)
        make_spare = partial(make_vec_env, make, wrapper_class=self.env_wrapper, seed=self.seed)
        n_cores = self.args.num_threads if self.args.num_threads > 0 else count_cores()
        return workers_for(make_spare, self._cleanup, self.n_envs, self.n_timesteps - self._steps_before, n_cores)

    def _close_envs(self) -> None:
        while self._open_envs:
            close_environment(self._open_envs.pop())

    def _follow_statistics(self) -> None:
        """Keep `normalize` on for a model that was trained with it, and warn where model and entry disagree."""
        entry = self._entry
        self._entry_normalizes = bool(entry.values.get("normalize"))
        if self._statistics and not self._entry_normalizes:
            if entry.values.get("normalize") is False:
                warn_user("`normalize` is off, but the model was trained with it, so it stays on.")
            entry.update({"normalize": True}, "--trained-agent")  # Or the new run would not save the statistics that it uses.
        elif self.continue_training and self._entry_normalizes and not self._statistics:
            if self._plan.start:  # Training on other statistics would ruin the run's model.
                raise FileNotFoundError(
                    f"{self.trained_agent} was trained with `normalize`, but {statistics_file(Path(self.trained_agent))} is "
                    "missing. Restore that file, or start a new run from the model with --trained-agent."
                )
            warn_user(f"{self.trained_agent} has no `VecNormalize` statistics, so they start afresh.")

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
        flattening = Flattening.of(hyperparams)
        is_stacked, is_atari, seconds_before = self.frame_stack is not None, self._is_atari, 0.0
        if self._plan.start and is_main():
            # A wrapper may repeat actions, and the `Monitor` below it then counts more steps than the model.
            most_steps = math.inf if wrapper or vec_wrapper else self._steps_before / (self.n_envs * world_size())
            rewind_monitors(Path(self.save_path), self._saves.log_sizes(self._steps_before), most_steps)
            self.monitor_kwargs = (self.monitor_kwargs or {}) | {"override_existing": False}
            seconds_before = continue_monitors(Path(self.save_path), self.n_envs, self.monitor_kwargs)

        def wrap(monitor: Monitor) -> gym.Env:
            monitor.t_start -= seconds_before  # Its clock goes on.
            env: gym.Env = ExactMonitor(monitor)
            if wrapper is not None:  # In Atari games, what a wrapper ends is only a life.
                env = wrapper(env) if is_atari else ReportCutEpisodes(wrapper(env))
            env = flattening.wrap(env)
            return OneHotParts(env) if is_stacked else env

        return hyperparams | schedules, wrap, callbacks, vec_wrapper

    def _preprocess_action_noise(self, hyperparams: dict[str, Any], saved: dict[str, Any], env: VecEnv) -> dict[str, Any]:
        """Add `auto`'s settings and choose the device. The zoo calls this with the environment, just before the model."""
        hyperparams = super()._preprocess_action_noise(hyperparams, saved, env)
        if self.continue_training:  # The file has the settings.
            return hyperparams
        if self._entry.is_auto:
            hyperparams = self._auto_arguments(env, hyperparams)
        if self.device == "auto" and self.algo in ALGORITHMS:
            self.device = faster_device(env.observation_space, hyperparams.get("policy_kwargs"), hyperparams["policy"])
        return hyperparams

    def _auto_arguments(self, env: VecEnv, given: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that the algorithm's `auto` would give its constructor."""
        if is_our_off_policy(self.algo):
            return {"policy": policy_name_for(env.observation_space)} | given
        return auto_arguments(env, given)

    def create_log_folder(self) -> None:
        super().create_log_folder()
        if world_size() > 1:
            Path(self.save_path, RANKS_FILE).write_text(f"{world_size()}\n")

    def create_callbacks(self) -> None:
        # Like `n_timesteps`, the two frequencies count the steps of all ranks.
        n_envs, save_freq, n_given = self.n_envs * world_size(), self.save_freq, len(self.callbacks)
        self.save_freq, self.eval_freq = -1, math.ceil(self.eval_freq / world_size())
        for given in self.callbacks:
            if isinstance(given, CheckpointCallback):  # It writes several files that belong together.
                given._on_step = self._signals.held()(given._on_step)  # type: ignore[method-assign]
        super().create_callbacks()
        if save_freq is None or save_freq > 0:
            self.callbacks.append(Checkpoints(self._saves, self._signals, max(save_freq // n_envs, 1) if save_freq else 0))
        for callback in self.callbacks[n_given:]:
            callback.n_calls = self._steps_before // n_envs
            if isinstance(callback, EvalCallback):
                callback.max_steps = self.args.eval_max_steps
                self._take_over_best(callback)
                if not self._comes_due(callback.eval_freq * n_envs):
                    print("The run ends before --eval-freq comes due, so it is evaluated only at its end.")
                    callback.eval_freq = math.inf  # type: ignore[assignment]  # Or `learn` would advise in other units.
        if save_freq and save_freq > 0 and not self._comes_due(save_freq):
            better = max((self.n_timesteps - self._steps_before) // 10, 1)
            warn_user(f"The run ends before --save-freq {save_freq} comes due. Use {better}, for example.")

    def _comes_due(self, n_steps: int) -> bool:
        """Return whether a multiple of `n_steps` lies in what is left of the run."""
        return self.n_timesteps // n_steps > self._steps_before // n_steps

    def _take_over_best(self, callback: EvalCallback) -> None:
        """Have the best model saved with its statistics and its return, and in a resumed run only by a better one."""
        callback.best_model_save_path, callback.callback_on_new_best = None, SaveBest(self._saves, self._signals)
        callback.callback_on_new_best.parent = callback
        if self._plan.start:
            evaluations = continue_evaluations(callback, Path(self.save_path), self._steps_before)
            callback.best_mean_reward = self._saves.return_to_beat(evaluations)

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """Wrap in `VecNormalize`. The zoo would unpickle any `ENV/vecnormalize.pkl`, even in the working folder."""
        if not self.normalize:
            return env
        if self._statistics is None:
            normalizer = VecNormalize(env, **self.normalize_kwargs)
        else:
            print(f"Loading the statistics of {self._statistics.source}")
            normalizer = self._statistics.around(env)
            both = {"norm_obs": True, "norm_reward": True} if self._entry_normalizes else {}
            _apply_options(normalizer, both | self.normalize_kwargs)  # The zoo has added the entry's `gamma`.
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


def _apply_options(normalizer: VecNormalize, options: dict[str, Any]) -> None:
    """Give saved statistics the options of an entry's `normalize`. Warn about those that the network could not follow."""
    known_names("key of `normalize`", options, _ADJUSTABLE + _LEARNT_WITH)
    for name, value in options.items():
        if name in _ADJUSTABLE:
            setattr(normalizer, name, value)
        elif value is not None and value != (saved := getattr(normalizer, name)):
            warn_user(f"`normalize` has `{name}={value}`, but the model was trained with {saved}, which stays.")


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
        if self._signals.received:
            raise KeyboardInterrupt  # After `False` there would be a last evaluation, for which a scheduler may not wait.
        return True
