"""What a product's tiles prefetch: the next blocks of its operands, and its epilogue's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.microkernel import SideWork
from singe.compiler.cpu.codegen.prefetching import CACHE_LINE, Region, prefetch
from singe.compiler.cpu.codegen.scalars import I8, Index, Value, Variable, index
from singe.compiler.cpu.kernels import Packing, ProductKernel
from singe.compiler.cpu.tasks import ceil_div
from singe.compiler.ir.stage import Opcode
from singe.core.ops import Shape
from singe.graph.sizes import typical

_BYTES_AT_ONCE = 12 * CACHE_LINE  # Intel's cores have no more buffers for lines on their way


class Lookahead:
    """For one block of the sum. Each tile prefetches a part, to spread out the requests."""

    def __init__(
        self, kernel: ProductKernel, frame: KernelFunction, right: Value, is_last: Value
    ) -> None:
        """`right` points at this block of the right operand."""
        self._kernel, self._frame, self._b, self._is_last = kernel, frame, frame.b, is_last
        tiling = kernel.tiling
        self._of_left, of_right, self._of_epilogue = tiling.prefetches
        self._tiles_in_strip = ceil_div(kernel.blocks[-1], tiling.columns)
        self._tiles_in_block, self._tiles_in_slab = (Variable(self._b, index(0)) for _ in range(2))
        self._left: Region | None = None
        self._right: Region | None = None
        if of_right and tiling.packing is Packing.SHARED:  # a block is one run of each tile
            run = ceil_div(math.prod(tiling.summed_blocks), 1 + tiling.bfloat16) * tiling.columns
            step, size = kernel.right[-1] * tiling.columns, kernel.dtype.itemsize
            following = self._following(right, 1, run)
            self._right = Region(following, self._tiles_in_strip, step * size, run * size)
        elif of_right:
            depth = math.prod(tiling.summed_blocks)
            stride = min((dim.right for dim in kernel.summed), key=typical)
            following = self._following(right, 1, depth * stride)
            self._right = self._region(following, stride, kernel.blocks[-1], kernel.right[-1])

    def begin_slab(self, left: Value, is_lowest: Value) -> None:
        """`left` points at the rows that the next tiles use."""
        kernel, tiling, b = self._kernel, self._kernel.tiling, self._b
        if not self._of_left or tiling.row_axis is None:
            return
        rows, across = tiling.slab or tiling.rows, kernel.left[tiling.row_axis]
        depth, stride = tiling.summed_blocks[0], kernel.summed[0].left
        highest = (ceil_div(kernel.blocks[tiling.row_axis], rows) - 1) * rows * across
        after_block = self._following(left, 0, depth * stride - highest)
        following = b.ir.select(is_lowest, after_block, self._at(left, rows * across))
        self._left = self._region(following, stride, rows, across)
        self._tiles_in_slab.set(index(0))

    def for_tile(self, corner: Sequence[Index]) -> SideWork | None:
        """Requests a few lines now, and leaves many to be spread over the tile, row by row.

        All at once, they would take up the buffers that the tile's own loads need.
        """
        kernel, tiling, b = self._kernel, self._kernel.tiling, self._b
        axis, rows, later = tiling.row_axis, tiling.rows, []
        for region, counter, strips in (
            (self._right, self._tiles_in_block, ceil_div(math.prod(kernel.blocks[:-1]), rows)),
            (self._left, self._tiles_in_slab, tiling.slab // rows or 1),
        ):
            if region:
                tile, tiles = counter.get(), strips * self._tiles_in_strip
                counter.set(b.add(tile, 1))
                if typical(region.runs * region.length) > typical(tiles) * _BYTES_AT_ONCE:
                    later.append((region, b.times(tile, rows), tiles * rows))
                else:
                    prefetch(b, region, tile, tiles)

        def for_row(row: Index) -> None:
            for region, first, parts in later:
                prefetch(b, region, b.add(first, row), parts)
            if self._of_epilogue and axis is not None:
                with b.ir.if_then(self._is_last):
                    here = [b.add(n, row) if k == axis else n for k, n in enumerate(corner)]
                    self._for_epilogue(here, axis)

        return SideWork(rows, for_row) if later or self._of_epilogue else None

    def _for_epilogue(self, position: Sequence[Index], row_axis: int) -> None:
        b = self._b
        for operand, strides, size in streams(self._kernel, row_axis):
            offset = b.times(b.dot(position, strides), size)
            pointer = b.at(self._frame.pointer(operand), I8, offset)
            prefetch(b, Region(pointer, 1, 0, self._kernel.tiling.columns * size))

    def _following(self, pointer: Value, operand: int, step: int) -> Value:
        """An operand's next block: `step` further, or else where the next task begins."""
        kernel, frame, b = self._kernel, self._frame, self._b
        starts = map(b.times, frame.blocks_of(b.add(frame.task, 1)), kernel.blocks)
        offset = b.dot(starts, kernel.right if operand else kernel.left)
        next_task = self._at(frame.pointer(operand), offset)
        return b.ir.select(self._is_last, next_task, self._at(pointer, step))

    def _region(self, pointer: Value, stride: int, count: int, across: int) -> Region | None:
        terms = math.prod(self._kernel.tiling.summed_blocks), stride
        return Region.of(pointer, self._kernel.dtype.itemsize, terms, (count, across))

    def _at(self, pointer: Value, offset: Index) -> Value:
        return self._b.at(pointer, I8, self._b.times(offset, self._kernel.dtype.itemsize))


def streams(kernel: ProductKernel, row_axis: int) -> list[tuple[int, Shape, int]]:
    """The operand, strides and item size of what the epilogue reads or writes a row at a time."""
    accesses = (
        (x.attr.operand, x.attr.strides, x.dtype.itemsize)
        for x in kernel.instructions
        if x.op is Opcode.STORE or (x.op is Opcode.LOAD and not x.args)
    )
    return [x for x in dict.fromkeys(accesses) if x[1][-1] == 1 and x[1][row_axis]]
