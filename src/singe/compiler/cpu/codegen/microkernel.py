"""The register tile of a product: broadcast elements of one operand times vectors of the other."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from singe.compiler.cpu.codegen import bfloat16
from singe.compiler.cpu.codegen.builder import Builder, splat_constant
from singe.compiler.cpu.codegen.packing import Panel
from singe.compiler.cpu.codegen.scalars import Index, Type, Value, Variable, are_ints

Sums = Mapping[tuple[int, int], Value]
"""A tile's vectors, by the number of the row and of the vector in it."""

_SUMS_IN_FLIGHT = 8  # two multiply-adds start in a cycle, and each takes four
_SHORTEST_RUN = 4  # terms between two parts of side work


class SideWork(NamedTuple):
    """Code whose parts are spread over a tile's arithmetic."""

    parts: int
    emit: Callable[[Index], None]


class Microkernel(NamedTuple):
    b: Builder
    element: Type
    """Of the sums, and of the operands before they are packed."""
    lanes: int
    size: int
    """Vectors in a whole tile. It fixes the order of sums, so that partial tiles have the same."""
    bfloat16: bool = False
    """Whether both operands are pairs, from a `Packer` with this field. Depths count terms."""

    def multiply(
        self,
        left: Panel,
        right: Panel,
        depths: Sequence[Index],
        rows: Sequence[Index],
        columns: int,
        start: Sums | None = None,
        meanwhile: SideWork | None = None,
    ) -> Sums:
        """Adds the products to `start`, or to zero. `rows` are offsets in the left operand.

        Both panels point at the tile's first term. The right one's columns are adjacent, and only
        `columns` of them are read: give whole vectors where that is safe, as it is after packing.
        """
        b, lanes = self.b, self.lanes
        counts = [min(lanes, columns - n) for n in range(0, columns, lanes)]
        places = list(itertools.product(range(len(rows)), range(len(counts))))
        zero = splat_constant(self.element, lanes, 0.0)
        depth = bfloat16.pair_count(b, depths[-1]) if self.bfloat16 else depths[-1]
        multiply_add = bfloat16.multiply_add if self.bfloat16 else Builder.fma
        unroll, ways = self._unrolling(depth)
        totals = {
            (place, way): Variable(b, start[place] if start and not way else zero)
            for place in places
            for way in range(ways)
        }
        for outer, span in self._runs(depths[:-1], depth, unroll, meanwhile):
            for a, v in self._along_sum((left, right), outer, span, unroll):
                running = {key: total.get() for key, total in totals.items()}
                for turn in range(unroll):
                    term = b.times(turn, right.strides[-1])
                    vectors = [
                        b.load(self._at(v, term, n * lanes), self.element, count, lanes)
                        for n, count in enumerate(counts)
                    ]
                    for row, offset in enumerate(rows):
                        place = self._at(a, b.times(turn, left.strides[-1]), offset)
                        scalar = b.splat(b.load(place, self.element, 1, 1), lanes)
                        for n, value in enumerate(vectors):
                            key = (row, n), turn % ways
                            running[key] = multiply_add(b, scalar, value, running[key])
                for key, total in totals.items():
                    total.set(running[key])
        return {place: self._joined([totals[place, n] for n in range(ways)]) for place in places}

    def _runs(
        self, outer: Sequence[Index], depth: Index, step: int, meanwhile: SideWork | None
    ) -> Iterator[tuple[list[Index], tuple[Index, Index]]]:
        """The loops around the innermost one. Yields their indices, and its first and last term."""
        b = self.b
        if (
            meanwhile
            and not outer
            and not (are_ints(depth) and depth < _SHORTEST_RUN * meanwhile.parts)
        ):
            unit = step * meanwhile.parts
            turns = b.ir.udiv(b.value(b.add(depth, unit - 1)), b.value(unit))
            for part in b.loop(0, meanwhile.parts):
                meanwhile.emit(part)
                first, end = (b.product([n, turns, step]) for n in (part, b.add(part, 1)))
                yield [], (first, b.least(end, depth))
            return
        if meanwhile:
            for part in b.loop(0, meanwhile.parts):
                meanwhile.emit(part)
        for indices in b.nest([(0, count) for count in outer]):
            yield indices, (0, depth)

    def _unrolling(self, depth: Index) -> tuple[int, int]:
        """The terms in one turn of the innermost loop, and how many partial sums a result has."""
        # V8 would load the operands of all the terms first, and run out of registers.
        if not are_ints(depth) or self.b.target.is_wasm:
            return 1, 1
        ways = max(
            n
            for n in range(1, _SUMS_IN_FLIGHT + 1)
            if n == 1 or (n * self.size <= _SUMS_IN_FLIGHT and depth % (2 * n) == 0)
        )
        if ways > 1:
            return ways, ways
        return 2 if depth % 2 == 0 else 3 if depth % 3 == 0 and depth < 30 else 1, 1

    def _joined(self, partial_sums: Sequence[Variable]) -> Value:
        values = [total.get() for total in partial_sums]
        for way in reversed(range(1, len(values))):  # in pairs, which keeps the chain short
            values[(way - 1) // 2] = self.b.ir.fadd(values[(way - 1) // 2], values[way])
        return values[0]

    def _along_sum(
        self, panels: Sequence[Panel], outer: Sequence[Index], span: tuple[Index, Index], step: int
    ) -> Iterator[list[Value]]:
        """The innermost loop. Yields where each operand's present term is."""
        b = self.b
        if are_ints(*(panel.strides[-1] for panel in panels)):
            for inner in b.loop(*span, step):
                yield [self._at(p.pointer, b.dot([*outer, inner], p.strides)) for p in panels]
            return
        # LLVM would multiply by run-time strides in every iteration.
        pointers = [
            Variable(b, self._at(p.pointer, b.dot([*outer, span[0]], p.strides))) for p in panels
        ]
        for _ in b.loop(*span, step):
            yield [pointer.get() for pointer in pointers]
            for pointer, panel in zip(pointers, panels, strict=True):
                pointer.set(self._at(pointer.get(), b.times(step, panel.strides[-1])))

    def _at(self, pointer: Value, *offsets: Index) -> Value:
        return self.b.at(pointer, self.element, self.b.add(*offsets))
