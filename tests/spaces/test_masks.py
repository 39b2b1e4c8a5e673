import os
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.callbacks import CallbackList, EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor, VecNormalize

from sb3_recurrent import RecurrentActorCriticPolicy
from tests.scripted import small_model
from tests.toy_tasks import AnyActionRecall, MaskedRecall, Recall, many, reloaded, replay_error, score, sharpen, tiny_model

BOX = spaces.Box(-1, 1, (2,))
MIXED = spaces.Dict(a=spaces.Discrete(3), b=BOX, c=spaces.MultiBinary(2))
SORTED = spaces.Dict({"move": spaces.Discrete(2), "attack": spaces.Discrete(2)})

# A space, a mask, and every discrete action that the mask allows.
CASES = {
    "discrete": (spaces.Discrete(4, start=-1), [1, 0, 0, 1], {(-1,), (2,)}),
    "multi-discrete": (spaces.MultiDiscrete([3, 2]), [0, 1, 1, 1, 0], {(1, 0), (2, 0)}),
    "multi-discrete by column": (spaces.MultiDiscrete([3, 2]), ([0, 1, 1], [1, 0]), {(1, 0), (2, 0)}),
    "bits": (spaces.MultiBinary(3), [1, 0, 0, 1, 1, 1], {(0, 1, 0), (0, 1, 1)}),
    "dict in a given order, flat": (spaces.Dict(z=MIXED["a"], c=MIXED["c"]), [1, 0, 1, 0, 1, 1, 0], {(0, 1, 0), (2, 1, 0)}),
    "dict with one discrete part, flat": (spaces.Dict(a=MIXED["a"], b=BOX), np.array([1, 0, 1]), {(0,), (2,)}),
    "dict, by key": (MIXED, {"c": [0, 1, 1, 0]}, {(0, 1, 0), (1, 1, 0), (2, 1, 0)}),
    "tuple, by part": (spaces.Tuple([BOX, spaces.Discrete(3)]), (None, [0, 1, 1]), {(1,), (2,)}),
    "tuple, as a list": (spaces.Tuple([BOX, spaces.Discrete(3)]), [None, [0, 1, 1]], {(1,), (2,)}),
    "a board by rows": (spaces.Discrete(4), [[0, 1], [1, 0]], {(1,), (2,)}),
}


class Spy(gym.Wrapper):
    """Gives a fixed mask, and notes the discrete values that are played."""

    def __init__(self, space, mask):
        super().__init__(AnyActionRecall(space))
        self.mask, self.played = mask, set()

    def action_masks(self):
        return self.mask

    def step(self, action):
        parts = action.values() if isinstance(action, dict) else action if isinstance(action, tuple) else [action]
        self.played.add(tuple(value for part in parts if part.dtype.kind != "f" for value in np.ravel(part).tolist()))
        return super().step(action)


@pytest.mark.parametrize("case", CASES)
def test_exactly_the_legal_actions_are_played(case):
    space, mask, legal = CASES[case]
    env = Spy(space, mask)
    model = tiny_model(env, n_steps=64, learning_rate=1e-4).learn(64)
    assert env.played == legal
    env.played.clear()
    observation, _ = env.reset()
    for _ in range(40):
        env.step(model.predict(observation, episode_start=True, action_masks=mask)[0])
    assert env.played == legal


@pytest.mark.parametrize("case", CASES)
def test_the_update_uses_the_masks_of_collection(case):
    assert replay_error(sharpen(tiny_model(Spy(*CASES[case][:2])))) < 1e-5


def test_entropy_is_that_of_the_legal_actions():
    model = tiny_model(Spy(spaces.Discrete(9), np.arange(9) < 3), learning_rate=0).learn(1)
    assert model.logger.name_to_value["train/entropy_loss"] == pytest.approx(-np.log(3), abs=1e-3)


def test_a_step_with_one_legal_action_is_certain_and_harmless():
    model = tiny_model(Spy(spaces.MultiBinary(2), [1, 0, 0, 1]), ent_coef=0.1).learn(32)
    assert (model.rollout_buffer.log_probs == 0).all()
    assert all(weight.isfinite().all() for weight in model.policy.parameters())


def test_learns_among_2000_actions():
    model = tiny_model(many(lambda: MaskedRecall(2000))).learn(2000)
    assert score(model, MaskedRecall(2000)) > 0.9


def test_a_model_learns_with_masks_and_keeps_them_when_saved():
    model = reloaded(tiny_model(many(MaskedRecall)).learn(1500))
    assert score(model, MaskedRecall()) > 0.9
    with pytest.raises(ValueError, match=r"action_masks=env\.action_masks\(\)"):
        model.predict(np.zeros(1))


def test_a_policy_saved_alone_still_needs_masks(tmp_path):
    policy = tiny_model(MaskedRecall()).learn(1).policy
    policy.save(tmp_path / "policy.pt")
    with pytest.raises(ValueError, match="trained with action masks"):
        type(policy).load(tmp_path / "policy.pt").predict(np.zeros(1))


needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@needs_fork
def test_action_masker_is_found_in_another_process_and_under_wrappers():
    env = VecNormalize(SubprocVecEnv([lambda: ActionMasker(Recall(), lambda env: np.array([0, 1]))] * 2, "fork"))
    try:
        assert (tiny_model(env).learn(1).rollout_buffer.actions == 1).all()
    finally:
        env.close()


def only_one_is_legal():
    return ActionMasker(Recall(), lambda env: np.array([0, 1]))


@pytest.mark.parametrize(
    "vectorize", [DummyVecEnv, pytest.param(lambda makers: SubprocVecEnv(makers, "fork"), marks=needs_fork)]
)
def test_masks_in_only_some_environments_are_refused(vectorize):
    with closing(vectorize([only_one_is_legal, Recall])) as env, pytest.raises(ValueError, match="environment 1 has not"):
        tiny_model(env).learn(1)


@needs_fork
@pytest.mark.parametrize("make_env", [Recall, MaskedRecall])
def test_late_replies_are_not_taken_for_an_answer_about_masks(make_env):
    env = SubprocVecEnv([make_env] * 2, "fork")
    try:
        model = tiny_model(env)
        env.reset()
        env.step_async(np.zeros(2, int))
        assert model.learn(1).policy.requires_masks == (make_env is MaskedRecall)
    finally:
        for process in env.processes:
            process.kill()  # SIGTERM would be caught if another test has started pygame.


def test_a_mask_in_place_of_the_method_is_explained():
    env = Recall()
    env.action_masks = np.ones(2)
    with pytest.raises(TypeError, match="must be a method"):
        tiny_model(env).learn(1)


class Native(VecEnv):
    """Vectorised by hand, with stubs for what training does not need."""

    def __init__(self):
        super().__init__(2, Recall.observation_space, spaces.Discrete(2))

    def reset(self):
        return np.zeros((2, 1), np.float32)

    def step_wait(self):
        return self.reset(), np.zeros(2, np.float32), np.zeros(2, bool), [{}, {}]

    def get_attr(self, attr_name, indices=None):
        return [None, None]

    step_async = close = set_attr = env_method = env_is_wrapped = lambda *_: None


class WithBatchMasks:
    def action_masks(self):
        return np.array([[0, 1], [0, 1]])


class NativeWithMethod(WithBatchMasks, Native):
    pass


class NativeWithEnvMethod(Native):
    def env_method(self, method_name):
        return [[0, 1], [0, 1]]


class MaskingWrapper(WithBatchMasks, VecMonitor):
    pass


@pytest.mark.parametrize(
    ("make_env", "played"),
    [
        (Native, {0, 1}),
        (NativeWithMethod, {1}),
        (NativeWithEnvMethod, {1}),
        (lambda: VecNormalize(MaskingWrapper(DummyVecEnv([Recall] * 2))), {1}),
    ],
)
def test_the_masks_of_a_vectorised_environment_or_its_wrapper_are_found(make_env, played):
    assert set(tiny_model(make_env()).learn(1).rollout_buffer.actions.ravel()) == played


@pytest.mark.parametrize("mask", [{"x/a": (False, True, False)}, {"x": {"a": (False, True, False)}}])
def test_a_nested_part_is_masked_by_its_path_too(mask):
    model = tiny_model(AnyActionRecall(spaces.Dict(x=MIXED)))
    actions, _ = model.predict(np.zeros((30, 1)), action_masks=[mask] * 30)
    assert {action["x"]["a"] for action in actions} == {1}


@pytest.mark.parametrize("deterministic", [False, True])
def test_predict_gives_each_environment_its_own_mask(deterministic):
    model = tiny_model(MaskedRecall())
    for n_envs in 1, 3, 6:
        masks = np.eye(6, dtype=bool)[::-1][:n_envs]
        actions, _ = model.predict(np.zeros((n_envs, 1)), deterministic=deterministic, action_masks=masks)
        assert actions.tolist() == [5, 4, 3, 2, 1, 0][:n_envs]


@pytest.mark.parametrize("kind", [EvalCallback, MaskableEvalCallback])
@pytest.mark.parametrize("wrap", [lambda callback: callback, lambda callback: [CallbackList([callback])]])
def test_other_eval_callbacks_are_refused_before_the_first_step(kind, wrap):
    model = tiny_model(MaskedRecall())
    with pytest.raises(ValueError, match="from sb3_recurrent import EvalCallback"):
        model.learn(100, wrap(kind(MaskedRecall(), eval_freq=10_000)))
    assert model.num_timesteps == 0


