"""The size of a free axis as traced code sees it: an int that records what is asked about it.

Arithmetic stays symbolic. A comparison is answered for the present call and leaves a guard, unless
it holds at every size. Anything that needs a plain int, such as `range`, pins the size to its
value. So a trace is right wherever its guards hold, whatever the code did.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from singe.core.callsite import user_line
from singe.graph import sizes
from singe.graph.sizes import Point, Polynomial, Size, is_at_most, value_at

Relation = Callable[[Any, Any], bool]


class SizeGuard(NamedTuple):
    """The trace relied on `relation(size, 0)`, which is ==, != or >=."""

    size: Polynomial
    relation: Relation
    line: str
    is_limit: bool = False
    """Whether singe raises wherever this does not hold."""

    def holds_at(self, point: Point) -> bool:
        return self.relation(value_at(point, self.size), 0)


class Assumptions:
    """What one trace has relied on about its free axes, each of which is at least 1."""

    def __init__(self, point: Point) -> None:
        self.point = point
        """The sizes in the call that is traced."""
        self.guards: list[SizeGuard] = []
        self._solved: list[dict[str, Size]] = []

    def hold_at(self, point: Point) -> bool:
        return all(guard.holds_at(point) for guard in self.guards)

    def size(self, size: Size) -> Any:
        """As traced code sees it."""
        size = self.resolved(size)
        return FreeSize(size, self) if type(size) is Polynomial else size

    def resolved(self, size: Size) -> Size:
        """In a form in which sizes that were found equal are the same polynomial."""
        for solution in self._solved:
            size = sizes.substituted(size, solution.get)
        return size

    def is_nonnegative(self, size: Size, *, is_limit: bool = False) -> bool:
        answer: bool = value_at(self.point, size) >= 0
        size = size if answer else -1 - size
        if isinstance(size, Polynomial) and not self._implies(size):
            self._record(size, operator.ge, is_limit)
        return answer

    def is_zero(self, size: Size) -> bool:
        answer: bool = value_at(self.point, size) == 0
        if isinstance(size, Polynomial):
            if answer:
                self._record(size, operator.eq)
                self._solved.append(self._solution(size))
            elif not self._implies(size - 1) and not self._implies(-1 - size):
                self._record(size, operator.ne)
        return answer

    def pin(self, size: Size) -> int:
        value: int = value_at(self.point, size)
        self.is_zero(self.resolved(size - value))
        return value

    def snapshot(self) -> tuple[Any, ...]:
        return self.point, list(self.guards), list(self._solved)

    def restore(self, snapshot: tuple[Any, ...]) -> None:
        self.point, self.guards, self._solved = snapshot

    def _implies(self, size: Size) -> bool:
        """Whether the size is known not to be negative."""
        bounds = (guard.size for guard in self.guards if guard.relation is operator.ge)
        return is_at_most(0, size) or any(is_at_most(bound, size) for bound in bounds)

    def _record(self, size: Polynomial, relation: Relation, is_limit: bool = False) -> None:
        if all(guard[:2] != (size, relation) for guard in self.guards):
            self.guards.append(SizeGuard(size, relation, user_line(), is_limit))

    def _solution(self, zero: Any) -> dict[str, Size]:
        """One atom in terms of the others if the equation gives that, or else each one's value."""
        common = math.gcd(*(factor for _, factor in zero.terms))
        for factor in (
            common,
            *(sizes.variable(x) for x in sizes.atoms_of(zero) if type(x) is str),
        ):
            quotient, rest = sizes.long_division(zero, factor)
            zero = quotient if rest == 0 else zero
        atoms = sorted(sizes.atoms_of(zero), key=len)
        for atom in atoms:
            slope, rest = sizes.long_division(zero, sizes.variable(atom))
            if slope in (1, -1):
                return {atom: -slope * rest}
        values = {atom: value_at(self.point, sizes.variable(atom)) for atom in atoms}
        for atom, value in values.items():
            self._record(sizes.variable(atom) - value, operator.eq)
        return values


class FreeNumber:
    """A number that follows from the free sizes. It passes for the Python number that it is now."""

    __slots__ = ()

    def value_at(self, point: Point) -> Any:
        raise NotImplementedError

    def pinned(self) -> Any:
        """The plain number. The program then serves no sizes at which that differs."""
        raise NotImplementedError

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        return format(self.pinned(), spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(self.pinned(), name)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if function is np.sqrt and method == "__call__" and not options:
            return FreeFloat(math.sqrt, self)
        return getattr(function, method)(*map(pinned, operands), **options)

    def _operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply one of Python's operators."""
        if not all(isinstance(x, int | float | np.integer | np.floating) for x in operands):
            return NotImplemented
        if function in _FLOAT_OPERATORS and (
            function is operator.truediv or not all(isinstance(x, int) for x in operands)
        ):
            result = FreeFloat(function, *operands)
            if type(result.value_at(_assumptions_of(self).point)) is float:
                return result
        return function(*map(pinned, operands))


class FreeSize(FreeNumber):
    __slots__ = ("_polynomial", "assumptions")
    __class__ = property(lambda _: int)

    def __init__(self, polynomial: Polynomial, assumptions: Assumptions) -> None:
        self._polynomial = polynomial
        self.assumptions = assumptions

    @property
    def polynomial(self) -> Size:
        return self.assumptions.resolved(self._polynomial)

    def value_at(self, point: Point) -> Any:
        return value_at(point, self._polynomial)

    def pinned(self) -> int:
        return self.assumptions.pin(self._polynomial)

    __index__ = pinned

    def __repr__(self) -> str:
        return repr(self.polynomial)

    def __bool__(self) -> bool:
        return not self.assumptions.is_zero(self.polynomial)

    def __neg__(self) -> Any:
        return self.assumptions.size(-self.polynomial)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self  # type: ignore[operator]

    def __pos__(self) -> FreeSize:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(self.pinned(), digits)

    def _operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(x, int | np.integer) for x in operands):
            return super()._operate(function, *operands)
        known = self.assumptions
        a, b = (x.polynomial if type(x) is FreeSize else int(x) for x in operands)
        if function in (operator.add, operator.sub, operator.mul):
            return known.size(function(a, b))
        if function in (operator.floordiv, operator.mod) and known.is_nonnegative(b - 1):
            return known.size(function(a, b))
        if function is divmod:
            return operands[0] // operands[1], operands[0] % operands[1]
        if function is operator.pow and isinstance(b, int):
            return known.size(math.prod([a] * b)) if b >= 0 else FreeFloat(function, *operands)
        if function in (operator.eq, operator.ne):
            return known.is_zero(a - b) == (function is operator.eq)
        if function in (operator.ge, operator.lt):
            return known.is_nonnegative(a - b) == (function is operator.ge)
        if function in (operator.le, operator.gt):
            return known.is_nonnegative(b - a) == (function is operator.le)
        return super()._operate(function, *operands)


