"""K-FAC against Fisher matrices that are written out in full."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev

from sb3_recurrent import Kfac, Memory
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.optimizers.fisher import estimate_fisher

NETWORKS = {
    "linear": (lambda: nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2, bias=False), nn.Linear(2, 3)), (3,)),
    "shared by rows": (lambda: nn.Sequential(nn.Linear(3, 2)), (4, 3)),
    "conv1d": (lambda: nn.Sequential(nn.Conv1d(2, 3, 3, padding="same", dilation=2)), (2, 6)),
    "conv2d": (lambda: nn.Sequential(nn.Conv2d(2, 3, (2, 3), stride=(2, 1), padding=1)), (2, 4, 3)),
    "conv3d": (lambda: nn.Sequential(nn.Conv3d(2, 2, 2, padding=1, padding_mode="circular")), (2, 2, 1, 2)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gaussian_log_likelihood(network, x):
    """Each input meets a noise along each output's axis. Those have exactly a unit Gaussian's second moment."""

    def log_likelihood():
        size = network(x[:1]).numel()
        means = network(x.repeat_interleave(size, 0)).flatten(1)
        samples = means.detach() + math.sqrt(size) * torch.eye(size, dtype=x.dtype).repeat(len(x), 1)
        return -0.5 * (samples - means).square().sum(1)

    return log_likelihood


def side_by_side(tensors):
    return torch.cat([tensor.reshape(len(tensor), -1) for tensor in tensors], 1).flatten()


def explicit_fishers(network, x):
    """For each layer, the mean of `J^T J` over the inputs: the Fisher matrix of a unit Gaussian around the outputs."""
    jacobians = jacrev(lambda weights: functional_call(network, weights, x).flatten())(dict(network.named_parameters()))
    fishers = []
    for index, layer in enumerate(network):
        parts = [jacobians[f"{index}.{name}"].detach() for name, _ in layer.named_parameters()]
        jacobian = torch.stack([side_by_side(row) for row in zip(*parts, strict=True)])
        fishers.append(jacobian.T @ jacobian / len(x))
    return fishers


def fisher_of(log_likelihood, module):
    return estimate_fisher(log_likelihood, [it for it in module.parameters() if it.requires_grad], lambda tensor: tensor)


def problem(name="linear"):
    """Without a nonlinearity, gradients are independent of inputs, and K-FAC's blocks are exact."""
    build, shape = NETWORKS[name]
    network, x = build().double(), torch.randn(5, *shape, dtype=torch.float64) + 1
    for weight in network.parameters():
        weight.grad = torch.randn_like(weight)
    return network, x


def flat(network, gradient=False):
    return torch.cat([side_by_side([it.grad if gradient else it.detach() for it in layer.parameters()]) for layer in network])


@pytest.mark.parametrize("name", NETWORKS)
def test_the_factors_multiply_to_the_explicit_fisher_matrix(name):
    network, x = problem(name)
    fisher = fisher_of(gaussian_log_likelihood(network, x), network)
    assert not fisher.diagonals
    for factors, explicit in zip(fisher.factors.values(), explicit_fishers(network, x), strict=True):
        torch.testing.assert_close(torch.kron(*factors), explicit)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("kl_clip", [1e-3, 1e9], ids=["shortened", "whole"])
def test_the_step_is_the_damped_natural_gradient_within_the_trust_region(name, kl_clip):
    network, x = problem(name)
    fisher = torch.block_diag(*explicit_fishers(network, x))
    damped = fisher + 0.03 * torch.eye(len(fisher), dtype=fisher.dtype)
    whole, start = -0.25 * torch.linalg.solve(damped, flat(network, gradient=True)), flat(network)
    optimizer = Kfac(network.parameters(), lr=0.25, kl_clip=kl_clip, momentum=0, damping=0.03)
    optimizer.measure(gaussian_log_likelihood(network, x))
    optimizer.step()
    size = whole @ damped @ whole
    assert 1e-3 < size < 1e9
    torch.testing.assert_close(flat(network) - start, whole if kl_clip > size else whole * (kl_clip / size).sqrt())


