"""pow and hypot."""

from __future__ import annotations

import math
from fractions import Fraction

from singe.compiler.cpu.codegen.maths import coefficients, exponential, logarithm, pairs
from singe.compiler.cpu.codegen.maths.exact import power_of_two, rint
from singe.compiler.cpu.codegen.maths.pairs import Pair
from singe.compiler.cpu.codegen.maths.vectors import SINGLE, Vec, fma, polynomial, where


def power(x: Vec, y: Vec) -> Vec:
    """e^(y log |x|). The exponent's error is magnified, so it has twice the precision."""
    size = abs(x)
    result = (_power32 if x.format is SINGLE else _power64)(size, y)
    is_whole, half = rint(y).equals(y), y * 0.5
    result = where(size.equals(1.0) & is_whole, 1.0, result)  # infinities count as even
    result = where(is_whole & ~rint(half).equals(half), result.with_sign_of(x), result)
    result = where((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)
    return where(x.equals(1.0) | y.equals(0.0), 1.0, result)


def _power32(x: Vec, y: Vec) -> Vec:
    """In float64, with short polynomials."""
    n, f = logarithm.near_one(x)
    n, f = logarithm.with_special_values(x, n).widened(), f.widened()
    s = f / (f + 2.0)
    series = polynomial(s * s, [2 * c for c in (1, *coefficients.ATANH32)])
    exponent = (fma(n, math.log(2), s * series) * y.widened()).clamped(-110.0, 110.0)
    n, high, low = exponential.reduced(exponent)
    return (polynomial(high + low, (1, 1, *coefficients.EXPM1_32)) * power_of_two(n)).narrowed()


def _power64(x: Vec, y: Vec) -> Vec:
    high, low = _precise_log(x)
    exponent, lost = pairs.exact_product(logarithm.with_special_values(x, high), y)
    return exponential.exp_of_pair(Pair(exponent, fma(low, y, lost)))


def _precise_log(x: Vec) -> Pair:
    """n ln 2 + 2 atanh s, where s = f / (2 + f), to about 65 bits."""
    (n, f), (ln2_high, ln2_low) = logarithm.near_one(x), exponential.ln2_parts(x)
    s = pairs.quotient(Pair(f, f.like(-0.0)), pairs.exact_sum(f.like(2.0), f))
    square = pairs.product(s, s)
    third = pairs.constant(x, Fraction(1, 3))
    tail = fma(square.high, polynomial(square.high, coefficients.ATANH_TAIL), third.low)
    rest = pairs.product(pairs.product(square, s), pairs.exact_sum(third.high, tail))
    atanh, lost = pairs.exact_sum(s.high, rest.high)
    head, head_lost = pairs.exact_sum(n * ln2_high, atanh * 2.0)
    return pairs.exact_sum(head, fma(lost + s.low + rest.low, 2.0, fma(n, ln2_low, head_lost)))


def hypot(x: Vec, y: Vec) -> Vec:
    """Large and small operands are scaled, so that their squares stay in range."""
    x, y = abs(x), abs(y)
    limit, shift = 2.0 ** int(0.3 * x.format.bias), 2.0 ** int(0.7 * x.format.bias)
    is_large, is_small = x + y > limit, x + y < 1 / limit
    scale, back = (
        where(is_large, 1 / factor, where(is_small, factor, x.like(1.0)))
        for factor in (shift, 1 / shift)
    )
    a, b = x * scale, y * scale
    result = fma(a, a, b * b).sqrt() * back
    return where(x.equals(math.inf) | y.equals(math.inf), math.inf, result)
