"""Cholesky factors, linear systems and inverses."""

from __future__ import annotations

import functools
import math

from singe.core.errors import ShapeError
from singe.core.ops import MatrixOp
from singe.graph.free_sizes import same
from singe.linalg import lapack, matrices
from singe.linalg.matrices import float_matrices, matrix_function
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion, manipulation, movement, promotion
from singe.tensor.ops.manipulation import tril, triu
from singe.tensor.tape import PartialGradients, taped, wrt

_SOLVERS = {
    MatrixOp.SOLVE: lapack.solve,
    MatrixOp.SOLVE_LOWER: lapack.solve_lower,
    MatrixOp.SOLVE_UPPER: lapack.solve_upper,
}
_TRANSPOSED = {
    MatrixOp.SOLVE_LOWER: MatrixOp.SOLVE_UPPER,
    MatrixOp.SOLVE_UPPER: MatrixOp.SOLVE_LOWER,
}


@matrix_function
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The lower triangular L with `L @ L.mT == x`, for positive definite x; with `upper`, `L.mT`.

    Only that triangle of x is read. As in PyTorch, the gradient is symmetric.
    """
    matrices.require_flag("cholesky", "upper", upper)
    a, dtype = float_matrices("cholesky", x, square=True)
    a = a.mT if upper else a
    results = (a.shape, a.dtype), matrices.status_of(a)
    factor, status = matrices.call("cholesky", lapack.cholesky, [a], results, MatrixOp.CHOLESKY)
    matrices.require_ok("cholesky", status)
    factor = taped(factor, wrt(a, _cholesky_gradient, factor))
    return (factor.mT if upper else factor).astype(dtype)


def _cholesky_gradient(grad: Tensor, factor: Tensor) -> Tensor:
    upper = factor.mT
    product = upper @ grad
    middle = (tril(product) + tril(product, k=-1).mT) / 2
    left, _ = solved("cholesky", MatrixOp.SOLVE_UPPER, upper, middle)
    return solved("cholesky", MatrixOp.SOLVE_UPPER, upper, left.mT)[0]


@matrix_function
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The x with `x1 @ x == x2`, by LU with partial pivoting. The leading axes broadcast.

    x2 is a stack of matrices, or one vector if it has a single axis.
    """
    return _solve("solve", MatrixOp.SOLVE, x1, x2)


@matrix_function
def solve_triangular(a: Tensor, b: Tensor, *, upper: bool) -> Tensor:
    """As `solve`, reading only the upper or the lower triangle of `a`."""
    matrices.require_flag("solve_triangular", "upper", upper)
    return _solve("solve_triangular", MatrixOp.SOLVE_UPPER if upper else MatrixOp.SOLVE_LOWER, a, b)


@matrix_function
def inv(x: Tensor, /) -> Tensor:
    """The inverse of each matrix. To multiply by one, `solve` is faster and more accurate."""
    a, dtype = float_matrices("inv", x, square=True)
    inverse, status = inverted("inv", a)
    matrices.require_ok("inv", status)
    return inverse.astype(dtype)


def inverted(name: str, a: Tensor) -> tuple[Tensor, Tensor]:
    """The inverses, and each one's status, which is not checked."""
    y, status = _solution(name, MatrixOp.SOLVE, a, matrices.identity_like(a))
    return taped(y, wrt(a, lambda grad, y: -(y.mT @ grad @ y.mT), y)), status


def _solve(name: str, op: MatrixOp, a: Tensor, b: Tensor) -> Tensor:
    checks.tensors(name, a, b)
    matrices.require_matrices(name, a, square=True)
    is_vector = b.ndim == 1
    if not b.ndim or b.shape[-1 if is_vector else -2] != a.shape[-1]:
        advice = " For a stack of vectors, use b[..., None]." * (b.shape[-1:] == a.shape[-1:])
        raise ShapeError(
            f"{name}: matrices of shape {a.shape} need a right-hand side with {a.shape[-1]} rows, "
            f"got shape {b.shape}.{advice}"
        )
    a, b = (conversion.as_float(name, x) for x in promotion.unify(name, a, b))
    wide = conversion.widen(b[:, None] if is_vector else b)
    x, status = _broadcast_solved(name, op, conversion.widen(a), wide)
    matrices.require_ok(name, status.reshape(a.shape[:-2]))
    return (x[..., 0] if is_vector else x).astype(a.dtype)


def _broadcast_solved(name: str, op: MatrixOp, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The right-hand sides that share a matrix become its columns, so it is factored only once."""
    batch = checks.broadcast(name, a.shape[:-2], b.shape[:-2])
    b = movement.broadcast_to(b, (*batch, *b.shape[-2:]))
    if same(a.shape[:-2], batch):
        return solved(name, op, a, b)
    sizes = checks.padded(a.shape[:-2], len(batch))
    shared = [axis for axis, size in enumerate(sizes) if size is not batch[axis] and size == 1]
    places = range(-len(shared) - 1, -1)
    beside = manipulation.moveaxis(b, shared, places)
    rows, columns = beside.shape[: -len(shared) - 1], beside.shape[-len(shared) - 1 :]
    a = a.reshape(*rows, a.shape[-1])
    x, status = solved(name, op, a, beside.reshape(*rows, math.prod(columns)))
    return manipulation.moveaxis(x.reshape(beside.shape), places, shared), status


def solved(name: str, op: MatrixOp, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The solutions for operands of one batch, and each matrix's status, which is not checked."""
    wants_a = a.tracked

    def rule(
        grads: PartialGradients, a: Tensor, _b: Tensor, x: Tensor, _status: Tensor
    ) -> list[Tensor | None]:
        of_b, _ = solved(name, _TRANSPOSED.get(op, op), a.mT, grads[0])
        if not wants_a:
            return [None, of_b]
        of_a = -of_b @ x.mT
        if op is not MatrixOp.SOLVE:
            of_a = triu(of_a) if op is MatrixOp.SOLVE_UPPER else tril(of_a)
        return [of_a, of_b]

    x, status = matrices.jointly_taped(functools.partial(_solution, name, op), rule, a, b)
    return x, status


def _solution(name: str, op: MatrixOp, a: Tensor, b: Tensor) -> list[Tensor]:
    results = (b.shape, b.dtype), matrices.status_of(a)
    return matrices.call(name, _SOLVERS[op], [a, b], results, op)
