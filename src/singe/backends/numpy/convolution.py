"""Sliding windows, and convolution with its two gradients as matrix products of them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.ops import Shape, StridedSlice, Window


def forward(x: Array, weight: Array, shape: Shape, window: Window) -> Array:
    patches = _patches(x, weight.shape[2:], shape[2:], window)
    result: Array = _filters(weight, window) @ patches
    return result.reshape(shape)


def weight_gradient(grad: Array, x: Array, shape: Shape, window: Window) -> Array:
    patches = _patches(x, shape[2:], grad.shape[2:], window)
    result: Array = (_grouped(grad, window) @ patches.mT).sum(0, np.float64)
    return result.reshape(shape)


def input_gradient(grad: Array, weight: Array, shape: Shape, window: Window) -> Array:
    kernel, positions = weight.shape[2:], grad.shape[2:]
    patches = _filters(weight, window).mT @ _grouped(grad, window)
    patches = patches.reshape(*shape[:2], math.prod(kernel), *positions)
    return _added_up(patches, shape, kernel, window)


def unfold(x: Array, shape: Shape, window: Window) -> Array:
    positions, kernel = shape[2 : x.ndim], shape[x.ndim :]
    return np.moveaxis(_by_tap(x, kernel, positions, window), 2, -1).reshape(shape)


def fold(windows: Array, shape: Shape, window: Window) -> Array:
    kernel = windows.shape[len(shape) :]
    flat = windows.reshape(*windows.shape[: len(shape)], math.prod(kernel))
    return _added_up(np.moveaxis(flat, -1, 2), shape, kernel, window)


def _by_tap(x: Array, kernel: Shape, positions: Shape, window: Window) -> Array:
    """[batch, channels, elements of the kernel, *positions]."""
    padded = np.pad(x, ((0, 0), (0, 0), *window.padding))
    return np.stack([padded[touched] for touched in _taps(kernel, positions, window)], axis=2)


def _added_up(by_tap: Array, shape: Shape, kernel: Shape, window: Window) -> Array:
    """The transpose of `_by_tap`."""
    sizes = [size + sum(pads) for size, pads in zip(shape[2:], window.padding, strict=True)]
    padded = np.zeros((*shape[:2], *sizes), by_tap.dtype)
    for tap, touched in enumerate(_taps(kernel, by_tap.shape[3:], window)):
        padded[touched] += by_tap[:, :, tap]
    inside = StridedSlice(tuple(before for before, _ in window.padding), (1,) * len(kernel))
    return padded[:, :, *inside.slices(shape[2:])]


def _taps(kernel: Shape, positions: Shape, window: Window) -> Iterator[tuple[Any, ...]]:
    """For each element of the kernel, the part of the padded input that it meets."""
    for tap in itertools.product(*map(range, kernel)):
        starts = tuple(index * gap for index, gap in zip(tap, window.dilation, strict=True))
        yield (..., *StridedSlice(starts, window.stride).slices(positions))


def _patches(x: Array, kernel: Shape, positions: Shape, window: Window) -> Array:
    """[batch, groups, channels of a group * kernel, positions]."""
    stacked = _by_tap(x, kernel, positions, window)
    rows = x.shape[1] // window.groups * math.prod(kernel)
    return stacked.reshape(len(x), window.groups, rows, math.prod(positions))


def _filters(weight: Array, window: Window) -> Array:
    """[groups, filters of a group, channels of a group * kernel]."""
    return weight.reshape(window.groups, len(weight) // window.groups, math.prod(weight.shape[1:]))


def _grouped(grad: Array, window: Window) -> Array:
    """[batch, groups, filters of a group, positions]."""
    filters = grad.shape[1] // window.groups
    return grad.reshape(len(grad), window.groups, filters, math.prod(grad.shape[2:]))
