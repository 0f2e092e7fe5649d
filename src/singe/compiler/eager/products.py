"""Matrix products, and the division of any contraction into tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singe.compiler.cpu.target import Target
from singe.compiler.eager import layout, tiles
from singe.compiler.eager.launch import Kernel, Launch, Plan, address, allocate
from singe.compiler.eager.layout import Axis, Layout, size_of
from singe.compiler.eager.tiles import DEPTH, LEFT, RESULT, RIGHT, Tile
from singe.core.backend import Array
from singe.core.dtypes import DType

_TASKS = 16
_LEAST_TASK = 2**20  # multiply-adds
_LEAST_MATRIX = 16  # below this, as for a vector, a tile is nearly all padding and NumPy is faster
_FEW_RESULTS = 2**15  # with no more than these, the terms are divided among the tasks instead


class Contraction(NamedTuple):
    """Each axis has the strides of the result, the left operand and the right one."""

    batch: Sequence[Axis]
    terms: Sequence[Axis]
    rows: Sequence[Axis]
    columns: Sequence[Axis]

    def transposed(self) -> Contraction:
        """The same sums, with the operands exchanged."""
        batch, terms, rows, columns = (
            [Axis(size, (steps[RESULT], steps[RIGHT], steps[LEFT])) for size, steps in axes]
            for axes in self
        )
        return Contraction(batch, terms, columns, rows)


class Product:
    """A contraction that is ready to run. The order of its sums follows from its sizes alone."""

    def __init__(
        self, target: Target, work: Contraction, dtype: DType, copies: int = 1, stride: int = 0
    ) -> None:
        """The terms go to at most `copies` partial results, `stride` bytes apart."""
        tile = Tile.of(target, dtype)
        given = Contraction(*(layout.merged(axes, 3) for axes in work))
        work = min(given, given.transposed(), key=lambda way: _cycles(way, tile, dtype))
        self._exchanges = work is not given
        terms = layout.split(work.terms, -(-size_of(work.terms) // copies))
        self.copies = terms.blocks
        rows, columns = _blocks(work, terms, tile)
        each = rows.block * columns.block * terms.block
        batch = layout.split(work.batch, _LEAST_TASK // each)

        inner = work.terms[-1]
        reads_lines = inner.strides[LEFT] == dtype.itemsize and inner.size >= tile.columns
        is_across = abs(work.columns[-1].strides[RIGHT]) < abs(inner.strides[RIGHT])
        settings = tiles.Settings(
            copy_stride=stride,
            packs_left=not reads_lines and columns.block >= 4 * tile.columns,
            packing_depth=8 if is_across else DEPTH,
        )
        kernel = Kernel(tiles.generate, target, (dtype,))
        scratch = sum(tiles.scratch_parts(tile, dtype))
        self._launch = Launch(kernel, [batch, terms, rows, columns], settings, scratch)

    def __call__(self, result: int, left: int, right: int) -> None:
        self._launch(result, *((right, left) if self._exchanges else (left, right)))


def plan(target: Target, work: Contraction, result: Layout) -> Plan:
    """A contraction that fills the whole of a dense result."""
    count, depth = math.prod(result.shape), size_of(work.terms)
    copies = min(_TASKS, depth // (4 * DEPTH)) if count <= _FEW_RESULTS else 1
    size = count * result.dtype.itemsize
    product = Product(target, work, result.dtype, max(1, copies), size)
    partial = Layout((product.copies, *result.shape), (size, *result.strides), result.dtype)

    def run(left: Array, right: Array) -> Array:
        array, place = allocate(partial if product.copies > 1 else result)
        product(place, address(left), address(right))
        return array.sum(0, np.float64).astype(array.dtype) if product.copies > 1 else array

    return run


def plan_matmul(target: Target, left: Layout, right: Layout, result: Layout) -> Plan | None:
    rank = len(result.shape)
    *batch, height, width = result.shape
    if height * width < _LEAST_MATRIX or 1 in (height, width):
        return None
    a, b, c = left.stretched(rank), right.stretched(rank), result.strides
    work = Contraction(
        batch=layout.axes_of(tuple(batch), c[:-2], a[:-2], b[:-2]),
        terms=[Axis(left.shape[-1], (0, a[-1], b[-2]))],
        rows=[Axis(height, (c[-2], a[-2], 0))],
        columns=[Axis(width, (c[-1], 0, b[-1]))],
    )
    return plan(target, work, result)


def _blocks(work: Contraction, terms: layout.Span, tile: Tile) -> tuple[layout.Span, layout.Span]:
    """The largest that the kernel takes, halved while tasks are few and long."""
    most_rows, most_columns = tiles.MOST_ROWS, tiles.MOST_COLUMNS
    while True:
        rows = layout.split(work.rows, most_rows, tile.rows)
        columns = layout.split(work.columns, most_columns, tile.columns)
        tasks = size_of(work.batch) * terms.blocks * rows.blocks * columns.blocks
        if tasks >= _TASKS // 2 or rows.block * columns.block * terms.block < 2 * _LEAST_TASK:
            return rows, columns
        # Each block of rows packs the right operand again, which costs more than reading the left.
        if columns.block > max(2 * tile.columns, rows.block // 2):
            most_columns = columns.block // 2
        elif rows.block > 8 * tile.rows:
            most_rows = rows.block // 2
        else:
            return rows, columns


def _cycles(work: Contraction, tile: Tile, dtype: DType) -> float:
    """Roughly what the tiles, the packing and the writing take, for one item of the batch."""
    depth, height, width = size_of(work.terms), size_of(work.rows), size_of(work.columns)
    padded = width + -width % tile.columns
    inner = work.columns[-1]

    def per_element(operand: int) -> float:
        """Adjacent columns move as vectors, but for those that straddle the end of a run."""
        if inner.strides[operand] != dtype.itemsize or inner.size < tile.lanes:
            return 1.5
        return 0.2 + (1.3 * tile.lanes / inner.size if inner.size % tile.lanes else 0)

    multiplying = (height + -height % tile.rows) * padded * depth / tile.columns
    packing = math.ceil(height / tiles.MOST_ROWS) * padded * depth * per_element(RIGHT)
    return multiplying + packing + height * width * math.ceil(depth / DEPTH) * per_element(RESULT)
