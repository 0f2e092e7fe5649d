"""Staging attention: where its matrices lie, the code of its terms, and its results' layouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from singe.compiler.ir.lowered_ops import Attention, Low
from singe.compiler.ir.stage import Access, Buffer, OpaqueStage, Stage, StagedAttention
from singe.compiler.ir.strided import Counter, Misaligned, Position, position_of, with_refinement
from singe.compiler.schedule.inlining import Inliner, Storage
from singe.graph.node import Node
from singe.graph.sizes import typical


def stage(
    node: Node, stored_at: Mapping[Node, Storage], copy: Callable[[Node], Storage]
) -> tuple[OpaqueStage, Sequence[Access]]:
    """The stage, and its results.

    `copy` gives a row-major copy, for matrices that no loop nest reads where they lie.
    """
    attrs: Attention = node.attrs
    matrices = node.inputs[: len(attrs.operands)]

    def staged(places: Mapping[Node, Storage]) -> StagedAttention:
        return with_refinement(attrs.batch, lambda batch: _staged(node, batch, places, stored_at))

    try:
        action = staged(stored_at)
    except Misaligned:
        action = staged({x: copy(x) for x in matrices})
    reads = *action.matrices, *(x for term in action.terms for x in term.loads())
    results = tuple(x.buffer for x in action.results)
    return OpaqueStage(
        action, results, tuple(dict.fromkeys(x.buffer for x in reads))
    ), action.results


def _staged(
    node: Node,
    batch: list[Counter],
    places: Mapping[Node, Storage],
    stored_at: Mapping[Node, Storage],
) -> StagedAttention:
    attrs: Attention = node.attrs
    matrices, orders = [], []
    for x, sizes in zip(node.inputs, attrs.operands, strict=False):
        counters = [*batch, *map(Counter, sizes)]
        buffer, position = _located(x, counters, places)
        matrices.append(Access(buffer, position.over(counters)))
        orders.append(position.steps(counters[:-1]))

    # Laid out as its operand, so that heads that were split from a row can be joined in place.
    results = []
    for n, sizes in enumerate(attrs.results):
        part, rows, columns = map(Counter, (sizes[0], *sizes[-2:]))
        steps = dict(zip([*batch, rows], orders[n if attrs.parts else 0], strict=True))
        order = sorted(steps, key=lambda counter: -(typical(steps[counter]) or math.inf))
        if columns.size == 1:
            order = [*batch, rows]
        layout = position_of([part, *order, columns]).over([part, *batch, rows, columns])
        results.append(Access(Buffer(math.prod(sizes), node.dtype), layout))

    pair, terms = [Counter(attrs.queries), Counter(attrs.keys)], []
    for x in node.inputs[len(matrices) :]:
        inliner, counters = Inliner(stored_at, unsplit=pair), [*batch, *pair]
        inliner.value(x, position_of(counters))
        nowhere = Access(Buffer(0, x.dtype), position_of(counters).over(counters))
        terms.append(Stage(inliner.instructions(counters), nowhere))
    attrs = attrs._replace(batch=tuple(counter.size for counter in batch))
    return StagedAttention(attrs, tuple(matrices), tuple(results), tuple(terms))


def _located(
    x: Node, counters: Sequence[Counter], places: Mapping[Node, Storage]
) -> tuple[Buffer, Position]:
    """Only the batch's counters may be split."""
    position = position_of(counters)
    try:
        while x not in places:
            assert x.op is Low.VIEW
            x, position = x.inputs[0], x.attrs(position)
        return places[x].buffer, places[x].layout(position)
    except Misaligned as problem:
        raise Misaligned if problem.counter in counters[-2:] else problem from None
