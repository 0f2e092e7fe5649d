"""Sums of products and padded copies, from which matmul and the convolutions are lowered."""

from __future__ import annotations

import math
from collections.abc import Sequence

from singe.compiler.ir.lowered_ops import Assembly, Contraction, Low, Reduction
from singe.compiler.ir.strided import Dim, Strided, row_major
from singe.compiler.lowering.simplify import FlatBuilder
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import Op, Rounding, Shape, StridedSlice
from singe.graph.node import Node

_MOST_PIECES = 8


def sum_of_products(
    graph: FlatBuilder,
    operands: tuple[Node, Node],
    dims: Sequence[Dim],
    summed: Sequence[Dim],
    offsets: tuple[int, int] = (0, 0),
    has_margins: bool = False,
    in_tiles: bool = True,
    rounding: Rounding | None = None,
) -> Node:
    """The result over `dims`, in that order, of multiplying and summing over `summed`.

    With `has_margins`, the terms in which the first operand is `MARGIN` are left out.
    Without `in_tiles`, it is a plain reduction.
    """
    dtype = operands[0].dtype
    wide = dtypes.widened(dtype)
    a, b = (cast(graph, operand, wide) for operand in operands)
    dims, summed = ([dim for dim in part if dim.size != 1] for part in (dims, summed))
    sizes, lefts, rights = ([dim[field] for dim in (*dims, *summed)] for field in range(3))
    left, right = Strided.of(sizes, lefts, offsets[0]), Strided.of(sizes, rights, offsets[1])

    # Packing the right operand pays if it is used again: for other rows, or in other iterations.
    is_reused = any(dim.right == 0 for dim in dims[:-1]) or (
        len(dims) == 1 and graph.is_invariant(b)
    )
    if in_tiles and dtype.is_float and summed and is_reused and dims[-1].left == 0:
        kept, added = tuple(sizes[: len(dims)]), tuple(sizes[len(dims) :])
        attrs = Contraction(kept, added, left, right, has_margins, rounding)
        result = graph.node(Low.CONTRACT, (a, b), math.prod(attrs.sizes), wide, attrs)
    else:
        if rounding is Rounding.ALWAYS:
            a, b = (cast(graph, cast(graph, x, dtypes.bfloat16), wide) for x in (a, b))
        factors = graph.mapped(a, left), graph.mapped(b, right)
        multiply = Low.MULTIPLY_INSIDE if has_margins else Op.MULTIPLY
        products = graph.node(multiply, factors, left.size, wide)
        result = reduce(graph, Op.ADD, products, tuple(sizes), range(len(dims), len(sizes)))
    return cast(graph, result, dtype)


def cast(graph: FlatBuilder, x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else graph.node(Op.CAST, (x,), x.size, dtype)


def reduce(graph: FlatBuilder, join: Op, x: Node, shape: Shape, axes: Sequence[int]) -> Node:
    sizes = [1 if axis in axes else size for axis, size in enumerate(shape)]
    if math.prod(sizes) == x.size:
        return x
    kept = Strided.of(shape, broadcast_strides(tuple(sizes), len(shape)))
    return graph.node(Low.REDUCE, (x,), math.prod(sizes), x.dtype, Reduction(join, kept))


def broadcast(graph: FlatBuilder, x: Node, own: Shape, shape: Shape) -> Node:
    return graph.view(x, shape, broadcast_strides(own, len(shape)))


def broadcast_strides(shape: Shape, rank: int) -> list[int]:
    strides = [
        0 if size == 1 else stride for size, stride in zip(shape, row_major(shape), strict=True)
    ]
    return [0] * (rank - len(shape)) + strides


def slice_map(selection: StridedSlice, counts: Shape, whole: Shape) -> Strided:
    """Maps each position in a strided slice to its position in the whole tensor."""
    units = row_major(whole)
    steps = (step * unit for step, unit in zip(selection.steps, units, strict=True))
    offset = sum(start * unit for start, unit in zip(selection.starts, units, strict=True))
    return Strided.of(counts, steps, offset)


def assemble(
    graph: FlatBuilder,
    pieces: Sequence[tuple[Node, Strided]],
    shape: Shape,
    layout: Strided | None = None,
) -> Node:
    """With free axes, a piece may turn out to be empty when the program runs."""
    size = math.prod(shape)
    nodes, places = zip(*((node, place) for node, place in pieces if node.size), strict=True)
    if places == (Strided.identity(size),):
        return pieces[0][0] if pieces[0][0].size else nodes[0]
    return graph.node(Low.ASSEMBLE, nodes, size, nodes[0].dtype, Assembly(places, shape, layout))


def stored(graph: FlatBuilder, x: Node, layout: Strided | None = None) -> Node:
    """Forces a copy of `x`, by default row-major. A view would otherwise be read in place."""
    whole = Strided.identity(x.size)
    return graph.node(
        Low.ASSEMBLE, (x,), x.size, x.dtype, Assembly((whole,), x.shape, layout or whole)
    )


def place(
    graph: FlatBuilder,
    x: Node,
    selection: StridedSlice,
    counts: Shape,
    whole: Shape,
    layout: Strided | None = None,
    fill: float = 0,
) -> Node:
    """A tensor with `x` in a strided slice, and `fill` everywhere else."""
    pieces = _pieces_of(x, slice_map(selection, counts, whole))
    units = row_major(whole)
    sizes: list[int] = []
    strides: list[int] = []
    offset = 0
    for start, step, count, size, unit in zip(*selection, counts, whole, units, strict=True):
        # Inside the slice along earlier axes, outside it along this one, anywhere along the later.
        first, gap = start + min(step, 0) * (count - 1), abs(step)
        end = first + gap * (count - 1) + 1
        for begin, runs, length in (
            (0, 1, first),
            (first + 1, count - 1, gap - 1),
            (end, 1, size - end),
        ):
            if runs * length:
                region = Strided.of(
                    [*sizes, runs, length * unit], [*strides, gap * unit, 1], offset + begin * unit
                )
                pieces.append((graph.full(fill, region.size, x.dtype), region))
        sizes.append(count)
        strides.append(gap * unit)
        offset += first * unit
    return assemble(graph, pieces, whole, layout)


def _pieces_of(x: Node, place: Strided) -> list[tuple[Node, Strided]]:
    """The parts of a concatenation that is padded go straight to their final places."""
    if x.op is Low.ASSEMBLE and x.attrs.layout is None and place != Strided.identity(x.size):
        pieces = [(y, place.after(own)) for y, own in zip(x.inputs, x.attrs.places, strict=True)]
        placed = [(y, own) for y, own in pieces if own is not None]
        if len(placed) == len(pieces) <= _MOST_PIECES:
            return placed
    return [(x, place)]
