"""Norms of matrices, and the rank and pseudo-inverse that their singular values give."""

from __future__ import annotations

import math

from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ShapeError
from singe.linalg.decompositions import checked_svd, singular_values
from singe.linalg.matrices import float_matrices, matrix_function
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import logic, reduction, statistics, typeinfo
from singe.tensor.tape import taped, wrt

_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


@matrix_function
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | str | None = "fro") -> Tensor:
    """The Frobenius norm of each matrix, or with `ord="nuc"` the sum of its singular values.

    2 gives the largest singular value, 1 the largest sum of magnitudes in a column, and inf that in
    a row. Their negatives give the smallest.
    """
    a, dtype = float_matrices("matrix_norm", x)
    checks.require_static("matrix_norm", "ord", ord)
    if ord is None or ord == "fro":
        y = statistics.vector_norm(a, axis=(-2, -1))
    elif ord not in _ORDERS:
        choices = ", ".join(map(repr, _ORDERS))
        raise ArgumentError(f"matrix_norm: ord must be one of {choices}, got {ord!r}.")
    elif isinstance(ord, str):
        y = singular_values("matrix_norm", a).sum(-1)
    else:
        is_spectral = abs(ord) == 2
        sizes = (
            singular_values("matrix_norm", a) if is_spectral else abs(a).sum(-1 - (abs(ord) == 1))
        )
        if not sizes.shape[-1] and ord < 0:
            raise ShapeError(f"matrix_norm: ord={ord} takes a least value, and {x.shape} has none.")
        extreme = reduction.max if ord > 0 else reduction.min
        y = extreme(sizes, axis=-1) if sizes.shape[-1] else sizes.sum(-1)
    return (y[..., None, None] if keepdims else y).astype(dtype)


@matrix_function
def matrix_rank(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest, as int64.

    `rtol` broadcasts to the batch. By default it is the float type's eps times the longer side,
    and for a half type about its eps alone.
    """
    a, dtype = float_matrices("matrix_rank", x)
    values = singular_values("matrix_rank", a.detach())
    return _is_kept("matrix_rank", a, dtype, values, rtol).sum(-1)


@matrix_function
def pinv(x: Tensor, /, *, rtol: float | Tensor | None = None) -> Tensor:
    """The pseudo-inverse, from the singular values that `matrix_rank` would count.

    As in PyTorch, its gradient takes the others to be zero, and to stay so.
    """
    a, dtype = float_matrices("pinv", x)
    u, values, vh = checked_svd("pinv", a.detach())
    reciprocals = logic.where(_is_kept("pinv", a, dtype, values, rtol), 1 / values, 0)
    y = vh.mT * reciprocals[..., None, :] @ u.mT
    return taped(y, wrt(a, _pinv_gradient, a, y)).astype(dtype)


def _is_kept(
    name: str, a: Tensor, dtype: DType, values: Tensor, rtol: float | Tensor | None
) -> Tensor:
    if rtol is None:
        rtol = max(a.shape[-2:]) * typeinfo.finfo(a.dtype).eps
        if dtype is not a.dtype:  # times the side, a half type's eps would soon cut every value
            rtol += typeinfo.finfo(dtype).eps
    if not isinstance(rtol, Tensor):
        return values > values[..., :1] * checks.between(name, "rtol", rtol, 0, math.inf)
    checks.broadcast(name, a.shape[:-2], rtol.shape)
    return values > values[..., :1] * rtol.detach().astype(a.dtype)[..., None]


def _pinv_gradient(grad: Tensor, a: Tensor, inverse: Tensor) -> Tensor:
    """The products are grouped so that none is square in the longer side."""
    if a.shape[-2] < a.shape[-1]:
        return _pinv_gradient(grad.mT, a.mT, inverse.mT).mT
    both, turned = grad @ inverse.mT, inverse @ grad.mT
    outside_columns = (grad.mT - a @ turned) @ (inverse @ inverse.mT)
    outside_rows = inverse.mT @ (turned - turned @ (inverse @ a))
    return outside_columns + outside_rows - inverse.mT @ both
