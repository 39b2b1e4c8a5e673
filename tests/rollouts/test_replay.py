"""The replay buffer serves what environments showed: nothing crosses an episode's end, the seam or two environments."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_recurrent.rollouts.experience import Step, episode_rows
from sb3_recurrent.rollouts.replay import STATE_EVERY, RecurrentReplayBuffer
from sb3_recurrent.rollouts.replay_files import fill_experience, read_experience_file, write_experience_file
from sb3_recurrent.spaces.actions import ActionAdapter
from sb3_recurrent.spaces.observations import ObservationAdapter

# An observation says where it is from: its environment, its episode and its step.
OBSERVATIONS, ACTIONS = ObservationAdapter(spaces.Box(0, 10**6, (3,), np.int64)), ActionAdapter(spaces.Discrete(4))
LENGTHS = st.integers(1, 70) | st.integers(-70, -1)
SCRIPTS = st.lists(st.lists(LENGTHS, min_size=1, max_size=4), min_size=1, max_size=3)


def unscaled(key, values):
    return values


def empty(size, reset_memory=True):
    return RecurrentReplayBuffer(size, OBSERVATIONS, ACTIONS, (torch.zeros(1, 1, 1),), reset_memory)


def reward_of(obs):
    return obs @ [10_000, 100, 1] % 997


def filled(scripts, size, n_steps, reset_memory=True, after_step=lambda buffer, index: None):
    """Episodes have each script's lengths in turn; a negative one is cut off. The state is the sum of the rewards read."""
    buffer, n_envs = empty(size, reset_memory), len(scripts)
    obs, sums = np.array([[env, 0, 0] for env in range(n_envs)]), np.zeros(n_envs)
    for index in range(n_steps):
        lengths = np.array([script[episode % len(script)] for script, episode in zip(scripts, obs[:, 1], strict=True)])
        following, starts = np.add(obs, [0, 0, 1]), obs[:, 2] == 0
        is_over, masks = following[:, 2] == np.abs(lengths), np.arange(4) != (obs[:, 2:] + 1) % 4
        sums = np.where(starts & reset_memory, 0, sums)
        step = Step({"": obs}, starts, masks, obs[:, 2] % 4, reward_of(obs), is_over & (lengths > 0), {"": following})
        buffer.add(step, (torch.tensor(sums).float().reshape(1, -1, 1),), np.arange(n_envs))
        after_step(buffer, index)
        sums, obs = sums + reward_of(obs), np.where(is_over[:, None], np.add(obs, [0, 1, 0]) * [1, 1, 0], following)
    return buffer


def history(scripts, env, episode, step, reset_memory):
    """All that the memory reads before an observation."""
    earlier = [] if reset_memory else [(it, abs(scripts[env][it % len(scripts[env])])) for it in range(episode)]
    return [[env, it, time] for it, length in [*earlier, (episode, step)] for time in range(length)]


def assert_true_to(scripts, batch, reset_memory=True):
    sequences = batch.sequences
    obs = sequences.observations.numpy()
    for rows, state in zip(np.split(obs, sequences.lengths.cumsum()[:-1]), sequences.states.pi[0].flatten(), strict=True):
        before_last = history(scripts, *rows[-1], reset_memory)
        n_unread = len(before_last) - len(rows) + 1
        assert rows[:-1].tolist() == before_last[n_unread:]
        assert state == sum(reward_of(np.array(row)) for row in before_last[:n_unread])
    before, after = (obs[batch.rows][index] for index in (batch.before, batch.after))
    is_terminal = [step + 1 == scripts[env][episode % len(scripts[env])] for env, episode, step in before]
    assert batch.is_terminal.tolist() == is_terminal
    assert (after - before).tolist() == [[0, 0, int(not it)] for it in is_terminal]
    assert (after[:-1] == before[1:])[batch.goes_on[:-1]].all() and not (batch.goes_on & batch.is_terminal).any()
    assert batch.goes_on.sum() == len(before) - len(sequences.lengths) and not batch.goes_on[-1]
    assert batch.rewards.tolist() == reward_of(before).tolist() and batch.actions[:, 0].tolist() == (before[:, 2] % 4).tolist()
    assert batch.action_masks[batch.before].tolist() == (np.arange(4) != (before[:, 2:] + 1) % 4).tolist()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(SCRIPTS, st.integers(200, 300), st.integers(1, 400), st.integers(1, 9), st.integers(0, 70), st.booleans())
def test_every_batch_is_true_to_the_episodes(scripts, size, n_steps, sequence_length, context_length, reset_memory):
    buffer = filled(scripts, size, n_steps, reset_memory)
    batch = buffer.sample(40, sequence_length, context_length, np.random.default_rng(0), unscaled)
    assert len(batch.rewards) == 40
    assert_true_to(scripts, batch, reset_memory)
    assert buffer.size() == len(buffer.experience.steps_from(0))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(SCRIPTS, st.integers(1, 300), st.integers(1, 40), st.sets(st.integers(0, 300), max_size=6))
