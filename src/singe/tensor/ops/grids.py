"""Making evenly spaced values, identity matrices and coordinate grids."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.graph.free_sizes import is_free
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import creation, logic, movement, promotion, typeinfo


@explain_keywords
def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced floats from `start` to `stop`, which is left out unless `endpoint`."""
    count = checks.size("linspace", "num", num, least=0)
    ends = [end for end in (start, stop) if isinstance(end, Tensor)]
    if dtype is None and not promotion.are_numbers(start, stop):
        dtype = typeinfo.result_type(*ends, 1.0)
    target = checks.float_type("linspace", dtype)
    if not ends:
        first, last = (creation.as_number("linspace", end) for end in (start, stop))
        if not all(is_free(x) or math.isfinite(x) for x in (first, last, last - first)):
            raise ArgumentError(f"linspace: cannot space values from {first} to {last}.")
        if any(map(is_free, (first, last, count))):
            return creation.from_wide(_spaced(first, last, count, endpoint, device), dtype)
        return creation.tensor(np.linspace(first, last, count, endpoint), dtype, device)
    for end in ends:
        if end.ndim:
            raise ShapeError(f"linspace: each end must be one number, got shape {end.shape}.")
    device, wide = device or ends[0].device, dtype and dtypes.widened(target)
    if is_free(count):
        steps = _spaced(0, 1, count, endpoint, device)
        falling, rising = (creation.from_wide(x, wide) for x in (1 - steps, steps))
    else:
        fractions = np.linspace(0, 1, count, endpoint)
        falling, rising = (creation.tensor(x, wide, device) for x in (1 - fractions, fractions))
    return (falling * start + rising * stop).astype(target)


def _spaced(first: float, last: float, count: int, endpoint: bool, device: str | None) -> Tensor:
    """`np.linspace` in float64 on the device, for numbers that follow from free sizes."""
    places = creation.positions((count,), device).astype(dtypes.float64)
    gaps = creation.full((), count - bool(endpoint), dtype=dtypes.float64, device=device).clip(1)
    return logic.where(places == gaps, last, places * ((last - first) / gaps) + first)


@explain_keywords
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: str | None = None,
) -> Tensor:
    """A matrix with ones on diagonal `k` and zeros elsewhere, of floats by default."""
    rows, columns = checks.sizes("eye", (n_rows, n_rows if n_cols is None else n_cols))
    diagonals = creation.positions((columns,), device) - creation.positions((rows, 1), device)
    return (diagonals == checks.size("eye", "k", k)).astype(dtype or dtypes.default_float())


@explain_keywords
def meshgrid(*arrays: Tensor, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids from coordinate vectors, as in NumPy. "xy" swaps the first two axes."""
    checks.tensors("meshgrid", *arrays)
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f"meshgrid: indexing must be 'xy' or 'ij', got {indexing!r}.")
    for x in arrays:
        if x.ndim != 1:
            raise ShapeError(f"meshgrid: expected vectors, got shape {x.shape}.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [arrays[axis].size for axis in axes]
    return tuple(
        movement.broadcast_to(x.reshape(movement.resized((1,) * len(axes), axis, x.size)), shape)
        for x, axis in zip(arrays, axes, strict=True)
    )
