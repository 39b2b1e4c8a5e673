"""Critics that value actions, for off-policy learning. Their values are in the units of a `ValueScale`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.distributions import ILLEGAL_LOGIT, Joint, Noise

_BOX_ENTROPY, _CHOICE_ENTROPY = 0.5, 0.3

Run = Callable[[Tensor], list[Tensor]]
"""Gives each critic's outputs `[N, ...]` for one input."""


class PolicyValues(NamedTuple):
    """What critics make of the actor's distribution at `N` steps."""

    values: Tensor
    """`[critics, N]`."""
    entropy: Tensor
    log_probs: Tensor | None = None
    option_values: Any = None
    """For a single column of discrete actions, these two are `[N, options]`. An illegal option has the value -inf."""


def new_critic(n_inputs: int, widths: Sequence[int], n_outputs: int, activation: type[nn.Module]) -> nn.Sequential:
    """Return a network that starts at 0. Layer normalisation keeps it from wild guesses at actions that it has not seen."""
    sizes = [n_inputs, *widths]
    hidden = [module for a, b in itertools.pairwise(sizes) for module in (nn.Linear(a, b), nn.LayerNorm(b), activation())]
    last = nn.Linear(sizes[-1], n_outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(*hidden, last)


class BoxValues:
    """How critics value continuous actions: they read the action, and give one number."""

    n_outputs = 1

    def __init__(self, actions: ActionAdapter) -> None:
        self.n_inputs = self.n_columns = actions.code_size

    def of_actions(self, critics: Run, latent: Tensor, actions: Tensor) -> Tensor:
        """Return each critic's value of the actions, `[critics, N]`."""
        return torch.stack(critics(torch.cat([latent, actions], 1))).squeeze(2)

    def of_policy(self, critics: Run, latent: Tensor, distribution: Any) -> PolicyValues:
        """Estimate the policy's value and entropy from one action. Gradients pass through it."""
        actions, entropy = distribution.sample_with_entropy(Noise())
        return PolicyValues(self.of_actions(critics, latent, actions), entropy)

    def usual_entropy(self, masks: Tensor | None) -> float:
        """Return the entropy that `target_entropy="auto"` stands for."""
        return -_BOX_ENTROPY * self.n_columns


class ChoiceValues:
    """How critics value discrete actions: they give a number for each option, so the mean over options is exact.

    An action of several columns has too many combinations for that. So at each step one column is drawn. The critics read the
    other columns, and value each option of this one.
    """

    def __init__(self, actions: ActionAdapter) -> None:
        self._actions, self.n_columns, self.n_outputs = actions, len(actions.choices), actions.code_size
        self.n_inputs = self.n_outputs if self.n_columns > 1 else 0
        self._column_of_option = torch.arange(self.n_columns).repeat_interleave(torch.tensor(actions.choices))

    def of_actions(self, critics: Run, latent: Tensor, actions: Tensor) -> Tensor:
        """Return each critic's value of the actions, `[critics, N]`."""
        codes = self._actions.code(actions)
        return (self._of_options(critics, latent, codes) * codes).sum(2)

    def of_policy(self, critics: Run, latent: Tensor, distribution: Any) -> PolicyValues:
        columns: Any = distribution.parts if isinstance(distribution, Joint) else [distribution]
        log_probs = torch.cat([column.log_probs for column in columns], 1)
        with torch.no_grad():
            codes = self._actions.code(distribution.sample(Noise())) if self.n_columns > 1 else None
            option_values = self._of_options(critics, latent, codes)
        values = (option_values * log_probs.exp()).sum(2)
        if self.n_columns > 1:
            # A column is drawn only at its share of the steps, so its gradient counts that many times.
            return PolicyValues(values.detach().lerp(values, self.n_columns), distribution.entropy())
        legal_values = option_values.mean(0).masked_fill(log_probs < ILLEGAL_LOGIT / 2, -math.inf)
        return PolicyValues(values, distribution.entropy(), log_probs, legal_values)

    def usual_entropy(self, masks: Tensor | None) -> float:
        """Return the entropy that `target_entropy="auto"` stands for: a share of that of random legal actions."""
        legal = torch.ones(1, self.n_outputs) if masks is None else masks
        most = sum(column.sum(1).float().log().mean().item() for column in legal.split(self._actions.choices, 1))
        return _CHOICE_ENTROPY * most

    def _of_options(self, critics: Run, latent: Tensor, codes: Any) -> Tensor:
        """Return the values `[critics, N, options]`, which are 0 outside each step's drawn column."""
        if self.n_columns == 1:
            return torch.stack(critics(latent))
        drawn = torch.randint(self.n_columns, (len(latent), 1))
        is_drawn = (self._column_of_option == drawn).to(latent.device)
        return torch.stack(critics(torch.cat([latent, codes * ~is_drawn], 1))) * is_drawn
