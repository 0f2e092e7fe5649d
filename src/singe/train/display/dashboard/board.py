"""The dashboard display, which decides when to sample the run and when to redraw."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable
from time import monotonic, thread_time

from singe.train.display.base import Plain
from singe.train.display.dashboard import layout
from singe.train.display.dashboard.screen import Screen
from singe.train.display.dashboard.tracker import Tracker
from singe.train.display.status import Status

_SECONDS_BETWEEN_SAMPLES = 0.02
_SHARE_FOR_DRAWING = 0.02
_LONGEST_PAUSE = 5.0


class Dashboard(Plain):
    """Draws on the training thread between steps, so it never competes with a step for a core.

    During compilation or a long step, a ticker thread redraws to keep the clock running.
    """

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._tracker: Tracker | None = None
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._tick, name="singe-dashboard", daemon=True)
        self._next_sample = self._next_draw = math.inf
        self._is_stale = False
        """Whether the ticker drew the last frame. It cannot fetch new values."""

    def start(self, status: Status) -> None:
        super().start(status)
        self._tracker = Tracker(status, monotonic())
        self._next_sample = 0.0
        if self._screen.is_live:
            self._draw(self._tracker, monotonic)
            self._ticker.start()

    def update(self) -> None:
        if (now := monotonic()) < self._next_sample or (tracker := self._tracker) is None:
            return
        with self._lock:
            tracker.sample(now)
            # Always sample the first batch, so that the curves show the initial values.
            self._next_sample = now + _SECONDS_BETWEEN_SAMPLES if tracker.has_moved else 0.0
            if not self._screen.is_live:
                super().update()
            elif now >= self._next_draw or self._is_stale or self._status.is_compiling:
                self._is_stale = False
                self._draw(tracker, monotonic, fetch=True)

    def say(self, line: str) -> None:
        self._screen.say(line)

    def epoch_ended(self, line: str) -> None:
        if self._tracker is not None:
            with self._lock:
                self._tracker.read_history()
        if not self._screen.is_live:
            super().epoch_ended(line)

    def close(self, outcome: str) -> None:
        self._closed.set()
        tracker, self._tracker, frame = self._tracker, None, []
        with self._lock:
            try:
                if tracker is not None and tracker.status.epochs:
                    tracker.read_history()
                    frame = self._page(tracker).summary(outcome)
            finally:
                # An error from a closed terminal must not hide why the run ended.
                with contextlib.suppress(OSError):
                    self._screen.close(frame)
        if self._ticker.is_alive():
            self._ticker.join()

    def _page(self, tracker: Tracker) -> layout.Page:
        return layout.Page(tracker, self._screen.symbols, *self._screen.size(), monotonic())

    def _draw(self, tracker: Tracker, clock: Callable[[], float], fetch: bool = False) -> None:
        began = clock()
        if fetch:
            tracker.read_values()
        with contextlib.suppress(OSError):  # a failed redraw must not end the run
            self._screen.draw(self._page(tracker).live())
        pause = min((clock() - began) / _SHARE_FOR_DRAWING, _LONGEST_PAUSE)
        self._next_draw = monotonic() + max(pause, self._screen.seconds_between_draws)

    def _tick(self) -> None:
        patience = self._screen.seconds_between_draws
        while not self._closed.wait(patience):
            with self._lock:
                if (tracker := self._tracker) is None:
                    return
                tracker.note_compiling()
                if monotonic() >= self._next_draw + patience:
                    self._is_stale = True
                    # Count only CPU time: waiting for the GIL costs the training thread nothing.
                    self._draw(tracker, thread_time)
