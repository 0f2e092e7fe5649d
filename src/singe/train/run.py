"""A run's folder.

Only `config.json` and `checkpoints/` are ever read to continue a run. The other files follow from
them, and are written again on resuming, so a crash between two writes leaves nothing stale.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from singe import record
from singe._version import __version__
from singe.core.errors import FileError, FormatError
from singe.core.files import PARTIAL_SUFFIX, naming, sync_folder, write_atomically
from singe.train import setup
from singe.train.checkpoints import Checkpoint, Checkpoints, M
from singe.train.errors import RunConflict
from singe.train.tally import History, Monitor

VERSION = 1
CONFIG, CHECKPOINTS, LOG = "config.json", "checkpoints", "train.log"
LAST, BEST = "model.safetensors", "best.safetensors"
HISTORY, METRICS = "history.json", "metrics.jsonl"
_RESULTS = (LAST, BEST, HISTORY, METRICS)
_VERSION_KEY = "singe_run_format"


def new_folder() -> Path:
    """A folder under `runs/` that nobody else has, named after the time."""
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
    def __init__(self, folder: Path, keep: int, monitor: Monitor) -> None:
        self._folder = folder.absolute()  # a step or a dataset may change the working directory
        self._keep = keep
        self._monitor = monitor
        self._checkpoints = Checkpoints(self._folder / CHECKPOINTS)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The system releases it if the process dies."""
        import filelock

        if self._folder.is_file():
            raise FileError(f"{self._folder} is a file, but a run needs a folder.")
        with naming(self._folder, "use the folder"):
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self._folder / ".lock", timeout=0)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise FileError(f"{self._folder} is in use by another training run.") from None
        try:
            yield
        finally:
            lock.release()

    def move_aside(self) -> Path | None:
        """Move the run's own files to a new folder beside this one, if there are any."""
        present = self._present(CHECKPOINTS, *_RESULTS, LOG, CONFIG)
        if not present:
            return None
        folder = self._folder.resolve()
        aside = _create_first_free(folder.with_name(f"{folder.name}-old"))
        for name in present:
            with naming(folder / name, "move"):
                (folder / name).rename(aside / name)
        sync_folder(folder)
        return aside

    def open(self, current: setup.Setup, start: Checkpoint[M]) -> Checkpoint[M]:
        """Where to go on from: the newest checkpoint, or `start` if the run has none."""
        stored = self._stored_setup()
        if not self._checkpoints.exist():
            if results := self._present(*_RESULTS):
                raise RunConflict(f"{self._folder} holds {results[0]}, but no checkpoint.")
            self._write_json(CONFIG, {_VERSION_KEY: VERSION, "singe": __version__, **current})
            self._remove_partial_files()
            return start
        if stored is None:
            raise RunConflict(f"{self._folder} holds checkpoints, but no {CONFIG}.")
        if changes := setup.differences(stored, current):
            raise RunConflict(f"{self._folder} holds a run with another set-up: {changes}.")

        self._remove_partial_files()
        newest = self._checkpoints.newest(start)
        best_epoch = self._monitor.best_epoch(newest.history)
        if best_epoch != newest.epoch and (best := self._checkpoints.of_epoch(best_epoch, start)):
            self._write_model(BEST, best)
        self._publish(newest)
        return newest

    def commit(self, checkpoint: Checkpoint[Any]) -> None:
        self._checkpoints.write(checkpoint)
        self._publish(checkpoint)

    def log(self, line: str) -> None:
        path = self._folder / LOG
        with naming(path, "write"), path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")

    def _publish(self, checkpoint: Checkpoint[Any]) -> None:
        best_epoch = self._monitor.best_epoch(checkpoint.history)
        self._write_model(LAST, checkpoint)
        if best_epoch == checkpoint.epoch:
            self._write_model(BEST, checkpoint)
        history = _strict_json(checkpoint.history)
        self._write_json(HISTORY, history)
        write_atomically(self._folder / METRICS, *(f"{json.dumps(e)}\n".encode() for e in history))
        self._checkpoints.prune(self._keep, best_epoch)

    def _write_model(self, name: str, checkpoint: Checkpoint[Any]) -> None:
        record.save(checkpoint.model, self._folder / name, metadata=checkpoint.history[-1])

    def _write_json(self, name: str, value: Any) -> None:
        write_atomically(self._folder / name, f"{json.dumps(value, indent=2)}\n".encode())

    def _stored_setup(self) -> setup.Setup | None:
        path = self._folder / CONFIG
        with naming(path, "read"):
            if not path.exists():
                return None
            raw = path.read_bytes()
        try:
            stored = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise RunConflict(f"{path} is damaged: {error}.") from error
        if not isinstance(stored, dict) or not isinstance(stored.get(_VERSION_KEY), int):
            raise RunConflict(f"{path} does not belong to a singe run.")
        if stored[_VERSION_KEY] > VERSION:
            raise FormatError(
                f"{self._folder} has run format {stored[_VERSION_KEY]}, and singe {__version__} "
                f"reads up to {VERSION}. Upgrade singe."
            )
        return stored

    def _present(self, *names: str) -> list[str]:
        return [name for name in names if (self._folder / name).exists()]

    def _remove_partial_files(self) -> None:
        """Those of a process that was killed while it wrote."""
        for folder in (self._folder, self._folder / CHECKPOINTS):
            for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
                with naming(path, "delete"):
                    path.unlink()


def _strict_json(history: History) -> History:
    """JSON has no NaN and no infinity."""
    return [
        {key: value if math.isfinite(value) else None for key, value in entry.items()}
        for entry in history
    ]
