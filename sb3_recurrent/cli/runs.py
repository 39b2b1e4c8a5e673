"""Opening what `train` or rl-zoo left behind: the model, its statistics and its environment."""

import argparse
import glob
import importlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import torch
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack

from sb3_recurrent.checks import choice, suggestion
from sb3_recurrent.cli.registration import DEFAULT_ALGORITHM, register
from sb3_recurrent.cli.stacking import OneHotParts
from sb3_recurrent.cli.statistics import find_statistics, load_statistics
from sb3_recurrent.envs import FlattenNestedObservation
from sb3_recurrent.extras import require

_DEFAULT_ENV = "CartPole-v1"
_WHERE_TO_RUN = "Run the command in the folder that holds the module's file, or add that folder to PYTHONPATH."


@dataclass(frozen=True)
class Settings:
    """What a run was started with. Both are empty for a folder that the zoo did not write."""

    flags: dict[str, Any]
    hyperparams: dict[str, Any]

    @classmethod
    def of(cls, folder: Path) -> "Settings":
        flags_file = next((file for file in folder.glob("*/args.yml") if file.with_name("config.yml").is_file()), None)
        if flags_file is None:
            return cls({}, {})
        zoo, yaml = require("rl_zoo3", "zoo"), require("yaml", "zoo")
        file = flags_file
        try:
            flags = dict(yaml.unsafe_load(file.read_bytes()))  # As the zoo reads it: it holds Python objects.
            file = file.with_name("config.yml")
            return cls(flags, dict(zoo.get_saved_hyperparams(str(flags_file.parent))[0]))
        except Exception as error:  # They are evaluated as Python, which can raise anything.
            raise ValueError(f"The run's settings in {file} cannot be read ({error}). Restore that file.") from error

    @property
    def env_kwargs(self) -> dict[str, Any]:
        return self.hyperparams.get("env_kwargs") or self.flags.get("env_kwargs") or {}


