"""exp, and the functions that are made from it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from singe.compiler.cpu.codegen.maths import coefficients, pairs
from singe.compiler.cpu.codegen.maths.exact import power_of_two, scaled
from singe.compiler.cpu.codegen.maths.vectors import SINGLE, Vec, fma, polynomial, where

_LN2 = math.log(2)
SHORT_LN2 = SINGLE.parts(coefficients.LN2, 9)
LARGEST_EXPONENT = 746.0
"""Beyond it on either side, exp is zero or infinite in float64."""


def ln2_parts(x: Vec) -> list[float]:
    """The first has so few bits that its product with an exponent is exact."""
    return x.format.parts(coefficients.LN2, 15 if x.format is SINGLE else 41)


def reduced(x: Vec) -> tuple[Vec, Vec, Vec]:
    """A whole n and the two parts of a small r, where x = n ln 2 + r."""
    high, low = ln2_parts(x)
    n = fma(x, 1 / _LN2, x.format.rounder) - x.format.rounder
    return n, fma(n, -high, x), n * -low


def _series(x: Vec) -> Sequence[float]:
    return coefficients.EXPM1_32 if x.format is SINGLE else coefficients.EXPM1_64


def _tail(high: Vec, low: Vec) -> Vec:
    """e^r - 1 - high, where r = high + low."""
    r = high + low
    return fma(r * r, polynomial(r, _series(r)), low)


def exp(x: Vec) -> Vec:
    if x.format is not SINGLE:
        n, high, low = reduced(x.clamped(-LARGEST_EXPONENT, LARGEST_EXPONENT))
        return scaled(high + _tail(high, low) + 1.0, n)
    if not x.b.target.keeps_denormals:
        return _normal_exp32(x)
    # The polynomial gives no denormals, but its square does.
    is_tiny = x < -86.0
    y = _normal_exp32(where(is_tiny, x * 0.5, x))
    return y * where(is_tiny, y, 1.0)


def _normal_exp32(x: Vec) -> Vec:
    """As short as can be, since every softmax runs it. It gives 0 below about 2e-38."""
    x = x.clamped(-87.5, 89.0)
    # The scale is 2^(n - 1), which exists for n = 128 and is 0 for n = -126.
    shifted = fma(x, 1 / _LN2, SINGLE.rounder + 126)
    n = shifted - (SINGLE.rounder + 126)
    r = fma(n, -SHORT_LN2[1], fma(n, -SHORT_LN2[0], x))
    doubled = polynomial(r, [2 * c for c in (1, 1, *coefficients.EXP32)])
    return doubled * (shifted.bits() << SINGLE.places).as_float()


def exp_of_pair(x: pairs.Pair) -> Vec:
    """In float64, and close enough that a result which is a float comes out exactly."""
    n, high, low = reduced(x.high.clamped(-LARGEST_EXPONENT, LARGEST_EXPONENT))
    low = low + where(abs(x.high) < LARGEST_EXPONENT, x.low, 0.0)
    head, lost = pairs.exact_sum(high.like(1.0), high)
    return scaled(head + (lost + _tail(high, low)), n)


def _unless_tiny(x: Vec, y: Vec) -> Vec:
    """Near zero the function is x itself, half of which might be flushed."""
    return where(abs(x) < 2.0 ** -(x.format.places + 2), x, y)


def expm1(x: Vec) -> Vec:
    """Half of it is computed first, since 2^n overflows before the result does."""
    n, high, low = reduced(x.clamped(-40.0, (x.format.bias + 1.25) * _LN2))
    scale = power_of_two(n - 1.0)
    return _unless_tiny(x, fma(scale, _tail(high, low), fma(scale, high, scale - 0.5)) * 2.0)


def sinh(x: Vec) -> Vec:
    return _unless_tiny(x, _hyperbolic(x, -1.0).with_sign_of(x))


def cosh(x: Vec) -> Vec:
    return _hyperbolic(x, 1.0)


def _hyperbolic(x: Vec, sign: float) -> Vec:
    """(e^|x| + sign * e^-|x|) / 2, by the addition theorem for n ln 2 + r."""
    n, high, low = reduced(abs(x).at_most((x.format.bias + 2.25) * _LN2))
    r, series = high + low, _series(x)
    square = r * r
    even = square * polynomial(square, series[::2])  # cosh r - 1
    odd = fma(square * r, polynomial(square, series[1::2]), low)  # sinh r - high
    up, down = power_of_two(n - 2.0), power_of_two(-2.0 - n.at_most(40.0)) * sign
    (value, lost), slope = pairs.exact_sum(up, down), up - down
    return (fma(slope, high, value) + fma(value, even, fma(slope, odd, lost))) * 2.0


def tanh(x: Vec) -> Vec:
    """t / (t + 2), or 1 - 2 / (t + 2), where t = e^2x - 1."""
    if x.format is SINGLE:
        return _saturating(x, coefficients.TANH32_TOP, coefficients.TANH32_BOTTOM, 12.0)
    n, high, low = reduced(abs(x).at_most(20.0) * 2.0)
    scale = power_of_two(n)
    t, t_lost = pairs.exact_sum(fma(scale, high, scale - 1.0), scale * _tail(high, low))
    bottom, bottom_lost = pairs.exact_sum(t.like(2.0), t)
    is_large = t > 4.0
    y = where(is_large, 2.0, t) / bottom
    rest = 1.0 - y
    # The first-order effect of both roundings. 1 / bottom is (1 - y) / 2.
    near = fma(fma(t_lost, rest, -y * bottom_lost), rest * 0.5, y)
    return where(is_large, rest, near).with_sign_of(x)


def erf(x: Vec) -> Vec:
    if x.format is SINGLE:
        return _saturating(x, coefficients.ERF32_TOP, coefficients.ERF32_BOTTOM, 4.5)
    size = abs(x).at_most(6.0)
    square = size * size
    # Scaled up, or the product would be flushed where the result is not.
    large = size * 2.0**64
    near = fma(large, polynomial(square, coefficients.ERF64), large) * 2.0**-64
    ratio = polynomial((size - 2.0) / (size + 2.0), coefficients.ERFC64)
    return where(size < 1.0, near, fma(-exp(-square), ratio, 1.0)).with_sign_of(x)


def _saturating(x: Vec, top: Sequence[float], bottom: Sequence[float], limit: float) -> Vec:
    """An odd function that tends to 1. At `limit`, past its fitted range, the ratio exceeds 1."""
    x = x.clamped(-limit, limit)
    square = x * x
    return (x * polynomial(square, top) / polynomial(square, bottom)).clamped(-1.0, 1.0)
