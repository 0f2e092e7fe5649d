"""Kernels that run sequentially along one axis: running totals, scatters and sorting.

Operand 0 is the result. All operands are row-major [outer, along the axis, inner].
"""

from __future__ import annotations

from collections.abc import Iterator

from llvmlite import ir

from singe.compiler.cpu.codegen import elements, elementwise
from singe.compiler.cpu.codegen.builder import splat_constant
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.scalars import I1, I64, Index, Value, Variable, index
from singe.compiler.cpu.kernels import SCRATCH, ScanKernel
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import fitted_width
from singe.core import dtypes
from singe.core.ops import Op


def generate(kernel: ScanKernel, target: Target) -> ir.Module:
    scan = _Scans(kernel, target)
    for outer in scan.b.loop(*scan.frame.ranges[0]):
        match kernel.scan.op:
            case Op.ARGSORT:
                scan.sort(outer)
            case Op.SCATTER | Op.SCATTER_ADD:
                scan.scatter(outer)
            case _:
                scan.accumulate(outer)
    return scan.frame.finish()


class _Scans:
    def __init__(self, kernel: ScanKernel, target: Target) -> None:
        self.frame = KernelFunction(kernel, target)
        self.b = self.frame.b
        self.scan = kernel.scan
        self.dtype = kernel.scan.dtype
        self.element = elements.in_memory(self.dtype)
        self.lanes = target.lanes

    def accumulate(self, outer: Index) -> None:
        b, dtype, length = self.b, self.dtype, self.scan.length
        wide = dtypes.float64 if dtype.is_float else dtype
        join, neutral = (Op.ADD, 0) if self.scan.op is Op.CUMULATIVE_SUM else (Op.MULTIPLY, 1)
        for column, count in self._columns(self.lanes):
            width = fitted_width(count, self.lanes)
            start = float(neutral) if dtype.is_float else neutral
            total = Variable(b, splat_constant(elements.in_register(wide), width, start))
            for step in b.loop(0, length):
                place = self._place(outer, step, length, column)
                value = elements.convert(b, self._load(1, place, count), dtype, wide)
                total.set(elementwise.emit(b, join, (total.get(), value), wide))
                self._store(place, elements.convert(b, total.get(), wide, dtype), count)

    def scatter(self, outer: Index) -> None:
        """The result already holds the base. Operand 1 is the index, and 2 the values."""
        b, scan = self.b, self.scan
        for step in b.loop(0, scan.steps):
            for column, count in self._columns(1 if scan.index_per_column else self.lanes):
                source = self._place(outer, step, scan.steps, column)
                slot = source if scan.index_per_column else b.add(b.times(outer, scan.steps), step)
                wanted = b.ir.load(b.at(self.frame.pointer(1), I64, slot), typ=I64)
                # A guard has reported a bad index by now; this keeps memory safe regardless.
                row = b.call("llvm.umin.i64", I64, wanted, b.value(scan.length - 1))
                place, value = (
                    self._place(outer, row, scan.length, column),
                    self._load(2, source, count),
                )
                if scan.op is Op.SCATTER_ADD:
                    value = elementwise.emit(
                        b, Op.ADD, (self._load(0, place, count), value), self.dtype
                    )
                self._store(place, value, count)

    def sort(self, outer: Index) -> None:
        """A bottom-up merge sort of positions, between the two halves of the scratch memory."""
        b, length = self.b, self.scan.length

        def half(level: Index) -> Value:
            number = b.ir.and_(index(level), index(1))
            return b.at(self.frame.pointer(SCRATCH), I64, b.times(number, length))

        for column, _ in self._columns(1):
            for step in b.loop(0, length):
                b.ir.store(index(step), b.at(half(0), I64, step))
            passes = b.minus(64, b.call("llvm.ctlz.i64", I64, b.value(length - 1), I1(0)))
            for level in b.loop(0, passes):
                source, target = half(level), half(b.add(level, 1))
                self._merge_runs(outer, column, source, target, b.ir.shl(index(1), index(level)))
            for step in b.loop(0, length):
                position = b.ir.load(b.at(half(passes), I64, step), typ=I64)
                place = self._place(outer, step, length, column)
                b.ir.store(position, b.at(self.frame.pointer(0), I64, place))

    def _merge_runs(
        self, outer: Index, column: Index, source: Value, target: Value, run: Value
    ) -> None:
        b, length = self.b, self.scan.length
        pair = b.times(run, 2)
        for number in b.loop(0, b.ir.udiv(b.add(pair, length - 1), pair)):
            start = b.ir.mul(number, pair)
            middle, stop = (b.least(b.add(start, span), length) for span in (run, pair))
            cursors = Variable(b, start), Variable(b, middle)
            for step in b.loop(start, stop):
                left, right = (cursor.get() for cursor in cursors)
                first, second = (
                    b.ir.load(b.at(source, I64, b.least(cursor, length - 1)), typ=I64)
                    for cursor in (left, right)
                )
                keys = [
                    self._load(1, self._place(outer, n, length, column), 1) for n in (second, first)
                ]
                is_less = b.ir.and_(self._sorts_before(*keys), b.compare("<", right, stop))
                takes_right = b.ir.or_(is_less, b.compare(">=", left, middle))
                b.ir.store(b.ir.select(takes_right, second, first), b.at(target, I64, step))
                taken = b.ir.zext(takes_right, I64)
                cursors[0].set(b.add(left, b.minus(1, taken)))
                cursors[1].set(b.add(right, taken))

    def _sorts_before(self, *keys: Value) -> Value:
        b = self.b
        less = elementwise.emit(b, Op.LESS, keys, self.dtype)
        if self.dtype.is_float:
            first, second = (b.ir.fcmp_unordered("uno", key, key) for key in keys)
            less = b.ir.select(second, b.ir.icmp_unsigned("!=", first, second), less)
        return b.lane(less, 0)

    def _columns(self, step: int) -> Iterator[tuple[Index, int]]:
        return self.b.chunks(*self.frame.ranges[1], step, self.scan.inner)

    def _place(self, outer: Index, step: Index, length: int, column: Index) -> Index:
        return self.b.dot((outer, step, column), (length * self.scan.inner, self.scan.inner, 1))

    def _load(self, operand: int, place: Index, count: int) -> Value:
        pointer = self.b.at(self.frame.pointer(operand), self.element, place)
        stored = self.b.load(pointer, self.element, count, fitted_width(count, self.lanes))
        return elements.unpack(self.b, stored, self.dtype)

    def _store(self, place: Index, value: Value, count: int) -> None:
        pointer = self.b.at(self.frame.pointer(0), self.element, place)
        self.b.store(pointer, elements.pack(self.b, value, self.dtype), count)
