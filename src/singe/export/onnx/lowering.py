"""From the general graph to ONNX's nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import ELEMENTWISE, Op
from singe.export.onnx import elementwise, movement, reductions
from singe.export.onnx.builder import OnnxBuilder, Value
from singe.export.onnx.folding import folded
from singe.export.onnx.fusing import FUSIONS, LAST_FUSIONS
from singe.export.onnx.ops import ShapedBuilder
from singe.export.onnx.recording import Recording
from singe.export.onnx.simplifying import SIMPLIFICATIONS
from singe.graph.node import Node, Source, ancestors
from singe.graph.sizes import Sizes, product

_LOWERINGS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys([*ELEMENTWISE, *elementwise.FUSED], elementwise.lower),
    **movement.LOWERINGS,
    **reductions.LOWERINGS,
}


class Port(NamedTuple):
    """An input or output of the graph."""

    shape: Sizes
    dtype: DType


class OnnxGraph(NamedTuple):
    graph: OnnxBuilder
    inputs: dict[str, Port]
    outputs: dict[str, Port]


def lowered(inputs: Mapping[str, Port], general: Recording) -> OnnxGraph:
    fused = ShapedBuilder(SIMPLIFICATIONS + FUSIONS).rewrite(general.graph)
    results = folded(ShapedBuilder(SIMPLIFICATIONS + LAST_FUSIONS).rewrite(fused)).outputs

    graph = OnnxBuilder(inputs)
    names = [graph.unique(name) for name in general.names]
    ports = {name: _port(*port) for name, port in inputs.items()}
    given = {name: graph.input(name, *port) for name, port in ports.items()}
    values: dict[Node, Value] = {}
    for node in ancestors(results):
        graph.scope = node.origin.layer
        if node.op is Source.INPUT:
            values[node] = given[node.attrs].cast(node.dtype)
        elif node.inputs:
            values[node] = _LOWERINGS[node.op](node, *(values[x] for x in node.inputs))
        else:
            values[node] = _source(graph, node)
    outputs = {name: _port(y.shape, y.dtype) for name, y in zip(names, results, strict=True)}
    graph.finish({n: values[y].cast(outputs[n].dtype) for n, y in zip(names, results, strict=True)})
    return OnnxGraph(graph, ports, outputs)


def _port(shape: Sizes, dtype: DType) -> Port:
    """NumPy has no bfloat16, so a runtime's users could neither feed nor read it."""
    return Port(shape, dtypes.float32 if dtype is dtypes.bfloat16 else dtype)


def _source(graph: OnnxBuilder, node: Node) -> Value:
    if node.op is Source.CONSTANT:
        return graph.constant(node.attrs.values, node.dtype, node.attrs.name)
    if node.op is Op.FULL:
        return graph.number(node.attrs, node.dtype)
    count = product(node.shape)
    return movement.reshape(movement.positions(graph, count), (count,), node.shape)
