"""Between a model and a checkpoint's contents. The file itself is the business of `checkpoints`."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info, set_random_seed

from sb3_recurrent.algorithms.environments import refuse_other_count, wrap_env
from sb3_recurrent.algorithms.load_arguments import (
    OF_THIS_PROCESS,
    merged_attributes,
    refuse_misspelt_options,
    refuse_shadowing,
)
from sb3_recurrent.algorithms.updating import UpdatingAlgorithm
from sb3_recurrent.batches import RNNStates
from sb3_recurrent.checkpoints.archive import Checkpoint, read_checkpoint, read_parameters, write_checkpoint
from sb3_recurrent.checkpoints.optimizer_state import matched_by_name, with_names
from sb3_recurrent.checkpoints.weights import fitting_weights
from sb3_recurrent.checks import count, flag, known_names
from sb3_recurrent.connection import connection
from sb3_recurrent.files import File
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.policies.observations import flat_space

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="SavableAlgorithm")


class SavableAlgorithm(UpdatingAlgorithm):
    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save everything that training needs to go on exactly. If saving fails, a file that was at `path` is untouched.

        Under `torchrun` rank 0 alone writes, and no rank waits for another.
        """
        connection.write_once(path, lambda: write_checkpoint(path, self._checkpoint(exclude, include)))

    def _checkpoint(self, exclude: Iterable[str] | None, include: Iterable[str] | None) -> Checkpoint:
        state_dict_names, variable_names = self._get_torch_save_params()
        obs, episode_starts, states = self._position
        data = vars(self) | {
            "_last_obs": obs,
            "_last_episode_starts": episode_starts,
            "_live_memory": [[part.cpu().numpy() for part in state] for state in states],
            "_random_state": self._rng.bit_generator.state,
            "_requires_masks": self.policy.requires_masks,
        }
        left_out = {*_names(exclude), *self._excluded_save_params()} - _names(include)
        left_out |= {name.split(".")[0] for name in state_dict_names + variable_names}
        data = {name: value for name, value in data.items() if name not in left_out}
        variables = {name: recursive_getattr(self, name) for name in variable_names}
        return Checkpoint(self._algorithm_name(), data, self.get_parameters(), variables)

    @classmethod
    def load(
        cls: type[SelfAlgorithm],
        path: File,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        allow_code: bool = True,
        **kwargs: Any,
    ) -> SelfAlgorithm:
        """Open a saved model, ours or sb3-contrib's. The arguments are SB3's, and:

        Args:
            force_reset: `False` goes on from the saved observations and memory, for an environment that is still there.
            allow_code: `False` runs no code from the file, and refuses a file that cannot be opened that way.
            kwargs: Constructor arguments to change, such as `n_steps`.
        """
        force_reset, allow_code = flag("force_reset", force_reset), flag("allow_code", allow_code)
        if not isinstance(custom_objects, dict | None):
            raise TypeError(f"`custom_objects` must be a dict of values by attribute, got {custom_objects!r}.")
        refuse_misspelt_options(cls, kwargs)
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
        given = ({} if allow_code else {"tensorboard_log": None}) | (custom_objects or {})
        given |= {name: value for name, value in kwargs.items() if name != "policy_kwargs"}
        connection.wait_until_written(path)
        checkpoint = read_checkpoint(
            path, cls._algorithm_name(), given, allow_code=allow_code, print_system_info=print_system_info
        )
        if not allow_code:
            refuse_shadowing(cls, checkpoint.data.keys() - given.keys())
        data = merged_attributes(cls, checkpoint.data, given, kwargs)
        memory, random_state = data.pop("_live_memory", None), data.pop("_random_state", None)
        requires_masks, saved_env = data.pop("_requires_masks", False), data.pop("env", None)
        if env is not None:
            env = wrap_env(env, data["verbose"])
            check_for_correct_spaces(env, flat_space(data["observation_space"]), data["action_space"])
            if not force_reset:
                refuse_other_count(env.num_envs, data["n_envs"])
            data |= {"n_envs": env.num_envs, "_last_obs": None if force_reset else data.get("_last_obs")}

        construct: Callable[..., SelfAlgorithm] = cls  # A concrete class has defaults for the other arguments.
        model = construct(
            policy=data.pop("policy_class"), env=saved_env if env is None else env, device=device, _init_setup_model=False
        )
        vars(model).update(data)
        model._set_up_loaded(keep_env_seed=not force_reset and "seed" not in given)
        model._restore_tensors(checkpoint)
        model.policy.requires_masks = bool(requires_masks)
        model._restore_position(memory)
        model._restore_episode_log()
        if random_state is not None and "seed" not in given:
            model._restore_random_state(random_state)
        return model

    def get_parameters(self) -> dict[str, dict]:
        parameters = super().get_parameters()
        parameters["policy.optimizer"] = with_names(self.policy.optimizer, self._uncompiled_policy)
        return parameters

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto") -> None:
        """Take the weights and optimizer state of a dict from `get_parameters` or of a saved model, ours or sb3-contrib's."""
        is_dict = isinstance(load_path_or_dict, dict)
        connection.wait_until_written(load_path_or_dict)
        params = dict(load_path_or_dict) if is_dict else read_parameters(load_path_or_dict)
        expected = set(self._get_torch_save_params()[0])
        if exact_match and params.keys() != expected:
            raise ValueError(
                f"{type(self).__name__} has the state dicts {sorted(expected)}, but got {sorted(params)}. Use the class that "
                "saved them; or, to take only some, `set_parameters(..., exact_match=False)`."
            )
        policy, weights = self._uncompiled_policy, {}
        if "policy" in params:
            weights = fitting_weights(params["policy"], policy, exact_match)
            prefix = "" if policy is self.policy else "_orig_mod."
            params["policy"] = {prefix + name: weight for name, weight in weights.items()}
        if "policy.optimizer" in params:
            params["policy.optimizer"] = matched_by_name(params["policy.optimizer"], policy.optimizer, policy, list(weights))
        super().set_parameters(params, exact_match, device)
        self.policy.requires_masks |= self._env_has_masks()  # Weights do not say whether they were trained with masks.

    @property
    def _uncompiled_policy(self) -> RecurrentActorCriticPolicy:
        """`torch.compile` wraps a policy in a module that gives its weights other names."""
        return getattr(self.policy, "_orig_mod", self.policy)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_lstm_states", "_learning_rate_in_use", *OF_THIS_PROCESS]

    def _set_up_loaded(self, keep_env_seed: bool) -> None:
        """A run that goes on must not have its environment seeded again, which would replay episodes at the next reset."""
        if not keep_env_seed or self.seed is None:
            self._setup_model()
            return
        seed, self.seed = count("seed", self.seed, low=0), None
        set_random_seed(seed, using_cuda=self.device.type == "cuda")
        self._setup_model()
        self.seed = seed

    def _restore_tensors(self, checkpoint: Checkpoint) -> None:
        self.set_parameters(checkpoint.params, device=self.device)
        known_names("saved tensor", checkpoint.variables, self._get_torch_save_params()[1])
        for name, variable in checkpoint.variables.items():
            if variable is not None:
                recursive_setattr(self, f"{name}.data", variable.data.to(self.device))
        self._apply_action_std()
        if self.use_sde:
            self.policy.reset_noise()

    def _restore_position(self, memory: Any) -> None:
        """Observations are kept only with the memory that belongs to them. Otherwise `learn` starts new episodes."""
        if self._last_obs is None or connection.rank:  # The saved episodes are rank 0's.
            self._last_obs = None
            return
        initial = self._last_lstm_states
        has_memory = _shapes(memory) == [[part.shape for part in state] for state in initial]
        if has_memory and _shapes(self._last_episode_starts) == (self.n_envs,) and self._fits_environments(self._last_obs):
            pi, vf = (tuple(map(torch.Tensor.new_tensor, *pair)) for pair in zip(initial, memory, strict=True))
            self._last_lstm_states = RNNStates(pi, vf)
            return
        self._last_obs = None
        if self.env is not None:
            warnings.warn(
                "The file holds no memory for the episodes in progress (sb3-contrib's never do), so `learn` will reset the "
                "environment in spite of `force_reset=False`.",
                stacklevel=3,
            )

    def _fits_environments(self, obs: Any) -> bool:
        adapter = self.policy.observation_adapter
        arrays = adapter.to_parts(obs)
        sizes = {key: self.n_envs * math.prod(part.shape) for key, part in adapter.parts.items()}
        return isinstance(arrays, dict) and sizes == {key: getattr(array, "size", None) for key, array in arrays.items()}

    def _restore_episode_log(self) -> None:
        for name in "ep_info_buffer", "ep_success_buffer":
            saved = getattr(self, name)
            setattr(self, name, deque(saved if isinstance(saved, deque) else (), maxlen=self._stats_window_size))

    def _restore_random_state(self, state: Any) -> None:
        try:
            self._rng.bit_generator.state = state
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise ValueError(f"The saved `_random_state` is damaged ({error!r}). Pass a `seed` to `load`.") from error

    @classmethod
    def _algorithm_name(cls) -> str:
        """The nearest of our own classes, so that a user's subclass and its parent open each other's files."""
        return next(parent.__name__ for parent in cls.__mro__ if parent.__module__.startswith(f"{__package__}."))


def _names(names: Iterable[str] | None) -> set[str]:
    return {names} if isinstance(names, str) else set(names or ())


def _shapes(value: Any) -> Any:
    return [_shapes(item) for item in value] if isinstance(value, list) else getattr(value, "shape", None)
