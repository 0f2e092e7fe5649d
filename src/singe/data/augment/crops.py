"""Crops and resizing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, ShapeError
from singe.data.augment import arguments, resampling
from singe.data.augment.arguments import Interval
from singe.data.augment.items import Pictures
from singe.data.augment.transform import Transform
from singe.data.dataset import require_flag
from singe.tensor import checks

_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
_INTERPOLATIONS = (*resampling.NEAREST, "bilinear", "bicubic")
_ATTEMPTS = 10


class RandomCrop(Transform):
    """Pad the image, and cut `size`, a side or `(height, width)`, from a random place.

    `padding` is one number, `(horizontal, vertical)` or `(left, top, right, bottom)`.
    `pad_if_needed` also pads an image that is still too small. `padding_mode` is "constant", which
    pads with `fill`, or "edge", "reflect" or "symmetric".
    """

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: Any = 0,
        padding_mode: str = "constant",
    ) -> None:
        name = self._name
        self.size = arguments.size(name, size)
        sides = (0,) if padding is None else arguments.ints(name, "padding", padding, 0, (1, 2, 4))
        self.padding = (sides * 4)[:4]
        self.pad_if_needed = require_flag(name, "pad_if_needed", pad_if_needed)
        self.fill = arguments.fill(name, fill)
        self.padding_mode = arguments.choice(name, "padding_mode", padding_mode, _PADDING_MODES)
        if self.padding_mode != "constant" and self.fill != (0,):
            raise ArgumentError(f"{name}: fill is only for padding_mode='constant'.")

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        starts = []
        for axis, (side, wanted) in enumerate(zip(pictures.size, self.size, strict=True)):
            before, after = self.padding[1 - axis], self.padding[3 - axis]
            missing = max(wanted - (before + side + after), 0)
            if missing and not self.pad_if_needed:
                raise ShapeError(
                    f"{self._name}: an image of height and width {pictures.size} is too small for "
                    f"a crop of {self.size}. Resize it first, or pass pad_if_needed=True."
                )
            starts.append(int(rng.integers(-before - missing, side + after + missing - wanted + 1)))
        top, left = starts
        return pictures.map(lambda array, is_mask: self._cut(array, is_mask, top, left))

    def _cut(self, array: Array, is_mask: bool, top: int, left: int) -> Array:
        if self.padding_mode == "constant":
            fill = arguments.fill_for(self._name, self.fill, array, is_mask)
            return resampling.window(array, top, left, self.size, fill)
        for axis, start, count in zip((-2, -1), (top, left), self.size, strict=True):
            places = np.arange(start, start + count)
            array = array.take(_folded(places, array.shape[axis], self.padding_mode), axis)
        return array


class CenterCrop(Transform):
    """Cut `size`, a side or `(height, width)`, from the middle. A small image is padded with 0."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = arguments.size(self._name, size)

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        top, left = (
            round((side - wanted) / 2) if side >= wanted else -((wanted - side) // 2)
            for side, wanted in zip(pictures.size, self.size, strict=True)
        )
        return pictures.map(
            lambda array, _: resampling.window(array, top, left, self.size, np.zeros(1))
        )


class _Resizing(Transform):
    def __init__(self, interpolation: str, antialias: bool) -> None:
        name = self._name
        self.interpolation = arguments.choice(name, "interpolation", interpolation, _INTERPOLATIONS)
        self.antialias = require_flag(name, "antialias", antialias)

    def _resized(self, pictures: Pictures, size: tuple[int, int]) -> Pictures:
        return pictures.map(
            lambda array, is_mask: resampling.resize(
                array, size, "nearest" if is_mask else self.interpolation, self.antialias
            )
        )


class Resize(_Resizing):
    """Scale to `(height, width)`, or so that the shorter side is `size`.

    With one side, `max_size` limits the longer one. `interpolation` is "nearest", "bilinear" or
    "bicubic".
    """

    def __init__(
        self,
        size: int | Sequence[int],
        interpolation: str = "bilinear",
        max_size: int | None = None,
        antialias: bool = True,
    ) -> None:
        self.size = arguments.ints(self._name, "size", size, 1, (1, 2))
        super().__init__(interpolation, antialias)
        if max_size is not None:
            if len(self.size) == 2:
                raise ArgumentError(f"{self._name}: max_size needs a size that is one number.")
            max_size = checks.integer(self._name, "max_size", max_size, least=self.size[0])
        self.max_size = max_size

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        if len(self.size) == 2:
            return self._resized(pictures, self.size)
        height, width = pictures.size
        short = self.size[0]
        long = short * max(height, width) // min(height, width)
        if self.max_size is not None and long > self.max_size:
            short, long = max(short * self.max_size // long, 1), self.max_size
        return self._resized(pictures, (long, short) if height > width else (short, long))


class RandomResizedCrop(_Resizing):
    """Cut a random rectangle, and scale it to `size`, a side or `(height, width)`.

    `scale` bounds its share of the image's area, and `ratio` its width over its height. If ten
    draws don't fit, it is the largest one in the middle that has such a ratio.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
        antialias: bool = True,
    ) -> None:
        self.size = arguments.size(self._name, size)
        self.scale = arguments.interval(self._name, "scale", scale, 0)
        self.ratio = arguments.positive_interval(self._name, "ratio", ratio)
        super().__init__(interpolation, antialias)

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        height, width = pictures.size
        for across, down in rectangles(rng, height * width, self.scale, self.ratio):
            if 0 < down <= height and 0 < across <= width:
                top, left = (int(rng.integers(n + 1)) for n in (height - down, width - across))
                break
        else:
            down = min(max(round(width / self.ratio[0]), 1), height)
            across = min(max(round(height * self.ratio[1]), 1), width)
            top, left = (height - down) // 2, (width - across) // 2
        cut = pictures.map(lambda array, _: array[..., top : top + down, left : left + across])
        return self._resized(cut, self.size)


def rectangles(
    rng: np.random.Generator, area: int, scale: Interval, ratio: Interval
) -> Iterator[tuple[int, int]]:
    """Ten pairs of sides, uniform in their share of `area` and log-uniform in first over second."""
    for _ in range(_ATTEMPTS):
        part = area * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        yield round(math.sqrt(part * aspect)), round(math.sqrt(part / aspect))


def _folded(places: Array, side: int, mode: str) -> Array:
    """The pixels that padding copies to these places along an axis."""
    if mode == "edge" or side == 1:
        return np.minimum(np.maximum(places, 0), side - 1)
    period = 2 * side if mode == "symmetric" else 2 * side - 2
    places = places % period
    folded: Array = np.minimum(places, period - places - (mode == "symmetric"))
    return folded
