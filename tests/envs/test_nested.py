import gymnasium as gym
import pytest
from gymnasium import spaces

from sb3_recurrent.envs import FlattenNestedObservation
from sb3_recurrent.envs.paths import flatten, is_nested, leaves, unflatten, unknown_paths

PART = spaces.Discrete(9)
SPACE = spaces.Dict(a=spaces.Tuple([PART, spaces.Dict(b=PART)]), c=PART)
NESTED, FLAT = {"a": (1, {"b": 0}), "c": 3}, {"a/0": 1, "a/1/b": 0, "c": 3}


def test_only_what_sb3_cannot_take_is_nested():
    assert [is_nested(space) for space in (PART, spaces.Dict(a=PART), spaces.Tuple([PART]), SPACE)] == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("space", [SPACE, spaces.Dict(leaves(SPACE))])
@pytest.mark.parametrize("value", [NESTED, FLAT])
def test_parts_are_named_by_their_paths(space, value):
    assert flatten(space, value) == FLAT


def test_unflatten_restores_the_form():
    assert unflatten(SPACE, FLAT) == NESTED


def test_missing_parts_are_left_out_and_unknown_ones_are_found():
    assert flatten(SPACE, {"a": (1,)}) == {"a/0": 1}
    assert unknown_paths(SPACE, {"a": (1, {"x": 2}, 3), "c": (0, 1), "cc": 4, "d": None}) == ["a/1/x", "a/2", "cc"]


def test_clashing_paths_are_refused():
    with pytest.raises(ValueError, match="same path"):
        leaves(spaces.Dict({"a/b": PART, "a": spaces.Dict(b=PART)}))


def test_the_wrapper_flattens_a_tuple():
    plain, wrapped = gym.make("Blackjack-v1"), FlattenNestedObservation(gym.make("Blackjack-v1"))
    assert wrapped.observation_space == spaces.Dict(dict(zip("012", plain.observation_space, strict=True)))
    assert wrapped.reset(seed=0)[0] == dict(zip("012", plain.reset(seed=0)[0], strict=True))
    assert wrapped.step(1)[0] == dict(zip("012", plain.step(1)[0], strict=True))


def test_the_wrapper_leaves_other_observations_alone():
    wrapped = FlattenNestedObservation(gym.make("FrozenLake-v1"))
    assert (wrapped.observation_space, wrapped.reset(seed=0)[0]) == (spaces.Discrete(16), 0)
