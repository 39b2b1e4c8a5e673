"""Actor-critic using a Kronecker-factored trust region (Wu et al., 2017, arXiv:1708.05144) with memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_recurrent.algorithms.a2c import AdvantageActorCritic
from sb3_recurrent.algorithms.on_policy import shared_arguments
from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.checks import count, number, positive
from sb3_recurrent.envs.nested import MAX_ENTITIES
from sb3_recurrent.optimizers.kfac import Kfac
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.schedules import DecaySchedule
from sb3_recurrent.training.optimizers import require_trainable


class RecurrentACKTR(AdvantageActorCritic):
    """ACKTR with a memory: A2C's losses, minimised by `Kfac`. The defaults follow Stable Baselines 2's `ACKTR`.

    The other arguments are those of `RecurrentA2C`. `optimizer_kwargs` in `policy_kwargs` takes `Kfac`'s `damping`,
    `momentum`, `decay` and `max_size`. The factors come from a second pass that loops over the memory's `step`, whatever
    overrides `evaluate_sequences`. Unlike in the original there are no first steps of plain SGD, and a number as
    `learning_rate` stays constant.

    Args:
        learning_rate: `None` is `DecaySchedule(0.25, 50_000, floor=0.01)`. The original's falls to 0 within each `learn`.
        max_grad_norm: By default no gradient is clipped, since the trust region bounds the step.
        vf_fisher_coef: The critic's weight in the Fisher matrix. It counts as a Gaussian of deviation `0.5 / vf_fisher_coef`.
        kfac_clip: The size of the trust region: twice the most KL divergence of an update, as K-FAC estimates it.
        kfac_update: The updates between eigendecompositions of the factors.
        normalize_advantage: `None` normalises them if the action space is a `Box`.
    """

    default_optimizer = Kfac

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | str | None = None,
        n_steps: int = 20,
        gamma: float = 0.99,
        gae_lambda: float | str = 1.0,
        ent_coef: float | Schedule = 0.01,
        vf_coef: float = 0.25,
        max_grad_norm: float = math.inf,
        vf_fisher_coef: float = 1.0,
        kfac_clip: float = 0.001,
        kfac_update: int = 1,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RecurrentRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool | str | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        sequence_length: int | None = None,
        normalize_value: bool | str = False,
        critic_learning_rate: float | Schedule | None = None,
        action_std: float | Schedule | None = None,
        bootstrap_time_limits: bool | str = True,
        lasting_noise: float = 0.0,
        ignore_keys: Sequence[str] = (),
        max_entities: int = MAX_ENTITIES,
    ) -> None:
        if learning_rate is None:
            learning_rate = DecaySchedule(0.25, halved_at=50_000, floor=0.01)
        self.vf_fisher_coef = vf_fisher_coef
        self.kfac_clip = kfac_clip
        self.kfac_update = kfac_update
        self.normalize_advantage = False if normalize_advantage is None else normalize_advantage
        if isinstance(policy_kwargs, dict) and {"kl_clip", "refresh_every"} & set(policy_kwargs.get("optimizer_kwargs") or ()):
            raise ValueError("Give `kl_clip` and `refresh_every` as `kfac_clip` and `kfac_update`, not in `optimizer_kwargs`.")
        super().__init__(**shared_arguments(locals()))
        if normalize_advantage is None and env is not None:
            self.normalize_advantage = isinstance(self.action_space, spaces.Box)

    def update(self) -> None:
        """Take one natural-gradient step on the whole rollout."""
        require_trainable(self.policy.parameters(), "The policy")
        (batch,) = self.learner.minibatches(batch_size=None)
        self.measure_fisher(batch)
        self._step_on(batch)

    def measure_fisher(self, batch: SequenceBatch) -> None:
        """Give the optimizer the batch's Fisher matrix, and the model's present settings."""
        optimizer = self.policy.optimizer
        if not isinstance(optimizer, Kfac):
            raise TypeError(
                f"ACKTR's optimizer must be `Kfac`, not {type(optimizer).__name__}. Leave out `optimizer_class`, or use "
                "`RecurrentA2C`, which has the same losses."
            )
        for group in optimizer.param_groups:
            group["kl_clip"] = positive("kfac_clip", self.kfac_clip)
            group["refresh_every"] = count("kfac_update", self.kfac_update)
        value_weight = 2 * number("vf_fisher_coef", self.vf_fisher_coef, low=0)
        optimizer.measure(lambda: self.learner.sampled_log_likelihood(batch, value_weight), self.learner.mean_over_ranks)
