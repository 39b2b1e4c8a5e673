import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions

from sb3_recurrent.spaces.actions import ActionAdapter
from tests.toy_tasks import AnyActionRecall, many, reloaded, replay_error, score, sharpen, tiny_model

SPACES = {
    "dict": spaces.Dict(kind=spaces.Discrete(3, start=5), size=spaces.Box(-1, 1, (1,))),
    "tuple": spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(2)]),
    "only discrete": spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2)]),
    "only continuous": spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Box(0, 0.1, (), np.float64)),
    "nested": spaces.Dict(
        arm=spaces.Tuple([spaces.Box(-2, 3, (2, 2)), spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-1, 7]])]),
        lamps=spaces.MultiBinary([2, 2]),
        level=spaces.Box(0, 4, (1,), np.int32),
    ),
}


@pytest.mark.parametrize("name", SPACES)
def test_actions_have_the_form_of_the_space(name):
    space = SPACES[name]
    model = reloaded(tiny_model(many(lambda: AnyActionRecall(space), 2)).learn(32))  # The environment checks each action.
    assert model.action_space == space
    action, _ = model.predict(np.zeros(1))
    assert type(action) is type(space.sample())
    assert space.contains(action)
    actions, _ = model.predict(np.zeros((3, 1)), deterministic=True)
    assert [space.contains(action) for action in actions] == [True] * 3


@pytest.mark.parametrize("name", SPACES)
def test_training_replays_what_was_collected(name):
    assert replay_error(sharpen(tiny_model(AnyActionRecall(SPACES[name])))) < 1e-5


def test_the_distribution_is_the_product_of_its_parts():
    adapter = ActionAdapter(spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)]))
    outputs, log_std = torch.randn(2, 7, generator=torch.Generator().manual_seed(0)), torch.tensor([-0.5, 0.3])
    actions = torch.tensor([[2, 0.4, -1.5, 1, 0], [0, 0.1, 0.2, 0, 0]])
    kind = distributions.Categorical(logits=outputs[:, :3])
    size = distributions.Independent(distributions.Normal(outputs[:, 3:5], log_std.exp()), 1)
    bits = distributions.Independent(distributions.Bernoulli(logits=outputs[:, 5:]), 1)
    joint = adapter.distribution(outputs, log_std, None)
    expected = kind.log_prob(actions[:, 0]) + size.log_prob(actions[:, 1:3]) + bits.log_prob(actions[:, 3:])
    torch.testing.assert_close(joint.log_prob(actions), expected)
    torch.testing.assert_close(joint.entropy(), kind.entropy() + size.entropy() + bits.entropy())


@pytest.mark.parametrize("name", ["tuple", "dict"])
def test_every_part_is_learnt(name):
    model = tiny_model(many(lambda: AnyActionRecall(SPACES[name]))).learn(2500)
    assert score(reloaded(model), AnyActionRecall(SPACES[name])) > 0.8


@pytest.mark.parametrize(
    ("space", "kwargs", "error", "message"),
    [
        (spaces.Dict(word=spaces.Text(4)), {}, TypeError, "Actions of Text.* are not supported"),
        (spaces.Dict(), {}, ValueError, "is empty"),
        (SPACES["dict"], {"use_sde": True}, ValueError, "needs a Box action space"),
    ],
)
def test_unsupported_actions_are_explained(space, kwargs, error, message):
    with pytest.raises(error, match=message):
        tiny_model(AnyActionRecall(space), **kwargs)
