"""What a product's tiles prefetch: the next blocks of its operands, and its epilogue's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.prefetching import Region, prefetch
from singe.compiler.cpu.codegen.scalars import I8, Index, Value, Variable, index
from singe.compiler.cpu.kernels import Packing, ProductKernel
from singe.compiler.cpu.tasks import ceil_div
from singe.compiler.ir.stage import Opcode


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
        if of_right and tiling.packing is not Packing.SHARED:
            depth, stride = tiling.summed_blocks[0], kernel.summed[0].right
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

    def before_tile(self, position: Sequence[Index], column: Index) -> None:
        kernel, tiling = self._kernel, self._kernel.tiling
        if self._right:
            strips = ceil_div(math.prod(kernel.blocks[:-1]), tiling.rows)
            self._share(self._right, self._tiles_in_block, strips)
        if self._left:
            self._share(self._left, self._tiles_in_slab, tiling.slab // tiling.rows or 1)
        if self._of_epilogue and tiling.row_axis is not None:
            with self._b.ir.if_then(self._is_last):
                self._for_epilogue([*position, column], tiling.row_axis)

    def _share(self, region: Region, tiles: Variable, strips: int) -> None:
        prefetch(self._b, region, tiles.get(), strips * self._tiles_in_strip)
        tiles.set(self._b.add(tiles.get(), 1))

    def _for_epilogue(self, corner: Sequence[Index], row_axis: int) -> None:
        b, tiling = self._b, self._kernel.tiling
        touched = dict.fromkeys(
            (instruction.attr, instruction.dtype.itemsize)
            for instruction in self._kernel.instructions
            if instruction.op is Opcode.STORE
            or (instruction.op is Opcode.LOAD and not instruction.args)
        )
        for (operand, strides, *_), size in touched:
            if strides[-1] == 1 and strides[row_axis]:
                pointer = b.at(
                    self._frame.pointer(operand), I8, b.times(b.dot(corner, strides), size)
                )
                step = strides[row_axis] * size
                prefetch(b, Region(pointer, tiling.rows, step, tiling.columns * size))

    def _following(self, pointer: Value, operand: int, step: int) -> Value:
        """An operand's next block: `step` further, or else where the next task begins."""
        kernel, frame, b = self._kernel, self._frame, self._b
        starts = map(b.times, frame.blocks_of(b.add(frame.task, 1)), kernel.blocks)
        offset = b.dot(starts, kernel.right if operand else kernel.left)
        next_task = self._at(frame.pointer(operand), offset)
        return b.ir.select(self._is_last, next_task, self._at(pointer, step))

    def _region(self, pointer: Value, stride: int, count: int, across: int) -> Region | None:
        terms = self._kernel.tiling.summed_blocks[0], stride
        return Region.of(pointer, self._kernel.dtype.itemsize, terms, (count, across))

    def _at(self, pointer: Value, offset: Index) -> Value:
        return self._b.at(pointer, I8, self._b.times(offset, self._kernel.dtype.itemsize))
