import pytest

from sb3_recurrent import DecaySchedule, StepSchedule


def test_steps_down_to_the_floor():
    schedule = StepSchedule(0.6, decrement=0.1, every=0.25, floor=0.35)
    values = [schedule(remaining) for remaining in (1, 0.76, 0.75, 0.51, 0.5, 0.25, 0)]
    assert values == pytest.approx([0.6, 0.6, 0.5, 0.5, 0.4, 0.35, 0.35])


def test_rounding_never_delays_a_drop():
    schedule = StepSchedule(10, decrement=1, every=0.1, floor=0)
    assert [schedule(1 - tenths / 10) for tenths in range(11)] == list(range(10, -1, -1))


@pytest.mark.parametrize(
    ("name", "value"), [("decrement", -0.1), ("every", 0), ("every", 10_000), ("floor", 0.7), ("start", float("nan"))]
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        StepSchedule(**{"start": 0.6, "decrement": 0.1, "every": 0.25, "floor": 0.1, name: value})


@pytest.mark.parametrize(("name", "value"), [("halved_at", 0), ("floor", 2), ("start", "much")])
def test_a_decay_names_a_bad_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        DecaySchedule(**{"start": 1, "halved_at": 10, name: value})
