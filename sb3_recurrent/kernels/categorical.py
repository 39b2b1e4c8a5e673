"""A categorical distribution: sampling it, and the log-probability and entropy of given actions, with their gradients."""

import math

import numba
import numpy as np
from numpy import ndarray

from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.compiler import MATRIX, VECTOR, compiled

_CHOICES = numba.int64[:, ::1]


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
