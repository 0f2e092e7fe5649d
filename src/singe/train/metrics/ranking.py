"""The scores of an epoch, and the area under their ROC curve.

A histogram would give sums, but no fixed bins suit both confident and nearly equal scores. So the
rows are kept, and the area is exact. Past `EXACT_VALUES` they are reduced to quantiles, which merge
as in Munro and Paterson's algorithm: each level holds twice the rows of the one below.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from singe.core.backend import Array
from singe.tensor.base import Tensor

EXACT_VALUES = 1 << 22
QUANTILES = 1 << 13
"""Each level moves the area by at most 1 / QUANTILES."""

ROWS = "rows"

_EMPTY = np.zeros(0)


@dataclasses.dataclass(frozen=True)
class Rows:
    """A batch's part of `Scores`. `measure` gives it under the name `ROWS`, in place of a sum."""

    values: Tensor


class _Sample(NamedTuple):
    """Sorted scores that stand for `total` items, in equal parts. NaN comes last."""

    points: Array
    total: float


Summary = list[_Sample]
"""For each class in turn, the scores that it gave to other classes' items and to its own."""


class Scores(NamedTuple):
    """An immutable collection of rows. Each is a label, or -1 to leave it out, and then logits."""

    width: int
    chunks: list[Array]
    """Its first `used` are this collection's. Later collections append to the same list."""
    used: int = 0
    size: int = 0
    """The number of values in those chunks."""
    levels: tuple[Summary, ...] = ()
    """A level that is not in use is empty."""

    @classmethod
    def of(cls, rows: Array) -> Scores:
        return cls(rows.shape[1], []).added(rows)

    def added(self, rows: Array) -> Scores:
        chunks = self.chunks if len(self.chunks) == self.used else self.chunks[: self.used]
        chunks.append(np.array(rows, np.float64))
        grown = Scores(self.width, chunks, self.used + 1, self.size + rows.size, self.levels)
        return grown._summarized() if grown.size > EXACT_VALUES else grown

    def area(self) -> float:
        """The mean over the classes that have items both of their own and of other classes."""
        parts = [_summary(self._rows()), *filter(None, self.levels)]
        sides = [_weighted(samples) for samples in zip(*parts, strict=True)]
        pairs = zip(sides[::2], sides[1::2], strict=True)
        areas = [_area(*others, *own) for others, own in pairs if len(others[0]) and len(own[0])]
        return math.fsum(areas) / len(areas) if areas else math.nan

    def arrays(self) -> list[Array]:
        """The rows, and a vector for each level: its totals, and then its points."""
        vectors = (
            np.concatenate([[s.total for s in level], *(s.points for s in level)])
            for level in self.levels
        )
        return [self._rows(), *vectors]

    @classmethod
    def from_arrays(cls, rows: Array, *vectors: Array) -> Scores:
        samples, levels = 2 * len(_classes(rows.shape[1] - 1)), []
        for vector in vectors:
            totals = vector[:samples]
            ends = np.minimum(totals, QUANTILES).astype(np.int64).cumsum()
            points = np.split(vector[samples:], ends[:-1])
            levels.append(list(map(_Sample, points, totals.tolist())))
        return cls(rows.shape[1], [rows], 1, rows.size, tuple(levels))

    def _rows(self) -> Array:
        return np.concatenate([_EMPTY.reshape(0, self.width), *self.chunks[: self.used]])

    def _summarized(self) -> Scores:
        """Add the rows to the levels, as 1 is added to a binary number."""
        carry, levels = [_thinned([s]) for s in _summary(self._rows())], [*self.levels, []]
        free = next(number for number, level in enumerate(levels) if not level)
        for number in range(free):
            carry = [_thinned(pair) for pair in zip(levels[number], carry, strict=True)]
            levels[number] = []
        levels[free] = carry
        return Scores(self.width, [], levels=tuple(levels if levels[-1] else levels[:-1]))


def _classes(logits: int) -> Sequence[int]:
    return range(logits) if logits > 2 else [1]


def _summary(rows: Array) -> Summary:
    rows = rows[rows[:, 0] >= 0]
    labels, scores = rows[:, 0], rows[:, 1:]
    if scores.shape[1] > 1:
        with np.errstate(invalid="ignore"):
            powers = np.exp(scores - scores.max(1, keepdims=True))
            scores = powers / powers.sum(1, keepdims=True)

    def samples() -> Iterator[_Sample]:
        for label in _classes(scores.shape[1]):
            column = scores[:, min(label, scores.shape[1] - 1)]
            for chosen in (column[labels != label], column[labels == label]):
                yield _Sample(np.sort(chosen), len(chosen))

    return list(samples())


def _weighted(samples: Sequence[_Sample]) -> tuple[Array, Array]:
    """The samples' points in order, and how many items each stands for."""
    points = np.concatenate([sample.points for sample in samples])
    sizes = [len(sample.points) for sample in samples]
    weights = [sample.total / (size or 1) for sample, size in zip(samples, sizes, strict=True)]
    order = np.argsort(points, kind="stable")
    return points[order], np.repeat(weights, sizes)[order]


def _thinned(samples: Sequence[_Sample]) -> _Sample:
    """One sample for all these, of at most `QUANTILES` points."""
    (points, weights), total = _weighted(samples), sum(sample.total for sample in samples)
    if total <= QUANTILES:
        return _Sample(points, total)
    ranks = (np.arange(QUANTILES) + 0.5) * (total / QUANTILES)
    chosen = points[np.searchsorted(weights.cumsum(), ranks)]
    if np.isnan(points[-1]):
        chosen[-1] = np.nan
    return _Sample(chosen, total)


def _area(others: Array, other_weights: Array, own: Array, own_weights: Array) -> float:
    """The chance that an item of the class scores above another item. A tie counts half."""
    if np.isnan(others[-1]) or np.isnan(own[-1]):
        return math.nan
    below = np.concatenate([[0], other_weights.cumsum()])
    beaten = below[others.searchsorted(own, "left")] + below[others.searchsorted(own, "right")]
    return float((beaten * own_weights).sum() / (2 * below[-1] * own_weights.sum()))
