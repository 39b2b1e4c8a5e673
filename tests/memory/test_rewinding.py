"""Playing for longer than the longest episode of training."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_recurrent import probe_memory, trace
from sb3_recurrent.memory import MEMORY_KINDS
from sb3_recurrent.memory.rewinding import StepCounter
from tests.scripted import RAW, Scripted, scripted_envs, small_auto
from tests.toy_tasks import reloaded


def trained(scripts=((10, -3), (-7,)), **options):
    env = scripted_envs(scripts, observation_space=RAW, action_space=spaces.Discrete(3))
    return small_auto(env=env, policy_kwargs={"memory_kwargs": {"hidden_size": 8, "window": 16}} | options).learn(72)


def states_in_play(predict, n_steps):
    state, states = None, []
    for obs in np.random.default_rng(0).uniform(RAW.low, RAW.high, (n_steps, 3)):
        _, state = predict(obs, state, state is None, deterministic=True)
        states.append(state)
    return states


def test_sums_shrink_and_maxima_stay():
    (state,) = MEMORY_KINDS["sums"](1, 2).rewound((torch.tensor([[[10.0, 7]]]),), torch.tensor(20), torch.tensor(12))
    assert state.tolist() == [[[6, 7]]]


@pytest.mark.parametrize(
    ("length", "kept", "before", "after"),
    [
        (6, 4, [0, 0, 1, 2, 3, 4, 5, 6], [0, 0, 0, 0, 1, 2, 5, 6]),
        (9, 5, [2, 3, 4, 5, 6, 7, 8, 9], [0, 0, 0, 2, 3, 7, 8, 9]),
        (40, 32, [2, 3, 4, 5, 6, 7, 8, 9], [2, 3, 4, 5, 6, 7, 8, 9]),
    ],
)
def test_a_transformer_keeps_its_oldest_and_its_newest_entries(length, kept, before, after):
    state = torch.tensor(before).float().reshape(1, 1, 8, 1).expand(-1, -1, -1, 8), torch.tensor([[min(length, 8)]])
    cache, n_filled = MEMORY_KINDS["transformer"](1, 4, window=8).rewound(state, torch.tensor(length), torch.tensor(kept))
    assert cache[0, 0, :, 0].tolist() == after and n_filled.item() == min(kept, 8)


@pytest.mark.parametrize(("scripts", "longest"), [(((10, -3), (-7,)), 10), (((2, 29), (1,)), 29), (((1000,), (1,)), 36)])
def test_training_notes_its_longest_episode_even_across_rollouts(scripts, longest):
    assert reloaded(trained(scripts)).policy.stage(StepCounter).longest == longest


def test_nothing_changes_within_that_length_and_the_counts_never_pass_it():
    model, plain = trained(), trained(rewind_memory=False)
    for predict in model.predict, model.policy.predict:
        states = states_in_play(predict, 17)
        # The state's integer parts are the transformer's count, the counter's and the clock's. They go back by 4.
        counts = [[part.item() for part in state if part.dtype == np.int64] for state in states]
        assert counts == [[count] * 3 for count in [*range(1, 11), 7, 8, 9, 10, 7, 8, 9]]
        for state, expected in zip(states[:10], states_in_play(plain.predict, 10), strict=True):
            np.testing.assert_allclose(state[0], expected[0], atol=1e-5)


def test_a_policy_with_sb3_contribs_methods_is_rewound_too():
    model = trained()
    model.policy.get_distribution = model.policy.get_distribution  # It counts as the policy's own.
    assert [state[2].item() for state in states_in_play(model.predict, 12)] == [*range(1, 11), 7, 8]


def test_only_the_environment_that_is_due_is_rewound():
    model, state = trained(), None
    for step in range(11):
        _, state = model.predict(np.stack([RAW.low] * 2), state, np.array([step == 0, step in (0, 2)]))
    assert state[2].tolist() == [[7, 9]]


def test_an_untrained_model_is_never_rewound():
    assert states_in_play(small_auto().predict, 3)[-1][2].item() == 3


def test_a_trace_and_the_probe_play_as_predict_does_past_that_length():
    model = trained()
    env = Scripted([40], RAW, spaces.Discrete(3))
    record, state = trace(model, env), None
    for step, obs in enumerate(record.observations):
        _, state = model.predict(obs, state, step == 0, deterministic=True)
        for part, traced in zip(state, record.states, strict=True):
            np.testing.assert_allclose(part[:, 0], traced[step], atol=1e-4)

    counts, rewound = [], model.policy.actor_memory.rewound
    model.policy.actor_memory.rewound = lambda state, *lengths: counts.append(state[2].item()) or rewound(state, *lengths)
    probe_memory(model, env, horizons=[], n_episodes=2)
    assert max(counts) == 10
