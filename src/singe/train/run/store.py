"""A run's folder.

Only `config.json` and `checkpoints/` determine how a run resumes. The other files are rewritten
from them on resuming, so a crash between two writes leaves nothing stale.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from singe import record
from singe._version import __version__
from singe.core.errors import FileError, FormatError
from singe.core.files import PARTIAL_SUFFIX, delete, naming, rename, sync_folder, write_atomically
from singe.train.errors import RunConflict
from singe.train.metrics.monitor import Entry, History, Monitor, numbers_of
from singe.train.run import fingerprint, history, locks, resuming, tensorboard
from singe.train.run.background import BackgroundWriter
from singe.train.run.checkpoint import Checkpoint, M
from singe.train.run.checkpoints import Checkpoints
from singe.train.run.history import HISTORY
from singe.train.run.logs import LOG, METRICS, Row, RunLogs, strict_json
from singe.train.signals import Interruption

VERSION = 1
CONFIG, CHECKPOINTS = "config.json", "checkpoints"
LAST, BEST, AVERAGE = "model.safetensors", "best.safetensors", "ema.safetensors"
_RESULTS = (LAST, BEST, AVERAGE, HISTORY)
VERSION_KEY, _ORIGIN_KEY = "singe_run_format", "resumed_from"


def new_folder() -> Path:
    """Create a new folder under `runs/`, named after the current time."""
    stamp = time.strftime("%Y-%m-%d-%H%M%S")
    return _create_first_free(Path("runs") / stamp)


def _create_first_free(path: Path) -> Path:
    with naming(path, "create"):
        path.parent.mkdir(parents=True, exist_ok=True)
        candidate, numbers = path, itertools.count(2)
        while True:
            try:
                candidate.mkdir()
            except FileExistsError:
                candidate = path.with_name(f"{path.name}-{next(numbers)}")
            else:
                return candidate


class Run:
    """Manages a run's files. After `open`, only the writer thread touches them."""

    writer: BackgroundWriter

    def __init__(self, folder: Path, keep: int, monitor: Monitor) -> None:
        self._folder = folder
        self._keep = keep
        self._monitor = monitor
        self._checkpoints = Checkpoints(folder / CHECKPOINTS)
        self._logs = RunLogs(folder)
        self._log = history.Log(folder / CHECKPOINTS)
        self._history_file = history.HistoryFile(folder)
        self._pending: tuple[History, int] | None = None
        """The newest checkpoint's entries and epoch, if its file lacks the full history."""
        self.best_entry: Entry | None = None
        """The entry of the history whose model is in `best.safetensors`."""
        self._has_average = False
        self._dropped = 0

    @contextlib.contextmanager
    def locked(self, interruption: Interruption) -> Iterator[None]:
        """Lock the folder until every queued write has finished."""
        ending = contextlib.ExitStack()
        self._lock = locks.take(self._folder, locks.LEARNER, "training run")
        ending.callback(self._lock.release)
        ending.callback(self._logs.close)
        ending.callback(self._finish)
        # The writer releases the lock, since a second Ctrl-C may end this thread's wait early.
        self.writer = BackgroundWriter(at_end=ending.close)
        try:
            yield
        except BaseException as error:
            self.writer.close(wait=not interruption.is_urgent)
            if self.writer.error not in (None, error):
                error.add_note(f"The run's last files could not be written: {self.writer.error}")
            raise
        self.writer.close()
        self.writer.wait()

    def open(
        self,
        current: fingerprint.Setup,
        start: Checkpoint[M],
        restart: bool,
        resume_from: Path | None,
    ) -> tuple[Checkpoint[M], Path | None]:
        """Return the checkpoint to start from, and where `restart` moved the old run, if any."""
        self._has_average = current["ema"] is not None
        is_new = restart or not self._checkpoints.paths()
        source = None if resume_from is None else resume_from.as_posix()
        inherited = []
        if is_new and resume_from is not None:  # before `restart` can move that file
            inherited = resuming.inherit(resume_from, start, self._monitor)
        aside = self._move_aside() if restart else None
        stored = self._stored_setup()
        if is_new:
            # A run that was killed before its first checkpoint leaves rows in its log.
            if results := self._present(*_RESULTS, *([METRICS] if stored is None else [])):
                raise RunConflict(f"{self._folder} holds {results[0]}, but no checkpoint.")
            header = {VERSION_KEY: VERSION, "singe": __version__, _ORIGIN_KEY: source}
            text = json.dumps(header | current, indent=2)
            write_atomically(self._folder / CONFIG, f"{text}\n".encode())
        elif stored is None:
            raise RunConflict(f"{self._folder} holds checkpoints, but no {CONFIG}.")
        elif source not in (None, stored.get(_ORIGIN_KEY)):
            raise RunConflict(
                f"resume_from starts a new run, but {self._folder} holds one that did not start "
                f"from {source}. To continue that one, leave resume_from out."
            )
        elif changes := fingerprint.differences(stored, current):
            raise RunConflict(f"{self._folder} holds a run with another set-up: {changes}.")

        self._remove_partial_files()
        if is_new:
            self._logs.rewind([], 0)
        for checkpoint in inherited:
            self._checkpoints.write(checkpoint, None)
        if self._checkpoints.paths():
            start = self._checkpoints.newest(start)
            self._logs.rewind(start.history, start.batch)
            self.best_entry = self._recover_best(start)
            self._publish(start)
            if start.earlier_epochs:
                self._complete(start.history)  # in case the last process was killed first
            self._log_earlier_epochs(start)
        return start, aside

    def connect(self, boards: Sequence[tensorboard.TensorBoard], step: int) -> None:
        self.writer.put(functools.partial(self._logs.connect, boards, step))

    def best_as_bytes(self) -> bytes:
        with naming(self._folder / BEST, "read"):
            return (self._folder / BEST).read_bytes()

    def commit(self, checkpoints: Sequence[Checkpoint[Any]], row: Row | None) -> None:
        """Queue checkpoints, oldest first. `row` is the log row of the epoch that the last ends."""
        dropped, self._dropped = self._dropped, 0
        self.writer.put(functools.partial(self._write, checkpoints, row, dropped))

    def has_log(self) -> bool:
        return True

    def log_row(self, row: Row) -> None:
        add = functools.partial(self._logs.add, row)
        if self.writer.offer(add):
            return
        if "batch" in row:
            self._dropped += 1
        else:  # an epoch's row is never left out
            self.writer.put(add)

    def log(self, line: str) -> None:
        note = functools.partial(self._logs.note, line, time.time())
        self._dropped += not self.writer.offer(note)

    def _write(self, checkpoints: Sequence[Checkpoint[Any]], row: Row | None, dropped: int) -> None:
        for checkpoint in checkpoints:
            self._write_checkpoint(checkpoint, row if checkpoint is checkpoints[-1] else None)
        self._publish(checkpoints[-1])
        if dropped:
            line = f"The disk was too slow, so {dropped} lines of the logs were left out."
            self._logs.note(line, time.time())

    def _write_checkpoint(self, checkpoint: Checkpoint[Any], row: Row | None) -> None:
        if self._lock.is_lost:
            raise FileError(
                f"this process has lost its lock on {self._folder}, and another may be training "
                "there now. Nothing more is written. Fit again to continue the run."
            )
        try:
            if row is not None:
                self._logs.add(row)
            self._logs.sync()
            earlier = self._log_earlier_epochs(checkpoint)
            self._checkpoints.write(checkpoint, earlier)
        except FileError as error:
            raise FileError(
                f"{str(error).rstrip('.')}. The checkpoint of {checkpoint.place} is not saved. "
                "Earlier ones are kept, and fitting again continues from them."
            ) from error
        self._pending = (checkpoint.entries, checkpoint.epoch) if earlier else None
        if not checkpoint.batch and self._monitor.improves(checkpoint.entry, self.best_entry):
            self._write_model(BEST, checkpoint)
            self.best_entry = checkpoint.entry

    def _log_earlier_epochs(self, checkpoint: Checkpoint[Any]) -> history.Reference | None:
        epochs = checkpoint.earlier_epochs
        return self._log.extend(checkpoint.entries, epochs, self.best_entry) if epochs else None

    def _finish(self) -> None:
        """Write the full history when training ends, unless the folder is no longer writable."""
        if self._pending is not None and self.writer.error is None and not self._lock.is_lost:
            entries, epoch = self._pending
            self._complete(entries[:epoch])
            self._history_file.write(entries[:epoch])

    def _complete(self, whole: History) -> None:
        self._checkpoints.complete(whole, self._best_epoch)

    @property
    def _best_epoch(self) -> int:
        return 0 if self.best_entry is None else int(self.best_entry["epoch"])

    def _recover_best(self, newest: Checkpoint[Any]) -> Entry | None:
        """Find the best epoch whose model still exists, and put it in `best.safetensors`."""
        stored = None
        with contextlib.suppress(FileError):
            stored = strict_json(record.load(self._folder / BEST).metadata)
        for entry in self._monitor.ranked(newest.history):
            if stored == strict_json(numbers_of(entry)):
                return entry
            if checkpoint := self._checkpoints.of_entry(entry, newest):
                self._write_model(BEST, checkpoint)
                return entry
        return None

    def _publish(self, checkpoint: Checkpoint[Any]) -> None:
        self._write_model(LAST, checkpoint)
        if self._has_average:
            self._write_model(AVERAGE, checkpoint)
        if self._pending is None:
            self._history_file.write(checkpoint.history)
        else:
            self._history_file.extend(*self._pending)
        self._checkpoints.prune(self._keep, self._best_epoch)

    def _write_model(self, name: str, checkpoint: Checkpoint[Any]) -> None:
        unfinished = {"epoch": checkpoint.epoch + 1, "batch": checkpoint.batch}
        metadata = unfinished if checkpoint.batch else numbers_of(checkpoint.entry)
        model = checkpoint.model if name == LAST else checkpoint.validated
        record.save(model, self._folder / name, metadata=metadata)

    def _move_aside(self) -> Path | None:
        """Move the run's own files to a new folder beside this one, if there are any."""
        present = self._present(CHECKPOINTS, *_RESULTS, METRICS, LOG, tensorboard.FOLDER, CONFIG)
        if not present:
            return None
        folder = self._folder.resolve()
        aside = _create_first_free(folder.with_name(f"{folder.name}-old"))
        for name in present:
            with naming(folder / name, "move"):
                rename(folder / name, aside / name)
        sync_folder(folder)
        return aside

    def _stored_setup(self) -> fingerprint.Setup | None:
        path = self._folder / CONFIG
        with naming(path, "read"):
            if not path.exists():
                return None
            raw = path.read_bytes()
        try:
            stored = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise RunConflict(f"{path} is damaged: {error}.") from error
        if not isinstance(stored, dict) or not isinstance(stored.get(VERSION_KEY), int):
            raise RunConflict(f"{path} does not belong to a singe run.")
        if stored[VERSION_KEY] > VERSION:
            raise FormatError(
                f"{self._folder} has run format {stored[VERSION_KEY]}, and singe {__version__} "
                f"reads up to {VERSION}. Upgrade singe."
            )
        return stored

    def _present(self, *names: str) -> list[str]:
        return [name for name in names if (self._folder / name).exists()]

    def _remove_partial_files(self) -> None:
        """Delete the temporary files of a process that was killed while writing."""
        for folder in (self._folder, self._folder / CHECKPOINTS):
            for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
                with naming(path, "delete"):
                    delete(path)
