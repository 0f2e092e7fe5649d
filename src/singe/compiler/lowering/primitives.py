"""From primitives to the nodes of `ir.lowered_ops`. Dead nodes are dropped."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Container, Sequence

from singe.compiler.ir.lowered_ops import Low
from singe.compiler.ir.strided import Dim, Strided, row_major
from singe.compiler.lowering import along_axis, attention, building_blocks, convolution, unfolded
from singe.compiler.lowering.building_blocks import broadcast, broadcast_strides, slice_map
from singe.compiler.lowering.convolution import Geometry
from singe.compiler.lowering.simplify import FlatBuilder
from singe.core import dtypes
from singe.core.backend import Backend
from singe.core.ops import ELEMENTWISE, REDUCTIONS, Op, Rounding, Shape, StridedSlice
from singe.graph.control_flow import is_control, map_bodies
from singe.graph.node import Graph, Nested, Node, Source
from singe.graph.sizes import is_at_most, is_static, typical

_FEW_COLUMNS = 4  # a product with no more leaves most of each vector empty
_MANY_COLUMNS = 16
_ROWS_WORTH_A_COPY = 4


def lower(graph: Graph, evaluator: Backend, invariant: Container[Node] = ()) -> Graph:
    """`evaluator` computes ops on constants, so that folding them changes no result."""
    return _Lowering(evaluator, invariant, graph.nodes()).rewrite(graph)


class _Lowering(FlatBuilder):
    def __init__(self, evaluator: Backend, invariant: Container[Node], nodes: list[Node]) -> None:
        super().__init__(evaluator, invariant)
        self._transposed = _wanted_transposed(nodes)
        self._paired = _paired_weight_gradients(nodes)
        self._results: dict[Node, list[Node]] = {}

    def rebuild(self, node: Node, operands: list[Node]) -> Node:
        if node.op is Source.CONSTANT:
            return node
        if node.op is Nested.CALL:
            self._results[node] = attention.lower(self, node, operands)
            return self._results[node][0]
        if node.op is Nested.RESULT and node.inputs[0] in self._results:
            position: int = node.attrs
            return self._results[node.inputs[0]][position]
        if node.op is Nested.HOST:
            return self.like(node, node.op, operands, node.attrs)
        if is_control(node):
            loop = node.attrs if node.op is Nested.LOOP else None
            invariant = set(loop.body.inputs[loop.carries + loop.scanned :] if loop else ())
            attrs = map_bodies(node, lambda body: lower(body, self.evaluator, invariant))
            return self.like(node, node.op, operands, attrs)
        return _lower(self, node, operands, node in self._transposed, node in self._paired)


def _wanted_transposed(nodes: Sequence[Node]) -> set[Node]:
    """Products that are only used transposed, such as a linear layer's weight gradient."""
    users = collections.Counter(operand for node in nodes for operand in node.inputs)
    return {
        node.inputs[0]
        for node in nodes
        if node.op is Op.PERMUTE
        and users[node.inputs[0]] == 1
        and node.attrs[-1:] == (len(node.shape) - 2,)
    }


def _paired_weight_gradients(nodes: Sequence[Node]) -> set[Node]:
    """Those of convolutions whose input gets a gradient too."""
    others = {(x.inputs[0], x.attrs) for x in nodes if x.op is Op.CONV_INPUT_GRAD}
    return {x for x in nodes if x.op is Op.CONV_WEIGHT_GRAD and (x.inputs[0], x.attrs) in others}


def _lower(
    graph: FlatBuilder, node: Node, operands: list[Node], transposed: bool, is_paired: bool
) -> Node:
    op, shape, attrs = node.op, node.shape, node.attrs
    shapes = [operand.shape for operand in node.inputs]
    if op is Op.FULL and not is_static(attrs):
        return broadcast(graph, graph.node(Low.SIZE, (), 1, node.dtype, attrs), (), shape)
    if op is Op.FULL:
        return graph.full(attrs, node.size, node.dtype)
    if op is Nested.RESULT and node.size:
        return graph.node(op, operands, node.size, node.dtype, attrs)
    if op is Op.BARRIER:
        return _barrier(graph, *operands)
    if op in (Op.SCATTER, Op.SCATTER_ADD) and node.size:
        return along_axis.scatter(graph, node, *operands)
    if not node.size or (op is not Op.CONCAT and not all(x.size for x in operands)):
        return graph.full(int(op is Op.PROD), node.size, node.dtype)  # an empty result or sum
    if op in ELEMENTWISE:
        operands = [
            broadcast(graph, x, own, shape) for x, own in zip(operands, shapes, strict=True)
        ]
        return graph.node(op, operands, node.size, node.dtype, attrs)
    if op in REDUCTIONS:
        return building_blocks.reduce(graph, REDUCTIONS[Op(op)], operands[0], shapes[0], attrs)

    match op:
        case Op.IOTA:
            return graph.node(op, operands, node.size, node.dtype)
        case Op.RANDOM_BITS:
            sizes = operands[0].size, math.prod(shape[len(shapes[0]) :])
            positions = graph.node(Op.IOTA, (), sizes[1], dtypes.int64)
            spread = [
                *(graph.view(x, sizes, (1, 0)) for x in operands),
                graph.view(positions, sizes, (0, 1)),
            ]
            return graph.node(op, spread, node.size, node.dtype)
        case Op.RESHAPE:
            return operands[0]
        case Op.BROADCAST:
            return broadcast(graph, operands[0], shapes[0], shape)
        case Op.PERMUTE:
            return graph.view(operands[0], shape, [row_major(shapes[0])[axis] for axis in attrs])
        case Op.SLICE:
            return graph.mapped(operands[0], slice_map(attrs, shape, shapes[0]))
        case Op.PLACE:
            return building_blocks.place(graph, operands[0], attrs, shapes[0], shape)
        case Op.CONCAT:
            return _concat(graph, operands, shapes, shape, attrs)
        case Op.UNFOLD:
            return convolution.unfold(graph, operands[0], shapes[0], shape, attrs)
        case Op.FOLD:
            return convolution.fold(graph, operands[0], shapes[0], shape, attrs)
        case Op.GATHER:
            return along_axis.gather(graph, node, *operands)
        case Op.ARGSORT | Op.CUMULATIVE_SUM | Op.CUMULATIVE_PROD:
            return along_axis.scan(graph, node, operands[0])
        case Op.MATMUL:
            return _matmul(graph, operands, shapes, shape, transposed, attrs)
    return _convolve(graph, node, operands, is_paired)


