"""Attention's output. A task has some queries, whose softmax it updates with each block of keys."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from llvmlite import ir

from singe.compiler.cpu.codegen.attention.blocks import Blocks, rescaled_sum, spread
from singe.compiler.cpu.codegen.builder import width_of
from singe.compiler.cpu.codegen.maths.exponential import exp
from singe.compiler.cpu.codegen.maths.vectors import Vec, where
from singe.compiler.cpu.codegen.scalars import I1, Index, Variable
from singe.compiler.cpu.kernels import AttentionKernel
from singe.compiler.cpu.target import Target


def generate(kernel: AttentionKernel, target: Target) -> ir.Module:
    return _Forward(kernel, target).emit()


def _larger(a: Vec, b: Vec) -> Vec:
    """It skips a NaN in `b`, which reaches the total anyway."""
    return where(b > a, b, a)


def _finite_peak(peak: Vec) -> Vec:
    return where(peak.equals(-math.inf), 0.0, peak)


def _folded(x: Vec, join: Callable[[Vec, Vec], Vec], width: int = 1) -> Vec:
    while (half := width_of(x.value) // 2) >= width:
        x = join(*(Vec(x.b, x.b.shuffle(x.value, range(n, n + half))) for n in (0, half)))
    return x


class _Forward(Blocks):
    def emit(self) -> ir.Module:
        b, attrs, scratch = self.b, self.attrs, self.scratch
        query, key, value = self.operands
        top, bottom = self.frame.ranges[-2]
        height = b.minus(bottom, top)
        self.copy(query.below(top), scratch["queries"], height, attrs.width)
        self.clear(scratch["outputs"], height, attrs.out)
        self.clear(scratch["totals"], height, self.lanes)
        for row in b.loop(0, height):
            scratch["peaks"].store(0, row, self.constant(-math.inf))

        with self.in_item():
            for first, count in self.runs(0, attrs.keys, self.kernel.tiling.keys):
                is_unpacked = Variable(b, ir.Constant(I1, 1))
                for row, rows in self.runs(0, height, self.kernel.tiling.rows):
                    seen = self.keys_seen(b.add(top, row), rows, first, count)
                    for _ in b.when_less(0, seen):
                        with b.ir.if_then(is_unpacked.get()):
                            self.pack_transposed(
                                key.below(first), scratch["keys^T"], count, attrs.width
                            )
                            self.copy(value.below(first), scratch["values"], count, attrs.out)
                            is_unpacked.set(ir.Constant(I1, 0))
                        self._add_strip(top, row, rows, first, seen)
        for row in b.loop(0, height):
            self._finish(b.add(top, row), row)
        return self.frame.finish()

    def _add_strip(self, top: Index, row: Index, rows: Index, first: Index, count: Index) -> None:
        b, attrs, scratch, lanes = self.b, self.attrs, self.scratch, self.lanes
        scores, factors, totals = scratch["scores"], scratch["factors"], scratch["totals"]
        self.dot_products(
            scratch["queries"].below(row), scratch["keys^T"], scores, count, attrs.width
        )

        # The rows' peaks come first, so that their chains of latency overlap.
        peaks = scratch["peaks"]._replace(pointer=scratch["peaks"].at(0, row))
        for n in b.loop(0, rows):
            peak = Variable(b, spread(peaks.load(0, n), self.columns).value)
            for column in self.along_row(b.add(top, row, n), first, count):
                score = self.score(scores.load(n, column, self.columns))
                scores.store(n, column, score)
                peak.set(_larger(Vec(b, peak.get()), score).value)
            factors.store(0, n, _folded(Vec(b, peak.get()), _larger))
        width = 1 << (self.kernel.tiling.rows - 1).bit_length()
        old, new = peaks.load(0, 0, width), factors.load(0, 0, width)
        peaks.store(0, 0, new, self.kernel.tiling.rows)
        factors.store(0, 0, exp(old - _finite_peak(new)))
        factors.store(1, 0, _finite_peak(new))

        for n in b.loop(0, rows):
            shift = spread(factors.load(1, n), self.columns)
            total = Variable(b, self.constant(0.0, self.columns).value)
            for column in self.along_row(b.add(top, row, n), first, count):
                weight = exp(scores.load(n, column, self.columns) - shift)
                total.set((Vec(b, total.get()) + weight).value)
                scores.store(n, column, self.after_dropout(weight))
            added, own = _folded(Vec(b, total.get()), operator.add, lanes), b.add(row, n)
            totals.store(
                own, 0, rescaled_sum(totals.load(own, 0, lanes), factors.load(0, n), added)
            )

        outputs = scratch["outputs"].below(row)
        for n, column, _, value in self.product(scores, scratch["values"], count, attrs.out):
            old = outputs.load(n, column, lanes)
            outputs.store(n, column, rescaled_sum(old, factors.load(0, n), value))

    def _finish(self, query: Index, row: Index) -> None:
        scratch, (output, peaks, totals) = self.scratch, self.results
        total = _folded(scratch["totals"].load(row, 0, self.lanes), operator.add)
        total = where(total.equals(0.0), 1.0, total)
        self.copy_row(scratch["outputs"].below(row), output.below(query), self.attrs.out, 1 / total)
        peaks.store(query, 0, _finite_peak(scratch["peaks"].load(0, row)))
        totals.store(query, 0, total)
