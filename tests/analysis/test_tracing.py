import base64
import re
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_recurrent import RecurrentPPO, trace
from sb3_recurrent.analysis import MemoryProbe
from sb3_recurrent.memory import MEMORY_KINDS
from tests.deploy.helpers import IMAGE, VECTOR, MaskedNoise, Noise, lively_model, vec_env


@pytest.mark.parametrize("reset_memory", [True, False])
@pytest.mark.parametrize("memory", MEMORY_KINDS)
def test_a_trace_is_what_a_plain_loop_sees(memory, reset_memory):
    env = Noise(action_space=spaces.Discrete(3, start=4))
    model = lively_model(env, memory, {"reset_memory": reset_memory})
    steps = trace(model, env, n_episodes=3, seed=7)

    (obs, _), start, states = env.reset(seed=7), True, model.policy.initial_states(1)
    for t in range(len(steps)):
        inputs = torch.tensor(obs)[None], torch.tensor([float(start)])
        with torch.no_grad():
            probabilities = model.policy.get_distribution(inputs[0], states.pi, inputs[1])[0].distribution.probs[0]
            action, value, log_prob, states = model.policy(inputs[0], states, inputs[1], deterministic=True)
        np.testing.assert_array_equal(steps.observations[t], obs)
        np.testing.assert_allclose(steps.probabilities[t], probabilities, atol=1e-5)
        for recorded, part in zip(steps.states, states.pi, strict=True):
            np.testing.assert_allclose(recorded[t], part[:, 0], atol=1e-6)
        assert (steps.actions[t], steps.episode_starts[t]) == (action.item() + 4, start)
        obs, reward, start, _, _ = env.step(action.item() + 4)
        expected = value.item(), log_prob.item(), reward
        assert (steps.values[t], steps.log_probs[t], steps.rewards[t]) == pytest.approx(expected, abs=1e-5)
        obs = env.reset()[0] if start else obs
    assert start and steps.episode_starts.sum() == 3


def test_mixed_masked_actions_and_images_are_recorded_and_drawn(tmp_path):
    action_space = spaces.Dict({"a": spaces.Discrete(3), "b": spaces.MultiBinary(2), "c": spaces.Box(-1, 1, (2,))})
    env = MaskedNoise(7, observation_space=spaces.Tuple([IMAGE, VECTOR]), action_space=action_space)
    env.action_masks = lambda: {"a": MaskedNoise.action_masks(env)[:3], "b": np.ones(4, bool)}
    steps = trace(lively_model(env), env, n_episodes=2, deterministic=False)
    assert steps.observations["0"].shape == (len(steps), 3, 36, 38) and steps.actions["c"].shape == (len(steps), 2)
    np.testing.assert_allclose(np.add.reduceat(steps.probabilities, [0, 3, 5], axis=1), 1, atol=1e-6)
    assert ((steps.probabilities[:, :3] == 0).sum(axis=1) == 1).all()
    figure = steps.plot(tmp_path / "trace.png")
    panels = {panel.get_ylabel(): panel for panel in figure.axes}
    np.testing.assert_array_equal(panels["value"].lines[0].get_ydata()[::2], steps.values)
    assert {"observation\n0", "action\nc", "probability\nof each option", "reward", "lstm\ncell"} <= panels.keys()
    assert (tmp_path / "trace.png").read_bytes().startswith(b"\x89PNG")


def test_tracing_leaves_statistics_and_generators_alone_and_reports_raw_rewards():
    env = VecNormalize(vec_env(action_space=spaces.Box(-1, 1, (1,))))
    model = lively_model(env, use_sde=True).learn(1)
    count, generator = env.obs_rms.count, torch.get_rng_state()
    steps = trace(model, model.get_env(), n_episodes=20, deterministic=False)
    assert env.obs_rms.count == count and env.training and env.norm_reward
    assert torch.equal(torch.get_rng_state(), generator)
    np.testing.assert_allclose(steps.raw_values, steps.values * env.ret_rms.var**0.5, rtol=1e-5)
    assert steps.probabilities is None and steps.rewards.mean() == pytest.approx(5, abs=0.5)
    np.testing.assert_array_equal(trace(model, env, n_episodes=20, deterministic=False).actions, steps.actions)
    model.learn(1, reset_num_timesteps=False)
    assert model.rollout_buffer.episode_starts[0].all(), "training went on in episodes that the trace had ended"


def test_a_bare_environment_gets_the_models_statistics():
    env = VecNormalize(vec_env())
    steps = trace(lively_model(env).learn(1), Noise())
    expected = (steps.raw_observations - env.obs_rms.mean) / np.sqrt(env.obs_rms.var)
    np.testing.assert_allclose(steps.observations, expected, atol=1e-5)


def test_named_columns_are_drawn_in_raw_units_even_where_they_were_clipped():
    space = spaces.Dict(stock=spaces.Box(100, 900, (3,)), other=VECTOR)
    env = VecNormalize(vec_env(observation_space=space), clip_obs=0.5, norm_obs_keys=["stock"])
    model = lively_model(env).learn(1)
    steps = trace(model, env, seed=3, names={"stock": ["$_$ a long name, in euros", None, "reward"]})

    twin = Noise(observation_space=space)
    seen = [twin.reset(seed=3)[0], *(twin.step(action)[0] for action in steps.actions[:-1])]
    assert np.abs(steps.observations["stock"]).max() == 0.5
    for key in space:
        np.testing.assert_array_equal(steps.raw_observations[key], [obs[key] for obs in seen])
    panels = steps.plot().axes
    assert [" ".join(panel.get_ylabel().split()) for panel in panels[:4]] == [
        "$_$ a long name, in euros",
        "reward",
        "observation other",
        "action",
    ]
    np.testing.assert_array_equal(panels[1].lines[0].get_ydata()[::2], [obs["stock"][2] for obs in seen])
    for names, message in [
        (["a"], "a dict of lists"),
        ({"stok": ["a"]}, "Did you mean `stock`"),
        ({"stock": "abc"}, "1 name.*3 col"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            trace(model, env, names=names)


def test_a_notebook_shows_traces_probes_and_their_figures(monkeypatch):
    steps, probe = trace(lively_model(Noise()), Noise()), MemoryProbe({0: np.array([1.0, 2.0])}, np.array([5.0, 6.0]))
    for result, text in (steps, f"A trace of {len(steps)} step"), (probe, "steps remembered"):
        shown, picture = re.fullmatch(
            r'(?s)<pre>(.*)</pre><img src="data:image/png;base64,(.*)">', result._repr_html_()
        ).groups()
        assert text in shown and base64.b64decode(picture).startswith(b"\x89PNG")
    assert probe.plot()._repr_png_().startswith(b"\x89PNG")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert re.search(r"(?s)steps remembered.*Install matplotlib", probe._repr_html_())


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="has no `action_masks"):
        trace(lively_model(MaskedNoise()).learn(1), Noise())
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        trace(lively_model(Noise()), "CartPole-v1")


@pytest.mark.parametrize(
    ("memory", "panels"),
    [(["gru", "transformer", "sums"], ["gru", "transformer", "sums"]), ("lstm", ["lstm\noutput", "lstm\ncell"]), ("none", [])],
)
def test_panels_are_named_by_memory_and_counters_have_none(memory, panels):
    model = RecurrentPPO.auto("CueRecall-v0", 1, policy_kwargs={"memory": memory})
    labels = [axes.get_ylabel() for axes in trace(model, "CueRecall-v0").plot().axes]
    assert labels[labels.index("reward") + 1 :] == panels
