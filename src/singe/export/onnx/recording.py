"""Tracing a model once, at given sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.backends import devices
from singe.core import tree
from singe.core.backend import Array, Backend, Storage
from singe.core.callsite import user_line
from singe.core.dtypes import DType
from singe.core.ops import Op, Shape
from singe.export.errors import ExportError
from singe.export.onnx.composites import fused
from singe.export.onnx.signature import ExampleCall
from singe.graph.node import Constant, Graph, Node, Source
from singe.graph.rewrite import inline_calls, transform
from singe.graph.tracing import Trace
from singe.module import Module
from singe.tensor import dispatch
from singe.tensor.base import Tensor
from singe.tensor.ops import creation


class Recording(NamedTuple):
    names: list[str]
    """Of the outputs."""
    graph: Graph


class _Trace(Trace):
    """Also notes the user's line of every node."""

    def run(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: DType, attrs: Any) -> Node:
        self.origin = self.origin._replace(line=user_line())
        return super().run(op, inputs, shape, dtype, attrs)

    def call(self, *args: Any) -> list[Node]:
        self.origin = self.origin._replace(line=user_line())
        return super().call(*args)

    def lift(self, storage: Storage, shape: Shape, dtype: DType, owner: Backend) -> Node:
        self.origin = self.origin._replace(line=user_line())
        return super().lift(storage, shape, dtype, owner)

    def to_numpy(self, storage: Node) -> Array:
        self.require_recording()
        raise ExportError(
            f"export.onnx: {user_line()} reads a tensor's values, but the graph must serve any "
            "values. Choose with singe.where instead of if, and keep numbers as tensors."
        )


class Recorder:
    def __init__(self, call: ExampleCall, *, fuses: bool) -> None:
        """Without `fuses`, every composite op is replaced by its body."""
        self._fuses = fuses
        self.call = call
        held = {} if call.module is None else call.module.tensors()
        places = [x.device for x in held.values()] + [x.device for x in call.inputs.values()]
        self._backend = devices.backend_of(next(filter(None, places), None))
        self._paths = {id(x._data): path for path, x in reversed(held.items())}
        self._weights: dict[str, Constant] = {}

    def record(self, shapes: Mapping[str, Shape]) -> Recording:
        trace = _Trace(self._backend)
        trace.unrolls_scans = True
        trace.makes_modules_valid = self.call.module is None
        inputs = {
            name: Tensor._of(trace, trace.input(shapes[name], x.dtype), shapes[name], x.dtype)
            for name, x in self.call.inputs.items()
        }
        with trace.recording():
            results = _results(trace, self.call(inputs))

        names = {x._data: name for name, x in inputs.items()}

        def named(node: Node, operands: list[Node]) -> Node:
            attrs = names.get(node, node.attrs)
            if node.op is Source.CONSTANT:
                attrs = self._stored(node.attrs.values)
            elif node.op is Op.RANDOM_BITS:
                raise ExportError(
                    f"export.onnx: {node.origin} draws random numbers, which ONNX cannot draw as "
                    "singe does. Draw only if self.training, or make the noise an input."
                )
            return Node(node.op, tuple(operands), node.shape, node.dtype, attrs, node.origin)

        # ONNX cannot raise, so the checks are left out.
        graph = inline_calls(Graph((), tuple(results.values())), fused if self._fuses else None)
        return Recording(list(results), transform(graph, named))

    def _stored(self, storage: Storage) -> Constant:
        path = self._paths.get(id(storage))
        if path is None:
            return Constant(self._backend.to_numpy(storage))
        if path not in self._weights:
            self._weights[path] = Constant(self._backend.to_numpy(storage), path)
        return self._weights[path]


def _results(trace: Trace, result: Any) -> dict[str, Node]:
    """The node of each output, by name."""
    nodes = {}
    for path, leaf in tree.walk(result, Module):
        name = path if path and not path[0].isdigit() else f"output.{path}".rstrip(".")
        if isinstance(leaf, int | float | np.generic | np.ndarray):
            leaf = creation.tensor(leaf)
        if isinstance(leaf, Tensor):
            nodes[name] = dispatch.locate("export.onnx", [leaf.to(trace.device)])[1][0]
        elif leaf is not None:
            raise ExportError(
                f"export.onnx: the model's {name} is a {type(leaf).__name__}, but a graph returns "
                "only tensors."
            )
    if not nodes:
        raise ExportError("export.onnx: the model returns no tensor.")
    return nodes
