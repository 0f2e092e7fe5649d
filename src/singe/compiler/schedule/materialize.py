"""Choosing which nodes get a buffer. The rest are computed inside whatever uses them."""

from __future__ import annotations

import collections
from typing import NamedTuple

from singe.compiler.ir.lowered_ops import Low
from singe.core.ops import ELEMENTWISE, Op
from singe.graph.node import Graph, Nested, Node, Source
from singe.graph.sizes import typical

_ALWAYS_STORED = frozenset(
    {*Source, *Nested, Op.BARRIER, Low.REDUCE, Low.CONTRACT, Low.ASSEMBLE, Low.SCAN}
)
_FREE = frozenset({Op.FULL, Op.IOTA, Low.SIZE, Low.VIEW})
_WORK: dict[str, int] = {
    **dict.fromkeys(_FREE, 0),
    **{op: row.cost for op, row in ELEMENTWISE.items()},
    Low.MULTIPLY_INSIDE: 1,
}

_WORK_TO_REPEAT = 6
_USES_TO_REPEAT = 8
_WORK_IN_ONE_STAGE = 200  # bounds the size of a kernel, and the recursion that inlines it
_DEPTH_IN_ONE_STAGE = 60
_OPERANDS_IN_ONE_STAGE = 8  # all stay in memory until it runs, so a long sum must not wait


def work_of(op: str) -> int:
    """Roughly how many vector instructions an op takes."""
    return _WORK.get(op, 20)


class _Cost(NamedTuple):
    """The cost of computing a node from the nearest stored ones."""

    work: int
    depth: int
    reads: frozenset[Node]


def nodes_to_materialize(graph: Graph, nodes: list[Node]) -> set[Node]:
    stored = {node for node in nodes if node.op in _ALWAYS_STORED}
    stored.update(graph.outputs)
    for check in graph.checks:
        stored.update((check.failed, check.witness))
    for node in nodes:
        if node.op is Low.CONTRACT:
            stored.update(map(_beneath_views, node.inputs))
        elif node.op is Op.BARRIER:
            stored.update(node.inputs)

    uses = _uses(nodes, stored)
    costs: dict[Node, _Cost] = {}
    for node in nodes:
        parts = [costs[operand] for operand in set(node.inputs)]
        cost = _Cost(
            work_of(node.op) + sum(part.work for part in parts),
            1 + max((part.depth for part in parts), default=0),
            frozenset().union(*(part.reads for part in parts)),
        )
        if node in stored or _worth_storing(node, cost, uses[node]):
            stored.add(node)
            cost = _Cost(0, 0, frozenset({node}))
        costs[node] = cost
    return stored


def _beneath_views(node: Node) -> Node:
    while node.op is Low.VIEW:
        node = node.inputs[0]
    return node


def _uses(nodes: list[Node], stored: set[Node]) -> dict[Node, float]:
    """How often each element is read. A broadcast multiplies that, and a slice divides it."""
    uses: dict[Node, float] = collections.defaultdict(float)
    for node in reversed(nodes):
        for operand in set(node.inputs):
            if node.op is Low.VIEW or (node.op is Low.GATHER and operand is node.inputs[0]):
                uses[operand] += (
                    (1 if node in stored else uses[node])
                    * typical(node.size)
                    / typical(operand.size)
                )
            else:
                uses[operand] += 1
    return uses


def _worth_storing(node: Node, cost: _Cost, uses: float) -> bool:
    if cost.depth > _DEPTH_IN_ONE_STAGE:
        return True
    if node.op in _FREE:
        return False
    size = typical(node.size)
    if uses < 1.01:
        operands = sum(typical(x.size) >= size > 1 for x in cost.reads)
        return cost.work > _WORK_IN_ONE_STAGE or operands > _OPERANDS_IN_ONE_STAGE
    if cost.work > _WORK_TO_REPEAT or (cost.reads and uses > _USES_TO_REPEAT):
        return True
    traffic = sum(min(typical(x.size), size) * x.dtype.itemsize for x in cost.reads)
    return traffic > 1.5 * size * node.dtype.itemsize
