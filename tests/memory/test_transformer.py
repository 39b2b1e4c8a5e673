import numpy as np
import pytest
import torch

from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.memory.windows import group_blocks
from tests.memory.oracle import N_INPUTS, build, gradients, leaves


@pytest.mark.parametrize(
    ("options", "message"),
    [({"window": 0}, "`window`"), ({"n_heads": 0}, "`n_heads`"), ({"hidden_size": 50}, "multiple of `n_heads=4`")],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        MEMORY_KINDS["transformer"](3, **options)


@pytest.mark.parametrize(("n_layers", "seen"), [(1, range(30, 36)), (2, range(25, 36))])
def test_each_layer_sees_exactly_its_window(n_layers, seen, each_backend):
    memory, (x,) = build("transformer", n_layers=n_layers, window=6), leaves([torch.randn(50, N_INPUTS)])
    (gradient,) = gradients([memory.unroll(x, memory.initial_state(1), [50])[0][35]], [x])
    assert gradient.any(dim=1).nonzero().flatten().tolist() == list(seen)


def test_a_cache_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="cache must have the shape"):
        build("transformer", window=6).unroll(torch.ones(3, N_INPUTS), build("transformer", window=5).initial_state(1), [3])


def test_a_record_holds_one_entry_whatever_the_window():
    memory = build("transformer", hidden_size=12, n_layers=2, window=500)
    # A key and a value of 12 floats for each of 2 layers, and one count.
    assert sum(part.nbytes for part in memory.record(memory.initial_state(1))) == 2 * 2 * 12 * 4 + 8


def test_steps_of_a_constant_input_can_be_told_apart():
    memory = build("transformer", window=8)
    y, _ = memory.unroll(torch.ones(8, N_INPUTS), memory.initial_state(1), [8])
    assert torch.pdist(y).min() > 1e-2


@pytest.mark.parametrize("lengths", [[5000], [1000] + [1] * 1000, [33] * 30, list(range(1, 100))])
@pytest.mark.parametrize("window", [32, 512])
def test_work_is_bounded_by_steps_times_window(lengths, window):
    groups, _ = group_blocks(np.array(lengths), window)
    n_scores = sum(steps.size * entries.shape[1] for steps, entries in groups)
    # Padding at most doubles the steps, and a block's entries are at most two windows.
    assert n_scores <= 4 * sum(lengths) * window
    assert sum(entries.size for _, entries in groups) <= sum(lengths) * window
    assert len(groups) <= 4
