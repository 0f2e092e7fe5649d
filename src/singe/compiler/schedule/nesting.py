"""The order in which a stage's loops are nested. The operands vote on which one is innermost."""

from __future__ import annotations

import collections
import math
from collections.abc import Container, Sequence

from singe.compiler.ir.strided import Counter, Position
from singe.compiler.schedule.inlining import Read
from singe.graph.sizes import typical

_STORE_WEIGHT = 2.5  # a scattered store costs more than two gathered loads
_SHORTEST_RUN = 8  # elements; on fewer, most of a vector is empty


def nesting(
    counters: Sequence[Counter],
    reads: Sequence[Read],
    store: Read | None = None,
    reduced: Container[Counter] = (),
) -> list[Counter]:
    """The counters, outermost first."""
    voters: list[tuple[Position, float]] = []
    if store is not None:
        voters.append((store.position, _STORE_WEIGHT * store.buffer.dtype.itemsize))
    voters += [(read.position, read.buffer.dtype.itemsize) for read in reads]
    orders = []
    votes: dict[Counter, float] = collections.defaultdict(float)
    for position, weight in voters:
        if counters and len(position.terms) == len(counters):
            steps = dict(position.terms)
            # A window's taps have the step of its positions, which make the longer vectors.
            orders.append(
                sorted(counters, key=lambda x: (-typical(steps[x]), steps[x] == 1 and _is_long(x)))
            )
            votes[orders[-1][-1]] += weight

    def merit(order: list[Counter]) -> tuple[float, bool]:
        share = min(1, typical(order[-1].size) / _SHORTEST_RUN)
        if order[0] in reduced and order[-1] in reduced and any(x not in reduced for x in order):
            share /= 3  # each result would make a pass of its own over a transposed operand
        # In a tie, a layout that was chosen (channels last) beats one that is merely row-major.
        return votes[order[-1]] * share, order[-1] is not counters[-1]

    return max(orders, key=merit) if orders else _as_the_largest(counters, reads)


def _is_long(counter: Counter) -> bool:
    return typical(counter.size) >= _SHORTEST_RUN


def _as_the_largest(counters: Sequence[Counter], reads: Sequence[Read]) -> list[Counter]:
    """No operand moves with every loop. Resampling an image still keeps its channels last."""

    def extent(read: Read) -> tuple[bool, int]:
        return read.is_gathered, math.prod(typical(x.size) for x, _ in read.position.terms)

    if (largest := max(reads, key=extent, default=None)) is not None:
        steps = largest.position.steps(counters)
        for n, counter in enumerate(counters):
            is_chosen = largest.is_gathered or any(steps[n + 1 :])
            if steps[n] == 1 and is_chosen and _is_long(counter):
                return [*counters[:n], *counters[n + 1 :], counter]
    return list(counters)
