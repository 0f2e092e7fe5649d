"""The dashboard's record of a run: curves, best values and speed."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from singe.train.display.base import batches_in_pass
from singe.train.display.status import Status

PLOTTED_READINGS = ("lr", "items_per_second")
_VALID_COST = 1 / 3
"""The cost of a validation batch relative to a training batch, which also runs backward."""


class Curve:
    """A curve of at most `LIMIT` points. Beyond that, neighbouring points are averaged."""

    LIMIT = 512

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []
        self._weights: list[int] = []
        self._start = self._spacing = 0.0

    def add(self, x: float, y: float) -> None:
        self._merge(x, y, 1)
        while len(self.points) > self.LIMIT:
            points, weights = self.points, self._weights
            self.points, self._weights = [], []
            extent = points[-1][0] - points[0][0]
            self._spacing = max(2 * self._spacing, 2 * extent / self.LIMIT)
            for point, weight in zip(points, weights, strict=True):
                self._merge(*point, weight)

    def _merge(self, x: float, y: float, weight: int) -> None:
        if not self.points or x > self._start + self._spacing:
            self._start = x
            self.points.append((x, y))
            self._weights.append(weight)
        elif math.isfinite(y):
            old_x, old_y = self.points[-1]
            self._weights[-1] = weight + (self._weights[-1] if math.isfinite(old_y) else 0)
            fraction = weight / self._weights[-1]
            mean = old_y * (1 - fraction) + y * fraction if fraction < 1 else y
            self.points[-1] = old_x + (x - old_x) * fraction, mean


class Best(NamedTuple):
    value: float
    epoch: int


class Tracker:
    """Collects the dashboard's data. Call `sample` and `read_values` on the training thread."""

    def __init__(self, status: Status, now: float) -> None:
        self.status = status
        self.curves: dict[str, Curve] = collections.defaultdict(Curve)
        """Keyed by history key or reading name. The x axis is in epochs."""
        self.latest: dict[str, float] = {}
        self.readings: dict[str, float] = {}
        self.best: dict[str, Best] = {}
        self.started = now
        self._epochs_read = 0
        self._plotted_to = 0.0
        self._point_batches = 0
        self._sampled: set[str] = set()
        self._mark: tuple[float, float] | None = None
        self._timed_seconds = self._timed_work = 0.0
        self.read_history()
        self._work_before = self.work_done
        self._plotted_to = max(self._plotted_to, self.position)

    @property
    def position(self) -> float:
        """How many epochs have been trained."""
        status = self.status
        fraction = status.done / max(status.train_batches, 1) if status.split == "train" else 1.0
        return status.epoch - 1 + fraction

    @property
    def epoch_work(self) -> float:
        """Work is counted in training batches."""
        return self.status.train_batches + self.status.valid_batches * _VALID_COST

    @property
    def total_work(self) -> float:
        return max(self.status.epochs, 1) * self.epoch_work

    @property
    def work_done(self) -> float:
        status = self.status
        within = status.done if status.split == "train" else self._validated(status.done)
        return max((status.epoch - 1) * self.epoch_work + within, self._finished_work)

    @property
    def has_moved(self) -> bool:
        return self.work_done > self._work_before

    def seconds_left(self) -> tuple[float, float] | None:
        """Estimates for this pass and for the whole run. None until some work has been timed."""
        if not self._timed_work:
            return None
        status, pace = self.status, self._timed_seconds / self._timed_work
        cost = 1 if status.split == "train" else _VALID_COST
        left = (batches_in_pass(status) - status.done) * cost, self.total_work - self.work_done
        return max(left[0], 0) * pace, max(left[1], 0) * pace

    def note_compiling(self) -> None:
        """Keep compilation time out of the speed estimate."""
        if self.status.is_compiling:
            self._mark = None

    def sample(self, now: float) -> None:
        """Extend the curves, and time the work since the last sample."""
        status, work = self.status, self.work_done
        if self._mark is not None and work > self._mark[1]:
            self._timed_seconds += now - self._mark[0]
            self._timed_work += work - self._mark[1]
        if self.has_moved and (self._mark is None or work > self._mark[1]):
            self._mark = now, work
        self.note_compiling()
        batches = round(min((self.position - self._plotted_to) * status.train_batches, status.done))
        # Skip a point that averages far fewer batches than the last one: it would be a spike.
        if status.split == "train" and batches > self._point_batches // 2:
            self._plotted_to, self._point_batches = self.position, batches
            self._extend(self.position, recent := status.recent())
            self._sampled.update(recent)

    def read_values(self) -> None:
        """Fetch the displayed numbers. This is too slow to do for every sample."""
        status = self.status
        readings = dict(status.readings())
        if status.epochs and status.split == "valid":
            readings.pop("items_per_second", None)  # keep showing the training speed
        self.readings |= readings
        if status.done:
            self.latest |= status.results()
            if status.split == "train":
                plotted = {k: self.readings[k] for k in PLOTTED_READINGS if k in self.readings}
                self._extend(self.position, plotted)

    def read_history(self) -> None:
        for entry in self.status.history[self._epochs_read :]:
            self._epochs_read += 1
            epoch, values = int(entry["epoch"]), results_of(entry, self.status)
            self.latest |= values
            for key, value in values.items():
                sign = -1 if self.status.higher_is_better[key] else 1
                is_best = key not in self.best or sign * value < sign * self.best[key].value
                if is_best and not math.isnan(value):
                    self.best[key] = Best(value, epoch)
                # Epochs that were sampled live already have finer points.
                if key not in self._sampled or self._plotted_to <= epoch - 1:
                    self.curves[key].add(epoch, value)
            self._plotted_to = max(self._plotted_to, epoch)

    @property
    def _finished_work(self) -> float:
        return self._epochs_read * self.epoch_work if self.status.epochs else 0

    def _validated(self, batches: int) -> float:
        return self.status.train_batches + batches * _VALID_COST

    def _extend(self, x: float, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            self.curves[key].add(x, value)


def results_of(entry: Mapping[str, Any], status: Status) -> dict[str, float]:
    """The metrics in a history entry, with None, which stands for NaN in JSON, made NaN again."""
    keys = (key for key in status.higher_is_better if key in entry)
    return {key: math.nan if entry[key] is None else float(entry[key]) for key in keys}
