"""`RecurrentSAC`: its update against a plain loop, its experience, and its place in the family."""

import copy
import io
import math
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from examples.onnx_inference import OnnxAgent
from sb3_recurrent import (
    Agent,
    DecaySchedule,
    EvalCallback,
    RecurrentPPO,
    RecurrentSAC,
    TrainingWarning,
    evaluate_policy,
    export_onnx,
    probe_memory,
    trace,
)
from sb3_recurrent.algorithms import sac
from sb3_recurrent.envs import CueRecall
from sb3_recurrent.fast.actions import Actions
from sb3_recurrent.kernels.layers import Layers
from sb3_recurrent.memory.inputs import Change
from sb3_recurrent.policies import RecurrentSACPolicy, sac_policy
from sb3_recurrent.spaces.distributions import Gaussian, Noise, Squashed
from sb3_recurrent.training import acting
from tests.scripted import ACTION_SPACES, KINDS, OBSERVATION_SPACES, ORDERS, RAW, EachStep, Scripted, scripted_envs, weights

SMALL = {"memory_kwargs": {"hidden_size": 8}, "net_arch": [8], "optimizer_kwargs": {"warmup_steps": 1}}
LONG_SCRIPTS = ((40, -3, 1), (-2, -50), (1, 20))


def small_sac(env=None, policy_kwargs=None, **settings):
    defaults = {"buffer_size": 1000, "learning_starts": 20, "batch_size": 16, "gradient_steps": 1, "seed": 0, "device": "cpu"}
    defaults |= {"train_freq": 8}
    return RecurrentSAC.auto(env or scripted_envs(), policy_kwargs=SMALL | (policy_kwargs or {}), **defaults | settings)


def batch_of(model, size=64):
    return model.replay_buffer.sample(size, 4, 20, np.random.default_rng(0), model._scaler().apply)


def reloaded(model, env=None):
    model.save(file := io.BytesIO())
    return RecurrentSAC.load(file, env, device="cpu")


def played_transitions(model):
    """For each logged step, by its reward: the memory's output by a plain loop, and that after the next observation."""
    policy, outputs = model.policy, {}
    for env in model.env.unwrapped.envs:
        state = policy.initial_states(1).pi
        for obs, is_first, action, reward, next_obs, terminated, _ in env.unwrapped.log:
            state = policy.initial_states(1).pi if is_first and policy.reset_memory else state
            now, state = policy.actor_memory.step(policy.extract_features(policy.obs_to_tensor(obs)[0]), state)
            state = policy.remember_action(state, policy.action_adapter.encode({"": torch.tensor(action)[None]}))
            after, _ = policy.actor_memory.step(policy.extract_features(policy.obs_to_tensor(next_obs)[0]), state)
            outputs[np.float32(reward).item()] = now[0], (now if terminated else after)[0]
    return outputs


