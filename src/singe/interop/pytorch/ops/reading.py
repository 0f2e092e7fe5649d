"""Operators through which Python learns something of a tensor, or asserts it."""

from __future__ import annotations

from typing import Any

import torch

from singe.core import dtypes
from singe.core.errors import ArgumentError
from singe.interop.pytorch import guessing
from singe.interop.pytorch.errors import models_line
from singe.interop.pytorch.ops.table import op, rewrite
from singe.tensor import dispatch
from singe.tensor.base import Tensor
from singe.tensor.ops import creation


@op("_local_scalar_dense", infers=None)
def item(x: Tensor) -> Any:
    return guessing.known(x).item()


@op("equal", infers=None)
def equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(item((a == b).all()))


@rewrite("allclose")
def allclose(*args: Any) -> Any:
    return torch.isclose(*args).all().item()


@op("_assert_async", infers=None)
def require(condition: Tensor, message: str = "") -> None:
    text = f"a check of a tensor's values failed at {models_line()}. {message}".rstrip()
    failed = ~condition.astype(dtypes.bool_).all()
    dispatch.require(failed, creation.zeros((), dtype=dtypes.int64), lambda _: ArgumentError(text))


@op("_is_all_true", infers=None)
def is_all_true(condition: Tensor) -> Tensor:
    """PyTorch uses this op only to raise if it is false, so a compiled program checks it."""
    if guessing.if_known(answer := condition.all()) is not None:
        return answer
    require(condition)
    return creation.full((), True)


@rewrite("sym_size")
def size(x: Any, dim: int | None = None) -> Any:
    return x.shape if dim is None else x.shape[dim]


@rewrite("size")
def plain_size(x: Any, dim: int | None = None) -> Any:
    """For C++ code that takes no symbolic sizes."""
    return list(map(int, x.shape)) if dim is None else int(x.shape[dim])


@rewrite("sym_numel")
def numel(x: Any) -> Any:
    return x.numel()


@rewrite("sym_stride")
def stride(x: Any, dim: int | None = None) -> Any:
    return x.stride(dim)


@rewrite("sym_storage_offset")
def storage_offset(x: Any) -> Any:
    return x.storage_offset()


@rewrite("sym_is_contiguous", "is_contiguous")
def is_contiguous(x: Any, *args: Any) -> Any:
    return x.is_contiguous(*args)


@rewrite("is_same_size")
def is_same_size(a: Any, b: Any) -> Any:
    return a.shape == b.shape


@rewrite("_has_compatible_shallow_copy_type")
def is_compatible(a: Any, b: Any) -> bool:
    return True


@rewrite("_assert_tensor_metadata")
def assert_metadata(*_args: Any, **_options: Any) -> None:
    """`torch.export` adds these, for the device and the layout that it traced."""
