"""`x[...]` with ints, slices, `None` and `...`, as in NumPy."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from singe.core.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from singe.core.ops import Lattice
from singe.tensor import movement
from singe.tensor.base import Tensor


def get(x: Tensor, index: Any) -> Tensor:
    ranges: list[range] = []
    shape = []
    for item in _spelled_out(x, index):
        if item is None:
            shape.append(1)
            continue
        ranges.append(_positions(item, len(ranges), x.shape[len(ranges)]))
        if isinstance(item, slice):
            shape.append(len(ranges[-1]))
    if any(positions != range(size) for positions, size in zip(ranges, x.shape, strict=True)):
        lattice = Lattice(tuple(r.start for r in ranges), tuple(r.step for r in ranges))
        x = movement.take_lattice(x, lattice, tuple(map(len, ranges)))
    return movement.reshape(x, shape)


def _spelled_out(x: Tensor, index: Any) -> list[Any]:
    """An item for every axis, and the `None`s."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise OutOfRangeError("an index can have only one '...'.")
    named = sum(item is not None and item is not Ellipsis for item in items)
    if named > x.ndim:
        raise OutOfRangeError(f"{named} indices are too many for shape {x.shape}.")
    place = ellipses[0] if ellipses else len(items)
    return items[:place] + [slice(None)] * (x.ndim - named) + items[place + 1 :]


def _positions(item: Any, axis: int, size: int) -> range:
    if isinstance(item, slice):
        try:
            positions = range(size)[item]
        except TypeError as error:
            raise ArgumentTypeError(f"a slice's bounds must be ints, got {item}.") from error
        except ValueError as error:
            raise ArgumentError("a slice's step cannot be zero.") from error
        if len(positions) > 1:
            return positions
        return range(positions.start, positions.start + 1) if positions else range(0)
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        raise ArgumentTypeError(
            f"an index is made of ints, slices, None and '...', not {type(item).__name__}."
        )
    position = operator.index(item)
    if not -size <= position < size:
        raise OutOfRangeError(f"index {position} is out of range for axis {axis} of size {size}.")
    return range(position % size, position % size + 1)
