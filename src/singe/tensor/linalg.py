"""Matrix products."""

from __future__ import annotations

import math

from singe.core.errors import ShapeError
from singe.core.ops import Op, Shape
from singe.tensor import checks, operands
from singe.tensor.base import Tensor
from singe.tensor.dispatch import apply
from singe.tensor.tape import taped, wrt


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """x1 @ x2, as in NumPy: leading axes broadcast, and a vector is a row or a column."""
    checks.tensors("matmul", x1, x2)
    _check_sizes(x1.shape, x2.shape)
    a, b = operands.numeric("matmul", x1, x2)
    if b.ndim == 1:
        return matmul(a, b.reshape(b.size, 1)).reshape(a.shape[:-1])
    if b.ndim == 2:
        # One tall product, whose weight gradient needs no sum over a batch of matrices.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return _product(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    if a.ndim == 1:
        return _product(a.reshape(1, a.size), b).reshape(*b.shape[:-2], b.shape[-1])
    return _product(a, b)


def _product(a: Tensor, b: Tensor) -> Tensor:
    batch = checks.broadcast("matmul", a.shape[:-2], b.shape[:-2])
    return taped(
        apply(Op.MATMUL, (a, b), (*batch, a.shape[-2], b.shape[-1]), a.dtype),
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
