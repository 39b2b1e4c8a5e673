"""The compiled convolutions against torch's."""

import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_recurrent.policies import CnnLstmPolicy, convolutions
from sb3_recurrent.policies.convolutions import convolved_features
from tests.precision import assert_as_accurate, float64_policy


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")


def build(shape=(2, 36, 36), policy_class=CnnLstmPolicy, **options):
    torch.manual_seed(0)
    space, sizes = (
        spaces.Box(0, 255, shape, "uint8"),
        {"lstm_hidden_size": 4, "features_extractor_kwargs": {"features_dim": 8}},
    )
    return policy_class(space, spaces.Discrete(2), lambda _: 0.1, ortho_init=False, **sizes, **options)


def images(n_images, shape=(2, 36, 36)):
    return torch.randint(256, (n_images, *shape), dtype=torch.uint8)


def outputs_and_gradients(policy, compute, obs):
    actor, critic = compute(obs)
    weights = [weight for name, weight in policy.named_parameters() if "features" in name and weight.requires_grad]
    factors = torch.linspace(-1, 2, actor.numel()).view_as(actor)
    return actor, critic, torch.autograd.grad((factors * actor).sum() + critic.square().sum(), weights)


def assert_equals_torch(policy, obs):
    exact = float64_policy(policy)
    if not policy.share_features_extractor:
        exact.vf_features_extractor.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    results = [
        outputs_and_gradients(policy, convolved_features(policy), obs),
        outputs_and_gradients(policy, policy.extract_feature_pair, obs),
        outputs_and_gradients(exact, exact.extract_feature_pair, obs),
    ]
    assert_as_accurate(*results, min_scale=0)


def is_compiled(output):
    nodes = [output.grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return any("_ConvolutionsFunction" in node.name() for node in nodes)


# The smallest image; sides that leave pixels unread; and numbers of images below, at and above a block on each thread.
@pytest.mark.parametrize(("shape", "n_images"), [((1, 36, 36), 1), ((3, 47, 61), 3), ((4, 44, 36), 8), ((3, 36, 52), 11)])
@pytest.mark.parametrize("layout", ["channels first", "channels last", "with gaps"])
def test_outputs_and_gradients(shape, n_images, layout):
    policy, obs = build(shape), images(n_images, shape)
    if layout == "channels last":
        obs = obs.contiguous(memory_format=torch.channels_last)
    elif layout == "with gaps":
        obs = obs.repeat_interleave(2, -1)[..., ::2]
    assert is_compiled(convolved_features(policy)(obs)[0])
    assert_equals_torch(policy, obs)


def test_an_extractor_each_with_a_frozen_layer_and_weights_in_another_layout():
    policy, obs = build(share_features_extractor=False), images(5)
    policy.pi_features_extractor.cnn[2].requires_grad_(False)
    policy.vf_features_extractor.to(memory_format=torch.channels_last)
    assert all(map(is_compiled, convolved_features(policy)(obs)))
    assert_equals_torch(policy, obs)


def test_two_threads_give_the_same_convolutions_as_one(set_threads):
    obs, parameters, results = images(9), convolutions._stock_parameters(build().features_extractor.cnn), []
    for n_threads in (1, 2):
        set_threads(n_threads)
        output = convolutions._ConvolutionsFunction.apply(obs, *parameters)
        results.append((output, torch.autograd.grad(output, parameters, output.detach())))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_second_backward_pass_gives_the_same_gradient():
    policy = build()
    loss, weight = convolved_features(policy)(images(3))[0].sum(), policy.features_extractor.cnn[0].weight
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    assert first.any() and torch.equal(first, second)


def test_nan_in_a_weight_reaches_the_features():
    policy = build()
    policy.features_extractor.cnn[0].weight.data[0, 0, 0, 0] = torch.nan
    assert convolved_features(policy)(images(2))[0].isnan().all()


CHANGES = {
    "a hook on a layer": lambda cnn: cnn.cnn[1].register_forward_hook(lambda *_: None),
    "a hook on the extractor": lambda cnn: cnn.register_forward_pre_hook(lambda *_: None),
    "another activation": lambda cnn: cnn.cnn.__setitem__(3, nn.Tanh()),
    "another stride": lambda cnn: setattr(cnn.cnn[4], "stride", (2, 2)),
    "padding": lambda cnn: setattr(cnn.cnn[0], "padding", (1, 1)),
    "no bias": lambda cnn: setattr(cnn.cnn[2], "bias", None),
    "a subclass": lambda cnn: setattr(cnn, "__class__", type("Own", (NatureCNN,), {})),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_extractor_is_left_to_torch(change):
    policy = build()
    chosen_before = convolved_features(policy)
    CHANGES[change](policy.features_extractor)
    assert convolved_features(policy) == policy.extract_feature_pair
    assert not is_compiled(chosen_before(images(2))[0])


@pytest.mark.parametrize("method", ["extract_features", "observation_adapter.encode", "features_extractor.forward"])
@pytest.mark.parametrize("is_on_class", [False, True])
def test_a_replaced_method_is_called(method, is_on_class, monkeypatch):
    policy, (path, _, name) = build(), method.rpartition(".")
    owner = policy.get_submodule(path)
    defining_class = next(kind for kind in type(owner).__mro__ if name in vars(kind))
    monkeypatch.setattr(defining_class if is_on_class else owner, name, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        convolved_features(policy)(images(2))


def test_other_inputs_and_more_threads_are_left_to_torch(set_threads):
    class Own(CnnLstmPolicy):
        def extract_features(self, obs):
            return super().extract_features(255 - obs)

    for policy in build(normalize_images=False), build(policy_class=Own), build().double():
        assert convolved_features(policy) == policy.extract_feature_pair
    policy = build()
    assert not is_compiled(convolved_features(policy)(images(2).float())[0])
    set_threads(3)
    assert not is_compiled(convolved_features(policy)(images(2))[0])


@pytest.mark.parametrize(("name", "shape"), [("weight", (64, 16, 4, 4)), ("bias", (63,))])
def test_a_parameter_of_the_wrong_shape_is_an_error(name, shape):
    policy = build()
    setattr(policy.features_extractor.cnn[2], name, nn.Parameter(torch.zeros(shape)))
    with pytest.raises(ValueError, match="does not have the shape"):
        convolved_features(policy)(images(2))
