"""Resizing sequences, images and volumes, one axis at a time."""

import math
from collections.abc import Sequence
from typing import Any

from singe.core.errors import ArgumentError, ShapeError
from singe.core.keywords import explain_keywords
from singe.core.ops import Shape
from singe.module import Module
from singe.nn import arguments
from singe.nn.arguments import Sizes
from singe.nn.pooling.adaptive import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from singe.nn.resampling import axes, filters
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion

Factors = float | Sequence[float]

_RANKS = {
    "nearest": (1, 2, 3),
    "nearest-exact": (1, 2, 3),
    "area": (1, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "bicubic": (2,),
    "trilinear": (3,),
}
"""The numbers of spatial axes that each mode takes."""
_AREA_POOLS = {1: adaptive_avg_pool1d, 2: adaptive_avg_pool2d, 3: adaptive_avg_pool3d}


@explain_keywords
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize [batch, channels, *sizes] to `size`, or by `scale_factor`, rounding down.

    `mode` is "nearest", "nearest-exact", "area", "linear" (one spatial axis), "bilinear" or
    "bicubic" (two), or "trilinear" (three). The nearest modes take any element type. With
    `antialias`, "bilinear" and "bicubic" widen their filter by as much as the image shrinks.
    """
    name = "interpolate"
    _check_settings(
        name, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    (checks.tensors if mode.startswith("nearest") else checks.floats)(name, input)
    old = input.shape[2:]
    if len(old) not in _RANKS[mode]:
        raise ShapeError(
            f"{name}: mode {mode!r} takes [batch, channels] and "
            f"{' or '.join(map(str, _RANKS[mode]))} spatial axes, got shape {input.shape}."
        )
    new, factors = _new_sizes(name, old, size, scale_factor)
    if not arguments.are_positive(*old, *new):
        raise ShapeError(f"{name}: cannot resize from {old} to {new}: a size is 0.")
    factors = None if recompute_scale_factor else factors
    return resize(input, new, factors, mode, bool(align_corners), antialias)


def resize(
    input: Tensor,
    sizes: Shape,
    factors: Sequence[float | None] | None,
    mode: str,
    aligns_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    """`interpolate` with checked arguments. An axis's factor replaces the ratio of its sizes."""
    if mode == "area":
        return _AREA_POOLS[len(sizes)](input, sizes)
    x = conversion.widen(input)
    for axis, after in enumerate(sizes, start=2):
        factor = None if factors is None else factors[axis - 2]
        if mode.startswith("nearest"):
            x = axes.nearest(x, axis, sizes, factor, mode)
        elif antialias:
            x = filters.antialiased(x, axis, after, factor, aligns_corners, mode)
        elif mode == "bicubic":
            x = filters.cubic(x, axis, after, factor, aligns_corners)
        else:
            x = axes.linear(x, axis, after, factor, aligns_corners)
    return x.astype(input.dtype)


def _new_sizes(
    name: str, old: Shape, size: Sizes | None, scale_factor: Factors | None
) -> tuple[Shape, tuple[float, ...] | None]:
    """The output's spatial sizes, and the factor for each if `scale_factor` was given."""
    if size is not None:
        return arguments.sizes_per_axis(name, "size", size, len(old), least=1), None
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
    antialias: bool,
) -> None:
    arguments.choice(name, "mode", mode, _RANKS)
    if (size is None) == (scale_factor is None):
        raise ArgumentError(f"{name}: give either size or scale_factor.")
    if size is None:
        _factors(name, scale_factor)
    elif recompute_scale_factor:
        raise ArgumentError(f"{name}: recompute_scale_factor needs a scale_factor, not a size.")
    else:
        rank = len(size) if isinstance(size, Sequence) else 1
        arguments.sizes_per_axis(name, "size", size, rank, 1)
    if align_corners is not None and mode.startswith(("nearest", "area")):
        raise ArgumentError(f"{name}: align_corners is for linear and cubic modes, not {mode!r}.")
    if arguments.flag(name, "antialias", antialias) and mode not in ("bilinear", "bicubic"):
        raise ArgumentError(f"{name}: antialias is for 'bilinear' and 'bicubic', not {mode!r}.")


class Upsample(Module):
    """`interpolate` as a layer: [batch, channels, *sizes] -> [batch, channels, *new sizes]."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> None:
        settings = mode, align_corners, recompute_scale_factor, antialias
        _check_settings("Upsample", size, scale_factor, *settings)
        self.size = size
        self.scale_factor = scale_factor
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor
        self.antialias = antialias

    def forward(self, input: Tensor) -> Tensor:
        antialias = getattr(self, "antialias", False)  # older pickles lack it
        settings = self.mode, self.align_corners, self.recompute_scale_factor, antialias
        return interpolate(input, self.size, self.scale_factor, *settings)
