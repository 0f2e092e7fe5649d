"""Copying a contraction's operands into the order in which register tiles read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from singe.compiler.codegen import elements
from singe.compiler.codegen.builder import Builder, Index, Value, like
from singe.compiler.kernels import Packing, ProductKernel
from singe.compiler.strided import row_major
from singe.compiler.tiling import dense_run
from singe.core.ops import Shape


class Panel(NamedTuple):
    """Where an operand's elements are: a stride for each summed axis, and one across them."""

    pointer: Value
    strides: Sequence[int]
    across: int
    """The step to the next row of the left operand, or the next tile of the right."""


def pack_left(
    b: Builder, kernel: ProductKernel, source: Panel, scratch: Value, depths: Shape, rows: int
) -> Panel:
    """A strip whose rows are adjacent, but whose terms lie so far apart that they'd thrash L1."""
    element = elements.in_memory(kernel.dtype)
    strides = [place * rows for place in row_major(depths)]
    for terms in b.nest([(0, depth) for depth in depths]):
        value = b.load(
            b.at(source.pointer, element, b.dot(terms, source.strides)), element, rows, rows
        )
        b.store(b.at(scratch, element, b.dot(terms, strides)), value, rows)
    return Panel(scratch, strides, 1)


def pack_right(
    b: Builder,
    kernel: ProductKernel,
    pointer: Value,
    scratch: Value,
    depths: Shape,
    columns: tuple[Index, Index],
) -> Panel:
    """A block as [tile, term, column in the tile]. `pointer` is at its first term and column."""
    tiling, element = kernel.tiling, elements.in_memory(kernel.dtype)
    strides = [dim.right for dim in kernel.summed]
    if tiling.packing is Packing.NONE:
        return Panel(pointer, strides, tiling.columns)

    # The terms of a contiguous run keep their order in memory, whatever order they are summed in.
    run = (
        dense_run(kernel.summed, tiling.summed_blocks)
        if tiling.packing is Packing.TRANSPOSE
        else []
    )
    others = [axis for axis in range(len(depths)) if axis not in run]
    length = math.prod(depths[axis] for axis in run)
    first = sum((depths[axis] - 1) * strides[axis] for axis in run if strides[axis] < 0)
    places = dict(zip(others, row_major([depths[axis] for axis in others]), strict=True))
    packed = [
        (places[axis] * length if axis in places else stride) * tiling.columns
        for axis, stride in enumerate(strides)
    ]
    depth, step = math.prod(depths), kernel.right[-1]

    for terms in b.nest([(0, depths[axis]) for axis in others]):
        source_offset = b.add(b.dot(terms, [strides[axis] for axis in others]), first)
        target_offset = b.dot(terms, [packed[axis] for axis in others])
        for start, count in b.chunks(*columns, tiling.columns, kernel.sizes[-1]):
            column = b.minus(start, columns[0])
            source = b.at(pointer, element, b.add(source_offset, b.times(column, step)))
            target = b.at(scratch, element, b.add(target_offset, b.times(column, depth)))
            for offset, lanes in b.chunks(0, count, tiling.lanes, count):
                here = b.at(source, element, b.times(offset, step)), b.at(target, element, offset)
                if run:
                    _transpose(b, kernel, *here, lanes, length)
                else:
                    b.store(
                        here[1], b.load(here[0], element, lanes, tiling.lanes, step), tiling.lanes
                    )
    return Panel(b.at(scratch, element, -first * tiling.columns), packed, depth * tiling.columns)


def _transpose(
    b: Builder, kernel: ProductKernel, source: Value, target: Value, columns: int, length: int
) -> None:
    """Pack the runs of some columns, which together fill at most one vector."""
    element, lanes = elements.in_memory(kernel.dtype), kernel.tiling.lanes
    for term, count in b.chunks(0, length, lanes, length):
        rows = [
            b.load(
                b.at(source, element, b.add(term, column * kernel.right[-1])), element, count, lanes
            )
            for column in range(columns)
        ]
        rows += [like(rows[0], 0.0)] * (lanes - columns)
        for number, value in enumerate(b.transpose(rows)[:count]):
            offset = b.times(b.add(term, number), kernel.tiling.columns)
            b.store(b.at(target, element, offset), value, lanes)
