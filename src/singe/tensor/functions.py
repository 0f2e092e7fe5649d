"""Elementwise functions of one float. An int operand becomes float32."""

from __future__ import annotations

import math
from collections.abc import Callable

from singe.core.ops import Math, Op
from singe.tensor import conversion, creation, operands
from singe.tensor.base import Tensor
from singe.tensor.tape import taped, wrt

Rule = Callable[[Tensor, Tensor], Tensor]


def _from_input(op: Op | Math, x: Tensor, rule: Rule) -> Tensor:
    x = conversion.as_float(op, x)
    return taped(operands.unary(op, x), wrt(x, rule, x))


def _from_result(op: Op | Math, x: Tensor, rule: Rule) -> Tensor:
    x = conversion.as_float(op, x)
    y = operands.unary(op, x)
    return taped(y, wrt(x, rule, y))


def sqrt(x: Tensor, /) -> Tensor:
    """The square root."""
    return _from_result(Op.SQRT, x, lambda grad, y: grad / (2 * y))


def exp(x: Tensor, /) -> Tensor:
    """e ** x."""
    return _from_result(Op.EXP, x, lambda grad, y: grad * y)


def expm1(x: Tensor, /) -> Tensor:
    """e ** x - 1, accurate near 0."""
    return _from_input(Op.EXPM1, x, lambda grad, x: grad * exp(x))


def log(x: Tensor, /) -> Tensor:
    """The natural logarithm."""
    return _from_input(Op.LOG, x, lambda grad, x: grad / x)


def log1p(x: Tensor, /) -> Tensor:
    """log(1 + x), accurate near 0."""
    return _from_input(Op.LOG1P, x, lambda grad, x: grad / (1 + x))


def sigmoid(x: Tensor, /) -> Tensor:
    """1 / (1 + e ** -x)."""
    x = conversion.as_float("sigmoid", x)
    y = (1 / (1 + exp(-conversion.widen(x.detach())))).astype(x.dtype)
    return taped(y, wrt(x, lambda grad, y: grad * (y * (1 - y)), y))


def floor(x: Tensor, /) -> Tensor:
    """Round down."""
    if not x.dtype.is_float:
        return x._again()
    return taped(operands.unary(Op.FLOOR, x), wrt(x, creation.zeros_like))


def sin(x: Tensor, /) -> Tensor:
    """The sine of an angle in radians."""
    return _from_input(Math.SIN, x, lambda grad, x: grad * cos(x))


def cos(x: Tensor, /) -> Tensor:
    """The cosine of an angle in radians."""
    return _from_input(Math.COS, x, lambda grad, x: -grad * sin(x))


def tanh(x: Tensor, /) -> Tensor:
    """The hyperbolic tangent."""
    return _from_result(Op.TANH, x, lambda grad, y: grad * (1 - y * y))


def erf(x: Tensor, /) -> Tensor:
    """The error function."""
    return _from_input(Op.ERF, x, lambda grad, x: grad * (2 / math.sqrt(math.pi)) * exp(-x * x))
