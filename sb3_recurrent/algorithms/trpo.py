"""Trust Region Policy Optimization (Schulman et al., 2015) with memory."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sb3_contrib.common.utils import conjugate_gradient_solver
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sb3_recurrent.algorithms.losses import surrogate
from sb3_recurrent.algorithms.on_policy import RecurrentOnPolicyAlgorithm, shared_arguments
from sb3_recurrent.batches import SequenceBatch
from sb3_recurrent.checks import positive
from sb3_recurrent.envs.nested import MAX_ENTITIES
from sb3_recurrent.policies import RecurrentActorCriticPolicy
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.spaces.distributions import ActionDistribution
from sb3_recurrent.stock import has_stock_methods
from sb3_recurrent.torch_modes import draw_seed, global_torch_seed, without_cudnn
from sb3_recurrent.training.learner import non_finite_error
from sb3_recurrent.training.optimizers import frozen, require_trainable, trainable

_SMALLEST_GRADIENT = 1e-2


def fisher_product(
    policy: RecurrentActorCriticPolicy, parameters: Sequence[nn.Parameter], batch: SequenceBatch
) -> Callable[[Tensor], Tensor]:
    """Return `v -> F v`. The Fisher matrix `F` is the Hessian of `mean(KL(old || new))` at `new = old`."""
    with without_cudnn(), sdpa_kernel(SDPBackend.MATH):  # An extractor may hold fused kernels too.
        kl = _snapshot(policy, batch).kl_divergence(policy.replay_actor(batch, twice_differentiable=True)).mean()
        kl_gradient = _flat_gradient(kl, parameters, create_graph=True)
    _require_derivative(kl_gradient)
    return lambda vector: _flat_gradient(kl_gradient @ vector, parameters, retain_graph=True)


class RecurrentTRPO(RecurrentOnPolicyAlgorithm):
    """TRPO with a memory. It takes the arguments of sb3-contrib's `TRPO`, in the same order and with the same defaults.

    `learning_rate`, `batch_size` and `n_critic_updates` concern the critic alone. `sub_sampling_factor=k` estimates the Fisher
    matrix from sequences that hold one step in `k`; the gradient and the KL bound always use the whole rollout. The
    keyword-only arguments are those of `RecurrentOnPolicyAlgorithm`; `critic_learning_rate` must stay `None`.

    The actor runs in evaluation mode, so its dropout is off and its BatchNorm statistics never change. An `action_std`
    schedule changes the policy outside the KL bound. The update calls the policy's `replay_actor` and `replay_critic`, without
    cuDNN, and not `evaluate_sequences`.
    """

    _step_size_name = "target_kl"

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int = 2048,
        batch_size: int | None = 128,
        gamma: float = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float = 0.1,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float | str = 0.95,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RecurrentRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool | str = True,
        target_kl: float = 0.01,
        sub_sampling_factor: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        sequence_length: int | None = None,
        refresh_states: bool = False,
        normalize_value: bool | str = False,
        critic_learning_rate: None = None,
        action_std: float | Schedule | None = None,
        bootstrap_time_limits: bool | str = True,
        lasting_noise: float = 0.0,
        ignore_keys: Sequence[str] = (),
        max_entities: int = MAX_ENTITIES,
    ) -> None:
        self.batch_size = batch_size
        self.cg_max_steps = cg_max_steps
        self.cg_damping = cg_damping
        self.line_search_shrinking_factor = line_search_shrinking_factor
        self.line_search_max_iter = line_search_max_iter
        self.n_critic_updates = n_critic_updates
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        self.sub_sampling_factor = sub_sampling_factor
        super().__init__(**shared_arguments(locals()), ent_coef=0.0, vf_coef=0.0, max_grad_norm=math.inf)

    def update(self) -> None:
        """Take one step of the actor within the trust region, then fit the critic. Either may be frozen."""
        require_trainable(self.policy.parameters(), "The policy")
        critic = set(self.policy.critic_parameters())
        actor = trainable(parameter for parameter in self.policy.parameters() if parameter not in critic)
        # The bound is on the policy that acts: one without dropout, whose BatchNorm statistics stand still.
        for module in self.policy.children():
            module.train(module is not self.policy.pi_features_extractor and critic.issuperset(module.parameters()))
        if actor:
            self._update_actor(actor)
        if trainable(critic):
            with frozen(actor):
                self._update_critic()
        self._n_updates += 1

    def _update_critic(self) -> None:
        epochs = range(self.n_critic_updates)
        self.learner.fit_critic(batch for epoch in epochs for batch in self.learner.minibatches(self.batch_size, epoch))

    def _update_actor(self, actor: list[nn.Parameter]) -> None:
        (batch,) = self.learner.minibatches(batch_size=None)
        advantages = self.learner.normalized(batch.advantages) if self.normalize_advantage else batch.advantages
        old = _snapshot(self.policy, batch)

        def objective_and_kl() -> Tensor:
            new = self.policy.replay_actor(batch)
            log_ratio = new.log_prob(batch.actions) - batch.old_log_prob
            return torch.stack([surrogate(log_ratio, advantages), old.kl_divergence(new).mean()])

        with without_cudnn():  # Its recurrences have no gradient in evaluation mode.
            at_start = objective_and_kl()
            gradient = _flat_gradient(at_start[0], actor)
        gradient = self.learner.mean_over_ranks(gradient)
        objective, _ = self.learner.mean_over_ranks(at_start).tolist()
        if not gradient.isfinite().all():
            raise non_finite_error(self.policy, self.rollout_buffer, self.num_timesteps, objective)
        accepted = self._line_search(actor, self._full_step(actor, gradient), objective, objective_and_kl)

        new_objective, kl = accepted or (objective, 0.0)
        self.logger.record("train/policy_objective", new_objective)
        self.logger.record("train/kl_divergence_loss", kl)
        self.logger.record("train/is_line_search_success", float(accepted is not None))

    def _full_step(self, actor: list[nn.Parameter], gradient: Tensor) -> Tensor:
        """Return the step `s` along `F^-1 g` whose KL, to second order `s F s / 2`, is `target_kl`."""
        sample = next(self.learner.minibatches(math.ceil(self.n_steps * self.n_envs / self.sub_sampling_factor)))
        product = fisher_product(self.policy, actor, sample)

        def damped_product(vector: Tensor) -> Tensor:
            return self.learner.mean_over_ranks(product(vector)) + self.cg_damping * vector

        # The solver starts from noise, which the ranks must share, and which would drown a tiny gradient.
        if gradient.norm() < _SMALLEST_GRADIENT:
            gradient = _SMALLEST_GRADIENT * nn.functional.normalize(gradient, dim=0)
        with global_torch_seed(self._ranks.broadcast(draw_seed(self._rng)), self.policy.device):
            direction = conjugate_gradient_solver(damped_product, gradient, max_iter=self.cg_max_steps)
        return direction * (2 * self.target_kl / (direction @ damped_product(direction))).sqrt()

    @torch.no_grad()
    def _line_search(
        self, actor: list[nn.Parameter], step: Tensor, old_objective: float, objective_and_kl: Callable[[], Tensor]
    ) -> tuple[float, float] | None:
        """Shrink `step` until it improves the objective within the bound, and return objective and KL; or take no step."""
        start = kept = torch.cat([parameter.flatten() for parameter in actor])
        try:
            for attempt in range(self.line_search_max_iter):
                candidate = start + self.line_search_shrinking_factor**attempt * step
                _assign(actor, candidate)
                objective, kl = self.learner.mean_over_ranks(objective_and_kl()).tolist()
                if kl < self.target_kl and objective > old_objective:
                    kept = candidate
                    return objective, kl
            return None
        finally:
            _assign(actor, kept)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        positive("target_kl", self.target_kl)  # PPO can do without one.
        if self.critic_learning_rate is not None:
            raise ValueError("In TRPO `learning_rate` is the critic's already. Give that instead of `critic_learning_rate`.")

    def _check_policy(self) -> None:
        super()._check_policy()
        self.policy.refuse_bypass("TRPO")
        if self.policy.critic_mode == "shared":
            raise ValueError(
                "With `critic_memory='shared'` the critic's loss would move the actor out of its trust region. "
                "Use `critic_memory='detached'`, which shares the memory without training it."
            )
        if self.policy.predicts_reward:
            raise ValueError("The loss of `predict_reward` would move TRPO's actor out of its trust region. Leave it out.")
        has_own_half = not has_stock_methods(self.policy, "replay_actor", "replay_critic")
        if not (has_stock_methods(self.policy, "evaluate_sequences") or has_own_half):
            raise TypeError(
                f"{type(self.policy).__name__} overrides `evaluate_sequences`, which TRPO does not call. "
                "Override its halves too: `replay_actor`, `replay_critic` or both."
            )


def _require_derivative(gradient: Tensor) -> None:
    """Raise an error if the gradient has no derivative. `autograd.grad` would silently pass over such an operation."""
    waiting, seen = [gradient.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if node.name() in ("torch::autograd::Error", "torch::autograd::NotImplemented"):
            raise ValueError(
                "TRPO needs second derivatives, and an operation in the actor has none. "
                "Write any custom extractor, and a custom memory's `step`, in plain torch operations."
            )
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]


@torch.no_grad()
def _snapshot(policy: RecurrentActorCriticPolicy, batch: SequenceBatch) -> ActionDistribution:
    """Return a copy of the distribution. A Gaussian holds the parameter `log_std`, and would follow its changes."""
    return copy.deepcopy(policy.replay_actor(batch))


def _flat_gradient(output: Tensor, parameters: Sequence[nn.Parameter], **options: Any) -> Tensor:
    gradients = torch.autograd.grad(output, parameters, materialize_grads=True, **options)
    return torch.cat([gradient.flatten() for gradient in gradients])


def _assign(parameters: Sequence[nn.Parameter], vector: Tensor) -> None:
    """Copy a vector into the parameters in place, since cuDNN and the compiled code rely on where the weights lie."""
    for parameter, values in zip(parameters, vector.split([parameter.numel() for parameter in parameters]), strict=True):
        parameter.copy_(values.view_as(parameter))
