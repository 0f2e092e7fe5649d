"""Sizes and numbers that depend on the free axes, and finding them from samples."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

Size: TypeAlias = "int | Polynomial"
Point = Mapping[str, int]
"""A size for each free axis."""
Monomial = tuple[str, ...]

_EXPONENTS = (1, -1, 0.5, -0.5)
_NOISE = 1e-11


class Polynomial:
    """A polynomial in the free axes. Arithmetic gives a plain number where none of them is left."""

    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Monomial, Any]) -> None:
        self.terms = tuple(sorted(terms.items()))

    def __add__(self, other: Any) -> Any:
        return _collected([*self.terms, *_terms(other)])

    def __mul__(self, other: Any) -> Any:
        pairs = itertools.product(self.terms, _terms(other))
        return _collected((tuple(sorted(m + n)), a * b) for (m, a), (n, b) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        products = (
            "*".join([*([] if factor == 1 and axes else [str(factor)]), *axes])
            for axes, factor in reversed(self.terms)
        )
        return "+".join(products).replace("+-", "-")


class Power(NamedTuple):
    """A float such as 1 / batch or sqrt(length)."""

    base: Polynomial
    exponent: float


def variable(name: str) -> Polynomial:
    return Polynomial({(name,): 1})


def is_static(*sizes: object) -> bool:
    return not any(isinstance(size, Polynomial | Power) for size in sizes)


def may_vanish(size: Size) -> bool:
    """Whether a formula, such as batch - 1, could come to zero."""
    return isinstance(size, Polynomial) and any(factor < 0 for _, factor in size.terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def spelled(point: Point) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in point.items()) or "the same sizes"


def value_at(point: Point, number: Any) -> Any:
    if isinstance(number, Power):
        base = value_at(point, number.base)
        return base**number.exponent if base else 0.0 if number.exponent > 0 else math.inf
    if isinstance(number, Polynomial):
        return sum(factor * math.prod(map(point.__getitem__, m)) for m, factor in number.terms)
    return number


def _terms(value: Any) -> Sequence[tuple[Monomial, Any]]:
    return value.terms if isinstance(value, Polynomial) else [((), value)]


def _collected(terms: Iterable[tuple[Monomial, Any]]) -> Any:
    totals: dict[Monomial, Any] = {}
    for axes, factor in terms:
        totals[axes] = totals.get(axes, 0) + factor
    totals = {axes: factor for axes, factor in totals.items() if factor}
    return Polynomial(totals) if any(totals.keys()) else totals.get((), 0)


class Grid:
    """Every combination of a few sizes for each free axis, and the formulas through them."""

    def __init__(self, sizes: Mapping[str, Sequence[int]]) -> None:
        self.points = [dict(zip(sizes, p, strict=True)) for p in itertools.product(*sizes.values())]
        self._lagrange: list[Any] = [
            math.prod(
                (variable(axis) - other) * Fraction(1, size - other)
                for axis, size in point.items()
                for other in sizes[axis]
                if other != size
            )
            for point in self.points
        ]
        self._integers: dict[tuple[int, ...], Size | None] = {}

    def integer(self, values: tuple[int, ...]) -> Size | None:
        """The polynomial with these values at the points, if its factors are whole."""
        if len(set(values)) == 1:
            return values[0]
        if values not in self._integers:
            terms = self._through(values)
            is_whole = all(factor.denominator == 1 for _, factor in terms)
            self._integers[values] = _collected((m, int(f)) for m, f in terms) if is_whole else None
        return self._integers[values]

    def real(self, values: Sequence[float]) -> Polynomial | Power | None:
        """Of the polynomials, their reciprocals and their roots, the one with the fewest terms."""
        found: list[tuple[Polynomial, float]] = []
        for exponent in _EXPONENTS:
            if exponent != 1 and not all(1e-100 < abs(value) < 1e100 for value in values):
                continue
            if all(map(math.isfinite, values)) and (exponent in (1, -1) or min(values) > 0):
                bases = [value ** (1 / exponent) for value in values]
                floor = _NOISE * min(map(abs, bases))
                base = _collected((m, float(f)) for m, f in self._through(bases) if abs(f) > floor)
                found += [(base, exponent)] if isinstance(base, Polynomial) else []
        if not found:
            return None
        base, exponent = min(found, key=lambda pair: len(pair[0].terms))
        return base if exponent == 1 else Power(base, exponent)

    def _through(self, values: Sequence[float]) -> Sequence[tuple[Monomial, Fraction]]:
        pairs = zip(values, self._lagrange, strict=True)
        return _terms(sum(basis * Fraction(value) for value, basis in pairs))
