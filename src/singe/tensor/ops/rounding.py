"""Rounding, signs and neighbouring floats. An int operand keeps its type."""

from __future__ import annotations

from collections.abc import Callable

from singe.core.dtypes import Kind
from singe.core.ops import Op
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import arithmetic, conversion, creation, logic, promotion, typeinfo
from singe.tensor.tape import taped, wrt


def floor(x: Tensor, /) -> Tensor:
    """Round down."""
    return _rounded("floor", x, _down)


def ceil(x: Tensor, /) -> Tensor:
    """Round up."""
    return _rounded("ceil", x, lambda x: -_down(-x))


def trunc(x: Tensor, /) -> Tensor:
    """Round towards zero."""
    return _rounded("trunc", x, lambda x: logic.where(x < 0, -_down(-x), _down(x)))


def round(x: Tensor, /) -> Tensor:
    """Round to the nearest whole number. A tie goes to the even one."""
    return _rounded("round", x, lambda x: promotion.unary(Op.ROUND, x))


def _down(x: Tensor) -> Tensor:
    return promotion.unary(Op.FLOOR, x)


def _rounded(name: str, x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    checks.tensors(name, x)
    if not x.dtype.is_float:
        return x._alias()
    x = conversion.as_float(name, x)
    return taped(rounding(x.detach()), wrt(x, creation.zeros_like))


def sign(x: Tensor, /) -> Tensor:
    """-1, 0 or 1. NaN stays NaN."""
    checks.tensors("sign", x)
    (x,) = promotion.numeric("sign", conversion.plain(x))
    y = (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)
    return taped(logic.where(logic.isnan(x), x.detach(), y), wrt(x, creation.zeros_like))


def signbit(x: Tensor, /) -> Tensor:
    """Where the sign bit is set, as it is in -0.0."""
    checks.tensors("signbit", x)
    return (copysign(1, x.detach()) if x.dtype.is_float else x) < 0


def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    """The magnitude of x1 with the sign of x2."""
    a, b = promotion.unify("copysign", x1, x2, least=Kind.FLOAT)
    y = promotion.binary(Op.COPYSIGN, a, b)
    return taped(
        y, wrt(a, lambda grad, a, y: grad * sign(a) * sign(y), a, y), wrt(b, creation.zeros_like)
    )


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The float next to x1 in the direction of x2."""
    a, b = promotion.unify("nextafter", x1, x2, least=Kind.FLOAT)
    checks.broadcast("nextafter", a.shape, b.shape)
    if a.dtype.is_half:
        y = _next_half(a.detach(), b.detach())
    else:
        y = promotion.binary(Op.NEXTAFTER, a, b)
    return taped(y, wrt(a, lambda grad: grad), wrt(b, creation.zeros_like))


def _next_half(a: Tensor, b: Tensor) -> Tensor:
    info = typeinfo.finfo(a.dtype)
    start, goal = conversion.widen(a), conversion.widen(b)
    # Scaling keeps a small step from being a denormal, which compiled code would flush.
    scale = logic.where(abs(start) < 1, 2.0**24, 1.0)
    # 5/8 of eps * |x| is always over half of the gap to a neighbour, and under one and a half.
    step = arithmetic.maximum(abs(start), info.smallest_normal / 0.625) * scale * (0.625 * info.eps)
    moved = (start * scale + sign(goal * scale - start * scale) * step) / scale
    moved = logic.where(logic.isinf(start) & ~logic.isnan(goal), sign(start) * info.max, moved)
    return logic.where(start == goal, goal, moved).astype(a.dtype)
