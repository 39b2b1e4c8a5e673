"""`RecurrentPPO.auto`, and the options that it switches on."""

import copy
import io
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_recurrent import (
    Agent,
    Memory,
    RecurrentA2C,
    RecurrentActorCriticPolicy,
    RecurrentPPO,
    RecurrentTRPO,
    probe_memory,
    trace,
)
from sb3_recurrent.algorithms.auto import auto_env
from sb3_recurrent.envs import CueRecall
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.memory.inputs import Clock
from sb3_recurrent.vec_env.seeding import pending_seed, seed_for_evaluation
from tests.scripted import (
    CRITIC_MODES,
    ORDERS,
    RAW,
    SMALL_AUTO,
    EachStep,
    Scripted,
    assert_replays_while_training,
    collected,
    epoch,
    scripted_envs,
    small_auto,
    small_model,
    weights,
)


def play(act, n_steps=7):
    space = copy.deepcopy(RAW)
    space.seed(0)
    return np.array([act(space.sample(), step % 5 == 0) for step in range(n_steps)])


def by_predict(model):
    state = None

    def act(obs, start):
        nonlocal state
        action, state = model.predict(obs, state, start, deterministic=True)
        return action

    return play(act)


@pytest.fixture(scope="module", params=[None, 8], ids=["narrow", "with an encoder"])
def trained(request):
    return small_auto(policy_kwargs={"predict_reward": True, "encoder_size": request.param}).learn(108)


# What it takes.


@pytest.mark.parametrize(
    ("env", "n_envs", "expected"),
    [
        ("CueRecall-v0", None, (16, 128)),
        (CueRecall, 2, (2, 1024)),
        (partial(CueRecall, delay=3), 64, (64, 128)),
        (CueRecall(), None, (1, 2048)),
        (scripted_envs(), 3, (3, 682)),
    ],
)
def test_every_form_of_env(env, n_envs, expected):
    model = RecurrentPPO.auto(env, n_envs)
    assert type(model) is RecurrentPPO and (model.n_envs, model.n_steps) == expected


@pytest.mark.parametrize(
    ("env", "options", "error", "message"),
    [
        (CueRecall(), {"n_envs": 4}, ValueError, "needs an id or a function"),
        (scripted_envs, {}, TypeError, "must make one environment"),
        (lambda: None, {}, TypeError, "returned `None`"),
        (lambda: 3, {}, TypeError, "must be a Gymnasium environment"),
        ([CueRecall, CueRecall], {}, TypeError, "Give one function"),
        ("MlpLstmPolicy", {"n_envs": CueRecall()}, TypeError, "Give the environment first"),
        (CueRecall, {"memory": "gru"}, TypeError, "Put it inside `policy_kwargs`"),
        ("Pendulum-v1", {"policy_kwargs": {"optimizer_kwargs": "x"}}, TypeError, "`optimizer_kwargs` must be a dict"),
        (CueRecall, {"policy_kwargs": {"clok": False}}, TypeError, "Did you mean `clock`"),
        (CueRecall, {"policy_kwargs": {"memory_kwargs": {"windw": 3}}}, TypeError, "Did you mean `window`"),
        (CueRecall, {"gae_lambda": "Auto"}, TypeError, "may also be 'auto'"),
        (CueRecall, {"policy_kwargs": {"action_momentum": 0.5, "previous_action": False}}, ValueError, "previous_action"),
    ],
)
def test_mistakes_are_explained(env, options, error, message):
    with pytest.raises(error, match=message):
        RecurrentPPO.auto(env, **options)


@pytest.mark.parametrize("options", [{"previous_action": False, "scale_actions": True}, {"scale_actions": False}])
@pytest.mark.parametrize("low", [-np.finfo(np.float32).max, 0])
def test_bounds_that_only_stand_for_infinity_are_refused_on_an_even_scale(low, options):
    with pytest.raises(ValueError, match="too wide to scale"):
        small_auto(action_space=spaces.Box(low, np.finfo(np.float32).max), policy_kwargs=options)


def test_copies_of_an_environment_with_an_unsupported_space_name_it():
    with pytest.raises(TypeError, match=r"MissionSpace.* not supported"):
        RecurrentPPO.auto("minigrid:MiniGrid-MemoryS9-v0")


