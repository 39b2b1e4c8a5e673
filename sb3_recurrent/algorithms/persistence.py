"""Between a model and a checkpoint's contents. The file itself is the business of `checkpoints`."""

import inspect
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces, get_system_info

from sb3_recurrent.algorithms.collection import CollectingAlgorithm
from sb3_recurrent.algorithms.environments import wrap_env
from sb3_recurrent.batches import RNNStates
from sb3_recurrent.checkpoints import Checkpoint, File, read_checkpoint, write_checkpoint
from sb3_recurrent.checkpoints.optimizer_state import load_by_name, with_names
from sb3_recurrent.checks import known_names
from sb3_recurrent.policies.observations import flat_space
from sb3_recurrent.policies.policy import our_weight_name

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="SavableAlgorithm")


class SavableAlgorithm(CollectingAlgorithm):
    def save(self, path: File, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save everything that training needs to go on exactly. If saving fails, a file that was at `path` is untouched."""
        state_dict_names, variable_names = self._get_torch_save_params()
        obs, episode_starts, states = self._position
        data = vars(self) | {
            "_last_obs": obs,
            "_last_episode_starts": episode_starts,
            "_live_memory": [[part.cpu().numpy() for part in state] for state in states],
            "_random_state": self._rng.bit_generator.state,
            "_requires_masks": self.policy.requires_masks,
        }
        left_out = {*(exclude or ()), *self._excluded_save_params()} - set(include or ())
        left_out |= {name.split(".")[0] for name in state_dict_names + variable_names}
        data = {name: value for name, value in data.items() if name not in left_out}
        variables = {name: recursive_getattr(self, name) for name in variable_names}
        write_checkpoint(path, Checkpoint(self._algorithm_name(), data, self.get_parameters(), variables))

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
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
        checkpoint = read_checkpoint(path, custom_objects, allow_code=allow_code, print_system_info=print_system_info)
        if checkpoint.algorithm != cls._algorithm_name():
            raise ValueError(f"{path} holds a {checkpoint.algorithm} model. Open it with `{checkpoint.algorithm}.load`.")
        data = checkpoint.data | cls._checked_changes(kwargs, checkpoint.data)
        memory, random_state = data.pop("_live_memory", None), data.pop("_random_state", None)
        requires_masks, saved_env = data.pop("_requires_masks", False), data.pop("env", None)
        if env is not None:
            env = wrap_env(env, data.get("verbose", 0))
            check_for_correct_spaces(env, flat_space(data["observation_space"]), data["action_space"])
            if not force_reset:
                refuse_other_count(env.num_envs, data["n_envs"])
            data |= {"n_envs": env.num_envs, "_last_obs": None if force_reset else data.get("_last_obs")}

        model = cls(
            policy=data.pop("policy_class"), env=saved_env if env is None else env, device=device, _init_setup_model=False
        )
        vars(model).update(data)
        model._setup_model()
        model.set_parameters(checkpoint.params, device=device)
        for name, variable in checkpoint.variables.items():
            if variable is not None:
                recursive_setattr(model, f"{name}.data", variable.data.to(model.device))
        model.policy.requires_masks = requires_masks
        if memory is not None and model._last_obs is not None:
            model._last_lstm_states = RNNStates(
                *(tuple(torch.tensor(part, device=model.device) for part in state) for state in memory)
            )
        if random_state is not None and "seed" not in kwargs:
            model._rng.bit_generator.state = random_state
        if model.use_sde:
            model.policy.reset_noise()
        return model

    def get_parameters(self) -> dict[str, dict]:
        parameters = super().get_parameters()
        parameters["policy.optimizer"] = with_names(self.policy.optimizer, self.policy)
        return parameters

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto") -> None:
        """Take the weights and optimizer state of a dict from `get_parameters` or of a saved model, ours or sb3-contrib's."""
        params = dict(
            load_path_or_dict
            if isinstance(load_path_or_dict, dict)
            else read_checkpoint(load_path_or_dict, load_data=False).params
        )
        if "policy" in params:
            params["policy"] = self._fitting_weights(params["policy"], exact_match)
        if "policy.optimizer" in params:
            order = list(params.get("policy", ()))
            params["policy.optimizer"] = load_by_name(params["policy.optimizer"], self.policy.optimizer, self.policy, order)
        super().set_parameters(params, exact_match, device)

    def _fitting_weights(self, given: dict[str, Any], exact_match: bool) -> dict[str, Any]:
        """The weights under our names, checked before any of them is copied."""
        own = self.policy.state_dict()
        weights = {our_weight_name(name): weight for name, weight in given.items()}
        # Value normalisation starts as the identity, so it can be switched on for a model that was saved without it.
        weights |= {name: own[name] for name in own.keys() - weights.keys() if name.startswith("value_scale.")}
        misfits = [
            f"`{name}` has another shape"
            for name in own
            if getattr(weights.get(name), "shape", own[name].shape) != own[name].shape
        ]
        if exact_match:
            misfits += [
                f"`{name}` is {'missing' if name in own else 'not expected'}" for name in sorted(own.keys() ^ weights.keys())
            ]
        if misfits:
            raise ValueError(
                f"The saved weights do not fit this policy: {', '.join(misfits[:3])}. Keep the `policy_kwargs`, `use_sde` and "
                "`normalize_value` that they were trained with."
            )
        return weights

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_lstm_states", "_ahead", "_rng"]

    @classmethod
    def _algorithm_name(cls) -> str:
        """The nearest of our own classes, so that a user's subclass and its parent open each other's files."""
        return next(parent.__name__ for parent in cls.__mro__ if parent.__module__.startswith(__package__))

    @classmethod
    def _checked_changes(cls, changes: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        arguments = {name for parent in cls.__mro__ for name in inspect.signature(parent.__init__).parameters}
        known_names("argument of `load`", changes, (arguments | saved.keys()) - {"self", "args", "kwargs", "policy"})
        if changes.get("policy_kwargs", saved.get("policy_kwargs")) != saved.get("policy_kwargs"):
            raise ValueError(
                f"`policy_kwargs={changes['policy_kwargs']}` differs from the saved {saved.get('policy_kwargs')}. Leave it out; or, "
                "if the weights still fit, pass it as `custom_objects=dict(policy_kwargs=...)`."
            )
        return {"_stats_window_size" if name == "stats_window_size" else name: value for name, value in changes.items()}


def refuse_other_count(n_envs: int, n_envs_before: int) -> None:
    if n_envs != n_envs_before:
        raise ValueError(
            f"`force_reset=False` goes on with the {n_envs_before} environment(s) that the model had, but got {n_envs}. "
            "Use `force_reset=True`."
        )
