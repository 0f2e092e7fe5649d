"""Scaling samples of more than 8 bits down to 8 bits."""

import numpy as np

from singe.core.backend import Array


def to_bytes(values: Array, black: float, white: float) -> Array:
    """Raises ValueError for a value outside the range, which Pillow's conversion would clip."""
    if not black <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min()} to {values.max()}, and not within {black} to "
            f"{white}"
        )
    scaled: Array = np.rint((values - float(black)) * (255 / (white - black))).astype(np.uint8)
    return scaled