def test_no_legal_action_names_the_environment():
    env = DummyVecEnv([lambda mask=mask: Spy(spaces.Discrete(2), mask) for mask in ([1, 1], [0, 1], [0, 0])])
    with pytest.raises(ValueError, match="Environment 2 has no legal action"):
        tiny_model(env).learn(1)


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(3), [1, 1], "environment 0 has 2 entries, but Discrete.3. needs 3"),
        (spaces.Discrete(3), [0, 2, 1], "environment 0 holds 2"),
        (spaces.Discrete(2), [0, -np.inf], "holds -inf"),
        (spaces.Discrete(2), None, "has 1 entries"),
        (spaces.MultiBinary(2), [1, 1], "two for each bit"),
        (spaces.MultiDiscrete([2, 2]), [1, 1, 0, 0], "no legal action for discrete part 1"),
        (spaces.MultiDiscrete([3, 2]), ([0, 1], [1, 0, 1]), r"pieces have \[2, 3\] entries, but .* \[3, 2\] options"),
        (MIXED, {"z": [1, 1, 1]}, r"has the parts \['z'\]"),
        (spaces.Dict(x=MIXED), {"x": {"z": [1, 1, 1]}}, r"has the parts \['x/z'\]"),
        (MIXED, {"a": [1, 1, 1, 1], "c": [1, 1, 1]}, "part 'a' has 4 entries"),
        (SORTED, np.array([1, 0, 0, 1]), r"in a dict, with the keys \['attack', 'move'\]"),
        (SORTED, [[1, 0], [0, 1]], "sorts a Dict's keys"),
        (spaces.Tuple([BOX, SORTED]), [1, 0, 0, 1], r"\['1/attack', '1/move'\]"),
    ],
)
def test_a_malformed_mask_is_explained(space, mask, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(Spy(space, mask)).learn(1)


def test_predict_refuses_masks_that_do_not_fit():
    with pytest.raises(ValueError, match="2 action masks for 3 observations"):
        tiny_model(Recall()).predict(np.zeros((3, 1)), action_masks=np.ones((2, 2)))
    with pytest.raises(ValueError, match="no discrete part"):
        tiny_model(AnyActionRecall(BOX)).predict(np.zeros(1), action_masks=[1, 1])


def test_the_policys_own_methods_take_masks_and_need_them():
    policy = tiny_model(only_one_is_legal()).learn(1).policy
    obs, states, starts, masks = torch.zeros(20, 1), policy.initial_states(20), torch.ones(20), np.tile([0, 1], (20, 1))
    assert policy(obs, states, starts, action_masks=masks)[0].all()
    assert policy.get_distribution(obs, states.pi, starts, action_masks=masks)[0].log_probs.exp().tolist() == masks.tolist()
    assert not policy.evaluate_actions(obs, torch.ones(20), states, starts, action_masks=masks)[1].any()
    for method, state in (policy, states), (policy.get_distribution, states.pi), (policy._predict, states.pi):
        with pytest.raises(ValueError, match="trained with action masks"):
            method(obs, state, starts)


def test_a_clone_needs_its_environments_masks_even_if_the_episodes_have_none():
    model = tiny_model(MaskedRecall())
    model.pretrain([(np.zeros((2, 1)), [0, 1])], n_epochs=1)
    with pytest.raises(ValueError, match="trained with action masks"):
        model.predict(np.zeros(1))


def test_weights_set_in_a_masked_environment_need_its_masks():
    model = tiny_model(MaskedRecall())
    model.set_parameters(tiny_model(MaskedRecall()).get_parameters())
    with pytest.raises(ValueError, match="trained with action masks"):
        model.predict(np.zeros(1))


class InvertsInDistribution(RecurrentActorCriticPolicy):
    def action_distribution(self, recalled, masks):
        return super().action_distribution(recalled, None if masks is None else ~masks)


class InvertsInMethods(RecurrentActorCriticPolicy):
    def forward(self, *args, action_masks=None):
        return super().forward(*args, action_masks=~action_masks)

    def _predict(self, *args, action_masks=None, **kwargs):
        return super()._predict(*args, action_masks=~action_masks, **kwargs)


@pytest.mark.filterwarnings("ignore:.*which is slower")
@pytest.mark.parametrize("policy", [InvertsInDistribution, InvertsInMethods])
def test_a_policy_that_misuses_its_masks_plays_no_illegal_action(policy):
    env = Spy(spaces.Discrete(2), [0, 1])
    model = small_model(env, policy=policy)
    for use in lambda: model.learn(1), lambda: model.predict(np.zeros(1), action_masks=[0, 1]):
        with pytest.raises(ValueError, match="an action that the mask forbids"):
            use()
    assert not env.played


@pytest.mark.filterwarnings("ignore:.*which is slower")
def test_a_dicts_masks_pass_through_a_policys_own_methods():
    class Forwarding(RecurrentActorCriticPolicy):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    env = Spy(SORTED, {"move": [1, 0], "attack": [0, 1]})
    model = small_model(env, policy=Forwarding).learn(1)
    env.step(model.predict(np.zeros(1), action_masks=env.mask)[0])
    assert env.played == {(1, 0)}
