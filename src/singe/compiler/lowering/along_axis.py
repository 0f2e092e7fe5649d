"""Lowering the primitives that work along one axis: gather, scatter, sort and running totals."""

from __future__ import annotations

import math

from singe.compiler.ir.lowered_ops import Gathering, Low, Scan
from singe.compiler.ir.strided import Strided
from singe.compiler.lowering.building_blocks import broadcast, broadcast_strides, cast
from singe.compiler.lowering.simplify import FlatBuilder
from singe.core import dtypes
from singe.core.ops import Op
from singe.graph.node import Node


def gather(graph: FlatBuilder, node: Node, source: Node, index: Node) -> Node:
    whole, axis = node.inputs[0].shape, node.attrs
    strides = broadcast_strides(whole, len(whole))
    stride, strides[axis] = strides[axis], 0
    attrs = Gathering(Strided.of(node.shape, strides), whole[axis], stride)
    index = broadcast(graph, index, node.inputs[1].shape, node.shape)
    return graph.node(Low.GATHER, (source, index), node.size, node.dtype, attrs)


def scan(graph: FlatBuilder, node: Node, x: Node) -> Node:
    return graph.node(Low.SCAN, (x,), node.size, node.dtype, _scan_of(node, x))


def scatter(graph: FlatBuilder, node: Node, base: Node, index: Node, values: Node) -> Node:
    if not values.size:
        return base
    if node.op is Op.SCATTER_ADD:  # a half type would round after every addition
        base, values = (cast(graph, x, dtypes.widened(node.dtype)) for x in (base, values))
    _, own, shape = (operand.shape for operand in node.inputs)
    end = node.attrs + 1
    per_column = math.prod(own[end:]) != 1
    index = broadcast(graph, index, own, shape if per_column else shape[:end] + own[end:])
    attrs = _scan_of(node, values)._replace(steps=shape[node.attrs], index_per_column=per_column)
    result = graph.node(Low.SCAN, (base, index, values), node.size, base.dtype, attrs)
    return cast(graph, result, node.dtype)


def _scan_of(node: Node, values: Node) -> Scan:
    shape, axis = node.shape, node.attrs
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return Scan(Op(node.op), values.dtype, outer, shape[axis], inner, shape[axis])
