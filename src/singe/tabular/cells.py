"""Reads the cells of a column as numbers, times or the names of categories."""

from __future__ import annotations

import datetime
import decimal
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.core.backend import Array

Cells = Sequence[Any] | Array
Columns = Mapping[str, Cells]
"""A table by columns. None, NaN, NaT, pandas' NA and an empty string mean a missing value."""

_PLAIN_NUMBERS = frozenset([int, float, bool, type(None)])
_NUMBERS = (numbers.Real, decimal.Decimal, np.bool_)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_SECOND = np.timedelta64(1, "s")


class Distinct(NamedTuple):
    """A column as its different cells, so that Python looks at each only once."""

    cells: list[Any]
    """None stands for a missing value."""
    positions: Array
    """For each row, the place of its cell in `cells`."""

    def counts(self) -> Array:
        return np.bincount(self.positions, minlength=len(self.cells))

    def converted(self, convert: Callable[[Any], Any], dtype: type) -> Array:
        values: Array = np.array([convert(cell) for cell in self.cells], dtype)[self.positions]
        return values


def as_array(cells: Cells) -> Array:
    """With a numeric type if all cells are plain numbers. NumPy would make text of a mixture."""
    if isinstance(cells, np.ndarray) and cells.dtype != object:
        return cells
    if _PLAIN_NUMBERS.issuperset(map(type, cells)):
        floats = np.array(cells, np.float64)
        if not (abs(floats) >= 2**53).any():  # long ids would be rounded into each other
            return floats
    return np.fromiter(cells, object, len(cells))


def distinct(column: Array) -> Distinct:
    if column.dtype.kind in "biufMm":
        unique, positions = np.unique(column, return_inverse=True)
        return Distinct([None if cell != cell else cell for cell in unique], positions)
    cells = column.tolist()
    try:
        places = dict.fromkeys(cells, 0)
    except TypeError:  # such as lists or dicts
        cells = [cell if is_missing(cell) else name_of(cell) for cell in cells]
        places = dict.fromkeys(cells, 0)
    places = {cell: place for place, cell in enumerate(places)}
    positions = np.fromiter(map(places.__getitem__, cells), np.int64, len(cells))
    return Distinct([None if is_missing(cell) else cell for cell in places], positions)


def is_missing(cell: Any) -> bool:
    if cell is None or isinstance(cell, str):
        return not cell
    try:
        return np.ndim(cell) == 0 and bool(cell != cell)
    except TypeError:  # pandas' NA is neither equal nor unequal to itself
        return True


def is_number(cell: Any) -> bool:
    return isinstance(cell, _NUMBERS)


def number_of(cell: Any) -> float | None:
    """NaN if it is missing, and None if it is no number. A duration counts in seconds."""
    if cell is None:
        return math.nan
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if isinstance(cell, np.timedelta64):
        return float(cell / _SECOND)
    if is_number(cell) or isinstance(cell, str):
        try:
            return float(cell)
        except (ValueError, OverflowError):
            pass
    return None


def time_of(cell: Any) -> float | None:
    """Seconds since 1970, in UTC if it has a zone. NaN if it is missing, and None if no time."""
    if cell is None:
        return math.nan
    if isinstance(cell, np.datetime64):
        return float(seconds(np.array(cell)))
    if isinstance(cell, str) and _DATE.match(cell):
        try:
            cell = datetime.datetime.fromisoformat(cell)
        except ValueError:
            return None
    if not isinstance(cell, datetime.date):
        return None
    if not isinstance(cell, datetime.datetime):
        cell = datetime.datetime.combine(cell, datetime.time())
    aware: datetime.datetime = cell if cell.tzinfo else cell.replace(tzinfo=datetime.UTC)
    return (aware - _EPOCH).total_seconds()


def seconds(times: Array) -> Array:
    """An array of times or durations as floats, with NaN for NaT."""
    if times.dtype.kind == "M":
        times = times.astype("datetime64[us]") - np.datetime64(0, "us")
    result: Array = times / _SECOND
    return result


def name_of(cell: Any) -> str:
    """A category's name. 3 and 3.0 have one, since a missing value turns ints into floats."""
    if cell is None:
        return ""
    if isinstance(cell, np.datetime64 | datetime.date):
        return str(time_of(cell))
    if isinstance(cell, np.timedelta64 | datetime.timedelta):
        return str(number_of(cell))
    if not is_number(cell):
        return str(cell)
    if isinstance(cell, numbers.Integral) or (number := float(cell)).is_integer():
        return str(int(cell))
    single = np.float32(number)  # 0.1 in float32 is the category 0.1
    return str(float(str(single)) if float(single) == number else number)
