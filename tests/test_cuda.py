"""A model's whole life on a real GPU. The oracle is the same model, loaded on the CPU."""

import io
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from examples.onnx_inference import OnnxAgent
from sb3_recurrent import (
    Agent,
    RecurrentA2C,
    RecurrentACKTR,
    RecurrentPPO,
    RecurrentSAC,
    RecurrentTRPO,
    evaluate_policy,
    export_onnx,
    probe_memory,
    trace,
)
from sb3_recurrent.envs import CueRecall
from tests.algorithms.test_sac import small_sac
from tests.deploy.helpers import MaskedNoise, vec_env
from tests.scripted import (
    ACTION_SPACES,
    KINDS,
    OBSERVATION_SPACES,
    ORDERS,
    RAW,
    scripted_envs,
    small_auto,
    small_model,
    weights,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:The model is on the GPU", "ignore:The model has been trained"),
]

BUILDERS = {
    "ppo": small_model,
    "a2c": partial(small_model, algorithm=RecurrentA2C),
    "trpo": partial(small_model, algorithm=RecurrentTRPO, n_steps=12),
    "acktr": partial(small_model, algorithm=RecurrentACKTR),
    "auto": lambda env, **settings: small_auto(env=env, **settings),
    "sac": partial(small_sac, learning_rate=0.01),
}
TASKS = {
    "raw": partial(scripted_envs, observation_space=RAW, action_space=ORDERS),
    "image": partial(scripted_envs, observation_space=OBSERVATION_SPACES["image"]),
    "dict": partial(scripted_envs, observation_space=OBSERVATION_SPACES["dict"], action_space=ACTION_SPACES["multi_discrete"]),
    "grid": partial(scripted_envs, observation_space=spaces.Box(0, 1, (6, 6, 3), bool)),
    "masks": partial(vec_env, env_class=MaskedNoise),
}


def moved(model, device, env=None):
    model.save(file := io.BytesIO())
    return type(model).load(file, env, device=device)


def assert_trains(model):
    before = weights(model)
    after = weights(model.learn(108))
    assert after.is_cuda and after.isfinite().all() and not torch.equal(before, after)


def assert_acts_as_on_the_cpu(model):
    on_cpu, state, expected_state = moved(model, "cpu"), None, None
    masks = {"action_masks": np.array([True, False, True])} if model.policy.requires_masks else {}
    model.observation_space.seed(0)
    for _ in range(6):
        obs = model.observation_space.sample()
        action, state = model.predict(obs, state, deterministic=True, **masks)
        expected, expected_state = on_cpu.predict(obs, expected_state, deterministic=True, **masks)
        for part, expected_part in zip((action, *state), (expected, *expected_state), strict=True):
            np.testing.assert_allclose(part, expected_part, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("algorithm", BUILDERS)
def test_a_model_trains_on_the_gpu_then_on_the_cpu_and_then_on_the_gpu_again(algorithm, task):
    model = BUILDERS[algorithm](TASKS[task](), device="cuda")
    assert_trains(model)
    assert_acts_as_on_the_cpu(model)
    assert_trains(moved(moved(model, "cpu", TASKS[task]()).learn(108), "cuda", TASKS[task]()))


@pytest.mark.parametrize("memory", KINDS)
def test_sac_trains_every_memory(memory):
    model = BUILDERS["sac"](TASKS["raw"](), {"memory": memory}, device="cuda")
    assert_trains(model)
    assert_acts_as_on_the_cpu(model)


@pytest.mark.parametrize("task", ["raw", "dict", "masks"])
def test_a_saved_replay_buffer_gets_the_same_states_on_both_devices(task, tmp_path):
    model = BUILDERS["sac"](TASKS[task](), device="cuda").learn(200)
    model.save_replay_buffer(tmp_path / "experience")
    batches = []
    for device in "cpu", "cuda":
        (loaded := moved(model, device, TASKS[task]())).load_replay_buffer(tmp_path / "experience")
        batches.append(loaded.replay_buffer.sample(64, 4, 0, np.random.default_rng(0), loaded._scaler().apply))
    on_cpu, on_gpu = (batch.sequences.states.pi for batch in batches)
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-3, atol=1e-4, check_device=False)


def test_recorded_episodes_go_into_the_buffer():
    model, episode = BUILDERS["sac"](device="cuda"), {"observations": np.zeros((41, 3)), "actions": [1] * 40}
    model.add_episodes([episode | {"rewards": [0.5] * 40, "terminations": False}])
    assert model.replay_buffer.experience.actions[:40].ravel().tolist() == [2] * 40  # The options start at -1.
    assert_trains(model)


@pytest.mark.parametrize("algorithm", ["auto", "sac"])
def test_the_tools_give_what_they_give_on_the_cpu(algorithm, tmp_path):
    model = BUILDERS[algorithm](TASKS["raw"](), device="cuda").learn(108)
    played, expected = (trace(each, TASKS["raw"]()) for each in (model, moved(model, "cpu")))
    np.testing.assert_allclose(played.actions, expected.actions, rtol=1e-3)

    export_onnx(model, path := str(tmp_path / "agent.onnx"))
    agent, exported = Agent(model), OnnxAgent(path)
    for time, (obs, action) in enumerate(zip(expected.observations, expected.actions, strict=True)):
        np.testing.assert_allclose(agent.act(obs), action, rtol=1e-3)
        np.testing.assert_allclose(exported.act(obs[None], np.array([time == 0]))[0], action, rtol=1e-3)
    assert weights(model).is_cuda


def test_cloning_learns_to_remember():
    episodes = [{"observations": np.float32([[cue, 0, 0], [0, 0, 0]]), "actions": [-1, cue]} for cue in [-1, 1] * 20]
    model = small_auto(OBSERVATION_SPACES["box"], ACTION_SPACES["discrete"], device="cuda")
    model.pretrain(episodes, n_epochs=100, learning_rate=0.01)
    for episode in episodes[:2]:
        agent = Agent(model)
        assert [agent.act(obs) for obs in episode["observations"]] == episode["actions"]


@pytest.mark.parametrize(("algorithm", "n_steps"), [(RecurrentPPO, 10_000), (RecurrentSAC, 1_500)])
def test_auto_learns_to_remember(algorithm, n_steps):
    model = algorithm.auto(partial(CueRecall, 3), seed=0, device="cuda").learn(n_steps)
    assert evaluate_policy(model, CueRecall(3), 50)[0] > 0.9
    assert probe_memory(model, CueRecall(3), horizons=[0], n_episodes=50).returns[0].mean() < 0.75