def test_arguments_override_and_policy_kwargs_are_merged():
    model = RecurrentPPO.auto(CueRecall, 2, n_steps=1024, gamma=0.9, policy_kwargs={"memory_kwargs": {"window": 9}})
    gru, transformer, _ = model.policy.actor_memory.memories
    assert (model.n_steps, model.batch_size, model.gamma, model.n_epochs) == (1024, 1024, 0.9, 3)
    assert (gru.hidden_size, gru.time_scale, transformer.window) == (64, 1024, 9)


@pytest.mark.parametrize(
    ("env", "policy_kwargs", "n_sums", "n_maxima"),
    [
        ("CartPole-v1", {}, 32, 32),
        ("Pendulum-v1", {}, 0, 32),
        ("Pendulum-v1", {"memory_kwargs": {"n_sums": 5}}, 5, 32),
        ("Pendulum-v1", {"memory_kwargs": {"n_maxima": 0}}, 32, 0),
        ("Pendulum-v1", {"memory": ["gru", "sums"]}, 32, 32),
    ],
)
def test_continuous_actions_get_running_sums_only_on_request(env, policy_kwargs, n_sums, n_maxima):
    sums = RecurrentPPO.auto(env, 1, policy_kwargs=policy_kwargs).policy.actor_memory.memories[-1]
    assert (sums.n_sums, sums.output_size) == (n_sums, n_sums + n_maxima)


@pytest.mark.parametrize(
    ("policy_kwargs", "settings"),
    [
        ({"memory": "lstm", "lstm_hidden_size": 8, "enable_critic_lstm": False}, {}),
        ({"lstm_kwargs": {"bias": False}, "optimizer_kwargs": {"weight_decay": 0.1}}, {}),
        ({"critic_only_keys": ["secret"], "previous_action": False}, {}),
        ({"previous_action": "false", "share_features_extractor": "false"}, {}),
        ({"optimizer_class": torch.optim.Adam}, {"use_sde": True}),
    ],
)
def test_a_users_choice_displaces_those_that_cannot_go_with_it(policy_kwargs, settings):
    env = scripted_envs(observation_space=spaces.Dict(seen=RAW, secret=RAW), action_space=ORDERS)
    assert_replays_while_training(RecurrentPPO.auto(env, n_steps=6, seed=0, policy_kwargs=policy_kwargs, **settings))


@pytest.mark.parametrize(
    ("observation_space", "memory", "size"),
    [
        (spaces.Discrete(62), ["gru", "transformer"], None),  # With the action's two numbers, as wide as the memory.
        (spaces.Discrete(63), ["gru", "transformer"], 64),
        (spaces.Dict(a=spaces.Box(0, 1, (6, 10)), b=spaces.MultiBinary(3)), "transformer", 64),
        (spaces.Discrete(2), "gru", 64),
        (spaces.Discrete(2), "none", 64),
    ],
)
def test_the_encoder_is_left_out_only_for_a_narrow_input_to_a_transformer(observation_space, memory, size):
    env = scripted_envs(observation_space=observation_space, action_space=ORDERS)
    assert RecurrentPPO.auto(env, policy_kwargs={"memory": memory}).policy_kwargs["encoder_size"] == size


def test_a_policy_name_with_a_memory_of_its_own_keeps_it():
    (memory,) = RecurrentPPO.auto(CueRecall(), policy="MlpLnLstmPolicy").policy.actor_memory.memories
    assert type(memory) is MEMORY_KINDS["ln_lstm"]


@pytest.mark.parametrize(("learning_rate", "is_stopped"), [(1e-4, False), (1.0, True)])
def test_only_an_update_that_runs_away_is_stopped(learning_rate, is_stopped):
    assert (small_auto(learning_rate=learning_rate, n_epochs=5).learn(36)._n_updates < 5) == is_stopped


def test_a_single_rollout_trains():
    model = RecurrentPPO.auto(Scripted(), n_steps=16)
    before = model.policy.action_net.weight.clone()
    assert not torch.equal(model.learn(16).policy.action_net.weight, before)


