"""Convolutions. Each takes an input with or without its batch axis."""

import math
from typing import ClassVar

from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape, Window
from singe.graph.free_sizes import pinned, within_limit
from singe.module import Module
from singe.nn import arguments
from singe.nn.arguments import Sizes, per_axis
from singe.nn.padding import BORDER_MODES
from singe.nn.weights import along_channels, check_operands, uniform_param
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion, convolution
from singe.tensor.ops.padding import pad

_PADDING_MODES = ("zeros", *BORDER_MODES)


@explain_keywords
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """[batch, in, length] and [out, in / groups, kernel] -> [batch, out, new length].

    `padding` may be "valid" or "same".
    """
    return _convolve("conv1d", 1, input, weight, bias, stride, padding, dilation, groups)


@explain_keywords
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """[batch, in, height, width] and [out, in / groups, *kernel] -> [batch, out, *new sizes].

    `padding` may be "valid" or "same".
    """
    return _convolve("conv2d", 2, input, weight, bias, stride, padding, dilation, groups)


@explain_keywords
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """[batch, in, depth, height, width] and [out, in / groups, *kernel] -> [batch, out, *sizes].

    `padding` may be "valid" or "same".
    """
    return _convolve("conv3d", 3, input, weight, bias, stride, padding, dilation, groups)


def _convolve(
    name: str,
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    padding_mode: str = "zeros",
) -> Tensor:
    x, kernel = arguments.batched(name, input, rank), kernel_of(name, weight, rank)
    check_operands(name, input, weight, bias, len(weight))
    window = checked_window(name, kernel, stride, padding, dilation, groups)
    check_channels(name, input, weight, groups, weight.shape[1] * groups)
    if not arguments.are_positive(*convolution.output_sizes(x.shape[2:], kernel, window)):
        raise ShapeError(
            f"{name}: an input of size {x.shape[2:]} is smaller than the kernel {kernel}, "
            "with its padding and dilation."
        )
    if padding_mode != "zeros":
        if x.tracked:  # widen, so that the border's gradient is added before rounding
            x, weight = conversion.widen(x), conversion.widen(weight)
        x = _padded(name, x, window, padding_mode)
        window = window._replace(padding=((0, 0),) * rank)
    y = convolution.convolve(x, weight, window).astype(input.dtype)
    return arguments.batched_as(input, y if bias is None else y + along_channels(bias, y))


def _padded(name: str, x: Tensor, window: Window, mode: str) -> Tensor:
    for size, pads in zip(x.shape[2:], window.padding, strict=True):
        least = {"reflect": max(pads) + 1, "circular": max(pads)}.get(mode, 1)
        if not within_limit(least, size):
            raise ShapeError(
                f"{name}: {mode} padding of {max(pads)} needs a size of {least} or more, "
                f"got {x.shape[2:]}."
            )
    return pad(x, ((0, 0), (0, 0), *window.padding), mode=BORDER_MODES[mode])


def kernel_of(name: str, weight: Tensor, rank: int) -> Shape:
    checks.tensors(name, weight)
    if weight.ndim != rank + 2 or 0 in weight.shape[2:]:
        raise ShapeError(
            f"{name}: expected a weight with two axes of channels and a kernel "
            f"[{arguments.SPATIAL_AXES[rank]}], got shape {weight.shape}."
        )
    return tuple(map(pinned, weight.shape[2:]))


def check_channels(name: str, input: Tensor, weight: Tensor, groups: int, expected: int) -> None:
    if len(weight) % groups:
        raise ShapeError(
            f"{name}: groups={groups} must divide the first axis of the weight, {weight.shape}."
        )
    channels = input.shape[1 - weight.ndim]
    if channels != expected:
        raise ShapeError(
            f"{name}: an input of shape {input.shape} has {channels} channels, but a weight of "
            f"shape {weight.shape} with groups={groups} takes {expected}. "
            f"Channels come before [{arguments.SPATIAL_AXES[weight.ndim - 2]}]."
        )


def checked_window(
    name: str, kernel: Shape, stride: Sizes, padding: Sizes | str, dilation: Sizes, groups: int
) -> Window:
    strides = per_axis(name, "stride", stride, len(kernel), least=1)
    gaps = per_axis(name, "dilation", dilation, len(kernel), least=1)
    if not isinstance(padding, str):
        totals = [2 * size for size in per_axis(name, "padding", padding, len(kernel), least=0)]
    elif padding == "valid":
        totals = [0] * len(kernel)
    elif padding == "same" and set(strides) == {1}:
        totals = [gap * (taps - 1) for gap, taps in zip(gaps, kernel, strict=True)]
    else:
        raise ArgumentError(
            f"{name}: padding must be sizes, 'valid', or 'same' with stride 1, got {padding!r}."
        )
    pads = tuple((total // 2, total - total // 2) for total in totals)
    return Window(strides, pads, gaps, checks.integer(name, "groups", groups, least=1))


class Filters(Module):
    """The settings and parameters that plain and transposed convolutions share."""

    _rank: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes | str,
        dilation: Sizes,
        groups: int,
        bias: bool,
        device: str | None,
        dtype: DType | None,
    ) -> None:
        name = type(self).__name__
        self.in_channels = checks.integer(name, "in_channels", in_channels, least=1)
        self.out_channels = checks.integer(name, "out_channels", out_channels, least=1)
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._rank, least=1)
        window = checked_window(name, self.kernel_size, stride, padding, dilation, groups)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"{name}: groups={groups} must divide both {in_channels} and {out_channels}."
            )
        self.stride = window.stride
        self.padding = padding if isinstance(padding, str) else tuple(p for p, _ in window.padding)
        self.dilation = window.dilation
        self.groups = window.groups
        whole, grouped = (
            (in_channels, out_channels) if self._transposed else (out_channels, in_channels)
        )
        shape = (whole, grouped // groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        self.weight = uniform_param(shape, fan_in, device, dtype)
        biased = arguments.flag(name, "bias", bias)
        self.bias = uniform_param((out_channels,), fan_in, device, dtype) if biased else None


class _Conv(Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size
        super().__init__(*sizes, stride, padding, dilation, groups, bias, device, dtype)
        name = type(self).__name__
        self.padding_mode = arguments.choice(name, "padding_mode", padding_mode, _PADDING_MODES)

    def forward(self, input: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return _convolve(type(self).__name__, self._rank, input, self.weight, self.bias, *settings)


class Conv1d(_Conv):
    """A convolution: [batch, in_channels, length] -> [batch, out_channels, new length]."""

    _rank = 1


class Conv2d(_Conv):
    """A convolution: [batch, in_channels, height, width] -> [batch, out_channels, *new sizes]."""

    _rank = 2


class Conv3d(_Conv):
    """A convolution: [batch, in_channels, depth, height, width] -> [batch, out_channels, ...]."""

    _rank = 3
