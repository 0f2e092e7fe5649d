"""Operators that copy elements to other places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from singe import nn
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ShapeError
from singe.core.ops import Shape
from singe.graph.free_sizes import same
from singe.interop.pytorch.ops import views
from singe.interop.pytorch.ops.arguments import operand
from singe.interop.pytorch.ops.table import Role, op, rewrite
from singe.tensor.base import Tensor
from singe.tensor.ops import manipulation, movement


@op("clone", "lift_fresh_copy")
def clone(x: Tensor) -> Tensor:
    return x


@op("_to_copy")
def to_copy(x: Tensor, *, dtype: DType) -> Tensor:
    return operand(x, dtype)


# PyTorch defines these three without a gradient.
op("prims.convert_element_type")(operand)
op("prims.copy_strided")(lambda x, _strides: x)
op("prims.collapse")(manipulation.flatten)


@op("copy.default")
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    source = source.reshape(source.shape[max(source.ndim - x.ndim, 0) :])
    return movement.broadcast_to(operand(source, x.dtype), x.shape)


@rewrite("to.device", "to.dtype_layout")
def to(x: Any, *args: Any, **options: Any) -> Any:
    """Every tensor is on the model's device."""
    dtype = args[1] if args else options.get("dtype") or x.dtype
    copies = args[3] if len(args) > 3 else options.get("copy", False)
    return x.to(dtype, copy=copies)


@op("cat.default", role=Role.POINTWISE)
def cat(dtype: DType, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    kept = [x for x in tensors if not same(x.shape, (0,))] or tensors[:1]  # these fit any shape
    return movement.concat([x.astype(dtype) for x in kept], axis=dim if kept[0].ndim > 1 else 0)


@op("stack", role=Role.POINTWISE)
def stack(dtype: DType, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    parts = [manipulation.expand_dims(x.astype(dtype), dim) for x in tensors]
    return movement.concat(parts, axis=dim)


@op("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return manipulation.flip(x, axis=dims) if x.ndim else x


@op("roll")
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    return manipulation.roll(x, shifts if dims else shifts[0], axis=dims or None)


@op("repeat")
def repeat(x: Tensor, repeats: Shape) -> Tensor:
    return manipulation.tile(x, repeats)


@op("pixel_shuffle")
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    channels //= factor * factor
    y = x.reshape(*batch, channels, factor, factor, height, width)
    y = manipulation.moveaxis(y, (-4, -3), (-3, -1))
    return y.reshape(*batch, channels, height * factor, width * factor)


@op("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    y = x.reshape(*batch, channels, height, factor, width, factor)
    y = manipulation.moveaxis(y, (-3, -1), (-4, -3))
    return y.reshape(*batch, channels * factor * factor, height, width)


@op("tril")
def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    return manipulation.tril(x, k=diagonal)


@op("triu")
def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return manipulation.triu(x, k=diagonal)


@op("slice_scatter")
def slice_scatter(x: Tensor, source: Tensor, *args: Any) -> Tensor:
    return views.slice_(x, *args).written(x, source.astype(x.dtype))


@op("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    return views.select(x, dim, index).written(x, source.astype(x.dtype))


@op("diagonal_scatter", infers=None)
def diagonal_scatter(x: Tensor, source: Tensor, *args: int) -> Tensor:
    view = views.diagonal(x, *args)
    if (shape := view.read(x).shape) != source.shape:
        raise ShapeError(f"diagonal_scatter: the diagonal has shape {shape}, not {source.shape}.")
    return view.written(x, source.astype(x.dtype))


@op("constant_pad_nd")
def constant_pad(x: Tensor, pad: Sequence[int], value: Any = 0) -> Tensor:
    if not x.dtype.is_float:
        value = value != 0 if x.dtype is dtypes.bool_ else int(value)
    return nn.pad(x, pad, value=value)


@op("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(x: Tensor, pad: Sequence[int]) -> Tensor:
    return nn.pad(x, pad, "reflect")


@op("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(x: Tensor, pad: Sequence[int]) -> Tensor:
    return nn.pad(x, pad, "replicate")


@op("_pad_circular")
def circular_pad(x: Tensor, pad: Sequence[int]) -> Tensor:
    return nn.pad(x, pad, "circular")
