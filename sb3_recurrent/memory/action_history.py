"""A record of what has been tried, kept for each action."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sb3_recurrent.kernels.layers import Backward, Layer, Layers, Pass
from sb3_recurrent.memory.base import Memory, State
from sb3_recurrent.stock import view

N_FEATURES = 5
GAIN = 4.0  # Ruling an action out takes a large weight, and weights start at 0.
_FADE = 0.9


def options_of_combinations(choices: Sequence[int]) -> np.ndarray:
    """Return `[columns, A]`: the entries of a one-hot code, or of a mask, that make up each combination of options."""
    return np.indices(choices).reshape(len(choices), -1) + np.cumsum([0, *choices[:-1]])[:, None]


class ActionHistory(Memory):
    """Reads the one-hot code of each action taken, and gives five numbers from 0 to 1 for every possible action.

    They say whether it has been taken and how often, and how lately, on three time scales. The output is `[5, A]`,
    flattened. The state is `[1, B, 2 A]`: the counts, and then a trace that is 1 after the action and fades from there.

    Args:
        choices: The number of options in each column of an action. Each combination of options is one of the `A` actions.
    """

    options: Tensor

    def __init__(self, choices: Sequence[int]) -> None:
        super().__init__()
        self.n_actions = math.prod(choices)
        self.output_size = N_FEATURES * self.n_actions
        self.register_buffer("options", torch.tensor(options_of_combinations(choices), dtype=torch.int64), persistent=False)

    def initial_state(self, batch_size: int) -> State:
        return (torch.zeros(1, batch_size, 2 * self.n_actions, device=self.options.device),)

    def step(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        is_taken = x.detach()[:, self.options].amin(1)
        counts, traces = state[0][0].chunk(2, dim=1)
        counts, traces = counts + is_taken, torch.maximum(_FADE * traces, is_taken)
        features = [counts.clamp(max=1), 1 - (1 + counts).rsqrt(), is_taken, traces**8, traces]
        return torch.cat(features, dim=1), (torch.cat([counts, traces], dim=1).unsqueeze(0),)

    def logits(self, outputs: Tensor, features: Tensor) -> Tensor:
        """Return each action's logit `[N, A]`, from a head's `outputs`: a logit for each option, then five weights.

        All actions share the weights of their features. So "do not try that again" is learnt once, and not once for each.
        """
        weights = outputs[:, None, -N_FEATURES:]
        return outputs[:, self.options].sum(1) + GAIN * (weights @ features.unflatten(1, (N_FEATURES, -1))).squeeze(1)

    def _compiled(self, layers: Layers, first_part: int) -> Layer:
        options, kernel = view(self.options, -1, self.n_actions, dtype=torch.int64), layers.kernel("action_history")

        def forward(x: np.ndarray, run: Pass) -> tuple[np.ndarray, Backward]:
            state = np.ascontiguousarray(run.state[first_part][0])
            y, state = kernel.action_history(np.ascontiguousarray(x), state, run.lengths, options, _FADE)
            run.next_state[first_part] = state[None]
            return y, lambda dy: np.zeros_like(x)

        return forward
