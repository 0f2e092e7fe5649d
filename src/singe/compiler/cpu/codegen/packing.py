"""Copying a contraction's operands into the order in which register tiles read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.codegen.builder import Builder, Index, Type, Value, like
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.kernels import PackKernel
from singe.compiler.cpu.target import Target
from singe.compiler.ir.strided import row_major
from singe.core.ops import Shape


class Panel(NamedTuple):
    """Where an operand's elements are: a stride for each summed axis, and one across them."""

    pointer: Value
    strides: Sequence[int]
    across: int
    """The step to the next row of the left operand, or the next column of the right."""


class Packer(NamedTuple):
    """Packs blocks as [tile, term, column in the tile]. A left operand's columns are its rows."""

    b: Builder
    element: Type
    lanes: int
    width: int
    """Columns in a tile."""
    columns: int
    """In the whole operand."""
    run: Sequence[int] = ()
    """The summed axes that are contiguous together, if the block is to be transposed."""

    def pack(
        self, source: Panel, scratch: Value, depths: Shape, span: tuple[Index, Index]
    ) -> Panel:
        """`source` points at the block's first term and column.

        The result's `across` holds for the columns at which tiles begin.
        """
        b, run, strides = self.b, self.run, source.strides
        # The terms of a run keep their order in memory, whatever order they are summed in.
        others = [axis for axis in range(len(depths)) if axis not in run]
        length, depth = math.prod(depths[axis] for axis in run), math.prod(depths)
        first = sum((depths[axis] - 1) * strides[axis] for axis in run if strides[axis] < 0)
        places = dict(zip(others, row_major([depths[axis] for axis in others]), strict=True))
        packed = [
            (places[axis] * length if axis in places else stride) * self.width
            for axis, stride in enumerate(strides)
        ]
        for terms in b.nest([(0, depths[axis]) for axis in others]):
            source_offset = b.add(b.dot(terms, [strides[axis] for axis in others]), first)
            target_offset = b.dot(terms, [packed[axis] for axis in others])
            for start, count in b.chunks(*span, self.width, self.columns):
                column = b.minus(start, span[0])
                origin = self._at(source.pointer, source_offset, b.times(column, source.across))
                target = self._at(scratch, target_offset, b.times(column, depth))
                if run:
                    self._transpose(origin, target, source.across, count, length)
                else:
                    self._copy(origin, target, source.across, count)
        return Panel(self._at(scratch, -first * self.width), packed, depth)

    def _at(self, pointer: Value, *offsets: Index) -> Value:
        return self.b.at(pointer, self.element, self.b.add(*offsets))

    def _copy(self, source: Value, target: Value, step: int, columns: int) -> None:
        for offset in range(0, columns, self.lanes):
            count, width = (min(self.lanes, n - offset) for n in (columns, self.width))
            value = self.b.load(self._at(source, offset * step), self.element, count, width, step)
            self.b.store(self._at(target, offset), value, width)

    def _transpose(
        self, source: Value, target: Value, step: int, columns: int, length: int
    ) -> None:
        b, lanes = self.b, self.lanes
        for offset, height in b.chunks(0, columns, lanes, columns):
            for term, count in b.chunks(0, length, lanes, length):
                corner = self._at(source, b.times(offset, step), term)
                rows = [
                    b.load(self._at(corner, row * step), self.element, count, lanes)
                    for row in range(height)
                ]
                rows += [like(rows[0], 0.0)] * (lanes - height)
                corner = self._at(target, offset, b.times(term, self.width))
                for number, value in enumerate(b.transpose(rows)[:count]):
                    b.store(self._at(corner, number * self.width), value, lanes)


def generate(kernel: PackKernel, target: Target) -> ir.Module:
    frame, element = KernelFunction(kernel, target), elements.in_memory(kernel.dtype)
    b, (span,), (columns,) = frame.b, frame.ranges, kernel.sizes
    packed, source = (
        b.at(frame.pointer(number), element, b.times(span[0], step))
        for number, step in enumerate((kernel.depth, kernel.across))
    )
    run = [0] if kernel.along == 1 and kernel.across != 1 else []
    packer = Packer(b, element, kernel.lanes, kernel.width, columns, run)
    packer.pack(Panel(source, [kernel.along], kernel.across), packed, (kernel.depth,), span)
    return frame.finish()
