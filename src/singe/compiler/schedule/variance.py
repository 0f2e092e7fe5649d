"""A variance in the same pass over memory as its mean.

With u = sum(x) / n, sum((x - m)^2) = sum(x^2) - u * sum(x) + n * (u - m)^2. The first two terms
cancel if the mean is large, so they are added up in float64, in which a float32's square is exact.
What is lost then is less than what rounding m to float32 adds.
"""

from __future__ import annotations

from typing import Any

from singe.compiler.ir.lowered_ops import Literal, Low
from singe.compiler.ir.strided import Strided
from singe.core.dtypes import DType, bool_, float32, float64, int64
from singe.core.ops import Op
from singe.graph.node import Node


def sum_behind(node: Node) -> Node | None:
    """If a reduction is sum((x - m)^2) in float32, with m = sum(x) / n: that sum(x)."""
    (join, kept), (square,) = node.attrs, node.inputs
    if join is not Op.ADD or node.dtype is not float32 or square.op is not Op.MULTIPLY:
        return None
    centred, other = square.inputs
    if centred is not other or centred.op is not Op.SUBTRACT:
        return None
    x, spread = centred.inputs
    if spread.op is not Low.VIEW or spread.attrs != kept or spread.inputs[0].op is not Op.DIVIDE:
        return None
    total = spread.inputs[0].inputs[0]
    return total if (total.op, total.inputs, total.attrs) == (node.op, (x,), node.attrs) else None


def from_moments(node: Node) -> tuple[Node, Node, Node]:
    """For such a reduction: sum(x), sum(x^2), and an elementwise node that gives its value."""
    x, spread = node.inputs[0].inputs[0].inputs

    def per_row(op: str, *operands: Node, dtype: DType = float64, attrs: Any = None) -> Node:
        return Node(op, operands, node.shape, dtype, attrs, node.origin)

    wide = Node(Op.CAST, (x,), x.shape, float64, None, node.origin)
    squares = Node(Op.MULTIPLY, (wide, wide), x.shape, float64, None, node.origin)
    first, second = (per_row(Low.REDUCE, terms, attrs=node.attrs) for terms in (wide, squares))
    size = Node(Low.SIZE, (), (1,), int64, x.size // node.size, node.origin)
    sizes = per_row(Low.VIEW, size, dtype=int64, attrs=Strided.of(node.shape, [0]))
    count, zero = per_row(Op.CAST, sizes), per_row(Op.FULL, attrs=Literal.of(0, float64))
    mean = per_row(Op.DIVIDE, first, count)
    about_mean = per_row(Op.SUBTRACT, second, per_row(Op.MULTIPLY, mean, first))
    gap = per_row(Op.SUBTRACT, mean, per_row(Op.CAST, spread.inputs[0]))
    rest = per_row(Op.MULTIPLY, count, per_row(Op.MULTIPLY, gap, gap))
    total = per_row(Op.ADD, per_row(Op.MAXIMUM, about_mean, zero), rest)
    is_empty = per_row(Op.EQUAL, count, zero, dtype=bool_)  # a slice of a free axis may be
    return first, second, per_row(Op.CAST, per_row(Op.WHERE, is_empty, zero, total), dtype=float32)
