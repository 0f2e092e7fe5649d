"""Functions without a rounding error: exponents, whole numbers, remainders and neighbours."""

from __future__ import annotations

import math

from singe.compiler.cpu.codegen.maths import pairs
from singe.compiler.cpu.codegen.maths.vectors import SINGLE, Vec, where
from singe.compiler.cpu.codegen.scalars import Variable


def power_of_two(n: Vec) -> Vec:
    """2^n, for a whole float `n` that is the exponent of a normal number."""
    form = n.format
    return ((n + (form.rounder + form.bias)).bits() << form.places).as_float()


def scaled(x: Vec, n: Vec) -> Vec:
    """x * 2^n, in two steps, so that it can overflow or be denormal."""
    form = x.format
    both = (n + (form.rounder + 2 * form.bias)).bits()
    first = both >> 1
    return x * (first << form.places).as_float() * ((both - first) << form.places).as_float()


def decomposed(x: Vec, least: float = 1.0) -> tuple[Vec, Vec]:
    """n and m, where a positive finite x is 2^n * m, and least <= m < 2 * least."""
    form = x.format
    shift = x.like(0.0)
    if x.b.target.keeps_denormals:
        is_denormal = x < 2.0 ** (1 - form.bias)
        x = where(is_denormal, x * 2.0**form.places, x)
        shift = where(is_denormal, float(form.places), shift)
    start = x.like(least).bits()
    if form is SINGLE:  # only AVX-512 shifts and converts 64-bit integers with their signs
        n = Vec(x.b, x.b.ir.ashr((x.bits() - start).value, start.like(form.places).value))
        return n.cast("sitofp", form.element) - shift, (x.bits() - (n << form.places)).as_float()
    bits = x.bits() + (x.like(1.0).bits() - start)
    biased = ((bits >> form.places) | x.like(form.rounder).bits()).as_float()
    significand = ((bits & (2**form.places - 1)) + start).as_float()
    return biased - (shift + (form.rounder + form.bias)), significand


def _has_rounding(x: Vec) -> bool:
    """On an x86 without SSE4.1, LLVM would call the C library. All with FMA have it."""
    return x.b.target.has_fma


def rint(x: Vec) -> Vec:
    if _has_rounding(x):
        return x.intrinsic("rint")
    size, whole = abs(x), 2.0**x.format.places
    return where(size < whole, (size + whole - whole).with_sign_of(x), x)


def floor(x: Vec) -> Vec:
    if _has_rounding(x):
        return x.intrinsic("floor")
    nearest = rint(x)
    return where(nearest > x, nearest - 1.0, nearest)


def fmod(x: Vec, y: Vec) -> Vec:
    """Long division of the significands. Only a quotient beyond the precision takes two rounds."""
    b, size, divisor = x.b, abs(x), abs(y)
    is_valid, is_reduced = (size < math.inf) & (divisor > 0.0), size < divisor
    (top_exponent, top), (exponent, bottom) = decomposed(size), decomposed(divisor)
    rest = Variable(b, top.value)
    gap = Variable(b, where(is_valid & ~is_reduced, top_exponent - exponent, 0.0).value)
    body, after = b.function.append_basic_block(), b.function.append_basic_block()
    b.ir.branch(body)
    b.ir.position_at_end(body)
    places = Vec(b, gap.get())
    step = places.at_most(x.format.places - 2)
    shifted = Vec(b, rest.get()) * power_of_two(step)
    left, places = pairs.residual(shifted, rint(shifted / bottom), bottom), places - step
    rest.set(left.value)
    gap.set(places.value)
    b.ir.cbranch(b.any_lane((places > 0.0).value), body, after)
    b.ir.position_at_end(after)
    result = scaled(where(left < 0.0, left + bottom, left), exponent).with_sign_of(x)
    return where(is_valid, where(is_reduced, x, result), math.nan)


def nextafter(x: Vec, y: Vec) -> Vec:
    """In integers, which are not flushed: denormals are its steps from zero."""
    start, goal = _rank(x), _rank(y)
    rank = where(start < goal, start + 1, start - 1)
    result = where(rank < 0, 0 - rank, rank).as_float()
    result = result.flipped_by(where(start.equals(0), y, x).bits())
    return where(x.is_nan() | y.is_nan(), math.nan, where(start.equals(goal), y, result))


def _rank(x: Vec) -> Vec:
    """How many floats it lies above zero."""
    size = abs(x).bits()
    return where(x.bits() < 0, 0 - size, size)
