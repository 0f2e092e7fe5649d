"""Stores a run's history at a constant cost per epoch.

An intermediate checkpoint holds only the latest entries, and refers to a log for the earlier ones.
If that log is damaged, they are recovered from `history.json` or `metrics.jsonl`.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from singe.core import callsite
from singe.core.files import make_parents, naming, rename, sync, write_atomically
from singe.train.metrics.monitor import Entry, History, numbers_of
from singe.train.run.logs import METRICS, strict_json

HISTORY = "history.json"
LOG = "earlier-epochs.jsonl"
"""In `checkpoints/`. Unlike the other two files, it tells infinities from NaN."""

_CLOSING = b"\n]\n"
_UNREADABLE = (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError)


class Reference(TypedDict):
    """A checkpoint's reference to the history entries that are in the log."""

    epochs: int
    crc32: int
    best: Entry | None
    """Stored here so that the best model and `patience` do not depend on the log."""


class Log:
    def __init__(self, folder: Path) -> None:
        self._path = folder / LOG
        self._epochs = self._crc = 0
        self._size: int | None = None

    def extend(self, entries: History, epochs: int, best: Entry | None) -> Reference:
        """Write the first `epochs` entries to the log, and sync it to disk."""
        new = entries[self._epochs : epochs]
        if not _has_size(self._path, self._size):
            self._replace(b"".join(map(_line, entries[:epochs])))
        elif new:
            with naming(self._path, "write"), self._path.open("ab") as file:
                file.writelines(map(_line, new))
                sync(file)
        self._epochs, self._crc, self._size = epochs, _checksum(new, self._crc), _size(self._path)
        return Reference(epochs=epochs, crc32=self._crc, best=best and numbers_of(best))

    def _replace(self, lines: bytes) -> None:
        with naming(self._path, "write"):
            old = self._path.read_bytes() if self._path.exists() else b""
            if not (old.startswith(lines) or lines.startswith(old)):  # keep it for recovery
                rename(self._path, self._path.with_suffix(".damaged"))
        make_parents(self._path)  # by the clock, a run's first checkpoint may come this late
        write_atomically(self._path, lines)


class HistoryFile:
    """`history.json`. No checkpoint depends on it, so entries can be appended in place."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / HISTORY
        self._epochs = 0
        self._size: int | None = None

    def write(self, history: History) -> None:
        write_atomically(self._path, _indented(history))
        self._epochs, self._size = len(history), _size(self._path)

    def extend(self, entries: History, epochs: int) -> None:
        if not (self._epochs and self._size and _has_size(self._path, self._size)):
            self.write(entries[:epochs])
        elif new := entries[self._epochs : epochs]:
            with naming(self._path, "write"), self._path.open("r+b") as file:
                file.seek(self._size - len(_CLOSING))
                file.write(b"," + _indented(new).removeprefix(b"["))
                self._epochs, self._size = epochs, file.tell()


def completed(latest: History, reference: Reference, checkpoint: Path) -> History:
    """A checkpoint's full history. Entries missing from every file are NaN, with a warning."""
    folder, epochs = checkpoint.resolve().parent, reference["epochs"]
    for source in (_lines(folder / LOG), _listed(folder.parent), logged_epochs(folder.parent)):
        with contextlib.suppress(*_UNREADABLE):
            found = list(itertools.islice(source, epochs))
            if len(found) == epochs and _checksum(found) == reference["crc32"]:
                break
    else:
        callsite.warn(
            f"{checkpoint} keeps the history of epochs 1 to {epochs} in {folder / LOG}, which is "
            "missing, damaged or another run's. Their metrics are now NaN; the model and the "
            "optimizer are whole. To move such a checkpoint, copy its whole folder."
        )
        found = [dict.fromkeys(latest[0], math.nan) | {"epoch": n + 1} for n in range(epochs)]
    if any(None in entry.values() for entry in found):
        callsite.warn(
            f"{folder / LOG} is missing or damaged. The history was restored from the run's other "
            "files, so a metric that was infinite is now NaN."
        )
        found = [{key: math.nan if x is None else x for key, x in one.items()} for one in found]
    if (best := reference["best"]) is not None and best["epoch"] <= epochs:
        found[best["epoch"] - 1] |= best
    return found + latest


def logged_epochs(run: Path) -> Iterator[Entry]:
    """The epoch entries in `metrics.jsonl`. Non-finite values are None."""
    for row in _lines(run / METRICS):
        if "batch" not in row:
            metrics = {key: x for key, x in row.items() if key.startswith(("train/", "valid/"))}
            yield {"epoch": row["epoch"], **metrics}


def _listed(run: Path) -> Iterator[Entry]:
    yield from json.loads((run / HISTORY).read_bytes())


def _lines(path: Path) -> Iterator[Any]:
    """Parse a JSON Lines file, skipping partly written lines."""
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            yield json.loads(line)


def _line(entry: Entry) -> bytes:
    return f"{json.dumps(entry)}\n".encode()


def _indented(entries: History) -> bytes:
    """A line for each metric. `indent=` would give one to each count of a confusion matrix."""
    objects = (
        ",\n".join(f"    {json.dumps(key)}: {json.dumps(x)}" for key, x in entry.items())
        for entry in map(strict_json, entries)
    )
    text = ",\n".join(f"  {{\n{lines}\n  }}" for lines in objects)
    return b"[\n" + text.encode() + _CLOSING if entries else b"[]\n"


def _checksum(entries: History, start: int = 0) -> int:
    """A CRC of the entries that is the same whichever of the three files they came from."""
    return zlib.crc32(b"".join(_line(strict_json(entry)) for entry in entries), start)


def _size(path: Path) -> int:
    with naming(path, "read"):
        return path.stat().st_size


def _has_size(path: Path, size: int | None) -> bool:
    """Whether the file still has the size that we left. A user may have deleted or edited it."""
    return size is not None and path.exists() and _size(path) == size
