"""Putting off Ctrl-C and SIGTERM until the run can be saved."""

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
        """The first that arrived."""
        self.is_urgent = False
        """Whether Ctrl-C has followed it, so that nothing is to be waited for."""
        self._process = os.getpid()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A program's own handlers stay. So do all off the main thread, which gets no signals."""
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
        elif number == signal.SIGINT:  # not SIGTERM, which launchers pass on as well
            self.is_urgent = True
            raise KeyboardInterrupt


def leave(number: int, advice: str) -> NoReturn:
    """End the program as the signal would have, but in a way that lets it clean up."""
    if number == signal.SIGINT:
        raise KeyboardInterrupt(advice)
    if advice:
        with contextlib.suppress(OSError):  # whatever read the output may have had the signal too
            print(f"Terminated. {advice}", file=sys.stderr, flush=True)
    raise SystemExit(128 + signal.SIGTERM)
