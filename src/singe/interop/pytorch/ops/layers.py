"""Convolution, pooling and resizing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from singe import nn
from singe.interop.pytorch.ops.table import op
from singe.tensor.base import Tensor

Ints = Sequence[int]


def _per_axis(value: Any) -> Any:
    """PyTorch lets one number stand for all axes, and none for the default."""
    if not isinstance(value, tuple):
        return value
    return value[0] if len(value) == 1 else value or None


def _call(name: str, x: Tensor, *args: Any) -> Any:
    return getattr(nn, name)(x, *map(_per_axis, args))


for _rank in (1, 2, 3):
    for _kind in ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool"):
        op(f"{_kind}{_rank}d")(functools.partial(_call, f"{_kind}{_rank}d"))


@op("convolution")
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
) -> Any:
    rank, first = weight.ndim - 2, (x, weight, bias, stride, padding)
    if transposed:
        return _call(f"conv_transpose{rank}d", *first, output_padding, groups, dilation)
    return _call(f"conv{rank}d", *first, dilation, groups)


def _resize(mode: str, x: Tensor, size: Ints | None, *rest: Any) -> Tensor:
    *corners, scales = rest
    return nn.interpolate(x, size, scales, mode, *corners)


for _mode, _names in {
    "nearest": ["nearest1d", "nearest2d", "nearest3d"],
    "linear": ["linear1d"],
    "bilinear": ["bilinear2d"],
}.items():
    op(*(f"upsample_{name}.vec" for name in _names))(functools.partial(_resize, _mode))
