"""The ONNX file, and the file of weights beside one that would be too large."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from singe._version import __version__
from singe.core import dtypes, files
from singe.core.backend import Array
from singe.export.labels import Labels
from singe.export.onnx.builder import TYPE_CODES, Port, Subgraph
from singe.export.onnx.lowering import OnnxGraph

OPSET = 18  # the first with bitwise ops
IR_VERSION = 8  # the one that came with that opset
INLINE_LIMIT = 2**31 - 2**26
"""Protocol buffers end at 2 GiB, and the nodes need room too."""
_LEAST_EXTERNAL = 1024  # shape inference reads small tensors, and only from the model itself
_ALIGNMENT = 2**16  # so that a runtime can map the weights, on Windows too


def write(onnx: Any, lowered: OnnxGraph, name: str, labels: Labels, path: Path) -> None:
    """Replace the file at `path`. Until that moment an older model there stays whole."""
    helper, arrays = onnx.helper, lowered.graph.initializers
    main = Subgraph(lowered.graph.nodes, lowered.inputs, lowered.outputs)
    model = helper.make_model(
        _graph(helper, main, name),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="singe",
        producer_version=__version__,
    )
    helper.set_model_props(model, {key: json.dumps(texts) for key, texts in labels.items()})
    files.make_parents(path)
    is_large = sum(array.nbytes for array in arrays.values()) > INLINE_LIMIT
    apart = {key: x for key, x in arrays.items() if is_large and x.nbytes >= _LEAST_EXTERNAL}
    location, offsets = _write_weights(apart, path) if apart else ("", {})
    for key, array in arrays.items():
        code = TYPE_CODES[dtypes.from_numpy(array.dtype)]
        tensor = model.graph.initializer.add(name=key, dims=array.shape, data_type=code)
        if key in apart:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": location, "offset": offsets[key], "length": array.nbytes}
            for field, value in place.items():
                tensor.external_data.add(key=field, value=str(value))
        else:
            tensor.raw_data = array.tobytes()
    files.write_atomically(path, model.SerializeToString())
    _remove_older_weights(path, location)


def _graph(helper: Any, graph: Subgraph, name: str) -> Any:
    def described(ports: Mapping[str, Port]) -> list[Any]:
        return [
            helper.make_tensor_value_info(
                key, TYPE_CODES[dtype], [n if isinstance(n, int) else repr(n) for n in shape]
            )
            for key, (shape, dtype) in ports.items()
        ]

    nodes = []
    for op, inputs, outputs, attributes in graph.nodes:
        settings = {
            key: _graph(helper, x, f"{outputs[0]}/{key}") if isinstance(x, Subgraph) else x
            for key, x in attributes.items()
        }
        nodes.append(helper.make_node(op, inputs, outputs, outputs[0], **settings))
    return helper.make_graph(nodes, name, described(graph.inputs), described(graph.outputs))


def _write_weights(arrays: Mapping[str, Array], path: Path) -> tuple[str, dict[str, int]]:
    """The name has a digest of the contents, so an older model's weights are never replaced."""
    digest, offsets = hashlib.sha256(), {}
    for array in arrays.values():
        digest.update(b"%d:" % array.nbytes)
        digest.update(_bytes(array))
    target = path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")
    with files.replacing(target) as file:
        for key, array in arrays.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[key] = file.tell()
            file.write(_bytes(array))
    return target.name, offsets


def _bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _remove_older_weights(path: Path, current: str) -> None:
    ours = re.compile(re.escape(path.name) + r"\.[0-9a-f]{12}\.data")
    with files.naming(path, "remove the older weights of"):
        for other in path.parent.iterdir():
            if other.name != current and ours.fullmatch(other.name):
                files.delete(other)
