"""Convolution layers."""

import math
from collections.abc import Sequence

from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ShapeError
from singe.core.ops import Shape, Window
from singe.module import Module
from singe.nn.weights import check_operands, uniform_param
from singe.tensor import checks, convolution
from singe.tensor.base import Tensor

Sizes = int | Sequence[int]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """[batch, in, height, width] and [out, in / groups, *kernel] -> [batch, out, ...].

    The batch axis may be left out. `padding` may be "valid" or "same".
    """
    name, rank = "conv2d", 2
    checks.tensors(name, input, weight)
    if weight.ndim != rank + 2 or input.ndim not in (rank + 1, rank + 2) or 0 in weight.shape[2:]:
        raise ShapeError(
            f"{name}: expected an input [batch, channels, height, width] and a weight with "
            f"{rank + 2} axes, got shapes {input.shape} and {weight.shape}."
        )
    check_operands(name, input, weight, bias, len(weight))
    window = _window(name, weight.shape[2:], stride, padding, dilation, groups)
    x = input if input.ndim == weight.ndim else input[None]
    if x.shape[1] != weight.shape[1] * groups or len(weight) % groups:
        raise ShapeError(
            f"{name}: an input of shape {input.shape} has {x.shape[1]} channels, but a weight of "
            f"shape {weight.shape} with groups={groups} takes {weight.shape[1] * groups}. "
            "Channels come before height and width."
        )
    if min(convolution.output_sizes(x.shape[2:], weight.shape[2:], window)) < 1:
        raise ShapeError(
            f"{name}: an input of size {x.shape[2:]} is smaller than the kernel "
            f"{weight.shape[2:]}, with its padding and dilation."
        )
    y = convolution.convolve(x, weight, window)
    if bias is not None:
        y = y + bias.reshape(len(bias), *(1,) * rank)
    return y if x is input else y[0]


def per_axis(name: str, role: str, value: Sizes, rank: int, least: int) -> Shape:
    """A setting given once for all spatial axes, or once for each."""
    items = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(items) != rank:
        raise ArgumentError(f"{name}: {role} must be an int or {rank} ints, got {value!r}.")
    return tuple(checks.integer(name, role, item, least) for item in items)


def _window(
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


class Conv2d(Module):
    """A convolution: [batch, in_channels, height, width] -> [batch, out_channels, ...]."""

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
        *,
        device: str | None = None,
        dtype: DType | None = None,
    ) -> None:
        name = "Conv2d"
        self.in_channels = checks.integer(name, "in_channels", in_channels, least=1)
        self.out_channels = checks.integer(name, "out_channels", out_channels, least=1)
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, 2, least=1)
        window = _window(name, self.kernel_size, stride, padding, dilation, groups)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"{name}: groups={groups} must divide both {in_channels} and {out_channels}."
            )
        self.stride = window.stride
        self.padding = padding if isinstance(padding, str) else tuple(p for p, _ in window.padding)
        self.dilation = window.dilation
        self.groups = window.groups
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        self.weight = uniform_param(shape, fan_in, device, dtype)
        self.bias = uniform_param((out_channels,), fan_in, device, dtype) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return conv2d(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )
