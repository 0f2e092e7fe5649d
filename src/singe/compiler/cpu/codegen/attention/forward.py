"""Attention's output. A task has some queries, whose softmax it updates with each block of keys."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from llvmlite import ir

from singe.compiler.cpu.codegen.attention.blocks import Blocks
from singe.compiler.cpu.codegen.attention.matrices import spread
from singe.compiler.cpu.codegen.builder import width_of
from singe.compiler.cpu.codegen.maths.exponential import exp
from singe.compiler.cpu.codegen.maths.vectors import Vec, fma, where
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


def _rescaled_sum(old: Vec, factor: Vec, new: Vec) -> Vec:
    return fma(old, spread(factor, width_of(new.value)), new)


class _Forward(Blocks):
    def emit(self) -> ir.Module:
        b, scratch, (top, bottom) = self.b, self.scratch, self.frame.ranges[-2]
        height, prefetch = b.minus(bottom, top), self.prefetcher()
        scratch["queries"].copy(self.operands[0].below(top), height)
        scratch["outputs"].fill(height)
        scratch["totals"].fill(height)
        scratch["peaks"].fill(1, -math.inf)
        with self.in_item():
            for first, count in self.runs(0, self.attrs.keys, self.tiling.keys):
                is_unpacked = Variable(b, I1(1))
                for row, rows in self.runs(0, height, self.tiling.rows):
                    prefetch(row)
                    seen = self.keys_seen(b.add(top, row), rows, first, count)
                    for _ in b.when_less(0, seen):
                        with b.ir.if_then(is_unpacked.get()):
                            self._pack(first, count)
                            is_unpacked.set(I1(0))
                        self._weigh(top, row, rows, first, seen)
                        self._add_values(row, seen, count)
        for row in b.loop(0, height):
            self._finish(b.add(top, row), row)
        return self.frame.finish()

    def _pack(self, first: Index, count: Index) -> None:
        key, value = (x.below(first) for x in self.operands[1:])
        self.multiplier.pack(key.transposed(), self.scratch["keys^T"], key.width, count)
        self.multiplier.pack(value, self.scratch["values"], count, value.width)

    def _weigh(self, top: Index, row: Index, rows: Index, first: Index, count: Index) -> None:
        """Leaves a strip's undivided weights, and the factors for its earlier sums."""
        b, scratch, lanes, columns = self.b, self.scratch, self.lanes, self.columns
        scores, peaks, factors, totals = (
            scratch[name] for name in ("scores", "peaks", "factors", "totals")
        )
        self.dot_products(scratch["queries"].below(row), scratch["keys^T"], scores, count)

        # All the rows' peaks come first, so that their chains of latency overlap.
        for n in b.loop(0, rows):
            peak = Variable(b, spread(peaks.load(0, b.add(row, n)), columns).value)
            for column in self.along_row(b.add(top, row, n), first, count):
                score = self.score(scores.load(n, column, columns))
                scores.store(n, column, score)
                peak.set(_larger(Vec(b, peak.get()), score).value)
            factors.store(0, n, _folded(Vec(b, peak.get()), _larger))
        old, new = peaks.load(0, row, factors.width), factors.load(0, 0, factors.width)
        peaks.store(0, row, new, self.tiling.rows)
        factors.store(0, 0, exp(old - _finite_peak(new)))
        factors.store(1, 0, _finite_peak(new))

        for n in b.loop(0, rows):
            shift = spread(factors.load(1, n), columns)
            total = Variable(b, self.constant(0.0, columns).value)
            for column in self.along_row(b.add(top, row, n), first, count):
                weight = exp(scores.load(n, column, columns) - shift)
                total.set((Vec(b, total.get()) + weight).value)
                scores.store(n, column, self.after_dropout(weight))
            added, own = _folded(Vec(b, total.get()), operator.add, lanes), b.add(row, n)
            old = totals.load(own, 0, lanes)
            totals.store(own, 0, _rescaled_sum(old, factors.load(0, n), added))

    def _add_values(self, row: Index, seen: Index, count: Index) -> None:
        scratch, outputs = self.scratch, self.scratch["outputs"].below(row)
        sums = self.weighted_sums(scratch["scores"], scratch["values"], seen, count, outputs.width)
        for n, column, _, value in sums:
            old = outputs.load(n, column, self.lanes)
            outputs.store(n, column, _rescaled_sum(old, scratch["factors"].load(0, n), value))

    def _finish(self, query: Index, row: Index) -> None:
        scratch, (output, peaks, totals) = self.scratch, self.results
        total = _folded(scratch["totals"].load(row, 0, self.lanes), operator.add)
        total = where(total.equals(0.0), 1.0, total)
        output.below(query).copy(scratch["outputs"].below(row), 1, 1 / total)
        peaks.store(query, 0, _finite_peak(scratch["peaks"].load(0, row)))
        totals.store(query, 0, total)
