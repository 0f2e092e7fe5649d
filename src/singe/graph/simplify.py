"""Tidies a graph that has loops and branches, before it is compiled, interpreted or exported.

A gradient rule repeats the forward loop, to stack the values that it needs. Merging turns the two
into one loop, pruning drops what nothing reads, and hoisting takes out what never changes.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import TypeVar

from singe.core.ops import VIEWS, Op
from singe.graph.control_flow import (
    Binding,
    LoopParts,
    all_nodes,
    applied,
    bodies_of,
    branch_node,
    copied,
    has_value,
    input_like,
    is_control,
    map_bodies,
    result_of,
)
from singe.graph.node import Graph, Nested, Node, Source, ancestors
from singe.graph.rewrite import Rewriter, transform

T = TypeVar("T", bound=Hashable)


def simplified(graph: Graph) -> Graph:
    if not any(map(is_control, graph.nodes())):
        return graph
    return _hoisted(_pruned(merged(graph)))


# Merging.


def merged(graph: Graph) -> Graph:
    """The graph with equal nodes merged, and loops or branches that differ only in results."""
    return _Merger().rewrite(graph)


class _Merger(Rewriter):
    def __init__(self) -> None:
        super().__init__([])
        self._controls: dict[Hashable, list[Node]] = collections.defaultdict(list)
        self._positions: dict[Node, list[int]] = {}
        """For each old loop or branch, where its results are among those of the new one."""

    def rebuild(self, node: Node, operands: list[Node]) -> Node:
        if node.op is Nested.RESULT and is_control(node.inputs[0]):
            return self.like(node, node.op, operands, self._positions[node.inputs[0]][node.attrs])
        if node.op is Source.CONSTANT:
            return node
        if not is_control(node):
            return super().rebuild(node, operands)
        new = node.with_inputs(operands)
        if node.op is Nested.LOOP:
            parts = LoopParts.of(node.attrs, operands)
            key = node.attrs[3:], parts.count, *operands[: len(parts.carries)]
            join = _joined_loops
        else:
            key, join = (operands[0],), _joined_branches
        alike = self._controls[key]
        ready = [old for old in alike if all(x.serial < old.serial for x in operands)]
        for old in [*ready, new]:  # joined with itself, a node loses its repeated parts
            if joined := join(old, new):
                # Results are only added, so the nodes that pick the earlier ones stay right.
                both, self._positions[node] = joined
                old.inputs, old.attrs = both.inputs, both.attrs
                break
        if old is new:
            alike.append(new)
        return old


def _joined_loops(old: Node, new: Node) -> tuple[Node, list[int]] | None:
    """One loop with the results of both, and the positions of `new`'s, if their carries agree."""
    first, second = (LoopParts.of(node.attrs, node.inputs) for node in (old, new))
    scanned, captured = (
        {x.outside: input_like(x.inside) for x in bindings}
        for bindings in (first.scanned + second.scanned, first.captured + second.captured)
    )
    insides = [carry.inside for carry in first.carries]

    def outputs_of(node: Node, parts: LoopParts) -> list[Node]:
        rest = [scanned[x.outside] for x in parts.scanned]
        return applied(node.attrs.body, insides + rest + [captured[x] for x, _ in parts.captured])

    kept = [] if old is new else outputs_of(old, first)
    outputs = merged(Graph((), (*kept, *outputs_of(new, second)))).outputs
    own, added, carries = outputs[: len(kept)], outputs[len(kept) :], len(insides)
    if own and own[:carries] != added[:carries]:
        return None
    stacked = _extended(own[carries:], added[carries:])
    first.set_outputs([*added[:carries], *stacked])
    first.scanned, first.captured = (
        list(map(Binding._make, x.items())) for x in (scanned, captured)
    )
    positions = [*range(carries), *(carries + stacked.index(y) for y in added[carries:])]
    return first.node(old.origin), positions


def _joined_branches(old: Node, new: Node) -> tuple[Node, list[int]]:
    inputs = {x: input_like(x) for x in (*old.inputs[1:], *new.inputs[1:])}
    sides = []
    for side in range(2):
        outputs = (
            applied(node.attrs.bodies[side], [inputs[x] for x in node.inputs[1:]])
            for node in dict.fromkeys((old, new))
        )
        sides.append(merged(Graph((), tuple(y for own in outputs for y in own))).outputs)
    pairs = list(zip(*sides, strict=True))
    kept = len(pairs) - len(new.attrs.bodies[0].outputs)
    added = pairs[kept:]
    distinct = _extended(pairs[:kept], added)
    bodies = (Graph(tuple(inputs.values()), tuple(p[side] for p in distinct)) for side in range(2))
    node = branch_node(old.inputs[0], list(inputs), bodies, old.origin)
    return node, [distinct.index(pair) for pair in added]


def _extended(kept: Sequence[T], added: Sequence[T]) -> list[T]:
    """Those that are kept stay in their places, even if they have turned out to be equal."""
    known = set(kept)
    return [*kept, *(x for x in dict.fromkeys(added) if x not in known)]


# Pruning.


