"""Elementwise functions that an uncompiled device may run as one op, with identical results."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from singe.core import dtypes
from singe.core.backend import Backend, Storage
from singe.core.dtypes import DType
from singe.core.ops import Shape
from singe.graph import tracing
from singe.graph.executable import FusingBackend
from singe.graph.rewrite import inline_calls
from singe.tensor.base import Tensor

Formula = Callable[..., Sequence[Tensor]]
_Kind = tuple[Shape, DType]
_Fused = tuple[Callable[..., list[Storage]], list[_Kind]]


def formula(function: Formula) -> Formula:
    """`function` must depend on its tensors alone, and draw no random numbers."""

    @functools.wraps(function)
    def run(*tensors: Tensor) -> Sequence[Tensor]:
        if tracing.thread.trace is not None or type(tensors[0]) is not Tensor:
            return function(*tensors)
        backend = tensors[0]._backend
        for x in tensors:
            if type(x) is not Tensor or x._node is not None or x._backend is not backend:
                return function(*tensors)
        given = [(x._shape, x._dtype) for x in tensors]
        if (fused := _fused(function, backend, dtypes.default_float(), *given)) is None:
            return function(*tensors)
        compute, kinds = fused
        results = zip(compute(*[x._data for x in tensors]), kinds, strict=True)
        return [Tensor._of(backend, data, *kind) for data, kind in results]

    return run


@functools.lru_cache(maxsize=1024)
def _fused(function: Formula, backend: Backend, _default: DType, *kinds: _Kind) -> _Fused | None:
    """The default float type is only a key: tracing `function` may read it."""
    if not isinstance(backend, FusingBackend):
        return None
    trace = tracing.Trace(backend)
    inputs = tuple(trace.input(*kind) for kind in kinds)
    with trace.recording():
        results = function(*(Tensor._of(trace, x, x.shape, x.dtype) for x in inputs))
    graph = inline_calls(trace.graph(inputs, [y._data for y in results]))
    compute = None if graph.constants else backend.fuse(graph)
    return compute and (compute, [(y.shape, y.dtype) for y in results])
