"""Reductions and softmax."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from singe import nn
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.ops.arguments import along_an_axis, numeric
from singe.interop.pytorch.ops.table import op
from singe.nn.attention.weights import softmax_or_zeros
from singe.tensor.base import Tensor
from singe.tensor.ops import reduction, statistics
from singe.tensor.ops.conversion import widen

Dims = int | Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> Any:
    """No axes means all of them, and a scalar has an axis 0."""
    return None if dim == () or not x.ndim else dim


def _reduce(
    function: Callable[..., Tensor],
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    x = numeric(x.astype(dtype or x.dtype))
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
    if correction < 0:
        raise UnsupportedError("a negative correction")
    return function(x, axis=_axes(x, dim), correction=correction, keepdims=keepdim)


op("var.correction")(functools.partial(_spread, statistics.var))
op("std.correction")(functools.partial(_spread, statistics.std))


@op("linalg_vector_norm")
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType
) -> Tensor:
    return statistics.vector_norm(x.astype(dtype), axis=_axes(x, dim), keepdims=keepdim, ord=ord)


@op("softmax.int", "_softmax")
@along_an_axis
def softmax(x: Tensor, dim: int, dtype: DType | bool | None = None) -> Tensor:
    return nn.softmax(x.astype(dtype) if isinstance(dtype, DType) else x, dim)


@op("log_softmax.int", "_log_softmax")
@along_an_axis
def log_softmax(x: Tensor, dim: int, dtype: DType | bool | None = None) -> Tensor:
    return nn.log_softmax(x.astype(dtype) if isinstance(dtype, DType) else x, dim)


@op("_safe_softmax")
@along_an_axis
def safe_softmax(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """Zeros where every score is -inf."""
    return softmax_or_zeros(widen(x.astype(dtype or x.dtype)).swapaxes(dim, -1)).swapaxes(dim, -1)
