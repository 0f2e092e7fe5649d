"""Tracing a model, with a variable for the size of each free axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from singe.core import dtypes
from singe.core.backend import Storage
from singe.core.dtypes import DType
from singe.core.ops import Op, Shape
from singe.export.errors import ExportError
from singe.export.onnx.composites import fused
from singe.export.onnx.signature import CallWithAxes
from singe.export.tracing import ExportTrace, backend_of
from singe.graph import building
from singe.graph.control_flow import all_nodes, map_bodies
from singe.graph.free_sizes import Assumptions
from singe.graph.interpreter import INDEXED
from singe.graph.node import Constant, Graph, Nested, Node, Source
from singe.graph.rewrite import inline_calls, resized, transform
from singe.graph.simplify import simplified
from singe.graph.sizes import Sizes
from singe.graph.tracing import Trace
from singe.tensor.shims import keeping_sizes_free


class Recording(NamedTuple):
    names: list[str]
    """Of the outputs."""
    graph: Graph
    """The settings of each input are its name."""


class _Trace(ExportTrace):
    _transforms: tuple[str, ...] = ()
    """The names of those whose bodies this trace lies in, from the outermost."""

    def nested(self, name: str) -> Trace:
        inner = cast(_Trace, super().nested(name))
        inner._transforms = (*self._transforms, name)
        return inner

    def run(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: DType, attrs: Any) -> Node:
        if op in INDEXED and self._is_masked():
            x, index, *others = inputs
            for limit, bound in ((Op.MAXIMUM, 0), (Op.MINIMUM, x.shape[attrs] - 1)):
                index = building.elementwise(limit, index, building.full(bound, dtypes.int64))
            inputs = (x, index, *others)
        return super().run(op, inputs, shape, dtype, attrs)

    def _is_masked(self) -> bool:
        """Whether this code also runs for items that skip it, whose bad index must do no harm."""
        names = self._transforms
        return "vmap" in names and bool({"cond", "while_loop"} & {*names[names.index("vmap") :]})


class Recorder:
    def __init__(self, call: CallWithAxes) -> None:
        self.call = call
        held = {} if call.module is None else call.module.tensors()
        self._backend = backend_of(call)
        self._paths = {id(x._data): path for path, x in reversed(held.items())}
        self._weights: dict[str, Constant] = {}

    def record(self, shapes: Mapping[str, Sizes], known: Assumptions) -> Recording:
        """The graph is right wherever the guards hold that this adds to `known`."""
        trace = _Trace(self.call, self._backend)
        trace.assumptions = known if known.point else None
        nodes = {
            name: Node(Source.INPUT, (), shapes[name], x.dtype, name)
            for name, x in self.call.inputs.items()
        }
        with keeping_sizes_free():
            results = trace.results(nodes)

        # ONNX cannot raise, so the checks are left out.
        graph = resized(Graph(tuple(nodes.values()), tuple(results.values())), known.resolved)
        graph = simplified(self._for_inference(inline_calls(graph, fused)))
        for node in all_nodes(graph):
            if node.op is Op.RANDOM_BITS:
                raise ExportError(
                    f"export.onnx: {node.origin} draws random numbers, which ONNX cannot draw as "
                    "singe does. Draw only if self.training, or make the noise an input."
                )
            if node.op is Nested.HOST:
                raise ExportError(
                    f"export.onnx: {node.origin} calls {node.attrs.name}, for which ONNX has no "
                    "op. Compute its result beforehand, and make that a constant or an input."
                )
        return Recording(list(results), graph)

    def _for_inference(self, graph: Graph) -> Graph:
        """With arrays in its constants, and without barriers, which only save memory."""

        def change(node: Node, operands: list[Node]) -> Node:
            if node.op is Op.BARRIER:
                return operands[0]
            if node.op is Source.CONSTANT:
                attrs = self._stored(node.attrs.values)
            else:
                attrs = map_bodies(node, self._for_inference)
            return Node(node.op, tuple(operands), node.shape, node.dtype, attrs, node.origin)

        return transform(graph, change)

    def _stored(self, storage: Storage) -> Constant:
        path = self._paths.get(id(storage))
        if path is None:
            return Constant(self._backend.to_numpy(storage))
        if path not in self._weights:
            self._weights[path] = Constant(self._backend.to_numpy(storage), path)
        return self._weights[path]
