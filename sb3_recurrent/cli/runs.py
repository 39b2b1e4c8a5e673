"""Opening and playing what `train` or rl-zoo left behind: the model, its statistics and its environment.

Our zips hold their `VecNormalize` statistics. Other models have a file in their run's folder: the zoo keeps one, which the
final model's statistics overwrite, and `train` adds one for each checkpoint and the best model.
"""

import argparse
import copy
import glob
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rl_zoo3
import torch
from gymnasium.wrappers import NormalizeObservation
from huggingface_sb3 import EnvironmentName
from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, VecNormalize, unwrap_vec_normalize

from sb3_recurrent.analysis.progress import Progress
from sb3_recurrent.checkpoints.other_files import (
    load_other_model,
    read_statistics,
    saved_algorithm,
    saved_flattening,
    saved_statistics,
)
from sb3_recurrent.checks import choice, warn_user
from sb3_recurrent.cli.environments import ExactMonitor, OneHotParts
from sb3_recurrent.cli.registration import ALGORITHMS, DEFAULT_ALGORITHM, register
from sb3_recurrent.cli.settings import Settings
from sb3_recurrent.cli.trust import Trust, listed
from sb3_recurrent.cli.values import merged, tidied
from sb3_recurrent.deploy.models import had_normalized_observations
from sb3_recurrent.envs import FlattenNestedObservation
from sb3_recurrent.vec_env.episodes import play
from sb3_recurrent.vec_env.masks import read_masks
from sb3_recurrent.vec_env.seeding import seed_for_evaluation
from sb3_recurrent.vec_env.step_limit import COMMANDS_MAX_STEPS, give_up_games, return_so_far, warn_if_endless

_DEFAULT_ENV = "CartPole-v1"


class Statistics(NamedTuple):
    normalizer: VecNormalize
    """It has no environment."""
    source: Path

    @classmethod
    def of_file(cls, path: Path, allow_code: bool) -> "Statistics":
        return cls(read_statistics(path, allow_code), path)

    def around(self, env: VecEnv) -> VecNormalize:
        """Wrap an environment in a copy of them."""
        normalizer = object.__new__(type(self.normalizer))  # `copy` fails on a wrapper that wraps nothing.
        vars(normalizer).update(copy.deepcopy(vars(self.normalizer)))
        try:
            normalizer.set_venv(env)
        except (AssertionError, ValueError) as error:
            raise ValueError(f"The statistics in {self.source} are for other observations ({error}).") from error
        return normalizer


def has_normalizing_wrapper(entry: dict[str, Any], trust: Trust) -> bool:
    """Return whether an entry lists a wrapper that normalises. `load` gives the zip's copy of the statistics to that one."""
    classes = [trust.component(key, item)[0] for key in ("env_wrapper", "vec_env_wrapper") for item in listed(entry, key)]
    return any(isinstance(kind, type) and issubclass(kind, (NormalizeObservation, VecNormalize)) for kind in classes)


def find_statistics(model_path: Path, settings_folder: Path | None, allow_code: bool, use_zip: bool) -> Statistics | None:
    """Return the zip's copy; or else the model's own file; or else its run's, with a warning; or else `None`."""
    if use_zip and (in_zip := saved_statistics(model_path, allow_code)) is not None:
        return Statistics(in_zip, model_path)
    if (own := statistics_file(model_path)).is_file():
        return Statistics.of_file(own, allow_code)
    if settings_folder is None or not (of_run := settings_folder / "vecnormalize.pkl").is_file():
        return None
    warn_user(f"{model_path} has no {own.name}, so {of_run} is used. It may be from another time in the run.")
    return Statistics.of_file(of_run, allow_code)


def statistics_file(model_path: Path) -> Path:
    """Return where a run keeps the statistics of one of its models."""
    if model_path.name == "best_model.zip":
        return model_path.with_name("best_model_vecnormalize.pkl")
    if checkpoint := re.fullmatch(r"(.+)_(\d+_steps)\.zip", model_path.name):  # As `CheckpointCallback` names them.
        return model_path.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl")
    return model_path.with_suffix("") / "vecnormalize.pkl"


