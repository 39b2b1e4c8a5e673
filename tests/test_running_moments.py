import numpy as np
import pytest
import torch

from sb3_recurrent.running_moments import RunningMoments


def fed(batches):
    moments = RunningMoments(batches[0].shape[1:])
    for batch in batches:
        moments.update(batch)
    return moments


def seen(moments, values, dtype=np.float64):
    return moments.compressed(moments(torch.from_numpy(np.array(values, dtype)))).numpy()


def normal(n_batches=20, size=2048):
    return np.random.default_rng(0).normal(3, 2, (n_batches, size))


def test_ordinary_values_all_count():
    rng = np.random.default_rng(0)
    columns = [rng.normal(3, 2, (9, 600)), 1e-9 * rng.uniform(size=(9, 600)), rng.random((9, 600)) < 0.01]
    batches = np.stack(columns, 2)
    values = batches.reshape(-1, 3)
    np.testing.assert_allclose(fed(batches)(torch.tensor(values)), (values - values.mean(0)) / values.std(0), atol=1e-4)


@pytest.mark.parametrize("glitch", [300, -9999, 1e6, 1e300])
@pytest.mark.parametrize(("share", "size"), [(0.001, 2048), (0.03, 2048), (0.01, 8)])
def test_rare_huge_readings_are_left_out_from_the_first_batch_on(glitch, share, size):
    batches = normal(max(20, 2048 // size), size)
    batches[np.random.default_rng(1).random(batches.shape) < share] = batches[0, 0] = glitch
    np.testing.assert_allclose(seen(fed(batches), [1, 3, 5, glitch])[:3], [-1, 0, 1], atol=0.1)


@pytest.mark.parametrize("bursts", [np.s_[0, :400], np.s_[5], np.s_[1::2, :300]], ids=["first", "whole batch", "recurring"])
def test_bursts_are_left_out(bursts):
    batches = normal(60)
    batches[bursts] = 999_999
    np.testing.assert_allclose(seen(fed(batches), [1, 3, 5]), [-1, 0, 1], atol=0.05)


def test_a_lasting_change_is_followed():
    batches = normal(60)
    batches[10:] *= 1000
    expected = (np.array([1000, 3000, 5000]) - batches.mean()) / batches.std()
    np.testing.assert_allclose(seen(fed(batches), [1000, 3000, 5000]), expected, atol=0.2)


def test_a_rare_flag_stays_visible_among_rarer_glitches():
    rng = np.random.default_rng(0)
    batches = (rng.random((20, 2048)) < 0.01).astype(float)
    batches[rng.random(batches.shape) < 0.001] = 1e6
    off, on = seen(fed(batches), [0, 1])
    assert abs(off) < 0.2 and 5 < on < 7  # Ten deviations, compressed.


def test_rare_large_values_stay_apart():
    assert (np.diff(seen(fed(normal()), [20, 200, 400, 2000])) > 0.2).all()
    assert seen(fed(normal()), [-1e300, 1e30]).tolist() == [-10, 10]


@pytest.mark.parametrize("constant", [0, 0.1, 9.81, -1e6])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_constant_that_moves_a_little_changes_little(constant, dtype):
    batches = np.full((20, 2048), constant, dtype)
    batches[:, ::3] = np.nextafter(batches[:, ::3], dtype(np.inf))  # It was computed, and so jitters.
    assert np.abs(seen(fed(batches), constant + max(abs(constant), 1) * np.array([-1e-3, 0, 1e-6]), dtype)).max() < 2e-3


def test_one_tiny_move_does_not_set_a_constants_unit():
    batch = np.zeros(2048)
    batch[7] = 1e-7
    assert seen(fed([batch]), [1e-6]) == pytest.approx([1e-6], rel=0.01)


def test_a_flag_that_is_first_raised_late_stands_out_at_once():
    batches = np.zeros((2, 2048))
    batches[1, :8] = 1
    assert seen(fed(batches), [1])[0] > 5


def test_a_constant_that_starts_to_vary_gains_its_unit_gradually():
    moments, sizes = fed(np.zeros((1, 2048))), []
    for batch in 1e-6 * np.random.default_rng(0).normal(size=(30, 2048)):
        moments.update(batch)
        sizes.append(seen(moments, [1e-6])[0])
    assert sizes[0] == pytest.approx(32e-6, rel=0.1) and sizes[-1] == pytest.approx(1, abs=0.05)
    assert max(np.divide(sizes[1:], sizes[:-1])) < 2.2


@pytest.mark.parametrize(("center", "dtype"), [(1.7e9, np.float64), (17 * 10**11, np.int64), (2 * 10**9, np.int32)])
def test_wide_numbers_are_centred_before_they_are_rounded(center, dtype):
    offsets = np.random.default_rng(0).integers(-50, 51, (3, 600))
    expected = (np.array([-25, 0, 1]) - offsets.mean()) / offsets.std()
    moments = fed((center + offsets).astype(dtype))
    np.testing.assert_allclose(seen(moments, center + np.array([-25, 0, 1]), dtype), expected, atol=0.02)


def test_a_wide_number_that_stood_still_at_first_is_centred_too():
    moments = fed([np.full(2048, 1.7e9), *(1.7e9 + np.random.default_rng(0).normal(0, 10, (60, 2048)))])
    np.testing.assert_allclose(seen(moments, [1.7e9 - 10, 1.7e9, 1.7e9 + 10]), [-1, 0, 1], atol=0.05)


@pytest.mark.filterwarnings("error")
def test_the_largest_whole_number_may_stand_for_nothing():
    assert abs(seen(fed(np.full((2, 8), 2**63 - 1)), [2**63 - 1], np.int64)[0]) < 1e-3


def test_the_statistics_of_release_0_2_standardise_as_they_did():
    moments = RunningMoments((2,))
    moments.load_state_dict({"mean": torch.tensor([9.81, 1]), "std": torch.tensor([1e-8, 2]), "count": torch.tensor(4096)})
    assert seen(moments, [[9.81, 15], [9.81, 23]]).tolist() == [[0, 7], [0, 10]]
