"""Where the array API standard puts its linear algebra. `singe` has the same functions."""

from singe.tensor.ops.linalg import matmul, tensordot, vecdot
from singe.tensor.ops.movement import matrix_transpose
from singe.tensor.ops.statistics import vector_norm

__all__ = ["matmul", "matrix_transpose", "tensordot", "vecdot", "vector_norm"]
