"""A model's `save`, `load` and `set_parameters`, and the little that they ask of it."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import get_system_info, set_random_seed

from sb3_recurrent.batches import RNNStates
from sb3_recurrent.checkpoints.archive import Checkpoint, read_checkpoint, read_parameters, write_checkpoint
from sb3_recurrent.checkpoints.attributes import Withheld
from sb3_recurrent.checkpoints.load_arguments import argument_names, merged_attributes, screen_attributes, take_env
from sb3_recurrent.checkpoints.parameters import fitting_optimizer_state, fitting_weights, misfit_named, with_names
from sb3_recurrent.checks import count, dictionary, flag, known_names, warn_user
from sb3_recurrent.devices import faster_device
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.files import File
from sb3_recurrent.spaces.observations import ObservationAdapter
from sb3_recurrent.vec_env.normalization import Kept, check_copy, hand_over_statistics
from sb3_recurrent.vec_env.seeding import seed_for_training

SelfSavable = TypeVar("SelfSavable", bound="Savable")

# The file's names for the fields of a `RunState`.
_RUN_ENTRIES = ("_last_obs", "_last_episode_starts", "_live_memory", "_random_state", "_requires_masks", "_normalization")
_CLASS_SETTINGS = ("_optimizer_names", "_schedule_names", "_buffer_settings", "_of_this_process")


class RunState(NamedTuple):
    """Where a run is. What comes from a file may be missing, as `None`, or damaged."""

    obs: Any
    episode_starts: Any
    memory: Any
    """The memories' states, as lists of arrays."""
    random_state: Any
    requires_masks: Any
    normalization: Kept

    def restore_generator(self, rng: np.random.Generator) -> None:
        try:
            rng.bit_generator.state = self.random_state
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise ValueError(f"The saved `_random_state` is damaged ({error!r}). Pass a `seed` to `load`.") from error

    def states_like(self, initial: RNNStates, n_envs: int, adapter: ObservationAdapter) -> RNNStates | None:
        """Return the memory as tensors; or `None` unless it, the observations and the starts all fit the model."""
        if _shapes(self.memory) != [[part.shape for part in state] for state in initial]:
            return None
        parts = adapter.to_parts(self.obs)
        sizes = {key: getattr(part, "size", None) for key, part in parts.items()} if isinstance(parts, dict) else None
        expected_sizes = {key: n_envs * math.prod(part.shape) for key, part in adapter.parts.items()}
        if sizes != expected_sizes or _shapes(self.episode_starts) != (n_envs,):
            return None
        return RNNStates(*(tuple(map(torch.Tensor.new_tensor, *pair)) for pair in zip(initial, self.memory, strict=True)))


