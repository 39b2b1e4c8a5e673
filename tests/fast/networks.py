"""Policies for the tests of compiled code, and the changes that a user can make to one."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.utils import parametrize

from tests.scripted import ACTION_SPACES, VECTOR, scripted_envs, small_model

LIKE_AUTO = {
    "memory": ["gru", "transformer", "sums"],
    "memory_kwargs": {"hidden_size": 6, "window": 4, "n_heads": 2},
    "normalize_observations": True,
    "scale_actions": True,
    "previous_action": True,
    "clock": True,
    "encoder_size": 6,
    "activation_fn": nn.ReLU,
    "critic_memory": "shared",
}
WITH_CHANGE = LIKE_AUTO | {"observation_change": True, "rewind_memory": True}
WITH_HISTORY = WITH_CHANGE | {"action_history": True}


def unsettled_model(policy_kwargs=None, actions="discrete", observation_space=VECTOR, **settings):
    """A model with every weight and statistic moved, so that none is exactly 0 or 1."""
    env = scripted_envs(
        action_space=ACTION_SPACES.get(actions) if isinstance(actions, str) else actions, observation_space=observation_space
    )
    model = small_model(env, policy_kwargs=policy_kwargs, **settings)
    statistics = [buffer for name, buffer in model.policy.named_buffers() if name.endswith(("mean", "std"))]
    with torch.no_grad():
        for weight in *model.policy.parameters(), *statistics:
            weight += 0.1 * torch.randn_like(weight)
        model.policy.action_net.weight *= 5
    model.policy.set_training_mode(False)
    return model


def like_auto(actions="box", **settings):
    return unsettled_model(WITH_CHANGE | {"action_momentum": 0.9}, actions, normalize_value=True, **settings)


@contextmanager
def linear_layers_in_torch():
    """Yield a list with an entry for each call of a linear layer, in a head or in a memory's `step`, that torch computes."""
    with patch.object(nn.functional, "linear", wraps=nn.functional.linear) as linear:
        yield linear.call_args_list


class _Tripled(nn.Module):
    def forward(self, weight):
        return 3 * weight


def _shared_and_then_changed(module, name, tensor):
    tensor.share_memory_().data.mul_(3)  # The first call frees the memory that a view would point to.


def _assigned(change):
    return lambda module, name, tensor: setattr(tensor, "data", change(tensor.data))


WEIGHT_CHANGES = {
    "in place": lambda module, name, tensor: tensor.data.mul_(3),
    "new data": _assigned(lambda data: 3 * data),
    "new tensor": lambda module, name, tensor: setattr(module, name, type(tensor)(3 * tensor.detach())),
    "same address": _assigned(lambda data: data.as_strided(data.shape, [0] * data.ndim)),
    "shared": _shared_and_then_changed,
    "parametrized": lambda module, name, tensor: parametrize.register_parametrization(module, name, _Tripled()),
    "shorter": _assigned(lambda data: data[..., :-1] if data.ndim else data[None]),
    "broadcast": _assigned(lambda data: data.flatten()[:1].clone()),
    "float64": _assigned(lambda data: 3 * data.double()),
    "removed": lambda module, name, tensor: setattr(module, name, None),
}


def _tripled_output(method):
    def call(*args):
        result = method(*args)
        return (3 * result[0], *result[1:]) if isinstance(result, tuple) else 3 * result

    return call


def _patched(module):
    for name in "forward", "step", "encode", "decode", "forward_actor", "forward_critic":
        if hasattr(module, name) and not isinstance(module, nn.RNNBase) and not hasattr(module, "choices"):
            setattr(module, name, _tripled_output(getattr(module, name)))


MODULE_CHANGES = {
    "hook": lambda module: module.register_forward_hook(lambda _, __, output: _tripled_output(lambda: output)()),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, inputs: (3 * inputs[0], *inputs[1:])),
    "patch": _patched,
    "attribute": lambda module: setattr(module, "eps", 1.0),
}


def single_changes(policy, kind):
    """For one kind of change, a function for each module or weight that it can be made to. Each takes a copy of the policy."""
    for path, module in list(policy.named_modules())[1:] if kind in MODULE_CHANGES else policy.named_modules():
        if kind in MODULE_CHANGES:
            yield path, lambda copy, path=path: MODULE_CHANGES[kind](copy.get_submodule(path))
            continue
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and tensor.is_floating_point():

                def change(copy, path=path, name=name):
                    owner = copy.get_submodule(path)
                    WEIGHT_CHANGES[kind](owner, name, getattr(owner, name))

                yield f"{path}.{name}", change


def outcome(function):
    """The function's result, or the class of its error."""
    try:
        return function()
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        return type(error)
