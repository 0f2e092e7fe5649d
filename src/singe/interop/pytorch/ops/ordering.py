"""Sorting, order statistics, and searching what is sorted."""

from __future__ import annotations

import functools
import math
from typing import Any

from singe.core import dtypes
from singe.core.errors import ArgumentError, ShapeError
from singe.interop.pytorch.ops.arguments import along_an_axis, in_range, numeric
from singe.interop.pytorch.ops.pointwise import compared
from singe.interop.pytorch.ops.scans import doubling_scan
from singe.interop.pytorch.ops.table import op
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import (
    along_axis,
    creation,
    logic,
    movement,
    reduction,
    sets,
    sorting,
)
from singe.tensor.tape import taped, wrt
from singe.transforms.vmap import vmap

Found = tuple[Tensor, Tensor]


def _found(x: Tensor, index: Tensor, dim: int, keepdim: bool) -> Found:
    """The gradient goes to the one element that the index names."""
    found = along_axis.gather(x, index, dim % x.ndim)
    return (found, index) if keepdim else (found.squeeze(dim), index.squeeze(dim))


def _extreme(find: Any, x: Tensor, dim: int, keepdim: bool = False) -> Found:
    return _found(x, find(numeric(x), axis=dim, keepdims=True), dim, keepdim)


op("max.dim")(along_an_axis(functools.partial(_extreme, reduction.argmax)))
op("min.dim")(along_an_axis(functools.partial(_extreme, reduction.argmin)))


@op("sort.default", "sort.stable")
@along_an_axis
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Found:
    return _found(x, sorting.argsort(numeric(x), axis=dim, descending=descending), dim, True)


@op("topk")
@along_an_axis
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(sorting.topk(x, k, dim, largest=largest))


def _order(name: str, x: Tensor, dim: int) -> tuple[Tensor, int]:
    axis = checks.axis(name, dim, x.ndim)
    if not x.shape[axis]:
        raise ShapeError(f"{name}: shape {x.shape} has no elements along axis {dim}.")
    return sorting.argsort(numeric(x), axis=axis), axis


@op("kthvalue")
@along_an_axis
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Found:
    order, axis = _order("kthvalue", x, dim)
    if not 1 <= k <= x.shape[axis]:
        raise ArgumentError(f"kthvalue: k must be from 1 to {x.shape[axis]}, got {k}.")
    return _found(x, movement.narrow(order, axis, k - 1, 1), axis, keepdim)


def _median(skips_nan: bool, x: Tensor, dim: int, keepdim: bool = False) -> Found:
    """The lower of two middle elements. NaNs are sorted last."""
    order, axis = _order("median", x, dim)
    numbers = (~logic.isnan(x)).sum(axis, keepdims=True)
    middle = (numbers - 1).clip(0) // 2
    rank = middle if skips_nan else logic.where(numbers < x.shape[axis], numbers, middle)
    return _found(x, along_axis.gather(order, rank, axis), axis, keepdim)


def _median_of_all(skips_nan: bool, x: Tensor) -> Tensor:
    """Equal elements share the gradient."""
    if not x.size:
        return creation.full((), math.nan)
    y, _ = _median(skips_nan, x.detach().reshape(x.size), 0)
    hits = (x == y) | (logic.isnan(x) & logic.isnan(y))
    return taped(y, wrt(x, lambda grad, hits: logic.where(hits, grad / hits.sum(), 0), hits))


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    op(f"{_name}.dim")(along_an_axis(functools.partial(_median, _skips_nan)))
    op(f"{_name}.default")(functools.partial(_median_of_all, _skips_nan))


@op("mode")
@along_an_axis
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Found:
    """The least of the most frequent values, at its last place."""
    order, axis = _order("mode", x, dim)
    runs = along_axis.gather(numeric(x.detach()), order, axis), creation.ones_like(order)
    _, counts = doubling_scan(lambda a, b: (b[0], (a[0] == b[0]) * a[1] + b[1]), runs, axis)
    longest = reduction.argmax(counts, axis=axis, keepdims=True)
    return _found(x, along_axis.gather(order, longest, axis), axis, keepdim)


@op("searchsorted")
def searchsorted(
    table: Tensor,
    wanted: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if side not in (None, "right") and (right or side != "left"):
        raise ArgumentError(f"searchsorted: side={side!r} is not valid with right={right}.")
    table, x = (y.detach() for y in compared(table, wanted))
    last, length = table.ndim - 1, table.shape[-1]
    if sorter is not None:
        table = along_axis.gather(table, in_range("searchsorted", sorter, last, length), last)
    search = functools.partial(
        sorting.searchsorted, side="right" if right or side == "right" else "left"
    )
    if not last:
        return search(table, x)
    if not (x.size and length):
        return creation.zeros_like(x, dtype=dtypes.int64)
    rows = table.reshape(-1, length), x.reshape(-1, x.shape[-1])
    return vmap(lambda table, x: search(table, x))(*rows).reshape(x.shape)  # type: ignore[no-any-return]


@op("bucketize")
def bucketize(x: Operand, boundaries: Tensor, **options: Any) -> Tensor:
    return searchsorted(boundaries, x, **options)


@op("isin")
def isin(x: Operand, members: Operand, *, assume_unique: bool = False, invert: bool = False) -> Any:
    return sets.isin(*compared(x, members), invert=invert)
