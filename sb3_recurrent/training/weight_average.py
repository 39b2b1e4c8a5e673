"""A running mean of the weights, for playing (Polyak and Juditsky, 1992).

Each update adds noise to the weights, so the last ones may be much worse than their neighbours. Their mean has less of it.
"""

from typing import Any

import torch
from torch import Tensor, nn

_SHARE_OF_LIFE = 1 / 8  # A young agent improves fast, and a long mean would lag behind it.


class WeightAverage:
    """Keeps the latest weights and their running mean, and puts either into a policy.

    A weight that the policy holds with neither value, or that is frozen, was set by someone else, and is left as it is.
    """

    def __init__(self) -> None:
        self._n_updates = 0
        self._latest: dict[str, Tensor] = {}
        self._means: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, policy: nn.Module, span: int) -> None:
        """Take in the weights after an update. The mean spans about `span` updates, and at most an eighth of all."""
        self._n_updates += 1
        rate = 1 / max(min(span, _SHARE_OF_LIFE * self._n_updates), 1)
        self._latest = {name: weight.clone() for name, weight in policy.named_parameters() if weight.requires_grad}
        self._means = {name: self._means.get(name, weight).lerp(weight, rate) for name, weight in self._latest.items()}

    def use_latest(self, policy: nn.Module) -> None:
        self._put(self._latest, policy)

    def use_mean(self, policy: nn.Module) -> None:
        self._put(self._means, policy)

    @torch.no_grad()
    def _put(self, values: dict[str, Tensor], policy: nn.Module) -> None:
        weights = dict(policy.named_parameters()) if values else {}
        for name in list(values):
            weight = weights.get(name)
            if weight is not None and weight.requires_grad and self._knows(name, weight):
                weight.copy_(values[name])
            else:
                del self._latest[name], self._means[name]

    def _knows(self, name: str, weight: Tensor) -> bool:
        self._latest[name], self._means[name] = self._latest[name].to(weight), self._means[name].to(weight)
        return weight.equal(self._latest[name]) or weight.equal(self._means[name])

    def state_dict(self) -> dict[str, Any]:
        return {"n_updates": self._n_updates, "latest": dict(self._latest), "means": dict(self._means)}

    def load_state_dict(self, saved: Any) -> None:
        try:
            latest = {name: weight.detach() for name, weight in saved["latest"].items()}
            means = {name: saved["means"][name].view_as(weight) for name, weight in latest.items()}
            self._n_updates, self._latest, self._means = int(saved["n_updates"]), latest, means
        except (KeyError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise ValueError(f"The saved average of the weights is damaged ({error!r}).") from error
