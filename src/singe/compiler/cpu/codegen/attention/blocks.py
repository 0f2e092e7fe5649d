"""What both directions share: matrices, scratch memory, products, masks and scores."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.codegen.body import Body
from singe.compiler.cpu.codegen.builder import Builder, splat_constant
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.maths.vectors import Vec, fma, where
from singe.compiler.cpu.codegen.microkernel import Microkernel
from singe.compiler.cpu.codegen.packing import Packer, Panel
from singe.compiler.cpu.codegen.scalars import I1, I8, Index, Type, Value, Variable
from singe.compiler.cpu.kernels import SCRATCH, Address, AttentionKernel
from singe.compiler.cpu.target import Target


class Matrix(NamedTuple):
    b: Builder
    element: Type
    pointer: Value
    down: Index
    across: Index

    def at(self, row: Index, column: Index = 0) -> Value:
        offset = self.b.dot((row, column), (self.down, self.across))
        return self.b.at(self.pointer, self.element, offset)

    def below(self, row: Index) -> Matrix:
        return self._replace(pointer=self.at(row))

    def transposed(self) -> Matrix:
        return self._replace(down=self.across, across=self.down)

    def load(self, row: Index, column: Index = 0, width: int = 1, count: Index = None) -> Vec:
        count, stride = width if count is None else count, 1 if width == 1 else self.across
        return Vec(self.b, self.b.load(self.at(row, column), self.element, count, width, stride))

    def store(self, row: Index, column: Index, value: Vec, count: Index = None) -> None:
        count = value.value.type.count if count is None else count
        self.b.store(self.at(row, column), value.value, count)


def spread(x: Vec, width: int) -> Vec:
    return Vec(x.b, x.b.splat(x.value, width))


class Blocks:
    """Scratch is padded to whole tiles. What the padding holds never reaches a result."""

    def __init__(self, kernel: AttentionKernel, target: Target) -> None:
        self.kernel, self.attrs = kernel, kernel.attention
        self.frame = KernelFunction(kernel, target)
        self.b = b = self.frame.b
        self.element = elements.in_memory(kernel.dtype)
        self.lanes, self.columns = kernel.tiling.lanes, kernel.tiling.columns
        self._microkernel = Microkernel(
            b, self.element, kernel.tiling.lanes, 2 * kernel.tiling.rows
        )
        self._body = Body(self.frame, kernel.code)
        self._terms = dict(zip(self.attrs.terms, kernel.terms, strict=True))
        self._batch = [start for start, _ in self.frame.ranges[:-2]]
        self.part = self.frame.block_numbers[-1]
        self.operands = [self._matrix(x, self._batch) for x in kernel.matrices]
        self.results = [self._matrix(x, [self.part, *self._batch]) for x in kernel.results]

        shapes, start = kernel.scratch_parts(), self.frame.pointer(SCRATCH)
        offsets = itertools.accumulate(kernel.scratch_sizes(), initial=0)
        self.scratch = {
            name: Matrix(b, self.element, b.at(start, I8, offset), length, 1)
            for (name, (_, length)), offset in zip(shapes.items(), offsets, strict=False)
        }

    def _matrix(self, address: Address, position: Sequence[Index]) -> Matrix:
        *outer, down, across = address.strides
        assert address.operand is not None
        b, pointer = self.b, self.frame.pointer(address.operand)
        corner = b.at(pointer, self.element, b.dot(position, outer))
        return Matrix(b, self.element, corner, down, across)

    def constant(self, number: float, width: int = 1) -> Vec:
        return Vec(self.b, splat_constant(self.element, width, number))

    def runs(self, start: Index, stop: Index, step: Index) -> Iterator[tuple[Index, Index]]:
        """The start and the length of each step."""
        for first in self.b.loop(start, stop, step):
            yield first, self.b.least(step, self.b.minus(stop, first))

    # Moving rows.

    def vectors(self, width: int) -> Iterator[tuple[Index, int]]:
        """Where each vector of a row starts, and how many of its lanes are in use."""
        if width > 8 * self.lanes:
            return self.b.chunks(0, width, self.lanes, width)
        return ((n, min(self.lanes, width - n)) for n in range(0, width, self.lanes))

    def copy_row(self, source: Matrix, target: Matrix, width: int, by: Vec | None = None) -> None:
        for column, count in self.vectors(width):
            value = source.load(0, column, self.lanes, count)
            value = value if by is None else value * spread(by, self.lanes)
            target.store(0, column, value, count)

    def copy(self, source: Matrix, target: Matrix, rows: Index, width: int) -> None:
        for row in self.b.loop(0, rows):
            self.copy_row(source.below(row), target.below(row), width)

    def clear(self, target: Matrix, rows: Index, width: int) -> None:
        for row in self.b.loop(0, rows):
            for column, count in self.vectors(width):
                target.store(row, column, self.constant(0.0, self.lanes), count)

    def pack_transposed(self, source: Matrix, target: Matrix, rows: Index, width: int) -> None:
        """As the right operand of `dot_products`."""
        dense = [int(source.across == 1)]
        packer = Packer(self.b, self.element, self.lanes, self.columns, rows, dense)
        panel = Panel(source.pointer, [source.across], source.down)
        packer.pack(panel, target.pointer, (width,), (0, rows))

    # Products.

    def dot_products(
        self, left: Matrix, packed: Matrix, target: Matrix, count: Index, width: int
    ) -> None:
        """Of a strip's rows with the first `count` of those that were packed."""
        for column in self.b.loop(0, count, self.columns):
            tile = Panel(packed.at(0, self.b.times(column, width)), [self.columns], 1)
            for row, offset, value in self._tile(left, tile, width, self.columns):
                target.store(row, self.b.add(column, offset), value)

    def product(
        self, left: Matrix, right: Matrix, depth: Index, width: int
    ) -> Iterator[tuple[int, Index, int, Vec]]:
        """For a strip of left @ right: each vector's row, column, lanes in use and value."""
        for column, count in self.b.chunks(0, width, self.columns, width):
            tile = Panel(right.at(0, column), [right.down], 1)
            for row, offset, value in self._tile(left, tile, depth, count):
                yield row, self.b.add(column, offset), min(self.lanes, count - offset), value

    def _tile(
        self, left: Matrix, right: Panel, depth: Index, count: int
    ) -> list[tuple[int, int, Vec]]:
        rows = [row * left.down for row in range(self.kernel.tiling.rows)]
        whole = -(-count // self.lanes) * self.lanes
        panel = Panel(left.pointer, [left.across], left.down)
        sums = self._microkernel.multiply(panel, right, (depth,), rows, whole)
        return [(row, n * self.lanes, Vec(self.b, value)) for (row, n), value in sums.items()]

    # Scores and their terms.

    @contextlib.contextmanager
    def in_item(self) -> Iterator[None]:
        with contextlib.ExitStack() as scopes:
            for axis, position in enumerate(self._batch):
                scopes.enter_context(self._body.inside(axis, position))
            self._body.compute(self._terms.values())
            yield

    def along_row(self, query: Index, first: Index, count: Index) -> Iterator[Index]:
        """The loop over a query's scores with some keys. Yields the column in their block."""
        b, body, axis = self.b, self._body, len(self._batch)
        with body.inside(axis, query):
            body.compute(self._terms.values())
            for key, used in b.chunks(first, b.add(first, count), self.columns, self.attrs.keys):
                with body.inside(axis + 1, key, used, self.columns):
                    yield b.minus(key, first)

    def term(self, name: str) -> Vec | None:
        if name not in self._terms:
            return None
        self._body.compute([self._terms[name]])
        (source,) = self.kernel.instructions[self._terms[name]].args
        return spread(Vec(self.b, self._body.values[source]), self.columns)

    def scaled(self, x: Vec) -> Vec:
        scale = self.term("scale")
        assert scale is not None
        return x * scale

    def score(self, product: Vec) -> Vec:
        score, bias, visible = self.scaled(product), self.term("bias"), self._visible()
        score = score if bias is None else score + bias
        return score if visible is None else where(visible, score, -math.inf)

    def after_dropout(self, x: Vec) -> Vec:
        dropped, boost = self.term("dropped"), self.term("boost")
        return x if dropped is None or boost is None else where(dropped, 0.0, x * boost)

    def _visible(self) -> Vec | None:
        visible, count = self.term("visible"), self._body.count
        if count == self.columns:
            return visible
        in_range = Vec(self.b, self.b.first_lanes(count, self.columns))
        return in_range if visible is None else visible & in_range

    def keys_seen(self, top: Index, rows: Index, first: Index, count: Index) -> Index:
        """How many of a block's keys a strip needs: all, or whole tiles of them."""
        if "visible" not in self._terms:
            return count
        b, seen = self.b, Variable(self.b, self.b.value(count))
        if not self._varies("visible", len(self._batch)):
            rows = 1
        search, done = b.function.append_basic_block(), b.function.append_basic_block()
        b.ir.branch(search)
        b.ir.position_at_end(search)
        end, found = seen.get(), Variable(b, splat_constant(I1, self.columns, 0))
        start = b.ir.and_(b.add(end, -1), b.value(-self.columns))
        for query in b.loop(top, b.add(top, rows)):
            for _ in self.along_row(query, b.add(first, start), b.minus(end, start)):
                visible = self._visible()
                assert visible is not None
                found.set(b.ir.or_(found.get(), visible.value))
        is_needed = b.any_lane(found.get())
        seen.set(b.ir.select(is_needed, end, start))
        b.ir.cbranch(b.ir.or_(is_needed, b.compare("==", start, 0)), done, search)
        b.ir.position_at_end(done)
        return seen.get()

    def _varies(self, name: str, axis: int) -> bool:
        instructions, needed = self.kernel.instructions, {self._terms[name]}
        for number in reversed(range(len(instructions))):
            needed.update(instructions[number].args if number in needed else ())
        addresses = (instructions[number].attr for number in needed)
        return any(isinstance(x, Address) and x.strides[axis] != 0 for x in addresses)


def rescaled_sum(old: Vec, factor: Vec, new: Vec) -> Vec:
    return fma(old, spread(factor, new.value.type.count), new)
