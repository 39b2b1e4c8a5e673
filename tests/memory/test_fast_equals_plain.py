"""Every way to run whole sequences, against a plain loop over `step`: outputs, final states and all gradients."""

import numpy as np
import pytest
import torch

from sb3_recurrent.memory import Memory
from tests.memory.oracle import (
    COMPILED_KINDS,
    KINDS,
    N_INPUTS,
    assert_equals_plain,
    assert_same,
    build,
    gradients,
    leaves,
    needs_cuda,
    plain_and_exact,
    plain_loop,
    used_state,
)
from tests.precision import assert_as_accurate

SHAPES = {
    "one_step": (12, 1, [1]),
    "one_unit": (1, 1, [3, 1, 4]),
    "layers": (33, 3, [2, 5, 1, 5]),
    "even": (50, 2, [4, 4, 4]),
    "skewed": (64, 1, [1, 2, 1, 67, 1, 9, 2, 1]),
}
shapes = pytest.mark.parametrize(("hidden_size", "n_layers", "lengths"), SHAPES.values(), ids=SHAPES)


def by_unroll(lengths, unroll=None):
    def run(memories, inputs, states):
        y, final = (unroll or type(memories[0]).unroll)(memories[0], inputs[0], states[0], lengths)
        return [(y, *final)]

    return run


def by_unroll_many(lengths):
    return lambda memories, *data: [(y,) for y in type(memories[0]).unroll_many(memories, *data, np.array(lengths))]


def operations_behind(node):
    return {type(node).__name__}.union(*(operations_behind(parent) for parent, _ in node.next_functions if parent))


def pair(kind, *sizes, **options):
    return [build(kind, *sizes, seed=seed, **options) for seed in (0, 1)]


@shapes
@pytest.mark.parametrize("kind", KINDS)
def test_unroll(kind, hidden_size, n_layers, lengths):
    assert_equals_plain([build(kind, hidden_size, n_layers)], lengths, by_unroll(lengths))


@shapes
@pytest.mark.parametrize("kind", COMPILED_KINDS)
def test_torch_fallback(kind, hidden_size, n_layers, lengths, without_kernels):
    assert_equals_plain([build(kind, hidden_size, n_layers)], lengths, by_unroll(lengths))


@shapes
@pytest.mark.parametrize("kind", KINDS)
def test_torch_fallback_without_final_states(kind, hidden_size, n_layers, lengths, without_kernels):
    """For `lstm` and `gru` these are the padded groups."""
    assert_equals_plain([build(kind, hidden_size, n_layers)], lengths, by_unroll_many(lengths))


@pytest.mark.parametrize("kind", KINDS)
def test_default_loop(kind):
    lengths = [2, 7, 1, 7, 3]
    assert_equals_plain([build(kind, 33, 2)], lengths, by_unroll(lengths, Memory.unroll))


@pytest.mark.parametrize("kind", KINDS)
def test_two_memories_at_once(kind):
    assert_equals_plain(pair(kind), [2, 7, 1], by_unroll_many([2, 7, 1]))


def test_lstm_without_biases():
    lengths = [2, 7, 1]
    assert_equals_plain([build("lstm", 33, 2, bias=False)], lengths, by_unroll(lengths))


@pytest.mark.parametrize("window", [1, 2, 33, 140])
def test_transformer_windows_shorter_and_longer_than_sequences(window, each_backend):
    lengths = [33, 1, 75, 32, 2]
    assert_equals_plain([build("transformer", 6, 2, window=window)], lengths, by_unroll(lengths))


@needs_cuda
@shapes
@pytest.mark.parametrize("kind", KINDS)
def test_cuda(kind, hidden_size, n_layers, lengths):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_equals_plain([build(kind, hidden_size, n_layers)], lengths, by_unroll(lengths), "cuda")
        assert_equals_plain(pair(kind, hidden_size, n_layers), lengths, by_unroll_many(lengths), "cuda")


@pytest.mark.parametrize("kind", KINDS)
def test_weight_gradients_where_the_input_needs_none(kind):
    """As for raw observations, when the kernels skip a product."""
    memory, lengths = build(kind, 33, 2), [3, 1, 4]
    x, state = torch.randn(8, N_INPUTS), used_state(memory, 3)
    fast = gradients([memory.unroll(x, state, lengths)[0]], memory.parameters())
    loops = [
        gradients([plain_loop(each, *data, lengths)[0]], each.parameters())
        for each, *data in plain_and_exact(memory, x, state)
    ]
    assert_as_accurate(fast, *loops)


@pytest.mark.parametrize("kind", KINDS)
def test_backward_can_run_twice(kind):
    memory = build(kind)
    y, _ = memory.unroll(torch.randn(8, N_INPUTS), used_state(memory, 2), [5, 3])
    first, second = (torch.autograd.grad(y.square().sum(), list(memory.parameters()), retain_graph=True) for _ in range(2))
    assert_same(first, second, tolerance=0)


@pytest.mark.parametrize("kind", COMPILED_KINDS)
def test_training_on_the_cpu_runs_a_kernel_and_never_calls_step(kind, monkeypatch):
    memory = build(kind)
    monkeypatch.setattr(memory, "step", lambda *_: pytest.fail("looped over time"))
    (y,) = type(memory).unroll_many([memory], [torch.randn(8, N_INPUTS)], [memory.initial_state(2)], np.array([5, 3]))
    assert "_KernelBackward" in operations_behind(y.grad_fn)


@pytest.mark.parametrize("path", ["unroll", "unroll_many"])
@pytest.mark.parametrize("kind", KINDS)
def test_nan_passes_through_and_stays_in_its_own_sequence(kind, path, each_backend):
    memory, lengths = build(kind, 33, 2), [5, 4, 3, 1]
    state, clean = used_state(memory, 4), torch.randn(13, N_INPUTS)
    poisoned, others = clean.clone(), [*range(5), *range(9, 13)]
    poisoned[5, 0] = torch.nan

    def outputs_and_gradient(x):
        (x,) = leaves([x])
        ((y, *_),) = (by_unroll if path == "unroll" else by_unroll_many)(lengths)([memory], [x], [state])
        return y, *gradients([y], [x])

    for actual, expected in zip(outputs_and_gradient(poisoned), outputs_and_gradient(clean), strict=True):
        assert actual[5:9].isnan().all()
        assert torch.equal(actual[others], expected[others])


@pytest.mark.parametrize("lengths", [[3, 0], [2, 2]])
@pytest.mark.parametrize("kind", KINDS)
def test_lengths_that_would_take_a_kernel_out_of_bounds_are_refused(kind, lengths):
    memory = build(kind, 12)
    with pytest.raises(ValueError, match="add up to the 3 steps"):
        memory.unroll(torch.zeros(3, N_INPUTS), memory.initial_state(2), lengths)


@pytest.mark.parametrize("kind", ["lstm", "gru", "linear"])
def test_saturated_gates_pass_no_gradient(kind):
    """A Unix time in milliseconds saturates every gate, and would magnify any slope that is left."""
    memory, x = build(kind, init="torch"), torch.full((9, N_INPUTS), 1.7e12)
    for y, _ in memory.unroll(x, memory.initial_state(1), [9]), plain_loop(memory, x, memory.initial_state(1), [9]):
        assert not torch.autograd.grad(y.sum(), next(memory.parameters()))[0].any()
