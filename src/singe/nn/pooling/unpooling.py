"""Putting a max pool's results back in their places, with or without the batch axis."""

import math
from collections.abc import Sequence
from typing import ClassVar

from singe.core import dtypes
from singe.core.errors import DTypeError, OutOfRangeError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape
from singe.graph.free_sizes import within_limit
from singe.module import Module
from singe.nn import arguments
from singe.nn.arguments import Sizes, per_axis
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation
from singe.tensor.tape import taped, wrt

_Settings = tuple[Shape, Shape, Shape]
"""The pool's kernel, stride and padding."""


@explain_keywords
def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each element of [batch, channels, length] at its index from a max pool.

    The settings are the pool's. Several sizes pool to the same one: `output_size` chooses which.
    """
    name = "max_unpool1d"
    sizes = _sizes(name, input, _settings(name, 1, kernel_size, stride, padding), output_size)
    return unpool(name, input, indices, sizes)


@explain_keywords
def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """As `max_unpool1d`, for [batch, channels, height, width]."""
    name = "max_unpool2d"
    sizes = _sizes(name, input, _settings(name, 2, kernel_size, stride, padding), output_size)
    return unpool(name, input, indices, sizes)


@explain_keywords
def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """As `max_unpool1d`, for [batch, channels, depth, height, width]."""
    name = "max_unpool3d"
    sizes = _sizes(name, input, _settings(name, 3, kernel_size, stride, padding), output_size)
    return unpool(name, input, indices, sizes)


def unpool(name: str, input: Tensor, indices: Tensor, sizes: Shape) -> Tensor:
    """Unpool to these spatial sizes."""
    x, count = arguments.batched(name, input, len(sizes)), math.prod(sizes)
    checks.tensors(name, indices)
    if not indices.dtype.is_int:
        raise DTypeError(f"{name}: indices must be ints, got {indices.dtype}.")
    if indices.shape != input.shape:
        raise ShapeError(
            f"{name}: indices need the shape of the input, {input.shape}, got {indices.shape}."
        )
    flat = (*x.shape[:2], math.prod(x.shape[2:]))
    x, index = x.reshape(flat), indices.astype(dtypes.int64).reshape(flat)
    along_axis.require_none(
        (index < 0) | (index >= count),
        index,
        lambda i: OutOfRangeError(
            f"{name}: index {i} is out of range for a result of size {sizes}. "
            "Pass the size of the pool's input as output_size."
        ),
    )
    zeros = creation.zeros((*flat[:2], count), dtype=x.dtype, device=x.device)
    y = along_axis.scatter(zeros, index, x.detach(), 2)
    # As in PyTorch, elements that share an index all get its gradient, not only the last.
    y = taped(y, wrt(x, lambda grad, index: along_axis.gather(grad, index, 2), index))
    return arguments.batched_as(input, y.reshape((*flat[:2], *sizes)))


def _settings(
    name: str, rank: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes
) -> _Settings:
    kernel = per_axis(name, "kernel_size", kernel_size, rank, least=1)
    strides = kernel if stride is None else per_axis(name, "stride", stride, rank, least=1)
    return kernel, strides, per_axis(name, "padding", padding, rank, least=0)


def _sizes(
    name: str, input: Tensor, settings: _Settings, output_size: Sequence[int] | None
) -> Shape:
    strides = settings[1]
    rank = len(strides)
    old = arguments.batched(name, input, rank).shape[2:]
    usual = tuple(
        (size - 1) * stride + taps - 2 * pad
        for size, taps, stride, pad in zip(old, *settings, strict=True)
    )
    if output_size is None:
        if not arguments.are_positive(*usual):
            raise ShapeError(f"{name}: an input of size {old} would give one of size {usual}.")
        return usual
    if isinstance(output_size, Sequence) and len(output_size) in (input.ndim, rank + 2):
        output_size = output_size[-rank:]
    wanted = arguments.sizes_per_axis(name, "output_size", output_size, rank, least=1)
    for size, middle, stride in zip(wanted, usual, strides, strict=True):
        if not within_limit(middle - stride + 1, size) or not within_limit(
            size, middle + stride - 1
        ):
            raise ShapeError(
                f"{name}: output_size {wanted} must differ from {usual} by less than the "
                f"stride {strides}."
            )
    return wanted


class _MaxUnpool(Module):
    _rank: ClassVar[int]

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        self.kernel_size, self.stride, self.padding = _settings(
            type(self).__name__, self._rank, kernel_size, stride, padding
        )

    def forward(
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        name = type(self).__name__
        settings = _settings(name, self._rank, self.kernel_size, self.stride, self.padding)
        return unpool(name, input, indices, _sizes(name, input, settings, output_size))


class MaxUnpool1d(_MaxUnpool):
    """`max_unpool1d` as a layer, for [batch, channels, length] and its indices."""

    _rank = 1


class MaxUnpool2d(_MaxUnpool):
    """`max_unpool2d` as a layer, for [batch, channels, height, width] and its indices."""

    _rank = 2


class MaxUnpool3d(_MaxUnpool):
    """`max_unpool3d` as a layer, for [batch, channels, depth, height, width] and its indices."""

    _rank = 3
