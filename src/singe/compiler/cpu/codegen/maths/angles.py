"""Takes whole quarter turns from an angle of any size, without losing what is left."""

from __future__ import annotations

import math
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.codegen.builder import Builder, width_of
from singe.compiler.cpu.codegen.maths import coefficients, pairs
from singe.compiler.cpu.codegen.maths.vectors import DOUBLE, SINGLE, Vec, fma
from singe.compiler.cpu.codegen.scalars import F64, I8, I32, I64, Value, Variable, index

_HALF_PI = coefficients.PI / 2
_SHORT_PARTS = DOUBLE.parts(_HALF_PI, 33, 33, 33)  # their products with 20-bit counts are exact
_WINDOW = ir.IntType(192)
_TABLE = "two_over_pi"


class Angle(NamedTuple):
    """quadrant * pi / 2 + high + low, where the rest is within pi / 4 of zero."""

    quadrant: Vec
    """Integers, of which only the last two bits are meant."""
    high: Vec
    low: Vec


def reduced(x: Vec, *, needs_low: bool = True) -> Angle:
    """For x that is not negative."""
    if x.format is DOUBLE:
        angle, limit = _in_pairs(x), 2.0**20
    elif x.b.target.has_fma and not needs_low:
        angle, limit = _fused(x), 2.0**17
    else:
        angle, limit = _narrowed(_in_float64(x.widened())), 2.0**20
    return _with_huge_lanes(angle, x, x > limit)


def _nearest(x: Vec) -> tuple[Vec, Vec]:
    """The quarter turns in x as floats, and as integers."""
    shifted = fma(x, 2 / math.pi, x.format.rounder)
    return shifted - x.format.rounder, shifted.bits()


def _fused(x: Vec) -> Angle:
    turns, count = _nearest(x)
    for part in SINGLE.parts(_HALF_PI, 24, 24):
        x = fma(turns, -part, x)
    return Angle(count, x, x.like(0.0))


def _in_float64(x: Vec) -> Angle:
    turns, count = _nearest(x)
    for part in DOUBLE.parts(_HALF_PI, 33):
        x = fma(turns, -part, x)
    return Angle(count, x, x.like(-0.0))


def _in_pairs(x: Vec) -> Angle:
    (turns, count), (first, second, third, rest) = _nearest(x), _SHORT_PARTS
    high, low = pairs.exact_sum(fma(turns, -first, x), turns * -second)
    high, lower = pairs.exact_sum(high, turns * -third)
    return Angle(count, high, fma(turns, -rest, low + lower))


def _narrowed(angle: Angle) -> Angle:
    whole = angle.high + angle.low
    high = whole.narrowed()
    return Angle(angle.quadrant.cast("trunc", I32), high, (whole - high.widened()).narrowed())


def _with_huge_lanes(angle: Angle, x: Vec, is_huge: Vec) -> Angle:
    b = x.b
    results = [Variable(b, part.value) for part in angle]
    with b.ir.if_then(b.any_lane(is_huge.value), likely=False):
        for lane in b.loop(0, width_of(x.value)):
            with b.ir.if_then(b.lane((is_huge & (x < math.inf)).value, lane)):
                one = Vec(b, b.lift(b.lane(x.value, lane)))
                if x.format is SINGLE:
                    found = _narrowed(_payne_hanek(one.widened()))
                else:
                    found = _payne_hanek(one)
                for result, part in zip(results, found, strict=True):
                    scalar = b.lane(part.value, 0)
                    result.set(b.ir.insert_element(result.get(), scalar, index(lane)))
    return Angle(*(Vec(b, result.get()) for result in results))


def _long_product(b: Builder, window: Value, factor: Value) -> Value:
    """Modulo the window's width. The factor is an i64."""
    if not b.target.is_wasm:
        return b.ir.mul(window, b.ir.zext(factor, _WINDOW))

    # WebAssembly has no wide product, and LLVM would call a run-time library for one.
    def limb(x: Value, start: int) -> Value:
        return b.ir.zext(b.ir.trunc(b.ir.lshr(x, x.type(start)), I32), I64)

    total = _WINDOW(0)
    for low in (0, 32):
        for start in range(0, _WINDOW.width - low, 32):
            part = b.ir.zext(b.ir.mul(limb(window, start), limb(factor, low)), _WINDOW)
            total = b.ir.add(total, b.ir.shl(part, _WINDOW(start + low)))
    return total


def _payne_hanek(x: Vec) -> Angle:
    """x * 2 / pi modulo 4, for one lane, as an integer with 190 bits after the binary point.

    Only 192 bits of 2 / pi matter: earlier ones give whole turns, and later ones too little.
    """
    b, point = x.b, _WINDOW.width - 2
    # x = significand * 2^(exponent - offset), with a power that is a whole number of bytes.
    offset = 8 * 135
    exponent = (x.bits() >> DOUBLE.places) + (offset - DOUBLE.bias - DOUBLE.places)
    significand = ((x.bits() & (2**DOUBLE.places - 1)) | 2**DOUBLE.places) << (exponent & 7)
    start = (coefficients.TWO_OVER_PI_BITS - point + offset) // 8 - (exponent >> 3)
    window = b.ir.load(b.at(_table(b), I8, b.lane(start.value, 0)), typ=_WINDOW, align=1)
    turns = _long_product(b, window, b.lane(significand.value, 0))

    def field(top: int, length: int, *, signed: bool = False) -> Vec:
        """Bits of the product, from `top` places before its binary point."""
        shift = b.ir.ashr if signed else b.ir.lshr
        bits = shift(b.ir.shl(turns, _WINDOW(2 - top)), _WINDOW(_WINDOW.width - length))
        return Vec(b, b.lift(b.ir.trunc(bits, I64)))

    # Read with a sign, the fraction is the distance from the nearest whole number.
    first, second, third = (
        field(-48 * n, 48, signed=n == 0).cast("sitofp", F64) * 2.0 ** (-48 * (n + 1))
        for n in range(3)
    )
    high, low = pairs.exact_sum(first, second)
    rest = pairs.product(pairs.Pair(high, low + third), pairs.constant(x, _HALF_PI))
    return Angle((field(2, 3) + 1) >> 1, *rest)


def _table(b: Builder) -> Value:
    """The bits of 2 / pi, with the least significant first, and then zeros."""
    module = b.function.module
    if _TABLE not in module.globals:
        data = bytearray(coefficients.TWO_OVER_PI.to_bytes(160, "little"))
        table = ir.GlobalVariable(module, ir.ArrayType(I8, len(data)), _TABLE)
        table.initializer = table.value_type(data)
        table.linkage, table.global_constant = "private", True
    return module.globals[_TABLE]
