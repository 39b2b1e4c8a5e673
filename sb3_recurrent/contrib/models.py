"""What an on-policy model does for a script that was written for sb3-contrib."""

import inspect
from typing import Any

import sb3_contrib

from sb3_recurrent.checks import warn_user
from sb3_recurrent.contrib.adapter import HOW_TO_PORT
from sb3_recurrent.contrib.buffers import STOCK_BUFFERS
from sb3_recurrent.contrib.foreign_policies import adopt, is_foreign

_RENAME = "Here `train` calls `update()` to learn from each rollout, so give an unrelated method another name."


class ContribModel:
    """A mixin of the on-policy algorithms. It has no state of its own.

    It takes sb3-contrib's policies and buffers in, and refuses the settings that would bypass a policy's own methods.
    """

    @classmethod
    def _count_as_sb3_contribs(cls) -> None:
        """Scripts ask `isinstance` whether a model has a state to carry."""
        sb3_contrib.RecurrentPPO.register(cls)

    @staticmethod
    def _contrib_policy(given: Any, ours: dict[str, Any]) -> Any:
        """Return our class for a stock policy of sb3-contrib's, a subclass of one as it is, and for the rest `None`."""
        for name, stock in sb3_contrib.RecurrentPPO.policy_aliases.items():
            if given is stock:
                return ours[name]
        return getattr(given, "_own_class", given) if is_foreign(given) else None

    def __setattr__(self: Any, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "policy":
            adopt(self.policy)

    def _check_arguments(self: Any) -> None:
        super()._check_arguments()
        if self.normalize_value and is_foreign(self.policy_class):
            name = self.policy_class.__name__
            raise TypeError(f"`normalize_value` does not work with {name}, which derives from sb3-contrib's policy.")

    def _setup_model(self: Any) -> None:
        super()._setup_model()
        if is_foreign(self.policy_class):
            self.policy._given_kwargs = self._policy_options()
        self._refuse_bypassing_settings()

    def _prepare_to_learn(self: Any) -> None:
        super()._prepare_to_learn()
        self._refuse_bypassing_settings()
        if type(self.rollout_buffer) in STOCK_BUFFERS:
            self._renew_buffer()
        own_methods = self.policy.own_contrib_methods()
        if own_methods:
            self._assignments.say(
                f"{type(self.policy).__name__} has its own or sb3-contrib's `{own_methods[0]}`, so it trains through its "
                f"methods on padded batches, which is slower. To get the speed back: {HOW_TO_PORT}"
            )
        try:
            inspect.signature(self.update).bind()
        except TypeError:
            raise TypeError(f"{type(self).__name__}.update cannot be called without arguments. {_RENAME}") from None

    def _refuse_bypassing_settings(self: Any) -> None:
        for name in "normalize_value", "refresh_states", "previous_action", "predict_reward":
            if getattr(self, name, None) or self.policy_kwargs.get(name):
                self.policy.refuse_bypass(f"`{name}`")

    def _run_update(self: Any) -> None:
        """Call `update`. sb3-contrib has no such method, so a subclass may use the name for something that trains nothing."""
        n_updates = self._n_updates
        self.update()
        if self._n_updates == n_updates and not self.rollout_buffer._tensors and "update" not in vars(self):
            warn_user(f"{type(self).__name__}.update took no minibatch from the rollout. {_RENAME}")
