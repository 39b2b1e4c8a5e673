"""`predict`, `Agent` and ONNX see an observation as training did, and their actions lie in the space."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution

from sb3_recurrent import Agent, RecurrentActorCriticPolicy, RecurrentPPO, export_onnx
from tests.scripted import Scripted, collected, small_model

PAIR = spaces.Box(-1, 1, (2,))


class Repeating(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, observation_space, obs):
        self.observation_space, self.obs = observation_space, obs

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 1.0, False, False, {}


def first_step_in_onnx(model, path, obs):
    onnxruntime = pytest.importorskip("onnxruntime")
    export_onnx(model, path)
    state = {f"state_{index}": part.numpy() for index, part in enumerate(model.policy.initial_states(1).pi)}
    return onnxruntime.InferenceSession(path).run(None, {"obs": obs[None], "episode_start": np.array([True]), **state})


@pytest.mark.parametrize(
    ("space", "obs"),
    [
        (spaces.Box(-9, 9, (3,)), np.array([0.5, 2, True], dtype=object)),
        (spaces.Box(-1, 1, (1,)), 0.5),
        (spaces.Box(-1, 1, (2, 2)), [0.25, 0.5]),
        (spaces.Box(-1, 1, (2,), np.float16), np.array([0.1234, 0.9876])),
        (spaces.Box(0, 255, (4, 4, 1), np.uint8), np.full((4, 4, 1), 7.9)),
        (spaces.Dict(place=PAIR, phase=spaces.Discrete(3)), {"place": (0.5, 1), "phase": 1.0}),
    ],
    ids=["objects", "scalar", "row", "narrower", "shades", "dict"],
)
def test_predict_sees_what_training_saw(space, obs):
    model = collected(small_model(Repeating(space, obs)), n_rollouts=1)
    in_training = model.rollout_buffer.hidden_states_pi[1]
    agent = Agent(model)
    assert np.shape(agent.act(obs)) == ()
    for state in model.predict(obs)[1], model.policy.predict(obs)[1], agent.state:
        np.testing.assert_allclose(state[0], in_training, atol=1e-6)


def test_one_environment_may_give_a_part_in_an_array_of_one():
    model = small_model(Scripted(observation_space=spaces.Dict(place=PAIR, phase=spaces.Discrete(3))))
    (action, state), (_, expected) = (model.predict({"place": (0.5, 1), "phase": it}) for it in (np.array([1]), 1))
    assert action.shape == () and np.array_equal(state, expected)


def test_float64_is_centred_alike_everywhere_and_actions_keep_their_precision(tmp_path):
    times = spaces.Box(1.7e9 - 30, 1.7e9 + 30, (2,), np.float64)
    options = {"normalize_observations": True, "scale_actions": True}
    model = small_model(Scripted([1], times, times), "gru", options, n_steps=64, n_epochs=1, batch_size=64).learn(64)
    taken = np.array([step[0] for step in model.env.envs[0].unwrapped.log])
    np.testing.assert_allclose(
        model.policy.extract_features(torch.tensor(taken)), (taken - taken.mean(0)) / taken.std(0), atol=1e-4
    )
    assert len({step[2][0] for step in model.env.envs[0].unwrapped.log}) > 20  # float32 has a single number in this range.
    obs = taken[0] + [0, 1000]  # The second entry is compressed.
    action, (state,) = model.policy.predict(obs, deterministic=True)
    for other_action, other_state in model.predict(obs, deterministic=True), first_step_in_onnx(model, tmp_path / "a", obs):
        np.testing.assert_allclose(np.ravel(other_action), action, atol=1e-3, rtol=0)
        np.testing.assert_allclose(np.ravel(other_state), state.ravel(), atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3, 3), (2, 4, 5), (4, 5, 2)])
def test_onnx_takes_a_grid_as_the_environment_gave_it(shape, tmp_path):
    space = spaces.Box(0, 255, shape, np.uint8, seed=0)
    small_model(Scripted(observation_space=space), "gru").save(tmp_path / "model")
    model, obs = RecurrentPPO.load(tmp_path / "model"), space.sample()
    np.testing.assert_allclose(first_step_in_onnx(model, tmp_path / "a", obs)[1], model.predict(obs)[1][0], atol=1e-5)


@pytest.mark.parametrize("scale_actions", [False, True])
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.array([0, 0.1]), np.array([1, 0.1]), dtype=np.float64),
        spaces.Box(0, 2**63 - 1, (1,), np.int64),
        spaces.Box(2**40 + 1, 2**40 + 9, (1,), np.int64),
        spaces.Box(-(2**31), 2**31 - 1, (1,), np.int32),
        spaces.Box(0, 2**64 - 1, (1,), np.uint64),
        spaces.Dict(a=spaces.Box(0.1, 0.1, (), np.float64), b=spaces.Discrete(2)),
    ],
    ids=str,
)
def test_actions_lie_in_their_space(space, scale_actions):
    model = collected(small_model(Scripted(action_space=space), None, {"scale_actions": scale_actions, "log_std_init": 2}))
    actions = [step[2] for step in model.env.envs[0].unwrapped.log]
    actions += [predict(np.zeros(3), None, True)[0] for predict in (model.predict, model.policy.predict) * 8]
    assert all(map(space.contains, actions))


def test_bounds_that_float64_cannot_tell_apart_are_refused():
    with pytest.raises(ValueError, match="too close together"):
        small_model(Scripted(action_space=spaces.Box(2**62 + 1, 2**62 + 3, (1,), np.int64)))


@pytest.mark.parametrize("is_set_in_build", [True, False])
def test_a_subclass_that_squashes_its_gaussian_is_rescaled(is_set_in_build):
    class Bounded(RecurrentActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            if not is_set_in_build:
                self._squash_output = True

        def _build(self, lr_schedule):
            self.action_dist = SquashedDiagGaussianDistribution(1)
            super()._build(lr_schedule)
            self._squash_output = is_set_in_build

    model = small_model(Scripted(action_space=spaces.Box(0, 10, (1,))), policy=Bounded)
    assert model.predict(np.zeros(3), deterministic=True)[0] == pytest.approx([5], abs=0.1)


@pytest.mark.parametrize("side", ["observation_space", "action_space"])
def test_an_unsupported_part_is_named_by_its_key(side):
    with pytest.raises(TypeError, match=r"(under the key|part) 'mission'"):
        RecurrentPPO.auto(lambda: Scripted(**{side: spaces.Dict(view=PAIR, mission=spaces.Text(20))}))


def test_actions_with_too_many_options_are_refused_before_the_network_is_built(monkeypatch):
    monkeypatch.setattr("sb3_recurrent.capacity.host_capacity", lambda: 2**30)
    with pytest.raises(ValueError, match=r"Training on the actions of Discrete\(50000\).*MultiDiscrete"):
        RecurrentPPO.auto(lambda: Scripted(action_space=spaces.Discrete(50_000)), device="cpu")
