"""A run's folder of checkpoints: writing, finding and pruning them."""

from __future__ import annotations

import bisect
import contextlib
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from singe import record
from singe.core import callsite
from singe.core.errors import FileError, FormatError
from singe.core.files import delete, naming, rename, replacing
from singe.train.errors import RunConflict
from singe.train.metrics.monitor import Entry, History
from singe.train.run import checkpoint_format
from singe.train.run import history as histories
from singe.train.run.checkpoint import Checkpoint, M
from singe.train.run.logs import strict_json

_NAME = re.compile(r"epoch-(\d+)-step-(\d+)(?:-batch-(\d+))?\.safetensors")


class _File(NamedTuple):
    epoch: int
    batch: float
    """Infinite for the end of the epoch."""
    path: Path

    def ends(self, epoch: int) -> bool:
        return (self.epoch, self.batch) == (epoch, math.inf)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._kept: list[_File] | None = None
        """A cached listing of the folder, since a run may keep thousands of checkpoints."""

    def paths(self) -> list[Path]:
        """Oldest first."""
        return [file.path for file in self._files()]

    def write(self, checkpoint: Checkpoint[Any], earlier: histories.Reference | None) -> None:
        """Write and read back, so that older ones are never pruned in favour of a bad one."""
        file = self._file_of(checkpoint)
        parts, metadata = checkpoint_format.parts_and_metadata(checkpoint, earlier)
        record.save(parts, file.path, metadata=metadata)
        try:
            record.load(file.path)
        except FormatError as error:
            with naming(file.path, "delete"):
                delete(file.path)
            raise _misread(error) from error
        if self._kept is not None:
            bisect.insort(self._kept, file)

    def complete(self, history: History, best_epoch: int) -> None:
        """Write the full history into the best and the newest checkpoint files."""
        *older, newest = self._files()
        for file in older:
            if file.ends(best_epoch):
                with contextlib.suppress(FormatError):  # best.safetensors has its model
                    _complete(file.path, history)
        _complete(newest.path, history)

    def prune(self, keep: int, best_epoch: int) -> None:
        if self._kept is None:
            self._kept = self._files()
        old = self._kept[:-keep]
        for file in old:
            if not file.ends(best_epoch):
                with naming(file.path, "delete"):
                    delete(file.path)
        self._kept[: len(old)] = [file for file in old if file.ends(best_epoch)]

    def newest(self, like: Checkpoint[M]) -> Checkpoint[M]:
        """Load the newest intact checkpoint. Newer, damaged ones are renamed with a warning."""
        damaged: list[tuple[Path, FormatError]] = []
        for path in reversed(self.paths()):
            try:
                contents = record.load(path)
            except FormatError as error:
                damaged.append((path, error))
                continue
            checkpoint = checkpoint_format.restored(contents, like)
            for bad, cause in damaged:
                callsite.warn(f"{cause} Going back to the checkpoint of {checkpoint.place}.")
                with naming(bad, "rename"):
                    rename(bad, bad.with_suffix(".damaged"))
            return checkpoint
        raise RunConflict(f"no checkpoint in {self._folder} is whole: {damaged[0][1]}")

    def of_entry(self, entry: Entry, later: Checkpoint[M]) -> Checkpoint[M] | None:
        """Load the checkpoint of `entry`, an epoch in `later`'s history, if it exists intact."""
        for file in self._files():
            if file.ends(entry["epoch"]):
                with contextlib.suppress(FormatError):
                    contents = record.load(file.path)
                    found = checkpoint_format.restored(
                        contents, later, later.entries[: entry["epoch"]]
                    )
                    # In a folder of copied checkpoints, it may belong to another run.
                    if strict_json(contents.metadata["history"][-1]) == strict_json(entry):
                        return found
        return None

    def _file_of(self, checkpoint: Checkpoint[Any]) -> _File:
        epoch, batch = checkpoint.epoch + bool(checkpoint.batch), checkpoint.batch
        name = f"epoch-{epoch:04}-step-{checkpoint.step:08}{f'-batch-{batch:06}' if batch else ''}"
        return _File(epoch, batch or math.inf, self._folder / f"{name}.safetensors")

    def _files(self) -> list[_File]:
        with naming(self._folder, "read"):
            paths = list(self._folder.iterdir()) if self._folder.exists() else []
        matches = ((_NAME.fullmatch(path.name), path) for path in paths)
        return sorted(_File(int(m[1]), float(m[3] or "inf"), path) for m, path in matches if m)


def _misread(error: FormatError) -> FileError:
    return FileError(f"a checkpoint did not read back as it was written: {error}")


def _complete(path: Path, history: History) -> None:
    if (whole := checkpoint_format.with_whole_history(record.load(path), history)) is None:
        return
    with replacing(path) as file:
        file.write(whole)
        file.flush()
        try:
            record.load(file.name)  # verify before replacing what may be the only checkpoint
        except FormatError as error:
            raise _misread(error) from error
