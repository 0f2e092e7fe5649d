"""Operators on vectors, so that a function reads like its formula. Each emits an instruction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from singe.compiler.cpu.codegen.builder import Builder, is_float, like, vector, width_of
from singe.compiler.cpu.codegen.scalars import F32, F64, I32, I64, Type, Value

Operand: TypeAlias = "Vec | float"


class FloatFormat(NamedTuple):
    element: Type
    integer: Type
    places: int
    """The bits after the binary point."""
    bias: int

    @property
    def rounder(self) -> float:
        """Adding it to a smaller number leaves the nearest integer in the low bits."""
        return math.ldexp(1.5, self.places)

    def parts(self, constant: Fraction, *lengths: int) -> list[float]:
        """A constant as a sum: terms with so many significant bits, and then the rest."""
        terms = []
        for length in lengths:
            unit = Fraction(2) ** (math.frexp(constant)[1] - length)
            terms.append(float(round(constant / unit) * unit))
            constant -= Fraction(terms[-1])
        return [*terms, float(constant)]


SINGLE, DOUBLE = FloatFormat(F32, I32, 23, 127), FloatFormat(F64, I64, 52, 1023)


class Vec:
    """Floats, integers or a mask. A Python number stands for a constant of the same type."""

    def __init__(self, b: Builder, value: Value) -> None:
        self.b, self.value = b, value

    @property
    def format(self) -> FloatFormat:
        return SINGLE if self.value.type.element in (F32, I32) else DOUBLE

    def like(self, other: Operand) -> Vec:
        return other if isinstance(other, Vec) else Vec(self.b, like(self.value, other))

    def _binary(self, name: str, other: Operand) -> Vec:
        emit = getattr(self.b.ir, f"f{name}" if is_float(self.value) else name)
        return Vec(self.b, emit(self.value, self.like(other).value))

    def _compare(self, operator: str, other: Operand) -> Vec:
        emit = self.b.ir.fcmp_ordered if is_float(self.value) else self.b.ir.icmp_signed
        return Vec(self.b, emit(operator, self.value, self.like(other).value))

    def intrinsic(self, name: str, *others: Operand) -> Vec:
        values = (self.like(other).value for other in others)
        return Vec(self.b, self.b.intrinsic(name, self.value, *values))

    def __add__(self, other: Operand) -> Vec:
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> Vec:
        return self._binary("sub", other)

    def __rsub__(self, other: float) -> Vec:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Vec:
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> Vec:
        return self._binary("div", other)

    def __rtruediv__(self, other: float) -> Vec:
        return self.like(other) / self

    def __neg__(self) -> Vec:
        return Vec(self.b, self.b.ir.fneg(self.value))

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs")

    def __and__(self, other: Operand) -> Vec:
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> Vec:
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> Vec:
        return self._binary("xor", other)

    def __invert__(self) -> Vec:
        return self ^ -1

    def __lshift__(self, count: Operand) -> Vec:
        return self._binary("shl", count)

    def __rshift__(self, count: Operand) -> Vec:
        """Shifts zeros in."""
        return self._binary("lshr", count)

    def __lt__(self, other: Operand) -> Vec:
        return self._compare("<", other)

    def __gt__(self, other: Operand) -> Vec:
        return self._compare(">", other)

    def equals(self, other: Operand) -> Vec:
        return self._compare("==", other)

    def is_nan(self) -> Vec:
        return ~self.equals(self)

    def bits(self) -> Vec:
        return Vec(self.b, self.b.reinterpret(self.value, self.format.integer))

    def as_float(self) -> Vec:
        """The float with these bits."""
        return Vec(self.b, self.b.reinterpret(self.value, self.format.element))

    def cast(self, instruction: str, element: Type) -> Vec:
        kind = vector(element, width_of(self.value))
        return Vec(self.b, getattr(self.b.ir, instruction)(self.value, kind))

    def widened(self) -> Vec:
        return self.cast("fpext", F64)

    def narrowed(self) -> Vec:
        return self.cast("fptrunc", F32)

    def sqrt(self) -> Vec:
        return self.intrinsic("sqrt")

    def with_sign_of(self, other: Vec) -> Vec:
        return self.intrinsic("copysign", other)

    def flipped_by(self, bits: Vec) -> Vec:
        """Negated where the top bit is set."""
        top: int = -1 << self.format.integer.width - 1
        return (self.bits() ^ (bits & top)).as_float()

    def at_most(self, limit: Operand) -> Vec:
        """NaN fails the comparison, and so passes through."""
        return where(self > limit, limit, self)

    def clamped(self, low: float, high: float) -> Vec:
        return where(self < low, low, self).at_most(high)


def where(mask: Vec, yes: Operand, no: Operand) -> Vec:
    """At least one choice is a vector, which gives the type."""
    model = yes if isinstance(yes, Vec) else no
    assert isinstance(model, Vec)
    return Vec(mask.b, mask.b.ir.select(mask.value, model.like(yes).value, model.like(no).value))


def fma(a: Vec, b: Operand, c: Operand) -> Vec:
    """a * b + c, rounded once if the target can. Unlike `Builder.fma`, it leaves LLVM no choice."""
    return a.intrinsic("fma", b, c) if a.b.target.has_fma else a * b + c


def polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    """Horner's rule. A long one runs as two chains, which the CPU overlaps."""
    if len(coefficients) > 9:
        square = x * x
        odd, even = (polynomial(square, coefficients[start::2]) for start in (1, 2))
        return fma(fma(even, x, odd), x, coefficients[0])
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total
