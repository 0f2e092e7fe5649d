"""Kernels for small square matrices: Cholesky factors, solves and determinants.

A task copies a matrix to scratch memory in float64, with the right-hand sides beside it, and works
there by row operations. A row operation starts at a whole vector, and so leaves rubbish below the
diagonal, which nothing reads. Nothing is unrolled, so any order compiles as quickly.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from llvmlite import ir

from singe.compiler.cpu.codegen import elements, elementwise
from singe.compiler.cpu.codegen.builder import splat_constant
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.scalars import F64, I1, I64, Index, Value, Variable, index
from singe.compiler.cpu.kernels import MATRIX_LANES, SCRATCH, MatrixKernel
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import round_up
from singe.core import dtypes
from singe.core.ops import SINGULAR_CONDITION, MatrixOp, MatrixStatus, Op

_SUSPECT_PIVOT = 2.0**-20  # times the largest element; what rounding leaves of 0 is far less


def generate(kernel: MatrixKernel, target: Target) -> ir.Module:
    frame = KernelFunction(kernel, target)
    for item in frame.b.loop(*frame.ranges[0]):
        matrix = _Matrix(kernel, frame, item)
        if kernel.op.solves:
            matrix.solve()
        elif kernel.op is MatrixOp.CHOLESKY:
            matrix.cholesky()
        elif kernel.op is MatrixOp.SLOGDET:
            matrix.slogdet()
        else:
            matrix.cofactors()
    return frame.finish()


class _Matrix:
    """One item of the batch."""

    def __init__(self, kernel: MatrixKernel, frame: KernelFunction, item: Index) -> None:
        self.kernel, self.frame, self.item = kernel, frame, item
        self.b, self.ir, self.order = frame.b, frame.b.ir, kernel.order
        self.right = round_up(kernel.order, MATRIX_LANES)
        """Where the right-hand sides start in a row."""
        self.is_finite = Variable(self.b, I1(1))
        self.largest = Variable(self.b, F64(0))
        self.sign = Variable(self.b, F64(1))
        """That of the permutation of the rows."""

    # The ops.

    def cholesky(self) -> None:
        """The rows become those of the upper factor."""
        b, n, has_failed = self.b, self.order, Variable(self.b, I1(0))
        self._load_matrix()
        for k in b.loop(0, n):
            pivot, start = self._get(k, k), self._aligned(k)
            is_bad = self.ir.fcmp_unordered("<=", pivot, F64(0))
            has_failed.set(self.ir.or_(has_failed.get(), is_bad))
            root = b.call("llvm.sqrt.f64", F64, pivot)
            self._divide(k, root, start, self.right)
            self._set(k, k, root)
            for i in b.loop(b.add(k, 1), n):
                self._subtract(i, self._get(k, i), k, self._aligned(i), self.right)
        for i, j in self._square():
            self._write(i, j, n, self.ir.select(b.compare("<=", j, i), self._get(j, i), F64(0)))
        self._report(has_failed.get(), MatrixStatus.NOT_POSITIVE_DEFINITE)

    def solve(self) -> None:
        b, n, width = self.b, self.order, self.kernel.sizes[1]
        first, last = self.frame.ranges[1]
        count = b.minus(last, first)
        end = b.add(self.right, self._aligned(b.add(count, MATRIX_LANES - 1)))
        self._load_matrix()
        for i in b.loop(0, n):
            self._clear_vector(i, b.add(end, -MATRIX_LANES))
            for j in b.loop(0, count):
                value = self._read(1, self._given_row(i), b.add(first, j), width)
                self._set(i, b.add(self.right, j), value)
        if self.kernel.op is MatrixOp.SOLVE:
            self._eliminate(end)
        self._substitute(end)
        for i, j in b.nest([(0, n), (0, count)]):
            self._write(
                self._given_row(i), b.add(first, j), width, self._get(i, b.add(self.right, j))
            )
        with self.ir.if_then(b.compare("==", first, 0)):
            self._report(self._is_singular(), MatrixStatus.SINGULAR)

    def slogdet(self) -> None:
        b, total = self.b, Variable(self.b, F64(0))
        self._load_matrix()
        self._eliminate(self.right)
        for k in b.loop(0, self.order):
            pivot = self._get(k, k)
            logarithm = elementwise.emit(b, Op.LOG, [b.lift(self._abs(pivot))], dtypes.float64)
            total.set(self.ir.fadd(total.get(), b.lane(logarithm, 0)))
            self._flip_sign_if(self.ir.fcmp_ordered("<", pivot, F64(0)))
        is_zero = self.ir.fcmp_ordered("==", total.get(), F64(-math.inf))
        results = self.ir.select(is_zero, F64(0), self.sign.get()), total.get()
        for operand, value in enumerate(results, 1):
            self.ir.store(self._if_finite(value), b.at(self.frame.pointer(operand), F64, self.item))

    def cofactors(self) -> None:
        """Substitutes without dividing, which gives det(a) * inv(a) for a singular matrix too."""
        b, n, start, end = self.b, self.order, self.right, 2 * self.right
        self._load_matrix()
        self._load_identity()
        self._eliminate(end)
        for k in self._upward():
            pivot = self._splat(self._get(k, k))
            for i in b.loop(0, n):
                with self.ir.if_then(b.compare("!=", i, k)):
                    for j in b.loop(start, end, MATRIX_LANES):
                        self._set_vector(i, j, self.ir.fmul(self._vector(i, j), pivot))
            for i in b.loop(0, k):
                self._subtract(i, self._get(i, k), k, start, end)
        for i, j in self._square():
            value = self.ir.fmul(self._get(i, b.add(start, j)), self.sign.get())
            self._write(i, j, n, self._if_finite(value))

    # Their steps.

    def _load_matrix(self) -> None:
        """A triangle is put in the upper one, and the other triangle counts as zeros."""
        b, n, op = self.b, self.order, self.kernel.op
        is_transposed = op in (MatrixOp.CHOLESKY, MatrixOp.COFACTORS)
        is_triangle = op in (MatrixOp.CHOLESKY, MatrixOp.SOLVE_LOWER, MatrixOp.SOLVE_UPPER)
        for i in b.loop(0, n):
            self._clear_vector(i, self.right - MATRIX_LANES)
            for j in b.loop(0, n):
                row, column = (j, i) if is_transposed else map(self._given_row, (i, j))
                value = self._read(0, row, column, n)
                if is_triangle:
                    value = self.ir.select(b.compare("<=", i, j), value, F64(0))
                self._set(i, j, value)
                size, largest = self._abs(value), self.largest.get()
                is_finite = self.ir.fcmp_ordered("<", size, F64(math.inf))
                self.is_finite.set(self.ir.and_(self.is_finite.get(), is_finite))
                is_larger = self.ir.fcmp_ordered(">", size, largest)
                self.largest.set(self.ir.select(is_larger, size, largest))

    def _load_identity(self) -> None:
        for i in self.b.loop(0, self.order):
            for j in self.b.loop(self.right, 2 * self.right, MATRIX_LANES):
                self._clear_vector(i, j)
            self._set(i, self.b.add(self.right, i), F64(1))

    def _eliminate(self, end: Index) -> None:
        """Gaussian elimination with partial pivoting. It passes over a column of zeros."""
        b, n = self.b, self.order
        for k in b.loop(0, n):
            start = self._aligned(k)
            best, peak = Variable(b, index(k)), Variable(b, self._abs(self._get(k, k)))
            for i in b.loop(b.add(k, 1), n):
                size = self._abs(self._get(i, k))
                is_larger = self.ir.fcmp_ordered(">", size, peak.get())
                best.set(self.ir.select(is_larger, index(i), best.get()))
                peak.set(self.ir.select(is_larger, size, peak.get()))
            other = best.get()
            is_swapped = b.compare("!=", other, k)
            self._flip_sign_if(is_swapped)
            with self.ir.if_then(is_swapped):
                for j in b.loop(start, end, MATRIX_LANES):
                    upper, lower = self._vector(k, j), self._vector(other, j)
                    self._set_vector(k, j, lower)
                    self._set_vector(other, j, upper)
            pivot = self._get(k, k)
            with self.ir.if_then(self.ir.fcmp_unordered("!=", pivot, F64(0))):
                for i in b.loop(b.add(k, 1), n):
                    self._subtract(i, self.ir.fdiv(self._get(i, k), pivot), k, start, end)

    def _substitute(self, end: Index) -> None:
        for k in self._upward():
            self._divide(k, self._get(k, k), self.right, end)
            for i in self.b.loop(0, k):
                self._subtract(i, self._get(i, k), k, self.right, end)

    def _is_singular(self) -> Value:
        """By the rule of `SINGULAR_CONDITION`, by which a triangle needs a zero pivot."""
        b, is_found = self.b, Variable(self.b, I1(0))
        is_general = self.kernel.op is MatrixOp.SOLVE
        limit = self.ir.fmul(self.largest.get(), F64(_SUSPECT_PIVOT)) if is_general else F64(0)
        for k in b.loop(0, self.order):
            is_small = self.ir.fcmp_unordered("<=", self._abs(self._get(k, k)), limit)
            is_found.set(self.ir.or_(is_found.get(), is_small))
        if is_general:
            with self.ir.if_then(is_found.get(), likely=False):
                bound = F64(SINGULAR_CONDITION**2)
                is_found.set(self.ir.fcmp_unordered(">=", self._squared_condition(), bound))
        return is_found.get()

    def _squared_condition(self) -> Value:
        self._load_matrix()
        self._load_identity()
        self._eliminate(2 * self.right)
        self._substitute(2 * self.right)
        total = Variable(self.b, F64(0))
        for i in self.b.loop(0, self.order):
            row = Variable(self.b, F64(0))
            for j in self.b.loop(0, self.order):
                inverse = self._get(j, self.b.add(self.right, i))
                term = self.ir.fmul(self._read(0, i, j, self.order), inverse)
                row.set(self.ir.fadd(row.get(), self._abs(term)))
            total.set(self.ir.fadd(total.get(), self.ir.fmul(row.get(), row.get())))
        return total.get()

    def _report(self, has_failed: Value, failure: MatrixStatus) -> None:
        status = self.ir.select(has_failed, index(int(failure)), index(int(MatrixStatus.OK)))
        status = self.ir.select(self.is_finite.get(), status, index(int(MatrixStatus.NOT_FINITE)))
        self.ir.store(status, self.b.at(self.frame.pointer(self.kernel.inputs + 1), I64, self.item))

    # Rows.

    def _subtract(self, row: Index, factor: Value, other: Index, start: Index, end: Index) -> None:
        negated = self._splat(self.ir.fneg(factor))
        for j in self.b.loop(start, end, MATRIX_LANES):
            total = self.b.fma(negated, self._vector(other, j), self._vector(row, j))
            self._set_vector(row, j, total)

    def _divide(self, row: Index, divisor: Value, start: Index, end: Index) -> None:
        divisors = self._splat(divisor)
        for j in self.b.loop(start, end, MATRIX_LANES):
            self._set_vector(row, j, self.ir.fdiv(self._vector(row, j), divisors))

    def _given_row(self, row: Index) -> Index:
        """With its rows and columns reversed, a lower triangle is an upper one."""
        is_reversed = self.kernel.op is MatrixOp.SOLVE_LOWER
        return self.b.minus(self.order - 1, row) if is_reversed else row

    def _upward(self) -> Iterator[Index]:
        return (self.b.minus(self.order - 1, step) for step in self.b.loop(0, self.order))

    def _square(self) -> Iterator[list[Index]]:
        return self.b.nest([(0, self.order)] * 2)

    def _aligned(self, column: Index) -> Index:
        if isinstance(column, int):
            return column - column % MATRIX_LANES
        return self.ir.and_(self.b.value(column), index(-MATRIX_LANES))

    # Elements.

    def _place(self, row: Index, column: Index) -> Value:
        offset = self.b.dot((row, column), (self.kernel.row_length, 1))
        return self.b.at(self.frame.pointer(SCRATCH), F64, offset)

    def _get(self, row: Index, column: Index) -> Value:
        return self.ir.load(self._place(row, column), typ=F64)

    def _set(self, row: Index, column: Index, value: Value) -> None:
        self.ir.store(value, self._place(row, column))

    def _vector(self, row: Index, column: Index) -> Value:
        return self.b.load(self._place(row, column), F64, MATRIX_LANES, MATRIX_LANES)

    def _set_vector(self, row: Index, column: Index, value: Value) -> None:
        self.b.store(self._place(row, column), value, MATRIX_LANES)

    def _clear_vector(self, row: Index, column: Index) -> None:
        self._set_vector(row, column, splat_constant(F64, MATRIX_LANES, 0.0))

    def _address(self, operand: int, row: Index, column: Index, width: int) -> Value:
        offset = self.b.dot((self.item, row, column), (self.order * width, width, 1))
        return self.b.at(self.frame.pointer(operand), elements.in_memory(self.kernel.dtype), offset)

    def _read(self, operand: int, row: Index, column: Index, width: int) -> Value:
        element = elements.in_memory(self.kernel.dtype)
        value = self.ir.load(self._address(operand, row, column, width), typ=element)
        return self.ir.fpext(value, F64)

    def _write(self, row: Index, column: Index, width: int, value: Value) -> None:
        rounded = self.ir.fptrunc(value, elements.in_memory(self.kernel.dtype))
        self.ir.store(rounded, self._address(self.kernel.inputs, row, column, width))

    def _splat(self, value: Value) -> Value:
        return self.b.splat(self.b.lift(value), MATRIX_LANES)

    def _abs(self, value: Value) -> Value:
        return self.b.call("llvm.fabs.f64", F64, value)

    def _flip_sign_if(self, condition: Value) -> None:
        self.sign.set(self.ir.select(condition, self.ir.fneg(self.sign.get()), self.sign.get()))

    def _if_finite(self, value: Value) -> Value:
        return self.ir.select(self.is_finite.get(), value, F64(math.nan))