class Run:
    """The model that a command line points to."""

    def __init__(self, args: argparse.Namespace) -> None:
        register()
        import rl_zoo3
        from huggingface_sb3 import EnvironmentName

        self._args = args
        given = _latest_run(args) if args.run is None else Path(args.run)
        if Path(f"{given}.zip").is_file():  # As in SB3. A run also has a folder of that name.
            given = Path(f"{given}.zip")
        if not given.exists():
            raise FileNotFoundError(f"There is no run or model at {given}.")
        self.settings = Settings.of(given if given.is_dir() else given.parent)
        self._model_class = rl_zoo3.ALGOS[choice("--algo", args.algo or self._flag("algo", DEFAULT_ALGORITHM), rl_zoo3.ALGOS)]
        self.env_id = args.env or self._flag("env", None if args.run else _DEFAULT_ENV)
        trained_on = EnvironmentName(self._flag("env", self.env_id or _DEFAULT_ENV))
        self.model_path = _chosen_model(given, trained_on, args)
        self.statistics: Path | Literal[False] | None = (
            False if args.no_normalize else args.vec_normalize or find_statistics(self.model_path, trained_on)
        )
        if self.settings.hyperparams.get("normalize") and self.statistics is None:
            raise FileNotFoundError(
                f"{self.model_path} was trained with `normalize`, but its `vecnormalize.pkl` is missing. "
                "Name one with --vec-normalize."
            )
        import_environments([*self._flag("gym_packages", []), *args.gym_packages])

    def _flag(self, name: str, default: Any) -> Any:
        return self.settings.flags.get(name, default)

    def load_model(self, env: VecEnv | None = None) -> Any:
        print(f"Loading {self.model_path}")
        if getattr(self._args, "num_threads", 0) > 0:
            torch.set_num_threads(self._args.num_threads)
        # As in the zoo: schedules are not needed, and their pickles may be from another version of Python.
        unneeded = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}
        options: dict[str, Any] = {"buffer_size": 1} if issubclass(self._model_class, OffPolicyAlgorithm) else {}
        seed = getattr(self._args, "seed", 0)
        return self._model_class.load(self.model_path, env, self._args.device, unneeded, seed=seed, verbose=0, **options)

    def make_env(self, n_envs: int, render_mode: str | None = None, log_dir: str | None = None) -> VecEnv:
        """The environment as it was in training, with this model's statistics, frozen."""
        import rl_zoo3

        if self.env_id is None:
            raise ValueError(f"{self.model_path} is not in a run's folder, so say which environment it is for, with --env.")
        import_environments([], self.env_id)
        hyperparams, wrappers = self.settings.hyperparams, self.settings.hyperparams.get("env_wrapper") or []
        wrappers = [*(wrappers if isinstance(wrappers, list) else [wrappers]), FlattenNestedObservation]
        wrappers += [OneHotParts] if hyperparams.get("frame_stack") else []
        env_kwargs = self.settings.env_kwargs | (self._args.env_kwargs or {})
        env = rl_zoo3.create_test_env(
            self.env_id,
            n_envs,
            seed=self._args.seed,
            log_dir=log_dir,
            should_render=False,
            hyperparams={key: value for key, value in hyperparams.items() if value} | {"env_wrapper": wrappers},
            env_kwargs=(env_kwargs | {"render_mode": render_mode}) if render_mode else env_kwargs,
            vec_env_cls=DummyVecEnv,
        )
        if self.statistics:
            env = load_statistics(self.statistics, env)
            env.training, env.norm_reward = False, getattr(self._args, "norm_reward", False)
        return VecFrameStack(env, hyperparams["frame_stack"]) if hyperparams.get("frame_stack") else env

    @property
    def is_atari(self) -> bool:
        from rl_zoo3.exp_manager import ExperimentManager

        return ExperimentManager.is_atari(self.env_id)

    @property
    def is_deterministic(self) -> bool:
        from rl_zoo3.exp_manager import ExperimentManager

        usually_sampled = self.is_atari or ExperimentManager.is_minigrid(self.env_id)
        return not self._args.stochastic and (self._args.deterministic or not usually_sampled)


def import_environments(modules: Iterable[str], env_id: str | None = None) -> None:
    for module in "rl_zoo3.import_envs", *modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # The module was found, and something that it imports was not.
            fix = "Leave out `.py`." if module.endswith(".py") else _WHERE_TO_RUN
            raise ValueError(f"The module `{module}`, from --gym-packages, was not found. {fix}") from error
    if env_id is not None and env_id not in gym.registry:
        hint = suggestion(env_id, gym.registry)
        raise ValueError(
            f"No environment {env_id} is registered.{hint} Name the module that registers it with --gym-packages. "
            + _WHERE_TO_RUN
        )


def latest_run_number(runs: str | Path, env_name: Any) -> int:
    """Return the highest number among the environment's runs in a folder, or 0."""
    import rl_zoo3

    return rl_zoo3.get_latest_run_id(glob.escape(str(runs)), env_name)  # The zoo takes the folder's name for a pattern.


def _latest_run(args: argparse.Namespace) -> Path:
    from huggingface_sb3 import EnvironmentName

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
        matches = filter(
            None, (re.fullmatch(r"(rl_model|checkpoint)_(\d+)_steps\.zip", path.name) for path in folder.iterdir())
        )
        last = max(matches, key=lambda match: (int(match[2]), match[1]), default=["rl_model_*_steps.zip"])
        path = folder / last[0]
    elif args.load_checkpoint is not None:
        path = folder / f"rl_model_{args.load_checkpoint}_steps.zip"
    else:
        path = folder / ("best_model.zip" if args.load_best else f"{env_name}.zip")
    if not path.is_file():
        found = ", ".join(sorted(model.name for model in folder.glob("*.zip")))
        raise FileNotFoundError(
            f"{folder} has no {path.name}. " + (f"It has: {found}." if found else "It has no model at all.")
        )
    return path
