"""Diagonals, traces, powers, and the cross and outer products. Ints stay ints."""

from __future__ import annotations

from singe.core.dtypes import DType
from singe.core.errors import AxisError, ShapeError
from singe.core.keywords import explain_keywords
from singe.graph.free_sizes import is_free
from singe.linalg import matrices
from singe.linalg.solving import inverted
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion, creation, logic, manipulation, promotion, selection


@explain_keywords
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """The diagonal of each matrix, or the one that lies `offset` above it."""
    return _diagonal("diagonal", x, offset)


@explain_keywords
def trace(x: Tensor, /, *, offset: int = 0, dtype: DType | None = None) -> Tensor:
    """The `sum` of each `diagonal`."""
    return _diagonal("trace", x, offset).sum(-1, dtype=dtype)


def _diagonal(name: str, x: Tensor, offset: int) -> Tensor:
    matrices.require_matrices(name, x)
    offset = checks.integer(name, "offset", offset)
    *batch, rows, columns = x.shape
    top, left = max(-offset, 0), max(offset, 0)
    count = max(min(rows - top, columns - left), 0)
    flat, start, step = x.reshape(*batch, rows * columns), top * columns + left, columns + 1
    if is_free(step) and count:  # a slice's step would need a program for each size
        places = creation.positions((count,), x.device) * step + start
        return selection.take_valid(flat, places, len(batch))
    return flat[..., start : start + (count - 1) * step + 1 : step] if count else flat[..., :0]


@matrices.matrix_function
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """Each square matrix multiplied by itself, n times in all. A negative n takes the inverse."""
    matrices.require_matrices("matrix_power", x, square=True)
    n = checks.integer("matrix_power", "n", n)
    (x,) = promotion.numeric("matrix_power", x)
    if not n:  # still tracked, with a gradient of zeros
        return logic.where(creation.full((), True, device=x.device), matrices.identity_like(x), x)
    base, dtype = conversion.widen(x), x.dtype
    if n < 0:
        base, dtype = matrices.float_matrices("matrix_power", x)
        base, status = inverted("matrix_power", base)
        matrices.require_ok("matrix_power", status)
    power = base
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if bit == "1" else power @ power
    return power.astype(dtype)


@explain_keywords
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The cross products of the vectors of three along an axis. The other axes broadcast."""
    checks.tensors("cross", x1, x2)
    axis = checks.integer("cross", "axis", axis)
    if axis >= 0 and x1.ndim != x2.ndim:
        raise AxisError(f"cross: for shapes {x1.shape} and {x2.shape}, axis must be negative.")
    if any(x.shape[checks.axis("cross", axis, x.ndim)] != 3 for x in (x1, x2)):
        raise ShapeError(f"cross: shapes {x1.shape} and {x2.shape} must have 3 along axis {axis}.")
    checks.broadcast("cross", x1.shape, x2.shape)
    operands = promotion.numeric("cross", x1, x2)
    a, b = map(conversion.widen, operands)

    def ahead(x: Tensor) -> Tensor:
        return manipulation.roll(x, -1, axis=axis)

    return ahead(a * ahead(b) - ahead(a) * b).astype(operands[0].dtype)


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The matrix of the products of two vectors' elements."""
    checks.tensors("outer", x1, x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ShapeError(f"outer: expected two vectors, got shapes {x1.shape} and {x2.shape}.")
    a, b = promotion.numeric("outer", x1, x2)
    return a[:, None] * b