class Run:
    """The model that a command line points to."""

    def __init__(self, args: argparse.Namespace) -> None:
        register()
        self._args, self._trust = args, Trust(args.allow_code, tuple(args.gym_packages))
        given = _latest_run(args) if args.run is None else Path(args.run)
        if Path(f"{given}.zip").is_file():  # As in SB3. A run also has a folder of that name.
            given = Path(f"{given}.zip")
        if not given.exists():
            raise FileNotFoundError(f"There is no run or model at {given}.")
        self.settings = settings = Settings.of(given, args.env)
        self.env_id = args.env or self._flag("env", None if args.run else _DEFAULT_ENV)
        trained_on = settings.folder.name if settings.folder else EnvironmentName(self.env_id or _DEFAULT_ENV)
        self.model_path = _chosen_model(given, trained_on, args)
        # `export` makes no environment, and so needs the run's packages only for a class in the model's file.
        self._trust.import_packages(self._flag("gym_packages", []) if args.allow_code else [])

    def _flag(self, name: str, default: Any) -> Any:
        return self.settings.flags.get(name) or default

    def _algo_in_zip(self) -> str:
        saved = saved_algorithm(self.model_path, self._args.allow_code)
        return next((algo for algo in ALGORITHMS if rl_zoo3.ALGOS[algo].__name__ == saved), DEFAULT_ALGORITHM)

    def statistics(self, use_zip: bool = True) -> Statistics | None:
        """Return the statistics that the command line chooses, or else the model's own."""
        args = self._args
        if args.no_normalize:
            return None
        if args.vec_normalize:
            return Statistics.of_file(args.vec_normalize, args.allow_code)
        found = find_statistics(self.model_path, self.settings.folder, args.allow_code, use_zip)
        if found is None and self.settings.hyperparams.get("normalize"):
            raise FileNotFoundError(
                f"{self.model_path} was trained with `normalize`, but its `vecnormalize.pkl` is missing. "
                "Name one with --vec-normalize."
            )
        return found

    def load_model(self, env: VecEnv | None = None) -> Any:
        args = self._args
        if getattr(args, "num_threads", 0) > 0:
            torch.set_num_threads(args.num_threads)
        # As in the zoo: schedules are not needed, and their pickles may be from another version of Python.
        unneeded = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}
        options: dict[str, Any] = {"custom_objects": unneeded, "seed": getattr(args, "seed", 0), "verbose": 0}
        algo = choice("--algo", args.algo or self._flag("algo", None) or self._algo_in_zip(), rl_zoo3.ALGOS)
        if issubclass(rl_zoo3.ALGOS[algo], OffPolicyAlgorithm):
            options["buffer_size"] = 1
        model = load_model(algo, self.model_path, env, args.device, args.allow_code, options)
        print(f"Loaded {self.model_path} on {model.device}")
        return model

    def make_env(self, n_envs: int, render_mode: str | None = None, log_dir: str | None = None) -> VecEnv:
        """Return the environment as it was in training, with this model's statistics, frozen."""
        if self.env_id is None:
            raise ValueError(f"{self.model_path} is not a run's model, so say which environment it is for, with --env.")
        self._trust.import_packages(self._flag("gym_packages", []))
        self._trust.require_env(self.env_id)
        n_frames = self.settings.hyperparams.get("frame_stack")
        flattening = saved_flattening(self.model_path, self._args.allow_code)
        wrappers = [ExactMonitor, *self._wrappers("env_wrapper"), {FlattenNestedObservation: flattening._asdict()}]
        wrappers += [OneHotParts] if n_frames else []
        saved_kwargs = self._trust.built("env_kwargs", self.settings.env_kwargs)
        env_kwargs = merged("env_kwargs", saved_kwargs, self._args.env_kwargs) or saved_kwargs
        env = rl_zoo3.create_test_env(
            self.env_id,
            n_envs,
            seed=self._args.seed,
            log_dir=log_dir,
            should_render=False,
            hyperparams={"env_wrapper": wrappers, "vec_env_wrapper": self._wrappers("vec_env_wrapper")},
            env_kwargs=(env_kwargs | {"render_mode": render_mode}) if render_mode else env_kwargs,
            vec_env_cls=DummyVecEnv,
        )
        if statistics := self.statistics(use_zip=not has_normalizing_wrapper(self.settings.hyperparams, self._trust)):
            env = statistics.around(env)
            env.training, env.norm_reward = False, getattr(self._args, "norm_reward", False)
        elif self._args.no_normalize:
            env = VecNormalize(env, training=False, norm_obs=False, norm_reward=False)  # It marks the choice as meant.
        return VecFrameStack(env, n_frames) if n_frames else env

    def _wrappers(self, key: str) -> list[Any]:
        """Return the wrappers that the run lists under a key, as the zoo takes them."""
        return tidied(key, listed(self.settings.hyperparams, key), self.env_id, self._trust)

    @property
    def is_atari(self) -> bool:
        return ExperimentManager.is_atari(self.env_id)

    @property
    def is_deterministic(self) -> bool:
        usually_sampled = self.is_atari or ExperimentManager.is_minigrid(self.env_id)
        return not self._args.stochastic and (self._args.deterministic or not usually_sampled)


def load_model(algo: str, path: Path, env: VecEnv | None, device: str, allow_code: bool, options: dict[str, Any]) -> Any:
    """Load a model of ours or of one of the zoo's algorithms."""
    model_class: Any = rl_zoo3.ALGOS[algo]
    if algo not in ALGORITHMS:
        return load_other_model(model_class, path, env, device, allow_code=allow_code, **options)
    return model_class.load(path, env, device, allow_code=allow_code, **options)


def latest_run_number(runs: str | Path, env_name: Any) -> int:
    """Return the highest number among the environment's runs in a folder, or 0."""
    return rl_zoo3.get_latest_run_id(glob.escape(str(runs)), env_name)  # The zoo takes the folder's name for a pattern.


