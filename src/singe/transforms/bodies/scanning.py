"""A traced loop over flat lists of tensors, and the loop that computes its gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from singe.core import dtypes
from singe.core.errors import GradientError
from singe.graph import control_flow
from singe.graph.batching import Batcher, Value
from singe.graph.control_flow import Binding, LoopParts, copied, input_like, results_of
from singe.graph.free_sizes import is_free, symbolic
from singe.graph.node import Graph, Node
from singe.graph.residuals import Residuals, accumulated
from singe.graph.rewrite import inline_calls
from singe.tensor import dispatch
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic
from singe.tensor.tape import PartialGradients, TapeNode
from singe.transforms.bodies.body import Body, Input, current_trace, on_tape, results_in_trace
from singe.transforms.bodies.effects import Failures

STEPS = 1
"""In a loop that stops by itself, the carry that counts the iterations."""


class Carried(NamedTuple):
    outer: Tensor
    inner: Tensor
    following: Tensor


@dataclasses.dataclass
class TracedLoop:
    """`graph.node.Loop` says what the settings mean. The results are the carries and the stacks."""

    body: Body
    carries: list[Carried]
    scanned: list[Input]
    stacked: list[Tensor]
    length: Any
    reverse: bool = False
    stops: bool = False
    count: Tensor | None = None
    has_failed: Tensor | None = None
    """The body's input from `effects.earlier_failure`."""

    @property
    def outputs(self) -> list[Tensor]:
        return [*(carry.following for carry in self.carries), *self.stacked]

    @property
    def may_not_run(self) -> bool:
        """Whether the number of iterations is zero, or known only when the program runs."""
        return self.stops or self.count is not None or is_free(self.length) or not self.length

    def carry(self, outer: Tensor, inner: Tensor, following: Tensor) -> int:
        """Add a carry, and return its position."""
        self.carries.append(Carried(outer, inner, following))
        return len(self.carries) - 1

    def carry_failures(self) -> tuple[Failures, slice]:
        """Keep the first failure among the body's checks. It ends a loop that stops by itself."""
        body, failures, start = self.body, Failures([]), len(self.carries)
        new = failures.outputs_of(body)
        if failures.errors:
            zero = creation.zeros((), dtype=dtypes.int64)
            old = [body.input((), dtypes.int64) for _ in new]
            with body.trace.recording():
                for kept, own in zip(old, new, strict=True):
                    self.carry(zero, kept, logic.where(old[0] == 0, own, kept))
                if self.stops:
                    go = self.carries[0]
                    self.carries[0] = go._replace(following=go.following & (new[0] == 0))
        reported = slice(start, len(self.carries))
        if self.has_failed is not None:
            no = creation.zeros((), dtype=dtypes.bool_)
            if failures.errors:
                self.carry(no, self.has_failed, body.call(self.carries[start].following.__ne__, 0))
            else:
                body.bound(no, self.has_failed._data)
        return failures, reported

    def run(self) -> list[Tensor]:
        body, first = self.body, len(self.carries)
        operands = [*(Input(*carry[:2]) for carry in self.carries), *self.scanned]
        outsides = dispatch.nodes_of(body.name, [x.outer for x in operands])
        insides, roots = [x.inner._data for x in operands], body.nodes(self.outputs)
        parts = LoopParts(
            list(map(control_flow.Carry, outsides[:first], insides, roots)),
            list(map(Binding, outsides[first:], insides[first:])),
            body.captured(roots, insides),
            roots[first:],
            symbolic(self.length),
            self.reverse,
            self.stops,
            None if self.count is None else dispatch.nodes_of(body.name, [self.count])[0],
        )
        results = results_in_trace(results_of(parts.node(current_trace().origin)))
        sides = [(body, self.outputs)]
        if self.may_not_run:  # the results are then the first carries
            sides.append((body, [carry.inner for carry in self.carries]))
        return on_tape(results, sides, operands, self._gradients)

    def sources(self, positions: Iterable[int]) -> set[int]:
        """The carries through which the history of these outputs leads into earlier iterations."""
        found, outputs, given = set[int](), self.outputs, set(positions)
        while True:
            history = set(self.body.history(outputs[n] for n in given | found))
            more = {n for n, carry in enumerate(self.carries) if carry.inner._node in history}
            if more <= found:
                return found
            found |= more

    def _gradients(self, grads: PartialGradients, create_graph: bool) -> dict[TapeNode, Tensor]:
        return _Backward(self, grads, create_graph).run()


