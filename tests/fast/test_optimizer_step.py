"""The compiled optimizer step: `Soap`'s against its own, and what is left to torch."""

import copy

import pytest
import torch
from torch import nn

from sb3_recurrent import Soap
from sb3_recurrent.fast.optimizers import compiled_step
from sb3_recurrent.training.optimizers import TorchStep
from tests.precision import assert_as_accurate

SHAPES = [(), (7,), (1, 9), (33, 5), (4, 3, 20), (12, 50), (200, 60)]


def stepped(optimizer, gradients, step_for):
    """Return the gradient's norm, then each weight and its state, after one step with the gradients halved."""
    weights = optimizer.param_groups[0]["params"]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient.to(weight, copy=True)
    step = step_for(optimizer)
    norm = torch.tensor(float(step.gradient_norm()), dtype=weights[0].dtype)
    step.take(0.5)
    return norm, weights, [[part for part in optimizer.state[it].values() if torch.is_tensor(part)] for it in weights]


def warmed_up(shapes=SHAPES, **options):
    torch.manual_seed(0)
    optimizer = Soap([nn.Parameter(torch.randn(shape)) for shape in shapes], lr=0.1, max_size=55, warmup_steps=8, **options)
    for _ in range(5):
        stepped(optimizer, [torch.randn(shape) for shape in shapes], TorchStep)
    return optimizer


@pytest.mark.parametrize("shapes", [SHAPES, SHAPES[:4]], ids=["in halves", "whole"])
def test_steps_equal_soaps_own(shapes, set_threads):
    set_threads(2)
    fast = warmed_up(shapes, weight_decay=0.3)
    plain, exact = copy.deepcopy(fast), Soap([nn.Parameter(weight.double()) for weight in fast.param_groups[0]["params"]])
    exact.load_state_dict(copy.deepcopy(fast.state_dict()))
    for _ in range(5):
        gradients = [torch.randn(shape) for shape in shapes]
        runs = (fast, compiled_step), (plain, TorchStep), (exact, TorchStep)
        assert_as_accurate(*(stepped(optimizer, gradients, step_for) for optimizer, step_for in runs))


@pytest.mark.parametrize(("kind", "options"), [(torch.optim.Adam, {"fused": True}), (torch.optim.RMSprop, {"alpha": 0.9})])
def test_a_step_on_two_threads_equals_torchs(kind, options, set_threads):
    set_threads(2)
    shapes = [(400, 300), (7,), (300, 100)]
    fast = kind([nn.Parameter(torch.randn(shape)) for shape in shapes], lr=0.1, **options)
    stepped(fast, map(torch.randn, shapes), TorchStep)
    plain = copy.deepcopy(fast)
    for _ in range(3):
        gradients = [torch.randn(shape) for shape in shapes]
        stepped(fast, gradients, compiled_step), stepped(plain, gradients, TorchStep)
    torch.testing.assert_close(*((it.param_groups[0]["params"], it.state_dict()["state"]) for it in (fast, plain)))


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"centered": True}, {"weight_decay": 0.1}])
def test_rmsprops_other_forms_are_left_to_torch(options):
    optimizer = torch.optim.RMSprop([nn.Parameter(torch.ones(4))], **options)
    stepped(optimizer, [torch.ones(4)], TorchStep)
    assert compiled_step(optimizer) is None


def test_refreshed_bases_are_used():
    fast = warmed_up([(6, 6)], refresh_every=3)
    plain = copy.deepcopy(fast)
    for gradients in torch.randn(10, 1, 6, 6):
        results = stepped(fast, gradients, compiled_step), stepped(plain, gradients, TorchStep)
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["mean", "mean_square", "rows_basis", "columns_covariance"])
def test_a_state_of_the_wrong_size_is_left_to_torch(name):
    optimizer = warmed_up([(6, 6)])
    stepped(optimizer, torch.randn(1, 6, 6), compiled_step)
    (state,) = optimizer.state.values()
    state[name] = state[name][1:].clone()
    assert compiled_step(optimizer) is None


@pytest.mark.parametrize("name", ["step", "exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("change", [lambda x: x.flatten()[:0], torch.Tensor.half, torch.Tensor.long, lambda x: x.to("meta")])
def test_unusual_optimizer_state(name, change):
    weight = nn.Parameter(torch.ones(4))
    weight.grad, optimizer = torch.ones(4), torch.optim.Adam([weight], fused=True)
    optimizer.step()
    assert compiled_step(optimizer)
    optimizer.state[weight][name] = change(optimizer.state[weight][name])
    assert compiled_step(optimizer) is None
