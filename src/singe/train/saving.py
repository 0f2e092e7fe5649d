"""Decides when a checkpoint goes to the run."""

from __future__ import annotations

from typing import Generic

from singe.train.distributed.stopping import Stopping
from singe.train.run.checkpoint import Checkpoint, M
from singe.train.run.logs import Row
from singe.train.run.memory import RemoteRun
from singe.train.run.store import Run


class Saver(Generic[M]):
    """With `checkpoint_seconds`, finished epochs wait here: the last, and the best since a save.

    The best is saved together with the next checkpoint, and before it. So a folder has the
    checkpoint of its history's best epoch, whenever the process is killed.
    """

    def __init__(
        self,
        run: Run | RemoteRun[M],
        stopping: Stopping,
        seconds: float | None,
        start: Checkpoint[M],
    ) -> None:
        self.latest = start
        """The newest checkpoint. It may not have been written yet."""
        self.unsaved_best: Checkpoint[M] | None = None
        self._is_saved = True
        self._run = run
        self._stopping = stopping
        self._seconds = seconds
        stopping.set_timer(seconds)

    def end_epoch(self, checkpoint: Checkpoint[M], row: Row, is_best: bool, is_due: bool) -> None:
        """`row` is the epoch's row of the log."""
        if is_best:
            self.unsaved_best = checkpoint
        if is_due or self._seconds is None or self._stopping.is_checkpoint_due:
            self.save(checkpoint, row)
        else:
            self.latest, self._is_saved = checkpoint, False
            self._run.log_row(row)

    def save(self, checkpoint: Checkpoint[M], row: Row | None = None) -> None:
        best = self.unsaved_best
        self._run.commit(
            [best, checkpoint] if best and best is not checkpoint else [checkpoint], row
        )
        self.latest, self.unsaved_best, self._is_saved = checkpoint, None, True
        self._stopping.set_timer(self._seconds)

    def flush(self) -> None:
        if not self._is_saved:
            self.save(self.latest)