@pytest.mark.parametrize("refresh_every", [1, 2])
def test_factors_and_steps_are_running_means(refresh_every):
    network, _ = problem("shared by rows")
    optimizer = Kfac(network.parameters(), lr=1, kl_clip=1e9, momentum=0.5, decay=0.6, refresh_every=refresh_every)
    fisher = velocity = 0
    for step, share in enumerate([1, 1 / 2, 0.4, 0.4]):
        x, start = torch.randn(5, 4, 3, dtype=torch.float64), flat(network)
        fisher = (1 - share) * fisher + share * explicit_fishers(network, x)[0]
        if step % refresh_every == 0:
            damped = fisher + 0.01 * torch.eye(len(fisher), dtype=fisher.dtype)
        velocity = 0.5 * velocity + 0.5 * torch.linalg.solve(damped, flat(network, gradient=True))
        optimizer.measure(gaussian_log_likelihood(network, x))
        optimizer.step()
        torch.testing.assert_close(start - flat(network), velocity)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_recurrent_factors_are_those_of_the_real_steps_through_time(kind):
    """The oracle runs each sequence alone through torch's cell. A step's own copy of a bias has its gates' gradient."""
    memory, lengths = MEMORY_KINDS[kind](2, hidden_size=3).double(), np.array([2, 5, 1])
    x, signs = torch.randn(8, 2, dtype=torch.float64), torch.randn(8, 3, dtype=torch.float64)
    first = tuple(torch.randn_like(part) for part in memory.initial_state(3))
    fisher = fisher_of(lambda: (Memory.unroll(memory, x, first, lengths)[0] * signs).sum(1), memory)

    w_ih, w_hh, *biases = memory.layer_weights(0)
    copies, previous, outputs = [it.detach().repeat(8, 1).requires_grad_() for it in biases], [], []
    for sequence, steps in enumerate(torch.arange(8).split(lengths.tolist())):
        state = tuple(part[:, sequence] for part in first)
        for step in steps:
            previous.append(state[0].detach())
            output, state = memory.cell(x[step][None], state, [w_ih, w_hh, copies[0][step], copies[1][step]])
            outputs.append(output)
    g_x, g_h = torch.autograd.grad((torch.cat(outputs) * signs).sum(), copies)
    h, ones = torch.cat(previous), x.new_ones(8, 1)
    maps = [(g_x, [x, h, ones, ones])] if kind == "lstm" else [(g_x, [x, ones]), (g_h, [h, ones])]
    for factors, (g, inputs) in zip(fisher.factors.values(), maps, strict=True):
        a = torch.cat(inputs, 1)
        torch.testing.assert_close(factors, (g.T @ g / 8, a.T @ a / 8))


@pytest.mark.parametrize(("kind", "n_blocks"), [(nn.LSTMCell, 1), (nn.GRUCell, 2), (nn.LSTM, 0)])
def test_torchs_cells_are_factored_and_a_whole_lstm_is_not(kind, n_blocks):
    module, x = kind(2, 3), torch.randn(4, 2)
    fisher = fisher_of(lambda: module(x)[0].flatten(), module)
    assert (len(fisher.factors), len(fisher.diagonals)) == (n_blocks, 0 if n_blocks else 4)


def test_an_activation_in_place_changes_nothing():
    network, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(6, 2, 3)
    twin = copy.deepcopy(network)
    twin[1].inplace = True
    plain, in_place = (list(fisher_of(gaussian_log_likelihood(it, x), it).factors.values()) for it in (network, twin))
    torch.testing.assert_close(in_place, plain)


def test_other_weights_get_the_diagonal():
    """For a Gaussian of deviation 0.5, the Fisher information is 4 about the mean and 2 about the log-deviation."""
    mean, log_std = nn.Parameter(torch.zeros(300)), nn.Parameter(torch.full((300,), math.log(0.5)))
    optimizer = Kfac([mean, log_std], lr=0)
    for _ in range(30):
        optimizer.measure(lambda: (it := torch.distributions.Normal(mean, log_std.exp())).log_prob(it.sample([20])).sum(1))
        optimizer.step()
    diagonals = [optimizer.state[weight]["diagonal"] for weight in (mean, log_std)]
    assert [it.mean().item() for it in diagonals] == pytest.approx([4, 2], rel=0.1)

    optimizer.param_groups[0].update(lr=1, momentum=0, kl_clip=1e9)
    optimizer.measure(lambda: mean.sum()[None])
    mean.grad = torch.ones(300)
    optimizer.step()
    torch.testing.assert_close(mean.detach(), -1 / (diagonals[0] + 0.01))


