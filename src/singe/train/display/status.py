"""What a learner tells its display."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from singe.train.metrics.metric_sums import History


@dataclasses.dataclass
class Status:
    """Where a run is. The learner changes it in place, and a display reads it when it draws."""

    epochs: int
    train_batches: int
    """In one epoch."""
    valid_batches: int
    """In one epoch; 0 without validation."""
    higher_is_better: Mapping[str, bool]
    """By key of the history, for each metric of the model."""
    monitor: str
    history: History
    """The finished epochs, those of earlier processes too."""
    directory: str = ""
    epoch: int = 1
    split: str = "train"
    done: int = 0
    """Batches finished in this pass. A resumed pass starts above 0."""
    is_compiling: bool = False
    results: Callable[[], dict[str, float]] = dict
    """The metrics of this pass so far, by key of the history. Too slow for every batch."""
    recent: Callable[[], dict[str, float]] = dict
    """As `results`, for only the batches since this was last called: the next point of a curve."""
    readings: Callable[[], dict[str, float]] = dict
    """By name: `lr`, `items_per_second`, and what the gauges of `system.py` read."""
