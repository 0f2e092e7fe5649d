"""Shorthand for the nodes that passes add. Each takes the origin of its first operand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import Op
from singe.graph.node import Node
from singe.graph.sizes import Sizes


def full(number: Any, dtype: DType, shape: Sizes = ()) -> Node:
    return Node(Op.FULL, (), shape, dtype, number)


def is_zeros(node: Node) -> bool:
    while node.op in (Op.BROADCAST, Op.RESHAPE):
        node = node.inputs[0]
    return node.op is Op.FULL and node.attrs == 0


def elementwise(op: Op, x: Node, *others: Node) -> Node:
    """The others must broadcast to the shape of `x`."""
    return Node(op, (x, *others), x.shape, x.dtype, None, x.origin)


def negation(x: Node) -> Node:
    return elementwise(Op.XOR, x, full(True, dtypes.bool_))


def barrier(x: Node, after: Node) -> Node:
    return elementwise(Op.BARRIER, x, after)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Node(Op.CAST, (x,), x.shape, dtype, None, x.origin)


def reshape(x: Node, shape: Sizes) -> Node:
    return x if x.shape == shape else Node(Op.RESHAPE, (x,), shape, x.dtype, None, x.origin)


def broadcast(x: Node, shape: Sizes) -> Node:
    return x if x.shape == shape else Node(Op.BROADCAST, (x,), shape, x.dtype, None, x.origin)


def permute(x: Node, axes: Sequence[int]) -> Node:
    shape = tuple(x.shape[axis] for axis in axes)
    return Node(Op.PERMUTE, (x,), shape, x.dtype, tuple(axes), x.origin)


def swap_first_axes(x: Node) -> Node:
    return permute(x, (1, 0, *range(2, len(x.shape))))


def merge_first_axes(x: Node) -> Node:
    return reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def sum_of_items(x: Node) -> Node:
    """The sum along the first axis."""
    return reshape(Node(Op.SUM, (x,), (1, *x.shape[1:]), x.dtype, (0,), x.origin), x.shape[1:])


def any_item(mask: Node) -> Node:
    count = sum_of_items(cast(mask, dtypes.int32))
    return cast(count, dtypes.bool_)
