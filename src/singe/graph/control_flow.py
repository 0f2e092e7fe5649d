"""Loops and branches, taken apart into their operands and bodies and put together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from singe.core import dtypes
from singe.graph.node import Branch, Graph, Loop, Nested, Node, Origin, Source, ancestors
from singe.graph.sizes import Size


class Binding(NamedTuple):
    """An operand, and the input of a body that stands for it."""

    outside: Node
    inside: Node


class Carry(NamedTuple):
    outside: Node
    inside: Node
    following: Node
    """The value of `inside` in the next iteration."""


def input_like(node: Node) -> Node:
    return Node(Source.INPUT, (), node.shape, node.dtype)


@dataclasses.dataclass
class LoopParts:
    """A LOOP node. `Loop` says what the settings mean."""

    carries: list[Carry]
    scanned: list[Binding]
    captured: list[Binding]
    stacked: list[Node]
    length: Size | None
    reverse: bool = False
    stops: bool = False
    count: Node | None = None

    @classmethod
    def of(cls, loop: Loop, operands: Sequence[Node]) -> LoopParts:
        inputs, outputs, end = loop.body.inputs, loop.body.outputs, loop.carries + loop.scanned
        bindings = list(map(Binding, operands, inputs))
        return cls(
            list(map(Carry, operands[: loop.carries], inputs, outputs)),
            bindings[loop.carries : end],
            bindings[end:],
            list(outputs[loop.carries :]),
            loop.length,
            loop.reverse,
            loop.stops,
            operands[-1] if loop.is_counted else None,
        )

    @property
    def outputs(self) -> list[Node]:
        return [*(carry.following for carry in self.carries), *self.stacked]

    def set_outputs(self, outputs: Sequence[Node]) -> None:
        pairs = zip(self.carries, outputs, strict=False)
        self.carries = [carry._replace(following=y) for carry, y in pairs]
        self.stacked = list(outputs[len(self.carries) :])

    def node(self, origin: Origin) -> Node:
        bindings: list[Carry | Binding] = [*self.carries, *self.scanned, *self.captured]
        body = Graph(tuple(x.inside for x in bindings), tuple(self.outputs))
        counts = len(self.carries), len(self.scanned), self.length
        loop = Loop(body, *counts, self.reverse, self.stops, self.count is not None)
        operands = (*(x.outside for x in bindings), *filter(None, [self.count]))
        return Node(Nested.LOOP, operands, (), dtypes.bool_, loop, origin)


def branch_node(
    predicate: Node, operands: Sequence[Node], bodies: Iterable[Graph], origin: Origin
) -> Node:
    attrs = Branch(tuple(bodies))
    return Node(Nested.BRANCH, (predicate, *operands), (), dtypes.bool_, attrs, origin)


def result_of(node: Node, position: int) -> Node:
    """The node that picks one result of a loop, a branch or a host call."""
    if node.op is Nested.HOST:
        shape, dtype = node.attrs.results[position]
        return Node(Nested.RESULT, (node,), shape, dtype, position, node.origin)
    y = bodies_of(node)[0].outputs[position]
    is_stacked = node.op is Nested.LOOP and position >= node.attrs.carries
    shape = (node.attrs.length, *y.shape) if is_stacked else y.shape
    return Node(Nested.RESULT, (node,), shape, y.dtype, position, node.origin)


def results_of(node: Node) -> list[Node]:
    results = node.attrs.results if node.op is Nested.HOST else bodies_of(node)[0].outputs
    return [result_of(node, position) for position in range(len(results))]


def is_control(node: Node) -> bool:
    return node.op is Nested.LOOP or node.op is Nested.BRANCH


def has_value(node: Node) -> bool:
    """False for the nodes whose results only `RESULT` nodes can read."""
    return node.op is not Nested.HOST and not is_control(node)


def bodies_of(node: Node) -> tuple[Graph, ...]:
    if node.op is Nested.BRANCH:
        return tuple(node.attrs.bodies)
    return (node.attrs.body,) if node.op in (Nested.LOOP, Nested.CALL) else ()


def map_bodies(node: Node, change: Callable[[Graph], Graph]) -> Any:
    """The node's settings, with each of its bodies changed."""
    bodies = tuple(map(change, bodies_of(node)))
    if node.op is Nested.BRANCH:
        return Branch(bodies)
    return node.attrs._replace(body=bodies[0]) if bodies else node.attrs


def all_nodes(graph: Graph) -> list[Node]:
    """The nodes of a graph and of its bodies, at any depth."""
    nodes, seen = graph.nodes(), set[Graph]()
    for node in nodes:
        for body in bodies_of(node):
            if body not in seen:
                seen.add(body)
                nodes += body.nodes()
    return nodes


def copied(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """Copies of the roots that read the replacements in place of some of their ancestors."""
    new = dict(replacements)
    for node in ancestors(roots, replacements):
        if node not in new:
            is_source = isinstance(node.op, Source)
            new[node] = node if is_source else node.with_inputs(new[x] for x in node.inputs)
    return [new[node] for node in roots]


def applied(graph: Graph, operands: Sequence[Node]) -> list[Node]:
    """The outputs of a copy of the graph that reads these operands."""
    return copied(graph.outputs, dict(zip(graph.inputs, operands, strict=True)))
