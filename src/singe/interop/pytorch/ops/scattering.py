"""Operators that write or combine values at indices along one axis."""

from __future__ import annotations

from typing import Any

from singe.core import dtypes
from singe.core.errors import DTypeError, ShapeError
from singe.graph.free_sizes import within_limit
from singe.interop.pytorch.ops.arguments import in_range, numeric, operand, with_an_axis
from singe.interop.pytorch.ops.scans import doubling_scan
from singe.interop.pytorch.ops.table import op
from singe.nn.arguments import choice
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import (
    along_axis,
    arithmetic,
    creation,
    cumulative,
    logic,
    manipulation,
    movement,
    selection,
    sorting,
)
from singe.tensor.ops.conversion import widen
from singe.tensor.tape import taped, wrt


def _combined(
    x: Tensor, index: Tensor, new: Tensor, axis: int, reduce: str | None, include_self: bool
) -> Tensor:
    """`new` has the shape of `x` but along the axis, and `index` broadcasts to it."""
    if reduce is None:
        return along_axis.scatter(x, index, new, axis)
    x, new = widen(numeric(x)), widen(numeric(new))
    if x.dtype.is_int and reduce in ("sum", "mean"):  # or many bools would wrap around to False
        x, new = x.astype(dtypes.int64), new.astype(dtypes.int64)
    if reduce == "sum" and include_self:
        return along_axis.scatter_add(x, index, new, axis)
    index = movement.broadcast_to(index, new.shape)
    counts = along_axis.scatter_add(
        creation.zeros_like(x, dtype=dtypes.int64), index, creation.ones_like(index), axis
    )
    if reduce in ("amax", "amin"):
        return _extremes(x, index, new, axis, reduce, (counts == 0) | include_self)
    if not include_self:
        x = logic.where(counts > 0, int(reduce == "prod"), x)
    if reduce == "prod":
        return x * _products(x, index, new, axis)
    total = along_axis.scatter_add(x, index, new, axis)
    if reduce == "sum":
        return total
    divisor = (counts + int(include_self)).clip(1).astype(x.dtype)
    return total / divisor if x.dtype.is_float else total // divisor


def place_of_greatest(like: Tensor, index: Tensor, new: Tensor, axis: int) -> Tensor:
    """For each element of `like`, where in `new` its first greatest value is, or -1."""
    order = manipulation.flip(sorting.argsort(new.detach(), axis=axis, descending=True), axis=axis)
    nowhere = creation.full_like(like, -1, dtype=dtypes.int64)
    return along_axis.scatter(nowhere, along_axis.gather(index, order, axis), order, axis)


def _extremes(
    x: Tensor, index: Tensor, new: Tensor, axis: int, reduce: str, keeps_own: Tensor
) -> Tensor:
    keys = new if reduce == "amax" else -new if new.dtype.is_float else ~new
    places = place_of_greatest(x, index, keys, axis)
    own, found = x.detach(), along_axis.gather(new.detach(), places.clip(0), axis)
    both = (arithmetic.maximum if reduce == "amax" else arithmetic.minimum)(own, found)
    y = logic.where(places < 0, own, logic.where(keeps_own, both, found))
    if not (x.tracked or new.tracked):
        return y
    # Equal values share the gradient. PyTorch counts x among them even where it is left out.
    own_hits, hits = own == y, new.detach() == along_axis.gather(y, index, axis)
    shares = along_axis.scatter_add(own_hits.astype(y.dtype), index, hits.astype(y.dtype), axis)

    def rule(grad: Tensor, index: Tensor, hits: Tensor, shares: Tensor) -> Tensor:
        return hits * along_axis.gather(grad / shares, index, axis)

    return taped(
        y,
        wrt(x, lambda grad, hits, shares: hits * grad / shares, own_hits & keeps_own, shares),
        wrt(new, rule, index, hits, shares),
    )


