"""Sums of two floats, which carry about twice the precision of one."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from singe.compiler.cpu.codegen.maths.vectors import Vec, fma


class Pair(NamedTuple):
    high: Vec
    low: Vec


def constant(model: Vec, number: Fraction) -> Pair:
    return Pair(*map(model.like, model.format.parts(number, model.format.places + 1)))


def exact_sum(a: Vec, b: Vec) -> Pair:
    """`a` must be a multiple of the last place of `b`, as it is if it is the larger or zero."""
    total = a + b
    return Pair(total, (a - total) + b)


def exact_product(a: Vec, b: Vec) -> Pair:
    high = a * b
    if a.b.target.has_fma:
        return Pair(high, fma(a, b, -high))
    (a1, a2), (b1, b2) = _halves(a), _halves(b)  # Dekker's product
    return Pair(high, a1 * b1 - high + a1 * b2 + a2 * b1 + a2 * b2)


def _halves(x: Vec) -> Pair:
    dropped = x.format.places // 2 + 1
    high = ((x.bits() + 2 ** (dropped - 1)) & -(2**dropped)).as_float()
    return Pair(high, x - high)


def residual(x: Vec, a: Vec, b: Vec) -> Vec:
    """x - a * b, rounded once. The product must be zero or near x."""
    if x.b.target.has_fma:
        return fma(-a, b, x)
    high, low = exact_product(a, b)
    return x - high - low


def product(a: Pair, b: Pair) -> Pair:
    high, low = exact_product(a.high, b.high)
    return Pair(high, fma(a.high, b.low, fma(a.low, b.high, low)))


def quotient(a: Pair, b: Pair) -> Pair:
    inverse = 1.0 / b.high
    high = a.high * inverse
    return Pair(high, (residual(a.high, high, b.high) + fma(-high, b.low, a.low)) * inverse)
