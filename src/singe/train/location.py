"""Where a learner keeps its run: in a folder, in memory, or with rank 0."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Generic, Literal, NamedTuple

from singe import record
from singe.core.files import PathLike, at_home
from singe.train.distributed import joining
from singe.train.distributed.stopping import Stopping
from singe.train.metrics.monitor import Monitor
from singe.train.run import store
from singe.train.run.checkpoint import Checkpoint, M
from singe.train.run.fingerprint import Setup
from singe.train.run.memory import MemoryRun, RemoteRun


class Request(NamedTuple, Generic[M]):
    """The run that a call of `fit` asks for."""

    setup: Setup
    monitor: Monitor
    blank: Checkpoint[M]
    """Where a new run starts."""
    restart: bool
    resume_from: Path | None


class Opened(NamedTuple, Generic[M]):
    run: store.Run | RemoteRun[M]
    start: Checkpoint[M]
    aside: Path | None
    """Where `restart` moved the old run, if any."""


class Location(Generic[M]):
    def __init__(self, directory: PathLike | Literal[False] | None, keep: int) -> None:
        self.is_named = directory is not None
        self.directory = Path(at_home(directory)) if directory else None
        self._is_in_memory = directory is False
        self._keep = keep
        self._folder: Path | None = None
        """The absolute directory, fixed by the first `fit`, in case of a later `chdir`."""
        self._memory: RemoteRun[M] | None = None
        """Replaces the folder for `directory=False`, and on ranks other than 0."""

    def open(
        self, request: Request[M], stopping: Stopping, holding: contextlib.ExitStack
    ) -> Opened[M]:
        """Every process calls this. The run stays open for as long as `holding` does."""
        setup, monitor, blank, restart, source = request
        if stopping.group.rank:
            self.directory, start, self._memory = joining.join(stopping.group, blank, monitor)
            return Opened(self._memory, start, None)
        run: store.Run | MemoryRun[M]
        if self._is_in_memory:
            run = self._memory = holding.enter_context(contextlib.closing(self._in_memory(request)))
            start, aside = run.newest, None
        else:
            run = store.Run(self._own_folder(is_branch=source is not None), self._keep, monitor)
            holding.enter_context(run.locked(stopping.interruption))
            start, aside = run.open(setup, blank, restart, source)
        joining.announce(stopping.group, self.directory, run, start)
        return Opened(run, start, aside)

    def best(self, like: M) -> M | None:
        return self.stored(store.BEST, like) if self._memory is None else self._memory.best

    def stored(self, name: str, like: M) -> M | None:
        folder = self._folder or self.directory
        if folder is None or not (folder / name).exists():
            return None
        return record.load(folder / name, like=like)

    def _own_folder(self, is_branch: bool) -> Path:
        if self.directory is None or (is_branch and not self.is_named):
            self.directory, self._folder = store.new_folder(), None
        self._folder = self._folder or self.directory.absolute()
        return self._folder

    def _in_memory(self, request: Request[M]) -> MemoryRun[M]:
        setup, monitor, blank, restart, source = request
        run = self._memory
        if not restart and isinstance(run, MemoryRun) and run.is_continued_by(setup, source):
            return run
        return MemoryRun(monitor, setup, blank, source)
