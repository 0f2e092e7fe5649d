"""`metrics.jsonl` and `train.log`, the two files of a run that grow line by line."""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from singe.core.files import naming, sync, write_atomically
from singe.train.metrics.monitor import History
from singe.train.run.tensorboard import EventFile, TensorBoard

METRICS, LOG = "metrics.jsonl", "train.log"

Row = Mapping[str, Any]
"""A row with a `batch` key covers the batches since the last row. Other rows cover an epoch."""


class RunLogs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._boards: list[EventFile] = []

    def rewind(self, history: History, batch: int) -> None:
        """Drop the duplicate or partial rows, and those after `batch` of the unfinished epoch."""
        path, end = self._folder / METRICS, (len(history), batch)
        rows: dict[tuple[int, int], Row] = {_place(entry): entry for entry in history}
        with naming(path, "read"):
            lines = path.read_bytes().splitlines() if path.exists() else []
        for line in lines:
            with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):  # partial
                row = json.loads(line)
                if _place(row) <= end:
                    rows[_place(row)] = row
        write_atomically(path, b"".join(_line(rows[place]) for place in sorted(rows)))

    def connect(self, boards: Iterable[TensorBoard], step: int) -> None:
        for board in boards:
            self._boards.append(board._open(self._folder, step))

    def add(self, row: Row) -> None:
        self._append(METRICS, _line(row))
        for board in self._boards:
            board.write(row)

    def sync(self) -> None:
        """Sync the rows to disk, so that they are as durable as the checkpoint written next."""
        path = self._folder / METRICS
        with naming(path, "write"), path.open("ab") as file:
            sync(file)

    def note(self, line: str, when: float) -> None:
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
        self._append(LOG, f"{stamp} {line}\n".encode(errors="backslashreplace"))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for board in self._boards:
                stack.callback(board.close)

    def _append(self, name: str, line: bytes) -> None:
        path = self._folder / name
        with naming(path, "write"), path.open("ab") as file:
            file.write(line)


def strict_json(row: Row) -> dict[str, Any]:
    """Replace NaN and infinities, which JSON lacks, with None."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }


def _line(row: Row) -> bytes:
    return f"{json.dumps(strict_json(row))}\n".encode()


def _place(row: Row) -> tuple[int, int]:
    """A row's position: the number of finished epochs, and of batches after them."""
    epoch = int(row["epoch"])
    return (epoch - 1, int(row["batch"])) if "batch" in row else (epoch, 0)
