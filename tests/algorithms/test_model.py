"""`RecurrentModel` serves an algorithm that has no critic, no rollouts and several optimizers, as an off-policy one must."""

import io

import numpy as np
import torch
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_recurrent import Agent, RNNStates
from sb3_recurrent.algorithms.model import RecurrentModel
from sb3_recurrent.fast.act import Move
from tests.policies.test_actor import FORCE, SquashedActor
from tests.scripted import Scripted


class Greedy:
    is_watched = True

    def __init__(self, policy):
        self.policy = policy

    @torch.no_grad()
    def move(self, obs, starts, states, masks):
        states = self.policy.reset_states(states, starts, self.policy.initial_states(len(starts)))
        distribution, state = self.policy.step_actor(torch.as_tensor(obs), states.pi)
        actions = distribution.mode()
        state, sent = self.policy.remember_action(state, actions), self.policy.action_adapter.to_env(actions)
        return Move(obs, starts, masks, states, RNNStates(state, state), actions, actions, sent, None, torch.zeros(len(obs)))

    def final_states(self, states):
        return states


class Recording(RecurrentModel, OffPolicyAlgorithm):
    """It notes how episodes end, and each of its optimizers shrinks one part of the actor."""

    _optimizer_names = ("memory_optimizer", "head_optimizer")

    def __init__(self, policy, env, device="cpu", _init_setup_model=True):
        super().__init__(policy, env, learning_rate=0.01, learning_starts=0, device=device, support_multi_env=True, seed=0)
        self.endings = []
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self):
        super()._setup_model()
        self._convert_train_freq()
        self.memory_optimizer = torch.optim.Adam(self.policy.actor_memory.parameters())
        self.head_optimizer = torch.optim.Adam(self.policy.action_net.parameters())

    def _build_policy(self):
        return self.policy_class()

    def collect_rollouts(self, env, callback, **_):
        with self._collecting(Greedy(self.policy), env, callback) as collector:
            for step, endings in self._play(collector, callback, 1, {}):
                self.endings += [(env, "terminated") for env in endings.terminated]
                self.endings += [(env, collector.final_observations(step, [env])[0].tolist()) for env in endings.truncated]
        return RolloutReturn(env.num_envs, 0, True)

    def train(self, **_):
        optimizers = [self.memory_optimizer, self.head_optimizer]
        self._update_learning_rate(optimizers)
        self.policy.zero_grad()
        sum(weight.square().sum() for weight in self.policy.parameters()).backward()
        for optimizer in optimizers:
            optimizer.step()


def recording():
    envs = DummyVecEnv([lambda length=length: Scripted([length], action_space=FORCE) for length in (3, -4)])
    return Recording(SquashedActor, envs)


def test_the_collector_reports_how_each_episode_ended():
    model = recording().learn(12)
    final_obs = model.env.envs[1].log[3][4].tolist()
    assert model.endings == [(0, "terminated"), (1, final_obs), (0, "terminated")]


def test_a_loaded_model_goes_on_exactly_with_each_of_its_optimizers():
    whole, stopped, file = recording().learn(20), recording().learn(10), io.BytesIO()
    stopped.save(file)
    resumed = Recording.load(file, stopped.env, "cpu", force_reset=False).learn(10, reset_num_timesteps=False)
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), atol=0, rtol=0)
    np.testing.assert_array_equal(*([step[2] for step in model.env.envs[0].log] for model in (resumed, whole)))
    assert resumed.get_parameters()["head_optimizer"]["param_groups"][0]["param_names"] == [
        "action_net.weight",
        "action_net.bias",
    ]


def test_its_file_holds_the_statistics_of_vec_normalize():
    env, file = VecNormalize(DummyVecEnv([lambda: Scripted(action_space=FORCE)])), io.BytesIO()
    model, raw = Recording(SquashedActor, env).learn(10), np.float32([0.9, -0.9, 0.5])
    model.save(file)
    expected, _ = model.predict(env.normalize_obs(raw), episode_start=True, deterministic=True)
    np.testing.assert_array_equal(Agent(Recording.load(file, device="cpu")).act(raw), expected)
