import copy

import pytest
import torch
from torch import nn

from sb3_recurrent import Soap


def after_steps(optimizer_class, start, gradients, **options):
    weight = nn.Parameter(start.clone())
    optimizer = optimizer_class([weight], lr=0.1, betas=(0.9, 0.99), **options)
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("shape", "options"), [((5,), {}), ((), {"weight_decay": 0.5}), ((3, 4, 2), {"max_size": 1})])
def test_without_a_side_to_rotate_it_is_adam(shape, options):
    start, gradients = torch.randn(shape), torch.randn(30, *shape)
    ours = after_steps(Soap, start, gradients, warmup_steps=1, **options)
    torch.testing.assert_close(
        ours, after_steps(torch.optim.AdamW, start, gradients, weight_decay=options.get("weight_decay", 0))
    )


def test_it_is_adam_on_the_axes_of_the_first_gradients_singular_vectors():
    first, *gradients = torch.randn(10, 4, 4, dtype=torch.float64)
    u, _, v_transposed = torch.linalg.svd(first)
    zeros = torch.zeros_like(first)
    rotated = after_steps(torch.optim.Adam, zeros, [u.T @ gradient @ v_transposed.T for gradient in gradients])
    ours = after_steps(Soap, zeros, [first, *gradients], warmup_steps=1)
    torch.testing.assert_close(ours, u @ rotated @ v_transposed, atol=1e-5, rtol=0)


def test_the_basis_follows_the_gradients_covariance():
    axes = torch.linalg.qr(torch.randn(4, 4)).Q
    weight = nn.Parameter(torch.zeros(50, 4))
    optimizer = Soap([weight], refresh_every=5)
    for step in range(100):
        weight.grad = torch.randn(50, 4) if step == 0 else torch.randn(50, 4) * torch.tensor([27, 9, 3, 1]) @ axes.T
        optimizer.step()
    torch.testing.assert_close((axes.T @ optimizer.state[weight]["columns_basis"]).abs(), torch.eye(4), atol=0.05, rtol=0)


def test_the_rate_rises_during_the_warm_up():
    # With a constant gradient each of Adam's steps is the rate: 0.1 * (1 + 2 + 3 + 4 + 4) / 4.
    assert after_steps(Soap, torch.zeros(1), torch.ones(5, 1), warmup_steps=4).item() == pytest.approx(-0.35)
    assert after_steps(Soap, torch.zeros(1), torch.ones(5, 1), warmup_steps=0).item() == pytest.approx(-0.5)


def test_it_solves_a_regression_on_correlated_inputs_that_adam_does_not():
    x = torch.randn(256, 8) * torch.logspace(0, -2, 8) @ torch.linalg.qr(torch.randn(8, 8)).Q
    layer, target = nn.Linear(8, 8, bias=False), torch.randn(8, 8)

    def distance(optimizer_class, **options):
        own = copy.deepcopy(layer)
        optimizer = optimizer_class(own.parameters(), lr=0.05, betas=(0.9, 0.99), **options)
        for _ in range(150):
            optimizer.zero_grad()
            (own(x) - x @ target.T).square().mean().backward()
            optimizer.step()
        return (own.weight - target).norm()

    assert distance(Soap, warmup_steps=1) < 0.3 * distance(torch.optim.Adam)


@pytest.mark.parametrize("options", [{"betas": (0.9, 1)}, {"betas": 0.9}, {"eps": 0}, {"refresh_every": 0}, {"lr": -1}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        Soap([nn.Parameter(torch.zeros(1))], **options)


@pytest.mark.parametrize("decomposition", ["qr", "eigh"])
def test_decompositions_are_asked_only_of_the_cpu(decomposition, monkeypatch):
    """Tensors of a subclass stand in for those of a device that lacks the decompositions, as Apple's GPUs may."""

    class Elsewhere(torch.Tensor):
        def cpu(self):
            return self.as_subclass(torch.Tensor)

    given, decompose = [], getattr(torch.linalg, decomposition)
    monkeypatch.setattr(torch.linalg, decomposition, lambda matrix: given.append(type(matrix)) or decompose(matrix))
    weight = torch.zeros(3, 2)
    optimizer = Soap([weight], refresh_every=1)
    for _ in range(2):
        optimizer._step_one(weight, torch.randn(3, 2).as_subclass(Elsewhere), optimizer.param_groups[0])
    assert set(given) == {torch.Tensor}
