"""A Gaussian: sampling it, and the log-probability and entropy of given actions, with their gradients."""

import math

import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.compiler import MATRIX, VECTOR, compiled

_HALF, _HALF_LOG_TWO_PI = np.float32(0.5), np.float32(0.5 * math.log(2 * math.pi))


@compiled(MATRIX, MATRIX, MATRIX)
def gaussian(mean: ndarray, log_std: ndarray, actions: ndarray) -> tuple[ndarray, ...]:
    """`log_std` has one row, or one for each step."""
    check_fit(actions.shape == mean.shape and log_std.shape[1] == mean.shape[1] and len(log_std) in (1, len(mean)))
    log_prob, entropy = np.zeros(len(mean), np.float32), np.zeros(len(mean), np.float32)
    deviations, precision = np.empty(mean.shape, np.float32), np.empty(log_std.shape, np.float32)
    for row in range(len(mean)):
        own = min(row, len(log_std) - 1)
        for j in range(mean.shape[1]):
            if own == row:
                precision[own, j] = math.exp(-log_std[own, j])
            deviations[row, j] = deviation = (actions[row, j] - mean[row, j]) * precision[own, j]
            log_prob[row] -= _HALF * deviation * deviation + log_std[own, j] + _HALF_LOG_TWO_PI
            entropy[row] += _HALF + log_std[own, j] + _HALF_LOG_TWO_PI
    return log_prob, entropy, deviations, precision


@compiled(MATRIX, MATRIX, VECTOR, VECTOR)
def gaussian_backward(deviations: ndarray, precision: ndarray, d_log_prob: ndarray, d_entropy: ndarray) -> tuple[ndarray, ...]:
    d_mean, d_log_std = np.empty(deviations.shape, np.float32), np.zeros(precision.shape, np.float32)
    for row in range(len(d_mean)):
        own = min(row, len(precision) - 1)
        for j in range(deviations.shape[1]):
            d_mean[row, j] = d_log_prob[row] * deviations[row, j] * precision[own, j]
            d_log_std[own, j] += d_log_prob[row] * (deviations[row, j] * deviations[row, j] - np.float32(1)) + d_entropy[row]
    return d_mean, d_log_std


@compiled(MATRIX, VECTOR, MATRIX)
def sample_gaussian(mean: ndarray, log_std: ndarray, normal: ndarray) -> tuple[ndarray, ndarray]:
    check_fit(mean.shape == normal.shape and len(log_std) == mean.shape[1])
    samples = np.empty(mean.shape, np.float32)
    for row in range(len(mean)):
        for j in range(mean.shape[1]):
            samples[row, j] = mean[row, j] + math.exp(log_std[j]) * normal[row, j]
    return samples, gaussian(mean, log_std.reshape(1, -1), samples)[0]
