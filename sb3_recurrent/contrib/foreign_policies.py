"""Policies that derive from sb3-contrib's class. They compute by their own code, and gain only what a model needs."""

from functools import cache
from typing import Any

from sb3_contrib.common.recurrent import policies as contrib
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_recurrent.batches import RNNStates
from sb3_recurrent.contrib.adapter import Adaptable
from sb3_recurrent.contrib.called_memory import CalledMemory
from sb3_recurrent.files import File
from sb3_recurrent.memory import Memory
from sb3_recurrent.pickles.policy_file import read_policy, write_policy
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import ObservationAdapter

_OUR_ATTRIBUTES = ("observation_adapter", "action_adapter", "value_scale", "memories", "initial_states")


def is_foreign(policy_class: Any) -> bool:
    return contrib.RecurrentActorCriticPolicy in getattr(policy_class, "__mro__", ())


def adopt(policy: Any) -> None:
    """Make a foreign policy usable, by giving it a subclass of its class. Any other is left as it is."""
    if not is_foreign(type(policy)) or isinstance(policy, _Adopted):
        return
    if taken := [name for name in _OUR_ATTRIBUTES if hasattr(policy, name)]:
        raise TypeError(f"{type(policy).__name__} has an attribute `{taken[0]}`, a name that we need. Rename it.")
    policy.__class__ = _adopted_class(policy.__class__)
    policy.observation_adapter = ObservationAdapter(policy.observation_space, policy.normalize_images).to(policy.device)
    policy.action_adapter = ActionAdapter(policy.action_space, policy.squash_output).to(policy.device)


class _Adopted(Adaptable, contrib.RecurrentActorCriticPolicy):
    """It comes between the user's class and sb3-contrib's, so the user's overrides keep the first word."""

    _own_class: type
    _given_kwargs: dict[str, Any] | None = None
    """Those that it was built with, if they are known. sb3-contrib's `save` leaves out the LSTM's."""
    value_scale, requires_masks, reset_memory, critic_only_keys = None, False, True, ()
    predicts_reward = False

    @property
    def memories(self) -> list[Memory]:
        """They only give the states' shapes, which sb3-contrib takes from the actor's LSTM for the critic too."""
        return [CalledMemory(self.lstm_actor) for _ in range(2)]

    def initial_states(self, n_envs: int) -> RNNStates:
        return RNNStates(*(memory.initial_state(n_envs) for memory in self.memories))

    def own_contrib_methods(self) -> list[str]:
        return ["forward"]  # And all the others.

    def critic_parameters(self) -> list[nn.Parameter]:
        extractor = None if self.share_features_extractor else self.vf_features_extractor
        modules = [extractor, self.lstm_critic, self.critic, getattr(self.mlp_extractor, "value_net", None), self.value_net]
        return [parameter for module in modules if module is not None for parameter in module.parameters()]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        if self._given_kwargs is None:
            return super()._get_constructor_parameters()
        spaces = {"observation_space": self.observation_space, "action_space": self.action_space}
        return self._given_kwargs | spaces | {"lr_schedule": self._dummy_schedule}

    def save(self, path: File) -> None:
        write_policy(path, self._get_constructor_parameters(), self.state_dict())

    @classmethod
    def load(cls, path: Any, device: Any = "auto", *, allow_code: bool = False) -> Any:
        arguments, weights = read_policy(path, allow_code)
        policy = cls._own_class(**arguments)
        policy.load_state_dict(weights)
        adopt(policy.to(get_device(device)))
        policy._given_kwargs = arguments
        return policy

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._own_class,), self.__getstate__()  # Pickle could not find the subclass by its name.


@cache
def _adopted_class(own_class: type) -> type:
    bases = (_Adopted,) if own_class is contrib.RecurrentActorCriticPolicy else (own_class, _Adopted)
    return type(own_class.__name__, bases, {"_own_class": own_class, "__module__": own_class.__module__})


def _blank(own_class: type) -> Any:
    return object.__new__(_adopted_class(own_class))


def count_as_sb3_contribs(base: Any, *subclasses: type) -> None:
    """For `isinstance`: our policy classes count as sb3-contrib's of the same names, and an adopted policy as our base."""
    base.register(_Adopted)
    for kind in base, *subclasses:
        getattr(contrib, kind.__name__).register(kind)