def test_recordings_and_breaks_between_the_steps_leave_every_batch_true(scripts, n_steps, length, breaks):
    """A recording is an episode of one more environment. After a break, an episode goes on from the state that it had."""
    obs = np.array([[len(scripts), 0, time] for time in range(length + 1)])
    steps = {"actions": obs[:-1, 2:] % 4, "rewards": reward_of(obs[:-1]), "masks": np.arange(4) != (obs[:-1, 2:] + 1) % 4}

    def interfere(buffer, index):
        if index in breaks and index % 2:
            buffer.experience.break_off()
        elif index in breaks:
            first_row = buffer.experience.end
            buffer.experience.append(episode_rows({"": obs}, steps, is_terminal=False))
            buffer.compute_states(first_row, sums_after, None, unscaled)

    buffer = filled(scripts, 300, n_steps, after_step=interfere)
    assert_true_to([*scripts, [-length]], buffer.sample(100, 4, 30, np.random.default_rng(0), unscaled))


def test_each_transition_is_as_likely_as_any_other():
    buffer, rng, counts = filled([[5, -2], [1, 18]], 500, 21), np.random.default_rng(0), Counter()
    for _ in range(40):
        batch = buffer.sample(420, 4, 8, rng, unscaled)
        counts.update(map(tuple, batch.sequences.observations[batch.rows][batch.before].tolist()))
    assert len(counts) == buffer.size() == 42
    assert list(counts.values()) == pytest.approx([400] * 42, abs=80)  # Four standard deviations.


def test_some_contexts_are_long_and_most_are_short():
    lengths = filled([[1000]], 2000, 900).sample(4000, 4, 64, np.random.default_rng(0), unscaled).sequences.lengths
    assert lengths.max() > 64 and np.median(lengths) < 25


def test_an_observation_is_stored_once_and_a_final_one_only_if_it_has_a_future():
    assert filled([[5, -3]], 100, 16).experience.end == 16 + 2


def sums_after(batch):
    rewards = np.add.reduceat(reward_of(batch.observations.numpy()), batch.lengths.cumsum() - batch.lengths)
    return (batch.states.pi[0] + torch.tensor(rewards).reshape(1, -1, 1),)


def test_each_sweep_of_refreshing_carries_a_change_one_state_further():
    buffer = filled([[60]], 100, 60)
    for n_sweeps in 1, 2, 3:
        buffer.refresh_states(10, lambda batch: (batch.states.pi[0] + 1,), unscaled)
        batch = buffer.sample(300, 4, 0, np.random.default_rng(0), unscaled).sequences
        firsts = batch.observations[batch.lengths.cumsum() - batch.lengths, 2] // STATE_EVERY
        assert {
            first for first, state in zip(firsts.tolist(), batch.states.pi[0].flatten(), strict=True) if state == first
        } == {*range(n_sweeps + 1)}


def saved(buffer):
    write_experience_file(file := io.BytesIO(), buffer.experience, ACTIONS)
    return file


def loaded(file, size=400):
    buffer = empty(size)
    fill_experience(buffer.experience, read_experience_file(file), OBSERVATIONS, ACTIONS)
    buffer.compute_states(0, sums_after, lambda time: (torch.zeros(1, 1, 1),), unscaled)
    return buffer


def test_a_ring_that_has_gone_round_is_saved_in_order_and_gets_its_states_back():
    scripts = [[40, -40], [-40, 40]]
    buffer = filled(scripts, 162, 240)  # It holds the last two episodes of each environment, whole.
    copy = loaded(saved(buffer))
    assert copy.size() == buffer.size() == 160
    assert_true_to(scripts, copy.sample(300, 4, 20, np.random.default_rng(0), unscaled))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda arrays: arrays.pop("times"), "`times` is missing"),
        (lambda arrays: arrays.update({"observations/": np.zeros((31, 2), np.int64)}), "does not fit"),
        (lambda arrays: arrays["ahead"].fill(50), "damaged"),
        (lambda arrays: arrays["actions"].fill(4), "do not allow"),
        (lambda arrays: arrays["rewards"].fill(np.nan), "damaged"),
        (lambda arrays: arrays.update(format=2), "later release"),
        (lambda arrays: arrays.update(reset_memory=False), "reset_memory=False"),
        (lambda arrays: arrays.update(rewards=np.array([print], object)), "damaged"),
    ],
)
def test_a_file_that_does_not_fit_is_named(change, words):
    arrays, file = dict(np.load(io.BytesIO(saved(filled([[50]], 100, 30)).getvalue()))), io.BytesIO()
    change(arrays)
    np.savez(file, **arrays)
    with pytest.raises(ValueError, match=words):
        loaded(file)


def test_a_file_with_more_steps_than_fit_or_without_its_end_is_refused():
    file = saved(filled([[50]], 100, 30))
    with pytest.raises(ValueError, match="holds 31 observations, but `buffer_size` is 20"):
        loaded(file, size=20)
    with pytest.raises(ValueError, match=r"not a whole file|damaged"):
        loaded(io.BytesIO(file.getvalue()[:-100]))
