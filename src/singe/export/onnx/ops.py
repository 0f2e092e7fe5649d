"""The ops that only an exported graph has, and the rewriter that builds such a graph."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import Any

from singe.core.dtypes import DType, float64
from singe.core.ops import Op
from singe.graph.control_flow import is_control, map_bodies
from singe.graph.node import Graph, Nested, Node, Source
from singe.graph.rewrite import Rewriter, Rule
from singe.graph.sizes import Size, Sizes


class Fused(enum.StrEnum):
    """Ops that ONNX, or its runtimes, have as one node."""

    RELU = enum.auto()
    LEAKY_RELU = enum.auto()  # attrs: the slope
    CLIP = enum.auto()  # (x, low, high)
    SIGMOID = enum.auto()
    GELU = enum.auto()
    GELU_TANH = enum.auto()
    SOFTMAX = enum.auto()  # attrs: the axis
    SAFE_SOFTMAX = enum.auto()  # along the last axis; a row of -inf gives zeros
    LOG_SOFTMAX = enum.auto()  # attrs: the axis
    MEAN = enum.auto()  # as a reduction
    LAYER_NORM = enum.auto()  # (x, scale, bias); attrs: epsilon
    BATCH_NORM = enum.auto()  # (x, scale, bias, mean, variance); attrs: epsilon
    MAX_POOL = enum.auto()  # attrs: the kernel and the Window
    AVERAGE_POOL = enum.auto()  # likewise; the padding counts
    TAKE = enum.auto()  # (x, index of any shape); attrs: the axis
    GEMM = enum.auto()  # (a, b) or (a, b, bias); attrs: whether b is transposed
    CHECKED = enum.auto()  # (x, failed) -> x, or the run fails; attrs: a name for the cause


class ShapedBuilder(Rewriter):
    def __init__(self, rules: Sequence[Rule], constant: Iterable[Node] = ()) -> None:
        """`constant` are the inputs of a body that get constant operands."""
        super().__init__(rules)
        self._constant = set(constant)

    def rebuild(self, node: Node, operands: list[Node]) -> Node:
        if not is_control(node):
            return super().rebuild(node, operands)
        is_loop = node.op is Nested.LOOP
        given = operands if is_loop else operands[1:]
        first = node.attrs.carries + node.attrs.scanned if is_loop else 0

        def rewritten(body: Graph) -> Graph:
            captured = zip(body.inputs[first:], given[first:], strict=False)
            constant = (inside for inside, outside in captured if self.is_constant(outside))
            return ShapedBuilder(self._rules, constant).rewrite(body)

        attrs = map_bodies(node, rewritten)
        return Node(node.op, tuple(operands), node.shape, node.dtype, attrs, node.origin)

    def build(
        self, op: str, inputs: Sequence[Node], shape: Sizes, dtype: DType, attrs: Any = None
    ) -> Node:
        node = super().build(op, inputs, shape, dtype, attrs)
        if self.is_constant(node):
            self._constant.add(node)
        return node

    def is_constant(self, node: Node) -> bool:
        """Whether the values of the graph's inputs play no part in a node."""
        if node.op is Source.INPUT:
            return node in self._constant
        return self._constant.issuperset(node.inputs)

    def full(self, number: Any, shape: Sizes, dtype: DType) -> Node:
        return self.build(Op.FULL, (), shape, dtype, number)

    def reshape(self, x: Node, shape: Sizes) -> Node:
        return self.build(Op.RESHAPE, (x,), shape, x.dtype)

    def broadcast(self, x: Node, shape: Sizes) -> Node:
        return self.build(Op.BROADCAST, (x,), shape, x.dtype)

    def cast(self, x: Node, dtype: DType) -> Node:
        return self.build(Op.CAST, (x,), x.shape, dtype)


def broadcast_shape(*shapes: Sizes) -> Sizes:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def resized(shape: Sizes, axis: int, size: Size) -> Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])


def changes_nothing(node: Node) -> bool:
    """Whether the node equals its operand, for an op that only moves or combines elements."""
    if len(node.inputs) != 1 or node.shape != node.inputs[0].shape:
        return False
    if node.op in (Op.SLICE, Op.PLACE):
        return all(n == 1 or step == 1 for n, step in zip(node.shape, node.attrs[1], strict=True))
    return node.op in (Op.RESHAPE, Op.BROADCAST, Op.CONCAT, Op.SUM, Op.PROD, Op.MAX, Op.MIN)


def fits_float32(node: Node) -> bool:
    """Whether float32, which ONNX's attributes and ONNX Runtime's pooling use, is enough for it."""
    return node.dtype.is_float and node.dtype is not float64
