"""Signals that end a run: Ctrl-C, a scheduler's SIGTERM, a closed terminal."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_NUMBERS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


class Terminated(BaseException):
    """The command was ended by a signal other than Ctrl-C, and has tidied up."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class StopSignals:
    """A context in which each of the signals is a `KeyboardInterrupt`. After any but Ctrl-C, it ends with `Terminated`."""

    def __init__(self) -> None:
        self.received = 0
        """The number of the first signal that came."""
        self.is_holding = False
        """Whether a signal is only recorded, and interrupts nothing."""
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            for number in _NUMBERS:
                # An ignored signal, as under `nohup`, stays ignored.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, _: Any, error: BaseException | None, __: Any) -> None:
        self.is_holding = True
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        if self.received not in (0, signal.SIGINT) and not isinstance(error, Exception):
            raise Terminated(self.received) from None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Only record the signals that come inside."""
        was_holding, self.is_holding = self.is_holding, True
        try:
            yield
        finally:
            self.is_holding = was_holding

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        is_stopping = isinstance(sys.exc_info()[1], KeyboardInterrupt)  # A second signal must not cut the tidying up short.
        is_leaving = frame is not None and frame.f_code is self.__exit__.__code__  # Even before its first line.
        if not (self.is_holding or is_stopping or is_leaving):
            raise KeyboardInterrupt
