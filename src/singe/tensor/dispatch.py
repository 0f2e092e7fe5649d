"""Running one primitive on the backend beneath some tensors. Nothing here is taped."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from singe.core.backend import Backend, Storage
from singe.core.dtypes import DType, Number
from singe.core.errors import DeviceError
from singe.core.ops import Op, Shape
from singe.graph import tracing
from singe.graph.host_calls import run_on_host
from singe.graph.node import HostCall, Node
from singe.tensor import precision
from singe.tensor.base import Tensor

# Looked up once, since every op passes through here.
_FULL = Op.FULL
_tensor_of = Tensor._of


def apply(
    op: Op, inputs: Sequence[Tensor], shape: Shape, dtype: DType, attrs: Any = None
) -> Tensor:
    backend, storages = inputs[0]._backend, []
    for x in inputs:
        if x._backend is backend:
            storages.append(x._data)
    trace = tracing.thread.trace
    if len(storages) < len(inputs) or (trace is not None and trace is not backend):
        backend, storages = locate(op, inputs)
    y = _tensor_of(backend, backend.run(op, storages, shape, dtype, attrs), shape, dtype)
    if (recipes := precision.thread.recipes) is not None:
        recipes.note(apply, op, inputs, y, attrs)
    return y


def call_host(call: HostCall, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Run a function on the tensors' values, now or when the program runs."""
    backend, storages = locate(call.name, inputs)
    if isinstance(backend, tracing.Trace):
        return [traced(backend, node) for node in backend.call_host(call, storages)]
    arrays = run_on_host(call, list(map(backend.to_numpy, storages)))
    pairs = zip(arrays, call.results, strict=True)
    return [_tensor_of(backend, backend.from_numpy(y), *result) for y, result in pairs]


def constant(backend: Backend, number: Number, dtype: DType, shape: Shape = ()) -> Tensor:
    """A tensor filled with a number that is known to fit the type."""
    trace = tracing.thread.trace
    if trace is not None and trace.target is backend:
        backend = trace
    return _tensor_of(backend, backend.run(_FULL, (), shape, dtype, number), shape, dtype)


def operand(backend: Backend, number: Number, dtype: DType) -> Tensor:
    """As `constant`, for a scalar that is only read. Uncompiled, its storage is shared."""
    if precision.thread.recipes is not None:
        return precision.made_from(number, constant(backend, number, dtype))
    if tracing.thread.trace is not None or (type(number) is float and not number):
        return constant(backend, number, dtype)  # 0.0 and -0.0 would be one key
    return _tensor_of(backend, shared_scalar(backend, number, dtype), (), dtype)


@functools.lru_cache(maxsize=256, typed=True)
def shared_scalar(backend: Backend, number: Number, dtype: DType) -> Storage:
    return backend.run(_FULL, (), (), dtype, number)


def require(failed: Tensor, witness: Tensor, error: Callable[[int], Exception]) -> None:
    """Raise `error(witness)` if the scalar `failed` is true. This works under `jit` too."""
    backend, (condition, value) = locate("check", (failed, witness))
    backend.check(condition, value, error)


def traced(trace: tracing.Trace, node: Node) -> Tensor:
    return _tensor_of(trace, node, trace.shape_of(node), node.dtype)


def nodes_of(name: str, tensors: Sequence[Tensor]) -> list[Node]:
    """Their nodes in the trace that is recording."""
    trace = tracing.thread.trace
    assert trace is not None
    if stranger := next((x.device for x in tensors if x.device != trace.device), None):
        raise DeviceError(
            f"{name}: the function runs on {trace.device!r}, but has a tensor on {stranger!r}. "
            f"Move it with .to({trace.device!r})."
        )
    return locate(name, tensors)[1] if tensors else []


def locate(name: str, inputs: Sequence[Tensor]) -> tuple[Backend, list[Storage]]:
    """The backend that is to compute with these tensors, and its storage for each."""
    backend = inputs[0]._backend
    trace = tracing.thread.trace
    for x in inputs:
        if x.device != backend.device:
            raise DeviceError(
                f"{name}: the operands are on different devices, {backend.device!r} and "
                f"{x.device!r}. Move one with .to({backend.device!r})."
            )
        if isinstance(x._backend, tracing.Trace):
            x._backend.require_recording()
    if trace is None or trace.device != backend.device:
        return backend, [x._data for x in inputs]
    for x in inputs:
        if x._backend is trace.target and (key := x._metadata()[0]) is not None:
            trace.captured[key] = x._data
    return trace, [
        x._data if x._backend is trace else trace.lift(x._data, x.shape, x.dtype, x._backend)
        for x in inputs
    ]
