"""From the general graph to ONNX's nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import ELEMENTWISE, Op
from singe.export.onnx import elementwise, movement, reductions
from singe.export.onnx.builder import Wire, Writer
from singe.export.onnx.folding import folded
from singe.export.onnx.fusing import FUSIONS, LAST_FUSIONS
from singe.export.onnx.recording import Recording
from singe.export.onnx.simplifying import SIMPLIFICATIONS
from singe.export.onnx.sizes import product
from singe.export.onnx.terms import Builder, Leaf, Sizes, Term, ordered

_LOWERINGS: dict[str, Callable[..., Wire]] = {
    **dict.fromkeys([*ELEMENTWISE, *elementwise.FUSED], elementwise.lower),
    **movement.LOWERINGS,
    **reductions.LOWERINGS,
}


class Port(NamedTuple):
    """An input or output of the graph."""

    shape: Sizes
    dtype: DType


class Lowered(NamedTuple):
    graph: Writer
    inputs: dict[str, Port]
    outputs: dict[str, Port]


def lowered(inputs: Mapping[str, Port], general: Recording) -> Lowered:
    results = Builder(SIMPLIFICATIONS + FUSIONS).rewritten(general.outputs)
    results = folded(Builder(SIMPLIFICATIONS + LAST_FUSIONS).rewritten(results))

    graph = Writer(inputs)
    names = [graph.unique(name) for name in general.names]
    ports = {name: _port(*port) for name, port in inputs.items()}
    given = {name: graph.input(name, *port) for name, port in ports.items()}
    wires: dict[Term, Wire] = {}
    for term in ordered(results):
        graph.scope = term.site.layer
        if term.op is Leaf.INPUT:
            wires[term] = given[term.attrs].cast(term.dtype)
        elif term.inputs:
            wires[term] = _LOWERINGS[term.op](term, *(wires[x] for x in term.inputs))
        else:
            wires[term] = _source(graph, term)
    outputs = {name: _port(y.shape, y.dtype) for name, y in zip(names, results, strict=True)}
    graph.finish({n: wires[y].cast(outputs[n].dtype) for n, y in zip(names, results, strict=True)})
    return Lowered(graph, ports, outputs)


def _port(shape: Sizes, dtype: DType) -> Port:
    """NumPy has no bfloat16, so a runtime's users could neither feed nor read it."""
    return Port(shape, dtypes.float32 if dtype is dtypes.bfloat16 else dtype)


def _source(graph: Writer, term: Term) -> Wire:
    if term.op is Leaf.STORED:
        return graph.constant(term.attrs.array, term.dtype, term.attrs.path)
    if term.op is Op.FULL:
        return graph.number(term.attrs, term.dtype)
    count = product(term.shape)
    return movement.reshape(movement.positions(graph, count), (count,), term.shape)
