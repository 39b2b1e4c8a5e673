"""skrl's recurrent PPO at a workload's settings. skrl leaves the networks to its user, so these mirror ours.

It has no gSDE, so continuous actions get a plain Gaussian, which is less work.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from skrl.agents.torch.ppo import PPO_RNN
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, GaussianMixin, Model
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn

from examples.benchmarks.workloads import Workload


class Tower(Model):
    """An LSTM and a head. In training it makes one fused call for each stretch in which no sequence is reset."""

    def __init__(
        self, workload: Workload, observations: spaces.Space, actions: spaces.Space, n_outputs: int, length: int
    ) -> None:
        Model.__init__(self, observation_space=observations, action_space=actions, device="cpu")
        options = workload.policy_kwargs
        hidden, widths = options["lstm_hidden_size"], options.get("net_arch", {"pi": [64, 64]})["pi"]
        self.lstm = nn.LSTM(spaces.flatdim(observations), hidden, batch_first=True)
        self.head = nn.Sequential(*create_mlp(hidden, n_outputs, widths, options.get("activation_fn", nn.Tanh)))
        self.specification = {"rnn": {"sequence_length": length, "sizes": [(1, workload.n_envs, hidden)] * 2}}

    def get_specification(self) -> dict[str, Any]:
        return self.specification

    def compute(self, inputs: dict[str, Any], role: str = "") -> tuple[Tensor, dict[str, Any]]:
        x = preprocess_obs(inputs["observations"], self.observation_space)
        length = self.specification["rnn"]["sequence_length"] if self.training else 1
        x, state = x.reshape(-1, length, self.lstm.input_size), [part[:, ::length].contiguous() for part in inputs["rnn"]]
        if not self.training:
            y, state = self.lstm(x, state)
            return self.head(y[:, 0]), {"rnn": list(state)}
        goes_on = ~(inputs["terminated"] | inputs["truncated"]).view(-1, length)
        ends = (~goes_on[:, :-1]).any(0).nonzero().flatten() + 1
        outputs = []
        for first, last in itertools.pairwise([0, *ends.tolist(), length]):
            y, state = self.lstm(x[:, first:last], state)
            state = [part * goes_on[:, last - 1, None] for part in state]
            outputs.append(y)
        return self.head(torch.cat(outputs, dim=1).flatten(0, 1)), {"rnn": state}


class Critic(DeterministicMixin, Tower):
    def __init__(self, *args: Any) -> None:
        Tower.__init__(self, *args)
        DeterministicMixin.__init__(self)


class DiscreteActor(CategoricalMixin, Tower):
    def __init__(self, *args: Any) -> None:
        Tower.__init__(self, *args)
        CategoricalMixin.__init__(self)


class ContinuousActor(GaussianMixin, Tower):
    def __init__(self, *args: Any) -> None:
        Tower.__init__(self, *args)
        GaussianMixin.__init__(self)
        self.log_std = nn.Parameter(torch.zeros(self.num_actions))

    def compute(self, inputs: dict[str, Any], role: str = "") -> tuple[Tensor, dict[str, Any]]:
        mean, outputs = super().compute(inputs, role)
        return mean, outputs | {"log_std": self.log_std}


def _agent(workload: Workload, observations: spaces.Space, actions: spaces.Space) -> PPO_RNN:
    settings = {"n_steps": 128, "batch_size": 128, "n_epochs": 10, "gamma": 0.99, "learning_rate": 3e-4} | workload.settings
    length = min(settings["n_steps"], settings["batch_size"])
    actor = DiscreteActor if isinstance(actions, spaces.Discrete) else ContinuousActor
    agent = PPO_RNN(
        models={
            "policy": actor(workload, observations, actions, spaces.flatdim(actions), length),
            "value": Critic(workload, observations, actions, 1, length),
        },
        memory=RandomMemory(memory_size=settings["n_steps"], num_envs=workload.n_envs, device="cpu"),
        observation_space=observations,
        action_space=actions,
        device="cpu",
        cfg={
            "rollouts": settings["n_steps"],
            "learning_epochs": settings["n_epochs"],
            "mini_batches": workload.rollout_size // settings["batch_size"],
            "discount_factor": settings["gamma"],
            "learning_rate": settings["learning_rate"],
            "value_clip": 0,
            "value_loss_scale": 0.5,
            "time_limit_bootstrap": True,
            "experiment": {"write_interval": 0, "checkpoint_interval": 0},
        },
    )
    agent.init()
    agent.enable_training_mode(True)
    agent.enable_models_training_mode(False)
    return agent


def learner(workload: Workload) -> Callable[[int], None]:
    """Drives the agent as skrl's trainer does, but on the same `VecEnv` that the other libraries get."""
    env = workload.vec_env()
    agent, space = _agent(workload, env.observation_space, env.action_space), env.action_space

    def columns(array: Any) -> Tensor:
        return torch.as_tensor(array).reshape(env.num_envs, -1)

    obs = columns(env.reset()).float()

    def learn(n_steps: int) -> None:
        nonlocal obs
        for timestep in range(max(n_steps, workload.rollout_size) // env.num_envs):
            clock = {"timestep": timestep, "timesteps": n_steps}
            with torch.no_grad():
                actions, _ = agent.act(obs, None, **clock)
                sent = actions.numpy()
                new_obs, rewards, dones, infos = env.step(
                    sent[:, 0] if space.shape == () else sent.clip(space.low, space.high)
                )
                truncated, new_obs = np.array([info["TimeLimit.truncated"] for info in infos]), columns(new_obs).float()
                outcome = {
                    "rewards": columns(rewards),
                    "terminated": columns(dones & ~truncated),
                    "truncated": columns(truncated),
                }
                transition = {"observations": obs, "actions": actions, "next_observations": new_obs, **outcome}
                agent.record_transition(states=None, next_states=None, infos={}, **transition, **clock)
            agent.post_interaction(**clock)
            obs = new_obs

    return learn
