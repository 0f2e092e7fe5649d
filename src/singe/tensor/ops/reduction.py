"""Reductions. `axis=None` means all axes, and `keepdims` leaves them in with size 1."""

from __future__ import annotations

import math

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Op, Shape
from singe.graph.free_sizes import same, within_limit
from singe.tensor import checks
from singe.tensor.base import Axes, Tensor
from singe.tensor.dispatch import apply
from singe.tensor.ops import conversion, creation, cumulative, logic, movement
from singe.tensor.tape import taped, wrt


@explain_keywords
def sum(
    x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """The sum, accumulated in float64. Bools and ints give int64 unless `dtype` is given."""
    axes = _axes("sum", x, axis)
    shape = x._shape
    dtype = dtypes.as_dtype(dtype or (x._dtype if x._dtype.is_float else dtypes.int64))
    if dtype is dtypes.bool_:
        return any(x, axis=axes, keepdims=keepdims)
    x = x if x._dtype is dtype else conversion.astype(x, dtype)
    y = taped(_reduce(Op.SUM, x, axes), wrt(x, lambda grad: movement.broadcast_to(grad, shape)))
    return finish(y, axes, keepdims)


@explain_keywords
def prod(
    x: Tensor, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Tensor:
    """The product. Bools and ints give int64 unless `dtype` is given."""
    axes = _axes("prod", x, axis)
    dtype = dtypes.as_dtype(dtype or (x.dtype if x.dtype.is_float else dtypes.int64))
    if dtype is dtypes.bool_:
        return all(x, axis=axes, keepdims=keepdims)

    def rule(grad: Tensor, x: Tensor) -> Tensor:
        return conversion.widen(grad) * cumulative.products_of_others(conversion.widen(x), axes)

    x = conversion.astype(x, dtype)
    return finish(taped(_reduce(Op.PROD, x, axes), wrt(x, rule, x)), axes, keepdims)


@explain_keywords
def mean(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean. Bools and ints give the default float type."""
    axes = _axes("mean", x, axis)
    x = conversion.as_float("mean", x)
    count = math.prod(x.shape[axis] for axis in axes)
    total = sum(conversion.widen(x), axis=axes, keepdims=keepdims)
    return conversion.astype(total / count, x.dtype)


@explain_keywords
def max(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest element, or NaN if there is one. Equal maxima share the gradient."""
    return _extreme(Op.MAX, x, axis, keepdims)


@explain_keywords
def min(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least element, or NaN if there is one. Equal minima share the gradient."""
    return _extreme(Op.MIN, x, axis, keepdims)


@explain_keywords
def any(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether any element is not zero."""
    axes = _axes("any", x, axis)
    return sum(x.astype(dtypes.bool_), axis=axes, keepdims=keepdims) > 0


@explain_keywords
def all(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    axes = _axes("all", x, axis)
    return ~any(~x.astype(dtypes.bool_), axis=axes, keepdims=keepdims)


@explain_keywords
def count_nonzero(x: Tensor, /, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    axes = _axes("count_nonzero", x, axis)
    return sum(x.astype(dtypes.bool_), axis=axes, keepdims=keepdims)


@explain_keywords
def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first greatest element, or of the first NaN."""
    return _place_of_extreme("argmax", Op.MAX, x, axis, keepdims)


@explain_keywords
def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first least element, or of the first NaN."""
    return _place_of_extreme("argmin", Op.MIN, x, axis, keepdims)


def _place_of_extreme(name: str, op: Op, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    axes = _axes(name, x, None if axis is None else checks.integer(name, "axis", axis))
    _require_elements(name, x, axes)
    if axis is None:
        positions = creation.positions(x.shape, x.device)
    else:
        positions = creation.positions_along(x, axes[0])
    hits = _hits(x, _reduce(op, x, axes))
    # Half the memory, and Apple's GPUs only emulate int64.
    if within_limit(positions.size, 2**31 - 1):
        positions = positions.astype(dtypes.int32)
    first = min(logic.where(hits, positions, positions.size), axis=axes, keepdims=keepdims)
    return first.astype(dtypes.int64)


def _extreme(op: Op, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = _axes(op, x, axis)
    _require_elements(op, x, axes)

    def rule(grad: Tensor, x: Tensor, y: Tensor) -> Tensor:
        hits = _hits(x, y)
        return logic.where(hits, conversion.widen(grad) / sum(hits, axis=axes, keepdims=True), 0)

    y = _reduce(op, x, axes)
    return finish(taped(y, wrt(x, rule, x, y)), axes, keepdims)


def _hits(x: Tensor, extreme: Tensor) -> Tensor:
    return (x == extreme) | logic.isnan(x)


def _axes(name: str, x: Tensor, axis: Axes) -> Shape:
    checks.tensors(name, x)
    return tuple(sorted(checks.axes(name, axis, x.ndim)))


def _require_elements(name: str, x: Tensor, axes: Shape) -> None:
    if 0 in (x.shape[axis] for axis in axes):
        raise ShapeError(f"{name}: shape {x.shape} has no elements along axes {axes}.")


def _reduce(op: Op, x: Tensor, axes: Shape) -> Tensor:
    shape = tuple([1 if axis in axes else size for axis, size in enumerate(x._shape)])
    return x.detach() if same(shape, x._shape) else apply(op, (x,), shape, x._dtype, axes)


def finish(y: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    """Drop the reduced axes, which have size 1, unless `keepdims` is set."""
    if keepdims:
        return y
    return movement.reshaped(y, tuple([n for axis, n in enumerate(y._shape) if axis not in axes]))
