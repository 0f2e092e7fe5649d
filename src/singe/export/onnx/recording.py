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
from singe.export.onnx.signature import Call
from singe.export.onnx.terms import Leaf, Site, Stored, Term
from singe.graph.node import Node, ancestors
from singe.graph.tracing import Trace
from singe.module import Module
from singe.tensor import dispatch
from singe.tensor.base import Tensor
from singe.tensor.ops import creation


class Recording(NamedTuple):
    names: list[str]
    outputs: list[Term]


class _Trace(Trace):
    """Also notes the user's line of every node."""

    def __init__(self, target: Backend) -> None:
        self.sites: dict[Node, Site] = {}
        super().__init__(target)

    def _noted(self, node: Node) -> Node:
        if node not in self.sites:
            self.sites[node] = Site(user_line(), self.origin.layer)
        return node

    def run(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: DType, attrs: Any) -> Node:
        return self._noted(super().run(op, inputs, shape, dtype, attrs))

    def lift(self, storage: Storage, shape: Shape, dtype: DType) -> Node:
        return self._noted(super().lift(storage, shape, dtype))

    def to_numpy(self, storage: Node) -> Array:
        self.require_recording()
        raise ExportError(
            f"export.onnx: {user_line()} reads a tensor's values, but the graph must serve any "
            "values. Choose with singe.where instead of if, and keep numbers as tensors."
        )


class Recorder:
    def __init__(self, call: Call) -> None:
        self.call = call
        held = {} if call.module is None else call.module.tensors()
        places = [x.device for x in held.values()] + [x.device for x in call.inputs.values()]
        self._backend = devices.backend_of(next(filter(None, places), None))
        self._paths = {id(x._data): path for path, x in reversed(held.items())}
        self._weights: dict[str, Stored] = {}

    def record(self, shapes: Mapping[str, Shape]) -> Recording:
        trace = _Trace(self._backend)
        trace.makes_modules_valid = self.call.module is None
        inputs = {
            name: Tensor._of(trace, trace.input(shapes[name], x.dtype), shapes[name], x.dtype)
            for name, x in self.call.inputs.items()
        }
        with trace.recording():
            results = _results(trace, self.call(inputs))

        names = {x._data: name for name, x in inputs.items()}
        terms: dict[Node, Term] = {}
        for node in ancestors(results.values()):
            op, attrs = node.op, node.attrs
            if node in trace.constants:
                op, attrs = Leaf.STORED, self._stored(trace.constants[node])
            elif node in names or node in trace.stream:
                op, attrs = Leaf.INPUT, names.get(node)
            operands, site = (
                [terms[x] for x in node.inputs],
                trace.sites.get(node, Site(user_line())),
            )
            terms[node] = Term(op, operands, node.shape, node.dtype, attrs, site)
            _require_exportable(terms[node])
        return Recording(list(results), [terms[node] for node in results.values()])

    def _stored(self, storage: Storage) -> Stored:
        path = self._paths.get(id(storage))
        if path is None:
            return Stored(self._backend.to_numpy(storage))
        if path not in self._weights:
            self._weights[path] = Stored(self._backend.to_numpy(storage), path)
        return self._weights[path]


def _require_exportable(term: Term) -> None:
    if term.op is Op.RANDOM_BITS:
        raise ExportError(
            f"export.onnx: {term.site} draws random numbers, which ONNX cannot draw as singe does. "
            "Draw only if self.training, or make the noise an input."
        )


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