def _latest_run(args: argparse.Namespace) -> Path:
    runs, env_name = Path(args.folder, args.algo or DEFAULT_ALGORITHM), EnvironmentName(args.env or _DEFAULT_ENV)
    if args.exp_id < 0:
        return runs
    if not (number := args.exp_id or latest_run_number(runs, env_name)):
        raise FileNotFoundError(f"{runs} has no run of {env_name}. Check --env, --algo and --folder, or give the run's path.")
    return runs / f"{env_name}_{number}"


def _chosen_model(given: Path, env_name: str, args: argparse.Namespace) -> Path:
    if given.is_dir():
        return _model_in(given, env_name, args)
    if args.load_best or args.load_last_checkpoint or args.load_checkpoint is not None:
        raise ValueError(f"The --load flags choose among the models in a run's folder, but {given} is one model.")
    return given


def _model_in(folder: Path, env_name: str, args: argparse.Namespace) -> Path:
    if args.load_last_checkpoint:
        checkpoints = [path for path in folder.iterdir() if re.fullmatch(r"(rl_model|checkpoint)_\d+_steps\.zip", path.name)]
        checkpoints.sort(key=lambda path: (int(path.name.split("_")[-2]), path))
        path = checkpoints[-1] if checkpoints else folder / "rl_model_*_steps.zip"
    elif args.load_checkpoint is not None:
        finished = folder / f"finished_{args.load_checkpoint}_steps.zip"
        path = finished if finished.is_file() else folder / f"rl_model_{args.load_checkpoint}_steps.zip"
    else:
        path = folder / ("best_model.zip" if args.load_best else f"{env_name}.zip")
    if not path.is_file():
        found = ", ".join(sorted(model.name for model in folder.glob("*.zip")))
        advice = (
            f"It has: {found}. Give the path of one, or go on with `train --resume`." if found else "It has no model at all."
        )
        raise FileNotFoundError(f"{folder} has no {path.name}. {advice}")
    return path


class Episode(NamedTuple):
    env_index: int
    score: float
    """The return, in the environment's own rewards."""
    total: float
    """The sum of the rewards as the wrappers passed them on."""
    length: int
    is_success: Any


class Player:
    """A run's model in its environments. It carries the memory's state and the action masks."""

    def __init__(self, run: Run, env: VecEnv) -> None:
        self.model = run.load_model(env)
        self.env: VecEnv = self.model.get_env()
        self.is_deterministic, self._is_atari = run.is_deterministic, run.is_atari
        has_normalizer = unwrap_vec_normalize(env) or env.has_attr("obs_rms")
        if had_normalized_observations(self.model) and not has_normalizer:
            raise ValueError(
                f"{run.model_path} was trained under `VecNormalize`, and has no copy of the statistics. "
                "Name their file with --vec-normalize, or give --no-normalize."
            )

    def steps(self, before_step: Callable[[], None] = lambda: None) -> Iterator[list[Episode]]:
        """Reset the environments and the memory, then yield at each step the episodes that it ended."""
        state, has_masks = None, getattr(self.model.policy, "requires_masks", False)

        def act(obs: Any, starts: np.ndarray) -> np.ndarray:
            nonlocal state
            before_step()
            masks = {"action_masks": read_masks(self.env)} if has_masks else {}
            actions, state = self.model.predict(obs, state, starts, self.is_deterministic, **masks)
            return actions

        self._totals = totals = np.zeros(self.env.num_envs)
        lengths = np.zeros(self.env.num_envs, dtype=int)
        for outcome in play(self.env, act):
            totals += outcome.rewards
            lengths += 1
            ended = []
            for index in np.flatnonzero(outcome.dones):
                # `Monitor` knows the true score and a lost Atari life from a lost game, but not where a wrapper cuts in.
                if "episode" not in (info := outcome.infos[index]) and self._is_atari:
                    continue
                logged = info.get("episode", {"r": totals[index], "l": lengths[index]})
                ended.append(Episode(int(index), logged["r"], totals[index], logged["l"], info.get("is_success")))
                totals[index] = lengths[index] = 0
            yield ended

    def returns(self, seed: int, first: int, n_in_a_row: int, max_steps: int | None, progress: Progress) -> np.ndarray:
        """Return each environment's mean return over `n_in_a_row` episodes. Environment `e` begins with number `first + e`."""
        give_up_games(self.env)
        seed_for_evaluation(self.env, seed, first)
        scores: list[list[float]] = [[] for _ in range(self.env.num_envs)]
        limit = max_steps or COMMANDS_MAX_STEPS
        for n_steps, ended in enumerate(itertools.islice(self.steps(), limit), 1):
            for episode in ended:
                scores[episode.env_index].append(episode.score)
            progress.step(n_finished=sum(len(own) >= n_in_a_row for own in scores))
            if min(map(len, scores)) >= n_in_a_row:
                break
            if not any(scores):
                warn_if_endless(n_steps, limit)
        else:
            if max_steps is None:
                warn_user(
                    f"Some episodes were cut off after {limit:,} steps, with their return so far. --max-steps sets that."
                )
        progress.finish(self.env.num_envs)
        so_far = [return_so_far(self.env, index, total) for index, total in enumerate(self._totals)]
        return np.array([np.mean([*own, last][:n_in_a_row]) for own, last in zip(scores, so_far, strict=True)])
