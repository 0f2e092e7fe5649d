"""Peephole rules that merge a few nodes into one, for which runtimes have a kernel.

Equal nodes are one object by now, so `is` tells whether a pattern uses the same value twice.
"""

from __future__ import annotations

from singe.core.ops import Op
from singe.export.onnx.ops import Fused, ShapedBuilder, fits_float32
from singe.export.onnx.pooling import mean, mean_of_images, pooling, sum_of_windows
from singe.export.onnx.simplifying import is_number
from singe.graph.node import Node
from singe.graph.rewrite import Rule
from singe.graph.sizes import is_static


def rectifier(builder: ShapedBuilder, node: Node) -> Node | None:
    match node:
        case Node(Op.MAXIMUM, [x, Node(Op.FULL, _, 0)]) if x.dtype.is_float:
            return builder.like(node, Fused.RELU, (x,))
        case Node(
            Op.WHERE, [Node(Op.LESS, [Node(Op.FULL, _, 0), x]), y, Node(Op.MULTIPLY, [z, c])]
        ):
            if x is y is z and is_number(c) and fits_float32(node):
                return builder.like(node, Fused.LEAKY_RELU, (x,), float(c.attrs))
        case Node(
            Op.WHERE,
            [
                Node(
                    Op.OR, [Node(Op.LESS_EQUAL, [x, low]) as is_low, Node(Op.LESS_EQUAL, [high, y])]
                ),
                Node(Op.WHERE, bounds),
                z,
            ],
        ) if x is y is z and bounds == (is_low, low, high) and x.dtype.is_float:
            if is_number(low) and is_number(high) and low.attrs <= high.attrs:
                return builder.like(node, Fused.CLIP, (x, low, high))
    return None


def _per_channel(builder: ShapedBuilder, node: Node, x: Node) -> Node | None:
    """The node as a vector, if it is constant and has one value for each channel of x."""
    if len(x.shape) < 2 or not builder.is_constant(node) or not is_static(x.shape[1]):
        return None
    shape = (x.shape[1], *[1] * (len(x.shape) - 2))
    return builder.reshape(node, shape[:1]) if node.shape in (shape, (1, *shape)) else None


def convolution_bias(builder: ShapedBuilder, node: Node) -> Node | None:
    """A convolution takes in the constant that is added to each of its channels."""
    match node:
        case Node(Op.ADD, [Node(Op.CONV | Op.CONV_INPUT_GRAD, [x, weight]) as y, other]):
            bias = _per_channel(builder, other, y)
            return bias and builder.like(y, y.op, (x, weight, bias), y.attrs)
    return None


def gemm(builder: ShapedBuilder, node: Node) -> Node | None:
    """A product of matrices reads its second operand transposed, and adds a bias, at no cost."""
    match node:
        case Node(Op.MATMUL, [a, b]) if len(node.shape) == 2 and node.dtype.is_float:
            transposed = b.op is Op.PERMUTE
            return builder.like(node, Fused.GEMM, (a, b.inputs[0] if transposed else b), transposed)
        case Node(Op.ADD, [Node(Fused.GEMM, [a, b], transposed) as y, bias]):
            if builder.is_constant(bias) and bias.shape == y.shape[1:]:
                return builder.like(node, Fused.GEMM, (a, b, bias), transposed)
    return None


FUSIONS: list[Rule] = [rectifier, mean, mean_of_images, pooling, convolution_bias]
LAST_FUSIONS: list[Rule] = [gemm, sum_of_windows]
"""These would hide the products and sums that other rules look for."""
