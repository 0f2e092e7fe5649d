"""The ops that combine many elements, in ONNX: reductions, scans, products, norms and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from singe.core import dtypes
from singe.core.ops import Op, Window
from singe.export.errors import ExportError
from singe.export.onnx import movement
from singe.export.onnx.builder import Value, where
from singe.export.onnx.elementwise import is_nan
from singe.export.onnx.ops import Fused, resized
from singe.graph.node import Node
from singe.graph.sizes import Sizes, is_static, may_vanish, product


def _reduce(op: str, x: Value, axes: tuple[int, ...]) -> Value:
    return x.apply(op, x.graph.sizes(axes))


def _total(node: Node, x: Value) -> Value:
    """ONNX Runtime reduces ints through float64, so those that may not fit it take a scan."""
    (source,), is_sum = node.inputs, node.op is Op.SUM
    is_count = is_sum and source.op is Op.CAST and source.inputs[0].dtype is dtypes.bool_
    can_scan = is_sum or is_static(*(source.shape[axis] for axis in node.attrs))
    if x.dtype.is_float or (is_count and x.dtype is dtypes.int64) or not can_scan:
        return _reduce("ReduceSum" if is_sum else "ReduceProd", x, node.attrs)
    shape: Sizes = source.shape
    for axis in node.attrs:
        if may_vanish(shape[axis]):  # the scan must have a last entry
            x = movement.padded(x, [(int(n == axis), 0) for n in range(len(shape))])
        x = _running_sum(x, axis) if is_sum else _running_product(x, shape, axis)
        x = x.apply("Gather", x.graph.sizes([-1]), axis=axis)
        shape = resized(shape, axis, 1)
    return x


def _extreme(node: Node, x: Value) -> Value:
    """Runtimes may skip a NaN, so it is looked for apart. No terms give 0, as in `drop_empty`."""
    result = _reduce("ReduceMax" if node.op is Op.MAX else "ReduceMin", x, node.attrs)
    if x.dtype.is_float:
        result = where(_reduce("ReduceMax", is_nan(x), node.attrs), math.nan, result)
    if may_vanish(count := product(node.inputs[0].shape[axis] for axis in node.attrs)):
        return where(x.graph.number(count, dtypes.int64).equals(0), 0, result)
    return result


def _mean(node: Node, x: Value) -> Value:
    if len(node.shape) == 4 and node.attrs == (2, 3) and x.dtype is not dtypes.float64:
        return x.apply("GlobalAveragePool")
    return _reduce("ReduceMean", x, node.attrs)


def _safe_softmax(node: Node, x: Value) -> Value:
    blind = _reduce("ReduceMax", x, (-1,)).equals(-math.inf)
    return where(blind, 0, x.apply("Softmax", axis=-1))


def _argsort(node: Node, x: Value) -> Value:
    """TopK is stable but has no place for NaN, so a second pass moves those to the end."""
    axis = node.attrs

    def order(keys: Value) -> Value:
        return keys.apply("TopK", x.graph.sizes([node.shape[axis]]), axis=axis, largest=0)

    if not x.dtype.is_float:
        return order(x)
    first = order(where(is_nan(x), math.inf, x))
    second = order(is_nan(x).apply("GatherElements", first, axis=axis))
    return first.apply("GatherElements", second, axis=axis)


def _running_sum(x: Value, axis: int) -> Value:
    return x.apply("CumSum", x.graph.number(axis, dtypes.int64))


def _running_product(x: Value, shape: Sizes, axis: int) -> Value:
    """Each round multiplies by the products that end a doubling distance before."""
    size, origin, steps = shape[axis], (0,) * len(shape), (1,) * len(shape)
    assert isinstance(size, int)
    for distance in (2**n for n in range((size - 1).bit_length())):
        ones = movement.filled(x.graph, 1, resized(shape, axis, distance), x.dtype)
        earlier = movement.sliced(x, shape, origin, steps, resized(shape, axis, size - distance))
        x *= ones.apply("Concat", earlier, axis=axis)
    return x


def _cumulative_prod(node: Node, x: Value) -> Value:
    if not is_static(node.shape[node.attrs]):
        raise ExportError(
            f"export.onnx: {node.origin} uses cumulative_prod along a free axis, which ONNX cannot "
            "express. Fix that axis with free_axes."
        )
    wide = x.cast(dtypes.float64 if x.dtype.is_float else x.dtype)  # partial products may overflow
    return _running_product(wide, node.shape, node.attrs).cast(node.dtype)


def _sliding(window: Window) -> dict[str, Any]:
    return {"strides": window.stride, "pads": movement.onnx_pads(window.padding)}


def _convolution(node: Node, x: Value, *weights: Value) -> Value:
    window, kernel = node.attrs, node.inputs[1].shape[2:]
    settings = {"dilations": window.dilation, "group": window.groups}
    if all(isinstance(taps, int) for taps in kernel):
        settings["kernel_shape"] = kernel
    return x.apply("Conv", *weights, **_sliding(window), **settings)


def _transposed_convolution(node: Node, x: Value, weight: Value, *bias: Value) -> Value:
    """The padding is cut from what the windows reach. Zeros follow where they fall short."""
    window, kernel = node.attrs, node.inputs[1].shape[2:]
    axes = zip(node.inputs[0].shape[2:], kernel, node.shape[2:], *window[:3], strict=True)
    cuts = [
        (before, stride * (count - 1) + gap * (taps - 1) + 1 - before - size)
        for count, taps, size, stride, (before, _), gap in axes
    ]
    settings = {"strides": window.stride, "dilations": window.dilation, "group": window.groups}
    if all(
        isinstance(after, int) and before >= 0 and -after < stride
        for (before, after), stride in zip(cuts, window.stride, strict=True)
    ):
        pads = movement.onnx_pads([(before, max(after, 0)) for before, after in cuts])
        extra = [max(-after, 0) for _, after in cuts]
        return x.apply("ConvTranspose", weight, *bias, pads=pads, output_padding=extra, **settings)
    whole = x.apply("ConvTranspose", weight, **settings)
    y = movement.padded(whole, [(0, 0), (0, 0), *((-before, -after) for before, after in cuts)])
    for vector in bias:
        y += movement.reshape(vector, node.shape[1:2], (node.shape[1], *[1] * len(kernel)))
    return y


def _weight_gradient(node: Node, grad: Value, x: Value) -> Value:
    outer, inner, kernel = node.inputs[0].shape, node.inputs[1].shape, node.shape[2:]
    groups, places, filters = node.attrs.groups, product(outer[2:]), node.shape[0]
    if not isinstance(filters, int) and groups > 1:
        raise ExportError(f"export.onnx: {node.origin} splits a free axis into groups.")
    filters = filters // groups if isinstance(filters, int) else filters
    windows = movement.unfold(x, outer[2:], kernel, node.attrs)
    grouped = (inner[0], groups, node.shape[1], places, product(kernel))
    windows = movement.reshape(windows, (*inner[:2], *outer[2:], *kernel), grouped)
    grad = movement.reshape(grad, outer, (outer[0], groups, filters, places))
    result = grad.apply("Einsum", windows, equation="bgfp,bgcpk->gfck")
    return movement.reshape(result, (groups, filters, node.shape[1], product(kernel)), node.shape)


def _pool(node: Node, x: Value) -> Value:
    kernel, window = node.attrs
    if node.op is Fused.MAX_POOL:
        return x.apply(
            "MaxPool", kernel_shape=kernel, dilations=window.dilation, **_sliding(window)
        )
    return x.apply("AveragePool", kernel_shape=kernel, count_include_pad=1, **_sliding(window))


def _layer_norm(node: Node, x: Value, *affine: Value) -> Value:
    axis = -len(node.inputs[1].shape)
    return x.apply("LayerNormalization", *affine, axis=axis, epsilon=node.attrs)


LOWERINGS: dict[str, Callable[..., Value]] = {
    Op.SUM: _total,
    Op.PROD: _total,
    Op.MAX: _extreme,
    Op.MIN: _extreme,
    Op.ARGSORT: _argsort,
    Op.CUMULATIVE_SUM: lambda node, x: _running_sum(x, node.attrs),
    Op.CUMULATIVE_PROD: _cumulative_prod,
    Op.MATMUL: lambda node, a, b: a.apply("MatMul", b),
    Op.CONV: _convolution,
    Op.CONV_INPUT_GRAD: _transposed_convolution,
    Op.CONV_WEIGHT_GRAD: _weight_gradient,
    Fused.MEAN: _mean,
    Fused.SOFTMAX: lambda node, x: x.apply("Softmax", axis=node.attrs),
    Fused.SAFE_SOFTMAX: _safe_softmax,
    Fused.LOG_SOFTMAX: lambda node, x: x.apply("LogSoftmax", axis=node.attrs),
    Fused.LAYER_NORM: _layer_norm,
    Fused.BATCH_NORM: lambda node, x, *rest: x.apply(
        "BatchNormalization", *rest, epsilon=node.attrs
    ),
    Fused.MAX_POOL: _pool,
    Fused.AVERAGE_POOL: _pool,
    Fused.GEMM: lambda node, a, *rest: a.apply("Gemm", *rest, transB=int(node.attrs)),
}
