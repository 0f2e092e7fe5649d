"""Roots, exponentials, logarithms and their kin. An int operand becomes the default float."""

from __future__ import annotations

import math
from collections.abc import Callable

from singe.core.dtypes import Kind
from singe.core.ops import Composite, Op
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.composite import composite
from singe.tensor.ops import arithmetic, conversion, logic, promotion
from singe.tensor.tape import taped, wrt

Rule = Callable[..., Tensor]


def _in_float32(rule: Rule, x: Tensor) -> Rule:
    """The rule, computed in float32 if `x` is of half precision. The walk rounds its result."""
    if not x._dtype.is_half:
        return rule
    return lambda *tensors: rule(*map(conversion.widen, tensors))


def _from_input(op: Op, x: Tensor, rule: Rule) -> Tensor:
    """A primitive of one float, whose gradient is `rule(grad, x)`."""
    x = conversion.as_float(op, x)
    y = promotion.unary(op, x)
    return y if x._node is None else taped(y, wrt(x, _in_float32(rule, x), x))


def _from_result(op: Op, x: Tensor, rule: Rule) -> Tensor:
    """A primitive of one float, whose gradient is `rule(grad, y)`."""
    x = conversion.as_float(op, x)
    y = promotion.unary(op, x)
    return y if x._node is None else taped(y, wrt(x, _in_float32(rule, x), y))


def _from_formula(name: str, x: Tensor, formula: Callable[[Tensor], Tensor], rule: Rule) -> Tensor:
    """As `_from_result`, for a formula whose steps would give a less stable gradient."""
    x = conversion.as_float(name, x)
    y = conversion.astype(formula(conversion.widen(x.detach())), x.dtype)
    return taped(y, wrt(x, _in_float32(rule, x), y))


def sqrt(x: Tensor, /) -> Tensor:
    """The square root."""
    return _from_result(Op.SQRT, x, lambda grad, y: grad / (2 * y))


def rsqrt(x: Tensor, /) -> Tensor:
    """1 / sqrt(x)."""
    return _from_formula("rsqrt", x, lambda x: 1 / sqrt(x), lambda grad, y: -0.5 * grad * y * y * y)


def reciprocal(x: Tensor, /) -> Tensor:
    """1 / x."""
    return 1 / conversion.as_float("reciprocal", x)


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


def log2(x: Tensor, /) -> Tensor:
    """The logarithm to base 2."""
    return _from_input(Op.LOG2, x, lambda grad, x: grad / x / math.log(2))


def log10(x: Tensor, /) -> Tensor:
    """The logarithm to base 10."""
    return _from_input(Op.LOG10, x, lambda grad, x: grad / x / math.log(10))


def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """log(exp(x1) + exp(x2)), without overflow."""
    a, b = promotion.unify("logaddexp", x1, x2, least=Kind.FLOAT)
    checks.broadcast("logaddexp", a.shape, b.shape)

    def lead(a: Tensor, b: Tensor) -> Tensor:
        return logic.where(logic.isinf(a) & (a == b), 0, a - b)

    rule = _in_float32(lambda grad, a, b: grad * sigmoid(lead(a, b)), a)
    wide = [conversion.widen(x.detach()) for x in (a, b)]
    y = arithmetic.maximum(*wide) + log1p(exp(-abs(lead(*wide))))
    return taped(conversion.astype(y, a.dtype), wrt(a, rule, a, b), wrt(b, rule, b, a))


def sigmoid(x: Tensor, /) -> Tensor:
    """1 / (1 + e ** -x)."""
    return _from_formula("sigmoid", x, _sigmoid, lambda grad, y: grad * (y * (1 - y)))


@composite(Composite.SIGMOID)
def _sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


def sin(x: Tensor, /) -> Tensor:
    """The sine of an angle in radians."""
    return _from_input(Op.SIN, x, lambda grad, x: grad * cos(x))


def cos(x: Tensor, /) -> Tensor:
    """The cosine of an angle in radians."""
    return _from_input(Op.COS, x, lambda grad, x: -grad * sin(x))


def tan(x: Tensor, /) -> Tensor:
    """The tangent of an angle in radians."""
    return _from_result(Op.TAN, x, lambda grad, y: grad * (1 + y * y))


def asin(x: Tensor, /) -> Tensor:
    """The inverse of `sin`."""
    return _from_input(Op.ASIN, x, lambda grad, x: grad * rsqrt((1 - x) * (1 + x)))


def acos(x: Tensor, /) -> Tensor:
    """The inverse of `cos`."""
    return _from_input(Op.ACOS, x, lambda grad, x: -grad * rsqrt((1 - x) * (1 + x)))


def atan(x: Tensor, /) -> Tensor:
    """The inverse of `tan`."""
    return _from_input(Op.ATAN, x, lambda grad, x: grad / (1 + x * x))


def atan2(x1: Operand, x2: Operand, /) -> Tensor:
    """The angle of the point (x2, x1), from -pi to pi. At the origin the gradient is 0."""
    a, b = promotion.unify("atan2", x1, x2, least=Kind.FLOAT)

    def slope(grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        radius = _nonzero(hypot(a, b))
        return grad * (b / radius) / radius

    return taped(
        promotion.binary(Op.ATAN2, a, b),
        wrt(a, _in_float32(slope, a), a, b),
        wrt(b, _in_float32(lambda grad, a, b: -slope(grad, b, a), a), a, b),
    )


def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """sqrt(x1 ** 2 + x2 ** 2), without overflow. At the origin the gradient is 0."""
    a, b = promotion.unify("hypot", x1, x2, least=Kind.FLOAT)
    y = promotion.binary(Op.HYPOT, a, b)
    rule = _in_float32(lambda grad, x, y: grad * (x / _nonzero(y)), a)
    return taped(y, wrt(a, rule, a, y), wrt(b, rule, b, y))


def _nonzero(divisor: Tensor) -> Tensor:
    return logic.where(divisor == 0, 1, divisor)


def sinh(x: Tensor, /) -> Tensor:
    """The hyperbolic sine."""
    return _from_input(Op.SINH, x, lambda grad, x: grad * cosh(x))


def cosh(x: Tensor, /) -> Tensor:
    """The hyperbolic cosine."""
    return _from_input(Op.COSH, x, lambda grad, x: grad * sinh(x))


def tanh(x: Tensor, /) -> Tensor:
    """The hyperbolic tangent."""
    return _from_result(Op.TANH, x, lambda grad, y: grad * (1 - y * y))


def asinh(x: Tensor, /) -> Tensor:
    """The inverse of `sinh`."""
    return _from_input(Op.ASINH, x, lambda grad, x: grad / hypot(x, 1))


def acosh(x: Tensor, /) -> Tensor:
    """The inverse of `cosh`."""
    return _from_input(Op.ACOSH, x, lambda grad, x: grad * rsqrt(x - 1) * rsqrt(x + 1))


def atanh(x: Tensor, /) -> Tensor:
    """The inverse of `tanh`."""
    return _from_input(Op.ATANH, x, lambda grad, x: grad / ((1 - x) * (1 + x)))


def erf(x: Tensor, /) -> Tensor:
    """The error function."""
    return _from_input(Op.ERF, x, lambda grad, x: grad * (2 / math.sqrt(math.pi)) * exp(-x * x))