def _barrier(graph: FlatBuilder, x: Node, after: Node) -> Node:
    if x.op is Low.VIEW:
        return graph.mapped(_barrier(graph, x.inputs[0], after), x.attrs)
    while after.op is Low.VIEW:
        after = after.inputs[0]
    operands = [x] if after.op is Op.FULL else [x, after]
    return x if x.op is Op.FULL else graph.node(Op.BARRIER, operands, x.size, x.dtype)


def _convolve(graph: FlatBuilder, node: Node, operands: list[Node], is_paired: bool) -> Node:
    first, second = operands
    (one, other), own = (operand.shape for operand in node.inputs), node.shape
    roles = {Op.CONV: (one, other, own), Op.CONV_INPUT_GRAD: (own, other, one)}
    geometry = Geometry(*roles.get(Op(node.op), (other, own, one)), node.attrs)
    method = unfolded if unfolded.suits(geometry) else convolution
    if is_paired and method is convolution:
        return convolution.weight_gradient(graph, first, second, geometry, is_paired=True)
    result: Node = {
        Op.CONV: method.forward,
        Op.CONV_INPUT_GRAD: method.input_gradient,
        Op.CONV_WEIGHT_GRAD: method.weight_gradient,
    }[Op(node.op)](graph, first, second, geometry)
    return result


def _concat(
    graph: FlatBuilder, parts: list[Node], shapes: list[Shape], whole: Shape, axis: int
) -> Node:
    pieces, starts = [], [0] * len(whole)
    for part, shape in zip(parts, shapes, strict=True):
        pieces.append(
            (part, slice_map(StridedSlice(tuple(starts), (1,) * len(whole)), shape, whole))
        )
        starts[axis] += shape[axis]
    return building_blocks.assemble(graph, pieces, whole)


def _matmul(
    graph: FlatBuilder,
    operands: list[Node],
    shapes: list[Shape],
    shape: Shape,
    transposed: bool,
    rounding: Rounding | None,
) -> Node:
    a, b = operands
    multiply = functools.partial(building_blocks.sum_of_products, graph, rounding=rounding)
    *a_batch, a_row, a_inner = broadcast_strides(shapes[0], len(shape))
    *b_batch, b_inner, b_column = broadcast_strides(shapes[1], len(shape))
    *batch, rows, columns = shape
    inner = shapes[0][-1]
    last, other = (rows, (b, columns, b_column)) if transposed else (columns, (a, rows, a_row))
    if columns == 1 and graph.is_invariant(a):
        transposed = True  # only the right operand is packed
    elif rows == 1 and graph.is_invariant(b):
        transposed = False
    elif is_at_most(last, _FEW_COLUMNS) and _fills_vectors(*other):
        transposed = not transposed
    if not transposed and len(shapes[1]) == 2 and _suits_dot_products(a, rows, columns, inner):
        by_column = graph.view(b, (columns, inner), (b_column, b_inner))
        if not _fills_vectors(b, inner, b_inner):
            by_column = building_blocks.stored(graph, by_column)
        dims = [*map(Dim, batch, a_batch, b_batch), Dim(rows, a_row, 0), Dim(columns, 0, inner)]
        summed = [Dim(inner, a_inner, 1)]
        return multiply((a, by_column), dims, summed, in_tiles=False)
    if not transposed:
        dims = [*map(Dim, batch, a_batch, b_batch), Dim(rows, a_row, 0), Dim(columns, 0, b_column)]
        return multiply((a, b), dims, [Dim(inner, a_inner, b_inner)])
    dims = [*map(Dim, batch, b_batch, a_batch), Dim(columns, b_column, 0), Dim(rows, 0, a_row)]
    result = multiply((b, a), dims, [Dim(inner, b_inner, a_inner)])
    return graph.view(result, shape, [*row_major(shape)[:-2], 1, rows])


def _suits_dot_products(a: Node, rows: int, columns: int, inner: int) -> bool:
    """Whether vectors along the sum pay, though each result must then add up their lanes."""
    if typical(rows) < _ROWS_WORTH_A_COPY or columns not in range(2, _FEW_COLUMNS + 1):
        return False
    return typical(inner) >= _MANY_COLUMNS * (columns - 1) and _fills_vectors(a, inner, 1)


def _fills_vectors(x: Node, size: int, stride: int) -> bool:
    """Whether an operand is long and contiguous along one of its axes."""
    along: Strided | None = Strided.of([size], [stride])
    if along and x.op is Low.VIEW:
        along = x.attrs.after(along)
    return typical(size) >= _MANY_COLUMNS and along is not None and along.dims == ((size, 1),)
