"""The size of a free axis as traced code sees it: an int that records what is asked about it.

Arithmetic stays symbolic. A comparison is answered for the present call and leaves a guard, unless
it holds at every size. Anything that needs a plain int, such as `range`, pins the size to its
value. So a trace is right wherever its guards hold, whatever the code did.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from singe.core.callsite import user_line
from singe.graph import sizes
from singe.graph.sizes import Point, Polynomial, Size, is_at_most, value_at, variables_of

Relation = Callable[[Any, Any], bool]

SQRT = math.sqrt
"""The real one, since `math.sqrt` is replaced while free axes are traced."""
_LOWS_SEARCHED = 256
_open: set[int] = set()
"""The `id`s of the open `Assumptions`. While there is none, `same` is quick."""


class SizeGuard(NamedTuple):
    """The trace relied on `relation(size, 0)`, which is ==, != or >=."""

    size: Polynomial
    relation: Relation
    line: str
    is_limit: bool = False
    """Whether singe raises wherever this does not hold."""

    def holds_at(self, point: Point) -> bool:
        return self.relation(value_at(point, self.size), 0)


class _Running(threading.local):
    point: Point | None = None


class Assumptions:
    """What one trace has relied on about its free axes, each of which is at least 1."""

    def __init__(self, point: Point, *, allows_empty: bool = False) -> None:
        """Unless it `allows_empty`, an axis such as length - 1 is guarded to be 0 or not to be."""
        self.point = point
        """The sizes in the call that is traced."""
        self.allows_empty = allows_empty
        self.guards: list[SizeGuard] = []
        self.pins = 0
        """How often a plain int has been asked for."""
        self.is_open = True
        self.running = _Running()
        """The sizes in the call that is running, which the message of a failed check reports."""
        self._solved: list[dict[str, Size]] = []
        self._lows: dict[str, int] = {}
        self._turn = threading.RLock()

    @property
    def is_open(self) -> bool:
        """Once the trace is over, a size that has outlived it acts as a plain int."""
        return id(self) in _open

    @is_open.setter
    def is_open(self, value: bool) -> None:
        (_open.add if value else _open.discard)(id(self))

    def size(self, size: Size) -> Any:
        """As traced code sees it."""
        size = self.resolved(size)
        return FreeSize(size, self) if type(size) is Polynomial else size

    def resolved(self, size: Size) -> Size:
        """In a form in which sizes that were found equal are the same polynomial."""
        if not self.is_open or self.running.point:
            return self._value(size)
        for solution in self._solved:
            size = sizes.substituted(size, solution.get)
        return size

    def is_nonnegative(self, size: Size, *, is_limit: bool = False) -> bool:
        answer = self._value(size) >= 0
        size = size if answer else -1 - size
        if isinstance(size, Polynomial) and not self._implies(size):
            self._record(size, operator.ge, is_limit)
        return answer

    def is_zero(self, size: Size) -> bool:
        value = self._value(size)
        if isinstance(size, Polynomial):
            size = -size if value < 0 else size
            if not value:
                self._record(size, operator.eq)
                self._solved.append(self._solution(size))
            elif self._implies(size):
                self.is_nonnegative(size - 1)
            else:
                self._record(size, operator.ne)
        return not value

    def pin(self, size: Size) -> int:
        value = self._value(size)
        self.pins += 1
        self.is_zero(self.resolved(size) - value)
        return value

    def snapshot(self) -> tuple[Any, ...]:
        return tuple(self.guards), tuple(self._solved), dict(self._lows)

    @contextlib.contextmanager
    def reopened(self, snapshot: tuple[Any, ...], point: Point) -> Iterator[None]:
        """Go on from a snapshot, at any point where its guards hold."""
        with self._turn:
            traced, self.point, self.is_open = self.point, point, True
            self.guards, self._solved, self._lows = [*snapshot[0]], [*snapshot[1]], {**snapshot[2]}
            try:
                yield
            finally:
                self.point, self.is_open = traced, False

    def _value(self, size: Size) -> int:
        value: int = value_at(self.running.point or self.point, size)
        return value

    def _implies(self, size: Size) -> bool:
        """Whether the size is known not to be negative."""
        if is_at_most(0, size):
            return True
        if any(g.relation is operator.ge and is_at_most(g.size, size) for g in self.guards):
            return True
        shifts = {name: sizes.variable(name) + low - 1 for name, low in self._lows.items()}
        return bool(shifts) and is_at_most(0, sizes.substituted(size, shifts.get))

    def _record(self, size: Polynomial, relation: Relation, is_limit: bool = False) -> None:
        if any(guard[:2] == (size, relation) for guard in self.guards):
            return
        guard = SizeGuard(size, relation, user_line(), is_limit)
        self.guards.append(guard)
        if len(names := variables_of(size)) == 1:
            (name,) = names
            low = self._lows.get(name, 1)
            while low < _LOWS_SEARCHED and relation is operator.ge:
                if guard.holds_at({name: low}):
                    break
                low = self._lows[name] = low + 1

    def _solution(self, zero: Any) -> dict[str, Size]:
        """One atom in terms of the others if the equation gives that, or else each one's value."""
        common = math.gcd(*(factor for _, factor in zero.terms))
        for factor in (
            common,
            *(sizes.variable(x) for x in sizes.atoms_of(zero) if type(x) is str),
        ):
            quotient, rest = sizes.long_division(zero, factor)
            zero = quotient if rest == 0 else zero
        # Of two variables, the one that was named first is kept.
        names = {name: -place for place, name in enumerate(self.point)}
        atoms = sorted(sizes.atoms_of(zero), key=lambda atom: names.get(atom, len(atom)))
        for atom in atoms:
            slope, rest = sizes.long_division(zero, sizes.variable(atom))
            solution = {atom: -slope * rest}
            # The rest may hold the atom in a quotient, as in h = 2 * (h // 2).
            if slope in (1, -1) and sizes.substituted(rest, solution.get) == rest:
                return solution
        values: dict[str, Size] = {atom: self._value(sizes.variable(atom)) for atom in atoms}
        for atom, value in values.items():
            self._record(sizes.variable(atom) - value, operator.eq)
        return values


