"""Running sums and products, and differences, along one axis."""

from __future__ import annotations

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, DTypeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Op, Shape
from singe.graph.free_sizes import is_free
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.dispatch import apply
from singe.tensor.ops import conversion, creation, logic, manipulation, movement
from singe.tensor.tape import taped, wrt


@explain_keywords
def cumulative_sum(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The cumulative sum. `include_initial` prepends 0. Bools and ints give int64 by default."""
    x, axis = _prepared("cumulative_sum", x, axis, dtype)
    y = _running_sum(x, axis)
    return _after(0, y, axis) if include_initial else y


@explain_keywords
def cumulative_prod(
    x: Tensor,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The cumulative product. `include_initial` prepends 1. Bools and ints default to int64."""
    x, axis = _prepared("cumulative_prod", x, axis, dtype)
    y = _running_product(x, axis)
    return _after(1, y, axis) if include_initial else y


@explain_keywords
def diff(
    x: Tensor,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """x[i + 1] - x[i] along an axis, taken `n` times. For bools, whether the two differ."""
    parts = [part for part in (prepend, x, append) if part is not None]
    checks.tensors("diff", x, *parts)
    axis = checks.axis("diff", axis, x.ndim)
    x = movement.concat(parts, axis=axis)
    y = conversion.widen(x)
    for _ in range(min(checks.integer("diff", "n", n, least=0), x.shape[axis])):
        length = y.shape[axis] - 1
        earlier, later = (movement.narrow(y, axis, start, length) for start in (0, 1))
        y = later != earlier if y.dtype is dtypes.bool_ else later - earlier
    return y.astype(x.dtype)


def products_of_others(x: Tensor, axes: Shape) -> Tensor:
    """For each element, the product of all the others along the axes, without dividing."""
    if not axes:
        return creation.ones_like(x)
    last = range(-len(axes), 0)
    moved = manipulation.moveaxis(x, axes, last)
    lines = manipulation.flatten(moved, -len(axes))
    axis = lines.ndim - 1
    after = manipulation.flip(
        _products_before(manipulation.flip(lines, axis=axis), axis), axis=axis
    )
    others = _products_before(lines, axis) * after
    return manipulation.moveaxis(others.reshape(moved.shape), last, axes)


def _products_before(x: Tensor, axis: int) -> Tensor:
    return _running_product(_shifted(x, axis, 1, 1), axis)


def _running_sum(x: Tensor, axis: int) -> Tensor:
    def rule(grad: Tensor) -> Tensor:
        return manipulation.flip(_running_sum(manipulation.flip(grad, axis=axis), axis), axis=axis)

    return taped(apply(Op.CUMULATIVE_SUM, (x,), x.shape, x.dtype, axis), wrt(x, rule))


def _running_product(x: Tensor, axis: int) -> Tensor:
    def rule(grad: Tensor, x: Tensor) -> Tensor:
        # The gradient is _products_before(x) * t, where t[i] = grad[i] + x[i + 1] * t[i + 1].
        # Solving that by doubling never divides, so it holds at zeros, to every order.
        x = conversion.widen(x)
        total, factor, reach = conversion.widen(grad), _shifted(x, axis, -1, 0), 1
        while reach < x.shape[axis]:
            total = total + factor * _shifted(total, axis, -reach, 0)
            factor = factor * _shifted(factor, axis, -reach, 0)
            reach *= 2
        return _products_before(x, axis) * total

    return taped(apply(Op.CUMULATIVE_PROD, (x,), x.shape, x.dtype, axis), wrt(x, rule, x))


def _shifted(x: Tensor, axis: int, distance: int, fill: int) -> Tensor:
    """Shift `x` along an axis, towards the end if `distance` is positive, padding with `fill`."""
    size = x.shape[axis]
    if is_free(size):  # what is kept could be empty
        sources = creation.positions_along(x, axis) - distance
        rolled = manipulation.roll(x, distance, axis=axis)
        return logic.where((sources >= 0) & (sources < size), rolled, fill)
    gap = min(abs(distance), size)
    kept = movement.narrow(x, axis, 0 if distance > 0 else gap, size - gap)
    filler = _slab(fill, x, axis, gap)
    return movement.concat([filler, kept] if distance > 0 else [kept, filler], axis=axis)


def _after(first: int, x: Tensor, axis: int) -> Tensor:
    return movement.concat([_slab(first, x, axis, 1), x], axis=axis)


def _slab(value: int, x: Tensor, axis: int, length: int) -> Tensor:
    shape = movement.resized(x.shape, axis, length)
    return creation.full(shape, value, dtype=x.dtype, device=x.device)


def _prepared(name: str, x: Tensor, axis: int | None, dtype: DType | None) -> tuple[Tensor, int]:
    checks.tensors(name, x)
    if axis is None and x.ndim != 1:
        raise ArgumentError(f"{name}: shape {x.shape} is not a vector, so give axis=.")
    dtype = dtypes.as_dtype(dtype or (x.dtype if x.dtype.is_float else dtypes.int64))
    if dtype is dtypes.bool_:
        raise DTypeError(f"{name}: bools have no arithmetic, so dtype must be a number type.")
    return x.astype(dtype), checks.axis(name, 0 if axis is None else axis, x.ndim)
