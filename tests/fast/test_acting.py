"""Collection on arrays, against the policy's own methods."""

import copy
import inspect
import math
import threading
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch import nn

from sb3_recurrent import RecurrentPPO, RecurrentRolloutBuffer, RNNStates
from sb3_recurrent.fast.act import FastActing
from sb3_recurrent.fast.network import ArrayMemory
from sb3_recurrent.kernels import load_compiled
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.policies import Categorical, Gaussian, Joint
from tests.fast.networks import (
    LIKE_AUTO,
    MODULE_CHANGES,
    WEIGHT_CHANGES,
    WITH_HISTORY,
    like_auto,
    outcome,
    single_changes,
    unsettled_model,
)
from tests.precision import assert_as_accurate, doubled, float64_policy, tensors_in
from tests.scripted import (
    ACTION_SPACES,
    CRITIC_MODES,
    OBSERVATION_SPACES,
    EachStep,
    assert_replays,
    collected,
    scripted_envs,
    small_model,
)

NO_STARTS = np.zeros(3, bool)


def noise_of(policy, n_envs, seed=0):
    return policy.draw_noise(n_envs, torch.Generator().manual_seed(seed))


def fast_step(acting, obs, starts, states, noise):
    move = acting.move(obs.numpy(), starts, states, None, noise)
    return move and (move.sampled, move.values, move.log_probs, move.lstm_states)


@torch.no_grad()
def plain_step(policy, obs, starts, states, noise):
    return policy.act(obs, policy.reset_states(states, starts, policy.initial_states(len(obs))), None, noise)


@torch.no_grad()
def exact_step(exact, obs, starts, states, noise, plain_actions):
    """What `act` gives in float64 for float32's random numbers. A draw in float64 would give others."""
    states = exact.reset_states(RNNStates(*map(doubled, states)), starts, exact.initial_states(len(obs)))
    distribution, _ = exact.step_actor(obs, states.pi)
    if exact.use_sde:
        actions = distribution.sample(noise._replace(exploration=noise.exploration.double()))
    elif isinstance(exact.action_space, spaces.Box):
        actions = distribution.mean + distribution.log_std.exp() * torch.randn(plain_actions.shape, generator=noise.generator)
    else:
        (actions,) = doubled([plain_actions])
    _, values, _, states = exact.act(obs, states, None, noise_of(exact, len(obs)))
    return actions, values, distribution.log_prob(actions), list(map(doubled, exact.remember_in_both(states, actions)))


def assert_acts_alike(model, n_envs, n_steps=12):
    """Compare only after the last step, so that a step which changed an earlier state would show."""
    policy, acting, exact = model.policy, FastActing(model.policy, n_envs), float64_policy(model.policy)
    states, steps = policy.initial_states(n_envs), []
    for seed in range(n_steps):
        obs, starts = torch.randn(n_envs, 3), (np.arange(n_envs) % 2 == 0) & (seed in (3, 4, 41))
        noises = [noise_of(policy, n_envs, seed) for _ in range(3)]
        fast, plain = (
            fast_step(acting, obs, starts, states, noises[0]),
            plain_step(policy, obs, starts, acting.cleared(states), noises[1]),
        )
        steps.append((fast, plain, exact_step(exact, obs, starts, acting.cleared(states), noises[2], plain.actions)))
        states = fast[-1]
    steps = [((*fast[:-1], acting.cleared(fast[-1])), *others) for fast, *others in steps]
    # All steps are judged together, since in a single one torch's error may be tiny by luck.
    paths = zip(*steps, strict=True)
    assert_as_accurate(*([torch.stack(parts) for parts in zip(*map(tensors_in, path), strict=True)] for path in paths))


@pytest.mark.parametrize("n_envs", [1, 37])
@pytest.mark.parametrize(("actions", "use_sde"), [*((name, False) for name in ACTION_SPACES), ("box", True)])
def test_it_samples_what_torch_does(actions, use_sde, n_envs):
    options = {"memory_kwargs": {"hidden_size": 35, "n_layers": 2}, "net_arch": {"pi": [33, 5], "vf": []}}
    assert_acts_alike(unsettled_model(options, actions, use_sde=use_sde), n_envs)


@pytest.mark.parametrize("critic", CRITIC_MODES)
@pytest.mark.parametrize("memory", MEMORY_KINDS)
def test_every_memory(memory, critic):
    assert_acts_alike(unsettled_model(memory=memory, critic=critic, normalize_value=True), 5, n_steps=8)


