"""Pooling over sliding windows. Each takes an input with or without its batch axis."""

import functools
import math
import operator
from typing import ClassVar, NamedTuple

from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape, Window
from singe.graph.free_sizes import is_free
from singe.module import Module
from singe.nn import arguments
from singe.nn.arguments import Sizes, per_axis
from singe.nn.pooling.maxima import NOWHERE, Maxima, maxima
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import conversion, convolution, creation, logic
from singe.tensor.ops.windows import unfold


class _Sliding(NamedTuple):
    """A pool's checked settings, with an entry per spatial axis."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool


@explain_keywords
def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """The maximum of each window of [batch, channels, length]. The first gets the gradient.

    With `return_indices` the result is a pair: the maxima, and the row-major position of each
    within its channel.
    """
    sliding = _sliding("max_pool1d", 1, kernel_size, stride, padding, dilation, ceil_mode)
    return _max("max_pool1d", input, sliding, return_indices)


@explain_keywords
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """As `max_pool1d`, for [batch, channels, height, width]."""
    sliding = _sliding("max_pool2d", 2, kernel_size, stride, padding, dilation, ceil_mode)
    return _max("max_pool2d", input, sliding, return_indices)


@explain_keywords
def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """As `max_pool1d`, for [batch, channels, depth, height, width]."""
    sliding = _sliding("max_pool3d", 3, kernel_size, stride, padding, dilation, ceil_mode)
    return _max("max_pool3d", input, sliding, return_indices)


@explain_keywords
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of [batch, channels, length]."""
    sliding = _sliding("avg_pool1d", 1, kernel_size, stride, padding, 1, ceil_mode)
    return _average("avg_pool1d", input, sliding, count_include_pad, None)


@explain_keywords
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of [batch, channels, height, width]."""
    name = "avg_pool2d"
    sliding = _sliding(name, 2, kernel_size, stride, padding, 1, ceil_mode)
    return _average(name, input, sliding, count_include_pad, _divisor(name, divisor_override))


@explain_keywords
def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of [batch, channels, depth, height, width]."""
    name = "avg_pool3d"
    sliding = _sliding(name, 3, kernel_size, stride, padding, 1, ceil_mode)
    return _average(name, input, sliding, count_include_pad, _divisor(name, divisor_override))


def _max(name: str, input: Tensor, sliding: _Sliding, return_indices: bool) -> Maxima:
    kernel = sliding.kernel
    # Widened, since the gradients of overlapping windows add up.
    x = conversion.widen(arguments.batched(name, input, len(kernel)))
    window = _window(name, x.shape[2:], sliding)
    inside = _coverage(x, x.shape[2:], kernel, window) > 0 if _is_padded(window) else None
    windows = unfold(x, kernel, window)
    wants_indices = arguments.flag(name, "return_indices", return_indices)
    return maxima(input, windows, inside, _indices(x, windows, window) if wants_indices else None)


def _indices(x: Tensor, windows: Tensor, window: Window) -> Tensor:
    """The row-major position in its channel of each element of the windows, to broadcast."""
    rank = x.ndim - 2
    terms = []
    for n, (stride, (pad, _), gap) in enumerate(zip(*window[:3], strict=True)):
        starts, taps = (creation.positions_along(windows, 2 + n + k) for k in (0, rank))
        along = starts * stride + taps * gap - pad
        # Padding after the end never comes first in its window, so it needs no mask.
        terms.append(logic.where(along < 0, NOWHERE, along * math.prod(x.shape[3 + n :])))
    return functools.reduce(operator.add, terms)


def _average(
    name: str, input: Tensor, sliding: _Sliding, count_padding: bool, divisor: int | None
) -> Tensor:
    kernel, axes = sliding.kernel, range(-len(sliding.kernel), 0)
    x = conversion.widen(arguments.batched(name, input, len(kernel)))
    sizes = x.shape[2:]
    counted = window = _window(name, sizes, sliding)
    if count_padding:  # but never what ceil_mode adds beyond it
        sizes = tuple(size + 2 * pad for size, pad in zip(sizes, sliding.padding, strict=True))
        counted = window._replace(padding=tuple((0, end - pad) for pad, end in window.padding))
    count: Operand = divisor or math.prod(kernel)
    if divisor is None and _is_padded(counted):
        count = _coverage(x, sizes, kernel, counted).sum(axes)
    y = unfold(x, kernel, window).sum(axes) / count
    return arguments.batched_as(input, y.astype(input.dtype))


