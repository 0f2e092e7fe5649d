"""Kernels of contractions: matmul, and convolution with both its gradients.

A task covers a block of the result. For each block of the sum it packs the right operand once.
Then, strip by strip, register tiles multiply broadcast elements of the left operand by vectors of
the right, and the kernel's elementwise code runs on the finished strip while it is in the cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.codegen import bfloat16, elements, margins
from singe.compiler.cpu.codegen.epilogue import Epilogue
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.lookahead import Lookahead
from singe.compiler.cpu.codegen.microkernel import Microkernel, SideWork
from singe.compiler.cpu.codegen.packing import Packer, Panel
from singe.compiler.cpu.codegen.scalars import I1, I8, Index, Value, Variable, are_ints
from singe.compiler.cpu.kernels import SCRATCH, Packing, ProductKernel
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import round_up
from singe.compiler.ir.strided import row_major


def generate(kernel: ProductKernel, target: Target) -> ir.Module:
    return _Product(kernel, target).emit()


class _SummedBlock(NamedTuple):
    """One block of the sum."""

    right: Panel
    depths: Sequence[Index]
    is_first: Value
    is_last: Value


class _Product:
    def __init__(self, kernel: ProductKernel, target: Target) -> None:
        self.kernel = kernel
        self.tiling = tiling = kernel.tiling
        self.frame = KernelFunction(kernel, target)
        self.b = b = self.frame.b
        self.epilogue = Epilogue(kernel, self.frame)
        self.element = elements.in_memory(kernel.dtype)
        self.microkernel = Microkernel(
            b, self.element, tiling.lanes, tiling.rows * tiling.vectors, tiling.bfloat16
        )
        self.columns = self.frame.ranges[-1]
        offsets = itertools.accumulate(kernel.scratch_parts()[:-1], initial=0)
        self.packed_right, self.packed_left, self.sums = (
            b.at(self.frame.pointer(SCRATCH), I8, offset) for offset in offsets
        )

    def emit(self) -> ir.Module:
        kernel, b = self.kernel, self.b
        corner = b.dot((start for start, _ in self.frame.ranges), kernel.right)
        for starts, depths in self._summed_blocks(0):
            terms = list(starts)
            if self.tiling.bfloat16 and self.tiling.packing is Packing.SHARED:
                terms[-1] = bfloat16.pair_count(b, starts[-1])
            left_offset = b.dot(starts, (dim.left for dim in kernel.summed))
            right_offset = b.dot(terms, (dim.right for dim in kernel.summed))
            is_first = self._all_equal(starts, [0] * len(starts))
            is_last = self._all_equal(
                starts, [b.minus(dim.size, n) for dim, n in zip(kernel.summed, depths, strict=True)]
            )
            right = self._at(self.frame.pointer(1), corner, right_offset)
            block = _SummedBlock(self._right_panel(right, depths), depths, is_first, is_last)
            lookahead = Lookahead(kernel, self.frame, right, is_last)
            for position, rows, left in self._strips(left_offset, depths, lookahead):
                sums = self._sums_of(position)
                offsets = self._row_offsets(left, rows)
                for start, count in b.chunks(
                    *self.columns, self.tiling.columns, kernel.sizes[-1], peel=False
                ):
                    meanwhile = lookahead.for_tile([*position, start])
                    column = b.minus(start, self.columns[0])
                    for own in self._either(rows, *offsets):
                        self._add_tile(left, own, block, column, count, sums, meanwhile)
                with b.ir.if_then(is_last):
                    if kernel.has_margins:
                        margins.recompute_nans(kernel, self.frame, position, rows, sums)
                    self._epilogue(position, rows, sums)
        return self.frame.finish()

    def _right_panel(self, pointer: Value, depths: Sequence[Index]) -> Panel:
        kernel, tiling = self.kernel, self.tiling
        panel = Panel(pointer, [dim.right for dim in kernel.summed], kernel.right[-1])
        if tiling.packing in (Packing.NONE, Packing.SHARED):
            return panel
        packer = self._packer(tiling.columns, kernel.sizes[-1], tiling.dense)
        return packer.pack(panel, self.packed_right, depths, self.columns)

    def _packer(self, width: int, size: Index, dense: Sequence[Index] = ()) -> Packer:
        tiling = self.tiling
        return Packer(self.b, self.element, tiling.lanes, width, size, dense, tiling.bfloat16)

    def _at(self, pointer: Value, *offsets: Index) -> Value:
        return self.b.at(pointer, self.element, self.b.add(*offsets))

    def _all_equal(self, values: Sequence[Index], numbers: Sequence[Index]) -> Value:
        result = ir.Constant(I1, 1)
        for value, number in zip(values, numbers, strict=True):
            result = self.b.ir.and_(result, self.b.compare("==", value, number))
        return result

    def _summed_blocks(self, axis: int) -> Iterator[tuple[list[Index], tuple[Index, ...]]]:
        if axis == len(self.kernel.summed):
            yield [], ()
            return
        size = self.kernel.summed[axis].size
        step = self.tiling.summed_blocks[axis]
        for start, depth in self.b.chunks(0, size, step, size, peel=False):
            for starts, depths in self._summed_blocks(axis + 1):
                yield [start, *starts], (depth, *depths)

    def _strips(
        self, offset: Index, depths: Sequence[Index], lookahead: Lookahead
    ) -> Iterator[tuple[list[Index], Index, Panel]]:
        """The position of each strip's first row, how many rows it has, and their operand."""
        kernel, tiling, b = self.kernel, self.tiling, self.b
        axis, ranges = tiling.row_axis, self.frame.ranges[:-1]

        def in_place(position: list[Index]) -> Panel:
            pointer = self._at(self.frame.pointer(0), b.dot(position, kernel.left[:-1]), offset)
            across = 0 if axis is None else kernel.left[axis]
            return Panel(pointer, [dim.left for dim in kernel.summed], across)

        for others in b.nest([span for number, span in enumerate(ranges) if number != axis]):
            if axis is None:
                left = in_place(others)
                if tiling.by_row:
                    left = self._packer(1, 1).pack_rows(left, self.packed_left, depths, (0, 1))
                yield others, 1, left
                continue
            start, stop = ranges[axis]
            slab = tiling.slab or tiling.rows
            for top in b.loop(start, stop, slab):
                bottom = b.least(b.add(top, slab), stop)
                position = [*others[:axis], top, *others[axis:]]
                left = in_place(position)
                lookahead.begin_slab(left.pointer, b.compare("==", bottom, stop))
                packer = self._packer(tiling.rows, kernel.sizes[axis])
                if tiling.by_row:
                    left = packer.pack_rows(left, self.packed_left, depths, (top, bottom))
                if tiling.by_row or not tiling.slab:
                    yield position, b.minus(bottom, top), left
                    continue
                left = packer.pack(left, self.packed_left, depths, (top, bottom))
                for position[axis] in b.loop(top, bottom, tiling.rows):
                    row = position[axis]
                    strip = self._at(left.pointer, b.times(b.minus(row, top), left.across))
                    rows = b.least(tiling.rows, b.minus(bottom, row))
                    yield position, rows, Panel(strip, left.strides, 1)

    def _row_offsets(self, left: Panel, rows: Index) -> tuple[list[Index], list[Index]]:
        """Those of a whole tile and of the last, which repeats a row if its height is unknown."""
        b, axis, full = self.b, self.tiling.row_axis, self.tiling.rows
        rest = 0 if axis is None else self.kernel.sizes[axis] % full
        whole = [b.times(row, left.across) for row in range(full)]
        if are_ints(rest):
            return whole, whole[:rest] if rest else whole
        if self.tiling.slab:  # it has room for whole tiles
            return whole, whole
        last = b.add(rows, -1)
        clamped = [b.times(b.least(row, last), left.across) if row else 0 for row in range(full)]
        return whole if are_ints(left.across) else clamped, clamped

    def _either(self, rows: Index, whole: list[Index], last: list[Index]) -> Iterator[list[Index]]:
        if last is whole:
            yield whole
            return
        with self.b.ir.if_else(self.b.compare("==", rows, len(whole))) as (full, partial):
            with full:
                yield whole
            with partial:
                yield last

    def _sums_of(self, position: Sequence[Index]) -> Value:
        """Scratch memory for a strip's sums. Strips share it if the sum has only one block."""
        kernel, axis = self.kernel, self.tiling.row_axis
        order = sorted(range(len(position)), key=lambda number: number == axis)
        local = [self.b.minus(position[n], self.frame.ranges[n][0]) for n in order]
        row = self.b.dot(local, row_major([kernel.block_rows[n] for n in order]))
        return self._at(
            self.sums, self.b.times(row, kernel.block_columns * self.tiling.sums_in_blocks)
        )

    def _add_tile(
        self,
        left: Panel,
        rows: Sequence[Index],
        block: _SummedBlock,
        column: Index,
        count: Index,
        sums: Value,
        meanwhile: SideWork | None,
    ) -> None:
        kernel, lanes, b, right = self.kernel, self.tiling.lanes, self.b, block.right
        tile = right._replace(pointer=self._at(right.pointer, b.times(column, right.across)))
        width = count if are_ints(count) else self.tiling.columns
        if self.tiling.packing is not Packing.NONE:  # in place, nothing past the end may be read
            width = round_up(width, lanes)
        products = self.microkernel.multiply(left, tile, block.depths, rows, width, None, meanwhile)
        totals = {key: Variable(b, value) for key, value in products.items()}
        corner = self._at(sums, column)
        places = {
            (row, n): self._at(corner, row * kernel.block_columns + n * lanes) for row, n in totals
        }
        if self.tiling.sums_in_blocks:
            with b.ir.if_then(b.ir.not_(block.is_first)):
                for key, total in totals.items():
                    total.set(
                        b.ir.fadd(total.get(), b.load(places[key], self.element, lanes, lanes))
                    )
        for key, total in totals.items():
            b.store(places[key], total.get(), lanes)

    def _epilogue(self, position: Sequence[Index], rows: Index, sums: Value) -> None:
        kernel, b, axis = self.kernel, self.b, self.tiling.row_axis
        # Two registers at a time hide the latency of long chains, where blocks allow it.
        pair, block = 2 * self.tiling.lanes, kernel.blocks[-1]
        step = pair if block % pair == 0 or block == kernel.sizes[-1] else self.tiling.lanes
        for row in b.loop(0, rows):
            here = [b.add(start, row) if n == axis else start for n, start in enumerate(position)]
            own = self._at(sums, b.times(row, kernel.block_columns))
            chunks = b.chunks(*self.columns, step, kernel.sizes[-1])
            self.epilogue.row(here, own, self.columns[0], chunks, step)
