"""What a script attaches to a memory is honoured, or refused."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from tests.scripted import REMEMBERING_KINDS, assert_replays, small_model


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


@pytest.mark.parametrize("kind", REMEMBERING_KINDS)
def test_a_parametrized_memory_computes_with_the_resulting_weights_and_trains(kind):
    model, plain = small_model(memory=kind), small_model(memory=kind)
    memory = model.policy.actor_memory
    for module in list(memory.modules()):
        for name in list(dict(module.named_parameters(recurse=False)))[:1]:  # Only the first, which moves it to the end.
            getattr(module, name).data *= 2
            parametrize.register_parametrization(module, name, Halved())
    for ours, expected in zip(model.predict(np.ones(3))[1], plain.predict(np.ones(3))[1], strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    before = [weight.clone() for weight in memory.parameters()]
    assert_replays(model.learn(1))
    assert not any(map(torch.equal, before, memory.parameters()))


@pytest.mark.parametrize(
    ("kind", "name"), [(["gru", "sums"], "memories.0.rnn"), (["lstm", "sums"], "memories.0.rnn"), ("transformer", "embedding")]
)
def test_a_pruned_part_of_a_memory_trains_and_stays_pruned(kind, name):
    model = small_model(memory=kind)
    module, weight = model.policy.actor_memory.get_submodule(name), "weight_hh_l0" if "rnn" in name else "weight"
    before = getattr(prune.l1_unstructured(module, weight, 0.5), weight).detach().clone()
    assert_replays(model.learn(1))
    assert torch.equal(getattr(module, weight) == 0, before == 0) and not torch.equal(getattr(module, weight), before)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("linear", "layers.0"),
        ("ln_lstm", "layers.0.gate_norm"),
        ("transformer", "layers.0.attention"),
        (["gru", "sums"], "memories.1.layers.0"),
    ],
)
def test_a_hook_that_would_never_run_is_refused(kind, name):
    model = small_model(memory=kind)
    model.policy.actor_memory.get_submodule(name).register_forward_pre_hook(lambda *_: None)
    with pytest.raises(TypeError, match="would never run"):
        model.learn(1)
