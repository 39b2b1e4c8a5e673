"""`init="long"`: start some of a gated layer's units slow, so that a gradient can reach far back before anything is learnt."""

import math

import torch
from torch import Tensor, nn

_SLOW_SHARE = 1 / 3
_TIME_CONSTANTS = (16, 2048)


def slow_forget_biases(hidden_size: int) -> Tensor:
    """A bias for each slow unit, which are the layer's first. With a bias `log(u)`, a unit forgets over about `u` steps."""
    return torch.empty(math.ceil(_SLOW_SHARE * hidden_size)).uniform_(*map(math.log, _TIME_CONSTANTS))


@torch.no_grad()
def favour_input(weight_ih: Tensor, weight_hh: Tensor, n_slow: int) -> None:
    """Make the slow units listen to the input rather than to each other. Both weights are `[gates * hidden, ...]`."""
    hidden_size = weight_hh.shape[1]
    nn.init.normal_(weight_ih.unflatten(0, (-1, hidden_size))[:, :n_slow], std=weight_ih.shape[1] ** -0.5)
    weight_hh.unflatten(0, (-1, hidden_size))[:, :n_slow] *= 0.1


@torch.no_grad()
def slow_down_lstm(weight_ih: Tensor, weight_hh: Tensor, bias: Tensor) -> None:
    """For one layer with torch's gate order: input, forget, cell, output."""
    forget = slow_forget_biases(weight_hh.shape[1])
    favour_input(weight_ih, weight_hh, len(forget))
    gate_biases = bias.unflatten(0, (4, -1))[:, : len(forget)]
    gate_biases[1] = forget
    # A half-closed input gate keeps a cell that hardly forgets from saturating.
    gate_biases[0] = -0.25 * forget
