"""Brings raw numbers to a scale that a network can learn from, whatever their units and tails."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.module import Module
from singe.tensor.base import Tensor
from singe.tensor.ops import arithmetic, creation, logic

_LARGEST = 1e300
"""Infinities become this, so that differences stay finite."""
_SMALLEST = 1e-300
_CLIP = 3
_SAMPLED_CELLS = 2_000_000
_SAMPLED_ROWS = 2_000


class Scaler(Module):
    """Raw numbers [rows, columns] -> their scaled values and their ranks, in float64.

    Values are centred on the median, divided by the interquartile range, and clipped smoothly, as
    in RealMLP. A rank goes from 0 to 1, linearly within each of up to `bins` bins between
    quantiles. A missing number has the value NaN, and the median's rank.
    """

    def __init__(self, columns: int, bins: int) -> None:
        self.median = creation.zeros((columns,), dtype=dtypes.float64)
        self.factor = creation.zeros((columns,), dtype=dtypes.float64)
        self.edges = creation.zeros((columns, bins), dtype=dtypes.float64)
        self.slopes = creation.zeros((columns, bins), dtype=dtypes.float64)
        """The inverse of each bin's width, or 0 for a bin that is not used."""

    def fitted(self, columns: Sequence[Array], rng: np.random.Generator) -> Self:
        found = {name: np.zeros(x.shape) for name, x in self.tensors().items()}
        rows, most = len(columns[0]), max(_SAMPLED_ROWS, _SAMPLED_CELLS // len(columns))
        sample = np.sort(rng.choice(rows, most, replace=False)) if rows > most else slice(None)
        for number, column in enumerate(columns):
            values = _sorted(column[sample])
            if not len(values) or values[0] == values[-1]:  # the sample may miss rare values
                values = _sorted(column)
            if len(values):
                found["median"][number], found["factor"][number] = _median_and_factor(values)
                edges = _edges(values, self.edges.shape[1])
                found["edges"][number, : len(edges) - 1] = edges[:-1]
                found["slopes"][number, : len(edges) - 1] = 1 / np.diff(edges).clip(_SMALLEST)
        return self.replace({name: creation.tensor(x, dtypes.float64) for name, x in found.items()})

    def forward(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        is_missing = logic.isnan(numbers)
        x = logic.where(is_missing, self.median, arithmetic.clip(numbers, -_LARGEST, _LARGEST))
        z = arithmetic.clip((x - self.median) * self.factor, -1e6, 1e6)
        values = logic.where(is_missing, math.nan, z / (1 + (z / _CLIP) ** 2).sqrt())
        passed = arithmetic.clip((x[..., None] - self.edges) * self.slopes, 0, 1).sum(-1)
        return values, passed / arithmetic.maximum(self.used_bins(), 1)

    def used_bins(self) -> Tensor:
        return (self.slopes > 0).astype(dtypes.float64).sum(-1)


def _sorted(column: Array) -> Array:
    """Its finite values."""
    values = column.astype(np.float64)
    return np.sort(values[np.isfinite(values)].clip(-_LARGEST, _LARGEST))


def _median_and_factor(values: Array) -> tuple[float, float]:
    """The factor of a constant column is 0, since nothing is known about its other values."""
    last = len(values) - 1
    spread = values[last - last // 4] - values[last // 4] or (values[-1] - values[0]) / 2
    return values[last // 2], 1 / spread if spread > _SMALLEST else 0


def _edges(values: Array, bins: int) -> Array:
    """Quantiles of sorted values, in which a frequent value counts for no more than one bin."""
    if not bins:
        return values[:1]
    starts = np.flatnonzero(np.r_[True, values[1:] != values[:-1]])
    distinct, counts = values[starts], np.diff(starts, append=len(values))
    if len(distinct) <= bins + 1:
        return distinct
    for _ in range(4):  # capping the counts shrinks the bins, and so the cap
        counts = np.minimum(counts, counts.sum() / bins)
    ranks = np.cumsum(counts) - counts / 2
    places = np.interp(np.linspace(ranks[0], ranks[-1], bins + 1), ranks, np.arange(len(ranks)))
    return np.unique(distinct[places.round().astype(np.int64)])
