"""Environments whose episodes follow a script, and a plain step-by-step replay of a rollout to check training against."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_recurrent import RecurrentA2C, RecurrentACKTR, RecurrentOnPolicyAlgorithm, RecurrentPPO, RecurrentTRPO
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.vec_env.seeding import seed_for_training

KINDS = list(MEMORY_KINDS)
REMEMBERING_KINDS = [kind for kind in KINDS if kind != "none"]
CRITIC_MODES = ["separate", "shared", "detached", "none"]
VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)

OBSERVATION_SPACES = {
    "box": VECTOR,
    "float64": spaces.Box(-1, 1, (2, 3), np.float64),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([3, 4]),
    "multi_discrete_grid": spaces.MultiDiscrete([[3, 4], [2, 2]], start=[[1, -2], [0, 5]]),
    "multi_binary": spaces.MultiBinary((2, 2)),
    "image": IMAGE,
    "dict": spaces.Dict({"vector": VECTOR, "symbol": spaces.Discrete(4, start=2), "image": IMAGE}),
}
ACTION_SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([2, 3], start=[5, -1]),
    "multi_binary": spaces.MultiBinary(3),
    "multi_binary_grid": spaces.MultiBinary((2, 2)),
    "box": spaces.Box(-1, 1, (2,)),
    "box_grid": spaces.Box(0.1, 0.3, (2, 2), np.float64),
    "box_scalar": spaces.Box(-1, 1, ()),
}
RAW = spaces.Box(np.float32([0, 5000, -1e-3]), np.float32([1, 9000, 1e-3]))
ORDERS = spaces.Box(0, 200, (2,))
SMALL_AUTO = {"memory_kwargs": {"hidden_size": 8, "window": 4}, "net_arch": [8]}
SMALL_AUTO["optimizer_kwargs"] = {"warmup_steps": 1, "refresh_every": 3}


class Scripted(gym.Env):
    """Random observations and rewards. Episodes have the given lengths, over and over; a negative one ends by time limit."""

    def __init__(self, lengths=(5, -3, 1, 9), observation_space=VECTOR, action_space=ACTION_SPACES["discrete"]):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.lengths, self.n_episodes = lengths, 0
        # For each step: observation, whether it began an episode, action, reward, next observation, terminated, truncated.
        self.log = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.length, self.time = self.lengths[self.n_episodes % len(self.lengths)], 0
        self.obs, self.n_episodes = self.observation_space.sample(), self.n_episodes + 1
        return self.obs, {}

    def step(self, action):
        self.time += 1
        before, self.obs, is_over = self.obs, self.observation_space.sample(), self.time == abs(self.length)
        outcome = float(self.np_random.normal()), is_over and self.length > 0, is_over and self.length < 0
        self.log.append((before, self.time == 1, action, outcome[0], self.obs, *outcome[1:]))
        return self.obs, *outcome, {}


def scripted_envs(scripts=((5, -3, 1, 9), (-2, 30), (1, 1, -4)), **kwargs):
    return DummyVecEnv([partial(Scripted, lengths, **kwargs) for lengths in scripts])


def small_model(
    env=None,
    memory=None,
    policy_kwargs=None,
    *,
    algorithm=RecurrentPPO,
    policy=None,
    critic=None,
    hidden_size=8,
    net_arch=(8,),
    short_window=True,
    head_gain=1,
    default_env=scripted_envs,
    **settings,
):
    """The tests' one model factory. Groups of tests that need other defaults set them with `partial`.

    Args:
        policy_kwargs: Has the last word on the network. With `memory_kwargs` in it, `hidden_size` is not applied.
        net_arch: `None` leaves the policy's default.
        short_window: Give `memory="transformer"` a window shorter than an episode, rather than its default.
        head_gain: See `sharpened`.
        default_env: Makes the environment if none is given.
        settings: The algorithm's own arguments.
    """
    env, policy_kwargs = default_env() if env is None else env, policy_kwargs or {}
    if policy is None:
        has_parts = isinstance(env.observation_space, spaces.Dict | spaces.Tuple)
        policy = (
            "MultiInputLstmPolicy" if has_parts else "CnnLstmPolicy" if env.observation_space == IMAGE else "MlpLstmPolicy"
        )
    # Only what was asked for, and the size in sb3-contrib's spelling, so that its algorithm can be built too.
    options = {"memory": memory, "critic_memory": critic, "net_arch": None if net_arch is None else list(net_arch)}
    options = {name: value for name, value in options.items() if value is not None}
    if "memory_kwargs" not in policy_kwargs:
        options["lstm_hidden_size"] = hidden_size
        if memory == "transformer" and short_window:
            options["memory_kwargs"] = {"window": 4, "n_heads": 2}
    defaults = {"seed": 0, "device": "cpu"}
    if not issubclass(algorithm, RecurrentA2C | RecurrentACKTR | RecurrentTRPO):
        defaults |= {"n_steps": 12, "batch_size": 8, "n_epochs": 2}
    model = algorithm(policy, env, policy_kwargs=options | policy_kwargs, **defaults | settings)
    if model.seed is not None and not isinstance(model, RecurrentOnPolicyAlgorithm):
        seed_for_training(model.env, model.seed)  # A peer gets the episodes that ours would.
    return sharpened(model, head_gain)


def small_auto(observation_space=RAW, action_space=ORDERS, policy_kwargs=None, env=None, **kwargs):
    """`RecurrentPPO.auto` in small, by default on observations and actions that are far from unit size."""
    env = env or scripted_envs(observation_space=observation_space, action_space=action_space)
    settings = {"n_steps": 12, "batch_size": 18, "n_epochs": 1, "seed": 0, "device": "cpu", "learning_rate": 1e-2} | kwargs
    return RecurrentPPO.auto(env, policy_kwargs=SMALL_AUTO | (policy_kwargs or {}), **settings)


def sharpened(model, gain=100):
    """A fresh policy is nearly uniform, which would hide a broken state."""
    if gain != 1:
        with torch.no_grad():
            model.policy.action_net.weight.mul_(gain)
    return model


def collected(model, n_rollouts=2):
    """The model with rollouts collected and its weights unchanged. The second starts in mid-episode."""
    model.update = lambda: None
    model.learn(n_rollouts * model.n_steps * model.n_envs)
    del model.update
    return model


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


class EachStep(BaseCallback):
    """Calls a function with the callback at every step; only `False` stops training."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


