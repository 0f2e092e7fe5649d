"""Elementwise operators, with PyTorch's promotion of types."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from singe import nn
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError
from singe.interop.pytorch import sizes, values
from singe.interop.pytorch.ops.arguments import numeric, operand, require
from singe.interop.pytorch.ops.table import Role, op, rewrite
from singe.interop.pytorch.proxy import row_major
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import arithmetic, creation, functions, logic, movement, rounding


def pointwise(
    *names: str, operands: int = 1, divides: bool = False
) -> Callable[[Callable[..., Any]], Any]:
    """The first `operands` arguments become tensors of the result's type, or float32 for halves."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def promoted(dtype: DType, *args: Any, **options: Any) -> Any:
            if divides and not dtype.is_float:
                _require_divisor(*args[:2])
            wide = dtypes.widened(dtype)
            given = (None if x is None else operand(x, wide) for x in args[:operands])
            return function(*given, *args[operands:], **options)

        op(*names, role=Role.POINTWISE)(promoted)
        return function

    return register


def _require_divisor(x: Operand, divisor: Operand) -> None:
    if isinstance(x, Tensor) and not x.size:
        return
    error = ArgumentError("an integer is divided by zero.")
    if isinstance(divisor, Tensor):
        require(numeric(divisor) != 0, error)
    elif divisor == 0:
        raise error


_UNARY = "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log10 log1p log2 reciprocal"
for _name in (*_UNARY.split(), "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh"):
    pointwise(_name)(getattr(functions, _name))
for _name in ("ceil", "floor", "trunc"):
    pointwise(_name)(getattr(rounding, _name))
for _name in ("relu", "silu", "mish", "hardsigmoid", "hardswish", "leaky_relu", "softplus"):
    pointwise(_name)(getattr(nn, _name))
for _name in ("atan2", "hypot", "logaddexp"):
    pointwise(_name, operands=2)(getattr(functions, _name))
for _name in ("bitwise_and", "bitwise_or", "bitwise_xor"):
    pointwise(_name, operands=2)(getattr(logic, _name))
for _name in ("isnan", "isinf", "isfinite"):
    op(_name)(getattr(logic, _name))
pointwise("abs")(arithmetic.abs)
pointwise("neg")(arithmetic.negative)
pointwise("round.default")(rounding.round)
pointwise("bitwise_not")(logic.bitwise_invert)
pointwise("log_sigmoid")(nn.logsigmoid)
pointwise("gelu")(nn.gelu)
pointwise("celu")(nn.celu)
pointwise("remainder", operands=2, divides=True)(arithmetic.remainder)
pointwise("floor_divide", operands=2, divides=True)(arithmetic.floor_divide)
pointwise("copysign", operands=2)(rounding.copysign)
pointwise("bitwise_left_shift", "__lshift__", operands=2)(logic.bitwise_left_shift)
pointwise("bitwise_right_shift", "__rshift__", operands=2)(logic.bitwise_right_shift)
op("nextafter")(rounding.nextafter)
op("signbit")(rounding.signbit)


def _is_bool(x: Tensor) -> bool:
    return x.dtype is dtypes.bool_


def _scaled(x: Tensor, alpha: Any) -> Tensor:
    return x if type(alpha) in (int, float) and alpha == 1 else multiply(x, operand(alpha, x.dtype))


@pointwise("add", operands=2)
def add(a: Tensor, b: Tensor, alpha: Any = 1) -> Tensor:
    return a | _scaled(b, alpha) if _is_bool(a) else a + _scaled(b, alpha)


@pointwise("sub", operands=2)
def subtract(a: Tensor, b: Tensor, alpha: Any = 1) -> Tensor:
    return a - _scaled(b, alpha)


@pointwise("rsub", operands=2)
def subtract_from(a: Tensor, b: Tensor, alpha: Any = 1) -> Tensor:
    return b - _scaled(a, alpha)


@pointwise("mul", operands=2)
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return a & b if _is_bool(a) else a * b


