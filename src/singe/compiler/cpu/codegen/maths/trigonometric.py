"""The circular functions and their inverses."""

from __future__ import annotations

import math

from singe.compiler.cpu.codegen.maths import angles, coefficients, pairs
from singe.compiler.cpu.codegen.maths.vectors import SINGLE, Vec, fma, polynomial, where

# In float32 the Taylor series are short enough.
_SIN32, _COS32 = (
    [(-1) ** n / math.factorial(2 * n + odd) for n in range(1, 6 - odd)] for odd in (1, 0)
)


def _series(square: Vec) -> tuple[Vec, Vec]:
    """(sin r - r) / r^3 and (cos r - 1) / r^2."""
    if square.format is not SINGLE:
        return polynomial(square, coefficients.SIN64), polynomial(square, coefficients.COS64)
    # Two short chains for each, since a simulation waits for the result.
    fourth = square * square
    sine, cosine = (
        fma(fourth, polynomial(square, series[2:]), polynomial(square, series[:2]))
        for series in (_SIN32, _COS32)
    )
    return sine, cosine


def sin_and_cos(x: Vec) -> tuple[Vec, Vec]:
    """They share most of their work. LLVM drops the rest of one that is not used."""
    count, r, low = angles.reduced(abs(x), needs_low=x.format is not SINGLE)
    square, is_even = r * r, (count & 1).equals(0)
    odd, even = _series(square)
    if x.format is SINGLE:
        sine, cosine = fma(r * square, odd, r), fma(square, even, 1.0)
    else:
        sine, cosine = r + fma(r * square, odd, low), fma(square, even, low * -r) + 1.0
    signs = [turns << (x.format.integer.width - 2) for turns in (count, count + 1)]
    return (
        where(is_even, sine, cosine).flipped_by(signs[0] ^ x.bits()),
        where(is_even, cosine, sine).flipped_by(signs[1]),
    )


def sin(x: Vec) -> Vec:
    return sin_and_cos(x)[0]


def cos(x: Vec) -> Vec:
    return sin_and_cos(x)[1]


def tan(x: Vec) -> Vec:
    count, r, low = angles.reduced(abs(x))
    (square, lost), is_even = pairs.exact_product(r, r), (count & 1).equals(0)
    odd, even = _series(square)
    sine = pairs.exact_sum(r, fma(r * square, odd, low * fma(square, even, 1.0)))
    cosine = pairs.exact_sum(r.like(1.0), fma(square, even, fma(lost, -0.5, -r * low)))
    top, bottom = (
        pairs.Pair(where(is_even, a.high, b.high), where(is_even, a.low, b.low))
        for a, b in ((sine, cosine), (cosine, sine))
    )
    high, low = pairs.quotient(top, bottom)
    return (high + low).flipped_by(x.bits() ^ (count << (x.format.integer.width - 1)))


def _from_eighths(eighths: Vec, t: Vec, slope: Vec) -> Vec:
    """eighths * pi / 4 + t + t * slope, for up to 4 eighths of a turn."""
    high, low = t.format.parts(coefficients.PI / 4, t.format.places - 1)
    head, lost = pairs.exact_sum(eighths * high, t)
    return head + fma(t, slope, fma(eighths, low, lost))


def _arcsine(x: Vec) -> tuple[Vec, Vec, Vec]:
    """t + t * slope is asin |x|, or acos |x| where |x| is large. Returns that mask too."""
    size = abs(x)
    is_large = size > 0.5
    square = where(is_large, fma(size, -0.5, 0.5), x * x)
    series = coefficients.ASIN32 if x.format is SINGLE else coefficients.ASIN64
    return where(is_large, square.sqrt() * 2.0, size), square * polynomial(square, series), is_large


def asin(x: Vec) -> Vec:
    t, slope, is_large = _arcsine(x)
    eighths = where(is_large, x.like(2.0), 0.0)
    return _from_eighths(eighths, where(is_large, -t, t), slope).with_sign_of(x)


def acos(x: Vec) -> Vec:
    t, slope, is_large = _arcsine(x)
    eighths = where(is_large, where(x < 0.0, x.like(4.0), 0.0), 2.0)
    return _from_eighths(eighths, where(is_large, t, -t).flipped_by(x.bits()), slope)


def atan(x: Vec) -> Vec:
    return atan2(x, x.like(1.0))


def atan2(y: Vec, x: Vec) -> Vec:
    """Measured from the nearest axis or diagonal."""
    is_steep = abs(y) > abs(x)
    small, large = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    is_diagonal = small + small > large
    # Scaled so that the sum doesn't overflow and the difference isn't flushed.
    scale = where(large > 1.0, x.like(0.25), 2.0**64)
    a, b = small * scale, large * scale
    t = where(is_diagonal, a - b, small) / where(is_diagonal, a + b, large)
    are_infinite = small.equals(math.inf) & large.equals(math.inf)
    t = where(are_infinite | (small + large).equals(0.0), 0.0, t)
    eighths = where(is_diagonal | are_infinite, x.like(1.0), 0.0)
    for is_mirrored, mirror in (is_steep, 2.0), (x.bits() < 0, 4.0):
        eighths, t = where(is_mirrored, mirror - eighths, eighths), where(is_mirrored, -t, t)
    square = t * t
    series = coefficients.ATAN32 if x.format is SINGLE else coefficients.ATAN64
    return _from_eighths(eighths, t, square * polynomial(square, series)).with_sign_of(y)