def _pruned(graph: Graph) -> Graph:
    """Without the results, carries and operands of loops and branches that nothing needs."""
    nodes = graph.nodes()
    needed = {*graph.outputs, *(x for check in graph.checks for x in check[:2])}
    used: dict[Node, set[int]] = collections.defaultdict(set)
    smaller: dict[Node, tuple[Node, dict[int, int | Node]]] = {}
    for node in reversed(nodes):
        if node in needed:
            if node.op is Nested.RESULT:
                used[node.inputs[0]].add(node.attrs)
            if is_control(node):
                prune = _pruned_loop if node.op is Nested.LOOP else _pruned_branch
                smaller[node] = prune(node, used[node])
                needed.update(x for x in smaller[node][1].values() if isinstance(x, Node))
            needed.update(smaller.get(node, [node])[0].inputs)
    new: dict[Node, Node] = {}

    def change(node: Node, operands: list[Node]) -> Node:
        if node not in needed or isinstance(node.op, Source):
            new[node] = node
        elif node.op is Nested.RESULT and is_control(node.inputs[0]):
            place = smaller[node.inputs[0]][1][node.attrs]
            new[node] = new[place] if isinstance(place, Node) else result_of(operands[0], place)
        else:
            model = smaller.get(node, [node])[0]
            new[node] = model.with_inputs(new[x] for x in model.inputs)
        return new[node]

    return transform(graph, change)


def _pruned_loop(node: Node, used: set[int]) -> tuple[Node, dict[int, int | Node]]:
    """The smaller loop, and for each used result its new position or the operand that it equals."""
    parts = LoopParts.of(node.attrs, node.inputs)
    carries, outputs = parts.carries, parts.outputs
    fixed = {n for n, carry in enumerate(carries) if carry.following is carry.inside}
    fixed -= {0} if parts.stops else set()
    live = (used - fixed) | ({0} if parts.stops else set())
    while True:
        kept = sorted(live)
        body = _pruned(Graph((), tuple(outputs[n] for n in kept)))
        read = set(body.nodes())
        live |= {n for n, carry in enumerate(carries) if carry.inside in read} - fixed
        if len(live) == len(kept):
            break
    parts.captured += [Binding(*carries[n][:2]) for n in sorted(fixed)]
    parts.carries = [carries[n] for n in kept if n < len(carries)]
    parts.scanned = [x for x in parts.scanned if x.inside in read]
    parts.captured = [x for x in parts.captured if x.inside in read]
    parts.set_outputs(body.outputs)
    places = {n: carries[n].outside if n in fixed else kept.index(n) for n in used}
    return parts.node(node.origin), places


def _pruned_branch(node: Node, used: set[int]) -> tuple[Node, dict[int, int | Node]]:
    kept = sorted(used)
    bodies = [
        _pruned(Graph(b.inputs, tuple(b.outputs[n] for n in kept))) for b in node.attrs.bodies
    ]
    read = {x for body in bodies for x in body.nodes()}
    places = [n for n in range(len(node.inputs) - 1) if any(b.inputs[n] in read for b in bodies)]
    bodies = [Graph(tuple(body.inputs[n] for n in places), body.outputs) for body in bodies]
    smaller = branch_node(node.inputs[0], [node.inputs[n + 1] for n in places], bodies, node.origin)
    return smaller, {n: kept.index(n) for n in used}


# Hoisting.


def _hoisted(graph: Graph) -> Graph:
    """With the work that is the same in every iteration done once, before its loop."""

    def change(node: Node, operands: list[Node]) -> Node:
        if node.op is Nested.LOOP:
            parts = LoopParts.of(map_bodies(node, _hoisted), operands)
            _hoist_from(parts)
            return parts.node(node.origin)
        if isinstance(node.op, Source):
            return node
        attrs = map_bodies(node, _hoisted)
        return Node(node.op, tuple(operands), node.shape, node.dtype, attrs, node.origin)

    return transform(graph, change)


def _hoist_from(parts: LoopParts) -> None:
    nodes = ancestors(parts.outputs)
    outside = {inside: operand for operand, inside in parts.captured}
    invariant, reading = set(outside), set(outside)
    for node in nodes:
        if node.op is not Source.INPUT and invariant.issuperset(node.inputs) and _is_harmless(node):
            invariant.add(node)
            if not reading.isdisjoint(node.inputs):
                reading.add(node)
    # Views and constants stay, since they cost nothing inside and a buffer outside.
    free = (*VIEWS, Source.INPUT, Op.BARRIER)
    moved = [x for x in nodes if x in reading and x.op not in free and has_value(x)]
    if moved:
        insides = {node: input_like(node) for node in moved}
        parts.captured += map(Binding, copied(moved, outside), insides.values())
        parts.set_outputs(copied(parts.outputs, insides))
        read = set(ancestors(parts.outputs))
        parts.captured = [x for x in parts.captured if x.inside in read]


def _is_harmless(node: Node) -> bool:
    """Whether it may run for a loop that takes no step: it surely ends, and never raises."""
    nodes = [node, *(x for body in bodies_of(node) for x in all_nodes(body))]
    return not any(
        (x.op is Nested.LOOP and x.attrs.stops) or (x.op is Nested.HOST and x.attrs.is_callback)
        for x in nodes
    )