@torch.no_grad()
def assert_replays(model):
    batch, played = batch_of(model), played_transitions(model)
    _, latent = model.policy.replay(batch)
    for index, rows in enumerate([batch.before, batch.after]):
        expected = torch.stack([played[reward][index] for reward in batch.rewards.tolist()])
        torch.testing.assert_close(latent[rows], expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("reset_memory", [True, False])
@pytest.mark.parametrize("memory", [*KINDS, ["gru", "transformer", "sums"]], ids=str)
def test_replay_gives_what_a_plain_loop_does_also_at_a_time_limit(memory, reset_memory):
    options = {"memory": memory, "reset_memory": reset_memory}
    assert_replays(small_sac(scripted_envs(LONG_SCRIPTS), options, learning_starts=250).learn(200))


@pytest.mark.parametrize(("options", "n_sums", "width"), [({}, 0, 16), ({"memory": ["gru", "sums"]}, 32, 64)])
def test_only_the_default_memory_for_discrete_actions_has_a_few_maxima_and_no_sums(options, n_sums, width):
    model = RecurrentSAC.auto(CueRecall, buffer_size=100, policy_kwargs=options)
    cell, beside = reloaded(model).policy.actor_memory.memories
    assert (cell.output_size, beside.n_sums, beside.output_size) == (64, n_sums, width)


def test_refreshed_states_are_those_of_the_present_weights():
    def trained(refresh_states):
        settings = {"learning_rate": 0.05, "refresh_states": refresh_states, "average_weights": 0, "buffer_size": 2000}
        without_statistics = {"normalize_observations": False, "observation_change": False}
        model = small_sac(scripted_envs(LONG_SCRIPTS), without_statistics, **settings).learn(200)
        model.gradient_steps = 0
        return model.learn(800)  # Each of three refreshes carries the present weights' states 16 steps further.

    assert_replays(trained(True))
    with pytest.raises(AssertionError):
        assert_replays(trained(False))


@pytest.mark.parametrize("context_length", [0, 40])
def test_a_sequence_has_a_context_of_up_to_context_length_and_the_steps_back_to_a_stored_state(context_length):
    model, lengths = small_sac(Scripted([200]), context_length=context_length, sequence_length=1, gradient_steps=8), []
    model.update = lambda batch: lengths.extend(batch.sequences.lengths)
    model.learn(160)
    assert context_length < max(lengths) <= context_length + 15 + 2  # A transition takes two rows.


@pytest.mark.parametrize("name", OBSERVATION_SPACES)
def test_it_trains_saves_and_predicts_on_every_observation_space(name):
    space = OBSERVATION_SPACES[name]
    model = small_sac(scripted_envs(observation_space=space)).learn(48)
    obs = space.sample()
    (action, state), (same, same_state) = (it.predict(obs, None, True, deterministic=True) for it in (model, reloaded(model)))
    assert model._n_updates == 2 and model.action_space.contains(action) and action == same
    np.testing.assert_array_equal(state[0], same_state[0])
    stored = model.replay_buffer.experience.observations
    assert all(part.dtype == np.uint8 for part in stored.values() if part.ndim == 4)


@pytest.mark.parametrize("name", ["discrete", "multi_discrete", "box", "box_grid", "box_scalar"])
def test_its_actions_lie_in_their_space(name):
    model = small_sac(scripted_envs(action_space=ACTION_SPACES[name]), learning_rate=0.1).learn(72)
    assert all(model.action_space.contains(np.asarray(step[2])) for env in model.env.envs for step in env.log)


@pytest.mark.parametrize("space", [spaces.MultiBinary(2), spaces.Dict(a=spaces.Discrete(2))])
def test_other_actions_are_refused(space):
    with pytest.raises(TypeError, match="Box, Discrete or MultiDiscrete"):
        small_sac(Scripted(action_space=space))


@pytest.mark.parametrize("actions", [ORDERS, ACTION_SPACES["multi_discrete"]], ids=["box", "choices"])
def test_the_compiled_update_is_that_of_torch(actions, monkeypatch):
    def trained():
        options = {"optimizer_class": torch.optim.SGD, "optimizer_kwargs": {}}
        return small_sac(scripted_envs(observation_space=RAW, action_space=actions), options, learning_rate=0.05).learn(120)

    compiled = trained()
    monkeypatch.setattr(sac_policy, "Layers", lambda load: Layers(lambda name: None))
    torch.testing.assert_close(weights(trained()), weights(compiled), atol=1e-4, rtol=1e-3)


def test_the_targets_are_the_soft_values_of_the_smaller_target_critic(monkeypatch):
    model, seen = small_sac(learning_rate=0.05, ent_coef=0.3, gamma=0.9).learn(120), []
    policy, batch, scale = model.policy, batch_of(model), model.policy.value_scale
    with torch.no_grad():
        _, latent = policy.replay(batch)
        probabilities = policy.action_net(policy.mlp_extractor.policy_net(latent)).softmax(1)
        values = torch.stack([(probabilities * scale(critic(latent))).sum(1) for critic in policy.target_critics]).amin(0)
        entropy = -(probabilities * probabilities.log()).sum(1)
        taken = torch.stack([scale(critic(latent[batch.before])) for critic in policy.critics]).mean(0)
        taken = taken.gather(1, batch.actions.long())
        bonuses = 0.3 * (entropy - entropy.mean())
    monkeypatch.setattr(sac, "bellman_loss", lambda values, targets: seen.append(scale(targets)) or values.sum())
    model.update(batch)
    assert batch.is_terminal.any()
    expected = [0.0]
    for step in reversed(range(len(batch.rewards))):
        future = values[batch.after[step]].item()
        future += 0.7 * (expected[0] - taken[step + 1].item()) if batch.goes_on[step] else 0
        future = 0 if batch.is_terminal[step] else future + bonuses[batch.after[step]].item()
        expected.insert(0, batch.rewards[step].item() + 0.9 * future)
    assert seen[0].tolist() == pytest.approx(expected[:-1], abs=1e-5)


@pytest.mark.parametrize("actions", [ORDERS, ACTION_SPACES["multi_discrete"]], ids=["box", "choices"])
@pytest.mark.parametrize(("length", "values"), [(2, [1 + 0.5 * 2, 2]), (-2, [1 + 0.5 * (2 + 0.5 * 4), 2 + 0.5 * 4])])
def test_the_critics_reach_the_true_values(actions, length, values):
    """The rewards are 1 and 2. A time limit's final observation looks like every second step, and so is worth 2 / 0.5."""
    env = Scripted([length], spaces.Discrete(2), actions)
    env = gym.wrappers.TransformObservation(env, lambda _: min(env.unwrapped.time, 1), spaces.Discrete(2))
    env = gym.wrappers.TransformReward(env, lambda _: float(env.unwrapped.time))
    options = {"memory": "none", "previous_action": False, "clock": False}
    model = small_sac(env, options, gamma=0.5, tau=0.5, learning_rate=0.01, gradient_steps=24, average_weights=0).learn(80)
    policy, batch = model.policy, batch_of(model)
    learnt = policy.value_scale(policy.values_of_actions(policy.replay(batch)[1][batch.before], batch.actions)).mean(0)
    assert learnt.tolist() == pytest.approx([values[int(reward) - 1] for reward in batch.rewards], abs=0.15)


@pytest.mark.parametrize(
    ("actions", "target", "change"),
    [
        (spaces.Discrete(4), "auto", 0.01 * (0.3 - 1) * math.log(4)),  # An untrained actor is uniform.
        (spaces.Discrete(4), 1.5, 0.01 * (1.5 - math.log(4))),
        (spaces.MultiDiscrete([2, 4]), "auto", 0.01 * (0.3 - 1) * math.log(8) / 2),
        (ORDERS, "auto", -0.01),  # Its entropy is over 1 above the target in each column, and no more than 1 counts.
        (ORDERS, 10, 0.01),
    ],
)
def test_the_temperature_moves_towards_the_target_entropy(actions, target, change):
    model = small_sac(Scripted(action_space=actions), target_entropy=target, learning_starts=100, batch_size=512).learn(24)
    before = model.policy.log_temperature.item()
    model.train(1, 512)
    assert model.policy.log_temperature.item() - before == pytest.approx(change, rel=1e-3)


def test_the_target_entropy_counts_only_legal_actions():
    values = small_sac(Scripted(action_space=spaces.MultiDiscrete([2, 3]))).policy.action_values
    masks = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]], dtype=torch.bool)
    assert values.usual_entropy(masks) == pytest.approx(0.3 * (math.log(2 * 3) + math.log(1 * 2)) / 2)


