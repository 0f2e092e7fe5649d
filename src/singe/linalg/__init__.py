"""Linear algebra on stacks of matrices: the array API standard's extension, for real types."""

from singe.linalg.decompositions import eigh, eigvalsh, qr, svd, svdvals
from singe.linalg.determinants import det, slogdet
from singe.linalg.norms import matrix_norm, matrix_rank, pinv
from singe.linalg.products import cross, diagonal, matrix_power, outer, trace
from singe.linalg.solving import cholesky, inv, solve, solve_triangular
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
