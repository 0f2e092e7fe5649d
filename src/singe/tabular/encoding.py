"""Turns a table's columns into raw numbers and the codes of categories."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from singe.config import Config
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ShapeError
from singe.tabular import cells
from singe.tabular.cells import Columns

_LEAST_COUNT = 2
"""A rarer category could only be learned by heart, so it shares the code for unknown ones."""
_MOST_CATEGORIES = 30_000
_DAY = 86_400
PERIODS = (_DAY, 7 * _DAY, 365.2425 * _DAY)


class Encoded(NamedTuple):
    """Columns are kept apart, since most are views of the caller's data."""

    numbers: list[Array]
    """Of any numeric type, with NaN for a missing value."""
    codes: list[Array]
    rows: int

    def matrices(self, rows: slice | Array) -> tuple[Array, Array]:
        """Some rows as `TableModel` takes them: float64 numbers, and int32 codes."""
        count = len(range(self.rows)[rows] if isinstance(rows, slice) else rows)

        def matrix(columns: list[Array], dtype: type) -> Array:
            return np.array([x[rows] for x in columns], dtype).reshape(len(columns), count).T

        return matrix(self.numbers, np.float64), matrix(self.codes, np.int32)


class Column(Config):
    """How one column is read.

    A time gives four numbers: itself, and its place in the day, the week and the year. A mixed
    column, in which most cells are numbers and some are text, gives both a number and a code. An
    empty one had no values to learn from, and so its cells are never read.
    """

    name: str
    kind: Literal["number", "time", "category", "mixed", "empty"]
    categories: tuple[str, ...] = ()
    """Their codes follow that of all other values. The empty name is that of a missing value."""

    @property
    def numbers(self) -> int:
        return {"category": 0, "time": 1 + len(PERIODS)}.get(self.kind, 1)

    @property
    def has_codes(self) -> bool:
        return self.kind in ("category", "mixed")


class Encoding(Config):
    """What was learned about a table's columns. `to_dict` gives it as plain data."""

    columns: tuple[Column, ...]

    @classmethod
    def fit(cls, table: Columns, categorical: Collection[str] = ()) -> Self:
        """The columns named in `categorical` hold categories, whatever their cells look like."""
        if unknown := [name for name in categorical if name not in table]:
            raise ArgumentError(f"there is no column {unknown[0]!r} to read as categories.")
        found = {
            name: _examine(cells.as_array(column), name in categorical)
            for name, column in table.items()
        }
        counts = sorted((n for _, seen in found.values() for n in seen.values()), reverse=True)
        least = max([_LEAST_COUNT, *(n + 1 for n in counts[_MOST_CATEGORIES:][:1])])
        columns = [
            Column(
                name=name, kind=kind, categories=tuple(x for x in sorted(seen) if seen[x] >= least)
            )
            for name, (kind, seen) in found.items()
        ]
        return cls(columns=tuple(columns))

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def numbers(self) -> int:
        return sum(column.numbers for column in self.columns)

    @property
    def coded(self) -> int:
        """The number of columns with codes."""
        return sum(column.has_codes for column in self.columns)

    @property
    def codes(self) -> int:
        """The number of different codes. No two columns share one."""
        return self.coded + sum(len(column.categories) for column in self.columns)

    @property
    def first_codes(self) -> list[int]:
        """Of each column with codes. It stands for an unknown value, and the categories follow."""
        counts = [1 + len(column.categories) for column in self.columns if column.has_codes]
        return [0, *itertools.accumulate(counts)][:-1]

    def encode(self, table: Columns) -> Encoded:
        """Columns are found by name, and any others are ignored."""
        if absent := [name for name in self.names if name not in table]:
            more = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
            raise ArgumentError(
                f"the table lacks the column {absent[0]!r}{more}, which the model was trained on."
            )
        lengths = {len(table[name]) for name in self.names}
        if len(lengths) != 1:
            raise ShapeError(f"the columns must have one length, but have {sorted(lengths)}.")
        numbers, codes, first_codes = list[Array](), list[Array](), iter(self.first_codes)
        for column in self.columns:
            values = cells.as_array(table[column.name])
            if column.numbers:
                numbers += _numbers(column, values)
            if column.has_codes:
                codes.append(next(first_codes) + _codes(column, values))
        return Encoded(numbers, codes, lengths.pop())


def _examine(column: Array, is_categorical: bool) -> tuple[Any, collections.Counter[str]]:
    """A column's kind, and how often each of its categories occurs."""
    seen, code = collections.Counter[str](), column.dtype.kind
    if code in "biufMm" and not is_categorical:
        is_empty = code in "fMm" and np.isnan(column[:1]).all() and np.isnan(column).all()
        return "empty" if is_empty else "time" if code == "M" else "number", seen
    distinct = cells.distinct(column)
    counted = list(zip(distinct.cells, distinct.counts().tolist(), strict=True))
    kind = "category" if is_categorical else _kind([x for x in counted if x[0] is not None])
    if kind in ("category", "mixed"):
        for cell, count in counted:
            seen[cells.name_of(cell)] += count
    return kind, seen


def _kind(counted: list[tuple[Any, int]]) -> str:
    """From the cells that are not missing, with their counts."""
    if not counted:
        return "empty"
    if all(cells.time_of(cell) is not None for cell, _ in counted):
        return "time"
    numeric = [(cell, count) for cell, count in counted if cells.number_of(cell) is not None]
    if len(numeric) == len(counted) and not any(isinstance(cell, str) for cell, _ in numeric):
        return "number"
    return "mixed" if 2 * sum(n for _, n in numeric) > sum(n for _, n in counted) else "category"


def _numbers(column: Column, values: Array) -> list[Array]:
    code = values.dtype.kind
    if column.kind == "empty":
        return [np.full(len(values), np.nan)]
    if column.kind == "time":
        times = cells.seconds(values) if code == "M" else _read(column, values, cells.time_of)
        return [times, *(times % period for period in PERIODS)]
    if code in "biufm":
        return [cells.seconds(values) if code == "m" else values]
    return [_read(column, values, cells.number_of)]


def _read(column: Column, values: Array, read: Callable[[Any], float | None]) -> Array:
    def checked(cell: Any) -> float:
        number = read(cell)
        if number is None and column.kind != "mixed":
            raise ArgumentError(
                f"the column {column.name!r} held {column.kind}s in training, but now holds "
                f"{str(cell)[:40]!r}. Mend that cell, or leave it empty if its value is unknown."
            )
        return math.nan if number is None else number

    return cells.distinct(values).converted(checked, np.float64)


def _codes(column: Column, values: Array) -> Array:
    known = {name: code for code, name in enumerate(column.categories, 1)}
    return cells.distinct(values).converted(lambda x: known.get(cells.name_of(x), 0), np.int32)
