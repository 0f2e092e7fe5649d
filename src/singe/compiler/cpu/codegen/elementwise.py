"""The elementwise primitives on vectors of one width. No input value is undefined behaviour.

There is no fast-math, and no product is fused with a sum: a value that two kernels each compute
must come out the same in both.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from singe.compiler.cpu.codegen.builder import Builder, like
from singe.compiler.cpu.codegen.maths import exact, exponential, logarithm, powers, trigonometric
from singe.compiler.cpu.codegen.maths.vectors import Vec, where
from singe.compiler.cpu.codegen.scalars import Value
from singe.core.dtypes import DType, bool_
from singe.core.ops import Op

_FLOAT_INSTRUCTIONS = {
    Op.ADD: "fadd",
    Op.SUBTRACT: "fsub",
    Op.MULTIPLY: "fmul",
    Op.DIVIDE: "fdiv",
    Op.NEGATIVE: "fneg",
}
_INT_INSTRUCTIONS = {
    Op.ADD: "add",
    Op.SUBTRACT: "sub",
    Op.MULTIPLY: "mul",
    Op.AND: "and_",
    Op.OR: "or_",
    Op.XOR: "xor",
}
_COMPARISONS = {Op.EQUAL: "==", Op.NOT_EQUAL: "!=", Op.LESS: "<", Op.LESS_EQUAL: "<="}
_FLOAT_INTRINSICS = {Op.ABS: "fabs", Op.SQRT: "sqrt", Op.COPYSIGN: "copysign"}
_FUNCTIONS: dict[Op, Callable[..., Vec]] = {
    Op.FLOOR: exact.floor,
    Op.ROUND: exact.rint,
    Op.NEXTAFTER: exact.nextafter,
    Op.EXP: exponential.exp,
    Op.EXPM1: exponential.expm1,
    Op.SINH: exponential.sinh,
    Op.COSH: exponential.cosh,
    Op.TANH: exponential.tanh,
    Op.ERF: exponential.erf,
    Op.LOG: logarithm.log,
    Op.LOG1P: logarithm.log1p,
    Op.LOG2: logarithm.log2,
    Op.LOG10: logarithm.log10,
    Op.ASINH: logarithm.asinh,
    Op.ACOSH: logarithm.acosh,
    Op.ATANH: logarithm.atanh,
    Op.POW: powers.power,
    Op.HYPOT: powers.hypot,
    Op.SIN: trigonometric.sin,
    Op.COS: trigonometric.cos,
    Op.TAN: trigonometric.tan,
    Op.ASIN: trigonometric.asin,
    Op.ACOS: trigonometric.acos,
    Op.ATAN: trigonometric.atan,
    Op.ATAN2: trigonometric.atan2,
}


def emit(b: Builder, op: Op, args: Sequence[Value], dtype: DType) -> Value:
    """`dtype` is that of the last operand."""
    if op is Op.ADD and dtype is bool_:
        op = Op.OR
    if op is Op.WHERE:
        return b.ir.select(*args)
    if op in _COMPARISONS:
        return _compare(b, _COMPARISONS[op], args[0], args[1], dtype)
    if op in (Op.MAXIMUM, Op.MINIMUM):
        x, y = args
        takes_first = _compare(b, ">" if op is Op.MAXIMUM else "<", x, y, dtype)
        if dtype.is_float:
            takes_first = b.ir.or_(takes_first, b.ir.fcmp_unordered("uno", x, x))
        return b.ir.select(takes_first, x, y)
    if op in (Op.FLOOR_DIVIDE, Op.REMAINDER):
        x, y = args
        quotient, rest = _float_divmod(b, x, y) if dtype.is_float else _int_divmod(b, x, y, dtype)
        return quotient if op is Op.FLOOR_DIVIDE else rest
    return _float_op(b, op, args) if dtype.is_float else _int_op(b, op, args, dtype)


def power(b: Builder, args: Sequence[Value], exponent: float) -> Value:
    """POW, whose second operand is known to be `exponent`."""
    if exponent == -1:
        return b.ir.fdiv(like(args[0], 1.0), args[0])
    return b.ir.fmul(args[0], args[0]) if exponent == 2 else _float_op(b, Op.POW, args)


def sin_and_cos(b: Builder, x: Value) -> dict[str, Value]:
    sine, cosine = trigonometric.sin_and_cos(Vec(b, x))
    return {Op.SIN: sine.value, Op.COS: cosine.value}


def _compare(b: Builder, operator: str, x: Value, y: Value, dtype: DType) -> Value:
    if dtype.is_float:
        return (b.ir.fcmp_unordered if operator == "!=" else b.ir.fcmp_ordered)(operator, x, y)
    return (b.ir.icmp_signed if dtype.is_signed else b.ir.icmp_unsigned)(operator, x, y)


def _float_op(b: Builder, op: Op, args: Sequence[Value]) -> Value:
    if op in _FLOAT_INSTRUCTIONS:
        return getattr(b.ir, _FLOAT_INSTRUCTIONS[op])(*args)
    if op in _FLOAT_INTRINSICS:
        return b.intrinsic(_FLOAT_INTRINSICS[op], *args)
    return _FUNCTIONS[op](*(Vec(b, arg) for arg in args)).value


def _int_op(b: Builder, op: Op, args: Sequence[Value], dtype: DType) -> Value:
    if op is Op.ABS:
        x = args[0]
        return b.ir.select(_compare(b, "<", x, like(x, 0), dtype), b.ir.sub(like(x, 0), x), x)
    if op is Op.NEGATIVE:
        return b.ir.sub(like(args[0], 0), args[0])
    if op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT):
        return _shift(b, op, args[0], args[1], dtype)
    return getattr(b.ir, _INT_INSTRUCTIONS[op])(*args)


def _shift(b: Builder, op: Op, x: Value, count: Value, dtype: DType) -> Value:
    """LLVM leaves a shift by the width or more undefined. Unsigned, a negative count is such."""
    most = like(x, 8 * dtype.itemsize - 1)
    fits = b.ir.icmp_unsigned("<=", count, most)
    count = b.ir.select(fits, count, most)
    if op is Op.SHIFT_RIGHT and dtype.is_signed:
        return b.ir.ashr(x, count)
    shift = b.ir.shl if op is Op.SHIFT_LEFT else b.ir.lshr
    return b.ir.select(fits, shift(x, count), like(x, 0))


def _int_divmod(b: Builder, x: Value, y: Value, dtype: DType) -> tuple[Value, Value]:
    ir, zero, one = b.ir, like(x, 0), like(x, 1)
    by_zero = ir.icmp_signed("==", y, zero)
    x = ir.select(by_zero, zero, x)
    if not dtype.is_signed:
        y = ir.select(by_zero, one, y)
        return ir.udiv(x, y), ir.urem(x, y)
    # The CPU traps on the least int divided by -1, as it does on zero.
    by_minus_one = ir.icmp_signed("==", y, like(x, -1))
    x = ir.select(by_minus_one, ir.sub(zero, x), x)
    y = ir.select(ir.or_(by_zero, by_minus_one), one, y)
    quotient, rest = ir.sdiv(x, y), ir.srem(x, y)
    rounded_up = ir.and_(
        ir.icmp_signed("!=", rest, zero), ir.icmp_signed("<", ir.xor(rest, y), zero)
    )
    return (
        ir.select(rounded_up, ir.sub(quotient, one), quotient),
        ir.select(rounded_up, ir.add(rest, y), rest),
    )


def _float_divmod(b: Builder, dividend: Value, divisor: Value) -> tuple[Value, Value]:
    """From the exact remainder, as Python does it: floor(x / y) is wrong for 1 // 0.1."""
    x, y = Vec(b, dividend), Vec(b, divisor)
    rest = exact.fmod(x, y)
    quotient, plain = (x - rest) / y, x / y
    rounded_up = ((rest < 0.0) ^ (y < 0.0)) & ~rest.equals(0.0)
    quotient = where(rounded_up, quotient - 1.0, quotient)
    below = exact.floor(quotient)  # the division may have missed a whole number
    quotient = where(quotient - below > 0.5, below + 1.0, below)
    return (
        where(y.equals(0.0), plain, quotient.with_sign_of(plain)).value,
        where(rounded_up, rest + y, rest).with_sign_of(y).value,
    )
