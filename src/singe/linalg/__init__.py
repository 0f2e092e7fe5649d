"""Linear algebra on stacks of matrices: the array API standard's extension, for real types."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from singe.linalg.decompositions import eigh, eigvalsh, qr, svd, svdvals
from singe.linalg.determinants import det, slogdet
from singe.linalg.norms import matrix_norm, matrix_rank, pinv
from singe.linalg.products import cross, diagonal, matrix_power, outer, trace
from singe.linalg.solving import cholesky, inv, solve, solve_triangular
from singe.tensor import pytorch_hints as _hints
from singe.tensor.ops.linalg import matmul, tensordot, vecdot
from singe.tensor.ops.movement import matrix_transpose
from singe.tensor.ops.statistics import vector_norm

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

_PYTORCH_HINTS = {
    "norm": "vector_norm or matrix_norm",
    "lstsq": "pinv(a) @ b",
    "cond": "the first of svdvals(a) over the last",
    "cholesky_solve": "solve_triangular twice, with the factor and then its transpose",
    "eig": "eigh if the matrix is symmetric, or else NumPy's through singe.callback",
    "eigvals": "eigvalsh if the matrix is symmetric, or else NumPy's through singe.callback",
}

if not _TYPE_CHECKING:  # or type checkers would accept any attribute

    def __getattr__(name: str) -> None:
        raise _hints.missing_in(__name__, name, _PYTORCH_HINTS)
