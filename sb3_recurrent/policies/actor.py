"""The actor: a trunk, and a head that gives a distribution over actions. It is all that using a trained agent needs."""

import math
from functools import cached_property
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.common.utils import get_device
from torch import Tensor, nn

from sb3_recurrent.batches import as_tensors
from sb3_recurrent.files import File
from sb3_recurrent.memory import Memory, State
from sb3_recurrent.memory.action_history import ActionHistory
from sb3_recurrent.memory.base import reset_where
from sb3_recurrent.memory.inputs import Change
from sb3_recurrent.pickles.policy_file import read_policy, write_policy
from sb3_recurrent.policies.trunk import Trunk
from sb3_recurrent.prediction import (
    OUTPUT_NOT_FINITE,
    DroppedStateWatch,
    check_action_masks,
    check_episode_start,
    check_state,
    count_envs,
)
from sb3_recurrent.spaces.distributions import ActionDistribution, Gaussian, Noise
from sb3_recurrent.spaces.masks import refuse_illegal
from sb3_recurrent.torch_modes import evaluation_mode, without_tf32

SelfActor = TypeVar("SelfActor", bound="RecurrentActor")


class RecurrentActor(Trunk, BasePolicy):
    """A policy without a critic. `predict`, `Agent`, export, `trace` and the probe ask for nothing else.

        observation -> features_extractor -> actor_memory -> mlp_extractor -> action_net -> distribution

    A subclass builds those four modules. It may override `distribution_from`, to read the last layer in its own way.
    """

    actor_memory: Memory
    mlp_extractor: MlpExtractor
    action_net: nn.Module
    action_momentum: nn.Parameter
    _continuous_distribution: ClassVar[type[ActionDistribution]] = Gaussian
    """What our own `distribution_from` gives for a Box without gSDE."""
    requires_masks = False
    """Whether it was trained with action masks, and so cannot play without them."""
    requires_statistics = False
    """Whether it was trained on observations that a wrapper normalised. Only its model has that wrapper's statistics."""

    @property
    def memories(self) -> list[Memory]:
        return [self.actor_memory]

    @property
    def has_momentum(self) -> bool:
        return self._options.action_momentum is not None

    @property
    def action_history(self) -> ActionHistory | None:
        """With the option of that name, the part of the memory whose output comes last."""
        return cast(Any, self.actor_memory).tails[0] if self._options.action_history else None

    def step_actor(self, obs: Any, state: State, masks: Tensor | None = None) -> tuple[ActionDistribution, State]:
        """Run the actor alone for one step, and return its distribution and next state. It needs no critic-only keys."""
        memory_output, state = self.memories[0].step(self.extract_actor_features(obs), self.rewound_where_due(state))
        return self.action_distribution(memory_output, masks), state

    def extract_actor_features(self, obs: Any) -> Tensor:
        return self.extract_features(self._actor_view(obs))

    def _actor_view(self, obs: Any) -> Any:
        hidden = self.critic_only_keys
        return {key: part for key, part in obs.items() if key not in hidden} if hidden else obs

    def action_distribution(self, memory_output: Tensor, masks: Tensor | None) -> ActionDistribution:
        """Return the distribution over legal actions, given the output `[N, F]` of the actor's memory."""
        latent = self.mlp_extractor.forward_actor(memory_output)
        return self.distribution_from(self._with_past_actions(self.action_net(latent), memory_output), latent, masks)

    def _with_past_actions(self, outputs: Tensor, memory_output: Tensor) -> Tensor:
        """Let what ends the memory's output, the previous action or each action's history, act on the head's `outputs`."""
        history = self.action_history
        if history is not None:
            return history.logits(outputs, memory_output[:, -history.output_size :])
        if self.has_momentum:
            return outputs + self.action_momentum * memory_output.detach()[:, -outputs.shape[1] :]
        return outputs

    def distribution_from(self, outputs: Tensor, latent: Tensor, masks: Tensor | None) -> ActionDistribution:
        """Return the distribution that the last layer stands for: its `outputs` are logits, or means beside `log_std`."""
        return self.action_adapter.distribution(outputs, getattr(self, "log_std", None), masks)

    def draw_noise(self, n_envs: int, generator: torch.Generator | None) -> Noise:
        """Return the randomness for sampling in `n_envs` environments."""
        return Noise(generator)

    def prediction_noise(self, n_envs: int) -> Noise:
        """Return the randomness for `predict`, which is torch's global generator."""
        return Noise()

    def choose_actions(self, distribution: ActionDistribution, n_envs: int, deterministic: bool) -> Tensor:
        return distribution.mode() if deterministic else distribution.sample(self.prediction_noise(n_envs))

    # A subclass may compute its actions in other ways than above. It says so here.

    def is_plain(self) -> bool:
        """Return whether the actions come from `action_net` by way of `distribution_from`, as compiled code assumes."""
        return True

    def refuse_bypass(self, what: str) -> None:
        """Raise an error if `what`, which runs the trunk and the head, would miss a part of how the policy acts."""

    def require_mask_arguments(self) -> None:
        """Raise an error unless every method that chooses or evaluates actions can be given action masks."""

    # Prediction, on the arrays that users pass.

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        """Return the action for one observation or a batch of them, and the state to pass to the next call."""
        if self.training:
            self.set_training_mode(False)
        batch, is_batch = self.observation_adapter.to_batch(observation, self.critic_only_keys, self.has_finite_features)
        n_envs = count_envs(batch)
        starts = check_episode_start(episode_start, n_envs)
        memory_state = initial = self.initial_states(n_envs).pi
        device = initial[0].device
        if state is not None:
            memory_state = check_state(state, initial)
            if self.reset_memory and starts.any():
                memory_state = reset_where(torch.as_tensor(starts, device=device), initial, memory_state)
        masks = self.masks_to_tensor(action_masks, n_envs, is_batch)

        with torch.no_grad(), without_tf32(device):
            distribution, memory_state = self.step_actor(as_tensors(batch, device), memory_state, masks)
            actions = self.choose_actions(distribution, n_envs, deterministic)
            if not math.isfinite(distribution.log_prob(actions).sum()):
                raise ValueError(OUTPUT_NOT_FINITE)
            refuse_illegal(self.action_adapter, actions, masks)
            memory_state = self.remember_action(memory_state, actions)

        env_actions = self.action_adapter.to_env(actions)
        next_state = tuple(part.cpu().numpy() for part in memory_state)
        self.dropped_state_watch.note(state is None and not starts.all(), next_state[0])
        return env_actions if is_batch else self.action_adapter.unbatched(env_actions), next_state

    def _predict(self, observation: Any, deterministic: bool = False) -> Any:
        raise TypeError("SB3's `_predict` takes no state, so the agent would act without its memory. Call `predict`.")

    @cached_property
    def dropped_state_watch(self) -> DroppedStateWatch:
        return DroppedStateWatch()

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        batch, is_batch = self.observation_adapter.to_batch(observation, is_cleaned=self.has_finite_features)
        return as_tensors(batch, self.device), is_batch

    def masks_to_tensor(self, action_masks: Any, n_envs: int, is_batch: bool = True) -> Tensor | None:
        masks = check_action_masks(action_masks, self.action_adapter, self.requires_masks, n_envs, is_batch)
        return None if masks is None else torch.as_tensor(masks, device=self.device)

    def has_finite_features(self, obs: Any) -> bool:
        """Return whether the extractors cope with a batch of arrays that holds NaN or infinity, as by `nan_to_num`."""
        return all(part.isfinite().all() for part in self._features_of_arrays(obs))

    def take_in_changes(self, obs: Any, is_first: np.ndarray) -> None:
        """With `observation_change`, update its statistics with consecutive observations `[N, ...]`, given as arrays."""
        for index, features in enumerate(self._features_of_arrays(obs)[: len(self.memories)]):
            change = self.stage(Change, index)
            if change is not None:
                change.take_in(features.cpu().numpy(), is_first)

    def weigh_statistics(self, least: int | None = None, most: int | None = None) -> None:
        """Bound the number of steps that the statistics of the observations and their changes count as.

        The more steps, the more slowly they move. Each move changes what the policy does, which no gradient has asked for.
        """
        changes = [self.stage(Change, index) for index in range(len(self.memories))]
        of_changes: list[Any] = [moments for change in changes if change for moments in change.children()]
        for moments in *self.observation_adapter.running_moments().values(), *of_changes:
            if moments.count > 0:
                moments.count.clamp_(least, most)

    @torch.no_grad()
    def _features_of_arrays(self, obs: Any) -> tuple[Tensor, ...]:
        """Return the actor's features, and the critic's unless the observations lack its keys."""
        tensors, lacks_keys = as_tensors(obs, self.device), any(key not in obs for key in self.critic_only_keys)
        with evaluation_mode(self):
            return (self.extract_actor_features(tensors),) if lacks_keys else self.extract_feature_pair(tensors)

    # The file of a policy without its algorithm.

    def save(self, path: File) -> None:
        """Save the policy alone. If saving fails, a file that was at `path` is untouched."""
        note = {"requires_statistics": True} if self.requires_statistics else {}
        write_policy(path, self._get_constructor_parameters() | note, self.state_dict())

    @classmethod
    def load(cls: type[SelfActor], path: File, device: torch.device | str = "auto", *, allow_code: bool = False) -> SelfActor:
        """Open the file of `save`. No code from it runs, unless `allow_code` is true."""
        arguments, weights = read_policy(path, allow_code)
        requires_statistics = bool(arguments.pop("requires_statistics", False))
        policy = cls(**arguments)
        policy.requires_statistics = requires_statistics
        policy.load_state_dict(weights)
        return policy.to(get_device(device))
