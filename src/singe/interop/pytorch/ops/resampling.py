"""Resizing images, and sampling them on a grid."""

from __future__ import annotations

import functools
from typing import Any

from singe import nn
from singe.core.ops import Shape
from singe.interop.pytorch.ops.arguments import floats
from singe.interop.pytorch.ops.table import op
from singe.nn.resampling.interpolation import resize
from singe.tensor.base import Tensor

_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_trilinear3d": "trilinear",
    "upsample_bicubic2d": "bicubic",
    "_upsample_bilinear2d_aa": "bilinear",
    "_upsample_bicubic2d_aa": "bicubic",
}


def _to_size_or_by_factors(name: str, x: Tensor, size: Shape | None, *rest: Any) -> Tensor:
    *corners, factors = rest
    x = floats(x) if corners else x
    aligns_corners = corners[0] if corners else None
    return nn.interpolate(
        x, size, factors, _MODES[name], aligns_corners, None, name.endswith("_aa")
    )


def _to_size(name: str, x: Tensor, size: Shape, *rest: Any) -> Tensor:
    """A factor, if one is given for an axis, replaces the ratio of its sizes."""
    aligns_corners, *given = (False, *rest) if "nearest" in name else rest
    factors = [factor if factor and factor > 0 else None for factor in given]
    factors += [None] * (len(size) - len(factors))
    x = x if "nearest" in name else floats(x)
    return resize(x, size, factors, _MODES[name], aligns_corners, name.endswith("_aa"))


for _name in _MODES:
    op(f"{_name}.vec")(functools.partial(_to_size_or_by_factors, _name))
    op(f"{_name}.default")(functools.partial(_to_size, _name))


@op("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", infers=None)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return nn.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


op("affine_grid_generator", infers=None)(nn.affine_grid)
