"""Flips, rotations and other affine maps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError
from singe.data.augment import arguments, resampling
from singe.data.augment.items import Pictures
from singe.data.augment.transform import Transform
from singe.data.dataset import require_flag
from singe.tensor import checks

_INTERPOLATIONS = (*resampling.NEAREST, "bilinear")
_DIGITS = 12
"""Sines are rounded to these, so that a quarter turn is exact."""


class _Flip(Transform):
    _axis: int

    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.between(self._name, "p", p, 0, 1)

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        if rng.random() >= self.p:
            return pictures
        return pictures.map(lambda array, _: np.flip(array, self._axis))


class RandomHorizontalFlip(_Flip):
    """Swap left and right, with probability `p`."""

    _axis = -1


class RandomVerticalFlip(_Flip):
    """Swap top and bottom, with probability `p`."""

    _axis = -2


class _Warp(Transform):
    def __init__(self, degrees: Any, interpolation: str, center: Any, fill: Any) -> None:
        name = self._name
        self.degrees = arguments.around(name, "degrees", degrees, 0)
        self.interpolation = arguments.choice(name, "interpolation", interpolation, _INTERPOLATIONS)
        self.center = None if center is None else arguments.numbers(name, "center", center, (2,))
        self.fill = arguments.fill(name, fill)

    def _warped(
        self, pictures: Pictures, inverse: Array, shift: Sequence[float], size: tuple[int, int]
    ) -> Pictures:
        """Undo the 2 x 2 matrix `inverse` about the centre, and then move by `shift`, as (x, y)."""
        centre = np.array(self.center or (pictures.size[1] / 2, pictures.size[0] / 2))
        offset = centre - (inverse * (centre + shift)).sum(1)
        matrix, blends = np.column_stack([inverse, offset]), self.interpolation == "bilinear"

        def warp(array: Array, is_mask: bool) -> Array:
            fill = arguments.fill_for(self._name, self.fill, array, is_mask)
            return resampling.warp(array, matrix, size, blends and not is_mask, fill)

        return pictures.map(warp)


class RandomRotation(_Warp):
    """Turn anticlockwise by an angle from `(least, most)`, or from `-degrees` to `degrees`.

    `interpolation` is "nearest" or "bilinear". `expand` makes the result large enough to hold the
    whole image. `center` is `(x, y)` from the top left corner. Uncovered pixels get `fill`.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: str = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = 0,
    ) -> None:
        super().__init__(degrees, interpolation, center, fill)
        self.expand = require_flag(self._name, "expand", expand)
        if self.expand and center is not None:
            raise ArgumentError(f"{self._name}: center has no effect with expand=True.")

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        cos, sin = _cos_sin(rng.uniform(*self.degrees))
        size = height, width = pictures.size
        if self.expand:
            size = (
                math.ceil(height * abs(cos) + width * abs(sin)),
                math.ceil(width * abs(cos) + height * abs(sin)),
            )
        shift = (size[1] - width) / 2, (size[0] - height) / 2
        return self._warped(pictures, np.array([[cos, -sin], [sin, cos]]), shift, size)


class RandomAffine(_Warp):
    """Shear, turn, scale and shift. As in torchvision, its `degrees` count clockwise.

    `translate` is the largest shift, as fractions of `(width, height)`. `scale` is `(least, most)`.
    `shear` is degrees along x, given as `degrees` is, or a range for x and then one for y. The
    rest are as for `RandomRotation`.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: str = "nearest",
        fill: Any = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        super().__init__(degrees, interpolation, center, fill)
        name = self._name
        translate = (0, 0) if translate is None else translate
        self.translate = arguments.numbers(name, "translate", translate, (2,), 0, 1)
        self.scale = arguments.positive_interval(name, "scale", (1, 1) if scale is None else scale)
        angles = arguments.numbers(name, "shear", 0 if shear is None else shear, (1, 2, 4))
        along_x = arguments.around(name, "shear", angles[:2], 0)
        self.shear = along_x + arguments.interval(name, "shear", angles[2:] or (0, 0))

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        cos, sin = _cos_sin(rng.uniform(*self.degrees))
        shift = [
            round(rng.uniform(-most, most) * side)
            for most, side in zip(self.translate, pictures.size[::-1], strict=True)
        ]
        scale = rng.uniform(*self.scale)
        along_x, along_y = (
            math.tan(math.radians(rng.uniform(*ends))) for ends in (self.shear[:2], self.shear[2:])
        )
        # Backwards: undo the turn, then the shear along y, then the one along x.
        inverse = np.array([[cos, sin], [-sin, cos]]) / scale
        inverse[1] += along_y * inverse[0]
        inverse[0] += along_x * inverse[1]
        return self._warped(pictures, inverse, shift, pictures.size)


def _cos_sin(degrees: float) -> tuple[float, float]:
    angle = math.radians(degrees)
    return round(math.cos(angle), _DIGITS), round(math.sin(angle), _DIGITS)
