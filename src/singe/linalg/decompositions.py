"""The symmetric eigendecomposition, the SVD and QR. Their gradients follow PyTorch's."""

from __future__ import annotations

from typing import Literal, NamedTuple

from singe.core.errors import ArgumentError, GradientError
from singe.core.ops import MatrixOp, Shape
from singe.graph.node import HostFunction
from singe.linalg import lapack, matrices
from singe.linalg.matrices import float_matrices, matrix_function, with_diagonal
from singe.linalg.solving import solved
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, movement
from singe.tensor.ops.manipulation import tril, triu
from singe.tensor.tape import PartialGradients


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


def _decomposed(name: str, function: HostFunction, a: Tensor, *shapes: Shape) -> list[Tensor]:
    """Results with these shapes for each matrix, and then the status."""
    results = [((*a.shape[:-2], *shape), a.dtype) for shape in shapes]
    return matrices.call(name, function, [a], [*results, matrices.status_of(a)])


def _checked(name: str, results: list[Tensor]) -> list[Tensor]:
    matrices.require_ok(name, results[-1])
    return results[:-1]


def _shorter_side(a: Tensor) -> int:
    """Unlike `min` alone, this lets a trace know that two free sizes are equal."""
    rows, columns = a.shape[-2:]
    return rows if rows == columns else min(rows, columns)


def _skew(x: Tensor) -> Tensor:
    return x - x.mT


def _gaps(values: Tensor) -> Tensor:
    """At (i, j), values[j] - values[i]. The diagonal has ones, since it divides only zeros."""
    return with_diagonal(values[..., None, :] - values[..., None], 1)


# Symmetric matrices.


@matrix_function
def eigh(x: Tensor, /) -> EighResult:
    """The named tuple `(eigenvalues, eigenvectors)` of symmetric x, from its lower triangle.

    The values ascend, and the vectors are columns. If two values are equal, a gradient through the
    vectors is not finite.
    """
    a, dtype = float_matrices("eigh", x, square=True)
    return EighResult(*(y.astype(dtype) for y in _eigh("eigh", a)))


@matrix_function
def eigvalsh(x: Tensor, /) -> Tensor:
    """The ascending eigenvalues of symmetric x, from its lower triangle."""
    a, dtype = float_matrices("eigvalsh", x, square=True)
    if a.tracked:
        return _eigh("eigvalsh", a)[0].astype(dtype)
    return _checked("eigvalsh", _decomposed("eigvalsh", lapack.eigh, a, a.shape[-1:]))[0].astype(
        dtype
    )


def _eigh(name: str, a: Tensor) -> list[Tensor]:
    def forward(a: Tensor) -> list[Tensor]:
        return _decomposed(name, lapack.eigh, a, a.shape[-1:], a.shape[-2:])

    return _checked(name, matrices.jointly_taped(forward, _eigh_gradient, a))


def _eigh_gradient(
    grads: PartialGradients, _a: Tensor, values: Tensor, vectors: Tensor, _status: Tensor
) -> list[Tensor]:
    if 1 not in grads:
        return [vectors * grads[0][..., None, :] @ vectors.mT]
    middle = _skew(vectors.mT @ grads[1]) / 2 / _gaps(values)
    if 0 in grads:
        middle = with_diagonal(middle, grads[0][..., None, :])
    return [vectors @ middle @ vectors.mT]


# Singular values.


@matrix_function
def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVDResult:
    """The named tuple `(U, S, Vh)`, with `U * S[..., None, :] @ Vh == x` and S descending.

    With `full_matrices`, U and Vh are square, and that holds for as many of their columns and rows
    as S has values. If two values are equal, a gradient through U or Vh is not finite.
    """
    matrices.require_flag("svd", "full_matrices", full_matrices)
    a, dtype = float_matrices("svd", x)
    return SVDResult(*(y.astype(dtype) for y in checked_svd("svd", a, is_full=full_matrices)))


@matrix_function
def svdvals(x: Tensor, /) -> Tensor:
    """The singular values of each matrix, in descending order."""
    a, dtype = float_matrices("svdvals", x)
    return singular_values("svdvals", a).astype(dtype)


def singular_values(name: str, a: Tensor) -> Tensor:
    if a.tracked:
        return checked_svd(name, a)[1]
    return _checked(name, _decomposed(name, lapack.svd, a, (_shorter_side(a),)))[0]