def _products(like: Tensor, index: Tensor, new: Tensor, axis: int) -> Tensor:
    """Sorted by index, the factors of each product are a run, and its last value is written."""
    order = sorting.argsort(index, axis=axis)
    runs = tuple(along_axis.gather(x, order, axis) for x in (index, new))

    def join(earlier: tuple[Tensor, ...], later: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return later[0], logic.where(earlier[0] == later[0], earlier[1], 1) * later[1]

    places, products = doubling_scan(join, runs, axis)
    return along_axis.scatter(creation.ones_like(like), places, products, axis)


@op("scatter_reduce")
def scatter_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    reduce: str | None,
    *,
    include_self: bool = True,
) -> Tensor:
    if not index.size:
        return x
    base, index, new = with_an_axis(x), with_an_axis(index), operand(source, x.dtype)
    dim %= base.ndim
    corner = tuple(slice(size) for size in index.shape)
    region = (*corner[:dim], slice(None), *corner[dim + 1 :])
    new = movement.broadcast_to(new[corner] if new.ndim else new, index.shape)
    index = in_range("scatter", index, dim, base.shape[dim])
    part = _combined(base[region], index, new, dim, reduce, include_self).astype(x.dtype)
    return (part if part.shape == base.shape else base.at[region].set(part)).reshape(x.shape)


@op("scatter")
def scatter(
    x: Tensor, dim: int, index: Tensor, source: Operand, *, reduce: str | None = None
) -> Tensor:
    how = {None: None, "add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(x, dim, index, source, how)


@op("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter_reduce(x, dim, index, source, "sum")


# The meta kernels of these are decompositions, which check little.
@op("index_reduce", infers=None)
def index_reduce(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str | None,
    *,
    include_self: bool = True,
) -> Tensor:
    name = {None: "index_copy", "sum": "index_add"}.get(reduce, "index_reduce")
    base, new = with_an_axis(x), with_an_axis(source)
    axis = checks.axis(name, dim, base.ndim)
    choice(name, "reduce", reduce or "sum", ("sum", "mean", "prod", "amax", "amin"))
    if source.dtype is not x.dtype:
        raise DTypeError(f"{name}: the source must be {x.dtype}, got {source.dtype}.")
    if index.ndim > 1 or new.shape != movement.resized(base.shape, axis, index.size):
        raise ShapeError(
            f"{name}: a source of shape {source.shape} and indices of shape {index.shape} don't "
            f"fit axis {dim} of shape {x.shape}."
        )
    if not index.size:
        return x
    line = index.reshape(movement.resized((1,) * base.ndim, axis, index.size))
    line = in_range(name, line, axis, base.shape[axis])
    return _combined(base, line, new, axis, reduce, include_self).astype(x.dtype).reshape(x.shape)


@op("index_add", infers=None)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    scaled = source if alpha == 1 else source * operand(alpha, source.dtype)
    return index_reduce(x, dim, index, scaled, "sum")


@op("index_copy", infers=None)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return index_reduce(x, dim, index, source, None)


@op("index_fill")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    base = with_an_axis(x)
    axis = dim % base.ndim
    places = selection.validated("index_fill", index.reshape(index.size), axis, base.shape[axis])
    zeros = creation.zeros((base.shape[axis],), dtype=dtypes.int64)
    hits = along_axis.scatter_add(zeros, places, creation.ones_like(places), 0)
    is_filled = hits.reshape(movement.resized((1,) * base.ndim, axis, hits.size)) > 0
    return logic.where(is_filled, operand(value, x.dtype), base).reshape(x.shape)


@op("put", infers=None)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    places = selection.validated("put", index.reshape(index.size), 0, x.size)
    flat = x.reshape(x.size), 0, places, source.reshape(source.size)
    return index_reduce(*flat, "sum" if accumulate else None).reshape(x.shape)


@op("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = manipulation.broadcast_arrays(x, mask)
    size, needed = source.size, mask.sum()
    if not within_limit(mask.size, size):
        along_axis.require_none(
            needed > size,
            needed,
            lambda n: ShapeError(f"masked_scatter: the mask selects {n} of {size} elements."),
        )
    if not size:
        return x
    places = (cumulative.cumulative_sum(mask.reshape(x.size)) - 1).clip(0, size - 1)
    found = selection.take_valid(source.reshape(size), places, 0)
    return logic.where(mask, found.reshape(x.shape), x)
