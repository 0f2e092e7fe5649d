"""Symbolic sizes: polynomials in named variables, such as free axes or a kernel's parameters.

A polynomial has no `<`. Code that must be right at every size asks `is_at_most`, and a heuristic
compares `typical` values.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

Size: TypeAlias = "int | Polynomial"
Sizes: TypeAlias = "tuple[Size, ...]"
Point = Mapping[str, int]
"""A value for each variable."""
Monomial = tuple[str, ...]
"""A product of atoms: variables, `Quotient`s and `Extreme`s."""

_LONGEST_NAME = 200
TYPICAL_SIZE = 128
"""What heuristics take a free axis to be. It is fixed, so no plan depends on the first call."""


class Polynomial:
    """Arithmetic gives a plain number where no variable is left.

    `==` means equal at every point, so `size == 1` asks whether a size is known to be 1.
    """

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, Any]) -> None:
        self.terms = tuple(sorted(terms.items()))
        self._hash = hash(self.terms)

    def __add__(self, other: Any) -> Any:
        return collected([*self.terms, *terms_of(other)])

    def __mul__(self, other: Any) -> Any:
        return _times(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, divisor: Any) -> Any:
        return _floor_divided(self, divisor)

    def __rfloordiv__(self, dividend: Any) -> Any:
        return _floor_divided(dividend, self)

    def __mod__(self, divisor: Any) -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Any) -> Any:
        return dividend - dividend // self * self

    def __eq__(self, other: object) -> bool:
        return type(other) is Polynomial and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        products = (
            "*".join(atoms if factor == 1 and atoms else [str(factor), *atoms])
            for atoms, factor in reversed(self.terms)
        )
        return "+".join(products).replace("+-", "-")


class Quotient(str):
    """A floor division by a positive size."""

    dividend: Size
    divisor: Size

    def __new__(cls, dividend: Size, divisor: Size) -> Quotient:
        self = super().__new__(cls, _name(f"(({dividend})//({divisor}))"))
        self.dividend, self.divisor = dividend, divisor
        return self


class Extreme(str):
    """The `min` or the `max` of two sizes."""

    pick: Callable[..., int]
    sizes: tuple[Size, Size]

    def __new__(cls, pick: Callable[..., int], a: Size, b: Size) -> Extreme:
        self = super().__new__(cls, _name(f"{pick.__name__}({a}, {b})"))
        self.pick, self.sizes = pick, (a, b)
        return self


def variable(atom: str) -> Any:
    return Polynomial({(atom,): 1})


def is_static(*sizes: object) -> bool:
    return not any(isinstance(size, Polynomial) for size in sizes)


def may_vanish(size: Size) -> bool:
    """Whether a size, such as batch - 1, could be zero."""
    return isinstance(size, Polynomial) and not is_at_most(1, size)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def terms_of(value: Any) -> Sequence[tuple[Monomial, Any]]:
    return value.terms if type(value) is Polynomial else [((), value)]


def collected(terms: Iterable[tuple[Monomial, Any]]) -> Any:
    """The sum of these terms, with like ones added up."""
    totals: dict[Monomial, Any] = {}
    for names, factor in terms:
        totals[names] = totals.get(names, 0) + factor
    totals = {names: factor for names, factor in totals.items() if factor}
    return Polynomial(totals) if any(totals.keys()) else totals.get((), 0)


def atoms_of(size: Size) -> list[str]:
    return list(dict.fromkeys(atom for atoms, _ in terms_of(size) for atom in atoms))


@functools.lru_cache(maxsize=4096)
def variables_of(size: Size) -> tuple[str, ...]:
    found: list[str] = []
    for atom in atoms_of(size):
        if isinstance(atom, Quotient):
            found += variables_of(atom.dividend) + variables_of(atom.divisor)
        elif isinstance(atom, Extreme):
            found += variables_of(atom.sizes[0]) + variables_of(atom.sizes[1])
        else:
            found.append(atom)
    return tuple(dict.fromkeys(found))


def _name(formula: str) -> str:
    """A formula that nests deeply would have a text of exponential length."""
    if len(formula) <= _LONGEST_NAME:
        return formula
    return f"#{hashlib.blake2b(formula.encode(), digest_size=16).hexdigest()}"


# Values.


def substituted(size: Any, values: Callable[[str], Size | None]) -> Any:
    """With `values(atom)` for each atom for which that is not None."""
    return _substituted(size, values, {}) if type(size) is Polynomial else size


def _substituted(size: Any, values: Callable[[str], Size | None], done: dict[str, Any]) -> Any:
    for atom in atoms_of(size):
        if atom in done:
            continue
        if (value := values(atom)) is not None:
            done[atom] = value
        elif isinstance(atom, Quotient):
            dividend, divisor = (
                _substituted(x, values, done) for x in (atom.dividend, atom.divisor)
            )
            done[atom] = dividend // divisor
        elif isinstance(atom, Extreme):
            done[atom] = _extreme(atom.pick, *(_substituted(x, values, done) for x in atom.sizes))
        else:
            done[atom] = variable(atom)
    return sum(factor * math.prod(map(done.__getitem__, atoms)) for atoms, factor in terms_of(size))


def value_at(point: Point, number: Any) -> Any:
    return substituted(number, point.get)


def at_point(point: Point, value: Any) -> Any:
    """A copy of nested tuples, with the value of each size."""
    return map_sizes(value, functools.partial(value_at, point))


def typical(size: Size) -> int:
    """The absolute value, for heuristics. A polynomial never counts as less than 2."""
    return abs(size) if isinstance(size, int) else _typical(size)


@functools.lru_cache(maxsize=4096)
def _typical(size: Polynomial) -> int:
    try:
        return max(2, abs(value_at(dict.fromkeys(variables_of(size), TYPICAL_SIZE), size)))
    except ZeroDivisionError:
        return TYPICAL_SIZE


def is_negative(size: Size) -> bool:
    """Whether a stride seems to point backward. For a size such as a - b this is only a guess."""
    return (size if isinstance(size, int) else _leading(size)[1]) < 0


def magnitude(size: Size) -> tuple[int, int]:
    """A key that sorts each size after its divisors."""
    atoms, factor = ((), size) if isinstance(size, int) else _leading(size)
    return len(atoms), abs(factor)


def map_sizes(value: Any, change: Callable[[Any], Any], kind: type = Polynomial) -> Any:
    """A copy of nested tuples, with `change` applied to each item whose type is `kind`."""
    if type(value) is kind:
        return change(value)
    if not isinstance(value, tuple):
        return value
    return tuple.__new__(type(value), [map_sizes(item, change, kind) for item in value])


# Division.


@functools.lru_cache(maxsize=4096, typed=True)
def _times(a: Polynomial, b: Any) -> Any:
    pairs = itertools.product(a.terms, terms_of(b))
    return collected((tuple(sorted(m + n)), x * y) for (m, x), (n, y) in pairs)


def _leading(size: Size) -> tuple[Monomial, int]:
    return max(terms_of(size), key=lambda term: (len(term[0]), term[0][::-1]))


@functools.lru_cache(maxsize=4096)
def long_division(dividend: Size, divisor: Size) -> tuple[Any, Any]:
    """A quotient and a rest that add up to the dividend. The rest is 0 if any can be."""
    atoms, factor = _leading(divisor)
    quotient, rest, remaining = 0, 0, dividend
    while remaining != 0:
        own, multiple = _leading(remaining)
        if (others := _without(own, atoms)) is not None:
            term = collected([(others, multiple // factor)])
            quotient, remaining, multiple = (
                quotient + term,
                remaining - term * divisor,
                multiple % factor,
            )
        left = collected([(own, multiple)])
        rest, remaining = rest + left, remaining - left
    return quotient, rest


def _without(atoms: Monomial, factors: Monomial) -> Monomial | None:
    others = list(atoms)
    for atom in factors:
        if atom not in others:
            return None
        others.remove(atom)
    return tuple(others)


def _floor_divided(dividend: Size, divisor: Size) -> Any:
    """In a form that makes most equal quotients compare equal."""
    quotient, rest = long_division(dividend, divisor)
    if not isinstance(divisor, int):
        return quotient if rest == 0 else variable(Quotient(dividend, divisor))
    if is_static(rest):
        return quotient
    common = math.gcd(divisor, *(factor for atoms, factor in rest.terms if atoms))
    rest, divisor = long_division(rest, common)[0], divisor // common
    match rest.terms:
        case [((Quotient() as inner,), 1)] | [((), _), ((Quotient() as inner,), 1)]:
            offset = rest - variable(inner)
            return quotient + (inner.dividend + offset * inner.divisor) // (inner.divisor * divisor)
    return quotient + variable(Quotient(rest, divisor))


# Order.


def least(a: Any, b: Any) -> Any:
    return _extreme(min, a, b)


def greatest(a: Any, b: Any) -> Any:
    return _extreme(max, a, b)


def _extreme(pick: Callable[..., int], a: Any, b: Any) -> Any:
    if type(a) is not Polynomial and type(b) is not Polynomial:
        return pick(a, b)
    for low, high in ((a, b), (b, a)):
        if is_at_most(low, high):
            return low if pick is min else high
    return variable(Extreme(pick, a, b))


def is_at_most(a: Size, b: Size) -> bool:
    """Whether a <= b can be proved, given that every variable is at least 1."""
    gap = b - a
    return gap >= 0 if isinstance(gap, int) else _is_never_negative(gap)


@functools.lru_cache(maxsize=4096)
def _is_never_negative(size: Polynomial) -> bool:
    lows = {atom: _lower_bound(atom) for atom in atoms_of(size)}
    if None not in lows.values():
        # In terms of how far each atom lies above its bound, no term may be negative.
        shifted = substituted(size, lambda atom: variable(atom) + lows[atom])
        if all(factor >= 0 for _, factor in terms_of(shifted)):
            return True
    for atom in lows:
        if isinstance(atom, Quotient) and isinstance(divisor := atom.divisor, int):
            slope, rest = long_division(size, variable(atom))
            if atom not in atoms_of(slope):
                # The size is linear in the division's remainder, so that is worst at one end.
                # Trying both where one will do would take exponential time in nested quotients.
                worst = [0, divisor - 1]
                if isinstance(slope, int):
                    worst = [divisor - 1 if slope > 0 else 0]
                ends = (slope * (atom.dividend - r) + rest * divisor for r in worst)
                return all(is_at_most(1 - divisor, scaled) for scaled in ends)
    return False


@functools.lru_cache(maxsize=4096)
def _lower_bound(atom: str) -> int | None:
    if isinstance(atom, Quotient):
        return 0 if is_at_most(0, atom.dividend) else None
    if isinstance(atom, Extreme):
        holds = all if atom.pick is min else any
        return next((n for n in (1, 0) if holds(is_at_most(n, x) for x in atom.sizes)), None)
    return 1
