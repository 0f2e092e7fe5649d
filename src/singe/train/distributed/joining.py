"""Sends the run that rank 0 has opened to the other ranks. No shared file system is needed."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple

from singe import record
from singe.core.errors import ArgumentError
from singe.core.files import naming
from singe.module import Constant
from singe.module.traversal import rewrite
from singe.train.distributed import collectives
from singe.train.distributed.group import ProcessGroup
from singe.train.metrics.monitor import Monitor
from singe.train.run import checkpoints, fingerprint
from singe.train.run.checkpoints import Checkpoint, M
from singe.train.run.logs import Row
from singe.train.run.store import BEST
from singe.train.run.tensorboard import TensorBoard


def require_same(group: ProcessGroup, settings: dict[str, Any]) -> None:
    """Raise if the processes' settings differ, since they would hang or sum unrelated numbers."""
    if group.size == 1:
        return
    own = json.loads(json.dumps(settings))
    found = collectives.all_gather(
        group, fingerprint.compare(collectives.broadcast(group, own), own)
    )
    for rank, changes in enumerate(found):
        if changes:
            raise ArgumentError(
                f"Learner: from rank 0 to rank {rank}, {changes}. Give every process the same "
                "model, settings and whole loaders; the learner takes each one's shard."
            )


def broadcast_model(group: ProcessGroup, model: M) -> M:
    if group.size == 1:
        return model
    payload = group.broadcast(None if group.rank else record.dumps(model))
    return _broadcast_constants(group, record.loads(payload, like=model) if group.rank else model)


def _broadcast_constants(group: ProcessGroup, model: M) -> M:
    """Broadcast rank 0's constants. Records leave them out, but they may be random."""
    own = {path: x.detach() for path, x in model.tensors().items() if isinstance(x, Constant)}
    if not own:
        return model
    payload = group.broadcast(None if group.rank else record.dumps(own))
    if not group.rank:
        return model
    first = record.loads(payload, like=own)
    return rewrite(model, lambda path, x, _: x._with_values(first[path]) if path in first else x)


class _NoWriter:
    error: BaseException | None = None

    def wait(self) -> None:
        """Nothing is written."""


class RemoteRun(Generic[M]):
    """Replaces the run's folder on ranks other than 0. It keeps only the best model, in memory."""

    writer = _NoWriter()

    def __init__(self, monitor: Monitor, best: M | None, entry: dict[str, Any] | None) -> None:
        self.best = best
        self._entry = entry
        self._monitor = monitor

    def commit(self, checkpoint: Checkpoint[M], row: Row | None) -> None:
        if not checkpoint.batch:
            entry = checkpoint.entry
            if self._monitor.best([self._entry or entry, entry]) is entry:
                self.best, self._entry = checkpoint.model, entry

    def connect(self, boards: Sequence[TensorBoard], step: int) -> None:
        """Only rank 0 logs."""

    def log_row(self, row: Row) -> None:
        """Only rank 0 logs."""

    def log(self, line: str) -> None:
        """Only rank 0 logs."""


class Joined(NamedTuple, Generic[M]):
    directory: Path
    start: Checkpoint[M]
    remote_run: RemoteRun[M]


def announce(
    group: ProcessGroup, directory: Path, folder: Path, start: Checkpoint[M], best: Any
) -> None:
    """Rank 0's side of `join`. `best` is the best model's history entry."""
    if group.size == 1:
        return
    collectives.broadcast(group, [str(directory), best])
    group.broadcast(checkpoints.dumps(start))
    _broadcast_constants(group, start.model)
    if best is not None:
        with naming(folder / BEST, "read"):
            payload = (folder / BEST).read_bytes()
        group.broadcast(payload)


def join(group: ProcessGroup, like: Checkpoint[M], monitor: Monitor) -> Joined[M]:
    directory, entry = collectives.broadcast(group, list[Any]())
    start = checkpoints.restored(record.loads(group.broadcast(None)), like)
    start = dataclasses.replace(start, model=_broadcast_constants(group, start.model))
    best = None if entry is None else record.loads(group.broadcast(None), like=start.model)
    return Joined(Path(directory), start, RemoteRun(monitor, best, entry))