class FreeFloat(FreeNumber):
    """`function(*operands)`, which becomes float64 nodes when it meets a tensor."""

    __slots__ = ("function", "operands")
    __class__ = property(lambda _: float)

    def __init__(self, function: Callable[..., Any], *operands: Any) -> None:
        self.function = function
        self.operands = [x.item() if isinstance(x, np.generic) else x for x in operands]

    def value_at(self, point: Point) -> Any:
        return self.function(*(number_at(point, x) for x in self.operands))

    def pinned(self) -> Any:
        return self.function(*map(pinned, self.operands))

    def __repr__(self) -> str:
        return f"{self.function.__name__}({', '.join(map(repr, self.operands))})"

    def __bool__(self) -> bool:
        return bool(self.pinned())

    def __neg__(self) -> FreeFloat:
        return FreeFloat(operator.mul, self, -1)

    def __pos__(self) -> FreeFloat:
        return self

    def __abs__(self) -> FreeFloat:
        return FreeFloat(abs, self)

    def __floor__(self) -> Any:
        ratio = self._ratio()
        return ratio[0] // ratio[1] if ratio else math.floor(self.pinned())

    def __ceil__(self) -> Any:
        ratio = self._ratio()
        return (ratio[0] + ratio[1] - 1) // ratio[1] if ratio else math.ceil(self.pinned())

    def __trunc__(self) -> Any:
        return math.trunc(self.pinned())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.pinned(), digits)

    def _ratio(self) -> tuple[Any, int] | None:
        """As an int over a positive int, if floats give that fraction's floor at any real size."""
        match self.function, self.operands:
            case operator.truediv, [int(a), b] if type(b) is int and b > 0:
                return a, b
            case operator.mul, [int(a), b] | [b, int(a)] if type(b) is float and math.isfinite(b):
                above, below = b.as_integer_ratio()
                return (a * above, below) if max(abs(above), below) < 2**20 else None
        return None


_FLOAT_OPERATORS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)


def _add_operators() -> None:
    def method(function: Callable[..., Any], *, reflected: bool) -> Callable[..., Any]:
        if reflected:
            return lambda self, other: self._operate(function, other, self)
        return lambda self, other: self._operate(function, self, other)

    arithmetic = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod")
    for name in (*arithmetic, "lshift", "rshift", "and", "or", "xor"):
        function = getattr(operator, f"__{name}__", divmod)
        setattr(FreeNumber, f"__{name}__", method(function, reflected=False))
        setattr(FreeNumber, f"__r{name}__", method(function, reflected=True))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(FreeNumber, f"__{name}__", method(getattr(operator, name), reflected=False))


_add_operators()


def is_free(value: object) -> bool:
    return type(value) is FreeSize or type(value) is FreeFloat


def pinned(value: Any) -> Any:
    return value.pinned() if is_free(value) else value


def number_at(point: Point, value: Any) -> Any:
    return value.value_at(point) if is_free(value) else value


def _assumptions_of(number: Any) -> Assumptions:
    while type(number) is FreeFloat:
        number = next(filter(is_free, number.operands))
    known: Assumptions = number.assumptions
    return known


def symbolic(value: Any) -> Any:
    """Nested tuples with a polynomial for each free size, as a graph holds them."""
    return sizes.map_sizes(value, operator.attrgetter("polynomial"), FreeSize)


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are known to be equal. Unlike `==`, it leaves no guard.

    It is for shortcuts, where the other path is right for equal sizes too.
    """
    if type(a) is tuple:
        if FreeSize in map(type, a + b):
            return bool(symbolic(a) == symbolic(b))
    elif type(a) is FreeSize or type(b) is FreeSize:
        return bool(symbolic(a) == symbolic(b))
    return bool(a == b)


def within_limit(a: Any, b: Any) -> bool:
    """a <= b, for a caller that raises otherwise."""
    gap = b - a
    if type(gap) is FreeSize:
        return gap.assumptions.is_nonnegative(gap.polynomial, is_limit=True)
    return bool(gap >= 0)