def test_the_target_critics_follow_by_tau_at_every_interval():
    model = small_sac(learning_rate=0.05, tau=0.25, target_update_interval=2, average_weights=0).learn(120)
    critic, target = (critics[1][0].weight for critics in (model.policy.critics, model.policy.target_critics))
    assert model._n_updates == 5
    expected = 0.75 * target
    model.train(1, 16)
    expected += 0.25 * critic
    model.train(1, 16)
    torch.testing.assert_close(target, expected)
    assert not torch.allclose(target, critic)


def test_the_prediction_loss_is_the_error_in_the_standardised_reward_and_change():
    model = small_sac(scripted_envs(observation_space=RAW)).learn(120)
    policy, batch = model.policy, batch_of(model)
    torch.nn.init.zeros_(policy.predictor[-1].weight)
    torch.nn.init.constant_(policy.predictor[-1].bias, 0.5)
    features, latent = policy.replay(batch)
    rewards, changes = policy.reward_moments, policy.stage(Change).moments
    reward_errors = (batch.rewards - rewards.mean) / rewards.std - 0.5
    change_errors = ((features[batch.after] - features[batch.before] - changes.mean) / changes.std - 0.5)[~batch.is_terminal]
    expected = reward_errors.square().mean() / 2 + change_errors.square().sum() / (64 * 3)
    assert policy.prediction_loss(features, latent[batch.before], batch).item() == pytest.approx(expected.item(), rel=1e-3)
    assert small_sac(policy_kwargs={"predict_step": False}).learn(24).policy.prediction_loss(features, latent, batch) == 0


def test_training_ends_with_the_running_mean_and_goes_on_from_the_latest_weights():
    def trained(span):
        model, seen = small_sac(Scripted([100]), average_weights=span, learning_starts=8, gradient_steps=2, train_freq=4), []
        train = model.train
        model.train = lambda *args: (train(*args), seen.append(model.policy.action_net.weight.detach().clone()))
        return model.learn(80).learn(40, reset_num_timesteps=False).policy.action_net.weight, torch.stack(seen)

    (last, plain), (left, averaged) = trained(0), trained(3)
    mean = plain[15]  # Until then a sixteenth of all updates is at most one round of two.
    for latest, span in zip(plain[16:], [n_updates / 16 for n_updates in range(34, 48, 2)] + [3] * 6, strict=True):
        mean = mean + (latest - mean) * 2 / span
    assert torch.equal(averaged, plain) and torch.equal(last, plain[-1]) and not torch.allclose(mean, last)
    torch.testing.assert_close(left, mean)


def test_train_after_learn_goes_on_from_the_latest_weights():
    plain, averaged = (small_sac(average_weights=span, train_freq=2).learn(144) for span in (0, 4096))
    assert not torch.equal(weights(averaged), weights(plain))
    plain.train(1), averaged.train(1)
    assert torch.equal(weights(averaged), weights(plain))


