"""`OnnxAgent` of examples/onnx_inference.py plays every kind of exported file, from what the environment gives."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from scipy.stats import norm
from stable_baselines3.common.distributions import TanhBijector

from examples.onnx_inference import OnnxAgent
from sb3_recurrent import Agent, GridExtractor, RecurrentPPO, export_onnx
from sb3_recurrent.envs.paths import flatten
from sb3_recurrent.policies import Bernoulli, Categorical, Gaussian, Joint
from sb3_recurrent.spaces.distributions import Combinations, Squashed
from tests.deploy.helpers import VECTOR, MaskedNoise, Noise, lively_model

CAR = spaces.Dict(kind=spaces.Discrete(3, start=-1), length=spaces.Box(1, 9, (), np.float64))
LISTS = spaces.Dict(
    cars=spaces.Sequence(CAR),
    arm=spaces.Tuple([spaces.Sequence(CAR, stack=True), spaces.Discrete(4)]),
    points=spaces.Sequence(VECTOR, stack=True),
    note=spaces.Text(4),
    action=VECTOR,
)
GRIDS = spaces.Dict(
    view=spaces.Box(0, 255, (7, 7, 3), np.uint8), heights=spaces.Box(0, 50, (20, 18)), walls=spaces.Box(0, 1, (4, 5, 2), bool)
)
MIXED = spaces.Dict(order=spaces.Discrete(3, start=-1), rest=spaces.Tuple([spaces.Box(-np.inf, np.inf, (1,))]))


@pytest.mark.parametrize(
    ("observation_space", "options", "arguments"),
    [
        (LISTS, {"scale_actions": "log", "previous_action": True}, {"ignore_keys": ["note"], "max_entities": 40}),
        (GRIDS, {"features_extractor_class": GridExtractor, "previous_action": True}, {}),
    ],
)
def test_it_plays_as_the_model_does(observation_space, options, arguments, tmp_path):
    options = options | {"normalize_observations": True}
    model = lively_model(Noise(observation_space, MIXED), "gru", options, policy="MultiInputLstmPolicy", **arguments).learn(8)
    export_onnx(model, path := tmp_path / "agent.onnx")
    exported, agents = OnnxAgent(path, n_envs=2), [Agent(model), Agent(model)]
    observation_space.seed(0)
    for step in range(6):
        observations = [observation_space.sample() for _ in agents]
        if observation_space is LISTS and step == 2:
            observations[0] |= {"cars": (), "points": np.zeros((0, 3))}
        for action, agent, obs in zip(exported.act(observations, step == 0), agents, observations, strict=True):
            expected = agent.act(obs)
            assert action["order"] == expected["order"] and type(action["rest"]) is tuple
            np.testing.assert_allclose(action["rest"][0], expected["rest"][0], rtol=1e-3, atol=1e-3)
    if observation_space is LISTS:
        with pytest.raises(ValueError, match="max_entities=40"):
            exported.act([observations[0] | {"points": np.zeros((41, 3))}] * 2, False)
    else:
        with pytest.raises(ValueError, match=r"`view` has the shape \(2, 3, 7, 7\)"):
            exported.act([obs | {"view": obs["view"].T} for obs in observations], True)
        by_key = {key: np.stack([obs[key] for obs in observations]) for key in GRIDS}
        assert data_equivalence(exported.act(by_key, True), exported.act(observations, True))


def test_autos_wide_action_is_decoded_twice_and_the_file_still_opens(tmp_path):
    model = RecurrentPPO.auto(Noise(action_space=spaces.Box(-100, 100, (1,))), policy_kwargs={"memory": "gru"})
    export_onnx(model, path := tmp_path / "agent.onnx")
    np.testing.assert_allclose(OnnxAgent(path).act([[1, 2, 3]], True)[0], Agent(model).act([1, 2, 3]), atol=1e-4)


def test_a_file_that_samples_draws_legal_actions_as_often_as_the_model(tmp_path):
    space = spaces.Dict(order=spaces.Discrete(4), push=spaces.Box(-50, 50, (1,)))
    env = MaskedNoise(action_space=space)
    env.action_masks = lambda: {"order": [True, False, True, True]}
    model, n = lively_model(env, "gru", head_gain=50).learn(8), 4000
    export_onnx(model, path := tmp_path / "agent.onnx", deterministic=False)
    obs, masks = np.tile(np.float32([1, 2, 3]), (n, 1)), [env.action_masks()] * n
    torch.manual_seed(0)
    ours = OnnxAgent(path, n, seed=0).act(obs, True, masks)
    theirs = model.predict(obs, episode_start=True, action_masks=masks)[0]
    (orders, pushes), (their_orders, their_pushes) = (
        zip(*(flatten(space, action).values() for action in actions), strict=True) for actions in (ours, theirs)
    )
    assert set(orders) == {0, 2, 3}
    np.testing.assert_allclose(np.bincount(orders) / n, np.bincount(their_orders) / n, atol=0.05)
    np.testing.assert_allclose([np.mean(pushes), np.std(pushes)], [np.mean(their_pushes), np.std(their_pushes)], atol=0.1)
    exported = OnnxAgent(path)
    assert exported.act(obs[:1], True, [[False, True, False, False]])[0]["order"] == 1
    for bad, message in (None, "trained with action masks"), ([{"ordr": [True] * 4}], "has a part 'ordr"):
        with pytest.raises(ValueError, match=message):
            exported.act(obs[:1], True, bad)


def test_normal_numbers_at_even_quantiles_give_each_action_its_share():
    normal = torch.tensor(norm.ppf((np.arange(100) + 0.5) / 100), dtype=torch.float32).unsqueeze(1)
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log().expand(100, 4)
    assert Categorical(logits).from_normal(normal).ravel().bincount().tolist() == [10, 20, 30, 40]
    pairs = Combinations(logits, [2, 2]).from_normal(normal.expand(100, 2))
    assert (2 * pairs[:, 0] + pairs[:, 1]).bincount().tolist() == [10, 20, 30, 40]
    gaussian = Gaussian(torch.full((100, 1), 3.0), torch.tensor([2.0]).log())
    parts = [Bernoulli(torch.tensor(0.3).logit().expand(100, 1)), gaussian, Squashed(gaussian, TanhBijector())]
    bits, values, squashed = Joint(parts, [1, 1, 1]).from_normal(normal.expand(100, 3)).T
    assert bits.sum() == 30
    torch.testing.assert_close(
        torch.stack([values, squashed]), torch.stack([3 + 2 * normal[:, 0], (3 + 2 * normal[:, 0]).tanh()])
    )


def test_no_noise_is_so_extreme_that_it_chooses_an_illegal_option():
    mask = torch.tensor([False, True, True, False]).expand(2, 4)
    assert Categorical(torch.zeros(2, 4), mask).from_normal(torch.tensor([[-1e9], [1e9]])).ravel().tolist() == [1, 2]