@pointwise("div", operands=2, divides=True)
def divide(a: Tensor, b: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        return rounding.trunc(a / b) if a.dtype.is_float else (a - fmod(a, b)) // b
    return a // b if rounding_mode else a / b


@pointwise("fmod", operands=2, divides=True)
def fmod(a: Tensor, b: Tensor) -> Tensor:
    """The remainder with the sign of `a`."""
    size = abs(a) % abs(b)
    return logic.where(a < 0, -size, size)


@op("pow", role=Role.POINTWISE)
def power(dtype: DType, base: Operand, exponent: Operand) -> Tensor:
    wide = dtypes.widened(dtype)
    if not dtype.is_float and isinstance(exponent, Tensor):
        return _integer_power(numeric(operand(base, dtype)), numeric(operand(exponent, dtype)))
    is_plain = type(exponent) in (int, float)  # singe has better formulas for some of those
    return arithmetic.pow(operand(base, wide), exponent if is_plain else operand(exponent, wide))


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """A negative power is truncated, so it is 0 unless the base is 1 or -1."""
    y = arithmetic.pow(base, logic.where(exponent < 0, exponent & 1, exponent))
    return logic.where((exponent < 0) & (abs(base) != 1), 0, y)


@pointwise("exp2")
def exp2(x: Tensor) -> Tensor:
    return 2.0**x


@pointwise("angle")
def angle(x: Tensor) -> Tensor:
    return logic.where(logic.isnan(x), x.detach(), (x < 0).astype(x.dtype) * math.pi)


@pointwise("fmax", operands=2)
def greater_number(a: Tensor, b: Tensor) -> Tensor:
    return logic.where((numeric(a) >= numeric(b)) | logic.isnan(b), a, b)


@pointwise("fmin", operands=2)
def lesser_number(a: Tensor, b: Tensor) -> Tensor:
    return logic.where((numeric(a) <= numeric(b)) | logic.isnan(b), a, b)


@pointwise("sign", "sgn")
def sign(x: Tensor) -> Tensor:
    return x if _is_bool(x) else logic.where(logic.isnan(x), 0, rounding.sign(x))


@pointwise("maximum", operands=2)
def maximum(a: Tensor, b: Tensor) -> Tensor:
    return a | b if _is_bool(a) else arithmetic.maximum(a, b)


@pointwise("minimum", operands=2)
def minimum(a: Tensor, b: Tensor) -> Tensor:
    return a & b if _is_bool(a) else arithmetic.minimum(a, b)


@pointwise("clamp", "clamp_min", operands=3)
def clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """At a bound the gradient goes to `x`."""
    if low is not None:
        x = logic.where((x < low) | logic.isnan(low), low, x)
    return x if high is None else logic.where((x > high) | logic.isnan(high), high, x)


@pointwise("clamp_max", operands=2)
def clamp_max(x: Tensor, high: Tensor) -> Tensor:
    return clamp(x, None, high)  # type: ignore[no-any-return]


@pointwise("hardtanh")
def hardtanh(x: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    bounds = operand(low, x.dtype), operand(high, x.dtype)
    return logic.where(x <= bounds[0], bounds[0], logic.where(x >= bounds[1], bounds[1], x))


@pointwise("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    below = (logic.where(x > 0, 0, x) * input_scale).expm1() * (alpha * scale)
    return logic.where(x > 0, _scaled(x, scale), below)


@pointwise("lerp", operands=3)
def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    gap = end - start
    return logic.where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@op("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar", role=Role.POINTWISE)
def where(dtype: DType, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return logic.where(condition.astype(dtypes.bool_), operand(a, dtype), operand(b, dtype))


@op("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return logic.where(mask, operand(value, x.dtype), x)


@op("fill")
def fill(x: Tensor, value: Operand) -> Tensor:
    """`x` stays on the tape, with a gradient of zeros."""
    filled = movement.broadcast_to(operand(value, x.dtype), x.shape)
    return logic.where(creation.full((), True), filled, x) if x.tracked else filled


@op("zero")
def zero(x: Tensor) -> Tensor:
    return fill(x, 0)


def compared(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """In the type in which PyTorch compares them."""
    likes = (
        row_major((1,) * x.ndim, values.torch_dtype(x.dtype))
        if isinstance(x, Tensor)
        else sizes.present(x)
        for x in (a, b)
    )
    dtype = values.singe_dtype(torch.result_type(*likes))
    return numeric(operand(a, dtype)), numeric(operand(b, dtype))


def _compare(relation: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Operand) -> Tensor:
    return relation(*compared(a, b))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    op(_name)(functools.partial(_compare, getattr(operator, _name)))


@rewrite("lt.Scalar")
def below_zero(x: Any, bound: Any) -> Any:
    """Layer drop branches on `torch.rand([]) < rate`, which at a rate of 0 needs no values."""
    if x.is_never_negative and not x.cell.writes and bound <= 0:
        return torch.zeros_like(x, dtype=torch.bool)
    return NotImplemented


def _logical(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return function(*(x.astype(dtypes.bool_) for x in operands))


for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    op(_name)(functools.partial(_logical, getattr(logic, _name)))
