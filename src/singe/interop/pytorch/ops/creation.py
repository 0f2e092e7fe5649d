"""Operators that make tensors."""

from __future__ import annotations

from typing import Any

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.ops import Shape
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.ops.arguments import operand
from singe.interop.pytorch.ops.table import op, rewrite
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, movement


@op("full", "zeros", "empty.memory_format")
def full(size: Shape, value: Any = 0, *, dtype: DType) -> Tensor:
    return movement.broadcast_to(operand(value, dtype), size)


@op("ones")
def ones(size: Shape, *, dtype: DType) -> Tensor:
    return full(size, 1, dtype=dtype)


@op("empty_strided", "empty_permuted")
def empty_strided(size: Shape, _layout: Shape, *, dtype: DType) -> Tensor:
    return full(size, dtype=dtype)


@op("full_like", "zeros_like", "empty_like")
def full_like(x: Tensor, value: Any = 0, *, dtype: DType) -> Tensor:
    return full(x.shape, value, dtype=dtype)


@op("ones_like")
def ones_like(x: Tensor, *, dtype: DType) -> Tensor:
    return full(x.shape, 1, dtype=dtype)


@op("new_full", "new_zeros", "new_empty")
def new_full(_: Tensor, size: Shape, value: Any = 0, *, dtype: DType) -> Tensor:
    return full(size, value, dtype=dtype)


@op("new_ones")
def new_ones(_: Tensor, size: Shape, *, dtype: DType) -> Tensor:
    return full(size, 1, dtype=dtype)


@op("scalar_tensor")
def scalar_tensor(value: Any, *, dtype: DType) -> Tensor:
    return operand(value, dtype)


@op("arange")
def arange(*bounds: Any, dtype: DType) -> Tensor:
    if dtype is dtypes.int64:  # PyTorch then counts in whole numbers
        bounds = tuple(bound if isinstance(bound, int) else int(bound) for bound in bounds)
    if all(isinstance(bound, int) for bound in bounds):
        return creation.arange(*bounds, dtype=dtypes.int64)
    y = creation.arange(*bounds, dtype=dtypes.float64)
    if dtype.is_float:
        return y
    # In a narrower type of int it takes the count from the floats, but whole steps.
    start, step = bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    return creation.positions(y.shape, y.device) * int(step) + int(start)


@rewrite("set_", "set_data", "record_stream")
def replace_memory(*_args: Any) -> Any:
    raise UnsupportedError("access to a tensor's memory")
