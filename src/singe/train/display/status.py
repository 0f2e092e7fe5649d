"""The state that a learner shares with its display."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from singe.train.metrics.monitor import History


@dataclasses.dataclass
class Status:
    """A run's progress. The learner updates it in place, and the display reads it to draw."""

    epochs: int
    train_batches: int
    """In one epoch."""
    valid_batches: int
    """In one epoch; 0 without validation."""
    higher_is_better: Mapping[str, bool]
    """For each metric, by history key."""
    monitor: str
    history: History
    """The finished epochs, including those from before the run was resumed."""
    directory: str = ""
    epoch: int = 1
    split: str = "train"
    done: int = 0
    """Batches finished in this pass. A resumed pass starts above 0."""
    is_compiling: bool = False
    results: Callable[[], dict[str, float]] = dict
    """This pass's metrics so far, by history key. Too slow to call for every batch."""
    recent: Callable[[], dict[str, float]] = dict
    """Like `results`, but only for the batches since the last call. It gives a curve's points."""
    readings: Callable[[], dict[str, float]] = dict
    """`lr`, `items_per_second` and the gauges' values, by name."""
