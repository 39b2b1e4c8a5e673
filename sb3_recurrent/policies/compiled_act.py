"""`PolicyNetwork.act` in compiled code, for policies that are made of stock parts. It draws the same random numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sb3_recurrent.batches import RNNStates
from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.policies.compiled_heads import CompiledHeads
from sb3_recurrent.policies.distributions import Noise, positive_uniform
from sb3_recurrent.policies.network import Decision, PolicyNetwork

Act = Callable[[Any, RNNStates, Tensor | None, Noise], Decision]
_Sampler = Callable[[np.ndarray, np.ndarray, Any], tuple[np.ndarray, np.ndarray]]


def fastest_act(policy: PolicyNetwork) -> Act:
    """A function that does what `policy.act` does, for one rollout and without gradients."""
    heads = policy._compile_heads()
    return policy.act if heads is None or type(policy).act is not PolicyNetwork.act else _CompiledAct(policy, heads)


class _CompiledAct:
    def __init__(self, policy: PolicyNetwork, heads: CompiledHeads) -> None:
        self.policy, self.heads = policy, heads
        self.steps = [memory.inference_step() for memory in policy.memories]
        self.sampler = _sampler_for(policy)

    def __call__(self, obs: Any, states: RNNStates, masks: Tensor | None, noise: Noise) -> Decision:
        policy, heads = self.policy, self.heads
        if not heads.is_current():
            return policy.act(obs, states, masks, noise)
        recalled, critic_input, states = policy._step_memories(self.steps, obs, states)
        *_, latent, outputs = heads.actor.forward(np.ascontiguousarray(recalled.numpy()))
        values = torch.from_numpy(heads.critic.forward(np.ascontiguousarray(critic_input.numpy()))[-1])
        if self.sampler and masks is None:
            actions, log_probs = map(torch.from_numpy, self.sampler(outputs, latent, noise))
        else:
            distribution = policy._distribution(torch.from_numpy(outputs), torch.from_numpy(latent), masks)
            actions = distribution.sample(noise)
            log_probs = distribution.log_prob(actions)
        return Decision(actions, policy._in_reward_units(values), log_probs, states)


def _sampler_for(policy: PolicyNetwork) -> _Sampler | None:
    sampling = load_compiled("sampling")
    if isinstance(policy.action_space, spaces.Discrete):
        return lambda logits, _, noise: sampling.categorical(
            logits, positive_uniform(torch.empty(logits.shape), noise).numpy()
        )
    if not isinstance(policy.action_space, spaces.Box):
        return None
    log_std = policy.log_std.detach().numpy()
    if not policy.use_sde:
        return lambda mean, _, noise: sampling.gaussian(
            mean, log_std, torch.randn(mean.shape, generator=noise.generator).numpy()
        )
    sde: Any = policy.action_dist
    if sde.full_std and not sde.use_expln and sde.bijector is None:
        return lambda mean, latent, noise: sampling.state_dependent(
            mean, latent, log_std, noise.exploration.numpy(), sde.epsilon
        )
    return None
