"""Elementwise arithmetic. Operands broadcast, and either may be a Python number."""

from __future__ import annotations

import operator

from singe.core import dtypes
from singe.core.dtypes import Kind
from singe.core.errors import ArgumentError
from singe.core.keywords import explain_keywords
from singe.core.ops import Op
from singe.graph.free_sizes import is_free
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import along_axis, conversion, creation, functions, logic
from singe.tensor.ops.promotion import binary, numeric, python_operator, unary, unify
from singe.tensor.tape import taped, wrt


@python_operator
def add(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 + x2."""
    a, b = numeric("add", x1, x2)
    return taped(binary(Op.ADD, a, b), wrt(a, lambda grad: grad), wrt(b, lambda grad: grad))


@python_operator
def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 - x2."""
    a, b = numeric("subtract", x1, x2)
    return taped(binary(Op.SUBTRACT, a, b), wrt(a, lambda grad: grad), wrt(b, negative))


@python_operator
def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 * x2. For two bools, their conjunction."""
    a, b = unify("multiply", x1, x2)
    if a._dtype is dtypes.bool_:
        return a & b
    return taped(binary(Op.MULTIPLY, a, b), wrt(a, operator.mul, b), wrt(b, operator.mul, a))


@python_operator
def divide(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 / x2. Ints give the default float type."""
    a, b = unify("divide", x1, x2, least=Kind.FLOAT)
    y = binary(Op.DIVIDE, a, b)
    return taped(y, wrt(a, divide, b), wrt(b, lambda grad, y, b: -grad * (y / b), y, b))


@python_operator
def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 // x2, rounded down as in Python. An int divided by zero gives 0, as in NumPy."""
    a, b = numeric("floor_divide", x1, x2)
    y = binary(Op.FLOOR_DIVIDE, a, b)
    return taped(y, wrt(a, creation.zeros_like), wrt(b, creation.zeros_like))


@python_operator
def remainder(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 % x2, with the sign of x2 as in Python. An int divided by zero leaves 0."""
    a, b = numeric("remainder", x1, x2)
    return taped(
        binary(Op.REMAINDER, a, b),
        wrt(a, lambda grad: grad),
        wrt(b, lambda grad, a, b: -grad * (a // b), a, b),
    )


@python_operator
def positive(x: Tensor, /) -> Tensor:
    """+x."""
    (x,) = numeric("positive", x)
    return x._alias()


def real(x: Tensor, /) -> Tensor:
    """The real part, which is `x`: there are no complex types."""
    (x,) = numeric("real", x)
    return x._alias()


def conj(x: Tensor, /) -> Tensor:
    """The complex conjugate, which is `x`: there are no complex types."""
    (x,) = numeric("conj", x)
    return x._alias()


def square(x: Tensor, /) -> Tensor:
    """x * x."""
    (x,) = numeric("square", x)
    return x * x


@python_operator
def negative(x: Tensor, /) -> Tensor:
    """-x."""
    (x,) = numeric("negative", x)
    return taped(unary(Op.NEGATIVE, x), wrt(x, negative))


@python_operator
def abs(x: Tensor, /) -> Tensor:
    """The absolute value, whose gradient at 0 is 0."""
    (x,) = numeric("abs", x)

    def rule(grad: Tensor, x: Tensor) -> Tensor:
        return grad * ((x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))

    return taped(unary(Op.ABS, x), wrt(x, rule, x))


@python_operator
def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """x1 ** x2. Between ints, a negative exponent raises."""
    a, b = numeric("pow", x1, x2)
    if isinstance(x2, int | float) and not is_free(x2) and x2 in (1, 2):
        return a._alias() if x2 == 1 else a * a
    if not a.dtype.is_float:
        return _power_by_bits(a, b) if isinstance(x2, Tensor) else _integer_power(a, int(x2))

    # Both rules substitute a safe operand where the formula would give 0 * inf.
    def base_rule(grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return grad * b * a ** logic.where((b == 0) & (a == 0), 1, b - 1)

    def exponent_rule(grad: Tensor, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
        return grad * y * functions.log(logic.where((a == 0) & (b >= 0), 1, a))

    y = binary(Op.POW, a, b)
    return taped(y, wrt(a, base_rule, a, b), wrt(b, exponent_rule, a, b, y))


def _integer_power(base: Tensor, exponent: int) -> Tensor:
    if exponent < 0:
        raise _negative_power(exponent)
    result = creation.ones_like(base)
    for bit in f"{exponent:b}":
        result = result * result * base if bit == "1" else result * result
    return result


def _power_by_bits(base: Tensor, exponent: Tensor) -> Tensor:
    checks.broadcast("pow", base.shape, exponent.shape)
    along_axis.require_none(exponent < 0, exponent, _negative_power)
    # Beyond 7 bits every base but 0, 1 and -1 has overflowed, and those need only the parity.
    exponent = minimum(exponent, 126 + (exponent & 1))
    result = creation.ones_like(base)
    for bit in range(7):
        result = logic.where(exponent & 2**bit != 0, result * base, result)
        base = base * base
    return result


def _negative_power(exponent: int) -> ArgumentError:
    return ArgumentError(f"pow: ints have no power {exponent}. Convert the base to floats.")


def maximum(x1: Operand, x2: Operand, /) -> Tensor:
    """The greater operand, or NaN if either is. Equal operands share the gradient."""
    a, b = unify("maximum", x1, x2)
    return taped(binary(Op.MAXIMUM, a, b), wrt(a, _if_greater, a, b), wrt(b, _if_greater, b, a))


def minimum(x1: Operand, x2: Operand, /) -> Tensor:
    """The lesser operand, or NaN if either is. Equal operands share the gradient."""
    a, b = unify("minimum", x1, x2)
    return taped(binary(Op.MINIMUM, a, b), wrt(a, _if_greater, b, a), wrt(b, _if_greater, a, b))


def _if_greater(grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return logic.where(a < b, 0, logic.where(a == b, grad * 0.5, grad))


@explain_keywords
def clip(x: Tensor, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Clamp `x` to [min, max]. At a bound the gradient still goes to `x`. NaN stays NaN."""
    checks.tensors("clip", x)
    x = conversion.plain(x)
    least, greatest = x.dtype.limits  # an int bound beyond these does nothing, and wouldn't fit
    if min is not None and not (type(min) is int and min < least):
        x, low = unify("clip", x, min)
        x = logic.where((x < low) | logic.isnan(low), low, x)
    if max is not None and not (type(max) is int and max > greatest):
        x, high = unify("clip", x, max)
        x = logic.where((x > high) | logic.isnan(high), high, x)
    return x
