"""Giving the ranks of a data-parallel run one model, and separate random numbers."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import set_random_seed

from sb3_recurrent.checks import warn_user
from sb3_recurrent.distributed.connection import connection
from sb3_recurrent.distributed.statistics import running_statistics
from sb3_recurrent.vec_env.seeding import pending_seed, seed_for_training

# These decide how many collectives a rank takes part in, and which.
_SAME_EVERYWHERE = (
    *("n_envs", "n_steps", "batch_size", "n_epochs", "normalize_advantage", "normalize_value", "target_kl"),
    *("n_critic_updates", "cg_max_steps", "line_search_max_iter", "sub_sampling_factor"),
)
_COUNTERS = ("num_timesteps", "_n_updates", "_critic_warmup")


def require_same_run(model: Any, total_timesteps: int, reset_num_timesteps: bool) -> None:
    """Raise an error on every rank if their settings differ in a way that would leave some waiting for ever."""
    own = {
        "the algorithm": type(model).__name__,
        "`total_timesteps`": total_timesteps,
        "`reset_num_timesteps`": bool(reset_num_timesteps),
        "the number of trainable weights": sum(weight.numel() for weight in model.policy.parameters() if weight.requires_grad),
        "the shapes of `VecNormalize`'s statistics": [it.mean.shape for it in running_statistics(model._vec_normalize_env)],
        **{f"`{name}`": getattr(model, name, None) for name in _SAME_EVERYWHERE},
    }
    main, *others = connection.gather(own)
    for rank, other in enumerate(others, start=1):
        for name, value in other.items():
            if value != main[name]:
                raise ValueError(
                    f"The ranks differ in {name}: {main[name]} on rank 0, {value} on rank {rank}. Give all the same."
                )


def copy_main_model(model: Any) -> None:
    """Give every rank the weights, optimizer state and counters of rank 0, which alone may have loaded or pretrained."""
    file = io.BytesIO()
    if connection.rank == 0:
        torch.save([model.get_parameters(), {name: getattr(model, name) for name in _COUNTERS}], file)
    contents = connection.broadcast(file.getvalue())
    if connection.rank:
        parameters, counters = torch.load(io.BytesIO(contents), map_location="cpu", weights_only=False)
        model.set_parameters(parameters, device=model.device)
        vars(model).update(counters)


def checksum(model: Any) -> int:
    """Add up the weights' bits as whole numbers, so that the order of adding does not matter."""
    weights = torch.cat([weight.detach().flatten() for weight in model.policy.parameters()])
    return int(weights.float().view(torch.int32).sum(dtype=torch.int32))


def undo_drift(model: Any, checksums: Iterable[float]) -> None:
    """Copy rank 0's model, with a warning, if the ranks' weights differ."""
    if len(set(checksums)) > 1:
        warn_user(
            "The ranks' weights have drifted apart, so all take rank 0's. Give every rank the same arguments, such as "
            "`learning_rate`, and have callbacks change the model alike on each. Different processors can cause this too."
        )
        copy_main_model(model)


def separate_randomness(model: Any, resets_env: bool) -> None:
    """Give each rank its own generators and environment seeds. They run one script, so they arrive with the same ones."""
    rank = connection.rank
    pending = pending_seed(model.env)
    first_seed = connection.broadcast(int(model._rng.integers(2**30)) if pending is None else pending)
    if resets_env and (rank or pending is None):
        seed_for_training(model.env, first_seed, rank=rank)
    if rank:
        model._rng = np.random.default_rng([model._rng.integers(2**63), rank])
        set_random_seed(int(model._rng.integers(2**32)))  # Some environments draw from the global generators.