@pytest.mark.parametrize("critic", ["shared", "separate"])
@pytest.mark.parametrize("actions", ["multi_discrete", "box_grid"])
def test_autos_network(actions, critic):
    assert_acts_alike(unsettled_model(LIKE_AUTO | {"action_momentum": 0.9, "critic_memory": critic}, actions), 4)


@pytest.mark.parametrize(("actions", "critic"), [("discrete", "separate"), ("multi_discrete", "none")])
def test_each_actions_history(actions, critic):
    assert_acts_alike(unsettled_model(WITH_HISTORY | {"critic_memory": critic}, actions), 4)


@pytest.mark.parametrize(
    ("hidden_size", "n_heads", "n_layers", "window", "n_envs"),
    [(64, 4, 1, 32, 5), (12, 3, 2, 6, 1), (40, 2, 2, 19, 3), (32, 1, 1, 1, 4), (5, 1, 1, 100, 2)],
)
def test_transformers_of_any_size(hidden_size, n_heads, n_layers, window, n_envs):
    sizes = {"hidden_size": hidden_size, "n_heads": n_heads, "n_layers": n_layers, "window": window}
    assert_acts_alike(unsettled_model({"memory_kwargs": sizes}, memory="transformer", critic="shared"), n_envs, n_steps=45)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_the_cache_is_copied_neither_at_a_step_nor_at_a_reset(n_envs):
    policy = unsettled_model(memory="transformer", critic="shared").policy
    acting, states, addresses = FastActing(policy, n_envs), policy.initial_states(n_envs), []
    for time in range(10):
        states = fast_step(acting, torch.randn(n_envs, 3), np.arange(n_envs) == time % 4, states, noise_of(policy, n_envs))[-1]
        acting.values(np.zeros((2, 3)), policy.initial_states(2).vf)  # As at a time limit.
        addresses.append(states.pi[0].data_ptr())
    assert set(np.diff(addresses)) == {states.pi[0][0, 0, 0].nbytes}


def test_two_steps_from_one_state_keep_apart():
    policy, obs = unsettled_model(memory="transformer").policy, torch.randn(3, 3, 3)
    acting = FastActing(policy, 3)
    states = fast_step(acting, obs[0], NO_STARTS, policy.initial_states(3), noise_of(policy, 3))[-1]
    for x, fast in [(x, fast_step(acting, x, NO_STARTS, states, noise_of(policy, 3))) for x in obs[1:]]:
        torch.testing.assert_close(fast, plain_step(policy, x, NO_STARTS, states, noise_of(policy, 3)))


@pytest.mark.filterwarnings("error")
def test_nan_stays_in_its_own_environment_and_episode():
    policy, obs = like_auto().policy, torch.ones(3, 3)
    acting, states, spoilt = FastActing(policy, 3), policy.initial_states(3), []
    for x, starts in (obs * torch.tensor([[1], [torch.nan], [1]]), NO_STARTS), (obs, NO_STARTS), (obs, ~NO_STARTS):
        _, values, _, states = fast_step(acting, x, starts, states, noise_of(policy, 3))
        spoilt.append(values.isnan().flatten().tolist())
    assert spoilt == [[False, True, False], [False, True, False], [False] * 3]


@pytest.mark.parametrize(("n_filled", "nearest"), [(-5, 0), (1000, 4), (2**63 - 1, 4)])
def test_a_count_out_of_range_is_taken_as_the_nearest(n_filled, nearest):
    policy, obs, cache = (
        unsettled_model(memory="transformer", critic="shared").policy,
        torch.ones(3, 3),
        torch.randn(1, 3, 4, 16),
    )
    given, sound = (RNNStates(*[(cache, torch.full((1, 3), count))] * 2) for count in (n_filled, nearest))
    fast = fast_step(FastActing(policy, 3), obs, NO_STARTS, given, noise_of(policy, 3))
    torch.testing.assert_close(fast, plain_step(policy, obs, NO_STARTS, sound, noise_of(policy, 3)))


