"""Primitives that rearrange elements. PyTorch has no negative strides, so those flip a copy."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from singe.core.ops import Op, Shape, StridedSlice, Window

OPS = frozenset({Op.RESHAPE, Op.BROADCAST, Op.PERMUTE, Op.SLICE, Op.PLACE, Op.CONCAT, Op.UNFOLD})


def move(op: Op, inputs: Sequence[torch.Tensor], shape: Shape, attrs: Any) -> torch.Tensor:
    x = inputs[0]
    match op:
        case Op.RESHAPE:
            return x.reshape(shape)
        case Op.BROADCAST:
            return x.expand(shape)
        case Op.PERMUTE:
            return x.permute(attrs)
        case Op.SLICE:
            return _flipped(x[_ascending(attrs, shape)], attrs)
        case Op.PLACE:
            result = x.new_zeros(shape)
            if x.numel():
                result[_ascending(attrs, x.shape)] = _flipped(x, attrs)
            return result
        case Op.UNFOLD:
            return _unfold(x, shape, attrs)
    return torch.cat(list(inputs), attrs)


def _ascending(selection: StridedSlice, counts: Shape) -> tuple[slice, ...]:
    """The slice's positions from least to greatest. No count is zero."""
    slices = []
    for start, step, count in zip(selection.starts, selection.steps, counts, strict=True):
        first, last = sorted((start, start + step * (count - 1)))
        slices.append(slice(first, last + 1, abs(step) if count > 1 else 1))
    return tuple(slices)


def _flipped(x: torch.Tensor, selection: StridedSlice) -> torch.Tensor:
    axes = [axis for axis, step in enumerate(selection.steps) if step < 0]
    return x.flip(axes) if axes else x


def padded_shape(shape: Shape, window: Window) -> Shape:
    sizes = (size + sum(pads) for size, pads in zip(shape[2:], window.padding, strict=True))
    return (*shape[:2], *sizes)


def padded(x: torch.Tensor, window: Window) -> torch.Tensor:
    if not any(map(any, window.padding)):
        return x
    result = x.new_zeros(padded_shape(x.shape, window))
    unpadded(result, x.shape, window).copy_(x)
    return result


def unpadded(x: torch.Tensor, shape: Shape, window: Window) -> torch.Tensor:
    """A view of the part that isn't padding, which has this shape."""
    for axis, (before, _) in enumerate(window.padding, start=2):
        x = x.narrow(axis, before, shape[axis])
    return x


def _unfold(x: torch.Tensor, shape: Shape, window: Window) -> torch.Tensor:
    kernel, x = shape[x.ndim :], padded(x, window)
    settings = zip(kernel, window.stride, window.dilation, strict=True)
    for axis, (size, stride, gap) in enumerate(settings, start=2):
        x = x.unfold(axis, (size - 1) * gap + 1, stride).narrow(axis, 0, shape[axis])[..., ::gap]
    return x


def fold(windows: torch.Tensor, shape: Shape, window: Window) -> torch.Tensor:
    positions, kernel = windows.shape[2 : len(shape)], windows.shape[len(shape) :]
    total = windows.new_zeros(padded_shape(shape, window))
    for tap in itertools.product(*map(range, kernel)):
        starts = tuple(index * gap for index, gap in zip(tap, window.dilation, strict=True))
        total[..., *StridedSlice(starts, window.stride).slices(positions)].add_(windows[..., *tap])
    return unpadded(total, shape, window)
