"""A running mean of the weights, for playing (Polyak and Juditsky, 1992).

Each update adds noise to the weights, so the last ones may be much worse than their neighbours. Their mean has less of it.
"""

from typing import Any

import torch
from torch import Tensor, nn

_LATEST, _MEAN = 0, 1


class WeightAverage:
    """Keeps each trainable weight's latest value and its running mean, and swaps them in a policy.

    A weight that someone else has changed or frozen is left as it is, and starts a new mean.
    """

    def __init__(self) -> None:
        self.pairs: dict[str, Tensor] = {}
        """By name, a weight's latest value and its mean, stacked."""

    def forget_changed(self, policy: nn.Module) -> None:
        """Before an update, drop the mean of each weight that is not as the last update left it."""
        self.pairs = {name: self.pairs[name] for name in self._weights_at(_LATEST, policy)}

    @torch.no_grad()
    def add(self, policy: nn.Module, span: float) -> None:
        """After an update, take the weights into a mean of about `span` updates."""
        pairs = {}
        for name, weight in policy.named_parameters():
            if weight.requires_grad:
                mean = self.pairs[name][_MEAN].to(weight) if name in self.pairs else weight
                pairs[name] = torch.stack([weight, mean.lerp(weight, 1 / max(span, 1))])
        self.pairs = pairs

    def swap_to_mean(self, policy: nn.Module) -> None:
        self._swap(_LATEST, _MEAN, policy)

    def swap_to_latest(self, policy: nn.Module) -> None:
        self._swap(_MEAN, _LATEST, policy)

    def take(self, pairs: Any) -> None:
        """Take saved `pairs`."""
        if not isinstance(pairs, dict) or not all(isinstance(it, Tensor) and it.shape[:1] == (2,) for it in pairs.values()):
            raise ValueError("The saved average of the weights is damaged. Load the model with `average_weights=0`.")
        self.pairs = dict(pairs)

    @torch.no_grad()
    def _swap(self, old: int, new: int, policy: nn.Module) -> None:
        for name, weight in self._weights_at(old, policy).items():
            weight.copy_(self.pairs[name][new])

    def _weights_at(self, row: int, policy: nn.Module) -> dict[str, Tensor]:
        """Return the trainable weights that have this one of their two values."""
        weights = policy.named_parameters() if self.pairs else ()
        known = {name: weight for name, weight in weights if weight.requires_grad and name in self.pairs}
        return {name: weight for name, weight in known.items() if weight.equal(self.pairs[name][row].to(weight))}
