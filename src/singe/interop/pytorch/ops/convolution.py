"""Convolutions, and the windows that they are made of."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from singe import nn
from singe.core import dtypes
from singe.core.ops import Shape, Window
from singe.interop.pytorch.ops.arguments import floats, per_axis
from singe.interop.pytorch.ops.table import op
from singe.tensor.base import Tensor
from singe.tensor.ops import movement, windows
from singe.tensor.ops.conversion import widen
from singe.tensor.ops.convolution import output_sizes

Ints = Sequence[int]


def _call(name: str, x: Tensor, *args: Any) -> Any:
    return getattr(nn, name)(floats(x), *map(per_axis, args))


for _name in (f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)):
    op(_name)(functools.partial(_call, _name))


@op("convolution", "_convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *_cudnn_settings: bool,
) -> Any:
    rank, first = weight.ndim - 2, (x, weight, bias, stride, padding)
    if transposed:
        return _call(f"conv_transpose{rank}d", *first, output_padding, groups, dilation)
    return _call(f"conv{rank}d", *first, dilation, groups)


@op("conv_tbc", infers=None)
def time_first(x: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    operands = movement.permute_dims(x, (1, 2, 0)), movement.permute_dims(weight, (2, 1, 0))
    return movement.permute_dims(nn.conv1d(*operands, bias, padding=pad), (2, 0, 1))


def _window(dilation: Shape, padding: Shape, stride: Shape) -> Window:
    return Window(stride, tuple((size, size) for size in padding), dilation)


@op("im2col")
def unfold(x: Tensor, kernel: Shape, *settings: Shape) -> Tensor:
    images = widen(x if x.ndim == 4 else x[None])
    y = windows.unfold(images, kernel, _window(*settings))
    shape = (*x.shape[:-3], x.shape[-3] * math.prod(kernel), math.prod(y.shape[2:4]))
    return movement.permute_dims(y, (0, 1, 4, 5, 2, 3)).reshape(shape)


@op("col2im")
def fold(x: Tensor, size: Shape, kernel: Shape, *settings: Shape) -> Tensor:
    window = _window(*settings)
    batch, channels = math.prod(x.shape[:-2]), x.shape[-2] // math.prod(kernel)
    parts = x if x.dtype.is_float else x.astype(dtypes.int64)
    parts = widen(parts).reshape(batch, channels, *kernel, *output_sizes(size, kernel, window))
    parts = movement.permute_dims(parts, (0, 1, 4, 5, 2, 3))
    y = windows.fold(parts, (batch, channels, *size), window)
    return y.reshape(*x.shape[:-2], channels, *size)
