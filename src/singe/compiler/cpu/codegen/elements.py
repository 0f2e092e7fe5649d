"""Element types in memory and in registers, and conversions between them.

In registers a bool is an i1, and a half type is a float32 that holds one of its values.
"""

from __future__ import annotations

from singe.compiler.cpu.codegen.builder import Builder, like, suffix, vector, width_of
from singe.compiler.cpu.codegen.scalars import F32, F64, I1, I8, I16, I32, I64, Type, Value
from singe.core import dtypes
from singe.core.dtypes import DType

_INTEGERS = {1: I8, 2: I16, 4: I32, 8: I64}
_REBIAS = (127 - 15) << 23


def in_memory(dtype: DType) -> Type:
    return in_register(dtype) if dtype.is_float and not dtype.is_half else _INTEGERS[dtype.itemsize]


def in_register(dtype: DType) -> Type:
    if dtype.is_float:
        return F64 if dtype is dtypes.float64 else F32
    return _INTEGERS[dtype.itemsize] if dtype.is_int else I1


def unpack(b: Builder, stored: Value, dtype: DType) -> Value:
    if dtype is dtypes.bool_:
        return b.ir.icmp_unsigned("!=", stored, like(stored, 0))
    if not dtype.is_half:
        return stored
    bits = b.ir.zext(stored, vector(I32, width_of(stored)))
    if dtype is dtypes.float16:
        return _from_float16(b, bits)
    return b.reinterpret(b.ir.shl(bits, like(bits, 16)), F32)


def pack(b: Builder, value: Value, dtype: DType) -> Value:
    if dtype is dtypes.bool_:
        return b.ir.zext(value, vector(I8, width_of(value)))
    if not dtype.is_half:
        return value
    bits = _to_float16(b, value) if dtype is dtypes.float16 else _to_bfloat16(b, value)
    return b.ir.trunc(bits, vector(I16, width_of(value)))


def rounded(b: Builder, value: Value, dtype: DType) -> Value:
    """Round a result to a half type, so that it overflows where the uncompiled op does."""
    return unpack(b, pack(b, value, dtype), dtype) if dtype.is_half else value


def convert(b: Builder, value: Value, source: DType, target: DType) -> Value:
    """Convert between register types. The caller rounds to a half type."""
    ir, result = b.ir, vector(in_register(target), width_of(value))
    if target is dtypes.bool_:
        compare = ir.fcmp_unordered if source.is_float else ir.icmp_unsigned
        return compare("!=", value, like(value, 0))
    if result == value.type:
        return value
    if source.is_float and target.is_float:
        return (ir.fpext if target is dtypes.float64 else ir.fptrunc)(value, result)
    if source.is_float:
        name = "fptosi" if target.is_signed else "fptoui"
        return b.call(f"llvm.{name}.sat.{suffix(result)}.{suffix(value.type)}", result, value)
    if target.is_float:
        return (ir.sitofp if source.is_signed else ir.uitofp)(value, result)
    if target.itemsize < source.itemsize:
        return ir.trunc(value, result)
    return (ir.sext if source.is_signed else ir.zext)(value, result)


def _to_bfloat16(b: Builder, value: Value) -> Value:
    bits = b.reinterpret(value, I32)
    is_nan = b.ir.fcmp_unordered("uno", value, value)
    return b.ir.select(is_nan, like(bits, 0x7FC0), _shifted_to_even(b, bits, 16))


def _to_float16(b: Builder, value: Value) -> Value:
    ir = b.ir
    magnitude = b.intrinsic("fabs", value)
    bits = b.reinterpret(magnitude, I32)
    normal = _shifted_to_even(b, ir.sub(bits, like(bits, _REBIAS)), 13)
    # Beside 0.5, float32's last place is float16's smallest step, so the addition rounds.
    half = like(value, 0.5)
    tiny = ir.sub(b.reinterpret(ir.fadd(magnitude, half), I32), b.reinterpret(half, I32))
    result = ir.select(ir.fcmp_ordered("<", magnitude, like(value, 2.0**-14)), tiny, normal)
    result = ir.select(
        ir.fcmp_ordered(">=", magnitude, like(value, 65536.0)), like(bits, 0x7C00), result
    )
    result = ir.select(ir.fcmp_unordered("uno", value, value), like(bits, 0x7E00), result)
    sign = ir.and_(ir.lshr(b.reinterpret(value, I32), like(bits, 16)), like(bits, 0x8000))
    return ir.or_(result, sign)


def _from_float16(b: Builder, bits: Value) -> Value:
    ir = b.ir
    magnitude = ir.and_(bits, like(bits, 0x7FFF))
    is_special = ir.icmp_signed(">=", magnitude, like(bits, 0x7C00))
    bias = ir.select(is_special, like(bits, 2 * _REBIAS), like(bits, _REBIAS))
    normal = ir.add(ir.shl(magnitude, like(bits, 13)), bias)
    steps = ir.sitofp(magnitude, vector(F32, width_of(bits)))
    tiny = b.reinterpret(ir.fmul(steps, like(steps, 2.0**-24)), I32)
    result = ir.select(ir.icmp_signed("<", magnitude, like(bits, 0x400)), tiny, normal)
    return b.reinterpret(ir.or_(result, ir.shl(ir.xor(bits, magnitude), like(bits, 16))), F32)


def _shifted_to_even(b: Builder, bits: Value, count: int) -> Value:
    """bits >> count, rounded to the nearest, and to the even one in a tie."""
    odd = b.ir.and_(b.ir.lshr(bits, like(bits, count)), like(bits, 1))
    nudged = b.ir.add(b.ir.add(bits, like(bits, 2 ** (count - 1) - 1)), odd)
    return b.ir.lshr(nudged, like(bits, count))