def gradients_of_update(model):
    """The gradient of each weight that has one in an update, by its name."""
    model.update(batch_of(model))
    return {name: weight.grad for name, weight in model.policy.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize(
    ("kept", "trained"),
    [
        ("soft_policy_loss", {"mlp_extractor", "action_net"}),
        ("bellman_loss", {"actor_memory", "critics"}),
        ("prediction_loss", {"actor_memory", "predictor"}),
    ],
)
def test_each_loss_trains_its_own_parts(kept, trained, monkeypatch):
    model = small_sac(scripted_envs(action_space=ORDERS), learning_rate=0.05).learn(120)
    for owner, loss in (sac, "soft_policy_loss"), (sac, "bellman_loss"), (RecurrentSACPolicy, "prediction_loss"):
        if loss != kept:
            monkeypatch.setattr(owner, loss, lambda *_: 0.0)
    assert {name.partition(".")[0] for name, gradient in gradients_of_update(model).items() if gradient.any()} == trained


def test_the_gradient_is_clipped_to_max_grad_norm():
    options = {"optimizer_class": torch.optim.SGD, "optimizer_kwargs": {}}
    model = small_sac(policy_kwargs=options, learning_rate=0.5, max_grad_norm=0.01).learn(120)
    before = [weight.detach().clone() for weight in model.policy.predictor.parameters()]
    gradients = gradients_of_update(model)
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
    for old, weight in zip(before, model.policy.predictor.parameters(), strict=True):
        torch.testing.assert_close(weight, old - 0.5 * 0.01 * weight.grad / norm, atol=1e-6, rtol=1e-5)


def test_a_given_ent_coef_counts_for_at_most_ten_deviations_of_the_values():
    model = small_sac(gym.wrappers.TransformReward(Scripted(), lambda _: 0), ent_coef=0.1).learn(48)
    assert model.logger.name_to_value["train/ent_coef"] == pytest.approx(10 * model.policy.value_scale.std.item())
    assert model.policy.value_scale.std < 1e-6


@pytest.mark.parametrize(
    ("logit", "gains", "rise"),
    [
        # Option 1 wins a little at three steps, and loses much at the fourth. Its probability is 0.5, and alpha is 0.01.
        (0, [1, 1, 1, -11], 0.5 * 0.5 * (3 - 11) / 4 + 16 * 0.01 * (3 / 4 - 0.5)),
        (-30, [1, 1, 1, 1], 16 * 0.01 * (1 - 0)),  # The actor is sure of the worse option.
    ],
)
def test_a_discrete_actor_weighs_what_an_option_gains_and_leaves_one_that_it_is_wrongly_sure_of(logit, gains, rise):
    model = small_sac(Scripted(action_space=spaces.Discrete(2)), learning_starts=100, max_grad_norm=1e9).learn(24)
    model.train(0, 16)
    policy, batch, gradients = model.policy, batch_of(model), []
    policy.log_temperature.fill_(math.log(0.01))
    policy.action_net.bias.data[1] = logit
    policy.optimizer.register_step_pre_hook(lambda *_: gradients.append(policy.action_net.bias.grad[1].item()))
    values = torch.tensor([[0.0, gain] for gain in gains])
    policy.values_of_policy = lambda latent, _: policy.action_values.of_policy(
        lambda _: [values.repeat(len(latent), 1)] * 2, None, policy.action_distribution(latent.repeat(4, 1), None)
    )
    model.update(batch)
    assert gradients == pytest.approx([-rise], rel=1e-4)


def test_the_entropy_of_a_squashed_gaussian_is_estimated_without_bias():
    gaussian = Gaussian(torch.zeros(20_000, 1), torch.tensor([math.log(0.01)]))
    _, narrow = Squashed(gaussian, None).sample_with_entropy(Noise(torch.Generator().manual_seed(0)))
    assert narrow.mean() == pytest.approx(0.5 * math.log(2 * math.pi * math.e * 0.01**2), abs=1e-3)
    # Far out, the tanh's slope is 4 exp(-2 x).
    _, far = Squashed(Gaussian(gaussian.mean + 20, gaussian.log_std), None).sample_with_entropy(Noise())
    assert far.mean() - narrow.mean() == pytest.approx(math.log(4) - 40, abs=0.01)


def test_masked_actions_are_never_taken_and_have_no_part_in_a_value():
    env = ActionMasker(Scripted(action_space=spaces.Discrete(3)), lambda env: np.array([True, False, env.time % 2 == 0]))
    model = small_sac(env, learning_rate=0.05).learn(80)
    assert {int(step[2]) for step in env.unwrapped.log} == {0, 2}
    batch = batch_of(model)
    latent = model.policy.replay(batch)[1].detach()
    before = model.policy.values_of_policy(latent, batch.action_masks)
    for critic in model.policy.target_critics:
        critic[-1].bias[1] += 100
    after = model.policy.values_of_policy(latent, batch.action_masks)
    assert torch.equal(after.values, before.values) and torch.equal(after.option_values, before.option_values)
    with pytest.raises(ValueError, match="action masks"):
        reloaded(model).predict(env.reset()[0])


# Experience.


def stored_steps(model):
    """Each transition in the buffer, by its reward: the observation and the next one."""
    experience = model.replay_buffer.experience
    obs, rows = experience.observations[""], experience.steps_from(0)
    return {experience.rewards[row].item(): np.stack([obs[row], obs[row + experience.ahead[row]]]) for row in rows}


def assert_holds_all_steps(model, envs):
    logged = {np.float32(step[3]).item(): [step[0], step[0 if step[5] else 4]] for env in envs for step in env.log}
    stored = stored_steps(model)
    assert stored.keys() == logged.keys()
    np.testing.assert_allclose([stored[key] for key in logged], list(logged.values()), rtol=1e-4, atol=1e-6)


def test_no_step_is_lost_in_short_calls_at_a_stop_or_in_other_environments():
    model, others = small_sac(), scripted_envs([(7, -9)])
    envs = model.env.envs + others.envs
    model.learn(24).learn(24, reset_num_timesteps=False).learn(100, EachStep(lambda it: it.n_calls < 3))
    model.learn(24, reset_num_timesteps=False)
    others.seed(99)
    model.set_env(others)
    assert_holds_all_steps(model.learn(16), envs)


def test_a_step_that_an_error_interrupts_joins_no_wrong_observations():
    model = small_sac(Scripted([100]))
    with pytest.raises(ZeroDivisionError):
        model.learn(24, EachStep(lambda it: 1 / (it.n_calls - 5)))
    env = model.learn(24, reset_num_timesteps=False).env.envs[0].unwrapped
    del env.log[4]
    assert_holds_all_steps(model, [env])


def test_under_vec_normalize_the_buffer_holds_raw_steps_and_serves_scaled_ones():
    env = VecNormalize(scripted_envs(observation_space=RAW))
    model = small_sac(env).learn(72)
    assert_holds_all_steps(model, env.venv.envs)
    assert batch_of(model).sequences.observations.abs().max() < 3
    with pytest.raises(ValueError, match="outermost wrapper"):
        small_sac(VecFrameStack(VecNormalize(scripted_envs()), 2))
    model = small_sac(VecFrameStack(scripted_envs(), 2))
    model.set_env(VecFrameStack(VecNormalize(scripted_envs()), 2))
    with pytest.raises(ValueError, match="outermost wrapper"):
        model.learn(1)


def test_steps_that_only_reset_a_vector_environment_are_left_out():
    vector = gym.vector.SyncVectorEnv([Scripted, lambda: Scripted([-2])])
    model = small_sac(gym.wrappers.vector.RecordEpisodeStatistics(vector)).learn(64)
    assert_holds_all_steps(model, vector.envs)
    assert model.replay_buffer.size() < 64


def test_short_calls_equal_one_and_each_of_them_trains():
    looped, whole, restarted = (small_sac(Scripted(), gradient_steps="auto") for _ in range(3))
    for _ in range(6):
        looped.learn(8, reset_num_timesteps=False)
        restarted.learn(8)
    assert torch.equal(weights(looped), weights(whole.learn(48)))
    assert whole._n_updates == restarted._n_updates == 4 * 4


def test_auto_takes_half_as_many_updates_from_an_age_of_20000():
    model, counts = small_sac(Scripted(), gradient_steps="auto"), []
    model.age, model.train, model._steps_to_start = 19_984, lambda n_updates, _: counts.append(n_updates), lambda: 1
    model.learn(32)
    assert counts == [4, 4, 2, 2]


@pytest.mark.parametrize("n_envs", [3, 256])
def test_the_statistics_take_in_each_step_once(n_envs):
    model = small_sac(scripted_envs([(9, -3, 1)] * n_envs), train_freq=1, gradient_steps=0, buffer_size=20_000).learn(1024)
    model._replay_statistics.take_in_new_rows(model.policy, model._scaler().apply)
    rewards, moments = [step[3] for env in model.env.envs for step in env.log], model.policy.reward_moments
    assert moments.count == len(rewards) and moments.mean.item() == pytest.approx(np.mean(rewards), abs=1e-6)


@pytest.mark.parametrize(("train_freq", "gradient_steps", "n_updates"), [(1, -1, 21), ((1, "episode"), 3, 9), (10, 2, 6)])
def test_train_freq_and_gradient_steps_are_sb3s(train_freq, gradient_steps, n_updates):
    model = small_sac(Scripted([10]), train_freq=train_freq, gradient_steps=gradient_steps).learn(40)
    assert model._n_updates == n_updates and isinstance(model, OffPolicyAlgorithm)
    assert reloaded(model, Scripted([10]))._train_freq() == model._train_freq()


@pytest.mark.parametrize(("learning_starts", "n_updates"), [(56, 4), (1000, 2)])
def test_learning_starts_when_the_buffer_holds_enough_or_is_full(learning_starts, n_updates):
    assert small_sac(Scripted([8]), buffer_size=70, learning_starts=learning_starts).learn(80)._n_updates == n_updates


class Flag(gym.Env):
    """Its second entry is raised only at step 150. The first lies near 1,000, and the reward counts the steps."""

    observation_space, action_space = spaces.Box(0, 2000, (2,), np.int64), spaces.Discrete(2)

    def __init__(self, length=1000):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.array([1000, 0]), {}

    def step(self, action):
        self.time += 1
        obs = np.array([self.np_random.integers(990, 1011), self.time == 150])
        return obs, float(self.time), self.time == self.length, False, {}


@pytest.mark.parametrize("train_freq", [8, 10])
def test_what_vec_normalize_clips_is_stored_in_full(train_freq):
    model = small_sac(VecNormalize(DummyVecEnv([Flag]), clip_obs=2), learning_starts=1000, train_freq=train_freq).learn(160)
    assert np.flatnonzero(model.replay_buffer.experience.observations[""][:, 1] == 1).tolist() == [150]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_evaluation_in_the_training_environment_changes_no_stored_reward():
    env = VecNormalize(DummyVecEnv([lambda: Flag(20)]))
    model = small_sac(env).learn(8, EvalCallback(env, eval_freq=5, n_eval_episodes=1, verbose=0))
    assert sorted(stored_steps(model)) == [1, 2, 3, 4, 5]


def test_a_fresh_vec_normalize_takes_in_a_loaded_buffer(tmp_path):
    small_sac(Flag(), learning_starts=1000).learn(96).save_replay_buffer(tmp_path / "buffer")
    model = small_sac(VecNormalize(DummyVecEnv([Flag])))
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.env.obs_rms.mean[0] == pytest.approx(1000, abs=3)
    assert abs(model.policy.observation_adapter.running_moments()[""].mean[0]) < 0.1


def test_a_buffer_is_scaled_as_in_training_also_before_the_environment_is_wrapped(tmp_path):
    model = small_sac(VecNormalize(DummyVecEnv([Flag]))).learn(96)
    model.save_replay_buffer(tmp_path / "buffer")
    bare, without_env = reloaded(model, Flag()), reloaded(model)
    for loaded in bare, without_env:
        loaded.load_replay_buffer(tmp_path / "buffer")
    torch.testing.assert_close(bare.policy.state_dict(), without_env.policy.state_dict())


@pytest.mark.parametrize(("bound", "scale"), [(50, "log"), (100, True)])
def test_a_buffer_whose_actions_would_mean_others_is_refused(tmp_path, bound, scale):
    small_sac(Scripted(action_space=spaces.Box(-100, 100, (2,)))).learn(8).save_replay_buffer(tmp_path / "buffer")
    other = small_sac(Scripted(action_space=spaces.Box(-bound, bound, (2,))), {"scale_actions": scale})
    with pytest.raises(ValueError, match="other bounds"):
        other.load_replay_buffer(tmp_path / "buffer")


@pytest.mark.parametrize("space", [spaces.Discrete(5, start=-1), spaces.Discrete(3)])
def test_a_buffer_whose_options_would_mean_others_is_refused(tmp_path, space):
    small_sac(Scripted(action_space=spaces.Discrete(3, start=-1))).learn(8).save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="other bounds or options"):
        small_sac(Scripted(action_space=space)).load_replay_buffer(tmp_path / "buffer")


