"""Factorisations, solves and determinants. They raise wherever `singe.linalg` does."""

from __future__ import annotations

import math
from typing import Any

from singe import linalg
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.ops.table import op
from singe.linalg.matrices import with_diagonal
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic
from singe.tensor.ops.arithmetic import maximum
from singe.tensor.ops.typeinfo import finfo

op("linalg_inv", "inverse")(linalg.inv)
op("linalg_det", "det")(linalg.det)
op("linalg_slogdet", "slogdet")(lambda a: tuple(linalg.slogdet(a)))


@op("linalg_cholesky", "cholesky")
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky(a, upper=upper)


@op("linalg_solve")
def solve(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    if not left:
        return linalg.solve(a.mT, b.mT).mT
    if b.ndim == a.ndim - 1 and b.shape == a.shape[:-1]:  # a vector for each matrix
        return linalg.solve(a, b[..., None])[..., 0]
    return linalg.solve(a, b)


@op("linalg_solve_triangular")
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    a = with_diagonal(a, 1) if unitriangular else a
    if left:
        return linalg.solve_triangular(a, b, upper=upper)
    return linalg.solve_triangular(a.mT, b.mT, upper=not upper).mT


@op("cholesky_solve")
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return linalg.solve_triangular(
        lower.mT, linalg.solve_triangular(lower, b, upper=False), upper=True
    )


@op("linalg_pinv.atol_rtol_tensor")
def pinv(
    a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    if hermitian:
        raise UnsupportedError("hermitian=True")
    if atol is None or not a.size:
        return linalg.pinv(a, rtol=rtol)
    if rtol is None:  # a positive atol replaces the default
        rtol = logic.where(atol > 0, 0.0, max(a.shape[-2:]) * finfo(a.dtype).eps)
    return linalg.pinv(a, rtol=maximum(rtol, atol / linalg.matrix_norm(a.detach(), ord=2)))


@op("logdet")
def logdet(a: Tensor) -> Tensor:
    sign, logarithm = linalg.slogdet(a)
    return logic.where(sign < 0, math.nan, logarithm)


@op("linalg_eigh")
def eigh(a: Tensor, UPLO: str = "L") -> tuple[Tensor, ...]:
    return tuple(linalg.eigh(a.mT if UPLO.upper() == "U" else a))


@op("linalg_eigvalsh")
def eigvalsh(a: Tensor, UPLO: str = "L") -> Tensor:
    return linalg.eigvalsh(a.mT if UPLO.upper() == "U" else a)


@op("_linalg_svd")
def svd(
    a: Tensor, full_matrices: bool = False, compute_uv: bool = True, *, driver: Any = None
) -> tuple[Tensor, ...]:
    if compute_uv:
        return tuple(linalg.svd(a, full_matrices=full_matrices))
    return _nothing(a), linalg.svdvals(a), _nothing(a)


@op("linalg_qr")
def qr(a: Tensor, mode: Any = "reduced") -> tuple[Tensor, ...]:
    return (_nothing(a), linalg.qr(a).R) if mode == "r" else tuple(linalg.qr(a, mode=mode))


def _nothing(a: Tensor) -> Tensor:
    """In the place of a result that was not asked for."""
    return creation.zeros(0, dtype=a.dtype, device=a.device)
