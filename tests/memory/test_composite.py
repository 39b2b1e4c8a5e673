"""Sums, the clock, the delay, and memories side by side."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from sb3_recurrent.memory import MEMORY_KINDS, Memory
from sb3_recurrent.memory.composite import CompositeMemory
from sb3_recurrent.memory.inputs import Change, Clock, Delay, SmoothChange
from tests.memory.oracle import N_INPUTS, assert_equals_plain, assert_same, join, used_state

LENGTHS = [2, 9, 1, 7, 3]


def composite():
    torch.manual_seed(0)
    clock = Clock(N_INPUTS)
    stages = [clock, Delay(clock.output_size, 2)]
    memories = [MEMORY_KINDS["gru"](6, 4), MEMORY_KINDS["transformer"](6, 4, window=3, n_heads=2), MEMORY_KINDS["sums"](6, 5)]
    return CompositeMemory(stages, nn.Linear(clock.output_size, 6), memories, input_size=6, n_passed=2)


def test_sums_add_up_one_feature_and_keep_the_maximum_of_another():
    memory = MEMORY_KINDS["sums"](1, hidden_size=2)
    memory.load_state_dict({"layers.0.weight": torch.ones(2, 1), "layers.0.bias": torch.zeros(2)})
    y, (state,) = memory.unroll(torch.tensor([[-1.0], [5], [4], [2]]), memory.initial_state(2), [3, 1])
    # The sums are -1, 4, 8 and, in the second sequence, 2. The maxima start from 0.
    expected = [[math.asinh(total / 4), top] for total, top in [(-1, 0), (4, 5), (8, 5), (2, 2)]]
    np.testing.assert_allclose(y.detach(), expected, atol=1e-6)
    assert state.tolist() == [[[8, 5], [2, 2]]]


@pytest.mark.parametrize(("n_sums", "n_maxima"), [(0, 3), (3, 0), (1, 2)])
def test_the_numbers_of_sums_and_maxima_can_be_given(n_sums, n_maxima):
    memory = MEMORY_KINDS["sums"](1, n_sums=n_sums, n_maxima=n_maxima)
    memory.load_state_dict({"layers.0.weight": torch.ones(3, 1), "layers.0.bias": torch.zeros(3)})
    x = torch.tensor([[-1.0], [5], [4]])
    for unroll in memory.unroll, partial(Memory.unroll, memory):
        _, (state,) = unroll(x, memory.initial_state(1), [3])
        assert state.flatten().tolist() == [8] * n_sums + [5] * n_maxima
        # A sum's bias counts at each of the three steps, and a maximum's at one.
        assert torch.autograd.grad(state.sum(), memory.layers[0].bias)[0].tolist() == [3] * n_sums + [1] * n_maxima


def test_sums_without_a_unit_are_refused():
    with pytest.raises(ValueError, match="both 0"):
        MEMORY_KINDS["sums"](1, n_sums=0, n_maxima=0)


@pytest.mark.parametrize("time", [0, 1, 37, 512, 10**9 + 3])
def test_the_clock_flags_the_first_step_alone_and_stays_exact(time):
    y, (after,) = Clock(1).step(torch.tensor([[7.0]]), (torch.tensor([[time]]),))
    phases = [2 * math.pi * (time % period) / period for period in (8, 32, 128, 512)]
    np.testing.assert_allclose(y[0], [time == 0, *map(math.sin, phases), *map(math.cos, phases), 7], atol=1e-6)
    assert after.item() == time + 1


def test_the_delay_passes_its_last_columns_on_one_step_late():
    y, (state,) = Delay(2, 1).unroll(torch.tensor([[1.0, 10], [2, 20], [3, 30]]), (torch.tensor([[[8.0], [9]]]),), [2, 1])
    assert y.tolist() == [[1, 8], [2, 10], [3, 9]] and state.flatten().tolist() == [20, 30]


def test_the_output_is_the_encoders_then_each_memorys_then_the_passed_columns():
    memory, x = composite(), torch.randn(2, N_INPUTS)
    y, _ = memory.unroll(x, memory.initial_state(1), [2])
    encoded = y[:, :6]
    outputs = [member.unroll(encoded, member.initial_state(1), [2])[0] for member in memory.memories]
    assert_same([y[:, 6:]], [torch.cat([*outputs, torch.stack([torch.zeros(2), x[0, -2:]])], dim=1)])
    assert memory.output_size == y.shape[1] == 6 + 4 + 4 + 5 + 2


def test_unrolling_equals_the_plain_loop():
    def with_final_states(memories, inputs, states):
        y, final = memories[0].unroll(inputs[0], states[0], LENGTHS)
        return [(y, *final)]

    assert_equals_plain([composite()], LENGTHS, with_final_states)
    assert_equals_plain(
        [composite(), composite()],
        LENGTHS,
        lambda *data: [(y,) for y in CompositeMemory.unroll_many(*data, np.array(LENGTHS))],
    )


@torch.no_grad()
def test_the_inference_step_and_restored_states_are_those_of_the_plain_step():
    memory = composite().eval()
    fast, states = memory.inference_step(), [used_state(memory, 3)]
    for x in torch.randn(6, 3, N_INPUTS):
        y, state = memory.step(x, states[-1])
        fast_y, fast_state = fast(x, states[-1])
        assert_same([fast_y, *fast_state], [y, *state])
        states.append(state)
    restored = memory.restore(states[0], join(map(memory.record, states)), *np.divmod(np.arange(21), 3))
    assert_same(restored, join(states), tolerance=0)


def test_a_smooth_change_fades_with_the_correlation_of_consecutive_values():
    correlations, noise = np.array([0.9, 0.25, 0, -0.5]), np.random.default_rng(0).normal(size=(20_000, 4))
    walk = np.array(list(itertools.accumulate(noise, lambda x, step: correlations * x + step)))
    x, change = torch.tensor(100 * walk + 7, dtype=torch.float32), SmoothChange(4, width=4)
    for part in x.numpy().reshape(4, -1, 4):
        change.take_in(part, np.arange(len(part)) == 0)
    change.take_in(x[:1].numpy(), np.array([True]))  # It holds no change.
    y, _ = change.unroll(x, change.initial_state(1), [len(x)])
    assert y[:, :4].std(0).tolist() == pytest.approx([1, 0.5, 0, 0], abs=0.04)


def test_the_change_is_0_at_first_and_is_scaled_by_the_changes_within_sequences():
    change, x = Change(2, width=1), torch.tensor([[10.0, 1], [12, 2], [10, 3], [500, 4], [502, 5], [500, 6]])
    change.take_in(x.numpy(), np.array([True, False, False] * 2))
    y, _ = change.unroll(x, change.initial_state(2), [3, 3])
    assert y[:, 0].tolist() == [0, 1, -1] * 2 and torch.equal(y[:, 1:], x)