@torch.no_grad()
def plain_values(model, env_index):
    """For each logged step, the value of its observation, and of the next one with no reset between."""
    policy, memory = model.policy, model.policy.memories[-1]
    values, next_values, state = [], [], memory.initial_state(1)

    def value_of(obs, state):
        features = policy.extract_features(policy.obs_to_tensor(obs)[0])
        recalled, state = (policy.critic(features), state) if policy.critic is not None else memory.step(features, state)
        return policy.value_net(policy.mlp_extractor.forward_critic(recalled)).item(), state

    for obs, is_first, _, _, next_obs, _, _ in model.env.unwrapped.envs[env_index].log:
        value, state = value_of(obs, memory.initial_state(1) if is_first and policy.reset_memory else state)
        values.append(value)
        next_values.append(value_of(next_obs, state)[0])
    return values, next_values


def epoch(model, batch_size, **kwargs):
    """One epoch's batches, each with the field `where`: the step's index in the rollout flattened to [T * E]."""
    buffer = model.rollout_buffer
    buffer.extras["where"] = np.arange(buffer.values.size).reshape(buffer.values.shape)
    return list(buffer.minibatches(batch_size, **kwargs))


def evaluated_as_in_training(model, batch):
    model.policy.set_training_mode(True)
    return model.learner.evaluate(batch)


def assert_replay(model, batches, tolerance=1e-5):
    with torch.no_grad():
        for batch in batches:
            values, log_prob, _ = evaluated_as_in_training(model, batch)
            torch.testing.assert_close(log_prob, batch.old_log_prob, atol=tolerance, rtol=tolerance)
            torch.testing.assert_close(values, batch.old_values, atol=tolerance, rtol=tolerance)


def assert_gae(model):
    buffer = model.rollout_buffer
    for env in range(model.n_envs):
        log = model.env.unwrapped.envs[env].log
        values, next_values = plain_values(model, env)
        advantage, expected = 0.0, []
        for step in reversed(range(len(log) - model.n_steps, len(log))):
            *_, reward, _, terminated, truncated = log[step]
            delta = reward + (0 if terminated else model.gamma * next_values[step]) - values[step]
            advantage = delta + (0 if terminated or truncated else model.gamma * model.gae_lambda * advantage)
            expected.insert(0, advantage)
        np.testing.assert_allclose(buffer.values[:, env], values[-model.n_steps :], atol=1e-5, rtol=1e-5)
        np.testing.assert_allclose(buffer.advantages[:, env], expected, atol=1e-4)
    np.testing.assert_allclose(buffer.returns, buffer.advantages + buffer.values, atol=1e-6)


def assert_replays(model):
    assert_replay(collected(model), epoch(model, 5))


def assert_replays_while_training(model):
    """Check inside each update, which is before the observations' statistics move."""
    checked = []

    def update():
        assert_replay(model, epoch(model, 7), tolerance=3e-5)
        checked.append(type(model).update(model))

    model.update = update
    sharpened(model, 10).learn(2 * model.n_steps * model.n_envs)
    assert len(checked) == 2
