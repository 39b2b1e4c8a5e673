"""gSDE's distribution: sampling it, and the log-probability and entropy of given actions, with their gradients."""

import math

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, VECTOR, compiled
from sb3_recurrent.kernels.gaussian import gaussian, gaussian_backward

_HALF = np.float32(0.5)


@compiled(MATRIX, MATRIX, MATRIX, numba.float64, MATRIX, reorder_sums=True)
def state_dependent(mean: ndarray, std: ndarray, latent: ndarray, epsilon: float, actions: ndarray) -> tuple[ndarray, ...]:
    """gSDE is a Gaussian whose variance is `latent**2 @ std**2 + epsilon`. `latent` gets no gradient."""
    check_fit(len(latent) == len(mean) and std.shape == (latent.shape[1], mean.shape[1]))
    weights, variances = np.empty(std.shape[::-1], np.float32), np.empty(mean.shape, np.float32)
    log_std = np.empty(mean.shape, np.float32)
    for j in range(mean.shape[1]):
        for k in range(len(std)):
            weights[j, k] = std[k, j] * std[k, j]
        for row in range(len(mean)):
            total = np.float32(0)
            for k in range(len(std)):
                total += latent[row, k] * latent[row, k] * weights[j, k]
            variances[row, j] = total + epsilon
            log_std[row, j] = _HALF * math.log(variances[row, j])
    log_prob, entropy, deviations, precision = gaussian(mean, log_std, actions)
    return log_prob, entropy, deviations, precision, variances


@compiled(MATRIX, MATRIX, MATRIX, MATRIX, MATRIX, VECTOR, VECTOR)
def state_dependent_backward(
    std: ndarray, latent: ndarray, deviations: ndarray, precision: ndarray, variances: ndarray,
    d_log_prob: ndarray, d_entropy: ndarray,
) -> tuple[ndarray, ...]:  # fmt: skip
    d_mean, d_own = gaussian_backward(deviations, precision, d_log_prob, d_entropy)
    d_std, totals = np.empty(std.shape, np.float32), np.zeros(std.shape[::-1], np.float32)
    for j in range(len(totals)):
        for row in range(len(d_mean)):
            share = d_own[row, j] / variances[row, j]
            for k in range(len(std)):
                totals[j, k] += share * latent[row, k] * latent[row, k]
        for k in range(len(std)):
            d_std[k, j] = totals[j, k] * std[k, j]
    return d_mean, d_std


@compiled(MATRIX, MATRIX, MATRIX, numba.float64, BLOCKS)
def sample_state_dependent(
    mean: ndarray, std: ndarray, latent: ndarray, epsilon: float, exploration: ndarray
) -> tuple[ndarray, ndarray]:
    check_fit(len(exploration) >= len(latent) == len(mean) and exploration.shape[1:] == (latent.shape[1], mean.shape[1]))
    samples = np.empty(mean.shape, np.float32)
    for row in range(len(mean)):
        for j in range(mean.shape[1]):
            noise = 0.0
            for k in range(latent.shape[1]):
                noise += latent[row, k] * exploration[row, k, j]
            samples[row, j] = mean[row, j] + noise
    return samples, state_dependent(mean, std, latent, epsilon, samples)[0]
