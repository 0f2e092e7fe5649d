"""Logarithms, and the inverse hyperbolic functions."""

from __future__ import annotations

import math
from fractions import Fraction

from singe.compiler.cpu.codegen.maths import coefficients, pairs
from singe.compiler.cpu.codegen.maths.exact import decomposed
from singe.compiler.cpu.codegen.maths.exponential import SHORT_LN2, ln2_parts
from singe.compiler.cpu.codegen.maths.vectors import SINGLE, Vec, fma, polynomial, where


def near_one(x: Vec) -> tuple[Vec, Vec]:
    """n and f, where x = 2^n * (1 + f) and 1 + f is within a factor sqrt 2 of 1."""
    n, significand = decomposed(x, math.sqrt(0.5))
    return n, significand - 1.0


def _tail(f: Vec, extra: Vec) -> Vec:
    """log(1 + f) - f + extra."""
    if f.format is SINGLE:
        return fma(f * f, polynomial(f, coefficients.LOG32), extra)
    # log(1 + f) = 2 atanh s, and 2 s = f - h + s h. So the rounding of s touches only small terms.
    s, h = f / (f + 2.0), f * f * 0.5
    square = s * s
    series = polynomial(square, [2 * c for c in coefficients.ATANH64])
    return fma(s, fma(square, series, h), extra) - h


def with_special_values(x: Vec, y: Vec) -> Vec:
    """`y` is a logarithm of x where that is positive and finite."""
    y = where(x < 0.0, math.nan, where(x < math.inf, y, x))
    return where(x.equals(0.0), -math.inf, y)


def log(x: Vec, extra: Vec | None = None) -> Vec:
    """`extra` is added before the last rounding."""
    n, f = near_one(x)
    high, low = SHORT_LN2 if x.format is SINGLE else ln2_parts(x)
    tail = _tail(f, n * low if extra is None else fma(n, low, extra))
    return with_special_values(x, fma(n, high, tail + f))


def log2(x: Vec) -> Vec:
    return _in_base(x, coefficients.LN2)


def log10(x: Vec) -> Vec:
    return _in_base(x, coefficients.LN10)


def _in_base(x: Vec, log_of_base: Fraction) -> Vec:
    """Close enough to be exact at the powers of the base."""
    n, f = near_one(x)
    factor = pairs.constant(x, 1 / log_of_base)
    high, low = x.format.parts(coefficients.LN2 / log_of_base, x.format.places - 11)
    fraction = pairs.product(pairs.exact_sum(f, _tail(f, f.like(-0.0))), factor)
    head, lost = pairs.exact_sum(n * high, fraction.high)
    return with_special_values(x, head + (lost + fma(n, low, fraction.low)))


def log1p(x: Vec) -> Vec:
    """log(1 + x), and the first-order effect of what rounding that sum lost."""
    total = x + 1.0
    return log(total, (x - (total - 1.0)) / total).with_sign_of(x)


def _log1p_of_sum(x: Vec, larger: Vec, smaller: Vec) -> Vec:
    """log(1 + larger + smaller), or log 2x for a huge x, whose square might overflow."""
    high, low = pairs.exact_sum(larger, smaller)
    total, is_huge = high + 1.0, x > 2.0**x.format.places
    lost = (high - (total - 1.0) + low) / total
    return log(where(is_huge, x, total), where(is_huge, math.log(2), lost))


def asinh(x: Vec) -> Vec:
    size, square = abs(x), x * x
    return _log1p_of_sum(size, size, square / ((square + 1.0).sqrt() + 1.0)).with_sign_of(x)


def acosh(x: Vec) -> Vec:
    t = x - 1.0
    return where(x < 1.0, math.nan, _log1p_of_sum(x, fma(t, t, t + t).sqrt(), t))


def atanh(x: Vec) -> Vec:
    """Half of log(1 + 2x + 2x^2 / (1 - x))."""
    size = abs(x)
    twice = size + size
    rest = twice * size / (1.0 - size)
    is_small = size < 0.5
    y = _log1p_of_sum(size, where(is_small, twice, rest), where(is_small, rest, twice))
    return where(size > 1.0, math.nan, y * 0.5).with_sign_of(x)
