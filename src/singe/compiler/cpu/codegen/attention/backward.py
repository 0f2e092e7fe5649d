"""Attention's gradients. A task has some blocks of keys, and computes their weights again.

The strips that see a block are queued, so that the products for its own gradients are deep.
"""

from __future__ import annotations

from llvmlite import ir

from singe.compiler.cpu.codegen.attention.blocks import Blocks, spread
from singe.compiler.cpu.codegen.maths.exponential import exp
from singe.compiler.cpu.codegen.scalars import Index, Variable
from singe.compiler.cpu.kernels import AttentionKernel
from singe.compiler.cpu.target import Target


def generate(kernel: AttentionKernel, target: Target) -> ir.Module:
    return _Backward(kernel, target).emit()


class _Backward(Blocks):
    def emit(self) -> ir.Module:
        b, attrs, block = self.b, self.attrs, self.kernel.tiling.keys
        self.clear(self.results[0], attrs.queries, attrs.width)
        with self.in_item():
            # The parts take turns, since a causal mask leaves the later blocks less work.
            for first in b.loop(b.times(self.part, block), attrs.keys, attrs.parts * block):
                self._block(first, b.least(block, b.minus(attrs.keys, first)))
        return self.frame.finish()

    def _block(self, first: Index, count: Index) -> None:
        b, kernel, attrs, scratch = self.b, self.kernel, self.attrs, self.scratch
        key, value = (x.below(first) for x in self.operands[1:3])
        self.pack_transposed(key, scratch["keys^T"], count, attrs.width)
        self.pack_transposed(value, scratch["values^T"], count, attrs.out)
        self.copy(key, scratch["keys"], count, attrs.width)
        self.clear(scratch["key gradients"], count, attrs.width)
        self.clear(scratch["value gradients"], count, attrs.out)

        queued, widest = Variable(b, b.value(0)), Variable(b, b.value(0))
        for top, rows in self.runs(0, attrs.queries, kernel.tiling.rows):
            seen = self.keys_seen(top, rows, first, count)
            for _ in b.when_less(0, seen):
                self._queue_strip(queued.get(), top, rows, first, seen, count)
                queued.set(b.value(b.add(queued.get(), rows)))
                widest.set(
                    b.ir.select(b.compare("<", widest.get(), seen), b.value(seen), widest.get())
                )
            is_full = b.compare("==", queued.get(), kernel.tiling.queries)
            with b.ir.if_then(b.ir.or_(is_full, b.compare("==", b.add(top, rows), attrs.queries))):
                self._add_queue(
                    "weights", "gradients", "value gradients", attrs.out, queued.get(), widest.get()
                )
                self._add_queue(
                    "scores", "queries", "key gradients", attrs.width, queued.get(), widest.get()
                )
                queued.set(b.value(0))
                widest.set(b.value(0))
        self.copy(scratch["key gradients"], self.results[1].below(first), count, attrs.width)
        self.copy(scratch["value gradients"], self.results[2].below(first), count, attrs.out)

    def _queue_strip(
        self, place: Index, top: Index, rows: Index, first: Index, seen: Index, count: Index
    ) -> None:
        """The weights stay undivided, and the output's gradient is divided instead."""
        b, attrs, scratch, columns = self.b, self.attrs, self.scratch, self.columns
        query, _, _, gradient, peaks, totals, alongs = (x.below(top) for x in self.operands)
        queries, gradients, weights, scores = (
            scratch[name].below(place) for name in ("queries", "gradients", "weights", "scores")
        )
        for n in b.loop(0, rows):
            share = 1 / totals.load(n)
            self.copy_row(query.below(n), queries.below(n), attrs.width)
            self.copy_row(gradient.below(n), gradients.below(n), attrs.out, share)
            scratch["factors"].store(0, n, alongs.load(n) * share)
        self.dot_products(queries, scratch["keys^T"], weights, seen, attrs.width)
        self.dot_products(gradients, scratch["values^T"], scores, seen, attrs.out)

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

        target = self.results[0].below(top)
        for n, column, used, value in self.product(scores, scratch["keys"], seen, attrs.width):
            for _ in b.when_less(n, rows):
                target.store(n, column, target.load(n, column, self.lanes, used) + value, used)

    def _add_queue(
        self, left: str, right: str, total: str, width: int, depth: Index, keys: Index
    ) -> None:
        """total += left^T @ right."""
        for top in self.b.loop(0, keys, self.kernel.tiling.rows):
            strip, target = (
                self.scratch[left].transposed().below(top),
                self.scratch[total].below(top),
            )
            for n, column, _, value in self.product(strip, self.scratch[right], depth, width):
                target.store(n, column, target.load(n, column, self.lanes) + value)
