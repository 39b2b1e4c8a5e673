"""The base class of the on-policy algorithms. SB3's `learn` calls its `collect_rollouts` and `train` in turn."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv

from sb3_recurrent.algorithms import building
from sb3_recurrent.algorithms.on_policy_base import OnPolicyBase
from sb3_recurrent.batches import RNNStates, as_array
from sb3_recurrent.checks import count
from sb3_recurrent.cloning.cloner import Cloner, CloningLosses, warm_up_critic
from sb3_recurrent.cloning.demonstrations import normalize, read_episodes
from sb3_recurrent.devices import recommend_cpu
from sb3_recurrent.envs.nested import MAX_ENTITIES
from sb3_recurrent.fast.act import is_anyone_watching
from sb3_recurrent.memory.base import select_states
from sb3_recurrent.policies.auxiliary_losses import auxiliary_losses_of
from sb3_recurrent.rollouts.buffer import RecurrentRolloutBuffer
from sb3_recurrent.torch_modes import draw_seed, global_torch_seed, without_tf32
from sb3_recurrent.training.acting import ActorCriticActing
from sb3_recurrent.training.collector import Collector, Endings, Transition
from sb3_recurrent.training.lasting_noise import LastingNoise
from sb3_recurrent.training.learner import non_finite_error
from sb3_recurrent.training.optimizers import critic_groups
from sb3_recurrent.training.time_limits import TimeLimits
from sb3_recurrent.vec_env.gymnasium_vector import resetting_steps_marked
from sb3_recurrent.vec_env.normalization import frozen_normalizer, kept_statistics


class RecurrentOnPolicyAlgorithm(OnPolicyBase):
    """Collects a rollout with a recurrent policy, and learns from it, in turn. A subclass supplies `update`.

    `n_steps` may be `"auto"`: 2,048 divided by the number of environments, and at least 128, also when that number changes.
    It takes the arguments of SB3's `OnPolicyAlgorithm`, and:

    Args:
        sequence_length: The most steps that a gradient crosses. `None`: no limit but the minibatch.
        refresh_states: Recompute the sequences' starting states with the current weights before each later epoch.
        normalize_value: Scale value targets by running statistics. Reported values stay in reward units. `"balanced"` also
            keeps the critic's loss as strong as the actor's when the advantages become small.
        critic_learning_rate: A number or schedule for the parameters that no action depends on, if not `learning_rate`.
        action_std: A number or schedule that replaces the learned deviation of continuous actions.
        bootstrap_time_limits: When a time limit ends an episode, add its last observation's value to the reward. `"auto"`
            adds only negative values while finishing has proved better than running out of time.
        lasting_noise: The share of the environments in which all the noise of continuous actions lasts for about 20 steps.
            If it is above 0, a part of the others' noise lasts too.
        ignore_keys: The parts of a Dict or Tuple observation to leave out.
        max_entities: The most things that a `Sequence` in the observation may list.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = building.POLICY_NAMES
    _slow_noise: Any = None
    _episode_steps: Any = None
    _critic_warmup = 0
    """How many more rollouts train the critic alone."""

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        *,
        sequence_length: int | None = None,
        refresh_states: bool = False,
        normalize_value: bool | str = False,
        critic_learning_rate: float | Schedule | None = None,
        action_std: float | Schedule | None = None,
        bootstrap_time_limits: bool | str = True,
        lasting_noise: float = 0.0,
        ignore_keys: Sequence[str] = (),
        max_entities: int = MAX_ENTITIES,
        use_sde: bool = False,
        verbose: int = 0,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        policy_class = self._contrib_policy(policy, building.POLICY_NAMES)
        policy_class = policy_class or building.resolve_policy_class(policy, self.policy_aliases)
        kwargs |= {"ignore_keys": ignore_keys, "max_entities": max_entities}
        super().__init__(policy_class, env, use_sde=use_sde, verbose=verbose, _init_setup_model=False, **kwargs)
        self.sequence_length = sequence_length
        self.refresh_states = refresh_states
        self.normalize_value = normalize_value
        self.critic_learning_rate = critic_learning_rate
        self.action_std = action_std
        self.bootstrap_time_limits = bootstrap_time_limits
        self.lasting_noise = lasting_noise
        if _init_setup_model:
            self._setup_model()
            recommend_cpu(self.device, self.observation_space, self.policy_kwargs, self.policy_class)

    # Collecting a rollout.

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RecurrentRolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer, or return `False` if a callback stops training. However it ends, learning can go on afterwards."""
        buffer = self._emptied(rollout_buffer)
        self.policy.set_training_mode(False)
        callback.on_rollout_start()
        is_watched = is_anyone_watching(self, callback, buffer)
        seed, noise = draw_seed(self._rng), self._new_lasting_noise(env.num_envs)
        acting = ActorCriticActing(self.policy, env.num_envs, seed, self.sde_sample_freq, is_watched, noise)
        time_limits = TimeLimits(env, self.bootstrap_time_limits, vars(self).setdefault("_returns_by_ending", {}))
        needs_rewards = self.gae_lambda == "auto" or any("rewards" in loss.fields for loss in auxiliary_losses_of(self.policy))
        variables = {"rollout_buffer": buffer, "n_rollout_steps": n_rollout_steps}

        with self._collecting(acting, env, callback) as collector, resetting_steps_marked(env, buffer):
            for step, endings in self._play(collector, callback, n_rollout_steps, variables):
                time_limits.record(step.starts, step.rewards, endings)
                move, rewards = step.move, step.rewards
                if endings.truncated or endings.interrupted:
                    rewards = rewards + self.gamma * _lost_values(step, endings, time_limits, collector, acting)
                extras = {} if step.action_masks is None else {"action_masks": step.action_masks}
                if noise is not None:
                    extras["actor_weights"] = noise.actor_weights
                if needs_rewards:
                    extras["rewards"] = step.rewards  # Without the values that were just added.
                # The state that is stored is the one that went into the step, so that a sequence can start here.
                buffer.add(step.obs, move.actions, rewards, step.starts, move.values, move.log_probs, move.states, **extras)
        if not self._data_parallel.finish_rollout(is_complete=not collector.was_stopped):
            return False

        if self.policy.value_scale is not None:
            for stored in buffer.rewards, buffer.extras.get("rewards", buffer.rewards):
                self.policy.value_scale.bound_outliers(stored, buffer.episode_starts)
        obs, starts, states = collector.position
        buffer.compute_returns_and_advantage(acting.values(obs, states, starts), dones=starts)
        callback.on_rollout_end()
        self._diagnose(buffer)
        return True

    def _new_lasting_noise(self, n_envs: int) -> LastingNoise | None:
        if not self.lasting_noise:
            return None
        shape = n_envs, sum(self.policy.action_adapter.widths)
        if (np.shape(self._slow_noise), np.shape(self._episode_steps)) != (shape, shape[:1]):
            self._slow_noise, self._episode_steps = self._rng.standard_normal(shape, np.float32), np.zeros(n_envs, np.int64)
        time = self.age // (n_envs * self._ranks.size)
        return LastingNoise(self.lasting_noise, self.age, time, self._slow_noise, self._episode_steps, draw_seed(self._rng))

    # Learning from it.

    def train(self) -> None:
        """Run one `update`, with what every algorithm does before and after it."""
        buffer, policy, statistics = self.rollout_buffer, self.policy, self._rollout_statistics
        if not np.isfinite(buffer.returns).all():
            raise non_finite_error(policy, buffer, self.num_timesteps)
        buffer.forget_tensors()
        self._update_learning_rate(policy.optimizer)
        statistics.before_update(policy, buffer, self.logger, getattr(self, "normalize_advantage", None) == "rollout")

        policy.set_training_mode(True)
        seed = draw_seed(self._rng)
        with without_tf32(self.device), global_torch_seed(seed, policy.device), self.learner.checking_once(self.update):
            if self._critic_warmup > 0:  # The actor must stay as it is, and so must its inputs' statistics.
                warm_up_critic(policy, self.learner)
                self._critic_warmup -= 1
            else:
                self._run_update()  # It calls `update`.
                statistics.after_update(policy, buffer)
                self.learner.log_auxiliary_losses()
            if policy.use_sde:
                policy.reset_noise(self.n_envs)  # For `predict`, at the deviation just learnt.
        self._ranks.broadcast_buffers(policy)
        self._log_update()
        self._apply_action_std()

    def update(self) -> None:
        """Learn from the rollout in the buffer, with the help of `self.learner`."""
        raise NotImplementedError(f"{type(self).__name__} must implement `update`.")

    def _diagnose(self, buffer: RecurrentRolloutBuffer) -> None:
        figures = self._diagnosis.read(buffer, self.policy, self._vec_normalize_env, self.ep_info_buffer, self.num_timesteps)
        for name, figure in figures.items():
            self.logger.record(f"diagnosis/{name}", float(figure))

    def _log_update(self) -> None:
        buffer = self.rollout_buffer
        values, returns = (buffer.real(field).astype(float) for field in (buffer.values, buffer.returns))
        self.logger.record("train/explained_variance", explained_variance(values, returns))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self.gae_lambda == "auto":
            self.logger.record("train/gae_lambda", buffer.last_gae_lambda)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())

    def _update_learning_rate(self, optimizers: Any) -> None:
        self._assignments.report_loose_weights(self.policy)
        super()._update_learning_rate(optimizers)
        if self.critic_learning_rate is not None:
            rate = self.learner.scheduled("critic_learning_rate", low=0)
            for group in critic_groups(self.policy.optimizer, self.policy.critic_parameters()):
                group["lr"] = rate

    def pretrain(
        self,
        episodes: Iterable[Any],
        *,
        n_epochs: int = 20,
        batch_size: int = 256,
        learning_rate: float = 1e-3,
        held_out: float = 0.1,
        min_std: float = 0.1,
        critic_warmup: int = 5,
    ) -> CloningLosses:
        """Teach the actor to imitate recorded episodes. With `verbose=1` the model prints each epoch's losses.

        Args:
            episodes: Each is `(observations, actions)` or `(observations, actions, action_masks)`, a dict with those keys,
                or an object with those attributes, as Minari's are. `imitation`'s names `obs` and `acts` serve too.
                Observations are raw, even under `VecNormalize`.
            n_epochs: Passes over the episodes.
            batch_size: The fewest steps in a minibatch. An episode is cut only if it is longer; its state crosses the cut,
                but no gradient does.
            learning_rate: Of an Adam that only cloning uses.
            held_out: The share of episodes that is only measured: at least one episode, and never all. The weights
                of the epoch with the lowest loss on them are kept.
            min_std: Cloning shrinks the deviation of continuous actions no further, so that `learn` can still explore.
            critic_warmup: How many of the next rollouts of `learn` train the critic alone.
        """
        self.policy.refuse_bypass("`pretrain`")
        options: dict[str, Any] = {"n_epochs": n_epochs, "batch_size": batch_size, "learning_rate": learning_rate}
        cloner = Cloner(self.policy, self.learner, self._rng, **options, held_out=held_out, min_std=min_std)
        critic_warmup = count("critic_warmup", critic_warmup, low=0)
        demonstrations = read_episodes(episodes, self.policy)
        normalizer = self._vec_normalize_env or frozen_normalizer(kept_statistics(self))
        if normalizer is not None:
            normalize(demonstrations, normalizer)
            self.policy.requires_statistics = normalizer.norm_obs
        self.policy.requires_masks |= self._env_has_masks() or demonstrations[0].masks is not None
        self._critic_warmup = critic_warmup
        self._start_new_episodes()  # The live memory was written by other weights.
        self._diagnosis.start_over(self.ep_info_buffer)
        return cloner.fit(demonstrations, self.verbose)


def _lost_values(
    step: Transition, endings: Endings, time_limits: TimeLimits, collector: Collector, acting: ActorCriticActing
) -> np.ndarray:
    """Return the values `[E]` of the futures that this step's truncated and interrupted episodes lose, and 0 for the rest."""
    values = np.zeros_like(step.rewards)
    truncated = endings.truncated if time_limits.bootstrap else []
    envs = truncated + endings.interrupted
    if envs:
        # The final observation belongs to the old episode, so the critic reads it with a state that has not been reset.
        state = select_states(step.move.lstm_states.vf, np.array(envs))
        values[envs] = as_array(acting.values(collector.final_observations(step, envs), RNNStates(state, state))).ravel()
        values[truncated] = values[truncated].clip(max=time_limits.highest_value)
    return values


def shared_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Return those of an algorithm's arguments that the base class takes, itself or on behalf of SB3's."""
    names = {name for base in (RecurrentOnPolicyAlgorithm, OnPolicyAlgorithm) for name in inspect.signature(base).parameters}
    return {name: value for name, value in given.items() if name in names}
