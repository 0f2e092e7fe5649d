"""The messages that `fit` prints before training and after an interruption."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from singe.train.display.base import printable
from singe.train.metrics.monitor import Monitor
from singe.train.plan import Plan
from singe.train.run.checkpoint import Checkpoint


def finished(
    directory: Path | None, state: Checkpoint[Any], plan: Plan, monitor: Monitor
) -> str | None:
    """A warning if the run has already finished, or else None."""
    best = monitor.best(state.history) if state.epoch else None
    if state.epoch >= plan.epochs:
        reason, wish = f"has already finished epoch {state.epoch}", "epochs"
    elif not state.batch and plan.is_out_of_patience(state.epoch, best):
        reason, wish = f"has already finished early, after epoch {state.epoch}", "patience"
    else:
        return None
    if directory is None:
        return f"this learner's run {reason}, so nothing is trained. Fit with restart=True."
    return (
        f"the run in {directory} {reason}, so nothing is trained. Ask for more {wish}, "
        "or use another directory."
    )


def opening(directory: Path | None, start: Checkpoint[Any], aside: Path | None) -> list[str]:
    place = directory or "memory"
    moved = [f"Moved the earlier run to {aside}."] if aside else []
    if start.epoch or start.batch:
        return [*moved, f"Continuing the run in {place} after {start.place}."]
    return [*moved, f"Starting a run in {place}."]


def sharding(plan: Plan, processes: int, batch_size: int | None) -> list[str]:
    """Messages about how batches are sharded. Empty for one device in one process."""
    shards = processes * len(plan.placements)
    if shards == 1:
        return []
    among = f"{processes} processes on " if processes > 1 else ""
    lines = [f"Each batch is split among {among}{', '.join(p.device for p in plan.placements)}."]
    if batch_size is not None and (empty := shards - batch_size) > 0:
        lines += [f"A batch_size of {batch_size} leaves {empty} of {shards} shards empty."]
    return lines


def how_to_continue(
    directory: Path | None, saved: Checkpoint[Any], is_named: bool, restart: bool
) -> str:
    """Advice on resuming. `is_named` is whether the user chose the directory."""
    if not (saved.epoch or saved.batch):
        return "Nothing was trained yet."
    how = "run the same command or code again"
    if directory is None:
        how = "call this learner's fit again"
    elif not is_named:
        how = f"fit with directory={str(directory)!r}"
    if restart:
        how += ", without restart=True"
    where = (
        "The run is only in memory," if directory is None else f"The run in {directory} is saved"
    )
    return printable(f"{where} after {saved.place}. To continue, {how}.")