def test_loading_its_buffer_leaves_a_trained_agent_as_it_is(tmp_path):
    model = small_sac(Scripted([20], observation_space=RAW)).learn(40)
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = reloaded(model)
    loaded.load_replay_buffer(tmp_path / "buffer")
    torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), atol=0, rtol=0)


def test_the_clock_is_right_in_a_loaded_buffer_that_has_lost_the_episodes_start(tmp_path):
    model = small_sac(Flag(), {"clock": True}, buffer_size=200, gradient_steps=0).learn(400)
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    batch = batch_of(model)
    last_rewards = batch.rewards[~batch.goes_on]  # `Flag` pays the time after the step.
    counter_and_clock = [part[0] for part in model.policy.final_state(batch.sequences) if part.dtype == torch.int64]
    assert len(counter_and_clock) == 2
    assert all(times.tolist() == (last_rewards + 1).tolist() for times in counter_and_clock)


def test_a_buffer_that_was_pickled_with_the_model_comes_back_with_allow_code():
    small_sac(Scripted()).learn(24).save(file := io.BytesIO(), include=["replay_buffer"])
    assert RecurrentSAC.load(file, Scripted(), allow_code=True).learn(8).replay_buffer.size() == 32


def test_late_steps_are_learnt_from_with_sequences_longer_than_a_batch():
    model, rewards = small_sac(Flag(24), sequence_length=64, gradient_steps=30, learning_starts=48), []
    model.update = lambda batch: rewards.extend(batch.rewards.tolist())
    model.learn(48)
    assert set(rewards) == set(range(1, 25))


