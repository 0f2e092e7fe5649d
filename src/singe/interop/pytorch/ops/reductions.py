"""Reductions, scans and sorting."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from singe import nn
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.interop.pytorch.ops.table import op
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, cumulative, reduction, sorting, statistics
from singe.tensor.ops.conversion import widen

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> Any:
    """No axes means all of them, and a scalar has an axis 0."""
    return None if dim == () or not x.ndim else dim


def _numeric(x: Tensor) -> Tensor:
    return x.astype(dtypes.uint8) if x.dtype is dtypes.bool_ else x


def _reduce(
    function: Callable[..., Tensor],
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    x = _numeric(x.astype(dtype or x.dtype))
    return function(x, axis=_axes(x, dim), keepdims=keepdim)


for _names, _function in [
    (["sum"], reduction.sum),
    (["mean"], reduction.mean),
    (["prod"], reduction.prod),
    (["amax", "max.default"], reduction.max),
    (["amin", "min.default"], reduction.min),
    (["argmax"], reduction.argmax),
    (["argmin"], reduction.argmin),
]:
    op(*_names)(functools.partial(_reduce, _function))


def _truth(
    function: Callable[..., Tensor], x: Tensor, dim: Dims = None, keepdim: bool = False
) -> Tensor:
    return function(x.astype(dtypes.bool_), axis=dim if x.ndim else None, keepdims=keepdim)


op("any")(functools.partial(_truth, reduction.any))
op("all")(functools.partial(_truth, reduction.all))


@op("logsumexp")
def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    floats = x if x.dtype.is_float else x.astype(dtypes.float32)
    return _reduce(statistics.logsumexp, floats, dim, keepdim)


def _spread(
    function: Callable[..., Tensor],
    x: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor:
    correction = 1 if correction is None else correction
    return function(x, axis=_axes(x, dim), correction=correction, keepdims=keepdim)


op("var.correction")(functools.partial(_spread, statistics.var))
op("std.correction")(functools.partial(_spread, statistics.std))


@op("linalg_vector_norm")
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType
) -> Tensor:
    return statistics.vector_norm(x.astype(dtype), axis=_axes(x, dim), keepdims=keepdim, ord=ord)


def _along_an_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function of a tensor with axes take a scalar."""

    @functools.wraps(function)
    def wrapped(x: Tensor, *args: Any, **options: Any) -> Any:
        if x.ndim:
            return function(x, *args, **options)
        result = function(x.reshape(1), *args, **options)
        return (
            result.reshape(())
            if isinstance(result, Tensor)
            else tuple(y.reshape(()) for y in result)
        )

    return wrapped


def _extreme(find: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The gradient goes to the one element that the index names."""
    index = find(_numeric(x), axis=dim, keepdims=True)
    found = along_axis.gather(x, index, dim % x.ndim)
    return (found, index) if keepdim else (found.squeeze(dim), index.squeeze(dim))


op("max.dim")(_along_an_axis(functools.partial(_extreme, reduction.argmax)))
op("min.dim")(_along_an_axis(functools.partial(_extreme, reduction.argmin)))


@op("cumsum")
@_along_an_axis
def cumsum(x: Tensor, dim: int, *, dtype: DType) -> Tensor:
    return cumulative.cumulative_sum(widen(_numeric(x.astype(dtype))), axis=dim)


@op("cumprod")
@_along_an_axis
def cumprod(x: Tensor, dim: int, *, dtype: DType) -> Tensor:
    return cumulative.cumulative_prod(widen(_numeric(x.astype(dtype))), axis=dim)


@op("sort.default", "sort.stable")
@_along_an_axis
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    index = sorting.argsort(_numeric(x), axis=dim, descending=descending)
    return along_axis.gather(x, index, dim % x.ndim), index


@op("topk")
@_along_an_axis
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(sorting.topk(x, k, dim, largest=largest))


@op("softmax.int", "_softmax")
@_along_an_axis
def softmax(x: Tensor, dim: int, dtype: DType | bool | None = None) -> Tensor:
    return nn.softmax(x.astype(dtype) if isinstance(dtype, DType) else x, dim)


@op("log_softmax.int", "_log_softmax")
@_along_an_axis
def log_softmax(x: Tensor, dim: int, dtype: DType | bool | None = None) -> Tensor:
    return nn.log_softmax(x.astype(dtype) if isinstance(dtype, DType) else x, dim)
