"""Distinct values and histograms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from singe.core import dtypes
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.interop.pytorch import guessing
from singe.interop.pytorch.ops.arguments import floats, in_range, require
from singe.interop.pytorch.ops.table import op
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, logic, manipulation, selection
from singe.tensor.ops.conversion import widen


def _distinct(
    x: Tensor, dim: int | None, sorts: bool, with_inverse: bool, with_counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal slices, each slice's run, and the runs' lengths."""
    source = x.detach().reshape(x.size) if dim is None else x.detach()
    axis = checks.axis("unique", dim or 0, source.ndim)
    array = guessing.known(widen(manipulation.moveaxis(source, axis, 0))).numpy()
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    order = np.lexsort(rows.T[::-1]) if sorts and rows.size else np.arange(len(rows))
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (rows[order[1:]] != rows[order[:-1]]).any(1)
    runs = np.empty(len(rows), np.int64)
    runs[order] = is_first.cumsum() - 1
    inverse = runs.reshape(x.shape) if dim is None else runs
    return (
        selection.take_valid(source, creation.tensor(order[is_first], dtypes.int64), axis),
        creation.tensor(inverse if with_inverse else runs[:0]),
        creation.tensor(np.bincount(runs) if with_counts else runs[:0], dtypes.int64),
    )


@op("_unique2", infers=None)
def unique(x: Tensor, sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    return _distinct(x, None, True, inverse or counts, counts)


@op("_unique", infers=None)
def unique_without_counts(x: Tensor, sorted: bool = True, inverse: bool = False) -> Any:
    return unique(x, sorted, inverse)[:2]


@op("unique_dim", infers=None)
def unique_slices(x: Tensor, dim: int, *_wanted: bool) -> Any:
    return _distinct(x, dim, True, True, True)


@op("unique_consecutive", infers=None)
def unique_runs(
    x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    return _distinct(x, dim, False, inverse or dim is not None, counts or dim is not None)


@op("bincount", infers=None)
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if not x.dtype.is_int:
        raise DTypeError(f"bincount: expected ints, got {x.dtype}.")
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        raise ShapeError(f"bincount: expected a vector and as many weights, got shape {x.shape}.")
    least = checks.size("bincount", "minlength", minlength, least=0)
    if not x.size:
        return creation.zeros((least,), dtype=dtypes.int64)
    size = max(int(guessing.known(x.max()).item()) + 1, least)
    index = in_range("bincount", x.astype(dtypes.int64), 0, size)
    if weights is None:
        weights = creation.ones_like(index)
    elif weights.dtype is not dtypes.float32:
        weights = weights.astype(dtypes.float64)
    empty = creation.zeros((size,), dtype=weights.dtype)
    return along_axis.scatter_add(empty, index, weights.detach(), 0)


@op("histc")
def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = widen(floats(x.detach())).reshape(x.size)
    low, high = (creation.full((), end, dtype=x.dtype) for end in (min, max))
    if min == max and x.size:
        low, high = x.min(), x.max()
    low, high = low - (low == high), high + (low == high)
    require(logic.isfinite(high - low), ArgumentError("histc: the range is not finite."))
    index = ((x - low) * bins / (high - low)).astype(dtypes.int64).clip(0, bins - 1)
    inside = ((x >= low) & (x <= high)).astype(dtypes.int64)
    return along_axis.scatter_add(creation.zeros((bins,), dtype=dtypes.int64), index, inside, 0)
