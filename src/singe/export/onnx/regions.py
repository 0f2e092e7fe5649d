"""Regions of sizes, each given by guards that all hold in it."""

from __future__ import annotations

import bisect
import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence

from singe.core import dtypes
from singe.core.ops import Op
from singe.export.onnx.assumptions import ExportAssumptions
from singe.graph import building
from singe.graph.free_sizes import SizeGuard
from singe.graph.node import Node
from singe.graph.sizes import Point, value_at, variables_of

Region = tuple[SizeGuard, ...]

_NEAR = 128  # sizes to try on each side of a known one
_SIZES = range(1, 2**31)
_COMPARISONS = {operator.eq: Op.EQUAL, operator.ne: Op.NOT_EQUAL, operator.ge: Op.LESS_EQUAL}


def other_sides(region: Region, guards: Sequence[SizeGuard]) -> Iterator[Region]:
    """For each guard but the limits, the part of a region where it is the first that fails."""
    for place, guard in enumerate(guards):
        if not guard.is_limit:
            yield (*region, *guards[:place], _opposite(guard))


def _opposite(guard: SizeGuard) -> SizeGuard:
    if guard.relation is operator.ge:
        return guard._replace(size=-1 - guard.size)
    return guard._replace(relation=operator.ne if guard.relation is operator.eq else operator.eq)


def holds(region: Sequence[SizeGuard], point: Point) -> bool:
    return all(guard.holds_at(point) for guard in region)


def point_in(region: Region, near: Point) -> Point | None:
    """Sizes in the region, found by moving along one axis of its last guard. This may miss some."""
    size = region[-1].size
    names = sorted(variables_of(size))
    for start in (near, {**near, **dict.fromkeys(names, 1)}):
        for name in names:
            points = ({**start, name: n} for n in _candidates(region[-1], start, name) if n > 0)
            if found := next((point for point in points if holds(region, point)), None):
                return found
    return None


def _candidates(guard: SizeGuard, start: Point, name: str) -> Iterator[int]:
    """Larger sizes come first, since 1 broadcasts and so is unlike the others."""

    def has_sign_of_largest(n: int) -> bool:
        try:
            own, last = (value_at({**start, name: x}, guard.size) for x in (n, _SIZES[-1]))
        except ZeroDivisionError:
            return False
        return bool(own * last > 0)

    crossing = bisect.bisect(_SIZES, False, key=has_sign_of_largest)
    for middle in (start[name], crossing):
        yield from range(middle, middle + _NEAR)
        yield from range(middle, middle - _NEAR, -1)


@contextlib.contextmanager
def assuming(region: Sequence[SizeGuard], point: Point) -> Iterator[ExportAssumptions]:
    """For a trace at a point of the region, so that it asks nothing again that the region tells."""
    known = ExportAssumptions(point)
    try:
        for guard in region:
            ask = known.is_nonnegative if guard.relation is operator.ge else known.is_zero
            ask(known.resolved(guard.size))
        yield known
    finally:
        known.is_open = False


def membership(regions: Sequence[Region]) -> Node:
    """A scalar that is true if the sizes of a run lie in any of the regions."""

    def test(guard: SizeGuard) -> Node:
        operands = tuple(building.full(n, dtypes.int64) for n in (0, guard.size))
        return Node(_COMPARISONS[guard.relation], operands, (), dtypes.bool_)

    def joined(op: Op, tests: Iterator[Node]) -> Node:
        return functools.reduce(functools.partial(building.elementwise, op), tests)

    tests = (joined(Op.AND, (test(x) for x in own if not x.is_limit)) for own in regions)
    return joined(Op.OR, tests)
