"""The kernel of all contractions: the sum over terms of left[row, term] * right[term, column].

Rows, columns and terms may each span several axes, so a task first lists their offsets. A
convolution's windows are then only another set of strides, and are never copied out. For each
block of terms the right operand is packed into panels, and register tiles multiply broadcast
elements of the left operand by its vectors.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.codegen.builder import (
    I64,
    Index,
    Value,
    Variable,
    index,
    lane_numbers,
    splat_constant,
)
from singe.compiler.cpu.target import Target
from singe.compiler.eager.frame import KernelFunction, Part
from singe.core.dtypes import DType

RESULT, LEFT, RIGHT = range(3)
MOST_ROWS = 384
MOST_COLUMNS = 256
DEPTH = 256
"""Terms that are summed in registers before they are added to the result."""
_VECTORS = 2
_WORD = 8


class Tile(NamedTuple):
    rows: int
    lanes: int

    @classmethod
    def of(cls, target: Target, dtype: DType) -> Tile:
        return cls(6 if target.registers <= 16 else 8, target.lanes * 4 // dtype.itemsize)

    @property
    def columns(self) -> int:
        return _VECTORS * self.lanes


class Settings(NamedTuple):
    copy_stride: int
    """From the result of one block of the span of terms to that of the next."""
    packs_left: int
    packing_depth: int
    """How many terms of the right operand are packed before the next columns are."""


def scratch_parts(tile: Tile, dtype: DType) -> list[int]:
    """Bytes of: both packed operands, a tile's sums, and seven lists of offsets."""
    packed = (DEPTH * MOST_COLUMNS, DEPTH * tile.rows, tile.rows * tile.columns)
    lists = (MOST_ROWS, MOST_ROWS, MOST_COLUMNS, MOST_COLUMNS, DEPTH, DEPTH, DEPTH)
    return [n * dtype.itemsize for n in packed] + [n * _WORD for n in lists]


def generate(target: Target, dtype: DType) -> ir.Module:
    """The spans are the batch, the terms, the rows and the columns."""
    return _Product(target, dtype).emit()


