"""Changes of brightness, contrast, saturation and hue."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, DTypeError, ShapeError
from singe.data.augment import arguments, resampling
from singe.data.augment.items import Pictures
from singe.data.augment.transform import Transform
from singe.tensor import checks

Strength = float | Sequence[float] | None
_Adjust = Callable[[Array, float], Array]

_OVERSHOOT = 0.5
"""How far a float pixel may lie outside 0 to 1, as it can after bicubic resizing or noise."""


class ColorJitter(Transform):
    """Change brightness, contrast, saturation and hue by random amounts, in random order.

    Each is `(least, most)`, or how far to go to either side of no change. The first three are
    factors, so `0.2` means 0.8 to 1.2. `hue` is a share of a full turn, at most 0.5. An image is
    unsigned ints, or floats from 0 to 1.
    """

    def __init__(
        self,
        brightness: Strength = None,
        contrast: Strength = None,
        saturation: Strength = None,
        hue: Strength = None,
    ) -> None:
        def factors(role: str, value: Strength) -> arguments.Interval:
            return arguments.around(self._name, role, 0 if value is None else value, 1, low=0)

        self.brightness = factors("brightness", brightness)
        self.contrast = factors("contrast", contrast)
        self.saturation = factors("saturation", saturation)
        self.hue = arguments.around(self._name, "hue", 0 if hue is None else hue, 0, -0.5, 0.5)

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        settings = (
            (_brightness, self.brightness, 1),
            (_contrast, self.contrast, 1),
            (_saturation, self.saturation, 1),
            (_hue, self.hue, 0),
        )
        steps: list[tuple[_Adjust, float]] = [
            (adjust, rng.uniform(*ends)) for adjust, ends, same in settings if ends != (same, same)
        ]
        rng.shuffle(steps)
        return pictures.map_images(functools.partial(self._jittered, steps)) if steps else pictures

    def _jittered(self, steps: list[tuple[_Adjust, float]], image: Array) -> Array:
        white = self._white(image)

        def adjusted(values: Array) -> Array:
            for adjust, amount in steps:
                values = adjust(values, amount)
                values.clip(0, white, out=values)
            return values

        return _recoloured(self._name, image, adjusted)

    def _white(self, image: Array) -> int:
        if image.dtype.kind == "u":
            return int(np.iinfo(image.dtype).max)
        if image.dtype.kind in "bi":
            raise DTypeError(
                f"{self._name}: cannot tell which value of {image.dtype} is white. Convert the "
                "image to uint8, or to floats from 0 to 1."
            )
        # Clipping pixels from 0 to 255, or standardised ones, would quietly ruin the image.
        low, high = float(image.min()), float(image.max())
        if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
            raise ArgumentError(
                f"{self._name}: a float image must be from 0 to 1, but this one is from {low:.3g} "
                f"to {high:.3g}. Scale it to that range first, and standardise it afterwards."
            )
        return 1


class RandomGrayscale(Transform):
    """Make the image grey, with probability `p`. It keeps its number of channels."""

    def __init__(self, p: float = 0.1) -> None:
        self.p = checks.between(self._name, "p", p, 0, 1)

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        if rng.random() >= self.p:
            return pictures
        return pictures.map_images(lambda image: _recoloured(self._name, image, _grey))


def _recoloured(name: str, image: Array, change: Callable[[Array], Array]) -> Array:
    """`change` may overwrite its floats, [..., 1 or 3, height, width]. Alpha is left as it is."""
    planes = image[None] if image.ndim == 2 else image
    if planes.shape[-3] not in (1, 3, 4):
        raise ShapeError(
            f"{name}: an image must have 1, 3 or 4 channels (grey, RGB or RGBA), but one of shape "
            f"{image.shape} has {planes.shape[-3]}."
        )
    values = planes[..., :3, :, :].astype(resampling.working_type(image.dtype), order="C")
    result = planes.copy()
    result[..., :3, :, :] = resampling.rounded(change(values), image.dtype)
    return result.reshape(image.shape)


def _channels(values: Array) -> list[Array]:
    return [values[..., channel : channel + 1, :, :] for channel in range(3)]


def _grey(values: Array) -> Array:
    """The luma of ITU-R BT.601."""
    if values.shape[-3] == 1:
        return values
    red, green, blue = _channels(values)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _brightness(values: Array, factor: float) -> Array:
    values *= factor
    return values


def _contrast(values: Array, factor: float) -> Array:
    return _away_from(_grey(values).mean((-2, -1), keepdims=True), values, factor)


def _saturation(values: Array, factor: float) -> Array:
    return values if values.shape[-3] == 1 else _away_from(_grey(values), values, factor)


def _away_from(grey: Array, values: Array, factor: float) -> Array:
    values *= factor
    values += (1 - factor) * grey
    return values


def _hue(values: Array, turn: float) -> Array:
    """Turn the hue of HSV, which keeps each pixel's largest and smallest value."""
    if values.shape[-3] == 1:
        return values
    red, green, blue = channels = _channels(values)
    top = np.maximum(np.maximum(red, green), blue)
    chroma = top - np.minimum(np.minimum(red, green), blue)
    # In sixths of a turn, on which red is at 0, green at 2 and blue at 4.
    hue = np.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = np.where(top == red, green - blue, hue)
    hue /= np.maximum(chroma, np.finfo(values.dtype).tiny)
    for own, channel in zip((0, 2, 4), channels, strict=True):
        # A channel is at the top within a sixth of its own hue, and at the bottom beyond two.
        offset = hue + (6 * turn - own)
        offset -= 6 * np.rint(offset / 6)
        np.subtract(top, chroma * (np.abs(offset) - 1).clip(0, 1), out=channel)
    return values
