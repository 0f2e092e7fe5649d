"""Host calls: the nodes that hand their operands to a Python function, as NumPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.graph.building import permute, reshape
from singe.graph.control_flow import all_nodes, map_bodies, results_of
from singe.graph.node import Graph, HostCall, HostFunction, Nested, Node, Origin, Source
from singe.graph.rewrite import transform


def host_node(call: HostCall, operands: Sequence[Node], origin: Origin) -> Node:
    call = call._replace(operands=tuple(x.shape for x in operands))
    return Node(Nested.HOST, tuple(operands), (), dtypes.bool_, call, origin)


def run_on_host(call: HostCall, operands: list[Array]) -> list[Array]:
    results = [np.zeros(shape, dtype.numpy) for shape, dtype in call.results]
    call.function(operands, results)
    return results


def numbered(graph: Graph) -> tuple[Graph, list[HostFunction]]:
    """The graph with each function's position in this list in place of that function.

    Its code can then be cached and shared, and each program calls the functions of its own trace.
    """
    if not any(node.op is Nested.HOST for node in all_nodes(graph)):
        return graph, []
    numbers: dict[HostFunction, int] = {}

    @functools.cache
    def of_graph(graph: Graph) -> Graph:
        return transform(graph, change)

    def change(node: Node, operands: list[Node]) -> Node:
        if isinstance(node.op, Source):
            return node
        attrs = map_bodies(node, of_graph)
        if node.op is Nested.HOST:
            attrs = attrs._replace(function=numbers.setdefault(attrs.function, len(numbers)))
        return Node(node.op, tuple(operands), node.shape, node.dtype, attrs, node.origin)

    found = of_graph(graph), list(numbers)
    # These closures are in a reference cycle, which would keep the constants and the functions.
    of_graph.cache_clear()
    numbers.clear()
    return found


def solved_together(solve: Node, a: Node, items: Node) -> tuple[Node, Node]:
    """A solve's results for right-hand sides along a new first axis, with one factorisation."""
    count, *rows, columns = items.shape
    last = len(rows)
    beside = permute(items, (*range(1, last + 1), 0, last + 1))
    b = reshape(beside, (*rows, count * columns))
    call = solve.attrs._replace(results=((b.shape, b.dtype), solve.attrs.results[1]))
    x, status = results_of(host_node(call, (a, b), solve.origin))
    return permute(reshape(x, beside.shape), (last, *range(last), last + 1)), status
