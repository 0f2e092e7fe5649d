"""Copying a contraction's operands into the order in which register tiles read them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.codegen import bfloat16, elements
from singe.compiler.cpu.codegen.builder import Builder, like
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.scalars import Index, Type, Value, are_ints
from singe.compiler.cpu.kernels import PackKernel
from singe.compiler.cpu.target import Target

_Reader = Callable[[Value, Index, int, Index], Value]
"""Takes a pointer, a number of elements, a vector's width and a stride."""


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
    bfloat16: bool = False
    """Whether neighbours along the last summed axis are rounded into pairs, and count as one term.

    That axis may then be in the run only alone, and with a stride of 1.
    """

    def pack(
        self, source: Panel, scratch: Value, depths: Sequence[Index], span: tuple[Index, Index]
    ) -> Panel:
        """`source` points at the block's first term and column.

        The result's `across` holds for the columns at which tiles begin.
        """
        b, strides = self.b, source.strides
        dense = self.dense or [0] * len(depths)
        last, pairs_in_run = depths[-1], self.bfloat16 and dense[-1] != 0
        if self.bfloat16:
            depths = [*depths[:-1], bfloat16.pair_count(b, last)]
            strides = [*strides[:-1], 1 if pairs_in_run else b.times(strides[-1], 2)]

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
            read: _Reader = self._read
            if self.bfloat16 and not pairs_in_run:
                read = self._reader_of_pairs(terms[-1], last, source.strides[-1])
            for start, count in b.chunks(*span, self.width, self.columns, peel=not any(dense)):
                column = b.minus(start, span[0])
                origin = self._at(source.pointer, source_offset, b.times(column, source.across))
                target = self._at(scratch, target_offset, b.times(column, depth))
                if pairs_in_run:
                    self._transpose(origin, target, source.across, count, last, None)
                elif any(dense):
                    self._transpose(origin, target, source.across, count, length, read)
                else:
                    self._copy(origin, target, source.across, count, read)
        return Panel(self._at(scratch, b.times(first, -self.width)), packed, depth)

    def pack_rows(
        self, source: Panel, scratch: Value, depths: Sequence[Index], span: tuple[Index, Index]
    ) -> Panel:
        """A left operand as [row, pair]: the quickest way to round one whose terms are adjacent."""
        b, strides, runs = self.b, list(source.strides), list(depths)
        counts = [*depths[:-1], bfloat16.pair_count(b, depths[-1])]
        places = [b.product(counts[axis + 1 :]) for axis in range(len(counts))]
        while len(runs) > 1 and are_ints(*runs[-2:], *strides[-2:]):
            if runs[-1] % 2 or strides[-2] != runs[-1] * strides[-1]:
                break
            runs[-2:], strides[-2:] = [runs[-2] * runs[-1]], strides[-1:]
        pitch, outer = b.product(counts), len(runs) - 1
        for row, *terms in b.nest([(0, b.minus(span[1], span[0])), *((0, n) for n in runs[:-1])]):
            origin = b.dot([row, *terms], [source.across, *strides[:outer]])
            target = b.dot([row, *terms], [pitch, *places[:outer]])
            for term, count in b.chunks(0, runs[-1], 2 * self.lanes, runs[-1]):
                pointer = self._at(source.pointer, origin, b.times(term, strides[-1]))
                place = self._at(scratch, target, bfloat16.pair_count(b, term))
                pairs = self._read_neighbours(pointer, count, strides[-1])
                b.store(place, pairs, bfloat16.pair_count(b, count))
        return Panel(scratch, places, pitch)

    def _read(self, pointer: Value, count: Index, width: int, step: Index) -> Value:
        return self.b.load(pointer, self.element, count, width, step)

    def _read_neighbours(self, pointer: Value, count: Index, step: Index) -> Value:
        b, width = self.b, 2 * self.lanes
        terms = self._read(pointer, count, width, step)
        if not are_ints(step):  # a stride of 0 fills all lanes
            terms = b.ir.select(b.first_lanes(count, width), terms, like(terms, 0.0))
        return bfloat16.of_neighbours(b, terms)

    def _reader_of_pairs(self, pair: Index, terms: Index, stride: Index) -> _Reader:
        """Reads a term together with the next, which is `stride` further, or zero at the end."""
        b, is_even = self.b, are_ints(terms) and terms % 2 == 0
        has_next = None if is_even else b.compare("<", b.add(b.times(pair, 2), 1), terms)
        offset = stride if is_even else b.ir.select(has_next, b.value(stride), b.value(0))

        def read(pointer: Value, count: Index, width: int, step: Index) -> Value:
            first, second = (
                self._read(x, count, self.lanes, step) for x in (pointer, self._at(pointer, offset))
            )
            if not is_even:
                second = b.ir.select(has_next, second, like(second, 0.0))
            return b.resized(bfloat16.of_vectors(b, first, second), width)

        return read

    def _choose(self, flag: Index, yes: Index, no: Index) -> Index:
        if isinstance(flag, int):
            return yes if flag else no
        return self.b.add(no, self.b.times(flag, self.b.minus(yes, no)))

    def _at(self, pointer: Value, *offsets: Index) -> Value:
        return self.b.at(pointer, self.element, self.b.add(*offsets))

    def _copy(
        self, source: Value, target: Value, step: Index, columns: Index, read: _Reader
    ) -> None:
        b = self.b
        for offset in range(0, columns if are_ints(columns) else self.width, self.lanes):
            count = b.least(self.lanes, b.add(columns, -offset))
            width = min(self.lanes, self.width - offset)
            value = read(self._at(source, b.times(offset, step)), count, width, step)
            b.store(self._at(target, offset), value, width)

    def _transpose(
        self,
        source: Value,
        target: Value,
        step: Index,
        columns: Index,
        length: Index,
        read: _Reader | None,
    ) -> None:
        """Without `read`, neighbours in the run become pairs, which halves the shuffles."""
        b, lanes = self.b, self.lanes
        # Where the number of columns isn't known, the last one fills the rest of the tile.
        filled = columns if are_ints(columns) else self.width
        for offset, height in b.chunks(0, filled, lanes, filled):
            numbers = [b.add(offset, row) for row in range(height)]
            if not are_ints(columns):
                numbers = [b.least(number, b.add(columns, -1)) for number in numbers]
            starts = [self._at(source, b.times(number, step)) for number in numbers]
            for term, count in b.chunks(0, length, lanes if read else 2 * lanes, length):
                pointers = [self._at(x, term) for x in starts]
                if read:
                    rows = [read(x, count, lanes, 1) for x in pointers]
                else:
                    rows = [self._read_neighbours(x, count, 1) for x in pointers]
                    term, count = (bfloat16.pair_count(b, n) for n in (term, count))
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
        for number, step in enumerate((kernel.packed_depth, kernel.across))
    )
    dense = [int(kernel.along == 1 and kernel.across != 1)]
    packer = Packer(b, element, kernel.lanes, kernel.width, columns, dense, kernel.bfloat16)
    packer.pack(Panel(source, [kernel.along], kernel.across), packed, (kernel.depth,), span)
    return frame.finish()
