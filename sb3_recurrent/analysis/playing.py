"""Playing a model in an environment without disturbing the model, its statistics or the global generators."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize
from torch import Tensor

from sb3_recurrent.checks import flag, warn_user
from sb3_recurrent.deploy.models import policy_of
from sb3_recurrent.envs.nested import Flattening
from sb3_recurrent.spaces.distributions import ActionDistribution
from sb3_recurrent.torch_modes import evaluation_mode, without_tf32
from sb3_recurrent.vec_env.episodes import Outcome, play
from sb3_recurrent.vec_env.gymnasium_vector import check_autoreset
from sb3_recurrent.vec_env.masks import offers_masks, read_masks
from sb3_recurrent.vec_env.normalization import normalized_as_in_training
from sb3_recurrent.vec_env.step_limit import give_up_games
from sb3_recurrent.vec_env.wrapping import flat_env, flattening_for, make_env, require_spaces, wrap_env

MAX_STEPS = 10_000


def warn_of_cut(what: str) -> None:
    warn_user(
        f"{what} at the default of {MAX_STEPS:,} steps. For a task that never ends, or for longer episodes, give `max_steps` "
        "(in the command, --max-steps)."
    )


class Player:
    """Plays a policy for a trace or a probe, with its masks and exploration noise. The caller runs the memory."""

    def __init__(self, model: Any, env: VecEnv, deterministic: bool) -> None:
        self.policy, self.env, self._deterministic = policy_of(model), env, flag("deterministic", deterministic)
        self.policy.refuse_bypass("Tracing or probing")
        check_autoreset(env, self.policy)
        self._noise_period = getattr(model, "sde_sample_freq", -1)
        self._has_masks = bool(self.policy.action_adapter.choices) and offers_masks(env)
        if self.policy.requires_masks and not self._has_masks:
            raise ValueError("The model was trained with action masks, but this environment has no `action_masks()`.")

    def play(self, seed: int, decide: Callable[[Any, Tensor | None, np.ndarray], Tensor]) -> Iterator[Outcome]:
        """Reset the environments and play. `decide(obs, masks, episode_starts)` returns the actions; `seed` samples them."""
        policy, env = self.policy, self.env
        self._generator, self._n_steps = torch.Generator(policy.device).manual_seed(seed), 0
        self.noise = policy.draw_noise(env.num_envs, self._generator)

        def act(obs: Any, starts: np.ndarray) -> np.ndarray:
            masks = policy.masks_to_tensor(read_masks(env) if self._has_masks else None, env.num_envs)
            return policy.action_adapter.to_env(decide(policy.obs_to_tensor(obs)[0], masks, starts))

        give_up_games(env)
        return play(env, act)

    def choose(self, distribution: ActionDistribution) -> Tensor:
        self._n_steps += 1
        if self._noise_period > 0 and self._n_steps % self._noise_period == 0:
            self.noise = self.policy.draw_noise(self.env.num_envs, self._generator)
        return distribution.mode() if self._deterministic else distribution.sample(self.noise)


@contextmanager
def playing(model: Any, env: Any, deterministic: bool, n_copies: int = 1) -> Iterator[Player]:
    """Yield a player in `env`, or in `n_copies` of it if it is an id.

    An environment without `VecNormalize` gets the model's statistics. They are frozen, and leave rewards alone.
    """
    policy = policy_of(model)

    def flat(given: Any) -> Any:
        return flat_env(given, flattening_for(model, given.observation_space))

    with ExitStack() as stack:
        if isinstance(env_id := env, str):
            env = DummyVecEnv([lambda: flat(gym.make(env_id))] * n_copies)
            stack.callback(env.close)
        env = normalized_as_in_training(model, wrap_env(flat(make_env(env)), Flattening(), monitor_wrapper=False))
        require_spaces(env, policy.observation_adapter.space, policy.action_space)
        if normalizer := unwrap_vec_normalize(env):
            stack.callback(vars(normalizer).update, training=normalizer.training, norm_reward=normalizer.norm_reward)
            normalizer.training = normalizer.norm_reward = False
        if getattr(model, "env", None) is not None and model.env.unwrapped is env.unwrapped:
            model.set_env(model.env)  # Its episodes are about to be lost, so the next `learn` must reset it.
        stack.enter_context(evaluation_mode(policy))
        stack.enter_context(torch.no_grad())
        stack.enter_context(without_tf32(policy.device))
        yield Player(model, env, deterministic)
