"""Loads the checkpoints with which `resume_from` starts a new run."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from singe import record
from singe.core.errors import ArgumentError, ArgumentTypeError, FileError
from singe.core.files import PathLike, at_home
from singe.train.metrics.monitor import Monitor
from singe.train.run import checkpoint_format, fingerprint
from singe.train.run.checkpoint import Checkpoint, M
from singe.train.run.checkpoints import Checkpoints


def checked(resume_from: PathLike | None) -> Path | None:
    if not isinstance(resume_from, str | os.PathLike | None):
        raise ArgumentTypeError(
            "Learner.fit: resume_from must be the path of a file in a run's checkpoints/, got "
            f"{type(resume_from).__name__}."
        )
    return None if resume_from is None else Path(at_home(resume_from))


def inherit(path: Path, like: Checkpoint[M], monitor: Monitor) -> list[Checkpoint[M]]:
    """The checkpoint at `path`, followed by its run's best earlier one, if that is better."""
    if not path.is_file():
        folders = (path / "checkpoints", path, path.parent)
        kept = [one for folder in folders if folder.is_dir() for one in Checkpoints(folder).paths()]
        hint = f" These are kept: {', '.join(map(str, kept[-5:]))}." if kept else ""
        raise FileError(f"resume_from: {path} is not a checkpoint's file.{hint}")
    start = checkpoint_format.restored(record.load(path), like)
    if start.batch and (changes := fingerprint.compare(start.batching, like.batching)):
        raise ArgumentError(
            f"resume_from: {path} is from the middle of an epoch, whose batches cannot change: "
            f"{changes}. Use a checkpoint from the end of an epoch."
        )
    found, siblings = [start], Checkpoints(path.parent)
    for entry in monitor.ranked(start.history):
        if entry["epoch"] == start.epoch and not start.batch:
            break
        if best := siblings.of_entry(entry, start):
            found.append(best)
            break
    return [dataclasses.replace(one, batching=like.batching) for one in found]
