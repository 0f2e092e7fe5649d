"""Showing a run's progress."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from time import monotonic
from typing import Any

from singe.core.errors import ArgumentError
from singe.train.display.status import Status
from singe.train.metrics.monitor import numbers_of

_CHOICES = ("auto", "dashboard", "plain", "none")


class Display:
    """The base display, which shows nothing. All methods are called on the training thread."""

    def start(self, status: Status) -> None:
        """Start showing `status`."""

    def update(self) -> None:
        """Called after every batch, so it must be cheap unless a redraw is due."""

    def say(self, line: str) -> None:
        """Print a permanent line."""

    def epoch_ended(self, line: str) -> None:
        """The history has a new entry, which `line` describes."""

    def close(self, outcome: str) -> None:
        """Restore the terminal. `outcome` is a phrase such as "finished"."""


class Plain(Display):
    """Prints whole lines and never redraws, for pipes and logs."""

    SECONDS_BETWEEN_LINES = 30.0

    _status: Status
    _next_line = math.inf

    def start(self, status: Status) -> None:
        self._status = status
        self._next_line = monotonic() + self.SECONDS_BETWEEN_LINES

    def update(self) -> None:
        if monotonic() >= self._next_line and self._status.done:
            status = self._status
            label = f"epoch {status.epoch}/{status.epochs}" if status.epochs else "evaluating"
            results = format_results(status.results())
            self.say(f"{label}  batch {status.done}/{batches_in_pass(status)}  {results}")
            self._next_line = monotonic() + self.SECONDS_BETWEEN_LINES

    def say(self, line: str) -> None:
        print(printable(line, encoding_of(sys.stdout)), flush=True)

    def epoch_ended(self, line: str) -> None:
        self.say(line)
        if self._next_line < math.inf:
            self._next_line = monotonic() + self.SECONDS_BETWEEN_LINES


def check_choice(choice: str) -> None:
    if choice not in _CHOICES:
        choices = ", ".join(map(repr, _CHOICES))
        raise ArgumentError(f"Learner: display must be one of {choices}, got {choice!r}.")


def choose(choice: str) -> Display:
    if choice == "none":
        return Display()
    if choice == "plain":
        return Plain()
    from singe.train.display.dashboard import board, notebook, screen, terminal

    if notebook.is_running():
        return board.Dashboard(notebook.Notebook())
    if terminal.is_free():
        return board.Dashboard(terminal.Terminal())
    return Plain() if choice == "auto" else board.Dashboard(screen.Screen())


def batches_in_pass(status: Status) -> int:
    return status.train_batches if status.split == "train" else status.valid_batches


def encoding_of(stream: Any) -> str:
    return getattr(stream, "encoding", None) or "utf-8"


def printable(text: str, encoding: str = "utf-8") -> str:
    """Escape control codes, and characters that `encoding` cannot represent."""
    shown = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return "".join(shown).encode(encoding, "backslashreplace").decode(encoding)


def format_number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"


def format_results(results: Mapping[str, Any]) -> str:
    """Such as `train loss 0.2100 accuracy 0.9400  valid loss 0.1900 accuracy 0.9500`."""
    splits: dict[str, str] = {}
    for key, value in numbers_of(results).items():
        split, _, name = key.partition("/")
        splits[split] = f"{splits.get(split, split)} {name}".rstrip() + f" {format_number(value)}"
    return "  ".join(splits.values())
