"""What several entries do with their arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import DTypeError
from singe.interop.pytorch.errors import UnsupportedError
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, selection


def operand(value: Any, dtype: DType) -> Tensor:
    """A tensor of this type. What doesn't fit wraps around or rounds."""
    if isinstance(value, Tensor):
        # singe's own conversion of floats saturates.
        wraps = value.dtype.is_float and dtype is dtypes.uint8
        return (value.astype(dtypes.int64) if wraps else value).astype(dtype)
    if dtype.is_float or isinstance(value, bool):
        return creation.full((), value, dtype=dtype)
    wide = dtypes.float64 if isinstance(value, float) else dtypes.int64
    return creation.full((), value, dtype=wide).astype(dtype)


def numeric(x: Tensor) -> Tensor:
    return x.astype(dtypes.uint8) if x.dtype is dtypes.bool_ else x


def floats(x: Tensor) -> Tensor:
    """For layers, which in singe take no other type."""
    if not x.dtype.is_float:
        raise UnsupportedError(f"a version for {x.dtype}")
    return x


def with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else x.reshape(1)


def along_an_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function of a tensor with axes take a scalar."""

    @functools.wraps(function)
    def wrapped(x: Tensor, *args: Any, **options: Any) -> Any:
        result = function(with_an_axis(x), *args, **options)
        if x.ndim:
            return result
        if isinstance(result, Tensor):
            return result.reshape(())
        return tuple(y.reshape(()) for y in result)

    return wrapped


def in_range(name: str, index: Tensor, axis: int, size: int) -> Tensor:
    """As int64, for the operators in which a negative index is an error."""
    if index.dtype not in (dtypes.int32, dtypes.int64):
        raise DTypeError(f"{name}: indices must be int32 or int64, got {index.dtype}.")
    index = index.astype(dtypes.int64)
    along_axis.require_none(
        (index < 0) | (index >= size), index, lambda i: selection.out_of_range(name, i, axis, size)
    )
    return index


def per_axis(value: Any) -> Any:
    """PyTorch lets one number stand for all axes, and none for the default."""
    if not isinstance(value, tuple):
        return value
    return value[0] if len(value) == 1 else value or None


def require(holds: Tensor, error: Exception) -> None:
    """A check of values, which a compiled program makes too."""
    kind, args = type(error), error.args
    along_axis.require_none(~holds, holds, lambda _: kind(*args))
