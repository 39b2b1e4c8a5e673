"""Copies of an environment in a few worker processes, several in each."""

import io
import itertools
import multiprocessing
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any, NoReturn
from unittest.mock import patch

import cloudpickle
import gymnasium as gym
import numpy as np
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_recurrent.vec_env.copies import Copies
from sb3_recurrent.vec_env.episodes import restore_small_return
from sb3_recurrent.vec_env.slips import check_reset, slips_named

_SECONDS_TO_CLOSE = 10


class WorkerVecEnv(VecEnv):
    """Does what a `DummyVecEnv` of these environments would, with neighbouring ones sharing one of `n_workers` processes.

    An environment's error is raised here, and Ctrl-C leaves the workers running. They end with `close`, or when this object or
    its process does.
    """

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]], n_workers: int) -> None:
        borders = np.linspace(0, len(env_fns), min(n_workers, len(env_fns)) + 1).round().astype(int).tolist()
        self._shares = list(itertools.starmap(range, itertools.pairwise(borders)))
        self._pipes: list[Any] = []
        self._processes: list[Any] = []
        self._end_workers = weakref.finalize(self, _end, self._pipes, self._processes)
        self._owes_replies = self._has_started = False
        self._n_interrupts = 0
        try:
            for _ in self._shares:
                pipe, process = _start_worker()
                self._pipes.append(pipe)
                self._processes.append(process)
            makers = [cloudpickle.dumps([env_fns[index] for index in share]) for share in self._shares]
            given = [(dict(os.environ), own, np.random.randint(2**31 - 1)) for own in makers]
            observation_space, action_space, metadata = self._ask_each("make", given)[0]
            self._has_started = True
            super().__init__(len(env_fns), observation_space, action_space)
        except BaseException:
            self.close()
            raise
        self.metadata = metadata

    def __reduce__(self) -> NoReturn:
        raise TypeError("Environments in worker processes cannot be copied or pickled. To copy a model, `save` and `load` it.")

    def reset(self) -> Any:
        given = [
            ([self._seeds[index] for index in share], [self._options[index] for index in share]) for share in self._shares
        ]
        obs, infos = zip(*self._ask_each("reset", given), strict=True)
        self.reset_infos = list(itertools.chain(*infos))
        self._reset_seeds()
        self._reset_options()
        return _joined(obs)

    def step_async(self, actions: np.ndarray) -> None:
        self._send("step", [(actions[share.start : share.stop],) for share in self._shares])

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos, reset_infos = zip(*self._receive(), strict=True)
        self.reset_infos = list(itertools.chain(*reset_infos))
        return _joined(obs), np.concatenate(rewards), np.concatenate(dones), list(itertools.chain(*infos))

    def close(self) -> None:
        self._end_workers()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.from_each_worker(Copies.get_images)

    @property
    def n_workers(self) -> int:
        return len(self._shares)

    def from_each_worker(self, function: Callable[[Copies], Sequence[Any]]) -> list[Any]:
        """Call a function on each worker's environments, in that worker, and join the lists that it returns."""
        return list(itertools.chain(*self._ask_each("apply", [(function,)] * self.n_workers)))

    def has_attr(self, attr_name: str) -> bool:
        return all(self.env_method("has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._ask_environments("get_attr", indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._ask_environments("set_attr", indices, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._ask_environments("env_method", indices, method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._ask_environments("env_is_wrapped", indices, wrapper_class)

    def _ask_environments(self, method: str, indices: VecEnvIndices, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of `VecEnv` that takes `indices`, and return its results in their order."""
        everyone = range(self._shares[-1].stop)
        wanted = list(everyone) if indices is None else [everyone[index] for index in self._get_indices(indices)]
        asked = [[index - share.start for index in wanted if index in share] for share in self._shares]
        replies = self._ask_each("apply", [(methodcaller(method, *args, **kwargs, indices=own),) for own in asked])
        remaining = {share: iter(reply or itertools.repeat(None)) for share, reply in zip(self._shares, replies, strict=True)}
        return [next(results) for index in wanted for share, results in remaining.items() if index in share]

    def _ask_each(self, command: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        self._send(command, arguments)
        return self._receive()

    def _send(self, command: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        if not self._end_workers.alive:
            raise ValueError("These environments have been closed. Give the model new ones, with `set_env`.")
        was_interrupted, self._owes_replies = self._owes_replies, True
        self._n_interrupts += was_interrupted
        for worker, (pipe, own) in enumerate(zip(self._pipes, arguments, strict=True)):
            try:
                if was_interrupted:
                    mark = f"The end of interrupt {self._n_interrupts}."
                    skip_to_answer(pipe, ("echo", (mark,)), answer=(None, mark))
                pipe.send_bytes(cloudpickle.dumps((command, own)))
            except (EOFError, ConnectionError):
                raise self._death_of(worker) from None

    def _receive(self) -> list[Any]:
        replies = []
        for worker, pipe in enumerate(self._pipes):
            try:
                replies.append(pipe.recv())
            except (EOFError, ConnectionError):
                raise self._death_of(worker) from None
        self._owes_replies = False
        for trace, result in replies:
            if trace is not None:
                raise _error_from(*result) from _InWorker(f"\n{trace}")
        return [result for _, result in replies]

    def _death_of(self, worker: int) -> EOFError:
        process, share = self._processes[worker], self._shares[worker]
        process.join(1)
        advice = "The weights are intact: `save` them, or give `set_env` a function that makes the environment."
        if not self._has_started:
            advice = 'Each worker imports your script, so it must build the model under `if __name__ == "__main__":`.'
        return EOFError(
            f"The worker process of environments {share[0]} to {share[-1]} has ended, with the exit code {process.exitcode}. "
            f"Look for its error above; a negative code is a signal, and -9 often means that RAM ran out. {advice}"
        )


class _InWorker(Exception):
    """Shows where an error arose in a worker."""


class _Worker:
    """What a worker process does for each command."""

    env: Copies

    def make(self, variables: dict[str, str], makers: bytes, seed: int) -> tuple[Any, ...]:
        os.environ.clear()  # Python's server for new processes keeps those that it began with.
        os.environ.update(variables)
        set_random_seed(seed)  # For constructors that draw from the global generators.
        self.env = Copies(pickle.loads(makers))
        return self.env.observation_space, self.env.action_space, self.env.metadata

    def reset(self, seeds: list[int | None], options: list[dict[str, Any]]) -> tuple[Any, ...]:
        self.env._seeds, self.env._options = seeds, options
        if seeds[0] is not None:  # For environments that draw from the global generators, which the model has seeded at home.
            set_random_seed(seeds[0] % 2**32)
        with slips_named(self.env):
            obs = self.env.reset()
        check_reset(self.env)
        return obs, self.env.reset_infos

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        with slips_named(self.env):
            obs, rewards, dones, infos = self.env.step(actions)
        for index in dones.nonzero()[0].tolist():
            restore_small_return(self.env, index, infos[index])
        return obs, rewards, dones, infos, self.env.reset_infos

    def apply(self, function: Callable[[Copies], Any]) -> Any:
        return function(self.env)

    def echo(self, text: str) -> str:
        return text


def worker_context() -> Any:
    """Return the context of `multiprocessing` that starts workers."""
    # As in SB3. A plain fork would copy the locks of torch's threads.
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    if sys.platform == "linux":  # The workers then share one import of torch. Elsewhere it may not survive a fork.
        context.set_forkserver_preload([f"{__package__}.fork_server"])
    return context


def _start_worker() -> tuple[Any, Any]:
    """Return our end of a new worker's pipe, and its process."""
    context = worker_context()
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    # A new Python would import from the working folder first, which may be a stranger's run.
    with patch.dict(os.environ, PYTHONSAFEPATH="1"):
        process.start()
    theirs.close()
    return ours, process


def _serve(pipe: Any) -> None:
    """Answer each command with `(None, result)` or `(traceback, what describes the error)`, until the other end is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C to the workers too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    threading.Thread(target=_end_after_parent, daemon=True).start()
    worker = _Worker()
    try:
        with suppress(EOFError, ConnectionError):
            while True:
                pipe.send_bytes(_reply(worker, pipe.recv_bytes()))
    finally:
        if hasattr(worker, "env"):
            worker.env.close()


def _reply(worker: _Worker, message: bytes) -> bytes:
    try:
        command, arguments = pickle.loads(message)
        return _pickled((None, getattr(worker, command)(*arguments)))
    except Exception as error:
        pickled = b""
        with suppress(Exception):
            pickled = _pickled(error)
        return _pickled((traceback.format_exc(), (pickled, f"{type(error).__name__}: {error}")))


def _error_from(pickled: bytes, text: str) -> Exception:
    """Return a worker's error, or one with its text if it cannot pass between processes."""
    try:
        return pickle.loads(pickled)
    except Exception:
        return RuntimeError(text)


class _ReplyPickler(cloudpickle.Pickler):
    """Names a class of the user's script, so that it arrives as the script's own. The worker has only a copy of it."""

    def reducer_override(self, value: Any) -> Any:
        if (
            isinstance(value, type)
            and value.__module__ in ("__main__", "__mp_main__")
            and "<locals>" not in value.__qualname__
        ):
            return pkgutil.resolve_name, (f"__main__:{value.__qualname__}",)
        return super().reducer_override(value)


def _pickled(value: Any) -> bytes:
    stream = io.BytesIO()
    _ReplyPickler(stream, pickle.DEFAULT_PROTOCOL).dump(value)  # As `skip_to_answer` expects.
    return stream.getvalue()


def _end_after_parent() -> None:
    """End a worker whose simulator hangs, once the learner's process has been killed."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    time.sleep(_SECONDS_TO_CLOSE)
    os._exit(1)


def _end(pipes: list[Any], processes: list[Any]) -> None:
    for pipe in pipes:
        pipe.close()
    await_or_kill(processes)


def await_or_kill(processes: Sequence[Any]) -> None:
    """Let workers close their environments, and kill those that do not in time."""
    deadline = time.monotonic() + _SECONDS_TO_CLOSE
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()


def _joined(batches: Sequence[Any]) -> Any:
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def skip_to_answer(pipe: Any, question: Any, answer: Any) -> None:
    """Ask a worker a question, and throw away whatever it has sent before the answer."""
    if pipe is None:  # Gymnasium has closed it, after its worker's error.
        raise EOFError("A worker process has ended.")
    pipe.send(question)
    ending, received = pickle.dumps(answer), b""
    while not received.endswith(ending):
        # An interrupt may have come between a message's length and its content. Windows's pipes keep messages whole.
        chunk = pipe.recv_bytes() if os.name == "nt" else os.read(pipe.fileno(), 2**16)
        if not chunk:
            raise EOFError("A worker process has ended.")
        received = received[-len(ending) :] + chunk