def test_several_steps_at_once_without_their_actions_are_refused(trained):
    with pytest.raises(ValueError, match="step by step"):
        trained.policy.get_distribution(torch.zeros(4, 3), trained.policy.initial_states(1).pi, torch.zeros(4))


def test_an_update_that_leaves_out_the_reward_loss_is_pointed_out():
    model = small_auto(action_space=spaces.Discrete(3))
    model.update = lambda: None
    with pytest.warns(UserWarning, match="auxiliary_loss"):
        model.learn(1)


def test_the_settings_are_ordinary_arguments():
    model = RecurrentPPO.auto(CueRecall(), n_steps=16, seed=0)
    names = "learning_rate n_steps batch_size n_epochs ent_coef gae_lambda normalize_advantage normalize_value policy_kwargs"
    names += " gamma early_steps settle_after min_action_std target_kl average_weights bootstrap_time_limits"
    plain = RecurrentPPO("MlpLstmPolicy", CueRecall(), seed=0, **{name: getattr(model, name) for name in names.split()})
    assert torch.equal(weights(model.learn(48)), weights(plain.learn(48)))


@pytest.mark.parametrize("algorithm", [RecurrentPPO, RecurrentA2C, RecurrentTRPO])
def test_learn_takes_100000_steps_by_default(algorithm):
    assert small_model(algorithm=algorithm).learn(callback=EachStep(lambda _: False))._total_timesteps == 100_000


# The promises. tests/test_promises.py has those for every space.


def test_a_dict_with_an_image_too_small_for_convolutions_replays_and_predicts():
    space = spaces.Dict(view=spaces.Box(0, 255, (7, 7, 3), np.uint8), direction=spaces.Discrete(4))
    model = small_auto(space, spaces.Discrete(3), learning_rate=1e-3)
    assert_replays_while_training(model)
    assert model.predict(space.sample())[0] in model.action_space


@pytest.mark.parametrize("critic", CRITIC_MODES)
@pytest.mark.parametrize("encoder_size", [None, 8])
def test_every_critic_mode_replays_with_refreshed_states(critic, encoder_size):
    options = {"critic_memory": critic, "encoder_size": encoder_size}
    assert_replays_while_training(small_auto(policy_kwargs=options, refresh_states=True, n_epochs=2))


def test_tuples_and_masks_need_no_wrapper():
    model = RecurrentPPO.auto(lambda: ActionMasker(gym.make("Blackjack-v1"), lambda _: np.array([True, False])), 2, n_steps=8)
    assert not model.learn(1).rollout_buffer.actions.any()
    assert model.predict((14, 3, 0), action_masks=[False, True])[0] == 1


# The options.


def test_the_statistics_are_those_of_all_observations_so_far():
    model = small_auto().learn(72)
    seen = np.array([step[0] for env in model.env.envs for step in env.log], float)
    features = model.policy.extract_features(torch.tensor(seen).float())
    np.testing.assert_allclose(features, (seen - seen.mean(0)) / seen.std(0), atol=1e-4)


class Spy(Memory):
    output_size, read = 1, []

    def __init__(self, input_size):
        super().__init__()

    def initial_state(self, batch_size):
        return (torch.zeros(1, batch_size, 1),)

    def step(self, x, state):
        self.read.append(x)
        return x[:, :1], state


def test_the_memory_reads_the_previous_action_as_the_environment_got_it():
    options = {"memory": Spy, "memory_kwargs": {}, "previous_action": True, "scale_actions": True, "log_std_init": 1}
    model = small_model(scripted_envs([[5]], action_space=ORDERS), critic="shared", policy_kwargs=options)
    Spy.read.clear()
    collected(model, 1)
    log = model.env.envs[0].log
    sent = np.array([step[2] for step in log])
    np.testing.assert_allclose(sent, 100 + 100 * model.rollout_buffer.actions[:, 0].clip(-1, 1), atol=1e-4)
    expected = [[0, 0] if step[1] else sent[time - 1] / 100 - 1 for time, step in enumerate(log)]
    np.testing.assert_allclose(torch.cat(Spy.read)[:12, -2:], expected, atol=1e-6)