@pytest.mark.parametrize(("dtype", "value"), [(np.int64, 0.5), (np.uint8, 300), (np.uint8, -1), (np.float32, 1e39)])
def test_recorded_values_that_the_buffer_would_change_are_refused(dtype, value):
    episode = {"observations": np.array([[0, 0], [1, value]]), "actions": [0], "rewards": [1], "terminations": False}
    with pytest.raises(ValueError, match=f"At step 1, `observations` has .* {dtype.__name__} cannot hold"):
        small_sac(Scripted(observation_space=spaces.Box(0, 255, (2,), dtype))).add_episodes([episode])


@pytest.mark.parametrize("field", ["observations", "actions"])
def test_recorded_numbers_beyond_float32_are_refused_for_cloning_too(field):
    env = Scripted(action_space=spaces.Box(-np.inf, np.inf, (3,)))
    episode = {"observations": np.zeros((2, 3)), "actions": np.zeros((2, 3)), "rewards": [0, 0], "terminations": True}
    episode[field][1, 0] = 1e39
    for take in small_sac(env).add_episodes, RecurrentPPO("MlpLstmPolicy", env).pretrain:
        with pytest.raises(ValueError, match=f"At step 1, `{field}` has .* float32 cannot hold"):
            take([episode])


def test_a_saved_buffer_serves_another_network_and_number_of_environments(tmp_path):
    model = small_sac(scripted_envs(LONG_SCRIPTS)).learn(200, CheckpointCallback(72, tmp_path, save_replay_buffer=True))
    model.save_replay_buffer(tmp_path / "buffer")
    other = small_sac(Scripted(), {"memory": "transformer"})
    other.load_replay_buffer(next(tmp_path.glob("*replay_buffer*")))
    other.load_replay_buffer(tmp_path / "buffer")
    other.env.envs = model.env.envs
    assert_holds_all_steps(other, model.env.envs)
    assert_replays(other)


def test_a_loaded_model_without_its_buffer_says_so_and_first_collects_anew():
    model = small_sac(Scripted()).learn(24)
    model.age = 400
    model = reloaded(model, Scripted())
    before = weights(model)
    with pytest.warns(UserWarning, match="load_replay_buffer"):
        assert torch.equal(weights(model.learn(96)), before)
    with pytest.warns(UserWarning, match="few steps or none"):
        assert not torch.equal(weights(model.learn(48)), before)


def recorded(env):
    starts = [index for index, step in enumerate(env.log) if step[1]]
    for steps in (env.log[first:end] for first, end in zip(starts, [*starts[1:], None], strict=True)):
        obs, _, actions, rewards, following, terminations, truncations = map(np.array, zip(*steps, strict=True))
        yield {
            "observations": np.vstack([obs, following[-1:]]),
            "actions": actions,
            "rewards": rewards,
            "terminations": terminations,
            "truncations": truncations,
        }


