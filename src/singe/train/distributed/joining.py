"""Sends the run that rank 0 has opened to the other ranks. No shared file system is needed."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, Generic, NamedTuple

from singe import record
from singe.core.errors import ArgumentError
from singe.module import Constant
from singe.module.traversal import rewrite
from singe.train.distributed import collectives
from singe.train.distributed.group import ProcessGroup
from singe.train.metrics.monitor import Monitor
from singe.train.run import checkpoint_format, fingerprint
from singe.train.run.checkpoint import Checkpoint, M
from singe.train.run.memory import MemoryRun, RemoteRun
from singe.train.run.store import Run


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


class Joined(NamedTuple, Generic[M]):
    directory: Path | None
    start: Checkpoint[M]
    remote_run: RemoteRun[M]


def announce(
    group: ProcessGroup, directory: Path | None, run: Run | MemoryRun[M], start: Checkpoint[M]
) -> None:
    """Rank 0's side of `join`."""
    if group.size == 1:
        return
    collectives.broadcast(group, [directory and str(directory), run.best_entry, start.history])
    group.broadcast(checkpoint_format.dumps(start))
    _broadcast_constants(group, start.model)
    if run.best_entry is not None:
        group.broadcast(run.best_as_bytes())


def join(group: ProcessGroup, like: Checkpoint[M], monitor: Monitor) -> Joined[M]:
    directory, entry, history = collectives.broadcast(group, list[Any]())
    start = checkpoint_format.restored(record.loads(group.broadcast(None)), like, history)
    start = dataclasses.replace(start, model=_broadcast_constants(group, start.model))
    best = None if entry is None else record.loads(group.broadcast(None), like=start.model)
    return Joined(directory and Path(directory), start, RemoteRun(monitor, best, entry))
