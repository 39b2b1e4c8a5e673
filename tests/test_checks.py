import warnings

import pytest

from sb3_recurrent.checks import NUMBER_TEXT, read_number, warn_user


@pytest.mark.parametrize(
    ("text", "value"),
    [("064", 64), ("100_000", 100000), ("1e5", 100000), ("1.5e3", 1500), ("2.0", 2.0), ("-3e-4", -0.0003), (".5", 0.5),
     ("1e30", 1e30), ("9007199254740993", 2**53 + 1)],
)  # fmt: skip
def test_numbers_as_people_write_them(text, value):
    assert NUMBER_TEXT.fullmatch(text)
    assert (read_number(text), type(read_number(text))) == (value, type(value))


@pytest.mark.parametrize("text", ["lin_0.001", "1_", "1.2.3", "e5", "nan", ""])
def test_other_text_is_no_number(text):
    assert not NUMBER_TEXT.fullmatch(text)


@pytest.mark.parametrize(("action", "n_shown"), [("error", 1), ("always", 1), ("ignore", 0)])
def test_advice_is_shown_at_the_users_line_and_never_raised(action, n_shown):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        warn_user("Advice.")
    assert [(str(it.message), it.filename) for it in caught] == [("Advice.", __file__)] * n_shown
