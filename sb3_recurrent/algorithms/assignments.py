"""Noticing what scripts and callbacks assign to a model that has been built, and saying so where it has no effect."""

from typing import Any

from sb3_recurrent.algorithms.arguments import checked
from sb3_recurrent.checks import warn_user
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.training.optimizers import parameters_of

FOLLOWED = ("learning_rate", "lr_schedule", "gamma", "gae_lambda")


class Assignments:
    """Remembers the `FOLLOWED` settings in use, since what was derived from one is made anew only when that one changes."""

    def __init__(self, in_use: dict[str, Any]) -> None:
        self._in_use = in_use
        self._said: set[str] = set()

    def changes(self, **settings: Any) -> dict[str, Any]:
        """Return the checked values of those settings that were assigned since this was last asked."""
        changes = {name: checked(name, value) for name, value in settings.items() if value != self._in_use[name]}
        self._in_use |= changes
        return changes

    def report_loose_weights(self, policy: RecurrentActorCriticPolicy) -> None:
        held = set(parameters_of(policy.optimizer))
        loose = [name for name, weight in policy.named_parameters() if weight.requires_grad and weight not in held]
        if loose:
            self.say(
                f"The policy's optimizer does not hold `{loose[0]}`{f' and {len(loose) - 1} more' if loose[1:] else ''}, so "
                "it does not train them. After adding or replacing weights, make it anew: `policy.optimizer = "
                "policy.optimizer_class(policy.parameters(), **policy.optimizer_kwargs)`. To freeze them, use "
                "`requires_grad_(False)`."
            )

    def say(self, text: str) -> None:
        """Warn, but only once of each thing."""
        if text not in self._said:
            self._said.add(text)
            warn_user(text)
