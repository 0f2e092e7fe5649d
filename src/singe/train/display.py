"""Showing a run's progress."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Mapping

from singe.train.tally import Tally

CHOICES = ("auto", "plain", "none")


class Display:
    """Shows nothing. Subclasses override `say` and `_draw`."""

    _seconds_between_draws = math.inf
    _label = ""
    _batches = 0
    _next_draw = math.inf

    def say(self, line: str) -> None:
        """Show a line that stays."""

    def begin(self, label: str, batches: int) -> None:
        """Start a pass over a loader."""
        self._label, self._batches = label, batches
        self._next_draw = time.monotonic() + self._seconds_between_draws

    def advance(self, done: int, tally: Tally) -> None:
        """Called for every batch, so it does no work between draws."""
        if time.monotonic() >= self._next_draw:
            self._draw(done, format_results(tally.results()))
            self._next_draw = time.monotonic() + self._seconds_between_draws

    def close(self) -> None:
        """Leave the terminal as it was found."""

    def _draw(self, done: int, results: str) -> None:
        """Show how far the pass is."""


class Plain(Display):
    """Whole lines, for pipes and logs."""

    _seconds_between_draws = 30.0

    def say(self, line: str) -> None:
        print(line, flush=True)

    def _draw(self, done: int, results: str) -> None:
        self.say(f"{self._label}  batch {done}/{self._batches}  {results}")


def choose(choice: str) -> Display:
    if choice == "none":
        return Display()
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    if choice == "auto" and is_terminal and os.environ.get("TERM") not in ("dumb", "unknown"):
        from singe.train.live import Live  # rich is slow to import

        return Live()
    return Plain()


def format_results(results: Mapping[str, float]) -> str:
    """Such as `train loss 0.2100 accuracy 0.9400  valid loss 0.1900 accuracy 0.9500`."""
    splits: dict[str, str] = {}
    for key, value in results.items():
        split, _, name = key.partition("/")
        number = f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"
        splits[split] = f"{splits.get(split, split)} {name} {number}"
    return "  ".join(splits.values())
