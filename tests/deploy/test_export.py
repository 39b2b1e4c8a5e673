import io
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent import Memory, RecurrentPPO, export_onnx
from sb3_recurrent.deploy.export import cpu_copy
from sb3_recurrent.envs.paths import flatten
from sb3_recurrent.memory import MEMORY_KINDS
from tests.deploy.helpers import IMAGE, VECTOR, MaskedNoise, Noise, lively_model, vec_env
from tests.scripted import RAW, scripted_envs, small_auto


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def assert_plays_like_predict(path, model, env, feed=lambda obs: {"obs": obs}, n_steps=16):
    """Each side carries its own state through several episodes. Returns the actions."""
    assert list(path.parent.iterdir()) == [path]
    onnx.checker.check_model(path)
    session, policy = open_session(path), model.policy
    ports = [port for port in session.get_inputs() if port.name.startswith("state_")]
    initial = json.loads(session.get_modelmeta().custom_metadata_map["initial_state"])
    carried = {
        port.name: np.full(
            [env.num_envs if size == "n_envs" else size for size in port.shape], values, like.cpu().numpy().dtype
        )
        for port, values, like in zip(ports, initial, policy.initial_states(1).pi, strict=True)
    }
    env.seed(0)
    obs, state, starts, history, n_ended = env.reset(), None, np.ones(env.num_envs, bool), [], 0
    for _ in range(n_steps):
        masks = {"action_masks": np.stack(env.env_method("action_masks"))} if policy.requires_masks else {}
        results = session.run(None, feed(obs) | carried | masks | {"episode_start": starts})
        outputs = {port.name: result for port, result in zip(session.get_outputs(), results, strict=True)}
        actions, state = policy.predict(obs, state, starts, deterministic=True, **masks)
        for e, action in enumerate(actions):
            for key, part in flatten(model.action_space, action).items():
                exported = outputs[f"action/{key}" if key else "action"][e]
                np.testing.assert_allclose(exported, part, atol=1e-4, strict=True)
        carried = {name: outputs[f"next_{name}"] for name in carried}
        for exported, expected in zip(carried.values(), state, strict=True):
            np.testing.assert_allclose(exported, expected, atol=2e-5, strict=True)
        obs, _, starts, _ = env.step(actions)
        history.append(actions)
        n_ended += starts.sum()
    assert n_ended >= 2 * env.num_envs
    return np.concatenate(history)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.onnx"


def test_the_copy_for_export_acts_alike_and_shares_nothing(device):
    model = lively_model(Noise(action_space=spaces.Box(-9, 9, (2,))), use_sde=True, device=device).learn(8)
    copied, obs = cpu_copy(model.policy), np.float32([1, 2, 3])
    expected = model.predict(obs, deterministic=True)[0]
    for weight in model.policy.parameters():
        weight.detach().zero_()
    assert (copied.device.type, model.policy.device.type) == ("cpu", model.device.type)
    np.testing.assert_allclose(copied.predict(obs, deterministic=True)[0], expected, atol=1e-4)


class Odd(Memory):
    """Its state starts away from zero, and has a part of truth values."""

    def __init__(self, input_size):
        super().__init__()
        self.output_size = 3

    def initial_state(self, batch_size):
        return torch.arange(3.0).repeat(1, batch_size, 1), torch.ones(1, batch_size, 1, dtype=torch.bool)

    def step(self, x, state):
        total = 0.5 * state[0] + 0.1 * x[:, :3] * state[1]
        return total[0], (total, ~state[1])


IMAGE_READERS = ["gru", "linear", "sums"]
OTHER_KINDS = [kind for kind in MEMORY_KINDS if kind not in (*IMAGE_READERS, "none")]


# An export takes seconds, so the memories go side by side, and each export also takes one kind of observation.
@pytest.mark.parametrize(
    ("memory", "observation_space", "policy", "channels_last"),
    [
        (IMAGE_READERS, IMAGE, "CnnLstmPolicy", True),
        (OTHER_KINDS, VECTOR, "MlpLstmPolicy", True),
        ("none", IMAGE, "MlpLstmPolicy", False),
    ],
)
def test_every_memory_at_any_batch_size_and_images_in_either_layout(memory, observation_space, policy, channels_last, path):
    kwargs = {"observation_space": observation_space, "action_space": spaces.Box(np.float32([0.05, -9]), np.float32([0.1, 9]))}
    sizes = {"hidden_size": 8, "n_layers": 2} | ({"window": 3, "n_heads": 2} if "transformer" in memory else {})
    model = lively_model(Noise(**kwargs), memory, {"memory_kwargs": sizes}, policy=policy)
    export_onnx(model, path, channels_last=channels_last)
    for n_envs in 1, 5:
        actions = assert_plays_like_predict(
            path, model, vec_env(n_envs, **kwargs), lambda obs: {"obs": obs if channels_last else obs.transpose(0, 3, 1, 2)}
        )
    assert np.isin(actions[:, 0], np.float32([0.05, 0.1])).any(), "no action was clipped"


