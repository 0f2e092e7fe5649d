"""Cholesky factors and solves with them. ONNX has neither, so an export gets loops of plain ops."""

from __future__ import annotations

from singe import linalg
from singe.graph import tracing
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, grids, logic, manipulation, movement
from singe.transforms.loops import scan


def cholesky(matrix: Tensor) -> Tensor:
    if not _is_exporting():
        return linalg.cholesky(matrix)
    rows = creation.positions(matrix.shape[-1:], matrix.device)

    def take_column(rest: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
        column = logic.where(rows < n, 0, rest[..., n] / rest[..., n, n, None].sqrt())
        return rest - column[..., None] * column[..., None, :], column

    return manipulation.moveaxis(scan(take_column, matrix, rows)[1], 0, -1)


def solve_lower(factor: Tensor, columns: Tensor) -> Tensor:
    if not _is_exporting():
        return linalg.solve_triangular(factor, columns, upper=False)
    batch = checks.broadcast("solve_triangular", factor.shape[:-2], columns.shape[:-2])

    def take_row(rest: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
        row = rest[..., n, :] / factor[..., n, n, None]
        return rest - factor[..., n, None] * row[..., None, :], row

    start = movement.broadcast_to(columns, batch + columns.shape[-2:])
    rows = creation.positions(factor.shape[-1:], factor.device)
    return manipulation.moveaxis(scan(take_row, start, rows)[1], 0, -2)


def inverse(factor: Tensor) -> Tensor:
    identity = grids.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    return solve_lower(factor, identity)


def factor_of_inverse(matrix: Tensor) -> Tensor:
    """Factoring from the last row gives the matrix as U @ U.mT, and U.mT inverts the result."""

    def reverse(x: Tensor) -> Tensor:
        return manipulation.flip(x, axis=(-2, -1))

    return inverse(reverse(cholesky(reverse(matrix))).mT)


def _is_exporting() -> bool:
    return tracing.thread.trace is not None and tracing.thread.trace.is_export
