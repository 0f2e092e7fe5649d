"""From the general graph to ONNX's nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import ELEMENTWISE, Op
from singe.export.onnx import control_flow, elementwise, movement, reductions
from singe.export.onnx.builder import OnnxBuilder, Port, Value
from singe.export.onnx.folding import folded
from singe.export.onnx.fusing import FUSIONS, LAST_FUSIONS
from singe.export.onnx.ops import ShapedBuilder
from singe.export.onnx.recording import Recording
from singe.export.onnx.simplifying import SIMPLIFICATIONS
from singe.graph.node import Graph, Nested, Node, Source
from singe.graph.sizes import Sizes, product

_LOWERINGS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys([*ELEMENTWISE, *elementwise.FUSED], elementwise.lower),
    **movement.LOWERINGS,
    **reductions.LOWERINGS,
    **control_flow.LOWERINGS,
}


class OnnxGraph(NamedTuple):
    graph: OnnxBuilder
    inputs: dict[str, Port]
    outputs: dict[str, Port]


def lowered(inputs: Mapping[str, Port], general: Recording) -> OnnxGraph:
    fused = ShapedBuilder(SIMPLIFICATIONS + FUSIONS).rewrite(general.graph)
    final = folded(ShapedBuilder(SIMPLIFICATIONS + LAST_FUSIONS).rewrite(fused))

    graph = OnnxBuilder(inputs)
    names = [graph.unique(name) for name in general.names]
    ports = {name: _port(*port) for name, port in inputs.items()}
    given = {name: graph.input(name, *port) for name, port in ports.items()}
    values = _lowered(graph, final, [given[x.attrs].cast(x.dtype) for x in final.inputs])
    outputs = {name: _port(y.shape, y.dtype) for name, y in zip(names, final.outputs, strict=True)}
    graph.finish({name: y.cast(outputs[name].dtype) for name, y in zip(names, values, strict=True)})
    return OnnxGraph(graph, ports, outputs)


def _lowered(graph: OnnxBuilder, source: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Write the nodes of the whole graph or of a body, and return its outputs."""
    values = dict(zip(source.inputs, inputs, strict=True))
    results: dict[Node, list[Value]] = {}
    for node in source.nodes():
        graph.scope = node.origin.layer
        if node.op is Nested.RESULT:
            values[node] = results[node.inputs[0]][node.attrs]
        elif node.op in control_flow.WITH_BODIES:
            operands, body = [values[x] for x in node.inputs], functools.partial(_lowered, graph)
            results[node] = control_flow.WITH_BODIES[node.op](graph, node.attrs, operands, body)
        elif node.inputs:
            values[node] = _LOWERINGS[node.op](node, *(values[x] for x in node.inputs))
        elif node.op is not Source.INPUT:
            values[node] = _source(graph, node)
    return [values[y] for y in source.outputs]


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
