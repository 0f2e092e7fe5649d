"""What both directions share: the task's matrices, and the scores of a strip with their terms."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.codegen.attention.matrices import Matrix, Multiplier, spread
from singe.compiler.cpu.codegen.body import Body
from singe.compiler.cpu.codegen.builder import splat_constant
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.maths.vectors import Vec, where
from singe.compiler.cpu.codegen.scalars import I1, I8, Index, Value, Variable
from singe.compiler.cpu.kernels import SCRATCH, Address, AttentionKernel
from singe.compiler.cpu.target import Target


class Blocks:
    """Scratch is padded to whole tiles. What the padding holds never reaches a result."""

    def __init__(self, kernel: AttentionKernel, target: Target) -> None:
        self.kernel, self.attrs, self.tiling = kernel, kernel.attention, kernel.tiling
        self.frame = KernelFunction(kernel, target)
        self.b = b = self.frame.b
        self.element = elements.in_memory(kernel.dtype)
        self.lanes, self.columns = kernel.tiling.lanes, kernel.tiling.columns
        self.multiplier = Multiplier(b, self.element, kernel.tiling)
        self._body = Body(self.frame, kernel.code)
        self._terms = dict(zip(self.attrs.terms, kernel.terms, strict=True))
        *self._batch, _, self.part = self.frame.block_numbers
        self.operands, self.results = self._matrices(self.frame.block_numbers)

        offsets = itertools.accumulate(kernel.scratch_sizes(), initial=0)
        starts = (b.at(self.frame.pointer(SCRATCH), I8, offset) for offset in offsets)
        self.scratch = {
            name: self._matrix(start, pitch, 1, width)
            for (name, (_, width, pitch)), start in zip(
                kernel.scratch_parts().items(), starts, strict=False
            )
        }

    def _matrices(self, task: Sequence[Index]) -> tuple[list[Matrix], list[Matrix]]:
        b, kernel, (*batch, _, part) = self.b, self.kernel, task

        def matrix(address: Address, shape: Sequence[int], position: Sequence[Index]) -> Matrix:
            *outer, down, across = address.strides
            assert address.operand is not None
            corner = b.at(self.frame.pointer(address.operand), self.element, b.dot(position, outer))
            return self._matrix(corner, down, across, shape[-1])

        operands = zip(kernel.matrices, self.attrs.operands, strict=True)
        results = zip(kernel.results, self.attrs.results, strict=True)
        return [matrix(*x, batch) for x in operands], [matrix(*x, [part, *batch]) for x in results]

    def _matrix(self, pointer: Value, down: Index, across: Index, width: int) -> Matrix:
        return Matrix(self.b, self.element, self.lanes, pointer, down, across, width)

    def constant(self, number: float, width: int = 1) -> Vec:
        return Vec(self.b, splat_constant(self.element, width, number))

    def runs(self, start: Index, stop: Index, step: Index) -> Iterator[tuple[Index, Index]]:
        """The start and the length of each step."""
        for first in self.b.loop(start, stop, step):
            yield first, self.b.least(step, self.b.minus(stop, first))

    def prefetcher(self) -> Callable[[Index], None]:
        """Fetches a strip's rows for the next task. A short task would mostly wait for memory."""
        operands, results = self._matrices(self.frame.blocks_of(self.b.add(self.frame.task, 1)))

        def fetch(top: Index) -> None:
            for _ in self.b.when_less(self.attrs.keys, self.tiling.keys + 1):
                for matrix in (*operands, *results):
                    if matrix.width > 1:
                        matrix.below(top).prefetch(self.tiling.rows)

        return fetch

    def dot_products(self, strip: Matrix, packed: Matrix, target: Matrix, count: Index) -> None:
        """Of a strip's rows with the first `count` of those that were packed as columns."""
        multiplier, width = self.multiplier, strip.width
        left = multiplier.left(strip, self.scratch["rounded left"], width)
        right = multiplier.packed(packed, width)
        for row, column, _, value in multiplier.product(left, right, width, count, exact=False):
            target.store(row, column, value)

    def weighted_sums(
        self, strip: Matrix, packed: Matrix, seen: Index, count: Index, width: int
    ) -> Iterator[tuple[int, Index, int, Vec]]:
        """Of the first `seen` of `count` packed rows."""
        left = self.multiplier.left(strip, self.scratch["rounded left"], seen)
        return self.multiplier.product(left, self.multiplier.packed(packed, count), seen, width)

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
        (source,) = self.kernel.code[self._terms[name]].args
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
        instructions, needed = self.kernel.code, {self._terms[name]}
        for number in reversed(range(len(instructions))):
            needed.update(instructions[number].args if number in needed else ())
        addresses = (instructions[number].attr for number in needed)
        return any(isinstance(x, Address) and x.strides[axis] != 0 for x in addresses)
