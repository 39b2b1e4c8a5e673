"""The record of what has been tried, and the logits that it moves."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker

from sb3_recurrent import trace
from sb3_recurrent.memory.action_history import ActionHistory
from sb3_recurrent.spaces.distributions import Combinations, Noise
from tests.scripted import RAW, Scripted, assert_replays_while_training, small_auto, small_model


def test_each_combination_has_its_own_record():
    history = ActionHistory([2, 3])
    # No action yet, then (1, 0) twice, then (0, 2). They are combinations 3 and 2.
    codes = torch.tensor([[0, 0, 0, 0, 0], [0, 1, 1, 0, 0], [0, 1, 1, 0, 0], [1, 0, 0, 0, 1.0]])
    y = history.unroll(codes, history.initial_state(1), [4])[0].unflatten(1, (5, 6))
    assert not y[0].any() and not y[3][:, [0, 1, 4, 5]].any()
    np.testing.assert_allclose(y[3, :, 3], [1, 1 - 3**-0.5, 0, 0.9**8, 0.9], atol=1e-6)
    np.testing.assert_allclose(y[3, :, 2], [1, 1 - 2**-0.5, 1, 1, 1], atol=1e-6)


def test_a_logit_is_the_sum_of_its_options_and_its_weighted_record():
    outputs, features = torch.randn(1, 2 + 3 + 5), torch.rand(1, 5, 6)
    expected = [
        outputs[0, row] + outputs[0, 2 + column] + 4 * outputs[0, 5:] @ features[0, :, 3 * row + column]
        for row, column in itertools.product(range(2), range(3))
    ]
    torch.testing.assert_close(ActionHistory([2, 3]).logits(outputs, features.flatten(1))[0], torch.stack(expected))


def test_combinations_are_drawn_together_and_only_from_legal_options():
    chances, mask = torch.tensor([0.1, 0.2, 0.1, 0.3, 0.2, 0.1]), torch.tensor([True, True, True, False, True])
    distribution = Combinations(chances.log().expand(4000, -1), [2, 3], mask.expand(4000, -1))
    actions = distribution.sample(Noise(torch.Generator().manual_seed(0)))
    expected = torch.tensor([[1, 0, 1], [3, 0, 1]]) / 6
    shares = torch.zeros(2, 3).index_put_(tuple(actions.T), torch.tensor(1 / 4000), accumulate=True)
    torch.testing.assert_close(shares, expected, atol=0.03, rtol=0)
    torch.testing.assert_close(distribution.log_prob(actions).exp(), expected[tuple(actions.T)])
    assert distribution.mode()[0].tolist() == [1, 0]


@pytest.mark.parametrize("space", [spaces.Discrete(6, start=-2), spaces.MultiDiscrete([2, 3], start=[5, -1])])
def test_one_weight_keeps_an_agent_from_trying_anything_twice_in_an_episode(space):
    model = small_auto(action_space=space)
    with torch.no_grad():
        model.policy.action_net.bias[-5] = -10
    for _ in range(2):
        state, actions = None, []
        for step in range(12):
            action, state = model.predict(model.observation_space.sample(), state, episode_start=step % 6 == 0)
            actions.append(tuple(np.ravel(action)))
        assert len(set(actions[:6])) == len(set(actions[6:])) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [({"previous_action": False}, "previous_action=True"), ({"action_momentum": 0.5}, "no `action_momentum`")],
)
def test_what_it_cannot_go_with_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        small_model(policy_kwargs={"action_history": True, "previous_action": True} | options)
    with pytest.raises(ValueError, match="Discrete or MultiDiscrete"):
        small_auto(policy_kwargs={"action_history": True})


def test_a_trace_shows_the_probability_of_each_option_of_columns_that_are_chosen_together():
    space = spaces.MultiDiscrete([2, 3])
    model = small_auto(action_space=space)
    with torch.no_grad():
        model.policy.action_net.weight.zero_()
        model.policy.action_net.bias[:5] = torch.tensor([0.2, 0.8, 0.5, 0.3, 0.2]).log()
    np.testing.assert_allclose(trace(model, Scripted([1], RAW, space)).probabilities, [[0.2, 0.8, 0.5, 0.3, 0.2]], atol=1e-6)


def test_get_distribution_gives_sb3s_object_for_a_discrete_action():
    policy = small_auto(action_space=spaces.Discrete(5)).policy
    with torch.no_grad():
        policy.action_net.weight.zero_()
        policy.action_net.bias[5] = np.log(3) / 4  # An action that has been taken is three times as likely.
    state = policy.remember_action(policy.initial_states(1).pi, torch.tensor([[2]]))
    distribution, _ = policy.get_distribution(torch.zeros(1, 3), state, torch.zeros(1))
    torch.testing.assert_close(distribution.distribution.probs, torch.tensor([[1, 1, 3, 1, 1]]) / 7)
    assert distribution.get_actions(deterministic=True).tolist() == [2]


@pytest.mark.parametrize("deterministic", [True, False])
def test_the_compiled_choice_of_masked_combinations_is_that_of_torch(deterministic):
    space, masks = spaces.MultiDiscrete([2, 3, 2]), np.array([1, 1, 0, 1, 1, 1, 1], bool)
    model = small_auto(env=ActionMasker(Scripted(observation_space=RAW, action_space=space), lambda _: masks))
    assert_replays_while_training(model)
    obs, chosen = np.random.default_rng(0).uniform(RAW.low, RAW.high, (50, 3)), []
    for predict in model.predict, model.policy.predict:
        torch.manual_seed(0)
        chosen.append(predict(obs, None, True, deterministic, action_masks=np.tile(masks, (50, 1)))[0])
    np.testing.assert_array_equal(*chosen)
    assert chosen[0][:, 1].min() > 0 and len(np.unique(chosen[0], axis=0)) > 1
