"""From a model to a checkpoint."""

from collections.abc import Iterable
from typing import Any

from stable_baselines3.common.save_util import recursive_getattr

from sb3_recurrent.checkpoints.archive import Checkpoint, write_checkpoint
from sb3_recurrent.contrib.foreign_policies import adopt
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.files import File
from sb3_recurrent.vec_env.normalization import kept_statistics


def save_model(model: Any, path: File, exclude: Iterable[str] | None, include: Iterable[str] | None) -> None:
    """Write the model's zip. Under `torchrun` rank 0 alone does."""
    connection.write_once(path, lambda: write_checkpoint(path, _checkpoint(model, exclude, include)))


def _checkpoint(model: Any, exclude: Iterable[str] | None, include: Iterable[str] | None) -> Checkpoint:
    adopt(model.policy)  # A script may have assigned one of sb3-contrib's.
    state_dict_names, variable_names = model._get_torch_save_params()
    obs, episode_starts, states = model._position
    data = vars(model) | {
        "_last_obs": obs,
        "_last_episode_starts": episode_starts,
        "_live_memory": [[part.cpu().numpy() for part in state] for state in states],
        "_random_state": model._rng.bit_generator.state,
        "_requires_masks": model.policy.requires_masks,
        "_normalization": kept_statistics(model),
    }
    data |= {name: value for name, value in data.get("_set_aside", {}).items() if data.get(name) is None}
    left_out = {*_names(exclude), *model._excluded_save_params()} - _names(include)
    left_out |= {name.split(".")[0] for name in state_dict_names + variable_names}
    data = {name: value for name, value in data.items() if name not in left_out}
    variables = {name: recursive_getattr(model, name) for name in variable_names}
    return Checkpoint(model._algorithm_name(), data, model.get_parameters(), variables)


def _names(names: Iterable[str] | None) -> set[str]:
    return {names} if isinstance(names, str) else set(names or ())
