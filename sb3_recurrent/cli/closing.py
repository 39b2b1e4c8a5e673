"""Closing environments whose workers may be dead, stuck or in mid-step."""

import time
from contextlib import suppress

from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_recurrent.checks import warn_user

_SECONDS_TO_CLOSE = 10


def close_environment(env: VecEnv) -> None:
    """Close an environment. A failure is only a warning, so that it does not hide what ended the run."""
    try:
        if isinstance(workers := env.unwrapped, SubprocVecEnv) and not workers.closed:
            _end_workers(workers)
        env.close()
    except Exception as error:
        warn_user(f"The environment failed to close ({type(error).__name__}: {error}).")


def _end_workers(workers: SubprocVecEnv) -> None:
    """Ask each worker to close, and kill those that do not in time.

    SB3's `close` stops at the first dead worker. After an interrupted step it waits for replies already read.
    """
    for remote in workers.remotes:
        with suppress(OSError):
            remote.send(("close", None))
    deadline = time.monotonic() + _SECONDS_TO_CLOSE
    for process, remote in zip(workers.processes, workers.remotes, strict=True):
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        remote.close()
    workers.closed = True
