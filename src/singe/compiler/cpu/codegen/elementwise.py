"""The elementwise primitives on vectors of one width. No input value is undefined behaviour.

There is no fast-math, and no product is fused with a sum: a value that two kernels each compute
must come out the same in both.
"""

from __future__ import annotations

from collections.abc import Sequence

from singe.compiler.cpu.codegen import transcendental
from singe.compiler.cpu.codegen.builder import Builder, like, width_of
from singe.compiler.cpu.codegen.scalars import F32, Value, Variable, index
from singe.core.dtypes import DType, bool_
from singe.core.ops import ELEMENTWISE, Op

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
_FLOAT_INTRINSICS = {
    Op.ABS: "fabs",
    Op.SQRT: "sqrt",
    Op.FLOOR: "floor",
    Op.ROUND: "rint",
    Op.COPYSIGN: "copysign",
}
_POLYNOMIALS = {
    Op.EXP: transcendental.exp,
    Op.EXPM1: transcendental.expm1,
    Op.LOG: transcendental.log,
    Op.LOG1P: transcendental.log1p,
    Op.ERF: transcendental.erf,
    Op.TANH: transcendental.tanh,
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


def _compare(b: Builder, operator: str, x: Value, y: Value, dtype: DType) -> Value:
    if dtype.is_float:
        return (b.ir.fcmp_unordered if operator == "!=" else b.ir.fcmp_ordered)(operator, x, y)
    return (b.ir.icmp_signed if dtype.is_signed else b.ir.icmp_unsigned)(operator, x, y)


def _float_op(b: Builder, op: Op, args: Sequence[Value]) -> Value:
    if op in _FLOAT_INSTRUCTIONS:
        return getattr(b.ir, _FLOAT_INSTRUCTIONS[op])(*args)
    if op in _FLOAT_INTRINSICS:
        return b.intrinsic(_FLOAT_INTRINSICS[op], *args)
    if op in _POLYNOMIALS and args[0].type.element == F32:
        return _POLYNOMIALS[op](b, args[0])
    if op in (Op.SIN, Op.COS) and args[0].type.element == F32 and b.target.has_fma:
        return _sine(b, op, args[0])
    return _from_c_library(b, ELEMENTWISE[op].c, args)


def _sine(b: Builder, op: Op, x: Value) -> Value:
    """Only the lanes with a huge angle take the C library's value."""
    result = Variable(b, transcendental.sine(b, x, int(op is Op.COS)))
    limit = like(x, transcendental.LARGEST_ANGLE)
    is_huge = b.ir.fcmp_ordered(">", b.intrinsic("fabs", x), limit)
    with b.ir.if_then(b.any_lane(is_huge), likely=False):
        result.set(b.ir.select(is_huge, _from_c_library(b, ELEMENTWISE[op].c, [x]), result.get()))
    return result.get()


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


def _from_c_library(b: Builder, name: str, args: Sequence[Value]) -> Value:
    """Lane by lane. The function must be among those of `runtime.c_library`."""
    element = args[0].type.element
    result = Variable(b, args[0])
    for lane in b.loop(0, width_of(args[0])):
        scalars = (b.lane(arg, lane) for arg in args)
        value = b.call(f"{name}f" if element == F32 else name, element, *scalars)
        result.set(b.ir.insert_element(result.get(), value, index(lane)))
    return result.get()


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


def _float_divmod(b: Builder, x: Value, y: Value) -> tuple[Value, Value]:
    """From the exact remainder, as Python does it: floor(x / y) is wrong for 1 // 0.1."""
    ir, zero = b.ir, like(x, 0.0)
    rest = _from_c_library(b, "fmod", (x, y))
    quotient = ir.fdiv(ir.fsub(x, rest), y)
    opposite = ir.xor(ir.fcmp_ordered("<", rest, zero), ir.fcmp_ordered("<", y, zero))
    rounded_up = ir.and_(opposite, ir.fcmp_ordered("!=", rest, zero))
    quotient = b.intrinsic("rint", ir.select(rounded_up, ir.fsub(quotient, like(x, 1.0)), quotient))
    plain = ir.fdiv(x, y)
    return (
        ir.select(ir.fcmp_ordered("==", y, zero), plain, b.intrinsic("copysign", quotient, plain)),
        b.intrinsic("copysign", ir.select(rounded_up, ir.fadd(rest, y), rest), y),
    )
