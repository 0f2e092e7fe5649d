"""Rewrites a graph to run on a batch of items at once, with a rule for each primitive.

A batched value has the items along a new first axis. Where items disagree about a branch, both
sides run and each item takes its own. A loop runs until every item has finished.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from singe.core import dtypes
from singe.core.ops import ELEMENTWISE, REDUCTIONS, Op, StridedSlice
from singe.graph import batched_products, building, host_calls
from singe.graph.attention import Arguments
from singe.graph.building import broadcast, elementwise, full, reshape, swap_first_axes
from singe.graph.control_flow import (
    Binding,
    Carry,
    LoopParts,
    branch_node,
    input_like,
    is_control,
    results_of,
)
from singe.graph.node import Graph, Nested, Node, Source
from singe.graph.rewrite import inline_calls
from singe.graph.sizes import Size

_ALONG_AN_AXIS = (Op.ARGSORT, Op.CUMULATIVE_SUM, Op.CUMULATIVE_PROD, Op.CONCAT)
_LINEAR = (Op.ADD, Op.NEGATIVE, Op.RESHAPE, Op.PERMUTE, Op.PLACE, Op.CONCAT)


class Value(NamedTuple):
    node: Node
    is_batched: bool


@dataclasses.dataclass(frozen=True)
class Batcher:
    size: Size
    active: Node | None = None
    """Which items take part, if not all do. The others must not keep a loop running."""

    def run(self, graph: Graph, operands: Sequence[Value]) -> dict[Node, Value]:
        """The new value of each node. The graph has no composite ops but attention's."""
        values = dict(zip(graph.inputs, operands, strict=True))
        results: dict[Node, list[Value]] = {}
        for node in graph.nodes():
            if node.op is Source.INPUT:
                continue
            if node.op is Nested.RESULT:
                values[node] = results[node.inputs[0]][node.attrs]
                continue
            given = [values[x] for x in node.inputs]
            if is_control(node):
                results[node] = (self._loop if node.op is Nested.LOOP else self._branch)(
                    node, given
                )
            elif node.op is Nested.HOST:
                results[node] = self._host_call(node, given)
            elif node.op is Nested.CALL:
                results[node] = self._attention(node, given)
                values[node] = results[node][0]
            elif node.op is Op.BARRIER:
                values[node] = Value(building.barrier(given[0].node, given[1].node), given[0][1])
            elif any(x.is_batched for x in given):
                values[node] = Value(self._primitive(node, given), True)
            else:
                values[node] = Value(node.with_inputs(x.node for x in given), False)
        return values

    def outputs(self, graph: Graph, operands: Sequence[Value]) -> list[Value]:
        values = self.run(graph, operands)
        return [values[y] for y in graph.outputs]

    def whole(self, x: Value) -> Node:
        """With the axis of the items, even if they are all the same."""
        return x.node if x.is_batched else broadcast(x.node, (self.size, *x.node.shape))

    def totals(self, roots: Sequence[Node], values: dict[Node, Value]) -> list[Node]:
        """The sum of each root over the items.

        The sum moves into products, so that a shared weight's gradient is never held for each item.
        """
        nodes, linear, wanted = Graph((), tuple(roots)).nodes(), set[Node](), set(roots)
        for node in reversed(nodes):
            is_alike = node.op is not Op.ADD or node.inputs[0].shape == node.inputs[1].shape
            if node in wanted and node.op in _LINEAR and is_alike:
                linear.add(node)
                wanted.update(node.inputs)
        totals: dict[Node, Node] = {}
        for node in filter(wanted.__contains__, nodes):
            if node in linear:
                totals[node] = node.with_inputs(totals[x] for x in node.inputs)
            elif node.op in batched_products.SUMMED and values[node].is_batched:
                operands = [self.whole(values[x]) for x in node.inputs]
                found = batched_products.SUMMED[node.op](node, *operands)
                totals[node] = found or building.sum_of_items(values[node].node)
            else:
                totals[node] = building.sum_of_items(self.whole(values[node]))
        return [totals[node] for node in roots]

    def _primitive(self, node: Node, given: list[Value]) -> Node:
        op, attrs, shape = node.op, node.attrs, (self.size, *node.shape)

        def batched(operands: Sequence[Node], attrs: Any = None) -> Node:
            return Node(op, tuple(operands), shape, node.dtype, attrs, node.origin)

        if op in ELEMENTWISE or op is Op.BROADCAST:
            return batched([_aligned(x, len(node.shape)) for x in given])
        if op in batched_products.RULES:
            flags = [x.is_batched for x in given]
            return batched_products.RULES[op](node, shape, *(x.node for x in given), *flags)
        wholes = list(map(self.whole, given))
        if op in REDUCTIONS:
            return batched(wholes, tuple(axis + 1 for axis in attrs))
        if op in _ALONG_AN_AXIS:
            return batched(wholes, attrs + 1)
        match op:
            case Op.RESHAPE | Op.RANDOM_BITS:
                return batched(wholes)
            case Op.PERMUTE:
                return batched(wholes, (0, *(axis + 1 for axis in attrs)))
            case Op.SLICE | Op.PLACE:
                return batched(wholes, StridedSlice((0, *attrs.starts), (1, *attrs.steps)))
            case Op.GATHER:
                return batched(list(map(_with_leading_axis, given)), attrs + 1)
            case Op.SCATTER | Op.SCATTER_ADD:
                return batched([wholes[0], _with_leading_axis(given[1]), wholes[2]], attrs + 1)
        raise NotImplementedError(f"vmap has no rule for {op}")

    def _attention(self, node: Node, given: list[Value]) -> list[Value]:
        """It stays one op, since its leading axes broadcast."""
        call = node.with_inputs(x.node for x in given)
        if is_batched := any(x.is_batched for x in given):
            query = node.attrs.body.inputs[-len(Arguments.of(node, node.inputs).matrices)]
            # The queries carry the items' axis, whichever operand differs between them.
            pairs = zip(given, node.attrs.body.inputs, strict=True)
            given = [Value(self.whole(x), True) if own is query else x for x, own in pairs]
            operands = tuple(map(_with_leading_axis, given))
            inputs = tuple(map(input_like, operands))
            insides = [
                Value(x if flag else reshape(x, x.shape[1:]), flag)
                for x, (_, flag) in zip(inputs, given, strict=True)
            ]
            outputs = self.outputs(inline_calls(node.attrs.body), insides)
            body = Graph(inputs, tuple(map(self.whole, outputs)))
            attrs, first = node.attrs._replace(body=body), body.outputs[0]
            call = Node(node.op, operands, first.shape, first.dtype, attrs, node.origin)
        return [Value(y, is_batched) for y in (call, *results_of(call)[1:])]

    def _host_call(self, node: Node, given: list[Value]) -> list[Value]:
        call = node.attrs
        if call.is_callback and self.active is not None:
            mask = _aligned(Value(self.active, True), len(node.inputs[0].shape))
            given[0] = Value(elementwise(Op.AND, self.whole(given[0]), mask), True)
        if not any(x.is_batched for x in given):
            return [Value(y, False) for y in results_of(node.with_inputs(x.node for x in given))]
        if call.native and call.native.solves and not given[0].is_batched:
            solution, status = host_calls.solved_together(node, given[0].node, given[1].node)
            return [Value(solution, True), Value(status, False)]
        rest = map(_with_leading_axis if call.is_callback else self.whole, given[1:])
        call = call._replace(results=tuple(((self.size, *s), t) for s, t in call.results))
        new = host_calls.host_node(call, [self.whole(given[0]), *rest], node.origin)
        return [Value(y, True) for y in results_of(new)]

    def _branch(self, node: Node, given: list[Value]) -> list[Value]:
        predicate, *operands = given
        if predicate.is_batched:
            masks = predicate.node, building.negation(predicate.node)
            chosen, other = (
                self._only(mask).outputs(body, operands)
                for mask, body in zip(masks, node.attrs.bodies, strict=True)
            )
            return [self._select(predicate.node, *pair) for pair in zip(chosen, other, strict=True)]
        inner, mask = self._inside()
        inputs = [x._replace(node=input_like(x.node)) for x in operands]
        sides = [inner.outputs(body, inputs) for body in node.attrs.bodies]
        flags = [a.is_batched or b.is_batched for a, b in zip(*sides, strict=True)]
        insides = (*(x.node for x in inputs), *(x.inside for x in mask))
        bodies = (Graph(insides, tuple(map(self._as, side, flags))) for side in sides)
        outsides = [*(x.node for x in operands), *(x.outside for x in mask)]
        new = branch_node(predicate.node, outsides, bodies, node.origin)
        return list(map(Value, results_of(new), flags))

    def _loop(self, node: Node, given: list[Value]) -> list[Value]:
        loop = node.attrs
        end = loop.carries + loop.scanned
        starts, count = given[: loop.carries], given[-1] if loop.is_counted else None
        if loop.stops and self.active is not None:
            starts[0] = Value(elementwise(Op.AND, self.active, starts[0].node), True)
        sequences = [swap_first_axes(x) if flag else x for x, flag in given[loop.carries : end]]
        scanned = [Binding(x, Node(Source.INPUT, (), x.shape[1:], x.dtype)) for x in sequences]
        captured = [Binding(x, input_like(x)) for x, _ in given[end : len(loop.body.inputs)]]
        flags = [x.is_batched for x in starts]
        others = [
            Value(b.inside, x[1])
            for b, x in zip(scanned + captured, given[loop.carries :], strict=False)
        ]
        while True:  # a carry is batched if it starts or becomes so
            is_ragged = (loop.stops and flags[0]) or bool(count and count.is_batched)
            flags = [flag or is_ragged for flag in flags]
            outsides = list(map(self._as, starts, flags))
            insides = [Value(input_like(x), flag) for x, flag in zip(outsides, flags, strict=True)]
            inner, mask = self._inside()
            parts = LoopParts(
                [], scanned, captured + mask, [], loop.length, loop.reverse, loop.stops
            )
            parts.count = count.node if count else None
            running = _running_items(parts, insides[0].node) if is_ragged else None
            outputs = (inner._only(running) if running else inner).outputs(
                loop.body, insides + others
            )
            if all(flag or not y.is_batched for flag, y in zip(flags, outputs, strict=False)):
                break
            flags = [flag or y.is_batched for flag, y in zip(flags, outputs, strict=False)]

        if running:
            outputs[: loop.carries] = map(self._select, [running] * len(flags), outputs, insides)
        followings = list(map(self._as, outputs, flags))
        if running and loop.stops:
            anyone = building.any_item(outsides[0])
            parts.carries = [Carry(anyone, input_like(anyone), building.any_item(followings[0]))]
        added = len(parts.carries)
        parts.carries += map(Carry, outsides, (x.node for x in insides), followings)
        parts.stacked = [y.node for y in outputs[loop.carries :]]
        results = results_of(parts.node(node.origin))[added:]
        stacks = zip(results[loop.carries :], outputs[loop.carries :], strict=True)
        return [
            *map(Value, results, flags),
            *(Value(swap_first_axes(y) if flag else y, flag) for y, (_, flag) in stacks),
        ]

    def _as(self, x: Value, is_batched: bool) -> Node:
        return self.whole(x) if is_batched else x.node

    def _only(self, mask: Node) -> Batcher:
        active = mask if self.active is None else elementwise(Op.AND, self.active, mask)
        return Batcher(self.size, active)

    def _inside(self) -> tuple[Batcher, list[Binding]]:
        """The batcher for a body, and the operand that it adds to that."""
        if self.active is None:
            return self, []
        inside = input_like(self.active)
        return Batcher(self.size, inside), [Binding(self.active, inside)]

    def _select(self, mask: Node, chosen: Value, other: Value) -> Value:
        if chosen == other:
            return chosen
        shape = (self.size, *chosen.node.shape[chosen.is_batched :])
        condition = _aligned(Value(mask, True), len(shape) - 1)
        operands = condition, chosen.node, other.node
        return Value(
            Node(Op.WHERE, operands, shape, chosen.node.dtype, None, other.node.origin), True
        )


