"""Random erasing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from singe.core.backend import Array
from singe.data.augment import arguments
from singe.data.augment.crops import rectangles
from singe.data.augment.items import Pictures
from singe.data.augment.transform import Transform
from singe.tensor import checks


class RandomErasing(Transform):
    """With probability `p`, paint over a random rectangle. Masks are left as they are.

    `scale` bounds its share of the image's area, and `ratio` its height over its width. If ten
    draws don't fit, nothing is erased. `value` is a number, one for each channel, or "random":
    standard normal noise for floats, and uniform noise over all the values of other types.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
    ) -> None:
        name = self._name
        self.p = checks.between(name, "p", p, 0, 1)
        self.scale = arguments.interval(name, "scale", scale, 0, 1)
        self.ratio = arguments.positive_interval(name, "ratio", ratio)
        self.value = (
            arguments.choice(name, "a value that is text", value, ("random",))
            if isinstance(value, str)
            else arguments.colour(name, "value", value)
        )

    def _apply(self, pictures: Pictures, rng: np.random.Generator) -> Pictures:
        if rng.random() >= self.p:
            return pictures
        height, width = pictures.size
        for down, across in rectangles(rng, height * width, self.scale, self.ratio):
            if down < height and across < width:
                break
        else:
            return pictures
        top, left = rng.integers(height - down + 1), rng.integers(width - across + 1)
        seed = rng.integers(2**63)  # so that several images get the same noise

        def erased(image: Array) -> Array:
            image = image.copy()
            patch = image[..., top : top + down, left : left + across]
            if isinstance(self.value, str):
                patch[...] = _noise(patch, np.random.default_rng(seed))
            else:
                patch[...] = arguments.colour_for(self._name, "value", self.value, image)
            return image

        return pictures.map_images(erased)


def _noise(like: Array, rng: np.random.Generator) -> Array:
    shape, dtype = like.shape[-3:], like.dtype
    if dtype.kind not in "biu":
        return rng.standard_normal(shape)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    noise: Array = rng.integers(low, high, shape, dtype.type, endpoint=True)
    return noise
