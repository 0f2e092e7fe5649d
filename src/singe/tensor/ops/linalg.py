"""Products of vectors, matrices and tensors, and norms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Op, Shape
from singe.tensor import checks
from singe.tensor.autocast import rounding_of
from singe.tensor.base import Tensor
from singe.tensor.dispatch import apply
from singe.tensor.ops import conversion, manipulation, movement, promotion
from singe.tensor.tape import taped, wrt


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """x1 @ x2, as in NumPy: leading axes broadcast, and a vector is a row or a column."""
    checks.tensors("matmul", x1, x2)
    _check_sizes(x1._shape, x2._shape)
    a, b = promotion.numeric("matmul", x1, x2)
    if len(a._shape) == len(b._shape) == 2:
        return _product(a, b)
    if b.ndim == 1:
        return matmul(a, b.reshape(b.size, 1)).reshape(a.shape[:-1])
    if b.ndim == 2:
        # Use one tall product, so that the weight's gradient needs no sum over a batch.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return _product(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    if a.ndim == 1:
        return _product(a.reshape(1, a.size), b).reshape(*b.shape[:-2], b.shape[-1])
    return _product(a, b)


@explain_keywords
def tensordot(
    x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """Contract the last `axes` axes of x1 with the first of x2, or two given lists of axes."""
    checks.tensors("tensordot", x1, x2)
    if not isinstance(axes, Sequence):
        count = checks.integer("tensordot", "axes", axes, least=0)
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ArgumentError(f"tensordot: axes must be an int or two lists of axes, got {axes}.")
    a, b = promotion.numeric("tensordot", x1, x2)
    left, right = (
        checks.axes("tensordot", axes[0], a.ndim),
        checks.axes("tensordot", axes[1], b.ndim),
    )
    inner = [a.shape[axis] for axis in left]
    if inner != [b.shape[axis] for axis in right]:
        raise ShapeError(
            f"tensordot: axes {left} of shape {a.shape} don't match axes {right} of {b.shape}."
        )
    a = manipulation.moveaxis(a, left, range(-len(left), 0))
    b = manipulation.moveaxis(b, right, range(len(right)))
    rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
    m, k, n = map(math.prod, (rows, inner, columns))
    return movement.reshape(_product(a.reshape(m, k), b.reshape(k, n)), rows + columns)


@explain_keywords
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along an axis of each operand. The other axes broadcast."""
    checks.tensors("vecdot", x1, x2)
    a, b = (
        manipulation.moveaxis(x, checks.axis("vecdot", axis, x.ndim), -1)
        for x in promotion.numeric("vecdot", x1, x2)
    )
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot: shapes {x1.shape} and {x2.shape} differ along axis {axis}.")
    checks.broadcast("vecdot", a.shape, b.shape)
    products = conversion.widen(a) * conversion.widen(b)
    return products.sum(-1, dtype=products.dtype).astype(a.dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    left, right = a._shape, b._shape
    batch = checks.broadcast("matmul", left[:-2], right[:-2])
    return taped(
        apply(Op.MATMUL, (a, b), (*batch, left[-2], right[-1]), a._dtype, rounding_of(a)),
        wrt(a, lambda grad, b: grad @ b.mT, b),
        wrt(b, lambda grad, a: a.mT @ grad, a),
    )


def _check_sizes(lhs: Shape, rhs: Shape) -> None:
    if not lhs or not rhs:
        raise ShapeError(f"matmul: {lhs} @ {rhs}: a scalar is no matrix. Use * to scale.")
    rows = rhs[-2] if len(rhs) > 1 else rhs[0]
    if lhs[-1] != rows:
        fix = f"The right operand needs {lhs[-1]} rows."
        if lhs[-1] == rhs[-1]:
            fix = "Did you mean lhs @ rhs.mT?"
        raise ShapeError(f"matmul: {lhs} @ {rhs}: inner sizes {lhs[-1]} and {rows} differ. {fix}")
