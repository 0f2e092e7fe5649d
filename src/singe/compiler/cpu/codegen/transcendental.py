"""Transcendental functions of float32 vectors. `tools/fit_polynomials.py` gives the coefficients.

The tests hold exp, log, log1p, sin and cos to 2 units in the last place, expm1 to 5, and erf and
tanh to 7. NaN, infinities and saturation are exact. exp gives 0 below about 2e-38, where denormals
begin.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from singe.compiler.cpu.codegen.builder import Builder, like
from singe.compiler.cpu.codegen.scalars import F32, I32, Value

_EXP = (0.499999996, 0.166665773, 0.0416668533, 0.00836314038, 0.00139012849)
_LOG = (
    *(-0.499999976, 0.333333254, -0.250007787, 0.200016363, -0.166270934),
    *(0.141961457, -0.131140373, 0.127773348, -0.0777803916),
)
_ERF = (
    (1.12837915, 0.189666078, 0.0526679762, 0.00373831287, 0.000285061276, 2.06647611e-06),
    (1.0, 0.501419967, 0.113818643, 0.0149142094, 0.00115736786, 3.82700035e-05),
)
_TANH = (
    (0.999999979, 0.133810156, 0.00349557614, 2.06088861e-05, 1.33543966e-08),
    (1.0, 0.467143312, 0.0258769367, 0.000328561523, 7.77644818e-07),
)
# ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_SQRT_HALF_BITS = 0x3F3504F3
_SIN, _COS = ([(-1) ** n / math.factorial(2 * n + odd) for n in range(6 - odd)] for odd in (1, 0))
_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)  # float32 parts
LARGEST_ANGLE = 2.0**17


def exp(b: Builder, x: Value) -> Value:
    if not b.target.keeps_denormals:
        return _normal_exp(b, x)
    # The polynomial gives no denormals, but its square does.
    is_tiny = b.ir.fcmp_ordered("<", x, like(x, -86.0))
    y = _normal_exp(b, b.ir.select(is_tiny, b.ir.fmul(x, like(x, 0.5)), x))
    return b.ir.fmul(y, b.ir.select(is_tiny, y, like(y, 1.0)))


def _normal_exp(b: Builder, x: Value) -> Value:
    """2^n * e^r, where x = n ln 2 + r."""
    ir = b.ir
    x = _clamped(b, x, -87.5, 89.0)
    # The scale is 2^(n - 1), which exists for n = 128 and is 0 for n = -126.
    shifted = b.fma(x, like(x, 1 / math.log(2)), like(x, _ROUNDER + 126))
    n = ir.fsub(shifted, like(x, _ROUNDER + 126))
    bits = b.reinterpret(shifted, I32)
    scale = b.reinterpret(ir.shl(bits, like(bits, 23)), F32)
    r = b.fma(n, like(x, -_LN2_LOW), b.fma(n, like(x, -_LN2_HIGH), x))
    return ir.fmul(_polynomial(b, r, [2 * c for c in (1, 1, *_EXP)]), scale)


def log(b: Builder, x: Value) -> Value:
    """n ln 2 + log(1 + f), where x = 2^n * (1 + f) and 1 + f is within a factor sqrt 2 of 1."""
    ir = b.ir
    bits = b.reinterpret(x, I32)
    exponent = ir.ashr(ir.sub(bits, like(bits, _SQRT_HALF_BITS)), like(bits, 23))
    f = ir.fsub(b.reinterpret(ir.sub(bits, ir.shl(exponent, like(bits, 23))), F32), like(x, 1.0))
    n = ir.sitofp(exponent, x.type)
    small = b.fma(ir.fmul(f, f), _polynomial(b, f, _LOG), ir.fmul(n, like(x, _LN2_LOW)))
    y = b.fma(n, like(x, _LN2_HIGH), ir.fadd(small, f))
    y = ir.select(ir.fcmp_ordered("<", x, like(x, math.inf)), y, x)
    y = ir.select(ir.fcmp_ordered("<", x, like(x, 0.0)), like(x, math.nan), y)
    return ir.select(ir.fcmp_ordered("==", x, like(x, 0.0)), like(x, -math.inf), y)


def expm1(b: Builder, x: Value) -> Value:
    near_zero = b.fma(b.ir.fmul(x, x), _polynomial(b, x, _EXP), x)
    is_small = b.ir.fcmp_ordered("<", b.intrinsic("fabs", x), like(x, math.log(2) / 2))
    return b.ir.select(is_small, near_zero, b.ir.fsub(exp(b, x), like(x, 1.0)))


def log1p(b: Builder, x: Value) -> Value:
    """log(1 + x), and the first-order effect of what rounding that sum lost."""
    ir, one = b.ir, like(x, 1.0)
    total = ir.fadd(one, x)
    lost = ir.fdiv(ir.fsub(x, ir.fsub(total, one)), total)
    y = log(b, total)
    return ir.select(ir.fcmp_unordered("uno", lost, lost), y, ir.fadd(y, lost))


def sine(b: Builder, x: Value, quarters: int) -> Value:
    """sin(x + quarters * pi / 2), up to `LARGEST_ANGLE`. It needs a fused multiply-add."""
    ir, r = b.ir, b.intrinsic("fabs", x)
    shifted = b.fma(r, like(x, 2 / math.pi), like(x, _ROUNDER + quarters))
    turns, count = ir.fsub(shifted, like(x, _ROUNDER + quarters)), b.reinterpret(shifted, I32)
    for part in _HALF_PI:
        r = b.fma(turns, like(x, -part), r)
    # Two short chains for each, since a simulation waits for the result.
    square = ir.fmul(r, r)
    fourth = ir.fmul(square, square)
    odd, even = (
        b.fma(fourth, _polynomial(b, square, series[3:]), _polynomial(b, square, series[1:3]))
        for series in (_SIN, _COS)
    )
    is_odd = ir.icmp_unsigned("!=", ir.and_(count, like(count, 1)), like(count, 0))
    first = ir.select(is_odd, like(x, 1.0), r)
    y = b.fma(ir.fmul(first, square), ir.select(is_odd, even, odd), first)
    sign = ir.shl(count, like(count, 30))
    sign = sign if quarters else ir.xor(sign, b.reinterpret(x, I32))
    return b.reinterpret(ir.xor(b.reinterpret(y, I32), ir.and_(sign, like(count, -(2**31)))), F32)


def erf(b: Builder, x: Value) -> Value:
    return _saturating(b, x, *_ERF, limit=4.5)


def tanh(b: Builder, x: Value) -> Value:
    return _saturating(b, x, *_TANH, limit=12.0)


def _saturating(
    b: Builder, x: Value, top: Sequence[float], bottom: Sequence[float], limit: float
) -> Value:
    """An odd function that tends to 1. At `limit`, past its fitted range, the ratio exceeds 1."""
    x = _clamped(b, x, -limit, limit)
    square = b.ir.fmul(x, x)
    ratio = b.ir.fdiv(b.ir.fmul(x, _polynomial(b, square, top)), _polynomial(b, square, bottom))
    return _clamped(b, ratio, -1.0, 1.0)


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = b.fma(total, x, like(x, coefficient))
    return total


def _clamped(b: Builder, x: Value, low: float, high: float) -> Value:
    """NaN fails both comparisons, and so passes through."""
    x = b.ir.select(b.ir.fcmp_ordered("<", x, like(x, low)), like(x, low), x)
    return b.ir.select(b.ir.fcmp_ordered(">", x, like(x, high)), like(x, high), x)