@pytest.mark.parametrize("change", [lambda part: part[:, :2], lambda part: part[..., :1], torch.Tensor.bfloat16, np.asarray])
def test_a_state_that_does_not_fit_is_left_to_torch(change):
    policy = like_auto().policy
    acting, state = FastActing(policy, 3), policy.initial_states(3).pi
    for index, part in enumerate(state):
        odd = (*state[:index], change(part), *state[index + 1 :])
        assert fast_step(acting, torch.ones(3, 3), NO_STARTS, RNNStates(odd, odd), noise_of(policy, 3)) is None


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        *((like_auto, kind) for kind in WEIGHT_CHANGES | MODULE_CHANGES),
        (unsettled_model, "shorter"),
        (unsettled_model, "hook"),
    ],
)
def test_any_change_between_two_steps_has_the_outcome_that_it_has_in_torch(build, kind):
    original, obs = build().policy, torch.randn(3, 3)
    states = plain_step(original, -obs, NO_STARTS, original.initial_states(3), noise_of(original, 3)).states
    for name, change in single_changes(original, kind):
        policy = copy.deepcopy(original)
        acting = FastActing(policy, 3)
        change(policy)
        fast = outcome(lambda: fast_step(acting, obs, NO_STARTS, states, noise_of(original, 3)))  # noqa: B023
        plain = outcome(lambda: plain_step(policy, obs, NO_STARTS, states, noise_of(original, 3)))  # noqa: B023
        assert fast is not None or kind != "in place"
        if isinstance(fast, type) or isinstance(plain, type):
            is_refused = kind == "broadcast" and fast is ValueError  # A kernel names the shape that torch would stretch.
            assert (isinstance(plain, type) or is_refused) and (fast is None or isinstance(fast, type)), name
        elif fast is not None:
            torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4, msg=name)


def test_a_hook_on_all_modules_is_left_to_torch_while_it_lasts():
    policy = like_auto().policy
    acting, arguments = FastActing(policy, 3), (torch.ones(3, 3), NO_STARTS, policy.initial_states(3), noise_of(policy, 3))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert fast_step(acting, *arguments) is None
    assert fast_step(acting, *arguments)


def everything_collected(build, at_each_step):
    """Callbacks' locals, the buffer and the last states, after two rollouts."""
    model, seen = build(), []
    names = ["obs_tensor", "episode_starts", "actions", "clipped_actions", "values", "log_probs", "sampled"]

    def note(callback):
        seen.append({name: callback.locals[name] for name in names})
        at_each_step(callback)

    model.update = lambda: None
    buffer = model.learn(72, EachStep(note)).rollout_buffer
    return seen, buffer.returns, buffer._states.records, model._last_lstm_states


