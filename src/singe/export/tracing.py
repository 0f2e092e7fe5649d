"""Tracing a model for an export."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from singe.backends import devices
from singe.core import tree
from singe.core.backend import Array, Backend, Storage
from singe.core.callsite import user_line
from singe.core.dtypes import DType
from singe.core.errors import TraceError
from singe.core.ops import Op, Shape
from singe.export.errors import ExportError
from singe.export.example_call import ExampleCall
from singe.graph.node import HostCall, Node
from singe.graph.tracing import Trace
from singe.module import Module
from singe.tensor import dispatch
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.transforms.jit.guards.watcher import Watcher


class ExportTrace(Trace):
    """Also notes the user's line of every node."""

    is_export = True

    def __init__(self, call: ExampleCall, target: Backend) -> None:
        super().__init__(target)
        self._call = call
        self.makes_modules_valid = call.module is None

    def results(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        """Call the model on these nodes. Gives the node of each output, by name."""
        exporter, watcher, nodes = self._call.exporter, Watcher(), {}
        tensors = {name: dispatch.traced(self, node) for name, node in inputs.items()}
        with self.recording():
            for path, leaf in tree.walk(watcher.call(self._call, (tensors,), {}), Module):
                name = path if path and not path[0].isdigit() else f"output.{path}".rstrip(".")
                if isinstance(leaf, int | float | np.generic | np.ndarray):
                    leaf = creation.tensor(leaf)
                if isinstance(leaf, Tensor):
                    nodes[name] = dispatch.locate(exporter, [leaf.to(self.device)])[1][0]
                elif leaf is not None:
                    raise ExportError(
                        f"{exporter}: the model's {name} is a {type(leaf).__name__}, but a graph "
                        "returns only tensors."
                    )
        if not nodes:
            raise ExportError(f"{exporter}: the model returns no tensor.")
        watcher.refuse_draws()
        return nodes

    def _note_line(self) -> None:
        self.origin = self.origin._replace(line=user_line())

    def run(self, op: Op, inputs: Sequence[Node], shape: Shape, dtype: DType, attrs: Any) -> Node:
        self._note_line()
        return super().run(op, inputs, shape, dtype, attrs)

    def call(self, *args: Any) -> list[Node]:
        self._note_line()
        return super().call(*args)

    def call_host(self, call: HostCall, inputs: Sequence[Node]) -> list[Node]:
        self._note_line()
        return super().call_host(call, inputs)

    def lift(self, storage: Storage, shape: Shape, dtype: DType, owner: Backend) -> Node:
        self._note_line()
        return super().lift(storage, shape, dtype, owner)

    def to_numpy(self, storage: Node) -> Array:
        self.require_recording()
        raise ExportError(
            f"{self._call.exporter}: {user_line()} reads a tensor's values, but the graph must "
            "serve any values. Use singe.where or singe.cond instead of if, and keep numbers as "
            "tensors."
        )


def backend_of(call: ExampleCall) -> Backend:
    """That of the weights, or else of the inputs."""
    held = {} if call.module is None else call.module.tensors()
    places = [x.device for x in held.values()] + [x.device for x in call.inputs.values()]
    return devices.backend_of(next(filter(None, places), None))


@contextlib.contextmanager
def reporting_trace_errors(call: ExampleCall) -> Iterator[None]:
    try:
        yield
    except TraceError as error:
        cause = str(error).removeprefix("jit: ")
        raise ExportError(f"{call.exporter} traces the model as jit does, and {cause}") from error