def _running_items(parts: LoopParts, first_carry: Node) -> Node:
    """Which items take part in an iteration. With a count for each, the loop gains an index."""
    if parts.count is None:
        return first_carry
    counts, one = parts.count, full(1, dtypes.int64)
    most = Node(Op.MAX, (counts,), (1,), counts.dtype, (0,), counts.origin)
    parts.count = full(0, dtypes.int64) if counts.shape == (0,) else reshape(most, ())
    index, limits = input_like(one), input_like(counts)
    if parts.reverse:
        start, following = (elementwise(Op.SUBTRACT, x, one) for x in (parts.count, index))
    else:
        start, following = full(0, dtypes.int64), elementwise(Op.ADD, index, one)
    parts.carries = [Carry(start, index, following)]
    parts.captured = [*parts.captured, Binding(counts, limits)]
    return Node(Op.LESS, (index, limits), counts.shape, dtypes.bool_)


def _aligned(x: Value, rank: int) -> Node:
    """In a shape that broadcasts against a batch of items of this rank."""
    if not x.is_batched:
        return x.node
    size, *item = x.node.shape
    return reshape(x.node, (size, *[1] * (rank - len(item)), *item))


def _with_leading_axis(x: Value) -> Node:
    return x.node if x.is_batched else reshape(x.node, (1, *x.node.shape))
