"""Rules that recognise means and pooling."""

from __future__ import annotations

import math

from singe.core.ops import Op
from singe.export.onnx.ops import Fused, ShapedBuilder, fits_float32
from singe.export.onnx.simplifying import is_number
from singe.graph.node import Node
from singe.graph.sizes import is_static, may_vanish, product


def mean(builder: ShapedBuilder, node: Node) -> Node | None:
    """A sum divided by the number of its terms. For none, ONNX Runtime's mean is 0, not NaN."""
    match node:
        case Node(Op.DIVIDE, [dividend, Node(Op.FULL, _, count)]) if not may_vanish(count):
            total = dividend.inputs[0] if dividend.op is Op.RESHAPE else dividend
            if total.op is Op.SUM and count == product(
                total.inputs[0].shape[n] for n in total.attrs
            ):
                return builder.reshape(
                    builder.like(total, Fused.MEAN, total.inputs, total.attrs), node.shape
                )
    return None


def mean_of_images(builder: ShapedBuilder, node: Node) -> Node | None:
    """The mean of each channel doesn't depend on how its pixels were regrouped."""
    match node:
        case Node(Fused.MEAN, [Node(Op.RESHAPE, [x])], axes) if len(x.shape) == 4 and min(axes) > 1:
            if node.shape == (*x.shape[:2], *[1] * (len(node.shape) - 2)):
                pooled = builder.build(Fused.MEAN, (x,), (*x.shape[:2], 1, 1), x.dtype, (2, 3))
                return builder.reshape(pooled, node.shape)
    return None


def pooling(builder: ShapedBuilder, node: Node) -> Node | None:
    """The maximum or mean of each window. For the maximum, padding must be hidden behind -inf."""
    match node:
        case Node(Fused.MEAN, [windows]):
            return _pooled(builder, node, windows, Fused.AVERAGE_POOL)
        case Node(Op.MAX, [Node(Op.UNFOLD, _, window) as windows]):
            if not any(map(any, window.padding)):
                return _pooled(builder, node, windows, Fused.MAX_POOL)
        case Node(
            Op.MAX,
            [Node(Op.WHERE, [Node(Op.LESS, [Node(Op.FULL, _, 0), cover]), windows, outside])],
        ) if windows.op is Op.UNFOLD and is_number(outside) and outside.attrs == -math.inf:
            ones = builder.full(1.0, (1, 1, *windows.inputs[0].shape[2:]), node.dtype)
            shape = (1, 1, *windows.shape[2:])
            if cover is builder.build(Op.UNFOLD, (ones,), shape, node.dtype, windows.attrs):
                return _pooled(builder, node, windows, Fused.MAX_POOL)
    return None


def sum_of_windows(builder: ShapedBuilder, node: Node) -> Node | None:
    """The sum of each window is its mean times its size."""
    if node.op is not Op.SUM or builder.is_constant(node):
        return None
    (windows,) = node.inputs
    if (means := _pooled(builder, node, windows, Fused.AVERAGE_POOL)) is None:
        return None
    (pooled,) = means.inputs
    size = builder.full(product(windows.shape[axis] for axis in node.attrs), (), node.dtype)
    return builder.reshape(builder.like(pooled, Op.MULTIPLY, (pooled, size)), node.shape)


def _pooled(builder: ShapedBuilder, reduction: Node, windows: Node, op: Fused) -> Node | None:
    if windows.op is not Op.UNFOLD or not fits_float32(windows):
        return None
    (x,), window = windows.inputs, windows.attrs
    rank, kernel = len(x.shape), windows.shape[len(x.shape) :]
    if reduction.attrs != tuple(range(rank, len(windows.shape))) or not is_static(*kernel):
        return None
    # ONNX Runtime takes up to three spatial axes, and no padding as wide as the kernel.
    is_wide = any(max(pads) >= taps for pads, taps in zip(window.padding, kernel, strict=True))
    if rank > 5 or is_wide or (op is Fused.AVERAGE_POOL and max(window.dilation) > 1):
        return None
    pooled = builder.build(op, (x,), windows.shape[:rank], x.dtype, (kernel, window))
    return builder.reshape(pooled, reduction.shape)
