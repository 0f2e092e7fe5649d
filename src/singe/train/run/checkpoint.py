"""The state of a run at one moment."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Generic, TypeVar

from singe.module import Module
from singe.optim import Optimizer
from singe.train.metrics.metric_sums import Sums
from singe.train.metrics.monitor import Entry, History
from singe.train.metrics.ranking import Scores
from singe.train.plateau import PlateauState
from singe.train.run.callback_states import States
from singe.train.step.accumulator import Accumulator
from singe.train.step.average import Average

M = TypeVar("M", bound=Module)

# A checkpoint holds the latest history entries: as many as stay small next to its tensors.
_LEAST_ENTRIES, _MODEL_BYTES_PER_ENTRY = 8, 20_000
_MOST_VALUES = 200_000
"""In those entries, unless there is only one. Confusion matrices could overflow the header."""


@dataclasses.dataclass(frozen=True)
class Checkpoint(Generic[M]):
    """Everything needed to resume a run. Batch order and random draws follow from the counters."""

    model: M
    optimizer: Optimizer
    batching: dict[str, Any]
    """The loader and accumulation settings that `batch` refers to."""
    step: int = 0
    """The number of updates."""
    epoch: int = 0
    """The number of finished epochs."""
    entries: History = dataclasses.field(default_factory=list)
    """Its first `epoch` entries are the history. Later checkpoints append to the same list."""
    batch: int = 0
    """The batches done in the unfinished epoch. The fields below describe those batches."""
    accumulator: Accumulator | None = None
    sums: Sums = dataclasses.field(default_factory=dict)
    logged: Sums = dataclasses.field(default_factory=dict)
    """The sums as they were at the last row of the log."""
    scores: dict[str, Scores] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    average: Average | None = None
    plateau: PlateauState | None = None
    callbacks: States = dataclasses.field(default_factory=dict)

    @property
    def validated(self) -> M:
        """The model that validation is given, before `valid()`."""
        if self.average is None:
            return self.model
        return self.average.of(self.model, self.optimizer.updates)

    @property
    def history(self) -> History:
        """A copy of the history. Too slow to call in every epoch of a long run."""
        return self.entries[: self.epoch]

    @property
    def entry(self) -> Entry:
        """The history entry of the last finished epoch."""
        return self.entries[self.epoch - 1]

    @property
    def earlier_epochs(self) -> int:
        """How many early history entries go in the history log instead of in this file."""
        size = sum(x.size * x.dtype.numpy.itemsize for x in self.model.tensors().values())
        first = max(self.epoch - max(_LEAST_ENTRIES, size // _MODEL_BYTES_PER_ENTRY), 0)
        totals = itertools.accumulate(map(_values_in, reversed(self.entries[first : self.epoch])))
        return max(self.epoch - max(sum(total <= _MOST_VALUES for total in totals), 1), 0)

    @property
    def place(self) -> str:
        if self.batch:
            return f"batch {self.batch} of epoch {self.epoch + 1}"
        return f"epoch {self.epoch}"


def _values_in(entry: Entry) -> int:
    return sum(len(x) ** 2 if isinstance(x, list) else 1 for x in entry.values())
