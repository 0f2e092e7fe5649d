"""The elementwise ops in ONNX, with singe's results where ONNX's differ or are undefined."""

from __future__ import annotations

import math
from collections.abc import Callable

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import ELEMENTWISE, Op
from singe.export.errors import ExportError
from singe.export.onnx.builder import Value, uint64, where
from singe.export.onnx.ops import Fused
from singe.export.onnx.simplifying import is_number
from singe.graph.node import Node

_SAME: dict[str, str] = {
    **{op: row.onnx for op, row in ELEMENTWISE.items() if row.onnx},
    **{op: op.capitalize() for op in (Fused.RELU, Fused.CLIP, Fused.SIGMOID)},
}
FUSED = {Fused.RELU, Fused.LEAKY_RELU, Fused.CLIP, Fused.SIGMOID, Fused.GELU, Fused.GELU_TANH}


def lower(node: Node, *operands: Value) -> Value:
    op, x = node.op, operands[0]
    match node:
        case Node(Op.CAST):
            return cast(x, node.dtype)
        case Node(Op.NOT_EQUAL, [a, b]) if a is b and a.dtype.is_float:
            return is_nan(x)
        case Node(Op.XOR, [_, Node(Op.FULL, _, True)]) if node.dtype is dtypes.bool_:
            return ~x
        case Node(Fused.LEAKY_RELU, _, slope):
            return x.apply("LeakyRelu", alpha=slope)
        case Node(Op.FLOOR_DIVIDE | Op.REMAINDER, [_, divisor]) if node.dtype.is_int:
            is_safe = is_number(divisor) and divisor.attrs > 0
            return _divided_ints(x, operands[1], is_safe=is_safe)[op is Op.REMAINDER]
    if op in _SAME:
        return x.apply(_SAME[op], *operands[1:])
    if op not in _FORMULAS:
        raise ExportError(f"export.onnx: {node.origin} uses {op}, which ONNX cannot express.")
    result = _FORMULAS[op](*(value.cast(dtypes.widened(value.dtype)) for value in operands))
    return result.cast(node.dtype)


def is_nan(x: Value) -> Value:
    return x.apply("IsNaN")


def _is_infinite(x: Value) -> Value:
    return x.apply("IsInf")


def _is_negative(x: Value) -> Value:
    """True for -0.0 too."""
    return (x < 0) | (x.apply("Reciprocal") < 0)


def cast(x: Value, dtype: DType) -> Value:
    """ONNX leaves a float that doesn't fit an int undefined. Here it saturates, and NaN is 0."""
    if not (x.dtype.is_float and dtype.is_int):
        return x.cast(dtype)
    x, (low, high) = x.cast(dtypes.widened(x.dtype)), dtype.limits
    fitting = where((x > low) & (x < high), x, 0).cast(dtype)
    return where(x >= high, high, where(x <= low, low, fitting))


def _divided_ints(a: Value, b: Value, *, is_safe: bool) -> tuple[Value, Value]:
    """Python's divmod. A processor traps on x / 0 and on the least int / -1, so neither is run."""
    dtype = a.dtype
    a, b = (x.cast(dtypes.int32) if dtype.itemsize < 4 else x for x in (a, b))
    traps = b.equals(0) | b.equals(-1)
    divisor = b if is_safe else where(traps, 1, b)
    remainder, truncated = a.apply("Mod", divisor), a / divisor
    quotient = truncated - (~(a - truncated * divisor).equals(remainder)).cast(a.dtype)
    return (quotient if is_safe else where(traps, a * b, quotient)).cast(dtype), remainder.cast(
        dtype
    )


def _divided_floats(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's divmod, from the exact remainder of a division toward zero."""
    rest = a.apply("Mod", b, fmod=1)
    overshoots = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    quotient = ((a - rest) / b).apply("Round") - overshoots.cast(a.dtype)
    return where(b.equals(0), a / b, quotient), where(overshoots, rest + b, rest)


def _shift(x: Value, count: Value, direction: str) -> Value:
    """ONNX shifts only unsigned ints, so a negative one goes right with its bits inverted."""
    x, count = x.cast(dtypes.int64), count.cast(dtypes.int64)
    inside = (count >= 0) & (count < 64)
    sign = -(x < 0).cast(dtypes.int64)
    bits = (x if direction == "LEFT" else x ^ sign).cast(uint64)
    moved = bits.apply("BitShift", where(inside, count, 0).cast(uint64), direction=direction)
    result = where(inside, moved.cast(dtypes.int64), 0)
    return result if direction == "LEFT" else result ^ sign


def _expm1(x: Value) -> Value:
    """Near zero, Kahan's correction cancels the rounding of exp(x)."""
    power = x.apply("Exp")
    corrected = where(power.equals(1), x, (power - 1) * x / power.apply("Log"))
    return where(abs(x) < 0.5, corrected, power - 1)


def _log1p(x: Value) -> Value:
    """Near zero, Kahan's correction cancels the rounding of 1 + x."""
    total = x + 1
    corrected = where(total.equals(1), x, total.apply("Log") * x / (total - 1))
    return where(abs(x) < 0.5, corrected, total.apply("Log"))


def _copysign(x: Value, sign: Value) -> Value:
    return abs(x) * where(_is_negative(sign), -1, x.alike(1))


def _atan2(y: Value, x: Value) -> Value:
    slope = where(_is_infinite(x) & _is_infinite(y), 1, abs(y / x))
    angle = where(x.equals(0) & y.equals(0), 0, slope).apply("Atan")
    return _copysign(where(_is_negative(x), -angle + math.pi, angle), y)


def _hypot(a: Value, b: Value) -> Value:
    """Scaled by the longer side, so that no square overflows."""
    long, short = abs(a).apply("Max", abs(b)), abs(a).apply("Min", abs(b))
    ratio = short / where(long.equals(0), 1, long)
    length = long * (ratio * ratio + 1).apply("Sqrt")
    return where(_is_infinite(a) | _is_infinite(b), math.inf, length)


def _gelu(x: Value) -> Value:
    """Written in exactly the form that ONNX Runtime fuses into one kernel, as is `_gelu_tanh`."""
    return x * ((x / math.sqrt(2)).apply("Erf") + 1) * 0.5


def _gelu_tanh(x: Value) -> Value:
    inner = (x + x.apply("Pow", 3) * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (inner.apply("Tanh") + 1)


_FORMULAS: dict[str, Callable[..., Value]] = {
    Op.EXPM1: _expm1,
    Op.LOG1P: _log1p,
    Op.FLOOR_DIVIDE: lambda a, b: _divided_floats(a, b)[0],
    Op.REMAINDER: lambda a, b: _divided_floats(a, b)[1],
    Op.AND: Value.__and__,
    Op.OR: Value.__or__,
    Op.XOR: Value.__xor__,
    Op.SHIFT_LEFT: lambda x, count: _shift(x, count, "LEFT"),
    Op.SHIFT_RIGHT: lambda x, count: _shift(x, count, "RIGHT"),
    Op.NOT_EQUAL: lambda a, b: ~a.equals(b),
    Op.LOG2: lambda x: x.apply("Log") / math.log(2),
    Op.LOG10: lambda x: x.apply("Log") / math.log(10),
    Op.ATAN2: _atan2,
    Op.HYPOT: _hypot,
    Op.COPYSIGN: _copysign,
    Fused.GELU: _gelu,
    Fused.GELU_TANH: _gelu_tanh,
}
