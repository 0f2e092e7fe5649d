"""Determinants, whose first two derivatives are exact at singular matrices too."""

from __future__ import annotations

import math
from typing import NamedTuple

from singe.core import dtypes
from singe.core.ops import MatrixOp, MatrixStatus
from singe.linalg import lapack, matrices
from singe.linalg.matrices import float_matrices, matrix_function
from singe.linalg.solving import inverted
from singe.tensor.base import Tensor
from singe.tensor.ops import functions, logic
from singe.tensor.tape import taped, wrt


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@matrix_function
def det(x: Tensor, /) -> Tensor:
    """The determinant of each matrix. Where it may overflow or underflow, use `slogdet`."""
    a, dtype = float_matrices("det", x, square=True)
    sign, logarithm = _wide_slogdet("det", a)
    y = (sign * functions.exp(logarithm)).astype(a.dtype)
    return taped(y, wrt(a, lambda grad, a: grad[..., None, None] * _cofactors(a), a)).astype(dtype)


@matrix_function
def slogdet(x: Tensor, /) -> SlogdetResult:
    """The named tuple `(sign, logabsdet)` of each determinant: (0, -inf) where that is 0."""
    a, dtype = float_matrices("slogdet", x, square=True)
    sign, logarithm = (y.astype(a.dtype) for y in _wide_slogdet("slogdet", a))

    def rule(grad: Tensor, a: Tensor) -> Tensor:
        return grad[..., None, None] * inverted("slogdet", a)[0].mT

    return SlogdetResult(sign.astype(dtype), taped(logarithm, wrt(a, rule, a)).astype(dtype))


def _wide_slogdet(name: str, a: Tensor) -> list[Tensor]:
    results = [(a.shape[:-2], dtypes.float64)] * 2
    return matrices.call(name, lapack.slogdet, [a], results, MatrixOp.SLOGDET)


def _cofactors(a: Tensor) -> Tensor:
    (y,) = matrices.call("det", lapack.cofactors, [a], [(a.shape, a.dtype)], MatrixOp.COFACTORS)
    return taped(y, wrt(a, _hessian_times, a))


def _hessian_times(direction: Tensor, a: Tensor) -> Tensor:
    """The formula for a regular matrix cancels, and so is computed in float64."""
    direction, a = direction.astype(dtypes.float64), a.astype(dtypes.float64)
    _, status = inverted("det", a.detach())
    is_singular = (status == int(MatrixStatus.SINGULAR))[..., None, None]
    regular = logic.where(is_singular, matrices.identity_like(a), a)
    transposed, cofactors = inverted("det", regular)[0].mT, _cofactors(regular)
    change = (cofactors * direction).sum((-2, -1), keepdims=True)
    usual = change * transposed - cofactors @ direction.mT @ transposed
    return logic.where(is_singular, _singular_hessian_times(direction, a, status), usual)


def _singular_hessian_times(direction: Tensor, a: Tensor, status: Tensor) -> Tensor:
    """Zero for the regular matrices. For the others, the next derivative is NaN."""

    def unknown(grad: Tensor, status: Tensor) -> Tensor:
        return logic.where(
            (status == int(MatrixStatus.SINGULAR))[..., None, None], math.nan, grad * 0
        )

    (y,) = matrices.call(
        "det", lapack.singular_hessian, [a, direction, status], [(a.shape, a.dtype)]
    )
    return taped(y, wrt(direction, _singular_hessian_times, a, status), wrt(a, unknown, status))
