"""A progress bar for episodes that are played side by side, in rounds."""

from typing import Any

from tqdm.auto import tqdm


class Progress:
    """Counts finished episodes on the standard error stream. It shows only after a while, and vanishes at the end.

    It shows the steps too, so that it moves while no episode ends.
    """

    def __init__(self, title: str, n_episodes: int, is_shown: bool = True) -> None:
        options: dict[str, Any] = {"delay": 1, "mininterval": 0.5, "miniters": 0, "leave": False, "disable": not is_shown}
        self._bar = tqdm(desc=title, total=n_episodes, unit="episode", smoothing=0, **options)
        self._n_episodes, self._n_earlier, self._n_steps = n_episodes, 0, 0

    def step(self, n_finished: int) -> None:
        """Note a step, after which this many of the round's episodes have ended."""
        self._n_steps += 1
        self._bar.set_postfix_str(f"step {self._n_steps:,}", refresh=False)
        self._bar.update(min(self._n_earlier + n_finished, self._n_episodes) - self._bar.n)

    def finish(self, n_episodes: int) -> None:
        """End a round of this many episodes."""
        self._n_earlier += n_episodes

    def close(self) -> None:
        self._bar.close()
