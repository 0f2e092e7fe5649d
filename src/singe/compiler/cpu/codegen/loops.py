"""Kernels of elementwise work and reductions."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from llvmlite import ir

from singe.compiler.cpu.codegen import (
    elements,
    elementwise,
    margins,
    register_tiles,
    row_groups,
    transposes,
)
from singe.compiler.cpu.codegen.body import Body
from singe.compiler.cpu.codegen.builder import splat_constant, width_of
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.register_tiles import RegisterTile
from singe.compiler.cpu.codegen.scalars import Index, Value, Variable, are_ints
from singe.compiler.cpu.codegen.short_rows import across_short_rows
from singe.compiler.cpu.codegen.streams import Prefetcher
from singe.compiler.cpu.kernels import LoopKernel
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import fitted_width
from singe.compiler.ir.lowered_ops import Low
from singe.compiler.ir.stage import Instruction, Opcode
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import Op

_TERMS_IN_FLOAT32 = 256  # a lane that adds up more terms than this does so in float64
_TERMS_IN_A_RUN = 32


def generate(kernel: LoopKernel, target: Target) -> ir.Module:
    kernel = across_short_rows(kernel, target)
    frame = KernelFunction(kernel, target)
    if tile := register_tiles.tiled(kernel, target):
        _emit_in_tiles(frame, kernel, tile)
        return frame.finish()
    if group := row_groups.grouped(kernel, target):
        _RowGroups(frame, kernel, group).emit()
        return frame.finish()
    _skip_a_copy_onto_itself(frame, kernel)
    prefetcher = Prefetcher(frame, kernel, kernel.width, 1)
    kernel, copies = transposes.with_transposes(kernel, target)
    with transposes.copied(frame, copies):
        _Loops(frame, kernel, frame.ranges, prefetcher).emit()
    return frame.finish()


def _emit_in_tiles(frame: KernelFunction, kernel: LoopKernel, tile: RegisterTile) -> None:
    b, whole, rest = frame.b, list(frame.ranges), list(frame.ranges)
    if (axis := tile.uneven) is not None:
        start, stop = frame.ranges[axis]
        left_over = b.ir.urem(b.value(b.minus(stop, start)), b.value(tile.copies[axis]))
        middle = b.minus(stop, left_over)
        whole[axis], rest[axis] = (start, middle), (middle, stop)
    prefetcher = Prefetcher(frame, kernel, tile.kernel.width, math.prod(tile.copies))
    _Loops(frame, tile.kernel, whole, prefetcher, tile).emit()
    if tile.uneven is not None:
        _Loops(frame, kernel, rest).emit()


def _skip_a_copy_onto_itself(frame: KernelFunction, kernel: LoopKernel) -> None:
    """A scatter begins with a copy of its base, whose memory it may have been donated."""
    match kernel.instructions:
        case (Instruction(Opcode.LOAD, (), _, source), Instruction(Opcode.STORE, (0,), _, target)):
            if source[1:] == target[1:]:
                pointers = (frame.pointer(place.operand) for place in (source, target))
                with frame.b.ir.if_then(frame.b.ir.icmp_unsigned("==", *pointers)):
                    frame.leave()


class _Loops:
    def __init__(
        self,
        frame: KernelFunction,
        kernel: LoopKernel,
        ranges: Sequence[tuple[Index, Index]],
        prefetcher: Prefetcher | None = None,
        tile: RegisterTile | None = None,
    ) -> None:
        self.kernel, self.ranges, self.prefetcher, self.tile = kernel, ranges, prefetcher, tile
        self.b = frame.b
        self.body = Body(frame, kernel.instructions)
        self.width = kernel.width
        self.fuses_products = tile is not None

    def emit(self) -> None:
        kernel, body = self.kernel, self.body
        kept = [axis for axis, reduced in enumerate(kernel.reduced) if not reduced]
        for _ in self._nest(
            kept, [root for roots in (*kernel.phases, kernel.finals) for root in roots]
        ):
            for roots in kernel.phases:
                (self._in_runs if all(map(self._is_long_dot, roots)) else self._phase)(roots)
            self._finish(body)

    def _finish(self, body: Body) -> None:
        body.compute(self.kernel.finals)
        for root in self.kernel.finals:
            body.store(root)

    def _nest(self, axes: Sequence[int], roots: Sequence[int]) -> Iterator[None]:
        if not axes:
            yield
            return
        kernel, axis = self.kernel, axes[0]
        self.body.compute(roots)
        if axis < len(kernel.sizes) - 1:
            for position in self.b.loop(
                *self.ranges[axis], step=self.tile.copies[axis] if self.tile else 1
            ):
                with self.body.inside(axis, position):
                    yield from self._nest(axes[1:], roots)
            return
        for position, count in self.b.chunks(*self.ranges[axis], self.width, kernel.sizes[axis]):
            width = self.width if kernel.reduced[axis] else fitted_width(count, self.width)
            with self.body.inside(axis, position, count, width):
                yield from self._nest(axes[1:], roots)

    def _phase(self, roots: Sequence[int]) -> None:
        kernel, body = self.kernel, self.body
        width = self.width if kernel.reduced[-1] else body.width
        reductions = [root for root in roots if kernel.instructions[root].op is Opcode.REDUCE]
        owners = self.tile.totals if self.tile else {root: root for root in reductions}
        totals = {x: Variable(self.b, self._neutral(x, width)) for x in owners if owners[x] == x}
        for _ in self._nest([axis for axis, flag in enumerate(kernel.reduced) if flag], roots):
            # Every load comes before any store, so an output may share an input's memory.
            body.compute(() if self.tile else roots)
            if self.prefetcher:
                self.prefetcher.advance()
            for root in roots:
                if root in owners:
                    body.compute([root])
                    self._accumulate(root, totals[owners[root]], width)
                else:
                    body.store(root)
        for root, total in totals.items():
            body.values[root] = self._result(root, total.get())

    def _is_long_dot(self, root: int) -> bool:
        """Whether it is a float32 matrix times a vector, with rows too long for a float32 total."""
        kernel, (op, args, _, join) = self.kernel, self.kernel.instructions[root]
        if self.tile or kernel.reduced != (False, True) or (op, join) != (Opcode.REDUCE, Op.ADD):
            return False
        term = kernel.instructions[args[0]]
        factors = [kernel.instructions[arg] for arg in term.args]
        return (
            (term.op, term.dtype) == (Op.MULTIPLY, dtypes.float32)
            and any(x.op is Opcode.LOAD and not x.args and not x.attr.strides[0] for x in factors)
            and self._total_type(root) is dtypes.float64
        )

    def _in_runs(self, roots: Sequence[int]) -> None:
        """Widening each term would take longer than its product, so short runs are widened."""
        b, body, width = self.b, self.body, self.width
        totals = {root: Variable(b, self._neutral(root, width)) for root in roots}
        body.compute(roots)
        for start in b.loop(*self.ranges[-1], _TERMS_IN_A_RUN * width):
            stop = b.least(b.add(start, _TERMS_IN_A_RUN * width), self.ranges[-1][1])
            runs = {root: Variable(b, self._neutral(root, width, dtypes.float32)) for root in roots}
            for position, count in b.chunks(start, stop, width, self.kernel.sizes[-1]):
                with body.inside(1, position, count, width):
                    body.compute(roots)
                    for root, run in runs.items():
                        self._accumulate(root, run, width, dtypes.float32)
            for root, total in totals.items():
                wide = elements.convert(b, runs[root].get(), dtypes.float32, dtypes.float64)
                total.set(b.ir.fadd(total.get(), wide))
        for root, total in totals.items():
            body.values[root] = self._result(root, total.get())

    def _total_type(self, root: int) -> DType:
        kernel, (_, (source,), _, join) = self.kernel, self.kernel.instructions[root]
        dtype = kernel.instructions[source].dtype
        terms = math.prod(itertools.compress(kernel.blocks, kernel.reduced))
        per_lane = terms // self.width if kernel.reduced[-1] else terms
        is_long = not isinstance(per_lane, int) or per_lane > _TERMS_IN_FLOAT32
        if dtype.is_float and (join is Op.MULTIPLY or (join is Op.ADD and is_long)):
            return dtypes.float64
        return dtypes.widened(dtype)

    def _neutral(self, root: int, width: int, dtype: DType | None = None) -> Value:
        dtype = dtype or self._total_type(root)
        low, high = dtype.limits
        number = {Op.ADD: 0, Op.MULTIPLY: 1, Op.MAXIMUM: low, Op.MINIMUM: high}[
            self.kernel.instructions[root].attr
        ]
        return splat_constant(
            elements.in_register(dtype), width, (float if dtype.is_float else int)(number)
        )

    def _accumulate(
        self, root: int, total: Variable, width: int, dtype: DType | None = None
    ) -> None:
        b, body, dtype = self.b, self.body, dtype or self._total_type(root)
        _, (source,), _, join = self.kernel.instructions[root]
        op, args, own, _ = self.kernel.instructions[source]
        is_whole = not self.kernel.reduced[-1] or body.count == width
        is_product = op in (Op.MULTIPLY, Low.MULTIPLY_INSIDE) and own is dtype and own.is_float
        if self.fuses_products and join is Op.ADD and is_product and is_whole:
            left, right = (b.splat(body.values[arg], width) for arg in args)
            right = right if op is Op.MULTIPLY else margins.unless_padding(b, left, right)
            total.set(b.fma(left, right, total.get()))
            return
        value = b.splat(body.values[source], width)
        if dtype.is_float:
            value = elements.convert(b, value, self.kernel.instructions[source].dtype, dtype)
        if not is_whole:
            in_use = b.first_lanes(body.count, width)
            value = b.ir.select(in_use, value, self._neutral(root, width, dtype))
        total.set(elementwise.emit(b, join, (total.get(), value), dtype))

    def _result(self, root: int, total: Value) -> Value:
        b, wide = self.b, self._total_type(root)
        join = self.kernel.instructions[root].attr
        while self.kernel.reduced[-1] and (half := width_of(total) // 2):
            halves = [b.shuffle(total, range(start, start + half)) for start in (0, half)]
            total = elementwise.emit(b, join, halves, wide)
        return self._rounded(root, total)

    def _rounded(self, root: int, total: Value) -> Value:
        b, dtype = self.b, self.kernel.instructions[root].dtype
        return elements.rounded(b, elements.convert(b, total, self._total_type(root), dtype), dtype)


class _RowGroups(_Loops):
    def __init__(
        self, frame: KernelFunction, kernel: LoopKernel, group: row_groups.RowGroup
    ) -> None:
        super().__init__(frame, kernel._replace(width=group.rows), frame.ranges)
        self.axis, self.fuses_products = group.axis, True
        self.after = Body(frame, [row_groups.across(x, group.axis) for x in kernel.instructions])

    def emit(self) -> None:
        b, kernel, axis, after = self.b, self.kernel, self.axis, self.after
        ((root,),), size, block = kernel.phases, kernel.sizes[axis], kernel.blocks[axis]
        # Unless tasks hold whole groups, the length of their last one is known only at run time.
        end = size if block == size or block % self.width == 0 else b.value(size)
        for _ in self._nest([n for n in range(axis) if not kernel.reduced[n]], [root]):
            self.body.compute([root])  # what every group shares
            for first, count in b.chunks(*self.ranges[axis], self.width, end):
                results = self._results(root, first, count)
                with contextlib.ExitStack() as loops:
                    for outer, position in self.body.indices.items():
                        loops.enter_context(after.inside(outer, position))
                    loops.enter_context(
                        after.inside(len(kernel.sizes) - 1, first, count, self.width)
                    )
                    after.values[root] = results
                    self._finish(after)

    def _results(self, root: int, first: Index, count: Index) -> Value:
        """Lanes past `count` repeat the last row."""
        b, body, width = self.b, self.body, self.width
        last = b.add(count, -1)
        rows = [b.add(first, b.least(n, last)) for n in range(count if are_ints(count) else width)]
        totals = [Variable(b, self._neutral(root, width)) for _ in rows]
        for _ in self._nest([n for n, flag in enumerate(self.kernel.reduced) if flag], [root]):
            body.compute([root])
            for row, total in zip(rows, totals, strict=True):
                with body.inside(self.axis, row):
                    body.compute([root])
                    self._accumulate(root, total, width)
        values = [totals[min(n, len(rows) - 1)].get() for n in range(width)]
        join, dtype = self.kernel.instructions[root].attr, self._total_type(root)
        return self._rounded(root, row_groups.joined(b, values, join, dtype))
