"""Runs that have no folder: that of `directory=False`, and those of the ranks other than 0."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Generic

from singe import record
from singe.core.errors import ArgumentError
from singe.train.metrics.monitor import Entry, Monitor
from singe.train.run import fingerprint, resuming
from singe.train.run.checkpoint import Checkpoint, M
from singe.train.run.logs import Row
from singe.train.run.tensorboard import EventFile, TensorBoard


class _NoWriter:
    error: BaseException | None = None

    def wait(self) -> None:
        """Nothing is written."""


class RemoteRun(Generic[M]):
    """Replaces the run's folder on ranks other than 0. It keeps only the best model."""

    writer = _NoWriter()

    def __init__(self, monitor: Monitor, best: M | None, best_entry: Entry | None) -> None:
        self.best = best
        self.best_entry = best_entry
        self._monitor = monitor

    def commit(self, checkpoints: Sequence[Checkpoint[M]], row: Row | None) -> None:
        for checkpoint in checkpoints:
            if not checkpoint.batch and self._monitor.improves(checkpoint.entry, self.best_entry):
                self.best, self.best_entry = checkpoint.validated, checkpoint.entry
        if row is not None:
            self.log_row(row)

    def connect(self, boards: Sequence[TensorBoard], step: int) -> None:
        """Only rank 0 logs."""

    def has_log(self) -> bool:
        return False

    def log_row(self, row: Row) -> None:
        """Only rank 0 logs."""

    def log(self, line: str) -> None:
        """There is no log."""


class MemoryRun(RemoteRun[M]):
    """Also keeps the newest checkpoint, from which the learner's next `fit` continues."""

    def __init__(
        self, monitor: Monitor, setup: fingerprint.Setup, start: Checkpoint[M], origin: Path | None
    ) -> None:
        super().__init__(monitor, None, None)
        self.newest = start
        self._setup = setup
        self._origin = origin
        self._boards: list[EventFile] = []
        if origin is not None:
            inherited = resuming.inherit(origin, start, monitor)
            self.commit(inherited[::-1], None)

    def is_continued_by(self, setup: fingerprint.Setup, origin: Path | None) -> bool:
        if origin not in (None, self._origin) or not (self.newest.epoch or self.newest.batch):
            return False
        if changes := fingerprint.compare(self._setup, setup):
            raise ArgumentError(
                f"Learner.fit: this learner holds a run with another set-up: {changes}. Use "
                "fit(..., restart=True) to start again."
            )
        return True

    def commit(self, checkpoints: Sequence[Checkpoint[M]], row: Row | None) -> None:
        self.newest = checkpoints[-1]
        super().commit(checkpoints, row)

    def best_as_bytes(self) -> bytes:
        return record.dumps(self.best)

    def connect(self, boards: Sequence[TensorBoard], step: int) -> None:
        """The learner accepts only boards that have a directory of their own."""
        for board in boards:
            self._boards.append(board._open(Path(), step))

    def has_log(self) -> bool:
        return bool(self._boards)

    def log_row(self, row: Row) -> None:
        for board in self._boards:
            board.write(row)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            while self._boards:
                stack.callback(self._boards.pop().close)
