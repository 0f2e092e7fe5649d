"""Tracing a model at its example's shapes, with its checks."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from singe.compiler.cpu import small_matrices
from singe.core import dtypes
from singe.core.backend import Array, Backend, Storage
from singe.core.dtypes import DType
from singe.core.ops import Op
from singe.export.errors import ExportError
from singe.export.example_call import ExampleCall, Input
from singe.export.standalone import failures
from singe.export.standalone.interface import Interface, NamedArray
from singe.export.tracing import ExportTrace, backend_of, reporting_trace_errors
from singe.graph.control_flow import all_nodes
from singe.graph.node import Graph, Nested, Node
from singe.graph.rewrite import inline_calls
from singe.graph.simplify import simplified
from singe.tensor.base import Tensor

MOST_WEIGHT_BYTES = 2**30
"""Code reaches its data by 32-bit offsets, and the rest of the user's program needs room too."""


class TracedModel(NamedTuple):
    graph: Graph
    weights: list[Array]
    """The values of the graph's arguments that follow the model's inputs."""
    interface: Interface


def record(call: ExampleCall) -> TracedModel:
    backend = backend_of(call)
    trace = ExportTrace(call, backend)
    inputs = {name: trace.input(x.shape, _outside(x.dtype)) for name, x in call.inputs.items()}
    for name, x in call.inputs.items():
        trace.examples[inputs[name]] = functools.partial(_example, x, backend)
    with reporting_trace_errors(call):
        given = {name: _cast(inputs[name], x.dtype) for name, x in call.inputs.items()}
        outputs = {name: _cast(y, _outside(y.dtype)) for name, y in trace.results(given).items()}
    graph = trace.graph(list(inputs.values()), list(outputs.values()))
    _require_self_contained(call.exporter, graph)

    # Every loop is handed the random stream, even if it draws nothing.
    stream = [np.zeros((), np.int64) for _ in graph.inputs[len(inputs) :]]
    weights = [*stream, *(backend.to_numpy(node.attrs.values) for node in graph.constants)]
    if (size := sum(x.nbytes for x in weights)) > MOST_WEIGHT_BYTES:
        raise ExportError(
            f"{call.exporter}: the weights take {size:,} bytes, and the limit is "
            f"{MOST_WEIGHT_BYTES:,}. Store them as float16, or use export.onnx."
        )
    interface = Interface(
        _ports(inputs), _ports(outputs), list(map(failures.text_of, graph.checks))
    )
    return TracedModel(graph, weights, interface)


def _ports(nodes: dict[str, Node]) -> list[NamedArray]:
    return [NamedArray(name, x.shape, x.dtype) for name, x in nodes.items()]


def _outside(dtype: DType) -> DType:
    """C99 and JavaScript have no half types."""
    return dtypes.float32 if dtype.is_half else dtype


def _cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Node(Op.CAST, (x,), x.shape, dtype)


def _example(x: Input, backend: Backend) -> Storage:
    values = x.example.numpy() if isinstance(x.example, Tensor) else x.example
    return backend.from_numpy(np.array(values, _outside(x.dtype).numpy))


def _require_self_contained(exporter: str, graph: Graph) -> None:
    for node in all_nodes(simplified(inline_calls(graph))):
        if node.op is Op.RANDOM_BITS:
            raise ExportError(
                f"{exporter}: {node.origin} draws random numbers, and an exported model has no "
                "random stream. Draw only if self.training, or make the noise an input."
            )
        if node.op is Nested.HOST and not small_matrices.has_kernel(node.attrs):
            need = "Python" if node.attrs.is_callback else "LAPACK"
            if node.attrs.native:
                need += f" for a matrix of more than {small_matrices.LARGEST_ORDER} rows"
            raise ExportError(
                f"{exporter}: {node.origin} calls {node.attrs.name}, which needs {need}. Compute "
                "its result beforehand, and make that a constant or an input."
            )