def test_momentum_carries_the_last_action_on():
    model = small_auto(policy_kwargs={"action_momentum": 0.9})
    torch.nn.init.zeros_(model.policy.action_net.weight)
    _, state = model.predict(RAW.low)
    action, _ = model.predict(RAW.low, (*state[:-1], np.float32([[[1, -0.5]]])), deterministic=True)
    np.testing.assert_allclose(action, [100 + 90, 100 - 45], atol=1e-3)


@pytest.mark.filterwarnings("ignore:`predict_reward` has no effect")
def test_the_reward_loss_is_on_the_environments_own_rewards():
    model = collected(small_auto(action_space=spaces.Discrete(3)), 1)
    torch.nn.init.zeros_(model.policy.reward_predictor.linear.weight)
    (batch,) = epoch(model, None)
    np.testing.assert_allclose(sorted(batch.rewards), sorted(step[3] for env in model.env.envs for step in env.log), atol=1e-6)
    # The prediction is 0 and the standardised rewards have the variance 1, of which Huber's loss is half.
    assert model.policy.evaluate_sequences(batch).auxiliary_losses["reward"].item() == pytest.approx(0.5, abs=1e-4)


def test_an_override_that_drops_the_reward_loss_is_refused():
    class Rebuilding(RecurrentActorCriticPolicy):
        def evaluate_sequences(self, batch):
            return tuple(super().evaluate_sequences(batch))

    with pytest.raises(TypeError, match="predict_reward=False"):
        small_auto(action_space=spaces.Discrete(3), policy=Rebuilding).learn(1)


@pytest.mark.filterwarnings("ignore:`predict_reward` has no effect")
@pytest.mark.parametrize("shrinkage", [1, 0.01])
def test_advantages_and_the_value_loss_are_scaled_by_the_rollout_but_only_up_to_a_limit(shrinkage):
    model = collected(small_auto())
    model.update = lambda: None
    model.rollout_buffer.advantages *= shrinkage
    model.train()
    advantages, scale = model.rollout_buffer.advantages, model.policy.value_scale.std.item()
    divisor = advantages.std() if shrinkage == 1 else scale / 10
    normalized = model.learner.normalized(torch.tensor([2.0]))
    assert normalized.item() == pytest.approx((2 - advantages.mean()) / divisor, rel=1e-4)
    loss = model.learner.value_loss(torch.tensor([3.0]), torch.tensor([0.0]))
    assert loss.item() == pytest.approx(9 / (scale * divisor), rel=1e-4)


