"""Kernels of contractions: matmul, and convolution with both its gradients.

A task covers a block of the result. For each block of the sum it packs the right operand once.
Then, strip by strip, register tiles multiply broadcast elements of the left operand by vectors of
the right, and the kernel's elementwise code runs on the finished strip while it is in the cache.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from llvmlite import ir

from singe.compiler.codegen import elements
from singe.compiler.codegen.body import Body
from singe.compiler.codegen.builder import I1, I8, Index, Value, Variable, splat_constant
from singe.compiler.codegen.frame import Frame
from singe.compiler.codegen.loops import fitted_width
from singe.compiler.codegen.packing import Panel, pack_left, pack_right
from singe.compiler.kernels import SCRATCH, Packing, ProductKernel
from singe.compiler.stages import Step
from singe.compiler.strided import row_major
from singe.compiler.target import Target
from singe.compiler.tasks import ceil_div
from singe.core.ops import Shape


def generate(kernel: ProductKernel, target: Target) -> ir.Module:
    return _Product(kernel, target).emit()


class _Product:
    def __init__(self, kernel: ProductKernel, target: Target) -> None:
        self.kernel = kernel
        self.tiling = kernel.tiling
        self.frame = Frame(kernel, target)
        self.b = b = self.frame.b
        self.body = Body(self.frame, kernel.terms)
        self.element = elements.in_memory(kernel.dtype)
        self.columns = self.frame.ranges[-1]
        offsets = itertools.accumulate(kernel.scratch_parts()[:-1], initial=0)
        self.packed_right, self.packed_left, self.sums = (
            b.at(self.frame.pointer(SCRATCH), I8, offset) for offset in offsets
        )

    def emit(self) -> ir.Module:
        kernel, b = self.kernel, self.b
        self.body.compute(kernel.stores)
        corner = b.dot((start for start, _ in self.frame.ranges), kernel.right)
        for starts, depths in self._summed_blocks(0):
            left_offset, right_offset = (
                b.dot(starts, (dim[side] for dim in kernel.summed)) for side in (1, 2)
            )
            right = self._at(self.frame.pointer(1), corner, right_offset)
            panel = pack_right(b, kernel, right, self.packed_right, depths, self.columns)
            is_first = self._all_equal(starts, [0] * len(starts))
            is_last = self._all_equal(
                starts, [dim.size - n for dim, n in zip(kernel.summed, depths, strict=True)]
            )
            for position, rows in self._strips():
                left = self._at(
                    self.frame.pointer(0), b.dot(position, kernel.left[:-1]), left_offset
                )
                sums = self._sums_of(position)
                for count in self._row_counts(rows):
                    self._strip(left, panel, sums, depths, count, is_first)
                with b.ir.if_then(is_last):
                    self._epilogue(position, rows, sums)
        return self.frame.finish()

    def _at(self, pointer: Value, *offsets: Index) -> Value:
        return self.b.at(pointer, self.element, self.b.add(*offsets))

    def _all_equal(self, values: Sequence[Index], numbers: Sequence[int]) -> Value:
        result = ir.Constant(I1, 1)
        for value, number in zip(values, numbers, strict=True):
            result = self.b.ir.and_(result, self.b.compare("==", value, number))
        return result

    def _summed_blocks(self, axis: int) -> Iterator[tuple[list[Index], Shape]]:
        if axis == len(self.kernel.summed):
            yield [], ()
            return
        size = self.kernel.summed[axis].size
        for start, depth in self.b.chunks(0, size, self.tiling.summed_blocks[axis], size):
            for starts, depths in self._summed_blocks(axis + 1):
                yield [start, *starts], (depth, *depths)

    def _strips(self) -> Iterator[tuple[list[Index], Index]]:
        """The position of each strip's first row, and how many rows it has."""
        b, axis, ranges = self.b, self.tiling.row_axis, self.frame.ranges[:-1]
        for position in b.nest([span for number, span in enumerate(ranges) if number != axis]):
            if axis is None:
                yield position, 1
                continue
            start, stop = ranges[axis]
            for row in b.loop(start, stop, self.tiling.rows):
                rows = b.least(self.tiling.rows, b.minus(stop, row))
                yield [*position[:axis], row, *position[axis:]], rows

    def _row_counts(self, rows: Index) -> Iterator[int]:
        """Branch on the number of rows, which a tile must know when it is compiled."""
        axis, full = self.tiling.row_axis, self.tiling.rows
        rest = 0 if axis is None else self.kernel.sizes[axis] % full
        if not rest:
            yield full
            return
        with self.b.ir.if_else(self.b.compare("==", rows, full)) as (whole, partial):
            with whole:
                yield full
            with partial:
                yield rest

    def _sums_of(self, position: Sequence[Index]) -> Value:
        """Where a strip's sums wait. Between blocks of the sum, every strip needs its own place."""
        kernel, axis = self.kernel, self.tiling.row_axis
        if not kernel.sums_in_blocks:
            return self.sums
        order = sorted(range(len(position)), key=lambda number: number == axis)
        local = [self.b.minus(position[n], self.frame.ranges[n][0]) for n in order]
        row = self.b.dot(local, row_major([kernel.blocks[n] for n in order]))
        return self._at(self.sums, self.b.times(row, kernel.block_columns))

    def _strip(
        self, pointer: Value, right: Panel, sums: Value, depths: Shape, rows: int, is_first: Value
    ) -> None:
        kernel, tiling, b = self.kernel, self.tiling, self.b
        across = 0 if tiling.row_axis is None else kernel.left[tiling.row_axis]
        left = Panel(pointer, [dim.left for dim in kernel.summed], across)
        if tiling.packs_left:
            left = pack_left(b, kernel, left, self.packed_left, depths, rows)
        for start, count in b.chunks(*self.columns, tiling.columns, kernel.sizes[-1]):
            column = b.minus(start, self.columns[0])
            tile = self._at(right.pointer, b.times(column, right.across // tiling.columns))
            totals = self._tile(left, right._replace(pointer=tile), depths, rows, count)
            places = {
                (row, n): self._at(sums, column, row * kernel.block_columns + n * tiling.lanes)
                for row, n in totals
            }
            if kernel.sums_in_blocks:
                with b.ir.if_then(b.ir.not_(is_first)):
                    for key, total in totals.items():
                        earlier = b.load(places[key], self.element, tiling.lanes, tiling.lanes)
                        total.set(b.ir.fadd(total.get(), earlier))
            for key, total in totals.items():
                b.store(places[key], total.get(), tiling.lanes)

    def _tile(
        self, left: Panel, right: Panel, depths: Shape, rows: int, columns: int
    ) -> dict[tuple[int, int], Variable]:
        b, lanes, element = self.b, self.tiling.lanes, self.element
        in_place = self.tiling.packing is Packing.NONE  # then nothing past the end may be read
        counts = [
            min(lanes, columns - n * lanes) if in_place else lanes
            for n in range(ceil_div(columns, lanes))
        ]
        zero = splat_constant(element, lanes, 0.0)
        totals = {(row, n): Variable(b, zero) for row in range(rows) for n in range(len(counts))}
        unroll = next(n for n in (2, 3, 1) if depths[-1] % n == 0 and (n < 3 or depths[-1] == 3))
        for outer in b.nest([(0, depth) for depth in depths[:-1]]):
            for inner in b.loop(0, depths[-1], unroll):
                a, v = (
                    self._at(p.pointer, b.dot([*outer, inner], p.strides)) for p in (left, right)
                )
                running = {key: total.get() for key, total in totals.items()}
                for turn in range(unroll):
                    vectors = [
                        b.load(
                            self._at(v, turn * right.strides[-1] + n * lanes), element, count, lanes
                        )
                        for n, count in enumerate(counts)
                    ]
                    for row in range(rows):
                        place = self._at(a, turn * left.strides[-1] + row * left.across)
                        scalar = b.splat(b.load(place, element, 1, 1), lanes)
                        for n, value in enumerate(vectors):
                            running[row, n] = b.fma(scalar, value, running[row, n])
                for key, total in totals.items():
                    total.set(running[key])
        return totals

    def _epilogue(self, position: Sequence[Index], rows: Index, sums: Value) -> None:
        kernel, body, b = self.kernel, self.body, self.b
        product = next(n for n, term in enumerate(kernel.terms) if term.op is Step.PRODUCT)
        for row in b.loop(0, rows):
            with contextlib.ExitStack() as scopes:
                for axis, start in enumerate(position):
                    here = b.add(start, row) if axis == self.tiling.row_axis else start
                    scopes.enter_context(body.inside(axis, here))
                body.compute(kernel.stores)
                for start, count in b.chunks(*self.columns, self.tiling.lanes, kernel.sizes[-1]):
                    width = fitted_width(count, self.tiling.lanes)
                    place = self._at(
                        sums, b.times(row, kernel.block_columns), b.minus(start, self.columns[0])
                    )
                    with body.inside(len(position), start, count, width):
                        body.values[product] = b.load(place, self.element, width, width)
                        body.compute(kernel.stores)
                        for store in kernel.stores:
                            body.store(store)
