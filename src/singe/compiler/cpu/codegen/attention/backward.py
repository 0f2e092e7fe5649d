"""Attention's gradients. A task has some blocks of keys, and computes their weights again.

The strips that see a block are queued, so that the products for its own gradients are deep.
"""

from __future__ import annotations

from llvmlite import ir

from singe.compiler.cpu.codegen.attention.blocks import Blocks
from singe.compiler.cpu.codegen.attention.matrices import Matrix, spread
from singe.compiler.cpu.codegen.maths.exponential import exp
from singe.compiler.cpu.codegen.scalars import Index, Variable
from singe.compiler.cpu.kernels import AttentionKernel
from singe.compiler.cpu.target import Target


def generate(kernel: AttentionKernel, target: Target) -> ir.Module:
    return _Backward(kernel, target).emit()


class _Backward(Blocks):
    def emit(self) -> ir.Module:
        b, attrs, block = self.b, self.attrs, self.tiling.keys
        self.results[0].fill(attrs.queries)
        with self.in_item():
            # The parts take turns, since a causal mask leaves the later blocks less work.
            for first in b.loop(b.times(self.part, block), attrs.keys, attrs.parts * block):
                self._block(first, b.least(block, b.minus(attrs.keys, first)))
        return self.frame.finish()

    def _block(self, first: Index, count: Index) -> None:
        b, scratch, pack, prefetch = self.b, self.scratch, self.multiplier.pack, self.prefetcher()
        key, value = (x.below(first) for x in self.operands[1:3])
        pack(key.transposed(), scratch["keys^T"], key.width, count)
        pack(value.transposed(), scratch["values^T"], value.width, count)
        pack(key, scratch["keys"], count, key.width)
        sums = scratch["key gradients"], scratch["value gradients"]
        for total in sums:
            total.fill(count)

        queued, widest = Variable(b, b.value(0)), Variable(b, b.value(0))
        for top, rows in self.runs(0, self.attrs.queries, self.tiling.rows):
            prefetch(top)
            seen = self.keys_seen(top, rows, first, count)
            for _ in b.when_less(0, seen):
                self._queue_strip(queued.get(), top, rows, first, seen, count)
                queued.set(b.add(queued.get(), rows))
                is_wider = b.compare("<", widest.get(), seen)
                widest.set(b.ir.select(is_wider, b.value(seen), widest.get()))
            is_full = b.compare("==", queued.get(), self.tiling.queries)
            is_last = b.compare("==", b.add(top, rows), self.attrs.queries)
            with b.ir.if_then(b.ir.or_(is_full, is_last)):
                size = queued.get(), widest.get()
                self._add_queue(sums[0], scratch["scores"], scratch["queries"], *size)
                self._add_queue(sums[1], scratch["weights"], scratch["gradients"], *size)
                queued.set(b.value(0))
                widest.set(b.value(0))
        for result, total in zip(self.results[1:], sums, strict=True):
            result.below(first).copy(total, count)

    def _queue_strip(
        self, place: Index, top: Index, rows: Index, first: Index, seen: Index, count: Index
    ) -> None:
        """The weights stay undivided, and the output's gradient is divided instead."""
        b, scratch, columns = self.b, self.scratch, self.columns
        query, _, _, gradient, peaks, totals, alongs = (x.below(top) for x in self.operands)
        queries, gradients, weights, scores = (
            scratch[name].below(place) for name in ("queries", "gradients", "weights", "scores")
        )
        target = self.results[0].below(top)
        queries.copy(query, rows)
        for n in b.loop(0, rows):
            share = 1 / totals.load(n)
            gradients.below(n).copy(gradient.below(n), 1, share)
            scratch["factors"].store(0, n, alongs.load(n) * share)
        for matrix in (query, gradient, target):
            matrix.below(rows).prefetch(self.tiling.rows)
        self.dot_products(queries, scratch["keys^T"], weights, seen)
        self.dot_products(gradients, scratch["values^T"], scores, seen)

        for n in b.loop(0, rows):
            peak = spread(peaks.load(n), columns)
            along = spread(scratch["factors"].load(0, n), columns)
            for column in self.along_row(b.add(top, n), first, seen):
                weight = exp(self.score(weights.load(n, column, columns)) - peak)
                slope = self.after_dropout(scores.load(n, column, columns)) - along
                weights.store(n, column, self.after_dropout(weight))
                scores.store(n, column, self.scaled(weight * slope))
            for column in b.loop(seen, count, columns):
                for hidden in (weights, scores):
                    hidden.store(n, column, self.constant(0.0, columns))

        sums = self.weighted_sums(scores, scratch["keys"], seen, count, target.width)
        for n, column, used, value in sums:
            for _ in b.when_less(n, rows):
                target.add(n, column, value, used)

    def _add_queue(
        self, total: Matrix, weights: Matrix, rows: Matrix, depth: Index, keys: Index
    ) -> None:
        """total += weights^T @ rows."""
        multiplier, scratch = self.multiplier, self.scratch
        left = weights.transposed()
        left = multiplier.left(left, scratch["rounded left"], depth, self.tiling.keys)
        right = multiplier.right(rows, scratch["rounded right"], depth)
        for top in self.b.loop(0, keys, self.tiling.rows):
            for n, column, _, value in multiplier.product(
                left.below(top), right, depth, rows.width
            ):
                total.add(self.b.add(top, n), column, value)
