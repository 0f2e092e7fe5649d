"""Building a lowered graph: equal nodes are merged, and small rules simplify each new one.

Every rule is exact, for NaN and infinity too.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from singe.compiler.ir.lowered_ops import Literal, Low
from singe.compiler.ir.strided import Strided
from singe.core.backend import Backend
from singe.core.dtypes import DType, Number
from singe.core.ops import ELEMENTWISE, Op, Shape
from singe.graph.node import Node
from singe.graph.rewrite import Rewriter, Rule
from singe.graph.sizes import typical


class FlatBuilder(Rewriter):
    """Builds lowered nodes, which have a size and no shape."""

    def __init__(self, evaluator: Backend, invariant: Container[Node] = ()) -> None:
        """In the body of a loop, the `invariant` inputs are the same in every iteration."""
        super().__init__(_RULES)
        self.evaluator = evaluator
        self._invariant = invariant

    def is_invariant(self, node: Node) -> bool:
        while node.op is Low.VIEW:
            node = node.inputs[0]
        return node in self._invariant

    def node(
        self, op: str, inputs: Sequence[Node], size: int, dtype: DType, attrs: Any = None
    ) -> Node:
        return self.build(op, inputs, (size,), dtype, attrs)

    def full(self, number: Number, size: int, dtype: DType) -> Node:
        return self.node(Op.FULL, (), size, dtype, Literal.of(number, dtype))

    def view(self, source: Node, sizes: Shape, strides: Sequence[int], offset: int = 0) -> Node:
        return self.mapped(source, Strided.of(sizes, strides, offset))

    def mapped(self, source: Node, strided: Strided) -> Node:
        return self.node(Low.VIEW, (source,), strided.size, source.dtype, strided)


def fold_constants(graph: FlatBuilder, node: Node) -> Node | None:
    """An elementwise op or a view of constants is a constant."""
    if not (node.op in ELEMENTWISE or node.op is Low.VIEW):
        return None
    if any(operand.op is not Op.FULL for operand in node.inputs):
        return None
    values = [np.asarray(x.attrs.number).astype(x.dtype.numpy) for x in node.inputs]
    if node.op is not Low.VIEW:
        values = [graph.evaluator.run(Op(node.op), values, (), node.dtype, node.attrs)]
    return graph.full(values[0].item(), node.size, node.dtype)


def drop_identity_view(graph: FlatBuilder, node: Node) -> Node | None:
    """A view of all of a node, in order, is that node."""
    if node.op is Low.VIEW and node.attrs == Strided.identity(node.inputs[0].size):
        return node.inputs[0]
    return None


def merge_views(graph: FlatBuilder, node: Node) -> Node | None:
    """A view of a view is one view, where strides can express it."""
    if node.op is Low.VIEW and (inner := node.inputs[0]).op is Low.VIEW:
        merged = inner.attrs.after(node.attrs)
        return None if merged is None else graph.mapped(inner.inputs[0], merged)
    return None


def drop_unit_factor(graph: FlatBuilder, node: Node) -> Node | None:
    """x * 1, 1 * x and x / 1 are x."""
    if node.op in (Op.MULTIPLY, Op.DIVIDE):
        left, right = node.inputs
        if is_constant(right, 1):
            return left
        if node.op is Op.MULTIPLY and is_constant(left, 1):
            return right
    return None


def compute_before_broadcast(graph: FlatBuilder, node: Node) -> Node | None:
    """An elementwise op on operands that are all broadcast alike is a broadcast of the op."""
    varying = [operand for operand in node.inputs if operand.op is not Op.FULL]
    if node.op not in ELEMENTWISE or any(operand.op is not Low.VIEW for operand in varying):
        return None
    strided, size = varying[0].attrs, varying[0].inputs[0].size
    if typical(size) >= typical(node.size) or any(
        (x.attrs, x.inputs[0].size) != (strided, size) for x in varying
    ):
        return None
    operands = [
        graph.node(Op.FULL, (), size, x.dtype, x.attrs) if x.op is Op.FULL else x.inputs[0]
        for x in node.inputs
    ]
    return graph.mapped(graph.node(node.op, operands, size, node.dtype, node.attrs), strided)


def is_constant(node: Node, number: Number) -> bool:
    return node.op is Op.FULL and node.attrs == Literal.of(number, node.dtype)


_RULES: list[Rule] = [
    fold_constants,
    drop_identity_view,
    merge_views,
    drop_unit_factor,
    compute_before_broadcast,
]
