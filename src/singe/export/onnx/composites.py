"""The composite ops that ONNX has as one node. Any other is replaced by its body."""

from __future__ import annotations

from typing import Any

from singe.core.ops import Composite, Op
from singe.export.onnx.ops import Fused, fits_float32
from singe.graph.node import Node


def fused(call: Node) -> Node | None:
    """ONNX's node for the first result of a call, if it has one for these arguments."""

    def node(op: str, *inputs: Node, attrs: Any = None) -> Node:
        return Node(op, inputs, call.shape, call.dtype, attrs, call.origin)

    def vector(values: Node | None, default: float, shape: tuple[int, ...]) -> Node:
        if values is None:
            return Node(Op.FULL, (), shape, call.dtype, default, call.origin)
        return Node(Op.CAST, (values,), shape, call.dtype, None, call.origin)

    def layer_norm(x: Node, weight: Node | None, bias: Node | None, axes: int, eps: float) -> Node:
        affine = vector(weight, 1.0, x.shape[-axes:]), vector(bias, 0.0, x.shape[-axes:])
        return node(Fused.LAYER_NORM, x, *affine, attrs=float(eps))

    name, arguments = call.attrs.name, call.attrs.arguments(call.inputs)
    match name, arguments:
        case Composite.SIGMOID | Composite.GELU | Composite.GELU_TANH | Composite.SAFE_SOFTMAX, [x]:
            return node(Fused(name), x)
        case Composite.SOFTMAX | Composite.LOG_SOFTMAX, [x, int(axis)]:
            return node(Fused(name), x, attrs=axis % len(x.shape))
        case _ if not fits_float32(call):
            return None
        case Composite.LAYER_NORM, [x, weight, bias, axes, float(eps) | int(eps)] if axes:
            return layer_norm(x, weight, bias, len(axes), eps)
        case Composite.STANDARDIZE, [x, axes, float(eps) | int(eps)] if axes:
            rank = len(x.shape)
            are_last = sorted(axis % rank for axis in axes) == [*range(rank - len(axes), rank)]
            return layer_norm(x, None, None, len(axes), eps) if are_last else None
        case Composite.BATCH_NORM, [x, weight, bias, mean, variance, float(eps) | int(eps)]:
            pairs = (weight, 1.0), (bias, 0.0), (mean, 0.0), (variance, 1.0)
            vectors = (vector(values, default, x.shape[1:2]) for values, default in pairs)
            return node(Fused.BATCH_NORM, x, *vectors, attrs=float(eps))
    return None
