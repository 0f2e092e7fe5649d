"""Sliding windows, from which pooling is built. `unfold` and `fold` are each other's gradients."""

from __future__ import annotations

from singe.core.ops import Op, Shape, Window
from singe.tensor.base import Tensor
from singe.tensor.dispatch import apply
from singe.tensor.ops.convolution import output_sizes
from singe.tensor.tape import taped, wrt


def unfold(x: Tensor, kernel: Shape, window: Window) -> Tensor:
    """[batch, channels, *sizes] -> [batch, channels, *positions, *kernel]. The kernel must fit."""
    whole = x.shape
    shape = (*whole[:2], *output_sizes(whole[2:], kernel, window), *kernel)
    y = apply(Op.UNFOLD, (x,), shape, x.dtype, window)
    return taped(y, wrt(x, lambda grad: fold(grad, whole, window)))


def fold(windows: Tensor, shape: Shape, window: Window) -> Tensor:
    """The windows put back in a tensor of this shape, added up where they overlap."""
    kernel = windows.shape[len(shape) :]
    y = apply(Op.FOLD, (windows,), shape, windows.dtype, window)
    return taped(y, wrt(windows, lambda grad: unfold(grad, kernel, window)))