@pytest.mark.parametrize("case", ["grouped", "tied", "parametrized"])
def test_a_weight_that_cannot_be_factored_gets_the_diagonal(case):
    first, second = (nn.Conv1d(2, 2, 1, groups=2 if case == "grouped" else 1) for _ in range(2))
    if case == "tied":
        second.weight = first.weight
    if case == "parametrized":
        first, second = map(nn.utils.parametrizations.weight_norm, (first, second))
    network = nn.Sequential(first, second)
    fisher = fisher_of(gaussian_log_likelihood(network, torch.randn(4, 2, 3)), network)
    factored = [weight for block in fisher.factors for weight in block]
    assert {*factored, *fisher.diagonals} == set(network.parameters())
    assert all(weight.ndim == 1 for weight in factored)


def test_a_bias_can_be_frozen_midway():
    network, x = problem("shared by rows")
    optimizer, bias = Kfac(network.parameters(), lr=1, kl_clip=1e9, momentum=0), network[0].bias
    optimizer.measure(gaussian_log_likelihood(network, x))
    optimizer.step()
    bias.requires_grad_(False).grad = None
    weight = network[0].weight
    start, rows = weight.detach().clone(), x.flatten(0, 1)
    optimizer.measure(gaussian_log_likelihood(network, x))
    optimizer.step()
    torch.testing.assert_close(start - weight, weight.grad @ (rows.T @ rows / len(x) + 0.01 * torch.eye(3)).inverse())


def test_without_a_measurement_the_plain_gradient_is_followed_within_the_bound():
    network, _ = problem()
    start, gradient = flat(network), flat(network, gradient=True)
    Kfac(network.parameters(), kl_clip=0.01, momentum=0).step()
    torch.testing.assert_close(start - flat(network), 0.1 * gradient / gradient.norm())


def test_an_overflowing_factor_leaves_weights_and_state_alone():
    network, x = problem()
    optimizer, start = Kfac(network.parameters()), flat(network)
    optimizer.measure(gaussian_log_likelihood(network, x * 1e200))
    with pytest.raises(ValueError, match="Fisher matrix is not finite"):
        optimizer.step()
    assert torch.equal(flat(network), start) and not optimizer.state


@pytest.mark.parametrize(("name", "value"), [("damping", 0), ("momentum", 1), ("decay", 2), ("refresh_every", 0)])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        Kfac(nn.Linear(1, 1).parameters(), **{name: value})


@pytest.mark.parametrize("max_size", [1, 3])
def test_a_factor_that_is_too_large_gets_a_diagonal_that_keeps_the_step_in_the_trust_region(max_size):
    network, x = problem("shared by rows")  # The factors have 2 and 4 rows.
    network[0].weight.grad, network[0].bias.grad = torch.ones(2, 3).double(), torch.ones(2).double()  # As correlated as `x`.
    (fisher,), before = explicit_fishers(network, x), flat(network)
    optimizer = Kfac(network.parameters(), lr=100, kl_clip=0.01, momentum=0, damping=1e-6, max_size=max_size)
    optimizer.measure(gaussian_log_likelihood(network, x))
    optimizer.step()
    step, state = flat(network) - before, optimizer.state[network[0].weight]
    assert state["columns_covariance"].shape == (4,) and state["rows_covariance"].ndim == (1 if max_size == 1 else 2)
    assert 0.005 < step @ fisher @ step <= 0.01


def test_a_saved_state_without_max_size_goes_on_with_diagonals():
    network, x = problem()
    old, new = Kfac(network.parameters()), Kfac(network.parameters(), max_size=3)
    old.measure(gaussian_log_likelihood(network, x))
    old.step()
    del old.param_groups[0]["max_size"]
    new.load_state_dict(old.state_dict())
    new.measure(gaussian_log_likelihood(network, x))
    new.step()
    assert "columns_basis" not in new.state[network[0].weight] and flat(network).isfinite().all()