def test_recorded_episodes_are_replayed_like_its_own():
    teacher = small_sac(scripted_envs(LONG_SCRIPTS)).learn(200)
    model = small_sac(teacher.env)
    model.add_episodes(episode for env in teacher.env.envs for episode in recorded(env))
    assert_holds_all_steps(model, teacher.env.envs)
    assert_replays(model)
    model.train(2, 16)
    assert model.learn(1)._n_updates == 3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rewards": None}, "must give its `rewards`"),
        ({"rewards": [1, np.nan]}, "2 finite numbers"),
        ({"rewards": [1, 1e39]}, "float32 cannot hold"),
        ({"terminations": "False"}, "only True and False"),
        ({"terminations": np.nan}, "only True and False"),
        ({"terminations": [True, False]}, "only the last"),
        ({"observations": np.zeros((2, 3))}, "did not terminate"),
    ],
)
def test_a_faulty_recording_is_named_and_nothing_is_added(change, words):
    model = small_sac()
    episode = {"observations": np.zeros((3, 3)), "actions": [0, 1], "rewards": [1, 2], "terminations": False}
    with pytest.raises((TypeError, ValueError), match=f"Episode 1: .*{words}"):
        model.add_episodes([episode, episode | change])
    assert model.replay_buffer.size() == 0


def test_the_default_size_fits_the_machine_and_a_larger_one_is_refused(monkeypatch):
    for module in "algorithms.off_policy", "capacity":
        monkeypatch.setattr(f"sb3_recurrent.{module}.host_capacity", lambda: 2**28)
    env = Scripted(observation_space=OBSERVATION_SPACES["image"])
    images = small_sac(env, buffer_size="auto").replay_buffer.experience.observations[""]
    assert 0.2 < images.nbytes / 2**28 < 0.25
    with pytest.raises(ValueError, match="Lower `buffer_size`"):
        small_sac(env, buffer_size=100_000)


def test_the_default_size_grows_for_a_buffer_from_a_machine_with_more_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_recurrent.algorithms.off_policy.host_capacity", lambda: 100_000)
    model = small_sac(Scripted(), buffer_size="auto", gradient_steps=0).learn(800)
    assert model.replay_buffer.full
    model.save_replay_buffer(tmp_path / "buffer")
    monkeypatch.setattr("sb3_recurrent.algorithms.off_policy.host_capacity", lambda: 80_000)
    loaded = reloaded(model)
    loaded.load_replay_buffer(tmp_path / "buffer.pkl")  # SB3's name for it.
    assert loaded.replay_buffer.size() == model.replay_buffer.size()


def test_action_noise_is_refused():
    model = small_sac()
    model.action_noise = NormalActionNoise(np.zeros(1), np.ones(1))
    with pytest.raises(ValueError, match="no `action_noise`"):
        model.learn(1)


def test_a_model_plays_on_a_machine_that_is_too_small_for_its_buffer(monkeypatch):
    env = Scripted(observation_space=OBSERVATION_SPACES["image"])
    model = small_sac(env, buffer_size=100_000)
    monkeypatch.setattr("sb3_recurrent.capacity.host_capacity", lambda: 2**28)
    loaded, obs = reloaded(model, env), env.reset()[0]
    assert loaded.predict(obs, deterministic=True)[0] == model.predict(obs, deterministic=True)[0]
    with pytest.raises(ValueError, match="Lower `buffer_size`"):
        loaded.learn(1)


def test_torchrun_is_refused(monkeypatch):
    monkeypatch.setattr("sb3_recurrent.algorithms.off_policy.connection", SimpleNamespace(size=2))
    with pytest.raises(ValueError, match="without `torchrun`"):
        small_sac()


def test_a_rare_huge_reward_stays_in_the_buffer_and_out_of_the_values():
    env = gym.wrappers.TransformReward(Scripted([10]), lambda reward: 1e6 if len(env.unwrapped.log) == 7 else reward)
    with pytest.warns(UserWarning, match="times the usual"):
        model = small_sac(env, learning_starts=200, batch_size=128, gradient_steps=4).learn(240)
    assert model.policy.value_scale.std < 3 and model.replay_buffer.experience.rewards.max() == 1e6


@pytest.mark.parametrize("actions", [ORDERS, spaces.Discrete(3, start=1), ACTION_SPACES["multi_discrete"]], ids=repr)
def test_the_compiled_step_samples_what_torch_does(actions, monkeypatch):
    def moves():
        model = small_sac(scripted_envs(action_space=actions), learning_starts=1000)
        for weight in model.policy.action_net.parameters():
            torch.nn.init.uniform_(weight, -0.5, 0.5)
        seen, names = [], ("sampled", "clipped_actions", "log_probs")
        model.learn(24, EachStep(lambda callback: seen.append([callback.locals[name] for name in names])))
        return seen

    monkeypatch.delattr(Actions, "choose")  # The way through torch's distributions.
    compiled = moves()
    monkeypatch.setattr(acting, "fastest_step", lambda *_: None)
    torch.testing.assert_close(compiled, moves(), atol=1e-4, rtol=1e-4)


# The family.


def test_agent_trace_probe_and_a_policy_file_act_as_predict_does(tmp_path):
    model = small_sac(scripted_envs(action_space=ORDERS), learning_rate=0.05).learn(120)
    model.policy.save(tmp_path / "policy")
    record = trace(model, Scripted([6], action_space=ORDERS))
    for player in model, RecurrentSACPolicy.load(tmp_path / "policy", "cpu"):
        agent = Agent(player)
        np.testing.assert_allclose([agent.act(obs) for obs in record.observations], record.actions, rtol=1e-4)
    assert record.actions.std(0).min() > 0
    assert set(probe_memory(model, Scripted([3], action_space=ORDERS), [1], n_episodes=2).returns) == {0, 1}


