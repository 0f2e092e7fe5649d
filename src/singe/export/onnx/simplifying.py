"""Rules that remove work from the graph. Each is exact, for NaN and infinity too."""

from __future__ import annotations

import numpy as np

from singe.backends.numpy import NumpyBackend
from singe.core.backend import Array
from singe.core.ops import ELEMENTWISE, Op, StridedSlice
from singe.export.onnx.ops import Fused, ShapedBuilder, broadcast_shape, changes_nothing
from singe.graph.node import Node, Source
from singe.graph.rewrite import Rule
from singe.graph.sizes import is_static, product

_REFERENCE = NumpyBackend()


def evaluate(node: Node, operands: list[Array]) -> Array:
    """The values of a primitive with plain sizes."""
    shape = tuple(size for size in node.shape if isinstance(size, int))
    attrs = StridedSlice(*node.attrs) if node.op in (Op.SLICE, Op.PLACE) else node.attrs
    return _REFERENCE.run(Op(node.op), operands, shape, node.dtype, attrs)


def is_number(node: Node) -> bool:
    return node.op is Op.FULL and is_static(node.attrs)


def drop_empty(builder: ShapedBuilder, node: Node) -> Node | None:
    """What has no elements needs no operands, and adds nothing to a sum or a concatenation."""
    if 0 in node.shape:
        is_made = node.op is Op.BROADCAST and is_number(node.inputs[0])
        return None if is_made or node.op is Source.INPUT else _filled(builder, node, 0)
    kept = [x for x in node.inputs if 0 not in x.shape]
    if len(kept) == len(node.inputs):
        return None
    if node.op is Op.CONCAT:
        return builder.like(node, node.op, kept, node.attrs)
    if node.op in (Op.SCATTER, Op.SCATTER_ADD):
        return node.inputs[0]
    return _filled(builder, node, int(node.op is Op.PROD))


def _filled(builder: ShapedBuilder, node: Node, number: object) -> Node:
    if type(number) is int and not node.dtype.is_int:  # so that equal numbers are one node
        number = float(number) if node.dtype.is_float else bool(number)
    return builder.broadcast(builder.full(number, (), node.dtype), node.shape)


def drop_identity(builder: ShapedBuilder, node: Node) -> Node | None:
    """A movement or cast that changes nothing, x * 1 and x / 1 are x."""
    match node:
        case Node(Op.CAST, [x]) if x.dtype is node.dtype:
            return x
        case Node(Op.MULTIPLY | Op.DIVIDE, [x, Node(Op.FULL, _, 1)]):
            return x
        case Node(Op.MULTIPLY, [Node(Op.FULL, _, 1), x]):
            return x
        case Node(Op.XOR, [Node(Op.XOR, [x, Node(Op.FULL, _, True)]), Node(Op.FULL, _, True)]):
            return x
    return node.inputs[0] if changes_nothing(node) else None


def fold_numbers(builder: ShapedBuilder, node: Node) -> Node | None:
    """A filled tensor is a broadcast number, and an op on numbers is a number."""
    if node.op is Op.FULL and node.shape:
        return _filled(builder, node, node.attrs)
    if node.op in ELEMENTWISE and all(map(is_number, node.inputs)):
        values = evaluate(node, [evaluate(x, []) for x in node.inputs])
        return builder.full(np.asarray(values).item(), (), node.dtype)
    match node:
        case Node(Op.CAST, [Node(Op.FULL, _, size) as x]) if x.dtype.itemsize == 8:
            return builder.full(size, (), node.dtype) if node.dtype.is_float else None
        case Node(
            Op.RESHAPE | Op.PERMUTE | Op.SLICE,
            [Node(Op.FULL) as number] | [Node(Op.BROADCAST, [Node(Op.FULL) as number])],
        ):
            return builder.broadcast(number, node.shape)
    return None


def merge_movements(builder: ShapedBuilder, node: Node) -> Node | None:
    """Two reshapes, broadcasts or permutes in a row are one."""
    match node:
        case Node(Op.RESHAPE | Op.BROADCAST, [Node(op, [x])]) if op is node.op:
            return builder.like(node, op, (x,))
        case Node(Op.PERMUTE, [Node(Op.PERMUTE, [x], first)], second):
            return builder.like(node, Op.PERMUTE, (x,), tuple(first[axis] for axis in second))
    return None


def permute_as_reshape(builder: ShapedBuilder, node: Node) -> Node | None:
    """A permute that moves only axes of size 1 moves no element."""
    if node.op is Op.PERMUTE:
        moved = [axis for axis, size in zip(node.attrs, node.shape, strict=True) if size != 1]
        if moved == sorted(moved):
            return builder.reshape(node.inputs[0], node.shape)
    return None


def compute_before_broadcast(builder: ShapedBuilder, node: Node) -> Node | None:
    """Elementwise ops broadcast for themselves, so at most their result needs expanding."""
    if node.op in ELEMENTWISE and any(x.op is Op.BROADCAST for x in node.inputs):
        operands = [x.inputs[0] if x.op is Op.BROADCAST else x for x in node.inputs]
        shape = broadcast_shape(*(x.shape for x in operands))
        small = builder.build(node.op, operands, shape, node.dtype, node.attrs)
        return builder.broadcast(small, node.shape)
    return None


def cast_before_reshape(builder: ShapedBuilder, node: Node) -> Node | None:
    """cast(reshape(x)) is reshape(cast(x)), which brings reshapes together."""
    match node:
        case Node(Op.CAST, [Node(Op.RESHAPE, [x])]):
            return builder.reshape(builder.cast(x, node.dtype), node.shape)
    return None


def multiply_without_flattening(builder: ShapedBuilder, node: Node) -> Node | None:
    """Rows that are flattened for a product and restored after it can stay as they were."""
    match node:
        case Node(Op.RESHAPE, [Node(Op.MATMUL, [Node(Op.RESHAPE) as rows, matrix]) as flat]):
            if len(flat.shape) == 2 < len(node.shape) and node.shape[-1] == flat.shape[-1]:
                whole = builder.reshape(rows, (*node.shape[:-1], rows.shape[-1]))
                return builder.like(node, Op.MATMUL, (whole, matrix))
    return None


def take_whole_slices(builder: ShapedBuilder, node: Node) -> Node | None:
    """A gather whose index varies along its own axis alone takes slices, in the index's shape."""
    match node:
        case Node(Op.GATHER, [x, index], axis) if product(index.shape) == index.shape[axis]:
            line = builder.reshape(index, (index.shape[axis],))
            return builder.like(node, Fused.TAKE, (x, line), axis)
        case Node(Op.RESHAPE, [Node(Fused.TAKE, [x, Node(Op.RESHAPE, [index])], axis)]):
            if node.shape == (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]):
                return builder.like(node, Fused.TAKE, (x, index), axis)
    return None


SIMPLIFICATIONS: list[Rule] = [
    drop_empty,
    drop_identity,
    fold_numbers,
    merge_movements,
    permute_as_reshape,
    compute_before_broadcast,
    cast_before_reshape,
    multiply_without_flattening,
    take_whole_slices,
]
