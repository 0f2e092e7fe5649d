"""Element types and values, between the two libraries."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import torch

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.errors import TraceError
from singe.graph import interpreter, tracing
from singe.graph.node import Graph, Source
from singe.graph.rewrite import resized
from singe.graph.sizes import is_static
from singe.interop.pytorch.errors import UnsupportedError, models_line
from singe.tensor.base import Tensor, adopt

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_DTYPES: dict[Any, DType] = {
    getattr(torch, name): getattr(dtypes, "bool_" if name == "bool" else name)
    for name in _NAMES.split()
}


def singe_dtype(dtype: Any) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"the element type {dtype}")
    return _DTYPES[dtype]


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.name)


def shared_array(x: Any) -> Array:
    """A PyTorch tensor's values, in its own memory if that is the CPU's."""
    dtype = singe_dtype(x.dtype)
    if x.layout is not torch.strided:
        raise UnsupportedError(f"a tensor with the layout {x.layout}")
    if x.is_meta:
        raise UnsupportedError("a tensor on the meta device, which has no values")
    bits = x.detach().view(torch.int16) if dtype is dtypes.bfloat16 else x
    array: Array = bits.numpy(force=True).view(dtype.numpy)
    return array


def shared_tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def copy_from_torch(x: Any, device: str | None = None) -> Tensor:
    return adopt(np.array(shared_array(x), order="C"), device)


def copy_to_torch(x: Tensor) -> Any:
    return shared_tensor(x.numpy())


def known(x: Tensor) -> Tensor:
    """`x` with values that Python can read, or else an error."""
    result = if_known(x)
    if result is None:
        raise TraceError(
            f"{models_line()} needs a tensor's values, for a branch, a number or a shape. They "
            "don't exist while the model is being traced. Choose with torch.where and masks there, "
            "or run the model uncompiled."
        )
    return result


def if_known(x: Tensor) -> Tensor | None:
    """In a trace, only values that follow from constants and sizes are known."""
    trace = x._backend
    if not isinstance(trace, tracing.Trace):
        return x
    trace.require_recording()
    graph = Graph((), (x._data,))
    if any(node.op is Source.INPUT for node in graph.nodes()):
        return None
    if trace.assumptions is not None:
        graph = resized(graph, functools.partial(_pinned, trace))
    constants = tuple(node for node in graph.nodes() if node.op is Source.CONSTANT)
    storages = [node.attrs.values for node in constants]
    trace.inspected.update(map(id, storages))
    graph = interpreter.prepared(dataclasses.replace(graph, constants=constants))
    (storage,) = interpreter.Interpreter(graph, trace.target)(storages, ())
    return Tensor._of(trace.target, storage, graph.outputs[0].shape, x.dtype)


def _pinned(trace: tracing.Trace, size: Any) -> int:
    assert trace.assumptions is not None
    return size if is_static(size) else trace.assumptions.pin(size)
