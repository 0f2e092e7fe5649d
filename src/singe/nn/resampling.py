"""Resizing sequences and images, one axis at a time.

The source position of each output element depends only on shapes. NumPy computes these positions,
rounding as PyTorch does, and the device gets them as a small table.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape
from singe.module import Module
from singe.nn import arguments
from singe.nn.arguments import Sizes
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, conversion, creation, movement
from singe.tensor.ops.movement import resized

Factors = float | Sequence[float]

_RANKS = {"nearest": (1, 2, 3), "nearest-exact": (1, 2, 3), "linear": (1,), "bilinear": (2,)}
"""The numbers of spatial axes that each mode takes."""
_SMALL_IMAGE = 128
"""Up to this output height plus width, PyTorch's CPU kernel rounds to nearest differently."""


@explain_keywords
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize [batch, channels, *sizes] to `size`, or by `scale_factor`, rounding down.

    `mode` is "nearest", "nearest-exact", "linear" (one spatial axis) or "bilinear" (two).
    The nearest modes take any element type.
    """
    name = "interpolate"
    _check_settings(name, size, scale_factor, mode, align_corners, recompute_scale_factor)
    nearest = mode.startswith("nearest")
    (checks.tensors if nearest else checks.floats)(name, input)
    old = input.shape[2:]
    if len(old) not in _RANKS[mode]:
        raise ShapeError(
            f"{name}: mode {mode!r} takes [batch, channels] and "
            f"{' or '.join(map(str, _RANKS[mode]))} spatial axes, got shape {input.shape}."
        )
    new, factors = _new_sizes(name, old, size, scale_factor)
    if min(*old, *new) < 1:
        raise ShapeError(f"{name}: cannot resize from {old} to {new}: a size is 0.")

    x = conversion.widen(input)
    real: Any = np.float64 if x.dtype is dtypes.float64 else np.float32
    is_small_image = len(new) == 2 and sum(new) <= _SMALL_IMAGE
    for number, (before, after) in enumerate(zip(old, new, strict=True)):
        factor = None if factors is None or recompute_scale_factor else factors[number]
        if nearest and is_small_image:
            x = _nearest(x, 2 + number, _small_image_sources(mode, before, after, factor))
        elif mode == "nearest":
            step = _step(before, after, factor, real)
            x = _nearest(x, 2 + number, np.arange(after, dtype=real) * step)
        elif mode == "nearest-exact":
            x = _nearest(x, 2 + number, _centres(before, after, factor, real) + 0.5)
        elif after != before and align_corners:
            step = real(before - 1) / real(max(after - 1, 1))
            x = _linear(x, 2 + number, np.arange(after, dtype=real) * step)
        elif after != before:
            x = _linear(x, 2 + number, _centres(before, after, factor, real))
    return x.astype(input.dtype)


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


def select(x: Tensor, axis: int, index: Array) -> Tensor:
    """The slices of `x` along an axis at these positions, which must be in range."""
    return along_axis.gather(x, _table(x, axis, index.astype(np.int64)), axis)


def _nearest(x: Tensor, axis: int, sources: Array) -> Tensor:
    size = x.shape[axis]
    index = np.minimum(sources.astype(np.float32).astype(np.int64), size - 1)
    times = len(index) // size
    if not np.array_equal(index, np.arange(size).repeat(times)):
        return select(x, axis, index)
    # Even repeats are a broadcast, whose gradient is a sum and needs no scatter.
    spaced = x.reshape((*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    repeated = movement.broadcast_to(spaced, resized(spaced.shape, axis + 1, times))
    return repeated.reshape(resized(x.shape, axis, len(index)))


def _linear(x: Tensor, axis: int, sources: Array) -> Tensor:
    last = x.shape[axis] - 1
    if not last:  # interpolating an element with itself would turn an infinity into NaN
        return _nearest(x, axis, sources)
    below = np.minimum(np.floor(sources), last)
    fraction = _table(x, axis, np.minimum(sources - below, 1))
    above = np.minimum(below + 1, last)
    return select(x, axis, below) * (1 - fraction) + select(x, axis, above) * fraction


def _table(x: Tensor, axis: int, values: Array) -> Tensor:
    """The values as a tensor that broadcasts along this axis of `x`."""
    shape = resized((1,) * x.ndim, axis, len(values))
    return creation.tensor(values.reshape(shape), dtypes.from_numpy(values.dtype), x.device)


def _new_sizes(
    name: str, old: Shape, size: Sizes | None, scale_factor: Factors | None
) -> tuple[Shape, tuple[float, ...] | None]:
    """The output's spatial sizes, and the factor for each if `scale_factor` was given."""
    if size is not None:
        return arguments.per_axis(name, "size", size, len(old), least=1), None
    factors = _factors(name, scale_factor)
    if not isinstance(scale_factor, Sequence):
        factors *= len(old)
    if len(factors) != len(old):
        raise ArgumentError(
            f"{name}: scale_factor must be a number or {len(old)} numbers, got {scale_factor!r}."
        )
    return tuple(math.floor(n * factor) for n, factor in zip(old, factors, strict=True)), factors


def _factors(name: str, scale_factor: Any) -> tuple[float, ...]:
    role = "scale_factor"
    items = scale_factor if isinstance(scale_factor, Sequence) else (scale_factor,)
    factors = [
        checks.between(name, role, arguments.static(name, role, item), 0, math.inf)
        for item in items
    ]
    if not all(0 < factor < math.inf for factor in factors):
        raise ArgumentError(f"{name}: {role} must be positive and finite, got {scale_factor!r}.")
    return tuple(factors)


def _check_settings(
    name: str,
    size: Sizes | None,
    scale_factor: Factors | None,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
) -> None:
    arguments.choice(name, "mode", mode, _RANKS)
    if (size is None) == (scale_factor is None):
        raise ArgumentError(f"{name}: give either size or scale_factor.")
    if size is None:
        _factors(name, scale_factor)
    elif recompute_scale_factor:
        raise ArgumentError(f"{name}: recompute_scale_factor needs a scale_factor, not a size.")
    else:
        arguments.per_axis(name, "size", size, len(size) if isinstance(size, Sequence) else 1, 1)
    if align_corners is not None and mode.startswith("nearest"):
        raise ArgumentError(f"{name}: align_corners is for 'linear' and 'bilinear', not {mode!r}.")


class Upsample(Module):
    """`interpolate` as a layer: [batch, channels, *sizes] -> [batch, channels, *new sizes]."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        _check_settings("Upsample", size, scale_factor, mode, align_corners, recompute_scale_factor)
        self.size = size
        self.scale_factor = scale_factor
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        settings = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(input, self.size, self.scale_factor, *settings)