def _coverage(like: Tensor, sizes: Shape, kernel: Shape, window: Window) -> Tensor:
    """[1, 1, *positions, *kernel]: 1 where a window lies within these sizes, and 0 in padding."""
    ones = creation.ones((1, 1, *sizes), dtype=like.dtype, device=like.device)
    return unfold(ones, kernel, window)


def _is_padded(window: Window) -> bool:
    return any(map(any, window.padding))


def _window(name: str, sizes: Shape, sliding: _Sliding) -> Window:
    kernel, strides, padding, gaps, ceil_mode = sliding
    pads = []
    for size, taps, stride, pad, gap in zip(sizes, kernel, strides, padding, gaps, strict=True):
        # ceil_mode adds a last, partial window, unless that would start beyond the input.
        reach = gap * (taps - 1)
        most = min(stride - 1, reach - pad) if ceil_mode else 0
        # A free size gets all the padding that any size needs, which adds no further window.
        overhang = most if is_free(size) else (reach + 1 - size - 2 * pad) % stride
        pads.append((pad, pad + overhang if 0 < overhang <= most else pad))
    window = Window(strides, tuple(pads), gaps)
    if not arguments.are_positive(*sizes, *convolution.output_sizes(sizes, kernel, window)):
        raise ShapeError(
            f"{name}: an input of size {sizes} is too small for a window of size {kernel}, "
            f"with padding {padding} and dilation {gaps}."
        )
    return window


def _sliding(
    name: str,
    rank: int,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> _Sliding:
    kernel = per_axis(name, "kernel_size", kernel_size, rank, least=1)
    strides = kernel if stride is None else per_axis(name, "stride", stride, rank, least=1)
    pads = per_axis(name, "padding", padding, rank, least=0)
    if any(2 * pad > taps for pad, taps in zip(pads, kernel, strict=True)):
        raise ArgumentError(f"{name}: padding {pads} must be at most half the kernel {kernel}.")
    gaps = per_axis(name, "dilation", dilation, rank, least=1)
    return _Sliding(kernel, strides, pads, gaps, arguments.flag(name, "ceil_mode", ceil_mode))


def _divisor(name: str, divisor: int | None) -> int | None:
    return None if divisor is None else checks.integer(name, "divisor_override", divisor, least=1)


class _MaxPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode = _sliding(
            type(self).__name__, self._rank, kernel_size, stride, padding, dilation, ceil_mode
        )
        self.return_indices = arguments.flag(type(self).__name__, "return_indices", return_indices)

    def forward(self, input: Tensor) -> Maxima:
        name = type(self).__name__
        settings = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return_indices = getattr(self, "return_indices", False)  # older pickles lack it
        return _max(name, input, _sliding(name, self._rank, *settings), return_indices)


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer: [batch, channels, length] -> [batch, channels, new length]."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer: [batch, channels, height, width] -> [batch, channels, *sizes]."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """`max_pool3d` as a layer: [batch, channels, depth, height, width] -> new sizes."""

    _rank = 3


class AvgPool1d(Module):
    """`avg_pool1d` as a layer: [batch, channels, length] -> [batch, channels, new length]."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        sliding = _sliding("AvgPool1d", 1, kernel_size, stride, padding, 1, ceil_mode)
        self.kernel_size, self.stride, self.padding, _, self.ceil_mode = sliding
        self.count_include_pad = count_include_pad

    def forward(self, input: Tensor) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool1d(input, *settings, self.count_include_pad)


class _AvgPool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        name = type(self).__name__
        sliding = _sliding(name, self._rank, kernel_size, stride, padding, 1, ceil_mode)
        self.kernel_size, self.stride, self.padding, _, self.ceil_mode = sliding
        self.count_include_pad = count_include_pad
        self.divisor_override = _divisor(name, divisor_override)

    def forward(self, input: Tensor) -> Tensor:
        pool = avg_pool2d if self._rank == 2 else avg_pool3d
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return pool(input, *settings, self.count_include_pad, self.divisor_override)


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer: [batch, channels, height, width] -> [batch, channels, *sizes]."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """`avg_pool3d` as a layer: [batch, channels, depth, height, width] -> new sizes."""

    _rank = 3
