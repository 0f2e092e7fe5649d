"""Adding up the metrics' sums over an epoch, and finding the best epoch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.tensor.base import Tensor
from singe.train.metrics import Metric

Measures = dict[tuple[str, str], Any]
"""One batch's sums, by the name of the metric and of the sum."""
History = list[dict[str, Any]]


class Tally:
    """Running sums, kept in float64 so that a long epoch loses no precision."""

    def __init__(self, metrics: Sequence[Metric], split: str) -> None:
        self._metrics = metrics
        self._split = split
        self._sums: Measures = {}

    def add(self, measures: Measures) -> None:
        sums = self._sums
        for key, value in measures.items():
            if isinstance(value, Tensor):
                array = value._read()
                value = array.astype(np.float64) if array.ndim else float(array)
            sums[key] = sums.get(key, 0.0) + value

    @property
    def total_loss(self) -> float:
        """Not finite from the first batch on whose loss was not."""
        return float(self._sums["loss", "total"])

    def results(self) -> dict[str, float]:
        results: dict[str, float] = {}
        for metric in self._metrics if self._sums else ():
            sums = {
                name: np.asarray(value, np.float64)[()]
                for (owner, name), value in self._sums.items()
                if owner == metric.name
            }
            with np.errstate(divide="ignore", invalid="ignore"):  # nothing counted gives NaN
                results[f"{self._split}/{metric.name}"] = float(metric.compute(sums))
        return results


class Monitor(NamedTuple):
    """The entry of the history that decides which epoch is best."""

    key: str
    higher_is_better: bool

    def best_epoch(self, history: History) -> int:
        """The earliest of the best. NaN is worse than any number."""

        def badness(entry: Mapping[str, Any]) -> float:
            value = float(entry[self.key])
            return math.inf if math.isnan(value) else -value if self.higher_is_better else value

        return int(min(history, key=badness)["epoch"])