@pytest.mark.parametrize("unit", [2.0**-20, 2.0**20])
def test_the_unit_of_the_rewards_does_not_change_what_is_learnt(unit):
    def learnt(unit):
        env = gym.wrappers.TransformReward(Scripted(), lambda reward: unit * reward)
        return weights(
            small_auto(env=env, policy_kwargs={"optimizer_class": torch.optim.SGD, "optimizer_kwargs": {}}).learn(36)
        )

    torch.testing.assert_close(learnt(unit), learnt(1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("algorithm", [RecurrentA2C, RecurrentTRPO])
def test_the_other_algorithms_take_the_options(algorithm):
    options = SMALL_AUTO | {"memory": ["transformer", MEMORY_KINDS["sums"]], "previous_action": True, "clock": True}
    options |= {"normalize_observations": True, "predict_reward": algorithm is RecurrentA2C, "optimizer_kwargs": {}}
    options["encoder_size"] = 8
    model = small_model(algorithm=algorithm, policy_kwargs=options, n_steps=12, gae_lambda="auto", normalize_value="balanced")
    before = model.policy.actor_memory.encoder[0].weight.clone()
    assert_replays_while_training(model)
    assert not torch.equal(before, model.policy.actor_memory.encoder[0].weight)


# The model is whole.


def test_the_zip_alone_the_policys_file_and_an_agent_act_alike(trained):
    expected, zipped, alone = by_predict(trained), io.BytesIO(), io.BytesIO()
    assert np.ptp(expected) > 1
    trained.save(zipped)
    trained.policy.save(alone)
    loaded, policy = RecurrentPPO.load(zipped, allow_code=False), RecurrentActorCriticPolicy.load(alone)
    agent = Agent(loaded)
    for actions in by_predict(loaded), play(lambda obs, start: agent.act(obs, episode_start=start)):
        np.testing.assert_array_equal(actions, expected)
    # A policy computes in torch and a model in NumPy, so only these two round alike.
    np.testing.assert_array_equal(by_predict(policy), by_predict(trained.policy))
    np.testing.assert_allclose(by_predict(policy), expected, rtol=1e-5)
    assert policy.value_scale.is_balanced


def test_sb3_contribs_methods_carry_the_action_too(trained):
    policy, state, expected = trained.policy, trained.policy.initial_states(1), by_predict(trained)

    @torch.no_grad()
    def act(obs, start):
        nonlocal state
        actions, _, _, state = policy(torch.tensor(obs[None]), state, torch.tensor([float(start)]), deterministic=True)
        return 100 + 100 * actions[0].numpy().clip(-1, 1)

    np.testing.assert_allclose(play(act), expected, atol=1e-3)


def test_evaluation_the_trace_and_the_probe_agree_and_move_nothing(trained):
    class Paid(Scripted):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, float(abs(action - 100).sum()), *rest  # Without the centre of the Box, which would hide changes.

    def env():
        return Paid([6], observation_space=RAW, action_space=ORDERS)

    before, seeded = copy.deepcopy(trained.policy.state_dict()), DummyVecEnv([env])
    seed_for_evaluation(seeded, 0)
    seed = pending_seed(seeded)
    expected = evaluate_policy(trained, seeded, 1, warn=False)[0]
    probe = probe_memory(trained, env(), horizons=[6], n_episodes=2)
    totals = [trace(trained, env(), seed=seed).rewards.sum(), probe.full_returns[0], probe.returns[6][0]]
    np.testing.assert_allclose(totals, expected, rtol=1e-5)
    assert probe.returns[0][0] != pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(trained.policy.state_dict(), before, atol=0, rtol=0)


def test_cloning_learns_from_raw_units():
    rng = np.random.default_rng(0)
    episodes = [(obs, (obs[:, [1, 1]] - 5000) / 20) for obs in rng.uniform(RAW.low, RAW.high, (40, 12, 3))]
    model = small_auto(policy_kwargs={"net_arch": [32]})
    model.pretrain(episodes, n_epochs=30, batch_size=60, learning_rate=1e-2)
    agent, (observations, actions) = Agent(model), episodes[0]
    assert np.abs([agent.act(obs) for obs in observations] - actions).mean() < 20  # Always ordering 100 is off by 50.


def test_a_clone_keeps_its_inputs_through_the_warm_up_and_then_they_shift_slowly():
    observations = np.tile([[0.0, 4550, 0], [0.1, 5550, 1e-4]], (5, 1))  # Far from the rollouts' mean of 7,000.
    model = small_auto()
    model.pretrain([(observations, np.zeros((10, 2)))], n_epochs=1, critic_warmup=1)
    cloned = by_predict(model)
    np.testing.assert_array_equal(by_predict(model.learn(36)), cloned)
    (moments,) = model.learn(36).policy.observation_adapter.running_moments().values()
    seen = model.rollout_buffer.observations[..., 1]
    assert moments.mean[1].item() == pytest.approx((100_000 * 5050 + seen.sum()) / (100_000 + seen.size), abs=0.01)


def test_it_learns_to_remember_in_raw_units():
    def make():
        env = gym.wrappers.TransformReward(CueRecall(delay=4), lambda reward: 1e-4 * reward)
        return gym.wrappers.TransformObservation(
            env, lambda obs: 5000 + 300 * obs, spaces.Box(0, 1e4, env.observation_space.shape)
        )

    model = RecurrentPPO.auto(make, n_steps=32, seed=0).learn(20_000)
    assert evaluate_policy(model, make(), 100, warn=False)[0] > 0.9e-4  # Without memory, 0.5e-4.


def test_env_kwargs_reach_every_copy_or_are_refused():
    for env in "CueRecall-v0", lambda **kwargs: gym.make("CueRecall-v0", **kwargs):
        assert [it.spec.kwargs["delay"] for it in auto_env(env, 2, {"delay": 3}).envs] == [3, 3]
    with pytest.raises(ValueError, match="`env_kwargs` needs an id or a function"):
        auto_env(gym.make("CueRecall-v0"), None, {"delay": 3})
    with pytest.raises(TypeError, match="dealy"):
        auto_env("CueRecall-v0", 2, {"dealy": 3})


class Reader(BaseFeaturesExtractor):
    """Keeps what it is given. With `looks_up`, it has an embedding with a row for each number that the space allows."""

    def __init__(self, space, looks_up):
        super().__init__(space, 2)
        self.table = torch.nn.Embedding(int(space["item"].high[0]) + 1, 2) if looks_up else None

    def forward(self, obs):
        self.seen = {key: part.tolist() for key, part in obs.items()}
        return obs["item"].expand(-1, 2) if self.table is None else self.table(obs["item"][:, 0].long())


@pytest.mark.parametrize(
    ("dtype", "looks_up", "raw_keys"), [(np.int64, True, ["item"]), (np.uint8, False, ["item"]), (np.float32, False, [])]
)
def test_a_users_extractor_gets_whole_numbers_as_they_are(dtype, looks_up, raw_keys):
    space = spaces.Dict(item=spaces.Box(0, 50, (1,), dtype), price=spaces.Box(100, 200, (1,)))
    options = {"features_extractor_class": Reader, "features_extractor_kwargs": {"looks_up": looks_up}, "memory": "gru"}
    small_auto(space, policy_kwargs=options | {"memory_kwargs": {"hidden_size": 8}}).learn(1).save(file := io.BytesIO())
    model, obs = RecurrentPPO.load(file), {"item": [37], "price": [150]}
    model.predict(obs, episode_start=True)
    assert [key for key, seen in model.policy.features_extractor.seen.items() if seen == [obs[key]]] == raw_keys


def test_an_extractor_that_a_policy_class_brings_gets_whole_numbers_too():
    class Reading(RecurrentActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, features_extractor_class=Reader, features_extractor_kwargs={"looks_up": True}, **kwargs)

    model = small_auto(spaces.Dict(item=spaces.Box(0, 50, (1,), np.int64)), policy=Reading).learn(1)
    model.predict({"item": [37]}, episode_start=True)
    assert model.policy.features_extractor.seen == {"item": [[37]]}


@pytest.mark.parametrize(
    ("observations", "actions", "clock", "bootstrap"),
    [
        (spaces.Discrete(3), spaces.Discrete(2), True, False),
        (spaces.Box(0, 1, (3,)), spaces.Discrete(2), True, "auto"),
        (RAW, spaces.Discrete(2), "start", "auto"),
        (spaces.Discrete(3), ORDERS, "start", "auto"),
    ],
)
def test_a_body_gets_no_whole_clock_and_a_game_of_symbols_ends_at_its_time_limit(observations, actions, clock, bootstrap):
    model = small_auto(observations, actions)
    assert (model.policy_kwargs["clock"], model.bootstrap_time_limits) == (clock, bootstrap)
    assert small_auto(observations, actions, {"clock": False}).bootstrap_time_limits == "auto"


def test_the_clock_start_marks_only_the_first_step():
    clock = small_auto().policy.stage(Clock)
    marked, _ = clock.unroll(torch.full((600, 1), 7.0), clock.initial_state(1), [600])
    assert marked.tolist() == [[1, 7]] + [[0, 7]] * 599


def test_a_reward_is_predicted_for_each_option_and_whatever_a_continuous_action_is():
    predictor = small_auto(action_space=spaces.Tuple([spaces.Discrete(2), ORDERS])).policy.reward_predictor
    with torch.no_grad():
        predictor.linear.bias.copy_(torch.tensor([1.0, 2, 10, 20]))
    codes, batch = torch.tensor([[1, 0, -0.5, 0.1], [0, 1, 0, 0]]), SimpleNamespace(rewards=torch.tensor([31.0, 32]))
    assert predictor(torch.zeros(2, 8), codes, batch) == 0


@pytest.mark.parametrize(
    ("option", "word"),
    [("clock", "start"), ("observation_change", "smooth"), ("scale_actions", "log"), ("normalize_observations", "floats")],
)
def test_the_error_for_a_mistyped_word_names_the_right_one(option, word):
    with pytest.raises(TypeError, match=f"`{option}` must be True or False.*may also be '{word}'"):
        RecurrentPPO.auto("Pendulum-v1", 1, policy_kwargs={option: word[:-1]})
