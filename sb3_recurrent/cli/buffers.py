"""The replay buffer of a run of `RecurrentSAC`.

A run has one file for it, which each save replaces in one step. It holds nothing of the network, so it goes with any of
the run's models.
"""

import itertools
from contextlib import suppress
from pathlib import Path

from sb3_recurrent.algorithms.off_policy import RecurrentOffPolicyAlgorithm
from sb3_recurrent.checks import warn_user

BUFFER_FILE = "replay_buffer.pkl"
"""The name under which the zoo saves a buffer and looks for one. Ours are NumPy's `.npz` in spite of it."""


def resume_buffer(model: RecurrentOffPolicyAlgorithm, file: Path) -> None:
    """Load the run's own buffer. One that cannot be read is moved to where the next save does not replace it."""
    try:
        _load(model, file)
    except (ValueError, OSError) as error:
        numbered = (file.with_stem(f"{file.stem}_unread_{number}") for number in itertools.count(1))
        kept = file.rename(next(candidate for candidate in numbered if not candidate.exists()))
        warn_user(f"The replay buffer starts empty, and its file is kept as {kept.name}: {error}")
        return
    for draft in file.parent.glob(f".{file.name}.*.tmp"):  # A kill during a save leaves one, as large as the buffer.
        with suppress(OSError):
            draft.unlink()


def inherit_buffer(model: RecurrentOffPolicyAlgorithm, file: Path) -> None:
    """Load the buffer of the run that the model comes from, if it can be read. That run's files stay as they are."""
    try:
        _load(model, file)
    except (ValueError, OSError) as error:
        warn_user(f"The replay buffer starts empty: {error}")


def _load(model: RecurrentOffPolicyAlgorithm, file: Path) -> None:
    model.load_replay_buffer(file)
    print(f"Loaded {file}")