class _Product(KernelFunction):
    def __init__(self, target: Target, dtype: DType) -> None:
        super().__init__(target, operands=3, spans=4)
        self._tile = Tile.of(target, dtype)
        self._element, self._itemsize = elements.in_memory(dtype), dtype.itemsize
        self._settings = Settings(*map(self.setting, range(len(Settings._fields))))
        starts = itertools.accumulate(scratch_parts(self._tile, dtype)[:-1], initial=0)
        self._panels, self._strip, self._sums, *lists = (
            self.moved(self.scratch, start) for start in starts
        )
        self._rows = {RESULT: lists[0], LEFT: lists[1]}
        self._columns = {RESULT: lists[2], RIGHT: lists[3]}
        self._terms = {LEFT: lists[4], RIGHT: lists[5]}
        self._strip_terms = lists[6]

    def emit(self) -> ir.Module:
        batch, terms, rows, columns = self.parts
        tile = self._tile
        height = self._list(rows, self._rows, tile.rows)
        width = self._list(columns, self._columns, tile.columns)
        copy = self.product(terms.number, self._settings.copy_stride)
        for _, offsets in self.walk(batch):
            result, left, right = map(self.moved, self.operands, offsets)
            for first in self.loop(terms.start, terms.stop, DEPTH):
                stop = self.least(self.add(first, DEPTH), terms.stop)
                depth = self._list(terms._replace(start=first, stop=stop), self._terms, 1)
                is_first = self.compare("==", first, terms.start)
                self._pack_right(right, depth, width)
                for row in self.loop(0, height, tile.rows):
                    starts, steps = self._left_strip(left, row, depth)
                    row_stop = self.least(self.add(row, tile.rows), height)
                    for column in self.loop(0, width, tile.columns):
                        panel = self.at(self._panels, self._element, self.product(column, depth))
                        self._multiply(starts, steps, panel, depth)
                        self._write(
                            self.moved(result, copy), row, row_stop, column, width, is_first
                        )
        return self.finish()

    def _list(self, part: Part, lists: dict[int, Value], multiple: int) -> Value:
        """List a part's offsets. The last is repeated, so that a tile never reads past an end."""
        count = self.minus(part.stop, part.start)
        for position, offsets in self.walk(part):
            for operand, pointer in lists.items():
                place = self.at(pointer, I64, self.minus(position, part.start))
                self.ir.store(offsets[operand], place)
        if multiple > 1:
            last = self.add(count, -1)
            stop = self.add(self.minus(last, self.ir.urem(last, index(multiple))), multiple)
            for extra in self.loop(count, stop):
                for pointer in lists.values():
                    self.ir.store(self.word(pointer, last), self.at(pointer, I64, extra))
        return count

    def _are_adjacent(self, offsets: Value, column: Index) -> Value:
        lanes = self._tile.lanes
        found = self.load(self.at(offsets, I64, column), I64, lanes, lanes)
        steps = lane_numbers(I64, tuple(range(0, lanes * self._itemsize, self._itemsize)))
        same = self.ir.icmp_signed(
            "==", found, self.ir.add(self.shuffle(found, [0] * lanes), steps)
        )
        bits = self.ir.bitcast(same, ir.IntType(lanes))
        return self.ir.icmp_signed("==", bits, bits.type(-1))

    def _pack_right(self, right: Value, depth: Value, width: Value) -> None:
        """As [panel, term, column in the panel]."""
        (_, lanes), element, columns = self._tile, self._element, self._columns[RIGHT]
        for first in self.loop(0, depth, self._settings.packing_depth):
            stop = self.least(self.add(first, self._settings.packing_depth), depth)
            for corner in self.loop(0, width, self._tile.columns):
                panel = self.at(self._panels, element, self.product(corner, depth))
                for lane in self.loop(0, self._tile.columns, lanes):
                    column = self.add(corner, lane)
                    with self.ir.if_else(self._are_adjacent(columns, column)) as branches:
                        for branch, count in zip(branches, (1, lanes), strict=True):
                            with branch:
                                starts = self._starts(right, columns, column, count)
                                self._pack_vectors(
                                    starts, self.at(panel, element, lane), first, stop
                                )

    def _pack_vectors(
        self, starts: Sequence[Value], target: Value, first: Value, stop: Value
    ) -> None:
        """`starts` has the place of each column, or only of the first if they are adjacent."""
        element, lanes = self._element, self._tile.lanes
        for term in self.loop(first, stop):
            step = self.word(self._terms[RIGHT], term)
            places = [self.moved(start, step) for start in starts]
            if len(places) == 1:
                value = self.load(places[0], element, lanes, lanes)
            else:
                value = self.gather(places, element, lanes)
            self.store(self.at(target, element, self.times(term, self._tile.columns)), value, lanes)

    def _starts(self, operand: Value, offsets: Value, first: Index, count: int) -> list[Value]:
        return [self.moved(operand, self.word(offsets, self.add(first, n))) for n in range(count)]

    def _left_strip(self, left: Value, row: Value, depth: Value) -> tuple[list[Value], Value]:
        """Where each row begins and the list of its terms' offsets, in place or in a copy."""
        element, rows = self._element, self._tile.rows
        starts = [Variable(self, s) for s in self._starts(left, self._rows[LEFT], row, rows)]
        steps = Variable(self, self._terms[LEFT])
        with self.ir.if_then(self.compare("!=", self._settings.packs_left, 0)):
            for term in self.loop(0, depth):
                step, packed = self.word(steps.get(), term), self.times(term, rows * self._itemsize)
                self.ir.store(packed, self.at(self._strip_terms, I64, term))
                for n, start in enumerate(starts):
                    value = self.ir.load(self.moved(start.get(), step), typ=element)
                    self.ir.store(value, self.moved(self._strip, packed, n * self._itemsize))
            for n, start in enumerate(starts):
                start.set(self.at(self._strip, element, n))
            steps.set(self._strip_terms)
        return [start.get() for start in starts], steps.get()

    def _multiply(self, starts: Sequence[Value], steps: Value, panel: Value, depth: Value) -> None:
        element, lanes = self._element, self._tile.lanes
        zero = splat_constant(element, lanes, 0.0)
        totals = [[Variable(self, zero) for _ in range(_VECTORS)] for _ in starts]
        for term in self.loop(0, depth):
            step = self.word(steps, term)
            line = self.at(panel, element, self.times(term, self._tile.columns))
            vectors = [
                self.load(self.at(line, element, n * lanes), element, lanes, lanes)
                for n in range(_VECTORS)
            ]
            for start, row in zip(starts, totals, strict=True):
                scalar = self.splat(self.load(self.moved(start, step), element, 1, 1), lanes)
                for total, value in zip(row, vectors, strict=True):
                    total.set(self.fma(scalar, value, total.get()))
        for n, total in enumerate(itertools.chain(*totals)):
            self.store(self.at(self._sums, element, n * lanes), total.get(), lanes)

    def _write(
        self, result: Value, top: Value, bottom: Value, corner: Value, width: Value, is_first: Value
    ) -> None:
        """Put the part of a tile that exists into the result, or add it to what is there."""
        element, lanes, columns = self._element, self._tile.lanes, self._columns[RESULT]

        def write_down(column: Value, count: int) -> None:
            start = self.moved(result, self.word(columns, column))
            sums = self.at(self._sums, element, self.minus(column, corner))
            for row in self.loop(top, bottom):
                source = self.at(
                    sums, element, self.times(self.minus(row, top), self._tile.columns)
                )
                place = self.moved(start, self.word(self._rows[RESULT], row))
                value = Variable(self, self.load(source, element, count, count))
                with self.ir.if_then(self.ir.not_(is_first)):
                    value.set(self.ir.fadd(self.load(place, element, count, count), value.get()))
                self.store(place, value.get(), count)

        for first in self.loop(
            corner, self.least(self.add(corner, self._tile.columns), width), lanes
        ):
            with self.ir.if_else(self._are_adjacent(columns, first)) as (adjacent, spread):
                with adjacent:
                    write_down(first, lanes)
                with spread:
                    for column in self.loop(first, self.least(self.add(first, lanes), width)):
                        write_down(column, 1)
