"""Cutting, resizing and warping the last two axes of an array.

Nothing here uses BLAS, whose rounding can depend on the number of threads.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from singe.core.backend import Array

NEAREST = ("nearest", "nearest-exact")
_STRIP = 8192
"""The pixels that a warp makes at a time, so that their positions stay in the cache."""


def window(array: Array, top: int, left: int, size: tuple[int, int], fill: Array) -> Array:
    """A rectangle, which is `fill` wherever it lies outside the array."""
    rows = slice(max(top, 0), max(top + size[0], 0))
    columns = slice(max(left, 0), max(left + size[1], 0))
    inside = array[..., rows, columns]
    if inside.shape[-2:] == size:
        return inside
    result = np.empty((*array.shape[:-2], *size), array.dtype)
    result[...] = fill
    y, x = rows.start - top, columns.start - left
    result[..., y : y + inside.shape[-2], x : x + inside.shape[-1]] = inside
    return result


def resize(array: Array, size: tuple[int, int], interpolation: str, antialias: bool) -> Array:
    if interpolation in NEAREST or array.dtype.kind == "b":
        for axis, after in zip((-2, -1), size, strict=True):
            array = array.take((2 * np.arange(after) + 1) * array.shape[axis] // (2 * after), axis)
        return array
    if array.shape[-2:] == size:
        return array
    values = array
    # Gathering whole rows is faster than gathering columns, so each pass turns the array over.
    for after in size:
        values = _resize_rows(values, after, interpolation, antialias).swapaxes(-2, -1)
    return rounded(values, array.dtype)


def warp(array: Array, inverse: Array, size: tuple[int, int], blends: bool, fill: Array) -> Array:
    """Read each pixel of the result at `inverse @ (x, y, 1)`, measured from the top left corner."""
    height, width = array.shape[-2:]
    # With a border of fill, clipping a position is all that it takes to read outside the array.
    bordered = window(array, -1, -1, (height + 3, width + 3), fill)
    blends = blends and array.dtype.kind != "b"
    ys, xs = np.arange(size[0])[:, None] + 0.5, np.arange(size[1]) + 0.5
    result = np.empty((*array.shape[:-2], *size), array.dtype)
    step = max(_STRIP // size[1], 1)
    for top in range(0, size[0], step):
        x, y = (
            (a * xs + (b * ys[top : top + step] + (c + (0.5 if blends else 1)))).clip(0, side + 1)
            for (a, b, c), side in zip(inverse, (width, height), strict=True)
        )
        result[..., top : top + step, :] = _read(bordered, x, y, blends)
    return result


def _read(array: Array, x: Array, y: Array, blends: bool) -> Array:
    """The pixels whose indices are `x` and `y` rounded down, or blended with the next ones."""
    height, width = array.shape[-2:]
    flat = array.reshape(*array.shape[:-2], height * width)
    column, row = x.astype(np.intp), y.astype(np.intp)
    at = row * width + column
    if not blends:
        nearest: Array = flat.take(at, -1)
        return nearest
    dtype = working_type(array.dtype)
    right, down = (x - column).astype(dtype), (y - row).astype(dtype)
    a, b, c, d = (flat.take(at + n, -1).astype(dtype, copy=False) for n in (0, 1, width, width + 1))
    return rounded(_between(_between(a, b, right), _between(c, d, right), down), array.dtype)


def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.promote_types(dtype, np.float32)


def rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    """Floats, which may be overwritten, as the nearest values of an image's type."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        np.rint(values, out=values).clip(limits.min, limits.max, out=values)
    return values.astype(dtype, order="C", copy=False)


def _between(first: Array, second: Array, share: Array) -> Array:
    """Overwrites `second`."""
    second -= first
    second *= share
    second += first
    return second


def _resize_rows(array: Array, after: int, interpolation: str, antialias: bool) -> Array:
    dtype = working_type(array.dtype)
    if array.shape[-2] == after:
        return array.astype(dtype)
    sources, weights = _taps(array.shape[-2], after, interpolation, antialias)
    total: Array = np.einsum("...trc,tr->...rc", array.take(sources, -2), weights.astype(dtype))
    return total


@functools.lru_cache(256)
def _taps(before: int, after: int, interpolation: str, antialias: bool) -> tuple[Array, Array]:
    """The rows that each new row is made of, and their weights: both [taps, after]."""
    step = before / after
    stretch = max(step, 1) if antialias else 1
    reach = stretch * (2 if interpolation == "bicubic" else 1)
    centres = (np.arange(after) + 0.5) * step
    sources = np.floor(centres - reach + 0.5) + np.arange(math.ceil(2 * reach))[:, None]
    distances = np.abs(sources + 0.5 - centres) / stretch
    if interpolation == "bicubic":
        weights = _cubic(distances, -0.5 if antialias else -0.75)  # PyTorch's two slopes
    else:
        weights = np.maximum(1 - distances, 0)
    if antialias:  # its filter stops at the edge, and the plain one repeats the edge
        weights *= (sources >= 0) & (sources < before)
    return sources.clip(0, before - 1).astype(np.intp), weights / weights.sum(0)


def _cubic(x: Array, slope: float) -> Array:
    """Keys' cubic convolution kernel."""
    near = ((slope + 2) * x - (slope + 3)) * x * x + 1
    far = slope * (x - 1) * np.square(np.minimum(x, 2) - 2)
    return np.where(x < 1, near, far)
