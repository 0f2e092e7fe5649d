"""Copying a contraction's operands into the order in which register tiles read them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.codegen.builder import Builder, like
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.scalars import Index, Type, Value, are_ints
from singe.compiler.cpu.kernels import PackKernel
from singe.compiler.cpu.target import Target


class Panel(NamedTuple):
    """Where an operand's elements are: a stride for each summed axis, and one across them."""

    pointer: Value
    strides: Sequence[Index]
    across: Index
    """The step to the next row of the left operand, or the next column of the right."""


class Packer(NamedTuple):
    """Packs blocks as [tile, term, column in the tile]. A left operand's rows count as columns."""

    b: Builder
    element: Type
    lanes: int
    width: int
    """Columns in a tile."""
    columns: Index
    """In the whole operand."""
    dense: Sequence[Index] = ()
    """If the block is to be transposed: 1 for each summed axis in its contiguous run, or 0."""

    def pack(
        self, source: Panel, scratch: Value, depths: Sequence[Index], span: tuple[Index, Index]
    ) -> Panel:
        """`source` points at the block's first term and column.

        The result's `across` holds for the columns at which tiles begin.
        """
        b, strides = self.b, source.strides
        dense = self.dense or [0] * len(depths)

        def choose(in_run: Sequence[Index], outside: Sequence[Index]) -> list[Index]:
            triples = zip(dense, in_run, outside, strict=True)
            return [self._choose(*triple) for triple in triples]

        # The terms of a run keep their order in memory, whatever order they are summed in.
        ones = [1] * len(depths)
        length, counts = b.product(choose(depths, ones)), choose(ones, depths)
        reaches = [b.times(b.add(n, -1), step) for n, step in zip(depths, strides, strict=True)]
        first = b.dot([b.least(reach, 0) for reach in reaches], dense)
        places = [b.product([length, *counts[axis + 1 :]]) for axis in range(len(depths))]
        packed = [b.times(step, self.width) for step in choose(strides, places)]
        depth = b.product(depths)

        for terms in b.nest([(0, count) for count in counts]):
            source_offset, target_offset = b.add(b.dot(terms, strides), first), b.dot(terms, packed)
            for start, count in b.chunks(*span, self.width, self.columns, peel=not any(dense)):
                column = b.minus(start, span[0])
                origin = self._at(source.pointer, source_offset, b.times(column, source.across))
                target = self._at(scratch, target_offset, b.times(column, depth))
                if any(dense):
                    self._transpose(origin, target, source.across, count, length)
                else:
                    self._copy(origin, target, source.across, count)
        return Panel(self._at(scratch, b.times(first, -self.width)), packed, depth)

    def _choose(self, flag: Index, yes: Index, no: Index) -> Index:
        if isinstance(flag, int):
            return yes if flag else no
        return self.b.add(no, self.b.times(flag, self.b.minus(yes, no)))

    def _at(self, pointer: Value, *offsets: Index) -> Value:
        return self.b.at(pointer, self.element, self.b.add(*offsets))

    def _copy(self, source: Value, target: Value, step: Index, columns: Index) -> None:
        b = self.b
        for offset in range(0, columns if are_ints(columns) else self.width, self.lanes):
            count = b.least(self.lanes, b.add(columns, -offset))
            width = min(self.lanes, self.width - offset)
            value = b.load(
                self._at(source, b.times(offset, step)), self.element, count, width, step
            )
            b.store(self._at(target, offset), value, width)

    def _transpose(
        self, source: Value, target: Value, step: Index, columns: Index, length: Index
    ) -> None:
        b, lanes = self.b, self.lanes
        # Where the number of columns isn't known, the last one fills the rest of the tile.
        filled = columns if are_ints(columns) else self.width
        for offset, height in b.chunks(0, filled, lanes, filled):
            numbers = [b.add(offset, row) for row in range(height)]
            if not are_ints(columns):
                numbers = [b.least(number, b.add(columns, -1)) for number in numbers]
            starts = [self._at(source, b.times(number, step)) for number in numbers]
            for term, count in b.chunks(0, length, lanes, length):
                rows = [b.load(self._at(x, term), self.element, count, lanes) for x in starts]
                rows += [like(rows[0], 0.0)] * (lanes - height)
                corner = self._at(target, offset, b.times(term, self.width))
                for number, value in enumerate(b.transpose(rows)):
                    for _ in b.when_less(number, count):
                        b.store(self._at(corner, number * self.width), value, lanes)


def generate(kernel: PackKernel, target: Target) -> ir.Module:
    frame, element = KernelFunction(kernel, target), elements.in_memory(kernel.dtype)
    b, (span,), (columns,) = frame.b, frame.ranges, kernel.sizes
    packed, source = (
        b.at(frame.pointer(number), element, b.times(span[0], step))
        for number, step in enumerate((kernel.depth, kernel.across))
    )
    dense = [int(kernel.along == 1 and kernel.across != 1)]
    packer = Packer(b, element, kernel.lanes, kernel.width, columns, dense)
    packer.pack(Panel(source, [kernel.along], kernel.across), packed, (kernel.depth,), span)
    return frame.finish()
