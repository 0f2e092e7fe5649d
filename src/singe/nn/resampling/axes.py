"""Resizing one axis, by the nearest element or the two neighbouring ones.

The source position of each output element depends only on shapes. NumPy computes these positions,
rounding as PyTorch does, and the device gets them as a small table. With free sizes, the device
does the same arithmetic.
"""

from typing import Any

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Shape
from singe.graph.free_sizes import is_free, same
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, creation, logic, manipulation
from singe.tensor.ops.movement import resized

_SMALL_IMAGE = 128
"""Up to this output height plus width, PyTorch's CPU kernel rounds to nearest differently."""


def nearest(x: Tensor, axis: int, new: Shape, factor: float | None, mode: str) -> Tensor:
    """`new` has the result's sizes along all spatial axes."""
    before, after, real = x.shape[axis], new[axis - 2], _real(x)
    if any(map(is_free, (before, *new))):
        return _FreeAxis(x, axis, after, factor).nearest(mode, new)
    if len(new) == 2 and sum(new) <= _SMALL_IMAGE:
        return _nearest(x, axis, _small_image_sources(mode, before, after, factor))
    if mode == "nearest":
        return _nearest(x, axis, np.arange(after, dtype=real) * _step(before, after, factor, real))
    return _nearest(x, axis, _centres(before, after, factor, real) + 0.5)


def linear(x: Tensor, axis: int, after: int, factor: float | None, aligns_corners: bool) -> Tensor:
    before, real = x.shape[axis], _real(x)
    if is_free(before) or is_free(after):
        return _FreeAxis(x, axis, after, factor).linear(aligns_corners)
    if after == before:
        return x
    if aligns_corners:
        step = real(before - 1) / real(max(after - 1, 1))
        return _linear(x, axis, np.arange(after, dtype=real) * step)
    return _linear(x, axis, _centres(before, after, factor, real))


def _real(x: Tensor) -> Any:
    return np.float64 if x.dtype is dtypes.float64 else np.float32


def _step(before: int, after: int, factor: float | None, real: Any) -> Any:
    """The distance in the input between neighbouring output elements."""
    return real(before) / real(after) if factor is None else real(1 / factor)


def _centres(before: int, after: int, factor: float | None, real: Any) -> Array:
    """Each output's centre in the input, rounded once as by PyTorch's fused multiply-add."""
    exact = (np.arange(after) + 0.5) * float(_step(before, after, factor, real)) - 0.5
    return np.maximum(exact, 0).astype(real)


def _small_image_sources(mode: str, before: int, after: int, factor: float | None) -> Array:
    """Always in float32. "nearest" ignores a factor that keeps or exactly doubles the size."""
    if mode == "nearest" and after in (before, 2 * before):
        factor = None
    places = np.arange(after, dtype=np.float32) + (0 if mode == "nearest" else 0.5)
    sources: Array = places * _step(before, after, factor, np.float32)
    return sources


def _select(x: Tensor, axis: int, index: Array) -> Tensor:
    """The slices of `x` along an axis at these positions, which must be in range."""
    return along_axis.gather(x, _table(x, axis, index.astype(np.int64)), axis)


def _nearest(x: Tensor, axis: int, sources: Array) -> Tensor:
    size = x.shape[axis]
    index = np.minimum(sources.astype(np.float32).astype(np.int64), size - 1)
    times = len(index) // size
    if not np.array_equal(index, np.arange(size).repeat(times)):
        return _select(x, axis, index)
    # Even repeats are a broadcast, whose gradient is a sum and needs no scatter.
    return manipulation.repeat(x, times, axis=axis)


def _linear(x: Tensor, axis: int, sources: Array) -> Tensor:
    last = x.shape[axis] - 1
    if not last:  # interpolating an element with itself would turn an infinity into NaN
        return _nearest(x, axis, sources)
    below = np.minimum(np.floor(sources), last)
    fraction = _table(x, axis, np.minimum(sources - below, 1))
    above = np.minimum(below + 1, last)
    return _select(x, axis, below) * (1 - fraction) + _select(x, axis, above) * fraction


def _table(x: Tensor, axis: int, values: Array) -> Tensor:
    """The values as a tensor that broadcasts along this axis of `x`."""
    shape = resized((1,) * x.ndim, axis, len(values))
    return creation.tensor(values.reshape(shape), dtypes.from_numpy(values.dtype), x.device)


class _FreeAxis:
    """Resizes an axis as the functions above do, with a `where` for each test of a size."""

    def __init__(self, x: Tensor, axis: int, after: int, factor: float | None) -> None:
        self._x, self._axis, self._after, self._factor = x, axis, after, factor
        self._before = x.shape[axis]
        self._real = dtypes.float64 if x.dtype is dtypes.float64 else dtypes.float32

    def nearest(self, mode: str, new: Shape) -> Tensor:
        before, after = self._before, self._after
        for times in (1, 2, 4, 8):  # for which no step is rounded
            if same(after, times * before) and self._factor in (None, times):
                return manipulation.repeat(self._x, times, axis=self._axis)
        is_exact, single = mode == "nearest-exact", dtypes.float32
        large = self._places(self._real) * self._step(self._real)
        sources = (self._centres() + 0.5 if is_exact else large).astype(single)
        if len(new) == 2:
            step = self._step(single)
            if not is_exact:
                is_even = (self._number(after) == before) | (self._number(after) == 2 * before)
                step = logic.where(is_even, self._number(before, single) / after, step)
            small = (self._places(single) + 0.5 * is_exact) * step
            sources = logic.where(self._number(sum(new)) <= _SMALL_IMAGE, small, sources)
        return self._at(sources)

    def linear(self, aligns_corners: bool) -> Tensor:
        before, after, real = self._before, self._after, self._real
        if same(before, after):
            return self._x
        sources = self._centres()
        if aligns_corners:
            step = self._number(before - 1, real) / self._number(after - 1, real).clip(1)
            sources = self._places(real) * step
        is_copy = self._number(after) == before
        sources = logic.where(is_copy, self._places(real), sources)
        below = sources.floor().clip(max=before - 1)
        fraction, lower = (sources - below).clip(max=1), self._at(below)
        mixed = lower * (1 - fraction) + self._at(below + 1) * fraction
        return logic.where(is_copy | (self._number(before) == 1), lower, mixed)

    def _at(self, sources: Tensor) -> Tensor:
        index = sources.astype(dtypes.int64).clip(max=self._before - 1)
        return along_axis.gather(self._x, index, self._axis)

    def _number(self, number: float, dtype: DType = dtypes.int64) -> Tensor:
        return creation.full((), number, dtype=dtype, device=self._x.device)

    def _places(self, dtype: DType) -> Tensor:
        shape = resized((1,) * self._x.ndim, self._axis, self._after)
        return creation.positions(shape, self._x.device).astype(dtype)

    def _step(self, dtype: DType) -> Tensor:
        if self._factor is None:
            return self._number(self._before, dtype) / self._after
        return self._number(1 / self._factor, dtype)

    def _centres(self) -> Tensor:
        step = self._step(self._real).astype(dtypes.float64)
        return ((self._places(dtypes.float64) + 0.5) * step - 0.5).clip(0).astype(self._real)