class Savable(BaseAlgorithm):
    """Saves and loads a model's attributes, its policy, its optimizers and its `RunState`.

    A subclass supplies the four class attributes and the four methods that follow.
    """

    age = 0
    """The steps that the model has trained on in its whole life. Unlike `num_timesteps`, no call of `learn` resets it."""
    _optimizer_names: ClassVar[tuple[str, ...]] = ("policy.optimizer",)
    """The attributes that hold optimizers. Their state is saved by the names of the policy's parameters."""
    _schedule_names: ClassVar[tuple[str, ...]] = ()
    """The arguments that may be schedules. One that is code is also saved as a table."""
    _buffer_settings: ClassVar[tuple[str, ...]] = ()
    """The arguments that describe the buffer. Like a schedule, they need not be readable for the model to predict."""
    _of_this_process: ClassVar[tuple[str, ...]] = ("_set_aside", *_CLASS_SETTINGS)
    """The attributes that `save` leaves out, and that no file may set."""

    @classmethod
    def _algorithm_name(cls) -> str:
        """Return the name under which files are saved. `load` refuses those of another."""
        raise NotImplementedError

    def _run_state(self) -> RunState:
        raise NotImplementedError

    def _restore_run(self, run: RunState) -> None:
        """Go back to where the run was. The model has been built, and has its weights."""
        raise NotImplementedError

    def _after_new_weights(self) -> None:
        raise NotImplementedError

    # Saving.

    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save everything that training needs to go on exactly. If saving fails, a file that was at `path` is untouched.

        Under `torchrun` rank 0 alone writes, and no rank waits for another.
        """
        connection.write_once(path, lambda: write_checkpoint(path, self._checkpoint(exclude, include), self._schedule_names))

    def _checkpoint(self, exclude: Iterable[str] | None, include: Iterable[str] | None) -> Checkpoint:
        state_dict_names, variable_names = self._get_torch_save_params()
        data: dict[str, Any] = vars(self) | dict(zip(_RUN_ENTRIES, self._run_state(), strict=True))
        data |= {name: value for name, value in data.get("_set_aside", {}).items() if data.get(name) is None}
        left_out = {*_names(exclude), *self._excluded_save_params()} - _names(include)
        left_out |= {name.split(".")[0] for name in state_dict_names + variable_names}
        data = {name: value for name, value in data.items() if name not in left_out}
        variables = {name: recursive_getattr(self, name) for name in variable_names}
        return Checkpoint(self._algorithm_name(), data, self.get_parameters(), variables)

    def get_parameters(self) -> dict[str, dict]:
        named = {name: with_names(recursive_getattr(self, name), self.policy) for name in self._optimizer_names}
        named[self._optimizer_names[0]] |= self._history()
        return super().get_parameters() | named

    def _history(self) -> dict[str, Any]:
        """Return what goes with the optimizer's state, so that whoever takes the weights does not train them as new ones."""
        return {"age": self.age}

    def _take_history(self, saved: dict[str, Any]) -> None:
        self.age = count("age", saved.get("age", self.age), low=0)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", *self._optimizer_names], []

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *self._of_this_process]

    # Loading.

    @classmethod
    def load(
        cls: type[SelfSavable],
        path: File,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        allow_code: bool = False,
        env_kwargs: dict[str, Any] | None = None,
        n_workers: int | None = None,
        **kwargs: Any,
    ) -> SelfSavable:
        """Open a saved model, ours or sb3-contrib's. The arguments are SB3's, and:

        Args:
            env: It may be a function that makes one. As many are made as the model had, unless you give `n_envs`.
                An id gives one, unless you give `n_envs` or `n_workers`.
            force_reset: `False` goes on from the saved observations and memory, for an environment that is still there.
            allow_code: Let the file run code, as SB3's `load` does. For a file that you trust, and that is refused without it.
            env_kwargs: They go to `gym.make` or to the function, as in `auto`. The file does not hold those of training.
            n_workers: Spread the copies of an id or a function over this many processes, as `auto` does.
            kwargs: Constructor arguments to change, such as `n_steps`.
        """
        force_reset, allow_code = flag("force_reset", force_reset), flag("allow_code", allow_code)
        n_workers = None if n_workers is None else count("n_workers", n_workers, low=0)
        given = dictionary("custom_objects", custom_objects) | {
            name: kwargs[name] for name in kwargs.keys() - {"policy_kwargs"}
        }
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
        connection.wait_until_written(path)
        checkpoint = read_checkpoint(path, cls._algorithm_name(), given, allow_code, print_system_info)
        aside = {} if allow_code else screen_attributes(cls, checkpoint.data, given, cls._of_this_process)
        data = merged_attributes(cls, checkpoint.data, given, kwargs)
        if isinstance(data.get("env"), Withheld):
            aside["env"] = data.pop("env")
        env = take_env(data, env, force_reset, "n_envs" in given, dictionary("env_kwargs", env_kwargs), n_workers)
        if "n_steps" in given:
            data.pop("_auto_n_steps", None)
        run = RunState(*map(data.get, _RUN_ENTRIES))
        check_copy(run.normalization)
        for name in "_live_memory", "_random_state", "_requires_masks":  # They are no attributes.
            data.pop(name, None)
        unread = {name: data.pop(name) for name in cls._unread_settings(data)}  # The model is built with their defaults.

        if device == "auto":
            device = faster_device(data["observation_space"], data.get("policy_kwargs"), data["policy_class"])
        model = cls(policy=data.pop("policy_class"), env=env, device=device, _init_setup_model=False)  # type: ignore[call-arg]
        vars(model).update(data, _set_aside=aside)
        model._setup_loaded_model("seed" in given, force_reset)
        with misfit_named(path):
            model._restore_tensors(checkpoint)
        model.age = data["age"]  # The parameters bring the saved one, and the caller may have given another.
        model._restore_run(run._replace(random_state=None) if "seed" in given else run)
        vars(model).update(unread)
        if model.env is not None:
            hand_over_statistics(run.normalization, model.env)
        return model

    @classmethod
    def _unread_settings(cls, data: dict[str, Any]) -> set[str]:
        """Return the settings that could not be read and that only training needs. Those of the buffer go together."""
        unread = {name for name in cls._schedule_names + cls._buffer_settings if isinstance(data.get(name), Withheld)}
        return unread if unread.isdisjoint(cls._buffer_settings) else unread | (data.keys() & cls._buffer_settings)

    def _check_ready_to_train(self) -> None:
        """Raise the error that `load` put off, if training needs a value that was not read."""
        aside = vars(self).get("_set_aside", {})
        if self.env is None and "env" in aside:
            raise ValueError(f"The model has no environment. Pass one to `load` or `set_env`. {aside['env'].refusal}")
        for name in sorted(argument_names(type(self))):
            if isinstance(vars(self).get(name), Withheld):
                vars(self)[name].refuse()
        if self.tensorboard_log is None and "tensorboard_log" in aside:
            warn_user(aside.pop("tensorboard_log").refusal)

    def _setup_loaded_model(self, has_new_seed: bool, force_reset: bool) -> None:
        """Build the model without giving the environments the run's first seed again, which would repeat its episodes."""
        if has_new_seed or self.seed is None:
            self._setup_model()
        elif force_reset:
            self._setup_model()
            if self.env is not None:
                seed_for_training(self.env, self.seed, timestep=self.num_timesteps)
        else:
            seed, self.seed = count("seed", self.seed, low=0), None
            set_random_seed(seed, using_cuda=self.device.type == "cuda")
            self._setup_model()
            self.seed = seed
        for name in "ep_info_buffer", "ep_success_buffer":
            saved = getattr(self, name)
            setattr(self, name, deque(saved if isinstance(saved, deque) else (), maxlen=self._stats_window_size))

    def _restore_tensors(self, checkpoint: Checkpoint) -> None:
        self.set_parameters(checkpoint.params, device=self.device)
        known_names("saved tensor", checkpoint.variables, self._get_torch_save_params()[1])
        for name, variable in checkpoint.variables.items():
            if variable is not None:
                recursive_setattr(self, f"{name}.data", variable.data.to(self.device))

    def set_parameters(
        self,
        load_path_or_dict: Any,
        exact_match: bool = True,
        device: torch.device | str = "auto",
        *,
        allow_code: bool = False,
    ) -> None:
        """Take the weights and optimizer state of a dict from `get_parameters` or of a saved model, ours or sb3-contrib's."""
        if isinstance(load_path_or_dict, dict):
            saved = load_path_or_dict
            state_dicts = self._fitting(saved, exact_match)
        else:
            connection.wait_until_written(load_path_or_dict)
            saved, statistics = read_parameters(load_path_or_dict, flag("allow_code", allow_code))
            with misfit_named(load_path_or_dict):
                state_dicts = self._fitting(saved, exact_match)
            check_copy(statistics.get("_normalization"))
            vars(self).update(statistics)  # The weights come with those that they were trained under.
            if self.env is not None:
                hand_over_statistics(statistics.get("_normalization"), self.env)
        super().set_parameters(state_dicts, exact_match, device)
        self._take_history(saved.get(self._optimizer_names[0], {}))
        self._after_new_weights()

    def _fitting(self, state_dicts: dict[str, Any], exact_match: bool) -> dict[str, Any]:
        """Return the state dicts, checked, and named and ordered as the model's own are."""
        expected = set(self._get_torch_save_params()[0])
        if exact_match and state_dicts.keys() != expected:
            raise ValueError(
                f"{type(self).__name__} has the state dicts {sorted(expected)}, but got {sorted(state_dicts)}. Use the class "
                "that saved them; or, to take only some, `set_parameters(..., exact_match=False)`."
            )
        policy, fitted, weights = self.policy, dict(state_dicts), {}
        if "policy" in fitted:
            fitted["policy"] = weights = fitting_weights(fitted["policy"], policy, exact_match)
        for name in fitted.keys() & self._optimizer_names:
            fitted[name] = fitting_optimizer_state(fitted[name], recursive_getattr(self, name), policy, list(weights))
        return fitted


def _names(names: Iterable[str] | None) -> set[str]:
    return {names} if isinstance(names, str) else set(names or ())


def _shapes(value: Any) -> Any:
    return [_shapes(item) for item in value] if isinstance(value, list) else getattr(value, "shape", None)
