"""Index algebra. Views, memory layouts and loop accesses are all one thing, a `Strided` map.

With free axes, any size, stride or offset may be a polynomial. Maps are composed only where that is
proved right at every size.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from singe.core.ops import Shape
from singe.graph.sizes import is_at_most, is_negative, long_division, magnitude

R = TypeVar("R")

_remembered = functools.lru_cache(maxsize=4096)  # an unrolled loop asks the same again and again


class Strided(NamedTuple):
    """Maps a flat position to another: split it into digits, and weigh each by a stride.

    Build one with `of`, which makes equal maps compare equal.
    """

    dims: tuple[tuple[int, int], ...]
    """(size, stride) for each digit, most significant first."""
    offset: int = 0

    @staticmethod
    def of(sizes: Iterable[int], strides: Iterable[int], offset: int = 0) -> Strided:
        dims: list[tuple[int, int]] = []
        for size, stride in zip(sizes, strides, strict=True):
            if size == 1:
                continue
            if dims and dims[-1][1] == size * stride:
                size *= dims.pop()[0]
            dims.append((size, stride))
        return Strided(tuple(dims), offset)

    @staticmethod
    @_remembered
    def identity(size: int) -> Strided:
        return Strided.of([size], [1])

    def __str__(self) -> str:
        digits = " ".join(f"{size}:{stride}" for size, stride in self.dims)
        return f"[{digits}]+{self.offset}".replace("+-", "-") if self.offset else f"[{digits}]"

    @property
    def sizes(self) -> Shape:
        return tuple([size for size, _ in self.dims])

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def cuts(self) -> set[int]:
        """The place values at which one digit ends and the next begins."""
        return {*row_major(self.sizes), self.size}

    @_remembered
    def strides_over(self, sizes: Shape) -> tuple[int, ...]:
        """The strides for digits of these sizes, which must subdivide this map's own digits."""
        own = list(zip(row_major(self.sizes), self.dims, strict=True))
        return tuple(
            next((stride * (place // unit) for unit, (_, stride) in own if not place % unit), 0)
            if size != 1
            else 0
            for size, place in zip(sizes, row_major(sizes), strict=True)
        )

    def at(self, counters: Sequence[Counter]) -> Position:
        """The position in loops that subdivide this map's digits. Unlike a call, it can't fail."""
        strides = self.strides_over(tuple([counter.size for counter in counters]))
        return Position.of(zip(counters, strides, strict=True), self.offset)

    def inverse(self) -> Strided | None:
        """The map that undoes this one, if this one only permutes its digits."""
        digits = list(zip(self.dims, row_major(self.sizes), strict=True))
        digits.sort(key=lambda digit: magnitude(digit[0][1]), reverse=True)
        sizes = [size for (size, _), _ in digits]
        if self.offset or tuple(stride for (_, stride), _ in digits) != row_major(sizes):
            return None
        return Strided.of(sizes, (place for _, place in digits))

    @_remembered
    def after(self, first: Strided) -> Strided | None:
        """The map that applies `first` and then this one, if one map can."""

        def compose(counters: list[Counter]) -> Strided:
            return self(first.at(counters)).over(counters)

        try:
            return with_refinement(first.sizes, compose)
        except Misaligned:
            return None

    def __call__(self, position: Position) -> Position:
        """Map a symbolic position. Raises `Misaligned` if a counter carries between digits."""
        if len(self.dims) == 1:  # most are, and need no digits
            stride = self.dims[0][1]
            scaled = [(counter, step * stride) for counter, step in position.terms if stride]
            return Position(tuple(scaled), self.offset + position.offset * stride)
        places = row_major(self.sizes)
        digits: list[dict[Counter, int]] = [{} for _ in self.dims]
        positive = [*self.sizes, *(counter.size for counter, _ in position.terms)]
        for counter, step in position.terms:
            sign = _likely_sign(step, positive)
            for digit, part in zip(digits, _digits(sign * step, places, positive), strict=True):
                if part:
                    digit[counter] = sign * part
        starts = _digits(position.offset, places, positive)
        terms: dict[Counter, int] = {}
        offset = self.offset
        for (size, stride), digit, start in reversed(
            list(zip(self.dims, digits, starts, strict=True))
        ):
            if digit is not digits[0]:  # the position is in range, so the first digit is too
                _require_within(size, digit, start, positive)
            offset += start * stride
            for counter, step in digit.items():
                terms[counter] = terms.get(counter, 0) + step * stride
        return Position.of(terms.items(), offset)


class Dim(NamedTuple):
    """One loop of a sum of products, with its stride in each operand."""

    size: int
    left: int
    right: int

    def __str__(self) -> str:
        return f"{self.size}:{self.left}:{self.right}"


class Counter:
    """A variable that runs from 0 to `size - 1`: a loop's, or one that an instruction computes."""

    __slots__ = ("instruction", "serial", "size")
    _serials = itertools.count()

    def __init__(self, size: int, instruction: int | None = None) -> None:
        self.size = size
        self.instruction = instruction
        self.serial = next(self._serials)


class Position(NamedTuple):
    """offset + the sum of step * counter."""

    terms: tuple[tuple[Counter, int], ...]
    offset: int

    @staticmethod
    def of(terms: Iterable[tuple[Counter, int]], offset: int = 0) -> Position:
        moving = [(counter, step) for counter, step in terms if step and counter.size != 1]
        return Position(tuple(sorted(moving, key=lambda term: term[0].serial)), offset)

    def steps(self, counters: Sequence[Counter]) -> list[int]:
        known = dict(self.terms)
        return [known.get(counter, 0) for counter in counters]

    def over(self, counters: Sequence[Counter]) -> Strided:
        """As a map from the flat position of loops nested in this order."""
        return Strided.of((counter.size for counter in counters), self.steps(counters), self.offset)


class Misaligned(Exception):
    """A position is not linear in its counters. Splitting `counter` at `inner` would help."""

    def __init__(self, counter: Counter | None = None, inner: int = 1) -> None:
        self.counter = counter
        self.inner = inner


def row_major(sizes: Sequence[int]) -> tuple[int, ...]:
    return _row_major(tuple(sizes))


@_remembered
def _row_major(sizes: Shape) -> tuple[int, ...]:
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))


def with_axis_last(shape: Shape, axis: int) -> Strided:
    """The layout that is row-major but for one axis, which is innermost."""
    *strides, _ = row_major([*shape[:axis], *shape[axis + 1 :], shape[axis]])
    return Strided.of(shape, [*strides[:axis], 1, *strides[axis:]])


def position_of(counters: Sequence[Counter]) -> Position:
    """The flat position of loops nested in this order."""
    return Position.of(zip(counters, row_major([c.size for c in counters]), strict=True))


def sizes_between(cuts: Iterable[int]) -> Shape | None:
    """The digits that have these place values, if each place divides the next."""
    places = sorted({1, *cuts}, key=magnitude, reverse=True)
    if any(outer % inner for outer, inner in itertools.pairwise(places)):
        return None
    return tuple(outer // inner for outer, inner in itertools.pairwise(places))


def with_refinement(sizes: Iterable[int], attempt: Callable[[list[Counter]], R]) -> R:
    """Call `attempt` with a counter for each size, splitting counters until it succeeds."""
    counters = [Counter(size) for size in sizes if size != 1]
    while True:
        try:
            return attempt(counters)
        except Misaligned as problem:
            if problem.counter is None:
                raise
            place, inner = counters.index(problem.counter), problem.inner
            counters[place : place + 1] = Counter(problem.counter.size // inner), Counter(inner)


def _digits(number: int, places: Sequence[int], positive: Sequence[int]) -> list[int]:
    digits = []
    for place in places:
        digit, number = _divided(number, place, positive)
        digits.append(digit)
    return digits


def _divided(number: Any, place: Any, positive: Sequence[int]) -> tuple[Any, Any]:
    if type(number) is type(place) is int:
        return divmod(number, place)
    digit, rest = long_division(number, place)
    return (digit - 1, rest + place) if _likely_sign(rest, positive) < 0 else (digit, rest)


def _likely_sign(step: int, positive: Sequence[int]) -> int:
    """A wrong guess gives digits that can't be proved to be in range, and so no wrong position."""
    proved = None if isinstance(step, int) else _sign(step, positive)
    return proved or (-1 if is_negative(step) else 1)


def _sign(step: int, positive: Sequence[int]) -> int | None:
    """None if it can't be told from the sizes that are known to be positive."""
    for sign in (1, -1):
        if is_at_most(0, sign * step):
            return sign
    factors = (size for size in positive if not isinstance(size, int) and not step % size)
    return next((_sign(step // size, positive) for size in factors), None)


def _require_within(
    size: int, digit: dict[Counter, int], start: int, positive: Sequence[int]
) -> None:
    ends = {-1: start, 1: start}
    signs = {counter: _sign(step, positive) for counter, step in digit.items()}
    for counter, sign in signs.items():
        if sign is None:
            raise Misaligned
        ends[sign] += digit[counter] * (counter.size - 1)
    if is_at_most(0, ends[-1]) and is_at_most(ends[1], size - 1):
        return
    for counter, step in digit.items():
        inner, rest = _divided(size, step if signs[counter] == 1 else -step, positive)
        is_proper = not rest and inner not in (1, counter.size) and not counter.size % inner
        if counter.instruction is None and is_proper:
            raise Misaligned(counter, inner)
    raise Misaligned
