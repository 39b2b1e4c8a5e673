"""Building the rollout buffer that fits a model."""

import inspect
from typing import Any

from sb3_recurrent.memory import Memory
from sb3_recurrent.policies.contrib import own_methods
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer


def new_buffer(model: Any, n_envs: int) -> RecurrentRolloutBuffer:
    return _buffer_class(model)(
        model.n_steps,
        model.policy.observation_adapter.space,
        model.policy.action_adapter.stored_space,
        device=model.device,
        gamma=model.gamma,
        gae_lambda=model.gae_lambda,
        n_envs=n_envs,
        memories=stored_memories(model.policy),
        reset_memory=model.policy.reset_memory,
        **model.rollout_buffer_kwargs,
    )


def check_buffer_kwargs(model: Any) -> None:
    buffer_class = _buffer_class(model)
    try:
        inspect.signature(buffer_class).bind_partial(**model.rollout_buffer_kwargs)
    except TypeError as error:
        raise TypeError(f"`rollout_buffer_kwargs` must hold arguments of {buffer_class.__name__}, which {error}.") from error


def stored_memories(policy: Any) -> list[Memory]:
    """Return the memories whose states the buffer keeps. A policy's own methods may use the critic's state for anything."""
    memories = policy.memories
    return [memories[0], memories[-1]] if own_methods(policy) else memories


def _buffer_class(model: Any) -> type[RecurrentRolloutBuffer]:
    return model.rollout_buffer_class or RecurrentRolloutBuffer
