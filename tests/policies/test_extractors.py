import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_recurrent import DenseExtractor, RecurrentPPO, WindowExtractor
from tests.deploy.helpers import VECTOR, lively_model, vec_env
from tests.toy_tasks import Recall, many, reloaded, replay_error, score, sharpen, tiny_model

ENCODERS = ["convolution", "attention", "lstm"]
WINDOW = spaces.Box(-9, 9, (8, 2))
MIXTURE = spaces.Dict(
    fast=WINDOW,
    slow=spaces.Box(-9, 9, (21, 3)),
    cash=spaces.Box(-9, 9, (4,)),
    chart=spaces.Box(0, 255, (1, 36, 36), np.uint8),
)


class RisingOrFalling(Recall):
    """Either window holds the same rows and ends alike, so only their order tells the sign."""

    observation_space = WINDOW

    def observe(self, sign):
        window = self.np_random.normal(0, 0.1, WINDOW.shape).astype(np.float32)
        window[:-1, 0] += sign * np.linspace(-2, 2, 7)
        return window


def window_model(env, encoder, **kwargs):
    options = {"encoder": encoder, "features_dim": 16}
    policy_kwargs = {"features_extractor_class": WindowExtractor, "features_extractor_kwargs": options}
    return tiny_model(env, "lstm", policy_kwargs, **kwargs)


def random_batch(n_rows):
    return {key: torch.rand(n_rows, *part.shape) for key, part in MIXTURE.items()}


def test_the_order_of_the_rows_is_learnt():
    model = window_model(many(RisingOrFalling), "attention", learning_rate=5e-3).learn(2500)
    assert score(reloaded(model), RisingOrFalling()) > 0.9


@pytest.mark.parametrize("encoder", ENCODERS)
def test_an_encoding_depends_on_the_order_of_the_rows(encoder):
    torch.manual_seed(0)
    extractor, windows = WindowExtractor(WINDOW, encoder), torch.randn(3, 8, 2)
    assert not torch.allclose(extractor(windows), extractor(windows[:, [6, 5, 4, 3, 2, 1, 0, 7]]), atol=1e-3)


@pytest.mark.parametrize("encoder", ENCODERS)
def test_training_replays_what_was_collected(encoder):
    assert replay_error(sharpen(window_model(RisingOrFalling(), encoder))) < 1e-5


@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("n_rows", [1, 2, 4, 5, 16, 17, 60])
def test_an_encoding_reads_every_row_of_its_own_window_only(encoder, n_rows):
    torch.manual_seed(0)
    windows = torch.randn(3, n_rows, 2, dtype=torch.float64, requires_grad=True)
    features = WindowExtractor(spaces.Box(-9, 9, (n_rows, 2)), encoder, features_dim=19).double()(windows)
    assert features.shape == (3, 19)
    features[1].sum().backward()
    assert windows.grad[1].all()
    assert not windows.grad[[0, 2]].any()


def test_other_keys_are_read_as_sb3_does():
    extractor, batch = WindowExtractor(MIXTURE, features_dim=8), random_batch(2)
    features = extractor(batch)
    assert features.shape == (2, extractor.features_dim) == (2, 8 + 8 + 4 + 256)
    assert torch.equal(features[:, 16:20], batch["cash"])


class EveryEncoder(torch.nn.ModuleList):
    """One export for all, since each takes seconds."""

    def forward(self, windows):
        return [extractor(windows) for extractor in self]


def test_exports_to_onnx_for_any_batch_size():
    onnxruntime = pytest.importorskip("onnxruntime")
    module = EveryEncoder(WindowExtractor(WINDOW, encoder, features_dim=8) for encoder in ENCODERS).eval()
    program = torch.onnx.export(module, (torch.rand(2, 8, 2),), dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for windows in torch.rand(1, 8, 2), torch.rand(5, 8, 2):
        np.testing.assert_allclose(
            session.run(None, {"windows": windows.numpy()}), torch.stack(module(windows)).detach(), atol=1e-5
        )


@pytest.mark.parametrize(
    ("space", "kwargs", "message"),
    [
        (spaces.Box(0, 1, (8,)), {}, r"shape \(time, 1\)"),
        (WINDOW, {"encoder": "conv"}, "must be one of 'lstm', 'attention', 'convolution'"),
        (WINDOW, {"features_dim": 0}, "`features_dim` must be at least 1"),
    ],
)
def test_bad_arguments_are_explained(space, kwargs, message):
    with pytest.raises(ValueError, match=message):
        WindowExtractor(space, **kwargs)


def test_a_dict_without_a_window_draws_a_warning():
    with pytest.warns(UserWarning, match="has none"):
        assert WindowExtractor(spaces.Dict(cash=spaces.Box(0, 1, (4,)))).features_dim == 4


DENSE = {"features_extractor_class": DenseExtractor, "features_extractor_kwargs": {"features_dim": 5}}


def test_the_dense_extractor_is_one_rectified_layer_over_the_flattened_observation():
    extractor = DenseExtractor(spaces.Box(-9, 9, (2, 2)), features_dim=2)
    with torch.no_grad():
        extractor.layer.weight.copy_(torch.tensor([[1, 10, 100, 1000], [-1, 0, 0, 0]]))
        extractor.layer.bias.fill_(0.5)
    # 1 + 20 + 300 + 4000 + 0.5; and -1 + 0.5, which is cut to 0.
    assert extractor(torch.tensor([[[1.0, 2], [3, 4]]])).tolist() == [[4321.5, 0]]


@pytest.mark.parametrize(
    ("space", "n_inputs"),
    [(spaces.Box(0, 1, (3, 4)), 12), (spaces.Discrete(4, start=2), 4), (spaces.MultiDiscrete([[2, 3], [4, 5]]), 14)],
)
def test_the_dense_extractor_trains_and_loads_without_running_code(space, n_inputs, tmp_path):
    model = lively_model(vec_env(observation_space=space), policy_kwargs=DENSE)
    before = model.policy.features_extractor.layer.weight.clone()
    model.learn(24).save(tmp_path / "model")
    loaded = RecurrentPPO.load(tmp_path / "model", allow_code=False)
    assert before.shape == (5, n_inputs)
    assert not torch.equal(loaded.policy.features_extractor.layer.weight, before)
    obs = space.sample()
    np.testing.assert_array_equal(loaded.predict(obs)[1], model.predict(obs)[1])


def test_the_dense_extractor_refuses_a_dict_with_the_wrapper_to_use():
    with pytest.raises(ValueError, match=r"\['a', 'b'\].*FlattenObservation"):
        lively_model(vec_env(observation_space=spaces.Dict(a=VECTOR, b=VECTOR)), policy_kwargs=DENSE)
