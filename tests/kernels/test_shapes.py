"""The kernels of the heads refuse arrays that do not fit each other. Those of the memories are tried in tests/memory."""

import numpy as np
import pytest

from sb3_recurrent.kernels import NOT_KEPT, attention, categorical, dense, gaussian, inputs, normalization, state_dependent

KERNELS = {
    "dense.forward": (lambda *arrays: dense.forward(*arrays, NOT_KEPT, dense.TANH), [(2, 3), (4, 3), (4,)]),
    "dense.backward": (lambda *arrays: dense.backward(*arrays, dense.TANH, True, False), [(2, 3), (4, 3), (2, 4), (2, 4)]),
    "normalize": (normalization.normalize, [(2, 3), (3,), (3,)]),
    "normalize_backward": (normalization.normalize_backward, [(2, 3), (2, 3), (2,), (3,)]),
    "standardized": (lambda *arrays: inputs.standardized(*arrays, 3, 10), [(2, 3), (3,), (3,)]),
    "attend": (
        lambda projected, strip, *tables: attention.attend(projected, strip, 5, np.int64([1, 4]), *tables),
        [(2, 18), (2, 5, 12), (2, 3, 4), (2, 3, 4), (2, 1, 4)],
    ),
    "sample_categorical": (categorical.sample_categorical, [(2, 3), (2, 3)]),
    "gaussian": (gaussian.gaussian, [(3, 2), (3, 2), (3, 2)]),
    "sample_gaussian": (gaussian.sample_gaussian, [(2, 3), (3,), (2, 3)]),
    "sample_state_dependent": (
        lambda mean, std, latent, exploration: state_dependent.sample_state_dependent(mean, std, latent, 1e-6, exploration),
        [(2, 3), (4, 3), (2, 4), (2, 4, 3)],
    ),
}
TAKE_ANY_NUMBER_OF_ROWS = ("dense.forward", "normalize", "standardized")


@pytest.mark.parametrize("name", KERNELS)
def test_any_axis_that_is_too_short_is_refused(name):
    kernel, shapes = KERNELS[name]
    arrays = [np.full(shape, 0.5, np.float32) for shape in shapes]
    kernel(*arrays)
    for index, array in enumerate(arrays):
        for axis in range(index == 0 and name in TAKE_ANY_NUMBER_OF_ROWS, array.ndim):
            with pytest.raises(ValueError, match=r"shape|width"):
                kernel(*arrays[:index], np.delete(array, 0, axis).copy(), *arrays[index + 1 :])


@pytest.mark.parametrize(("columns", "symbols"), [([0, 2], [0, 0]), ([-1, 0], [0, 0]), ([0], [0, 0])])
def test_a_one_hot_code_reads_only_columns_that_exist(columns, symbols):
    with pytest.raises(ValueError, match="shape"):
        inputs.one_hot(np.zeros((3, 2), np.int64), np.int64(columns), np.int64(symbols))