class _Backward:
    """Visits the iterations in the opposite order. Its body is the pullback of the forward one."""

    def __init__(self, forward: TracedLoop, grads: PartialGradients, create_graph: bool) -> None:
        body, outputs = forward.body, forward.outputs
        if forward.length is None:
            raise _unbounded(body.name)
        self._forward, self._body, self._create_graph = forward, body, create_graph
        self._loop = loop = TracedLoop(body, [], [], [], forward.length, not forward.reverse)
        seeds = {
            n: body.input(outputs[n].shape, outputs[n].dtype, tracked=create_graph)
            for n in sorted(forward.sources(grads).union(grads))
        }
        found = body.pullback(((outputs[n], seed) for n, seed in seeds.items()), create_graph)

        self._carried: dict[TapeNode | None, int] = {}
        """For each end whose gradient is a carry of this loop, the position of that."""
        for n, seed in seeds.items():
            if n >= len(forward.carries):
                loop.scanned.append(Input(grads[n], seed))
                continue
            zeros = creation.zeros(seed.shape, dtype=seed.dtype)
            end = forward.carries[n].inner._node
            following = found.pop(end) if end and end in found else body.zeros_like(seed)
            self._carried[end] = loop.carry(grads.get(n, zeros), seed, following)
        self._stacked = [end for x in forward.scanned if (end := x.inner._node) and end in found]
        loop.stacked = [found.pop(end) for end in self._stacked]
        self._terms = found
        """What an iteration adds to the gradient of each tensor that all iterations share."""
        self._after: dict[TapeNode, Node] = {}
        """The parts of those terms that are added up after the loop."""

    def run(self) -> dict[TapeNode, Tensor]:
        loop, forward, body = self._loop, self._forward, self._body
        failures, reported = loop.carry_failures()
        if self._create_graph:
            saved = [carry.inner for carry in forward.carries]
            for end, term in self._terms.items():
                total = body.input(end.shape, end.dtype, tracked=True)
                zeros = creation.zeros(end.shape, dtype=end.dtype)
                self._carried[end] = loop.carry(zeros, total, body.call(total.__add__, term))
            insides = saved
        else:
            saved, insides = self._save_residuals()

        results = dataclasses.replace(forward, stacked=saved).run()
        stacks = results[len(forward.carries) :]
        loop.count = results[STEPS] if forward.stops else forward.count
        loop.scanned += [*map(Input, stacks, insides), *forward.scanned]
        if not self._create_graph:
            loop.scanned = [Input(x.detach(), inner.detach()) for x, inner in loop.scanned]
        results = loop.run()
        if failures.errors:
            failures.report(*results[reported])

        rows = results[len(loop.carries) :]
        found = {end: results[n] for end, n in self._carried.items() if end}
        found |= zip(self._stacked, rows, strict=False)
        if self._after:
            stacked = [*map(Input, stacks, saved), *forward.scanned]
            stacked += map(Input, rows[len(self._stacked) :], self._deferred)
            for end, total in zip(self._after, self._totals(stacked), strict=True):
                found[end] = found[end] + total if end in found else total
        return found

    def _save_residuals(self) -> tuple[list[Tensor], list[Tensor]]:
        """The values for the forward loop to stack, and the inputs that now replace them."""
        loop, forward, body = self._loop, self._forward, self._body
        terms = dict(zip(self._terms, body.nodes(list(self._terms.values())), strict=True))
        groups: list[Sequence[Carried | Input]] = [
            [*loop.carries, *loop.scanned],
            forward.carries,
            forward.scanned,
        ]
        residuals = Residuals(
            [*body.nodes(loop.outputs), *terms.values()],
            *([x.inner._data for x in inputs] for inputs in groups),
        )
        is_whole = not forward.stops and forward.count is None  # or some rows are never written
        for end in sorted(terms, key=lambda end: -len(end.shape)):  # weights before their biases
            inside, after = residuals.split(terms[end]) if is_whole else (terms[end], None)
            if after is not None:
                self._after[end] = after
            if inside is not None:
                total = body.input(end.shape, dtypes.widened(end.dtype))
                following = self._tensor(accumulated(total._data, inside))
                zeros = creation.zeros(end.shape, dtype=total.dtype)
                self._carried[end] = loop.carry(zeros, total, following)
        self._deferred = list(map(self._tensor, residuals.deferred))
        loop.stacked += self._deferred

        roots = body.nodes(loop.outputs)
        residuals.save_for(roots)
        inputs = {node: input_like(node) for node in residuals.saved}
        outputs = list(map(self._tensor, copied(roots, inputs)))
        loop.stacked = outputs[len(loop.carries) :]
        loop.carries = [
            c._replace(following=y) for c, y in zip(loop.carries, outputs, strict=False)
        ]
        return list(map(self._tensor, inputs)), list(map(self._tensor, inputs.values()))

    def _totals(self, stacked: Sequence[Input]) -> list[Tensor]:
        """The sums over all iterations of the deferred terms, from the stacks of their operands."""
        body = self._body
        inputs = {x.inner._data: input_like(x.inner._data) for x in stacked}
        outsides = dispatch.nodes_of(body.name, [x.outer for x in stacked])
        roots = copied(list(self._after.values()), inputs)
        captured = body.captured(roots, inputs.values())
        graph = Graph((*inputs.values(), *(x.inside for x in captured)), tuple(roots))
        operands = [
            *(Value(x, True) for x in outsides),
            *(Value(x.outside, False) for x in captured),
        ]
        graph, batcher = inline_calls(graph), Batcher(symbolic(self._forward.length))
        return results_in_trace(batcher.totals(graph.outputs, batcher.run(graph, operands)))

    def _tensor(self, node: Node) -> Tensor:
        return dispatch.traced(self._body.trace, node)


def _unbounded(name: str) -> GradientError:
    return GradientError(
        f"{name}: a gradient through this loop needs room for the values of each step. Give it "
        "max_steps, or detach() its result."
    )