def assert_collects_alike(build, monkeypatch, at_each_step=id, may_fall_back=False):
    with monkeypatch.context() as patch:
        if not may_fall_back:
            patch.setattr("sb3_recurrent.training.acting.as_tensors", lambda *_: pytest.fail("took torch's path"))
        fast = everything_collected(build, at_each_step)
    monkeypatch.setattr(FastActing, "_current_network", lambda _: None)
    torch.testing.assert_close(fast, everything_collected(build, at_each_step), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("name", [*OBSERVATION_SPACES, "scalar", "small_image", "flat_dict"])
def test_rollouts_of_every_kind_of_observation(name, normalize, monkeypatch):
    others = {"scalar": spaces.Box(-1, 1, ()), "small_image": spaces.Box(0, 255, (3, 4, 4), np.uint8)}
    others["flat_dict"] = spaces.Dict({key: OBSERVATION_SPACES[key] for key in ("float64", "discrete", "multi_binary")})
    options, space = {"normalize_observations": normalize}, (OBSERVATION_SPACES | others)[name]
    assert_collects_alike(lambda: unsettled_model(options, observation_space=space), monkeypatch)


@pytest.mark.parametrize("space", [*ACTION_SPACES.values(), spaces.Box(0, 9, (2,), np.int32)])
def test_rollouts_of_every_kind_of_action(space, monkeypatch):
    assert_collects_alike(lambda: like_auto(space), monkeypatch)


@pytest.mark.skipif("dtype" not in inspect.signature(spaces.Discrete).parameters, reason="This Discrete is always int64")
def test_rollouts_of_discrete_actions_in_a_narrow_dtype(monkeypatch):
    assert_collects_alike(lambda: like_auto(spaces.Discrete(3, dtype=np.int8)), monkeypatch)


@pytest.mark.parametrize("options", [{}, {"squash_output": True}, {"use_expln": True}, {"full_std": False}])
def test_rollouts_under_gsde(options, monkeypatch):
    assert_collects_alike(
        lambda: unsettled_model(options | {"log_std_init": -2}, "box", use_sde=True, sde_sample_freq=5), monkeypatch
    )


@pytest.mark.parametrize("actions", ["multi_discrete", "box"])
def test_a_callback_may_edit_the_states_and_hook_the_policy_for_a_while(actions, monkeypatch):
    def meddle(callback):
        if callback.n_calls == 2:
            for part in callback.locals["lstm_states"].pi:
                part[:, 1] = 0
        elif callback.n_calls == 3:
            callback.locals["lstm_states"].pi[0].data = torch.ones(1, 3, 6)
        elif callback.n_calls == 7:
            callback.hook = callback.model.policy.value_net.register_forward_hook(lambda _, __, values: values + 1)
        elif callback.n_calls == 10:
            callback.hook.remove()

    assert_collects_alike(lambda: like_auto(actions), monkeypatch, meddle, may_fall_back=True)


UNWATCHED = {
    "lstm": lambda env: small_model(env()),
    "auto": lambda env: small_model(env(action_space=ACTION_SPACES["multi_discrete"]), policy_kwargs=LIKE_AUTO),
    "gaussian": lambda env: small_model(env(action_space=ACTION_SPACES["box_grid"]), memory="transformer"),
    "gsde": lambda env: small_model(env(action_space=ACTION_SPACES["box"]), use_sde=True, sde_sample_freq=1),
}


@pytest.mark.parametrize("n_envs", [3, 5])
@pytest.mark.parametrize("name", UNWATCHED)
def test_a_rollout_is_the_same_bit_for_bit_with_a_callback_and_without(name, n_envs):
    def rollout(callback):
        model = UNWATCHED[name](partial(scripted_envs, [(5, -3, 1, 9), (-2, 30), (1, 1, -4), (-2, 7), (-2, 3)][:n_envs]))
        model.n_steps, model.update = 40, lambda: None
        buffer = model.learn(80 * n_envs, callback).rollout_buffer
        assert isinstance(buffer._states.first[0][0], torch.Tensor)
        return buffer.actions, buffer.log_probs, buffer.returns, buffer._states.records, model._last_lstm_states

    expected = rollout(EachStep(id))
    torch.testing.assert_close(rollout(None), expected, atol=0, rtol=0)


@pytest.mark.parametrize("memory", ["lstm", "transformer"])
def test_a_critic_on_a_second_thread_gives_the_same_rollout(memory, set_threads, monkeypatch):
    def rollout():
        model = small_model(memory=memory)
        model.update = lambda: None
        buffer = model.learn(1).rollout_buffer
        return buffer.actions, buffer.values, buffer.returns, buffer._states.records

    expected, threads, step = rollout(), set(), ArrayMemory.step
    set_threads(2)
    monkeypatch.setattr("sb3_recurrent.fast.act.WORK_WORTH_A_THREAD", 0)
    monkeypatch.setattr(ArrayMemory, "step", lambda *args: threads.add(threading.get_ident()) or step(*args))
    torch.testing.assert_close(rollout(), expected, atol=0, rtol=0)
    assert len(threads) == 1 + load_compiled("threads").can_borrow()


@pytest.mark.parametrize(("callback", "expected"), [(None, False), (lambda *_: True, True), (EachStep(id), True)])
def test_only_a_rollout_with_a_callback_is_watched(callback, expected):
    model, seen = small_model(), set()
    env = model.env.envs[0]
    env.step = lambda action, step=env.step: seen.add(model._collector.is_watched) or step(action)
    model.learn(1, callback)
    assert seen == {expected}


def test_a_buffer_of_the_users_gets_tensors():
    kinds = set()

    class Noting(RecurrentRolloutBuffer):
        def add(self, obs, action, reward, episode_start, value, log_prob, lstm_states):
            kinds.update(map(type, (value, log_prob, *lstm_states.pi)))
            super().add(obs, action, reward, episode_start, value, log_prob, lstm_states)

    collected(small_model(rollout_buffer_class=Noting), 1)
    assert kinds == {torch.Tensor}


def test_a_method_assigned_to_a_class_is_called(monkeypatch):
    policy, obs = like_auto().policy, torch.ones(3, 3)
    acting, states = FastActing(policy, 3), policy.initial_states(3)
    monkeypatch.setattr(MEMORY_KINDS["gru"], "cell", lambda self, x, state, weights: (x, (x + 1,)))
    fast = fast_step(acting, obs, NO_STARTS, states, noise_of(policy, 3))
    torch.testing.assert_close(fast, plain_step(policy, obs, NO_STARTS, states, noise_of(policy, 3)))


def test_a_custom_memory_takes_its_own_inference_step():
    calls = []

    class Counted(MEMORY_KINDS["gru"]):
        def inference_step(self):
            return lambda *arguments: calls.append(torch.is_grad_enabled()) or self.step(*arguments)

    assert_acts_alike(unsettled_model({"memory": [Counted, "lstm"], "critic_memory": "shared"}), 3, n_steps=5)
    assert calls == [False] * 5


def test_without_a_callback_weights_that_move_are_still_followed():
    model = unsettled_model()
    env, bias = model.env.envs[0], model.policy.value_net.bias

    def step(action, step=env.step):
        bias.data = bias.data + 100
        return step(action)

    env.step = step
    np.testing.assert_allclose(collected(model, 1).rollout_buffer.values[:, 0], 100 * np.arange(12), atol=5)


def test_a_subclass_may_read_the_locals_without_a_callback():
    class Reading(RecurrentPPO):
        def collect_rollouts(self, env, callback, *args, **kwargs):
            is_complete = super().collect_rollouts(env, callback, *args, **kwargs)
            self.last_values = callback.locals["values"]
            return is_complete

    model = collected(small_model(algorithm=Reading), 1)
    assert model.last_values.flatten().tolist() == model.rollout_buffer.values[-1].tolist()


def test_a_deviation_that_is_patched_into_gsdes_class(monkeypatch):
    monkeypatch.setattr(StateDependentNoiseDistribution, "get_std", lambda _, log_std: 3 * log_std.exp())
    assert_replays(small_model(scripted_envs(action_space=ACTION_SPACES["box"]), use_sde=True))


@pytest.mark.parametrize(("actions", "kind"), [("box", Gaussian), ("discrete", Categorical), ("multi_discrete", Joint)])
def test_a_density_that_is_patched_into_a_distributions_class(actions, kind, monkeypatch):
    model = collected(small_model(scripted_envs(action_space=ACTION_SPACES[actions])))
    monkeypatch.setattr(kind, "log_prob", lambda *arguments, log_prob=kind.log_prob: 3 * log_prob(*arguments))
    assert_replays(model)


def test_an_extractor_and_memories_of_another_width():
    model = small_model()
    policy = model.policy
    policy.features_extractor = policy.pi_features_extractor = policy.vf_features_extractor = nn.Linear(3, 5)
    policy.actor_memory, policy.critic_memory = MEMORY_KINDS["lstm"](5, 8), MEMORY_KINDS["lstm"](5, 8)
    policy.optimizer = torch.optim.Adam(policy.parameters())
    assert_replays(model)


def test_a_critics_extractor_that_does_not_state_its_width():
    model = small_model(policy_kwargs={"share_features_extractor": False})
    model.policy.vf_features_extractor = nn.Tanh()
    assert_replays(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_head_in_torchscript():
    model = small_model()
    model.policy.mlp_extractor.policy_net = torch.jit.script(model.policy.mlp_extractor.policy_net)
    assert_replays(model)
    obs = np.ones(3)
    torch.testing.assert_close(model.predict(obs, deterministic=True), model.policy.predict(obs, deterministic=True))


@pytest.mark.parametrize("in_place", [True, False])
def test_weights_that_a_callback_changes_count_from_the_next_step(in_place):
    def change(callback):
        bias = callback.model.policy.value_net.bias
        if callback.n_calls == 5:
            bias.data = bias.data.add_(100) if in_place else bias.data + 100

    values = small_model().learn(1, EachStep(change)).rollout_buffer.values
    np.testing.assert_array_equal(values[:, 0] > 50, np.arange(12) >= 5)


@pytest.mark.filterwarnings("ignore:The policy's optimizer does not hold")
def test_a_deviation_shared_by_all_actions():
    model = small_model(scripted_envs(action_space=spaces.Box(-1, 1, (8,))))
    model.policy.log_std = nn.Parameter(torch.full((1,), -3.0))
    assert_replays(model)
    assert model.rollout_buffer.actions.std() == pytest.approx(math.exp(-3), rel=0.2)


def test_a_callback_may_replace_the_deviation_and_the_memorys_weights():
    def change(callback):
        if callback.n_calls == 4:
            policy = callback.model.policy
            policy.log_std.data = torch.full((8,), -6.0)
            for weight in policy.lstm_critic.parameters():
                weight.data = torch.zeros_like(weight)

    buffer = small_model(scripted_envs([[1]], action_space=spaces.Box(-1, 1, (8,)))).learn(1, EachStep(change)).rollout_buffer
    assert buffer.actions[:4].std() > 0.5 > 0.02 > buffer.actions[4:].std()
    assert buffer.values[:4].all() and not buffer.values[4:].any()
