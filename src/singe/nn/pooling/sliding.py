"""Pooling over sliding windows. Each takes an input with or without its batch axis."""

import math
from typing import ClassVar, NamedTuple

from singe.core import dtypes
from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape, Window
from singe.graph.free_sizes import is_free
from singe.module import Module
from singe.nn import arguments
from singe.nn.arguments import Sizes, per_axis
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import conversion, convolution, creation, logic
from singe.tensor.ops.windows import unfold
from singe.tensor.tape import taped, wrt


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
) -> Tensor:
    """The maximum of each window of [batch, channels, length]. The first gets the gradient."""
    name = "max_pool1d"
    return _max(name, input, _sliding(name, 1, kernel_size, stride, padding, dilation, ceil_mode))


@explain_keywords
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """As `max_pool1d`, for [batch, channels, height, width]."""
    name = "max_pool2d"
    return _max(name, input, _sliding(name, 2, kernel_size, stride, padding, dilation, ceil_mode))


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


def first_maximum(windows: Tensor, rank: int, inside: Tensor | None = None) -> Tensor:
    """The maximum over the last `rank` axes, among the elements that are `inside`.

    Unlike `max`, which shares the gradient among equal elements, it gives all to the first.
    """
    axes, kernel = range(-rank, 0), windows.shape[-rank:]
    values = (
        windows.detach() if inside is None else logic.where(inside, windows.detach(), -math.inf)
    )
    y = values.max(axes, keepdims=True)
    if windows.tracked:
        hits = (values == y) | logic.isnan(values)
        taps = creation.positions(kernel, windows.device).astype(dtypes.int32)
        hits = hits if inside is None else hits & inside
        first = logic.where(hits, taps, taps.size).min(axes, keepdims=True)

        def rule(grad: Tensor, taps: Tensor, first: Tensor) -> Tensor:
            return logic.where(taps == first, grad, 0)

        y = taped(y, wrt(windows, rule, taps, first))
    return y.reshape(windows.shape[:-rank])


def _max(name: str, input: Tensor, sliding: _Sliding) -> Tensor:
    kernel = sliding.kernel
    # Widened, since the gradients of overlapping windows add up.
    x = conversion.widen(arguments.batched(name, input, len(kernel)))
    window = _window(name, x.shape[2:], sliding)
    inside = _coverage(x, x.shape[2:], kernel, window) > 0 if _is_padded(window) else None
    y = first_maximum(unfold(x, kernel, window), len(kernel), inside)
    return arguments.batched_as(input, y.astype(input.dtype))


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
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode = _sliding(
            type(self).__name__, self._rank, kernel_size, stride, padding, dilation, ceil_mode
        )

    def forward(self, input: Tensor) -> Tensor:
        name = type(self).__name__
        settings = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return _max(name, input, _sliding(name, self._rank, *settings))


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer: [batch, channels, length] -> [batch, channels, new length]."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer: [batch, channels, height, width] -> [batch, channels, *sizes]."""

    _rank = 2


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


class AvgPool2d(Module):
    """`avg_pool2d` as a layer: [batch, channels, height, width] -> [batch, channels, *sizes]."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        sliding = _sliding("AvgPool2d", 2, kernel_size, stride, padding, 1, ceil_mode)
        self.kernel_size, self.stride, self.padding, _, self.ceil_mode = sliding
        self.count_include_pad = count_include_pad
        self.divisor_override = _divisor("AvgPool2d", divisor_override)

    def forward(self, input: Tensor) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return avg_pool2d(input, *settings, self.count_include_pad, self.divisor_override)
