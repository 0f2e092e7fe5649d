"""Layouts for the results that no single loop writes: products, assemblies and scatters."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from singe.compiler.ir.lowered_ops import Low, Scan
from singe.compiler.ir.strided import (
    Counter,
    Strided,
    position_of,
    row_major,
    with_axis_last,
    with_refinement,
)
from singe.compiler.schedule.inlining import Inliner, Storage
from singe.compiler.schedule.nesting import nesting
from singe.core.ops import Op
from singe.graph.node import Node
from singe.graph.sizes import typical


def of_products(nodes: Sequence[Node]) -> dict[Node, Strided]:
    """Layouts for products that a later product reads with permuted rows, as attention's heads
    are. Each lets the later product read its operand in order.
    """
    layouts = {}
    for view in (x for node in nodes if node.op is Low.CONTRACT for x in node.inputs):
        if view.op is Low.VIEW and (source := view.inputs[0]).op is Low.CONTRACT:
            inverse = view.attrs.inverse()
            if inverse and view.size == source.size and inverse.dims[-1][1] == 1:
                layouts[source] = inverse
    return layouts


def of_assembly(node: Node, stored_at: Mapping[Node, Storage]) -> Strided:
    """Row-major, but for the axis along which most elements of the pieces lie."""
    shape, votes = node.attrs.shape, collections.Counter[int]()
    axes = {unit: n for n, unit in enumerate(row_major(shape)) if shape[n] != 1}
    for piece, place in zip(node.inputs, node.attrs.places, strict=True):
        if piece.op is not Op.FULL and len(axes) > 1:
            _, step = _innermost(piece, place, stored_at)
            votes[axes.get(step, len(shape) - 1)] += typical(piece.size)
    return with_axis_last(shape, max(votes, key=votes.__getitem__, default=len(shape) - 1))


class ChannelsLastScatter(NamedTuple):
    scan: Scan
    indices: Node
    """Without its repeats for each channel."""
    values: Strided
    result: Strided


def of_scatter(node: Node, stored_at: Mapping[Node, Storage]) -> ChannelsLastScatter | None:
    """If its values lie along one of the outer axes, a scatter runs vectors along that."""
    scan: Scan = node.attrs
    if scan.op not in (Op.SCATTER, Op.SCATTER_ADD) or scan.index_per_column:
        return None
    _, index, values = node.inputs
    channels, step = _innermost(values, Strided.identity(values.size), stored_at)
    run = scan.steps * scan.inner
    if index.op is not Low.VIEW or channels == 1 or step % run:
        return None
    before, after = values.size // (channels * step), step // run
    count = after * scan.steps
    first = Strided.of((before, channels, count), (channels * count, 0, 1))
    if before * channels * after != scan.outer or index.attrs.after(first) != index.attrs:
        return None  # the index differs among the channels
    once = Strided.of((before, count), (channels * count, 1))
    return ChannelsLastScatter(
        scan._replace(outer=before * after, inner=scan.inner * channels),
        Node(Low.VIEW, (index,), (once.size,), index.dtype, once),
        with_axis_last((before, channels, after * run), 1),
        with_axis_last((before, channels, after * scan.length * scan.inner), 1),
    )


def _innermost(node: Node, place: Strided, stored_at: Mapping[Node, Storage]) -> tuple[int, int]:
    """The size of the innermost loop that would compute a node, and its step in a map."""

    def attempt(counters: list[Counter]) -> tuple[int, int]:
        inliner = Inliner(stored_at)
        inliner.value(node, position_of(counters))
        last = nesting(counters, inliner.reads())[-1:] or [Counter(1)]
        return last[0].size, place.at(counters).steps(last)[0]

    return with_refinement(place.sizes, attempt)
