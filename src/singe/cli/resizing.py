"""Resizing an image for a model, in the same way for training and for prediction."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from singe.core.backend import Array
from singe.core.files import PathLike
from singe.data.sources.images import decoding


class Resize(NamedTuple):
    size: tuple[int, int]
    """Height and width."""
    crop: float | None = None
    """The side of the centre crop, as a fraction of the shorter side. None means no crop."""

    def read(self, path: PathLike, mode: str = "RGB") -> Array:
        """uint8 [channels, height, width]"""
        if self.crop is None:
            return decoding.read_image(path, self.size, mode)
        return self.cropped(decoding.read_reduced(path, max(self.size), mode))

    def cropped(self, pixels: Array) -> Array:
        """Centre-crop and resize uint8 [channels, height, width]."""
        return np.stack([self._middle(decoding.pillow().fromarray(plane)) for plane in pixels])

    def _middle(self, picture: Any) -> Array:
        assert self.crop is not None
        width, height = picture.size
        side = min(width, height) * self.crop
        left, top = (width - side) / 2, (height - side) / 2
        box = left, top, left + side, top + side
        return np.asarray(
            picture.resize(self.size[::-1], decoding.pillow().Resampling.BICUBIC, box)
        )
