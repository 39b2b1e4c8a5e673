"""A policy that has only a trunk and an actor can be used in every way, as an off-policy algorithm's must."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import TanhBijector
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_recurrent import Agent, export_onnx, probe_memory, trace
from sb3_recurrent.fast.prediction import fastest_predict
from sb3_recurrent.policies.actor import RecurrentActor
from sb3_recurrent.policies.options import MemoryOptions
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.distributions import Gaussian, Squashed
from sb3_recurrent.spaces.observations import ObservationAdapter
from tests.deploy.helpers import VECTOR, Noise
from tests.scripted import small_model

FORCE = spaces.Box(0, 10, (2,))


class SquashedActor(RecurrentActor):
    """As SAC's: the last layer gives the deviations too, and the action is a tanh."""

    def __init__(self):
        given = {"memory_kwargs": {"hidden_size": 8}, "previous_action": True}
        options = MemoryOptions.from_policy_kwargs(given, default_kind="gru")
        super().__init__(ObservationAdapter(VECTOR), ActionAdapter(FORCE, is_squashed=True), options)
        self.features_extractor = self.make_features_extractor()
        self.actor_memory = self.make_memory(self.features_extractor.features_dim)
        self.mlp_extractor = MlpExtractor(8, {"pi": [5]}, nn.Tanh, "cpu")
        self.action_net = nn.Linear(5, 4)

    def distribution_from(self, outputs, latent, masks):
        return Squashed(Gaussian(*outputs.chunk(2, dim=1)), TanhBijector())


@torch.no_grad()
def plain_actions(actor, episode):
    gru, hidden, unit_action = actor.actor_memory.memories[0].rnn, torch.zeros(1, 8), torch.zeros(1, 2)
    for obs in torch.as_tensor(episode):
        output, hidden = gru(torch.cat([obs[None], unit_action], 1), hidden)
        unit_action = actor.action_net(actor.mlp_extractor.policy_net(output))[:, :2].tanh()
        yield 5 + 5 * unit_action[0].numpy()


def test_an_actor_without_a_critic_predicts_and_is_traced_probed_and_exported(tmp_path):
    small_model(memory="gru", policy_kwargs={"previous_action": True}).learn(1)  # `predict` takes only cached kernels.
    actor, env = SquashedActor().eval(), Noise(action_space=FORCE)
    model = SimpleNamespace(policy=actor)
    assert fastest_predict(actor) != actor.predict
    played = trace(model, env)
    assert played.values is None and len(probe_memory(model, env, [1], n_episodes=2).full_returns) == 2
    export_onnx(model, tmp_path / "actor.onnx")
    session, agent = onnxruntime.InferenceSession(tmp_path / "actor.onnx"), Agent(model)

    state, onnx_state = None, [np.zeros((1, 1, size), np.float32) for size in (8, 2)]
    expected_actions = plain_actions(actor, played.observations)
    for obs, traced, expected in zip(played.observations, played.actions, expected_actions, strict=True):
        predicted, state = actor.predict(obs, state, deterministic=True)
        inputs = {"obs": obs[None], "state_0": onnx_state[0], "state_1": onnx_state[1], "episode_start": np.array([False])}
        (exported,), *onnx_state = session.run(None, inputs)
        for action in predicted, agent.act(obs), traced, exported:
            assert action == pytest.approx(expected, abs=1e-4)
