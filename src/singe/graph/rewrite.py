"""Making one graph from another: node by node, by rules, at other sizes, and by inlining calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from singe.core.dtypes import DType
from singe.core.ops import Op
from singe.graph.control_flow import is_control, map_bodies
from singe.graph.node import NOWHERE, Check, Graph, Nested, Node, Origin, Source
from singe.graph.sizes import Polynomial, Size, Sizes, map_sizes

Change = Callable[[Node, list[Node]], Node]
"""Gives the node that replaces one, from it and the replacements of its operands."""

Rule = Callable[[Any, Node], Node | None]
"""Gives a simpler node with the same values, or None. It builds with the rewriter that it gets."""


def transform(graph: Graph, change: Change) -> Graph:
    """The graph with each node changed, operands first. Nodes that nothing needs are dropped."""
    new: dict[Node, Node] = {}
    for node in graph.nodes():
        new[node] = change(node, [new[operand] for operand in node.inputs])
    return Graph(
        tuple(new.get(node, node) for node in graph.inputs),
        tuple(new[node] for node in graph.outputs),
        tuple(Check(new[failed], new[witness], error) for failed, witness, error in graph.checks),
        tuple(new.get(node, node) for node in graph.constants),
    )


class Rewriter:
    """Builds nodes. Equal ones are merged, and the first rule that matches replaces a new one."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.origin = NOWHERE
        """That of the nodes built from now on."""
        self._rules = rules
        self._built: dict[Any, Node] = {}

    def build(
        self, op: str, inputs: Sequence[Node], shape: Sizes, dtype: DType, attrs: Any = None
    ) -> Node:
        key = (op, *inputs, shape, dtype, repr(attrs) if op is Op.FULL else attrs)  # -0.0 == 0.0
        if key not in self._built:
            node = Node(op, tuple(inputs), shape, dtype, attrs, self.origin)
            self._built[key] = next(filter(None, (rule(self, node) for rule in self._rules)), node)
        return self._built[key]

    def like(self, model: Node, op: str, inputs: Sequence[Node], attrs: Any = None) -> Node:
        """A node with the shape and type of another."""
        return self.build(op, inputs, model.shape, model.dtype, attrs)

    def rewrite(self, graph: Graph) -> Graph:
        def change(node: Node, operands: list[Node]) -> Node:
            self.origin = node.origin
            return node if node.op is Source.INPUT else self.rebuild(node, operands)

        return transform(graph, change)

    def rebuild(self, node: Node, operands: list[Node]) -> Node:
        """One step of `rewrite`."""
        return self.like(node, node.op, operands, node.attrs)


def resized(graph: Graph, change: Callable[[Polynomial], Size]) -> Graph:
    """The graph with each symbolic size changed, in its shapes, settings and bodies."""
    change = functools.cache(change)

    @functools.cache
    def of_graph(graph: Graph) -> Graph:
        arguments = {x: of_node(x, []) for x in graph.arguments}
        new = transform(graph, lambda x, operands: arguments.get(x) or of_node(x, operands))
        inputs, constants = (
            tuple(map(arguments.__getitem__, x)) for x in (graph.inputs, graph.constants)
        )
        return Graph(inputs, new.outputs, new.checks, constants)

    def of_node(node: Node, operands: list[Node]) -> Node:
        shape, attrs = map_sizes((node.shape, map_bodies(node, of_graph)), change)
        return Node(node.op, tuple(operands), shape, node.dtype, attrs, node.origin)

    return of_graph(graph)


def inline_calls(
    graph: Graph,
    replace: Callable[[Node], Node | None] | None = None,
    *,
    keep: Callable[[Node], bool] | None = None,
) -> Graph:
    """The graph with each call's body in its place, at any depth, but for those to `keep`.

    `replace(call)` may give a node of its own for the first result.
    """
    results: dict[Node, list[Node]] = {}

    def change(node: Node, operands: list[Node], origin: Origin | None = None) -> Node:
        origin = origin or node.origin  # a body may serve calls from several layers
        if node.op is Nested.RESULT and node.inputs[0] in results:
            position: int = node.attrs
            return results[node.inputs[0]][position]
        if isinstance(node.op, Source):
            return node
        if node.op is not Nested.CALL or (keep and keep(node)):
            attrs = node.attrs
            if is_control(node):
                attrs = map_bodies(node, lambda body: inline_calls(body, replace, keep=keep))
            return Node(node.op, tuple(operands), node.shape, node.dtype, attrs, origin)
        given = dict(zip(node.attrs.body.inputs, operands, strict=True))
        inlined = transform(node.attrs.body, lambda x, new: given.get(x) or change(x, new, origin))
        results[node] = list(inlined.outputs)
        call = Node(node.op, tuple(operands), node.shape, node.dtype, node.attrs, origin)
        return (replace(call) if replace else None) or inlined.outputs[0]

    flat = transform(graph, change)
    results.clear()  # `change` is in a reference cycle, which would keep the constants' values
    return flat
