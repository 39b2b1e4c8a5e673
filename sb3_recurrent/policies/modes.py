"""Using a policy as it acts, in the midst of whatever else it is doing."""

from collections.abc import Iterator
from contextlib import contextmanager

from stable_baselines3.common.policies import BasePolicy


@contextmanager
def evaluation_mode(policy: BasePolicy) -> Iterator[None]:
    """No dropout, and no second count in BatchNorm. Each module then gets its own mode back: TRPO mixes them."""
    modes = {module: module.training for module in policy.modules()}
    policy.set_training_mode(False)
    try:
        yield
    finally:
        policy.set_training_mode(modes[policy])
        for module, was_training in modes.items():
            if module.training != was_training:
                module.training = was_training
