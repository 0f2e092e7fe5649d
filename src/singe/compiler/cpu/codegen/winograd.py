"""The kernels of Winograd's convolution.

The transforms subtract neighbours, and so turn infinities into NaNs. They hide neither, so every
result that is not finite is computed again by its plain sum.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.codegen import margins
from singe.compiler.cpu.codegen.builder import Builder, like, splat_constant, width_of
from singe.compiler.cpu.codegen.epilogue import Epilogue
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.lookahead import streams
from singe.compiler.cpu.codegen.microkernel import Microkernel
from singe.compiler.cpu.codegen.packing import Packer, Panel
from singe.compiler.cpu.codegen.plain_sums import plain_sum
from singe.compiler.cpu.codegen.prefetching import CACHE_LINE, Region, prefetch
from singe.compiler.cpu.codegen.scalars import F32, Index, Value, Variable
from singe.compiler.cpu.kernels import (
    POINTS,
    SCRATCH,
    FilterKernel,
    WinogradGradientKernel,
    WinogradKernel,
    point_step,
)
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import ceil_div

# Each row of a transform is a factor, and the signs with which it adds up its operands.
_Transform = Sequence[tuple[float, Sequence[int]]]
_OF_INPUT: _Transform = [
    (1, (1, 0, -1, 0)),
    (1, (0, 1, 1, 0)),
    (1, (0, -1, 1, 0)),
    (1, (0, 1, 0, -1)),
]
_OF_FILTER: _Transform = [(1, (1, 0, 0)), (0.5, (1, 1, 1)), (0.5, (1, -1, 1)), (1, (0, 0, 1))]
_TO_OUTPUT: _Transform = [(1, (1, 1, 1, 0)), (1, (0, 1, -1, -1))]
_OF_GRADIENT: _Transform = [(1, (1, 0)), (0.5, (1, 1)), (0.5, (1, -1)), (1, (0, 1))]
_TO_FILTER: _Transform = [(1, (1, 1, 1, 0)), (1, (0, 1, -1, 0)), (1, (0, 1, 1, -1))]
_NEAR_BYTES = 128 * 1024  # filters that stay in L2 need no prefetching
_ANY_TILE = 16  # so that the order of a sum is the same in all, since threads help choose them


def generate(
    kernel: WinogradKernel | WinogradGradientKernel | FilterKernel, target: Target
) -> ir.Module:
    frame = KernelFunction(kernel, target)
    if isinstance(kernel, FilterKernel):
        _transform_filters(kernel, frame)
    elif isinstance(kernel, WinogradKernel):
        _Convolution(kernel, frame).emit()
    else:
        _Gradient(kernel, frame).emit()
    return frame.finish()


def _transformed(
    b: Builder, transform: _Transform, read: Callable[[int, int], Value]
) -> Iterator[Value]:
    """Along both axes of a square, row by row. Reading each vector late saves registers."""
    read, size = functools.cache(read), len(transform[0][1])

    def combined(factor: float, signs: Sequence[int], term: Callable[[int], Value]) -> Value:
        first, *rest = sorted((n for n in range(size) if signs[n]), key=lambda n: -signs[n])
        total = term(first)
        for n in rest:
            total = (b.ir.fadd if signs[n] > 0 else b.ir.fsub)(total, term(n))
        return total if factor == 1 else b.ir.fmul(total, like(total, factor))

    for down in transform:
        row = [combined(*down, lambda y, x=x: read(y, x)) for x in range(size)]  # type: ignore[misc]
        yield from (combined(*across, row.__getitem__) for across in transform)


def _at(b: Builder, pointer: Value, *offsets: Index) -> Value:
    return b.at(pointer, F32, b.add(*offsets))


def _transform_filters(kernel: FilterKernel, frame: KernelFunction) -> None:
    b, lanes, width, channels = frame.b, kernel.lanes, kernel.width, kernel.channels
    for start, count in b.chunks(*frame.ranges[0], width, kernel.sizes[0]):
        packer = Packer(b, F32, lanes, width, count, kernel.dense)
        for first, depth in b.chunks(0, channels, kernel.at_a_time, channels):
            offset = b.dot((start, first), (kernel.across, kernel.strides[-1]))
            source = Panel(_at(b, frame.pointer(1), offset), kernel.strides, kernel.across)
            taps = packer.pack(source, frame.pointer(SCRATCH), (3, 3, depth), (0, count))
            for channel, vector in b.nest([(0, depth), (0, ceil_div(count, lanes))]):
                column = b.times(vector, lanes)
                origin = _at(b, taps.pointer, b.times(channel, taps.strides[-1]), column)
                offset = b.dot((start, b.add(first, channel)), (POINTS * channels, width))
                square = _Square(b, origin, taps.strides[:2], lanes, lanes)
                for point, value in enumerate(_transformed(b, _OF_FILTER, square.read)):
                    place = _at(b, frame.pointer(0), offset, column, point * channels * width)
                    b.store(place, value, lanes)


class _Square(NamedTuple):
    """Evenly spaced vectors in memory."""

    b: Builder
    pointer: Value
    strides: Sequence[Index]
    used: Index
    lanes: int

    def read(self, y: Index, x: Index) -> Value:
        place = _at(self.b, self.pointer, self.b.dot((y, x), self.strides))
        return self.b.load(place, F32, self.used, self.lanes)


class _Patch(NamedTuple):
    position: list[Index]
    """Of its first corner: the image, if there is such an axis, the row and the column."""
    extents: list[Index]
    """How many of its two rows and columns are inside the image."""

    def position_of(self, b: Builder, y: Index, x: Index) -> list[Index]:
        *images, top, left = self.position
        return [*images, b.add(top, y), b.add(left, x)]


class _Images(NamedTuple):
    """An operand whose channels are adjacent."""

    pointer: Value
    strides: Sequence[int]

    def at(self, b: Builder, channel: Index) -> _Images:
        return self._replace(pointer=_at(b, self.pointer, channel))

    def square_at(self, b: Builder, patch: _Patch, used: Index, lanes: int) -> _Square:
        corner = _at(b, self.pointer, b.dot(patch.position, self.strides))
        return _Square(b, corner, self.strides[-2:], used, lanes)


class _Points(NamedTuple):
    """A matrix for each point, `step` apart, whose rows are `row` apart."""

    pointer: Value
    step: int
    row: int = 0

    def at(self, b: Builder, row: Index, column: Index) -> _Points:
        return self._replace(pointer=self.matrix(b, 0, row, column))

    def matrix(self, b: Builder, point: Index, row: Index, column: Index) -> Value:
        return _at(b, self.pointer, b.dot((point, row, column), (self.step, self.row, 1)))

    def store(self, b: Builder, values: Iterable[Value]) -> None:
        for point, value in enumerate(values):
            b.store(self.matrix(b, point, 0, 0), value, width_of(value))


class _Winograd:
    """What a convolution and its weight's gradient have in common."""

    def __init__(
        self,
        kernel: WinogradKernel | WinogradGradientKernel,
        frame: KernelFunction,
        sizes: Sequence[int],
        blocks: Sequence[int],
        ranges: Sequence[tuple[Index, Index]],
    ) -> None:
        """The task covers these ranges of the images, and whole rows. Several images are whole."""
        self.kernel, self.frame, self.b, self.lanes = kernel, frame, frame.b, kernel.tiling.lanes
        b, self._sizes, self._ranges = frame.b, sizes, ranges
        self.epilogue = Epilogue(kernel, frame)
        self.microkernel = Microkernel(b, F32, self.lanes, _ANY_TILE)
        self.sums, self.points = frame.pointer(SCRATCH), list[_Points]()
        for rows, row in kernel.matrices:
            self.points.append(_Points(self.sums, point_step(rows, row), row))
            self.sums = _at(b, self.sums, POINTS * point_step(rows, row))
        self._counts = [*blocks[:-2], *(ceil_div(n, 2) for n in blocks[-2:])]
        *images, height, _ = (b.minus(stop, start) for start, stop in ranges)
        rows = b.ir.lshr(b.value(b.add(height, 1)), b.value(1))
        self._patches = b.product([*images, rows, self._counts[-1]])

    def slabs(self) -> Iterator[tuple[Index, Index]]:
        """The number of each slab's first patch, and how many it has."""
        b, slab = self.b, self.kernel.tiling.slab
        for first in b.loop(0, self._patches, slab):
            yield first, b.least(slab, b.minus(self._patches, first))

    def patch(self, number: Index) -> _Patch:
        b, indices = self.b, list[Index]()
        for count in reversed(self._counts[1:]):
            quotient = b.ir.udiv(b.value(number), b.value(count))
            indices, number = [b.minus(number, b.times(quotient, count)), *indices], quotient
        *images, y, x = number, *indices
        local = *images, b.times(y, 2), b.times(x, 2)
        position = [b.add(n, start) for n, (start, _) in zip(local, self._ranges, strict=True)]
        ends = zip(self._sizes[-2:], position[-2:], strict=True)
        return _Patch(position, [b.least(2, b.minus(n, at)) if n % 2 else 2 for n, at in ends])

    def column_tiles(self) -> Iterator[tuple[Index, Index]]:
        """Where each starts and stops. All are multiplied whole, which keeps the code short."""
        b, width, (start, stop) = self.b, self.kernel.tiling.columns, self.frame.ranges[-1]
        for column in b.loop(start, stop, width):
            yield column, b.least(b.add(column, width), stop)

    def transform_input(self, source: _Images, patch: _Patch, count: int, points: _Points) -> None:
        """For `count` channels."""
        b, square = self.b, source.square_at(self.b, patch, count, self.lanes)
        # Past an odd end the last row is read again. It goes only into results that aren't used.
        rows, columns = ([0, 1, 2, b.add(extent, 1)] for extent in patch.extents)
        points.store(b, _transformed(b, _OF_INPUT, lambda y, x: square.read(rows[y], columns[x])))

    def prefetch(self, images: _Images, patch: _Patch, count: int, shift: int = 0) -> None:
        """`count` numbers at each of four positions, `shift` rows and columns into the patch."""
        b, (pointer, (*_, down, across)) = self.b, images
        corner = _at(b, pointer, b.dot(patch.position, images.strides), shift * (down + across))
        for start in b.loop(0, count, CACHE_LINE // 4):
            line = _at(b, corner, start)
            for offset in (0, across, down, down + across):
                prefetch(b, Region(_at(b, line, offset), 1, 0, CACHE_LINE))

    def finish(
        self,
        transform: _Transform,
        points: _Points,
        columns: tuple[Index, Index],
        extents: Sequence[Index],
        position_of: Callable[[Index, Index], list[Index]],
    ) -> None:
        """From the products' points for a tile's columns to the epilogue of a square of results."""
        kernel, b, lanes, width = self.kernel, self.b, self.lanes, self.kernel.tiling.columns
        total = Variable(b, splat_constant(F32, lanes, 0.0))
        for start in b.loop(0, b.minus(columns[1], columns[0]), lanes):
            strides = 4 * points.step, points.step
            square = _Square(b, _at(b, points.pointer, start), strides, lanes, lanes)
            results = list(_transformed(b, transform, square.read))
            _Points(_at(b, self.sums, start), width).store(b, results)
            total.set(functools.reduce(b.ir.fadd, [*results, total.get()]))
        is_in_doubt = _is_not_finite(b, total.get())  # or else it has overflowed, which is harmless
        step = 2 * lanes if width % (2 * lanes) == 0 else lanes
        for y, x in b.nest([(0, extent) for extent in extents]):
            position = position_of(y, x)
            sums = _at(b, self.sums, b.dot((y, x), (len(transform) * width, width)))
            with b.ir.if_then(is_in_doubt, likely=False):
                self._repair(position, sums, columns)
            chunks = b.chunks(*columns, step, kernel.sizes[-1])
            self.epilogue.row(position, sums, columns[0], chunks, step)

    def _repair(self, position: list[Index], sums: Value, columns: tuple[Index, Index]) -> None:
        b, multiply = self.b, margins.multiply if self.kernel.has_margins else None
        for column in b.loop(*columns):
            place = _at(b, sums, b.minus(column, columns[0]))
            with b.ir.if_then(_is_not_finite(b, b.load(place, F32, 1, 1))):
                b.store(place, plain_sum(self.kernel, self.frame, [*position, column], multiply), 1)


def _is_not_finite(b: Builder, value: Value) -> Value:
    return b.any_lane(b.ir.fcmp_unordered("==", b.intrinsic("fabs", value), like(value, math.inf)))


class _Convolution(_Winograd):
    def __init__(self, kernel: WinogradKernel, frame: KernelFunction) -> None:
        super().__init__(kernel, frame, kernel.sizes[:-1], kernel.blocks[:-1], frame.ranges[:-1])
        self.input = _Images(frame.pointer(0), kernel.left[:-1])
        self.filters = frame.pointer(kernel.filters_operand)
        self.channels = kernel.summed[-1].size
        self.inputs, self.products = self.points

    def emit(self) -> None:
        b, channels = self.b, self.channels
        for first, patches in self.slabs():
            for number in b.loop(0, patches):
                patch = self.patch(b.add(first, number))
                for start, count in b.chunks(0, channels, self.lanes, channels):
                    points = self.inputs.at(b, number, start)
                    self.transform_input(self.input.at(b, start), patch, count, points)
            for columns in self.column_tiles():
                for point in b.loop(0, POINTS):
                    self._multiply(first, patches, columns[0], point)
                for number in b.loop(0, patches):
                    patch, points = self.patch(b.add(first, number)), self.products.at(b, number, 0)
                    position_of = functools.partial(patch.position_of, b)
                    self.finish(_TO_OUTPUT, points, columns, patch.extents, position_of)

    def _multiply(self, first: Index, patches: Index, column: Index, point: Index) -> None:
        """The last strip may reach past the patches, into scratch memory that nothing reads."""
        b, tiling, channels = self.b, self.kernel.tiling, self.channels
        width, size = tiling.columns, channels * tiling.columns
        filters = _at(b, self.filters, b.dot((column, point), (POINTS * channels, size)))
        rows = [row * self.inputs.row for row in range(tiling.rows)]
        for strip in b.loop(0, b.ir.udiv(b.add(patches, tiling.rows - 1), b.value(tiling.rows))):
            if 4 * POINTS * channels * self.kernel.sizes[-1] > _NEAR_BYTES:
                following = Region(_at(b, filters, size), 1, 0, 4 * size)
                prefetch(b, following, strip, tiling.slab // tiling.rows)
            top = b.times(strip, tiling.rows)
            self._look_ahead(b.add(first, top), point, column)
            left = Panel(self.inputs.matrix(b, point, top, 0), [1], self.inputs.row)
            sums = self.microkernel.multiply(
                left, Panel(filters, [width], 1), [channels], rows, width
            )
            corner = self.products.matrix(b, point, top, 0)
            for (row, vector), value in sums.items():
                b.store(_at(b, corner, row * width + vector * self.lanes), value, self.lanes)

    def _look_ahead(self, top: Index, point: Index, column: Index) -> None:
        """Each point prefetches for one of a strip's patches: its results, and the next slab."""
        kernel, b, tiling = self.kernel, self.b, self.kernel.tiling
        for _ in b.when_less(point, tiling.rows):
            patch = self.patch(b.add(top, point))
            for operand, strides, size in streams(kernel, len(kernel.sizes) - 2):
                if size == 4:
                    images = _Images(self.frame.pointer(operand), strides[:-1])
                    self.prefetch(images.at(b, column), patch, tiling.columns)
            with b.ir.if_then(b.compare("==", column, self.frame.ranges[-1][0])):
                following = self.patch(b.add(top, point, tiling.slab))
                self.prefetch(self.input, following, self.channels, shift=2)


class _Gradient(_Winograd):
    def __init__(self, kernel: WinogradGradientKernel, frame: KernelFunction) -> None:
        sizes, lefts, rights = zip(*kernel.summed, strict=True)
        super().__init__(kernel, frame, sizes, sizes, [(0, size) for size in sizes])
        b, self.parts = self.b, [start for start, _ in frame.ranges[:-4]]
        self.input = _Images(_at(b, frame.pointer(0), b.dot(self.parts, kernel.left[:-4])), lefts)
        self.grad = _Images(_at(b, frame.pointer(1), b.dot(self.parts, kernel.right[:-4])), rights)
        self.channels, self.filters = frame.ranges[-2:]
        self.inputs, self.gradients, self.totals = self.points

    def emit(self) -> None:
        b, lanes = self.b, self.lanes
        for start in b.loop(0, POINTS * self.totals.step, lanes):
            b.store(_at(b, self.totals.pointer, start), splat_constant(F32, lanes, 0.0), lanes)
        for first, patches in self.slabs():
            for number in b.loop(0, patches):
                self._transform(self.patch(b.add(first, number)), number)
            self._multiply(first, patches)
        for channel in b.loop(*self.channels):
            for columns in self.column_tiles():
                place = b.minus(channel, self.channels[0]), b.minus(columns[0], self.filters[0])
                position_of = functools.partial(self._position_of, channel)
                self.finish(_TO_FILTER, self.totals.at(b, *place), columns, (3, 3), position_of)

    def _position_of(self, channel: Index, y: Index, x: Index) -> list[Index]:
        return [*self.parts, y, x, channel]

    def _transform(self, patch: _Patch, number: Index) -> None:
        b, lanes, (*_, channels, filters) = self.b, self.lanes, self.kernel.sizes
        for start, count in b.chunks(*self.channels, lanes, channels):
            points = self.inputs.at(b, number, b.minus(start, self.channels[0]))
            self.transform_input(self.input.at(b, start), patch, count, points)
        for start, count in b.chunks(*self.filters, lanes, filters):
            square = self.grad.at(b, start).square_at(b, patch, count, lanes)
            values = _transformed(b, _OF_GRADIENT, functools.partial(self._inside, square, patch))
            self.gradients.at(b, number, b.minus(start, self.filters[0])).store(b, values)

    def _inside(self, square: _Square, patch: _Patch, *place: int) -> Value:
        """A vector of the patch, or zeros past the end of the image."""
        b, pairs = self.b, list(zip(place, patch.extents, strict=True))
        value = square.read(*(n and b.add(extent, -1) for n, extent in pairs))
        for n, extent in pairs:
            value = b.ir.select(b.compare("<", n, extent), value, like(value, 0.0)) if n else value
        return value

    def _multiply(self, first: Index, patches: Index) -> None:
        """A short block of channels goes on into scratch memory that nothing reads."""
        b, height, channels = self.b, self.kernel.tiling.rows, self.kernel.blocks[-2]
        tiles = Variable(b, b.value(0))
        for point in b.loop(0, POINTS):
            for start, _ in self.column_tiles():
                for top in b.loop(0, channels, height):
                    self._look_ahead(first, tiles.get())
                    tiles.set(b.add(tiles.get(), 1))
                    bottom = b.least(b.add(top, height), channels)
                    for row, rows in b.chunks(top, bottom, height, channels):
                        self._add_tile(point, row, rows, b.minus(start, self.filters[0]), patches)

    def _add_tile(self, point: Index, top: Index, rows: int, column: Index, patches: Index) -> None:
        b, lanes, width = self.b, self.lanes, self.kernel.tiling.columns
        left = Panel(self.inputs.matrix(b, point, 0, top), [self.inputs.row], 1)
        right = Panel(self.gradients.matrix(b, point, 0, column), [self.gradients.row], 1)
        sums = self.microkernel.multiply(left, right, [patches], range(rows), width)
        corner = self.totals.matrix(b, point, top, column)
        for (row, vector), value in sums.items():
            place = _at(b, corner, row * self.totals.row + vector * lanes)
            b.store(place, b.ir.fadd(b.load(place, F32, lanes, lanes), value), lanes)

    def _look_ahead(self, first: Index, tile: Index) -> None:
        """Each tile prefetches one patch of the next slab."""
        b, slab, (*_, channels, filters) = self.b, self.kernel.tiling.slab, self.kernel.blocks
        for _ in b.when_less(tile, slab):
            patch = self.patch(b.add(first, tile, slab))
            self.prefetch(self.input.at(b, self.channels[0]), patch, channels, shift=2)
            self.prefetch(self.grad.at(b, self.filters[0]), patch, filters)
