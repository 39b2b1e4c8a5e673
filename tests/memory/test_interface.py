"""What the policy, the buffer and the exporter rely on in every kind of memory."""

import numpy as np
import pytest
import torch

from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.memory.base import reset_where
from tests.memory.oracle import KINDS, N_INPUTS, NORMALIZED_KINDS, assert_same, build, join, leaves, used_state

pytestmark = pytest.mark.parametrize("kind", KINDS)


def test_defaults_on_the_meta_device(kind):
    with torch.device("meta"):
        memory = MEMORY_KINDS[kind](3)
    assert (memory.output_size, memory.n_layers, memory.init) == (256, 1, "long")
    assert all(weight.is_meta for weight in memory.parameters())


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("hidden_size", 0, ValueError),
        ("hidden_size", None, TypeError),
        ("n_layers", 1.5, ValueError),
        ("init", "slow", ValueError),
    ],
)
def test_bad_arguments_are_named(kind, name, value, error):
    with pytest.raises(error, match=f"`{name}`"):
        MEMORY_KINDS[kind](3, **{name: value})


def test_a_single_unit_is_refused_where_it_would_be_normalised_to_a_constant(kind):
    if kind in NORMALIZED_KINDS:
        with pytest.raises(ValueError, match="`hidden_size` must be at least 2"):
            MEMORY_KINDS[kind](3, hidden_size=1)
    else:
        assert MEMORY_KINDS[kind](3, hidden_size=1).output_size == 1


def test_states_keep_their_layout_and_are_never_changed_in_place(kind):
    memory = build(kind, n_layers=2)
    initial, state = memory.initial_state(7), used_state(memory, 7)
    assert initial[0].is_floating_point()
    assert all(part.shape[1] == 7 and not part.requires_grad for part in initial)
    before, x = [part.clone() for part in state], torch.randn(7, N_INPUTS)
    for _, after in memory.step(x, state), memory.unroll(x, state, torch.ones(7, dtype=torch.int32)):
        assert [(part.shape, part.dtype) for part in after] == [(part.shape, part.dtype) for part in initial]
        assert_same(state, before, tolerance=0)


@pytest.mark.parametrize("n_steps", [1, 3, 20])
@torch.no_grad()
def test_restore_rebuilds_every_state_from_records(kind, n_steps):
    n_envs, memory = 4, build(kind, n_layers=2)
    resets = torch.rand(n_steps, n_envs) < torch.tensor([0.1, 0.5, 0, 1])
    states, state = [], used_state(memory, n_envs)
    for starts in resets:
        states.append(reset_where(starts, memory.initial_state(n_envs), state))
        # The last environment resets at every step, and its NaN must not outlive a reset.
        _, state = memory.step(torch.randn(n_envs, N_INPUTS).index_fill(0, torch.tensor(3), torch.nan), states[-1])
    wanted = np.random.default_rng(0).permutation(n_steps * n_envs)
    restored = memory.restore(states[0], join(map(memory.record, states)), *np.divmod(wanted, n_envs))
    assert_same(restored, [part[:, wanted] for part in join(states)], tolerance=0)


def test_step_has_right_second_derivatives(kind):
    memory = build(kind, hidden_size=4)
    state = [part.double() if part.is_floating_point() else part for part in used_state(memory, 1)]
    memory.double()

    def two_steps(x):
        return memory.step(x[1], memory.step(x[0], tuple(state))[1])[0]

    assert torch.autograd.gradgradcheck(two_steps, leaves([torch.randn(2, 1, N_INPUTS)], torch.float64))
