"""Moving and multiplying small matrices inside a kernel, a strip of register tiles at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from singe.compiler.cpu.codegen.bfloat16 import pair_count
from singe.compiler.cpu.codegen.builder import Builder, itemsize, splat_constant, width_of
from singe.compiler.cpu.codegen.maths.vectors import Vec
from singe.compiler.cpu.codegen.microkernel import Microkernel
from singe.compiler.cpu.codegen.packing import Packer, Panel
from singe.compiler.cpu.codegen.prefetching import Region, prefetch
from singe.compiler.cpu.codegen.scalars import Index, Type, Value
from singe.compiler.cpu.kernels import AttentionTiling
from singe.compiler.cpu.tasks import round_up

_UNROLLED_VECTORS = 8


def spread(x: Vec, width: int) -> Vec:
    return Vec(x.b, x.b.splat(x.value, width))


class Matrix(NamedTuple):
    b: Builder
    element: Type
    lanes: int
    pointer: Value
    down: Index
    across: Index
    width: int

    def at(self, row: Index, column: Index = 0) -> Value:
        offset = self.b.dot((row, column), (self.down, self.across))
        return self.b.at(self.pointer, self.element, offset)

    def below(self, row: Index) -> Matrix:
        return self._replace(pointer=self.at(row))

    def transposed(self) -> Matrix:
        return self._replace(down=self.across, across=self.down)

    def load(self, row: Index, column: Index = 0, width: int = 1, count: int = 0) -> Vec:
        stride = 1 if width == 1 else self.across
        value = self.b.load(self.at(row, column), self.element, count or width, width, stride)
        return Vec(self.b, value)

    def store(self, row: Index, column: Index, value: Vec, count: int = 0) -> None:
        self.b.store(self.at(row, column), value.value, count or width_of(value.value))

    def add(self, row: Index, column: Index, value: Vec, count: int = 0) -> None:
        self.store(row, column, self.load(row, column, self.lanes, count) + value, count)

    def fill(self, rows: Index, number: float = 0.0) -> None:
        value = Vec(self.b, splat_constant(self.element, self.lanes, number))
        for row in self.b.loop(0, rows):
            for column, count in self._vectors():
                self.store(row, column, value, count)

    def copy(self, source: Matrix, rows: Index, factor: Vec | None = None) -> None:
        for row in self.b.loop(0, rows):
            for column, count in self._vectors():
                value = source.load(row, column, self.lanes, count)
                value = value if factor is None else value * spread(factor, self.lanes)
                self.store(row, column, value, count)

    def prefetch(self, rows: int) -> None:
        dims = (rows, self.down), (self.width, self.across)
        if region := Region.of(self.pointer, itemsize(self.element), *dims):
            prefetch(self.b, region)

    def _vectors(self) -> Iterator[tuple[Index, int]]:
        """Where each vector of a row starts, and how many of its lanes are in use."""
        width, lanes = self.width, self.lanes
        if width > _UNROLLED_VECTORS * lanes:
            return self.b.chunks(0, width, lanes, width)
        return ((n, min(lanes, width - n)) for n in range(0, width, lanes))


class Multiplier(NamedTuple):
    """Strips and tiles are always whole, so operands and targets must have room for that."""

    b: Builder
    element: Type
    tiling: AttentionTiling

    def pack(self, source: Matrix, target: Matrix, depth: Index, columns: Index) -> None:
        """Makes a right operand, which `packed` then describes."""
        dense = int(source.down == 1 and source.across != 1)
        panel = Panel(source.pointer, [source.down], source.across)
        packer = self._packer(self.tiling.columns, columns, dense)
        packer.pack(panel, target.pointer, (depth,), (0, columns))

    def packed(self, target: Matrix, depth: Index) -> Panel:
        terms = pair_count(self.b, depth) if self.tiling.bfloat16 else depth
        return Panel(target.pointer, [self.tiling.columns], terms)

    def right(self, source: Matrix, spare: Matrix, depth: Index) -> Panel:
        """Of a matrix in scratch memory, which is read in place unless it must be rounded."""
        if not self.tiling.bfloat16:
            return Panel(source.pointer, [source.down], 1)
        self.pack(source, spare, depth, source.width)
        return self.packed(spare, depth)

    def left(self, source: Matrix, spare: Matrix, depth: Index, rows: int = 0) -> Matrix:
        """Likewise. It is one strip unless `rows` is given, which must then be adjacent."""
        if not self.tiling.bfloat16:
            return source
        panel = Panel(source.pointer, [source.across], source.down)
        if rows:
            self._packer(rows, rows).pack(panel, spare.pointer, (depth,), (0, rows))
            return spare._replace(down=1, across=rows)
        for row in self.b.loop(0, self.tiling.rows):
            own = panel._replace(pointer=source.at(row))
            self._packer(1, 1).pack_rows(own, spare.at(row), (depth,), (0, 1))
        return spare

    def product(
        self, left: Matrix, right: Panel, depth: Index, columns: Index, *, exact: bool = True
    ) -> Iterator[tuple[int, Index, int, Vec]]:
        """For each vector of a strip of the product: its row, column, lanes in use and value."""
        b, (rows, lanes, *_), step = self.b, self.tiling, self.tiling.columns
        microkernel = Microkernel(b, self.element, lanes, 2 * rows, self.tiling.bfloat16)
        strip = Panel(left.pointer, [left.across], left.down)
        offsets = [row * left.down for row in range(rows)]
        whole = ((column, step) for column in b.loop(0, columns, step))
        for column, count in b.chunks(0, columns, step, columns) if exact else whole:
            corner = b.at(right.pointer, self.element, b.times(column, right.across))
            tile, width = right._replace(pointer=corner), round_up(count, lanes)
            sums = microkernel.multiply(strip, tile, (depth,), offsets, width)
            for (row, n), value in sums.items():
                yield row, b.add(column, n * lanes), min(lanes, count - n * lanes), Vec(b, value)

    def _packer(self, width: int, columns: Index, dense: int = 0) -> Packer:
        lanes, rounds = self.tiling.lanes, self.tiling.bfloat16
        return Packer(self.b, self.element, lanes, width, columns, [dense], rounds)
