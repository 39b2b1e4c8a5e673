"""A tensor that compiled code could not read as it expects is left to torch."""

import pytest
import torch
from torch import nn

from sb3_recurrent.fast.optimizers import compiled_step


@pytest.mark.parametrize("name", ["step", "exp_avg", "exp_avg_sq"])
@pytest.mark.parametrize("change", [lambda x: x.flatten()[:0], torch.Tensor.half, torch.Tensor.long, lambda x: x.to("meta")])
def test_unusual_optimizer_state(name, change):
    weight = nn.Parameter(torch.ones(4))
    weight.grad, optimizer = torch.ones(4), torch.optim.Adam([weight], fused=True)
    optimizer.step()
    assert compiled_step(optimizer)
    optimizer.state[weight][name] = change(optimizer.state[weight][name])
    assert compiled_step(optimizer) is None
