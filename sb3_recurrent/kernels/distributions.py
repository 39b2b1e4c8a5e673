"""The distributions of actions: sampling them, and the log-probability and entropy of given ones, with their gradients.

A sample comes from noise that the caller has drawn, and even noise gives the likeliest action. For each distribution:

    NAME(*parameters, actions) -> log_prob, entropy, *saved
    NAME_backward(..., *saved, d_log_prob, d_entropy) -> a gradient for each parameter
"""

import math

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.compiler import BLOCKS, MATRIX, VECTOR, compiled

_CHOICES = numba.int64[:, ::1]
_HALF, _HALF_LOG_TWO_PI = np.float32(0.5), np.float32(0.5 * math.log(2 * math.pi))


@compiled(MATRIX, _CHOICES)
def categorical(logits: ndarray, actions: ndarray) -> tuple[ndarray, ...]:
    n_rows, n_options = logits.shape
    check_fit(actions.shape == (n_rows, 1) and n_options > 0)
    log_prob, entropy = np.empty(n_rows, np.float32), np.empty(n_rows, np.float32)
    log_probs, probabilities = np.empty(logits.shape, np.float32), np.empty(logits.shape, np.float32)
    for row in range(n_rows):
        if not 0 <= actions[row, 0] < n_options:
            raise ValueError("An action is not among the options of its space.")
        top = logits[row, 0]
        for j in range(n_options):
            top = logits[row, j] if logits[row, j] > top else top
        total = surprise = 0.0
        for j in range(n_options):
            log_probs[row, j] = logits[row, j] - top
            probabilities[row, j] = math.exp(log_probs[row, j])
            total += probabilities[row, j]
        log_total = math.log(total)
        for j in range(n_options):
            log_probs[row, j] -= log_total
            probabilities[row, j] /= total
            surprise -= probabilities[row, j] * log_probs[row, j]
        log_prob[row], entropy[row] = log_probs[row, actions[row, 0]], surprise
    return log_prob, entropy, log_probs, probabilities, entropy.copy()


@compiled(_CHOICES, MATRIX, MATRIX, VECTOR, VECTOR, VECTOR)
def categorical_backward(
    actions: ndarray, log_probs: ndarray, probabilities: ndarray, entropy: ndarray, d_log_prob: ndarray, d_entropy: ndarray
) -> ndarray:
    d_logits = np.empty(log_probs.shape, np.float32)
    for row in range(len(d_logits)):
        for j in range(log_probs.shape[1]):
            of_action = d_log_prob[row] * (np.float32(j == actions[row, 0]) - probabilities[row, j])
            d_logits[row, j] = of_action - d_entropy[row] * probabilities[row, j] * (log_probs[row, j] + entropy[row])
    return d_logits


@compiled(MATRIX, MATRIX)
def sample_categorical(logits: ndarray, uniform: ndarray) -> tuple[ndarray, ndarray]:
    """Return the choices `[E, 1]` and their log-probabilities, as `Categorical.sample` draws them."""
    check_fit(logits.shape == uniform.shape)
    choices = np.zeros((len(logits), 1), np.int64)
    log_prob, _, log_probs, probabilities, _ = categorical(logits, choices)
    for row in range(len(logits)):
        best = -1.0
        for option in range(logits.shape[1]):
            score = probabilities[row, option] / -math.log(uniform[row, option])
            if score > best:
                best, choices[row, 0], log_prob[row] = score, option, log_probs[row, option]
    return choices, log_prob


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
