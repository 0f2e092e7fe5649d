"""Symbolic sizes: polynomials in named variables, such as free axes or a kernel's parameters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Size: TypeAlias = "int | Polynomial"
Sizes: TypeAlias = "tuple[Size, ...]"
Point = Mapping[str, int]
"""A value for each variable."""
Monomial = tuple[str, ...]


class Polynomial:
    """Arithmetic gives a plain number where no variable is left.

    `==` means equal at every point, so `size == 1` asks whether a size is known to be 1.
    """

    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Monomial, Any]) -> None:
        self.terms = tuple(sorted(terms.items()))

    def __add__(self, other: Any) -> Any:
        return collected([*self.terms, *terms_of(other)])

    def __mul__(self, other: Any) -> Any:
        pairs = itertools.product(self.terms, terms_of(other))
        return collected((tuple(sorted(m + n)), a * b) for (m, a), (n, b) in pairs)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, divisor: Any) -> Any:
        return self if divisor == 1 else Polynomial({(Quotient(self, divisor),): 1})

    def __rfloordiv__(self, dividend: Any) -> Any:
        return dividend and Polynomial({(Quotient(dividend, self),): 1})

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        products = (
            "*".join([*([] if factor == 1 and names else [str(factor)]), *names])
            for names, factor in reversed(self.terms)
        )
        return "+".join(products).replace("+-", "-")


class Quotient(str):
    """A floor division by a positive size. In a polynomial it counts as one more variable."""

    dividend: Size
    divisor: Size

    def __new__(cls, dividend: Size, divisor: Size) -> Quotient:
        self = super().__new__(cls, f"(({dividend})//({divisor}))")
        self.dividend, self.divisor = dividend, divisor
        return self


class Power(NamedTuple):
    """A float such as 1 / batch or sqrt(length)."""

    base: Polynomial
    exponent: float


@functools.lru_cache(maxsize=1024)
def variable(name: str) -> Polynomial:
    return Polynomial({(name,): 1})


def is_static(*sizes: object) -> bool:
    return not any(isinstance(size, Polynomial | Power) for size in sizes)


def may_vanish(size: Size) -> bool:
    """Whether a size, such as batch - 1, could be zero."""
    return isinstance(size, Polynomial) and any(factor < 0 for _, factor in size.terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def value_at(point: Point, number: Any) -> Any:
    if isinstance(number, Power):
        base = value_at(point, number.base)
        return base**number.exponent if base else 0.0 if number.exponent > 0 else math.inf
    if isinstance(number, Polynomial):
        return sum(k * math.prod(_named(point, name) for name in m) for m, k in number.terms)
    return number


def _named(point: Point, name: str) -> Any:
    if isinstance(name, Quotient):
        return value_at(point, name.dividend) // value_at(point, name.divisor)
    return point[name]


def terms_of(value: Any) -> Sequence[tuple[Monomial, Any]]:
    return value.terms if isinstance(value, Polynomial) else [((), value)]


def collected(terms: Iterable[tuple[Monomial, Any]]) -> Any:
    """The sum of these terms, with like ones added up."""
    totals: dict[Monomial, Any] = {}
    for names, factor in terms:
        totals[names] = totals.get(names, 0) + factor
    totals = {names: factor for names, factor in totals.items() if factor}
    return Polynomial(totals) if any(totals.keys()) else totals.get((), 0)