def checked_svd(name: str, a: Tensor, *, is_full: bool = False) -> list[Tensor]:
    def forward(a: Tensor) -> list[Tensor]:
        rows, columns = a.shape[-2:]
        count = _shorter_side(a)
        left, right = (rows, columns) if is_full else (count, count)
        return _decomposed(name, lapack.svd, a, (rows, left), (count,), (right, columns))

    return _checked(name, matrices.jointly_taped(forward, _svd_gradient, a))


def _svd_gradient(
    grads: PartialGradients, a: Tensor, u: Tensor, values: Tensor, vh: Tensor, _status: Tensor
) -> list[Tensor]:
    of_u, of_values, of_v = grads.get(0), grads.get(1), grads[2].mT if 2 in grads else None
    if a.shape[-2] >= a.shape[-1]:
        return [_tall_svd_gradient(u, values, vh.mT, of_u, of_values, of_v)]
    return [_tall_svd_gradient(vh.mT, values, u, of_v, of_values, of_u).mT]


def _tall_svd_gradient(
    u: Tensor,
    values: Tensor,
    v: Tensor,
    of_u: Tensor | None,
    of_values: Tensor | None,
    of_v: Tensor | None,
) -> Tensor:
    count, row, column = values.shape[-1], values[..., None, :], values[..., None]
    if u.shape[-1] > count:
        u, rest = u[..., :count], u[..., count:]
        if of_u is not None:  # the other columns turn just enough to stay orthogonal to these
            of_u = of_u[..., :count] - rest @ (of_u[..., count:].mT @ u)
    if of_u is None and of_v is None:
        assert of_values is not None
        return u * of_values[..., None, :] @ v.mT
    # The differences of squares are divided out one factor at a time, since they may overflow.
    sums, middle = with_diagonal(row + column, 1), creation.zeros_like(v)
    if of_u is not None:
        inside = u.mT @ of_u
        middle += _skew(inside) * (row / sums)
    if of_v is not None:
        middle += _skew(v.mT @ of_v) * (column / sums)
    middle /= _gaps(values)
    if of_values is not None:
        middle = with_diagonal(middle, of_values[..., None, :])
    left = u @ middle
    if of_u is not None and u.shape[-2] > count:
        left += (of_u - u @ inside) / row
    return left @ v.mT


# QR.


@matrix_function
def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """The named tuple `(Q, R)`: orthonormal columns and an upper triangle, whose product is x.

    Q has as many columns as x has rows or columns, whichever is less, or is square if "complete".
    The gradient needs that many of x's first columns to be independent.
    """
    if mode not in ("reduced", "complete"):
        raise ArgumentError(f"qr: mode must be 'reduced' or 'complete', got {mode!r}.")
    a, dtype = float_matrices("qr", x)

    def forward(a: Tensor) -> list[Tensor]:
        rows, columns = a.shape[-2:]
        inner = rows if mode == "complete" else _shorter_side(a)
        return _decomposed("qr", lapack.qr, a, (rows, inner), (inner, columns))

    results = _checked("qr", matrices.jointly_taped(forward, _qr_gradient, a))
    return QRResult(*(y.astype(dtype) for y in results))


def _qr_gradient(
    grads: PartialGradients, a: Tensor, q: Tensor, r: Tensor, _status: Tensor
) -> list[Tensor]:
    rows, columns = a.shape[-2:]
    of_q, of_r = (grads[n] if n in grads else creation.zeros_like(y) for n, y in enumerate((q, r)))
    if q.shape[-1] > columns:
        if 0 in grads:
            raise GradientError(
                "qr: a complete Q has columns that x doesn't determine, and so has no gradient. "
                "Use mode='reduced'."
            )
        q, of_q = q[..., :columns], of_q[..., :columns]
        r, of_r = r[..., :columns, :], of_r[..., :columns, :]
    middle = of_r @ r.mT - q.mT @ of_q
    if rows >= columns:
        product = q @ (triu(middle) + triu(middle, k=1).mT) + of_q
        return [solved("qr", MatrixOp.SOLVE_UPPER, r, product.mT)[0].mT]
    product = q @ tril(_skew(-middle))
    square = solved("qr", MatrixOp.SOLVE_UPPER, r[..., :rows], product.mT)[0].mT
    return [movement.concat([square, creation.zeros_like(r[..., rows:])], axis=-1) + q @ of_r]
