"""Choosing which nodes get a buffer. The rest are computed inside whatever uses them."""

from __future__ import annotations

import collections
import functools
from typing import NamedTuple

from singe.compiler.ir.lowered_ops import Low
from singe.core.ops import ELEMENTWISE, Op
from singe.graph.node import Graph, Nested, Node, Source
from singe.graph.sizes import is_at_most, typical

_ALWAYS_STORED = frozenset(
    {
        *Source,
        *Nested,
        Op.BARRIER,
        Low.REDUCE,
        Low.CONTRACT,
        Low.ASSEMBLE,
        Low.SCAN,
        Low.ATTENTION,
        Low.OUTPUT,
    }
)
_FREE = frozenset({Op.FULL, Op.IOTA, Low.SIZE, Low.VIEW})
_WORK: dict[str, int] = {
    **dict.fromkeys(_FREE, 0),
    **{op: row.cost for op, row in ELEMENTWISE.items()},
    Low.MULTIPLY_INSIDE: 1,
}

_WORK_TO_REPEAT = 6
_USES_TO_REPEAT = 8
_WORK_FOR_EACH_SCORE = 40  # a random draw, with a few more ops
_SHORT_SEQUENCE = 128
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
    replaces: bool
    """Whether it is the only use of a sum, whose kernel could then write it in the sum's place."""


def nodes_to_materialize(graph: Graph, nodes: list[Node]) -> set[Node]:
    stored = {node for node in nodes if node.op in _ALWAYS_STORED}
    stored.update(graph.outputs)
    for check in graph.checks:
        stored.update((check.failed, check.witness))
    for node in nodes:
        if node.op is Low.CONTRACT:
            stored.update(map(_beneath_views, node.inputs))
        elif node.op is Low.ATTENTION:
            stored.update(map(_beneath_views, node.inputs[: len(node.attrs.operands)]))
        elif node.op is Op.BARRIER:
            stored.update(node.inputs)

    uses, terms = _uses(nodes, stored), _long_terms(nodes, stored)
    users = collections.Counter(operand for node in nodes for operand in set(node.inputs))
    costs: dict[Node, _Cost] = {}
    for node in nodes:
        parts = [costs[operand] for operand in set(node.inputs)]
        cost = _Cost(
            work_of(node.op) + sum(part.work for part in parts),
            1 + max((part.depth for part in parts), default=0),
            frozenset().union(*(part.reads for part in parts)),
            any(costs[x].replaces and users[x] == 1 and x.size == node.size for x in node.inputs),
        )
        is_term = node in terms and cost.work <= _WORK_FOR_EACH_SCORE
        if node in stored or (not is_term and _worth_storing(node, cost, uses[node])):
            stored.add(node)
            cost = _Cost(0, 0, frozenset({node}), node.op in (Low.CONTRACT, Low.REDUCE))
        costs[node] = cost
    return stored | _computed_early(nodes, stored)


def _computed_early(nodes: list[Node], stored: set[Node]) -> set[Node]:
    """Functions of one product that take less memory than what they would be computed from later.

    An activation's derivative is one: with it, the backward pass needs no pre-activation.
    """
    known: set[Node] = set()  # before the first kernel
    products: dict[Node, Node] = {}
    last: dict[Node, set[Node]] = collections.defaultdict(set)
    for node in nodes:
        operands = [x for x in node.inputs if x not in known]
        is_plain = node.op in ELEMENTWISE or node.op in _FREE or isinstance(node.op, Source)
        sources = {products.get(x) for x in operands}
        if is_plain and not operands:
            known.add(node)
        elif node.op in ELEMENTWISE and len(sources) == 1 and None not in sources:
            products[node] = products[operands[0]]
        else:
            for x in filter(products.__contains__, operands):
                last[products[x]].add(x)
            if node.op is Low.CONTRACT:
                products[node] = node

    @functools.cache
    def reads(node: Node) -> frozenset[Node]:
        if node in stored or node not in products:
            return frozenset({node} & products.keys())
        return frozenset().union(*map(reads, node.inputs))

    early: set[Node] = set()
    for values in last.values():
        after, before = (
            sum(x.dtype.itemsize for x in kept)
            for kept in (values, frozenset().union(*map(reads, values)))
        )
        angles = [x.inputs for x in values if x.op in (Op.SIN, Op.COS)]
        if after < before or (after == before and len(set(angles)) < len(angles)):
            early |= values  # a sine and its cosine share their work
    return early


def _long_terms(nodes: list[Node], stored: set[Node]) -> set[Node]:
    """The parts of attention's masks and dropout whose memory would be quadratic in the length."""
    found = set[Node]()
    for node in nodes:
        if node.op is not Low.ATTENTION or is_at_most(node.attrs.keys, _SHORT_SEQUENCE):
            continue
        pairs = typical(node.attrs.queries * node.attrs.keys)
        pending = list(node.inputs[len(node.attrs.operands) :])
        for x in pending:
            if x not in stored and x not in found and typical(x.size) >= pairs:
                found.add(x)
                pending += x.inputs
    return found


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
    return traffic > (1.2 if cost.replaces else 1.5) * size * node.dtype.itemsize
