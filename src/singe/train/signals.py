"""Defers Ctrl-C and SIGTERM until the run can be saved."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Interruption:
    def __init__(self) -> None:
        self.signal: int | None = None
        """The first signal received."""
        self.is_urgent = False
        """Whether a further Ctrl-C has arrived, which means exit without waiting."""
        self._process = os.getpid()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Catch the signals, unless the program has its own handlers or this is another thread."""
        is_main = threading.current_thread() is threading.main_thread()
        taken = [n for n, usual in _DEFAULTS.items() if is_main and signal.getsignal(n) == usual]
        try:
            for number in taken:
                signal.signal(number, self._receive)
            yield
        finally:
            for number in taken:
                if signal.getsignal(number) == self._receive:
                    signal.signal(number, _DEFAULTS[number])

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a loader's worker, forked with this handler
            signal.signal(number, _DEFAULTS[number])
            signal.raise_signal(number)
        elif self.signal is None:
            self.signal = number
        elif number == signal.SIGINT:  # not SIGTERM, which a launcher may send twice
            self.is_urgent = True
            raise KeyboardInterrupt


def leave(number: int, advice: str) -> NoReturn:
    """End the program as the signal would have, but in a way that lets it clean up."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt(advice)
    if advice:
        with contextlib.suppress(OSError):  # the signal may have killed the pipe's reader too
            print(f"Terminated. {advice}", file=sys.stderr, flush=True)
    raise SystemExit(128 + signal.SIGTERM)
