"""Finding formulas for sizes and numbers from their values at a few sizes of the free axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from singe.graph.sizes import (
    Monomial,
    Point,
    Polynomial,
    Power,
    Size,
    collected,
    terms_of,
    variable,
)

_EXPONENTS = (1, -1, 0.5, -0.5)
_NOISE = 1e-11


def spelled(point: Point) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in point.items()) or "the same sizes"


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
            self._integers[values] = collected((m, int(f)) for m, f in terms) if is_whole else None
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
                base = collected((m, float(f)) for m, f in self._through(bases) if abs(f) > floor)
                found += [(base, exponent)] if isinstance(base, Polynomial) else []
        if not found:
            return None
        base, exponent = min(found, key=lambda pair: len(pair[0].terms))
        return base if exponent == 1 else Power(base, exponent)

    def _through(self, values: Sequence[float]) -> Sequence[tuple[Monomial, Fraction]]:
        pairs = zip(values, self._lagrange, strict=True)
        return terms_of(sum(basis * Fraction(value) for value, basis in pairs))