def test_auto_takes_raw_observations_and_carries_the_action_and_the_time(path):
    env = vec_env(observation_space=RAW, action_space=spaces.Box(0, 4, (2,)))
    model = small_auto(env=env, policy_kwargs={"predict_reward": True, "encoder_size": 8}).learn(108)
    export_onnx(model, path)
    assert np.ptp(assert_plays_like_predict(path, model, env)) > 0.02


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.Box(-100, 100, (2,), np.float64)])
def test_auto_is_rewound_in_episodes_longer_than_it_has_seen(space, path):
    model = small_auto(env=scripted_envs([(4,)], observation_space=RAW, action_space=space)).learn(24)
    export_onnx(model, path)
    assert_plays_like_predict(path, model, scripted_envs([(8,), (7,)], observation_space=RAW, action_space=space))


def test_nested_observations_mixed_actions_masks_and_offsets(path):
    observation_space = spaces.Dict(
        {
            "arm": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3], start=[4, -2])]),
            "episode_start": spaces.MultiBinary(2),  # The name of another input.
            "cat": VECTOR,  # The name of a node in the graph.
            "secret": VECTOR,
        }
    )
    action_space = spaces.Dict(  # A list keeps its order, so the masks may be joined.
        [
            ("push", spaces.Box(-1, 1, (2, 2), np.float64)),
            ("wheel", spaces.Discrete(3, start=7)),
            ("hand", spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3], start=[-1, 1])])),
        ]
    )
    kwargs = {"observation_space": observation_space, "action_space": action_space, "n_options": 12}
    model = lively_model(MaskedNoise(**kwargs), policy_kwargs={"critic_only_keys": ["secret"]}).learn(1)
    export_onnx(model, path)
    assert model.policy.training, "the export left the policy in another mode"
    names = {"arm/0": "arm/0", "arm/1": "arm/1", "cat": "cat", "obs/episode_start": "episode_start"}
    assert [port.name for port in open_session(path).get_inputs()] == [
        *names,
        "state_0",
        "state_1",
        "episode_start",
        "action_masks",
    ]
    assert_plays_like_predict(
        path, model, vec_env(2, MaskedNoise, **kwargs), lambda obs: {n: obs[k] for n, k in names.items()}
    )
    contents = path.read_bytes()
    assert b"value_net" not in contents and b"critic" not in contents and b"site-packages" not in contents


def test_squashed_gsde_with_normalised_dict_keys_and_a_users_memory(path):
    far_away = spaces.Box(1e9, 1e9 + 1, (2,), np.float64)  # In float32 these would all be one number.
    space = spaces.Dict({"far": far_away, "near": VECTOR, "plain": VECTOR})
    env = vec_env(observation_space=space, action_space=spaces.Box(10, 14, (2,)))
    env = VecNormalize(env, norm_obs_keys=["far", "near"], clip_obs=1.2)
    model = lively_model(env, Odd, {"memory_kwargs": {}, "squash_output": True}, use_sde=True).learn(1)
    env.training, env.obs_rms["far"].mean, env.obs_rms["far"].var = False, np.full(2, 1e9 + 0.5), np.full(2, 0.1)
    export_onnx(model, path, env)
    actions = assert_plays_like_predict(path, model, env, lambda _: env.get_original_obs())
    assert ((actions > 10) & (actions < 14)).all()


def test_a_users_memory_without_resets_and_statistics_of_rewards_alone(path):
    env = VecNormalize(vec_env(2, observation_space=spaces.Box(-5, 20, (3,), np.float64)), norm_obs=False)
    saved = io.BytesIO()
    lively_model(env, Odd, {"memory_kwargs": {}, "reset_memory": False}).learn(1).save(saved)
    saved.seek(0)
    model = RecurrentPPO.load(saved)  # It no longer knows that its observations were left alone.
    export_onnx(model, path, env)
    assert open_session(path).get_inputs()[0].type == "tensor(double)"
    assert_plays_like_predict(path, model, env)
