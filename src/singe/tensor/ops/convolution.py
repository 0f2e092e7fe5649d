"""The convolution primitives. Their gradients are expressed in terms of each other."""

from __future__ import annotations

from singe.core.ops import Op, Shape, Window
from singe.tensor.autocast import rounding_of
from singe.tensor.base import Tensor
from singe.tensor.dispatch import apply
from singe.tensor.tape import taped, wrt


def output_sizes(sizes: Shape, kernel: Shape, window: Window) -> Shape:
    """How many positions the kernel takes along each spatial axis; below 1 if it doesn't fit."""
    axes = zip(sizes, kernel, window.stride, window.padding, window.dilation, strict=True)
    return tuple(
        (size + sum(pads) - gap * (taps - 1) - 1) // stride + 1
        for size, taps, stride, pads, gap in axes
    )


def convolve(x: Tensor, weight: Tensor, window: Window) -> Tensor:
    """[batch, channels, *sizes] and [filters, channels / groups, *kernel], already checked."""
    x_shape, weight_shape = x.shape, weight.shape
    shape = (x_shape[0], weight_shape[0], *output_sizes(x_shape[2:], weight_shape[2:], window))
    return taped(
        _convolved(Op.CONV, x, weight, shape, window),
        wrt(x, lambda grad, weight: input_gradient(grad, weight, x_shape, window), weight),
        wrt(weight, lambda grad, x: weight_gradient(grad, x, weight_shape, window), x),
    )


def input_gradient(upstream: Tensor, weight: Tensor, shape: Shape, window: Window) -> Tensor:
    weight_shape = weight.shape
    return taped(
        _convolved(Op.CONV_INPUT_GRAD, upstream, weight, shape, window),
        wrt(upstream, lambda grad, weight: convolve(grad, weight, window), weight),
        wrt(weight, lambda grad, up: weight_gradient(up, grad, weight_shape, window), upstream),
    )


def weight_gradient(upstream: Tensor, x: Tensor, shape: Shape, window: Window) -> Tensor:
    x_shape = x.shape
    return taped(
        _convolved(Op.CONV_WEIGHT_GRAD, upstream, x, shape, window),
        wrt(upstream, lambda grad, x: convolve(x, grad, window), x),
        wrt(x, lambda grad, up: input_gradient(up, grad, x_shape, window), upstream),
    )


def _convolved(op: Op, first: Tensor, second: Tensor, shape: Shape, window: Window) -> Tensor:
    if rounding := rounding_of(first):
        window = window._replace(rounding=rounding)
    return apply(op, (first, second), shape, first.dtype, window)
