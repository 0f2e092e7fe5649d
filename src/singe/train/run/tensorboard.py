"""Curves for TensorBoard."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from singe.core import extras
from singe.core.errors import ArgumentTypeError
from singe.core.files import PathLike, at_home, naming
from singe.train.metrics.monitor import numbers_of

FOLDER = "tensorboard"


class TensorBoard:
    """A callback that writes the rows of `metrics.jsonl` as curves over the number of updates.

    They go to `directory`, by default `tensorboard/` in the run's folder.
    """

    def __init__(self, directory: PathLike | None = None) -> None:
        if not isinstance(directory, str | os.PathLike | None):
            raise ArgumentTypeError(
                f"TensorBoard: directory must be a path, got {type(directory).__name__}."
            )
        _tensorboardx("")
        self.directory = None
        if directory is not None:
            self.directory = Path(at_home(directory)).absolute()

    def _open(self, run_folder: Path, step: int) -> EventFile:
        return EventFile(self.directory or run_folder / FOLDER, step)


class EventFile:
    """Writes events synchronously. `SummaryWriter` uses a thread, and hangs if that fails."""

    def __init__(self, folder: Path, step: int) -> None:
        """Start a file for a run that has made `step` updates."""
        self._events = _tensorboardx(".proto.event_pb2")
        self._summaries = _tensorboardx(".proto.summary_pb2")
        # TensorBoard reads the files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.singe"
        with naming(self._path, "write"):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = _tensorboardx(".record_writer").RecordWriter(str(self._path))
        self._add(file_version="brain.Event:2")
        # This hides what a killed process wrote after its last checkpoint.
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        self._add(step=step + 1, session_log=start)

    def write(self, row: Mapping[str, Any]) -> None:
        summary = self._summaries.Summary()
        for key, value in numbers_of(row).items():
            if key not in ("step", "batch"):
                tag = f"recent/{key.removeprefix('train/')}" if "batch" in row else key
                summary.value.add(tag=tag if "/" in key else f"run/{key}", simple_value=value)
        self._add(step=row["step"], summary=summary)
        with naming(self._path, "write"):
            self._file.flush()

    def close(self) -> None:
        with naming(self._path, "write"):
            self._file.close()

    def _add(self, **fields: Any) -> None:
        event = self._events.Event(wall_time=time.time(), **fields)
        with naming(self._path, "write"):
            self._file.write(event.SerializeToString())


def _tensorboardx(module: str) -> Any:
    return extras.require(
        f"tensorboardX{module}",
        package="tensorboardX",
        extra="tensorboard",
        needed_for="TensorBoard",
    )