class FreeNumber:
    """A number that follows from the free sizes. It passes for the Python number that it is now."""

    __slots__ = ()

    def formula(self) -> Callable[[Point], Any]:
        """Gives the plain number wherever the guards so far hold."""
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

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __format__(self, spec: str) -> str:
        return format(self.pinned(), spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(self.pinned(), name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.__class__, (self.pinned(),)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        if function is np.sqrt and method == "__call__" and not options:
            return square_root(self)
        return getattr(function, method)(*map(pinned, operands), **options)

    def _operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply one of Python's operators."""
        if not all(isinstance(x, int | float | np.integer | np.floating) for x in operands):
            return NotImplemented
        is_float = function is operator.truediv or any(isinstance(x, float) for x in operands)
        is_narrow = any(isinstance(x, np.float32 | np.float16) for x in operands)
        if function in _FLOAT_OPERATORS and is_float and not is_narrow:
            # Where Python would raise or give a complex number, the graph would give inf or NaN.
            divisor = operands[1] if is_free(operands[1]) else abs(operands[1])
            risky = {operator.truediv: divisor, operator.pow: operands[0]}.get(function, 1)
            is_square = function is operator.pow and type(operands[1]) is int and operands[1] >= 0
            if is_square or is_positive(risky):
                return FreeFloat(function, *operands)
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

    def formula(self) -> Callable[[Point], Any]:
        return functools.partial(value_at, number=self.polynomial)

    def pinned(self) -> int:
        return self.assumptions.pin(self._polynomial)

    __index__ = pinned

    def __bool__(self) -> bool:
        return not self.assumptions.is_zero(self.polynomial)

    def __neg__(self) -> Any:
        return self.assumptions.size(-self.polynomial)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self  # type: ignore[operator]

    def __pos__(self) -> Any:
        return self.assumptions.size(self._polynomial)

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(self.pinned(), digits)

    def _operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(x, int | np.integer) for x in operands):
            return super()._operate(function, *operands)
        # A size that outlived another trace is a plain int here.
        known = next(
            (x.assumptions for x in operands if type(x) is FreeSize and x.assumptions.is_open),
            self.assumptions,
        )
        a, b = (x.polynomial if type(x) is FreeSize else int(x) for x in operands)
        if function in (operator.add, operator.sub, operator.mul):
            return known.size(function(a, b))
        if function in (operator.floordiv, operator.mod) and known.is_nonnegative(b - 1):
            return known.size(function(a, b))
        if function is divmod:
            return operands[0] // operands[1], operands[0] % operands[1]
        if function is operator.pow and isinstance(b, int):
            return known.size(math.prod([a] * b)) if b >= 0 else operands[0] ** float(b)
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

    def formula(self) -> Callable[[Point], Any]:
        function = self.function
        parts = [x.formula() if is_free(x) else lambda _, x=x: x for x in self.operands]
        return lambda point: function(*(part(point) for part in parts))

    def pinned(self) -> Any:
        return self.function(*map(pinned, self.operands))

    def __bool__(self) -> bool:
        return bool(self.pinned())

    def __neg__(self) -> FreeFloat:
        return FreeFloat(operator.mul, self, -1)

    def __pos__(self) -> FreeFloat:
        return self

    def __abs__(self) -> FreeFloat:
        return FreeFloat(abs, self)

    def __floor__(self) -> Any:
        ratio = self._ratio() or self._ratio_for_floor()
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
        if self.function is not operator.truediv:
            return _exact_ratio(self)
        above, below = map(_exact_ratio, self.operands)
        if not above or not below or is_free(below[0]):
            return None
        sign = 1 if below[0] > 0 else -1
        return sign * above[0] * below[1], sign * above[1] * below[0]

    def _ratio_for_floor(self) -> tuple[Any, int] | None:
        """For a size times a factor such as 0.3, if no whole product rounds down.

        That rules out 0.7, since 0.7 * 90 is 62.99999999999999.
        """
        if self.function is not operator.mul:
            return None
        factor, size = sorted(self.operands, key=is_free)
        if is_free(factor) or type(size) is not FreeSize or not 0 < factor < 2**10:
            return None
        short = Fraction(factor).limit_denominator(1000)
        is_safe = float(short) == factor and factor >= short * (1 - Fraction(1, 2**54))
        count: Any = size
        return (count * short.numerator, short.denominator) if is_safe and count >= 0 else None


def _exact_ratio(number: Any) -> tuple[Any, int] | None:
    """For sums and products of sizes and short binary fractions, which floats do not round."""
    if isinstance(number, int):
        return number, 1
    if type(number) is float:
        is_short = math.isfinite(number) and max(map(abs, number.as_integer_ratio())) < 2**20
        return number.as_integer_ratio() if is_short else None
    if number.function not in (operator.add, operator.sub, operator.mul):
        return None
    first, second = map(_exact_ratio, number.operands)
    if not first or not second or first[1] * second[1] >= 2**20:
        return None
    if number.function is operator.mul:
        return first[0] * second[0], first[1] * second[1]
    return number.function(first[0] * second[1], second[0] * first[1]), first[1] * second[1]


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


def square_root(number: Any) -> Any:
    if within_limit(0, number) if type(number) is FreeSize else is_positive(number):
        return FreeFloat(SQRT, number)
    return SQRT(pinned(number))


def is_positive(number: Any) -> bool:
    """Whether it is known to be. A formula in floats counts only if no step can cancel."""
    if type(number) is FreeSize:
        return within_limit(1, number)
    if type(number) is not FreeFloat:
        return bool(number > 0)
    operands = number.operands[:1] if number.function is operator.pow else number.operands
    return number.function is not operator.sub and all(map(is_positive, operands))


def symbolic(value: Any) -> Any:
    """Nested tuples with a polynomial for each free size, as a graph holds them."""
    return sizes.map_sizes(value, operator.attrgetter("polynomial"), FreeSize)


def shape_at(point: Point | None, shape: tuple[Any, ...]) -> tuple[int, ...]:
    """A traced tensor's shape in some call."""
    if point is None:
        return shape
    return tuple([value_at(point, n._polynomial) if type(n) is FreeSize else n for n in shape])


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are known to be equal. Unlike `==`, it leaves no guard.

    It is for shortcuts, where the other path is right for equal sizes too.
    """
    equal: bool = symbolic(a) == symbolic(b) if _open else a == b
    return equal


def is_empty(size: Any) -> bool:
    """Whether the size of a new axis is 0."""
    if type(size) is FreeSize and size.assumptions.allows_empty:
        return same(size, 0)
    return not size


def typical(size: Any) -> int:
    """A value for a heuristic, which leaves no guard."""
    return sizes.typical(symbolic(size))


def within_limit(a: Any, b: Any) -> bool:
    """a <= b, for a caller that raises otherwise."""
    gap = b - a
    if type(gap) is FreeSize:
        return gap.assumptions.is_nonnegative(gap.polynomial, is_limit=True)
    return bool(gap >= 0)
