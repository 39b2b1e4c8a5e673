"""`step` is the oracle of the other tests. Here it is itself checked, against torch's modules or written-out equations."""

import pytest
import torch
from torch import nn

from tests.memory.oracle import N_INPUTS, assert_same, build, plain_loop

N_STEPS = 9


def run_steps(memory):
    x = torch.randn(N_STEPS, N_INPUTS)
    return x, *plain_loop(memory, x, memory.initial_state(1), [N_STEPS])


def affine(module, x):
    return module.weight @ x + module.bias


def standardized(x):
    return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()


def normalized(module, x):
    return module.weight * standardized(x) + module.bias


@pytest.mark.parametrize(("kind", "module"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_lstm_and_gru_are_torchs(kind, module):
    memory, reference = build(kind, 12, 2), module(N_INPUTS, 12, 2)
    reference.load_state_dict(memory.rnn.state_dict())
    x, y, final = run_steps(memory)
    expected, expected_final = reference(x[:, None])
    assert_same([y, *final], [expected[:, 0], *(expected_final if kind == "lstm" else [expected_final])])


def test_ln_lstm():
    memory = build("ln_lstm")
    (layer,), (x, y, final) = memory.layers, run_steps(memory)
    h = c = torch.zeros(12)
    for t in range(N_STEPS):
        i, f, g, o = normalized(layer.gate_norm, affine(layer.input, x[t]) + layer.recurrent.weight @ h).split(12)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * normalized(layer.cell_norm, c).tanh()
        assert_same([y[t]], [h])
    assert_same([part[0, 0] for part in final], [h, c])


def test_linear():
    memory = build("linear")
    (layer,), (x, y, final) = memory.layers, run_steps(memory)
    c = torch.zeros(12)
    for t in range(N_STEPS):
        i, f, g, o = affine(layer, x[t]).split(12)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        assert_same([y[t]], [o.sigmoid() * c.tanh()])
    assert_same([final[0][0, 0]], [c])


def test_transformer():
    window, n_heads, head_size = 4, 3, 4
    memory = build("transformer", n_heads * head_size, 2, window=window, n_heads=n_heads)
    x, y, _ = run_steps(memory)
    stream = [affine(memory.embedding, row) for row in x]
    for layer in memory.layers:
        tables = layer.attention
        projected = [affine(layer.attention_input, standardized(row)) for row in stream]
        queries, keys, values = torch.stack(projected).view(N_STEPS, 3, n_heads, head_size).permute(1, 2, 0, 3)
        for t in range(N_STEPS):
            ages, heads = torch.arange(min(t + 1, window)), []
            slots = window - 1 - ages
            for head in range(n_heads):
                scores = (keys[head, t - ages] + tables.slot_keys[head].T[slots]) @ queries[head, t] / head_size**0.5
                weights = (scores + tables.slot_biases[head, 0, slots]).softmax(0)
                heads.append(weights @ (values[head, t - ages] + tables.slot_values[head].T[slots]))
            row = stream[t] + affine(layer.attention_output, torch.cat(heads))
            inner = affine(layer.network_input, standardized(row))
            stream[t] = row + affine(layer.network_output, inner * inner.sigmoid())
    assert_same(y, [standardized(row) for row in stream])