def test_an_exported_file_acts_as_predict_does(tmp_path):
    model = small_sac(scripted_envs(observation_space=RAW, action_space=ORDERS), learning_rate=0.05).learn(120)
    export_onnx(model, tmp_path / "agent.onnx")
    exported, agent = OnnxAgent(str(tmp_path / "agent.onnx")), Agent(model)
    for obs in np.random.default_rng(0).uniform(RAW.low, RAW.high, (40, 3)).astype(np.float32):  # Past the longest episode.
        np.testing.assert_allclose(exported.act(obs[None], False)[0], agent.act(obs), rtol=1e-3)


def test_a_copy_and_a_file_with_its_buffer_go_on_learning(tmp_path):
    model = small_sac(Scripted(), learning_rate=DecaySchedule(0.01, halved_at=40)).learn(40)
    model.save_replay_buffer(tmp_path / "buffer")
    twin, loaded = copy.deepcopy(model), reloaded(model, Scripted())
    loaded.load_replay_buffer(tmp_path / "buffer")
    for each in model, twin, loaded:
        each.learn(40, reset_num_timesteps=False)
        assert [group["lr"] for group in each.policy.optimizer.param_groups] == pytest.approx([0.01 / 3])
        assert each._n_updates == 3 + 5
    assert torch.equal(weights(model), weights(twin))


def test_rewards_that_never_vary_are_pointed_out():
    env = gym.wrappers.TransformReward(Scripted([10]), lambda reward: 0.0)
    with pytest.warns(TrainingWarning, match="Rewards have not varied"):
        small_sac(DummyVecEnv([lambda: env]), train_freq=2600, buffer_size=6000).learn(5200)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"policy_kwargs": {"critic_memory": "separate"}}, "Unknown `policy_kwargs` key"),
        ({"n_critics": 3}, "inside `policy_kwargs`"),
        ({"train_freq": (1, "rollout")}, "'step', 'episode'"),
        ({"tau": 2}, "between 0 and 1"),
        ({"buffer_size": 100}, "at least 192"),
        ({"buffer_size": 300, "sequence_length": 128, "batch_size": 128}, "at least 768"),
        ({"policy": "LstmPolicy"}, "must be one of"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        small_sac(**settings).learn(1)


class Agree(gym.Env):
    """Both columns must name the side of the observation. One right column alone costs more than none."""

    observation_space, action_space = spaces.Discrete(2), spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.side, {}

    def step(self, action):
        return 0, [0.0, -0.1, 1.0][int((action == self.side).sum())], True, False, {}


def score_after(env, n_steps, seed, **options):
    options = {"net_arch": [32], "memory_kwargs": {"hidden_size": 16}} | options
    model = RecurrentSAC.auto(env, seed=seed, learning_starts=200, batch_size=64, learning_rate=3e-3, policy_kwargs=options)
    return evaluate_policy(model.learn(n_steps), model.env, 100)[0]


def test_it_learns_columns_that_only_pay_together():
    assert score_after(Agree, 800, seed=0) == 1


class Aim(Agree):
    """The action must be 50 on one side, and 150 on the other. The middle earns -1."""

    action_space = spaces.Box(0, 200, (1,))

    def step(self, action):
        return 0, -abs(action[0] - [50, 150][self.side]) / 50, True, False, {}


def test_it_learns_a_continuous_action():
    assert score_after(Aim, 800, seed=0) > -0.4


@pytest.mark.parametrize(("n_actions", "unit"), [(6, 1e-4), (80, 1)])
def test_the_values_scale_is_that_of_the_rewards(n_actions, unit):
    rng, actions = np.random.default_rng(0), spaces.Box(-1, 1, (n_actions,))
    env = gym.wrappers.TransformReward(Scripted([100], action_space=actions), lambda _: unit * rng.normal())
    model = small_sac(env, gamma=0.5, gradient_steps=4).learn(96)
    assert 0.5 < model.policy.value_scale.std / unit < 2  # A return's deviation is 1 / sqrt(1 - 0.25) units.


def test_a_column_is_judged_by_its_mean_value_over_the_others():
    """The first column's option 1 gains 1 beside four of the second's options, and loses 20 beside the fifth."""
    values = small_sac(Scripted(action_space=spaces.MultiDiscrete([2, 5]))).policy.action_values
    logits, latent = torch.zeros(7, requires_grad=True), torch.zeros(20_000, 1)

    def critics(inputs):
        return [torch.nn.functional.pad(1 - 21 * inputs[:, -1:], (1, 5))]

    torch.manual_seed(0)
    distribution = values._actions.distribution(logits.expand(20_000, 7), None, None)
    values.of_policy(critics, latent, distribution).values.mean().backward()
    assert logits.grad[1].item() == pytest.approx(0.25 * (0.8 - 0.2 * 20), rel=0.1)  # p (1 - p) times the mean gain.


def test_it_learns_to_remember_and_fails_without_a_memory():
    assert score_after(lambda: CueRecall(3), 1100, seed=0) > 0.95
    assert score_after(lambda: CueRecall(3), 1100, seed=0, memory="none") < 0.7
