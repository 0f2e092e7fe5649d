"""Two classifiers of small images: [batch, channels, height, width] -> [batch, classes]."""

from __future__ import annotations

import itertools

from singe import nn
from singe.core.errors import ShapeError

_CHANNELS = (8, 16, 24)
_MLP_WIDTH = 3024


def convnet(
    image_size: int | tuple[int, int] = 28, classes: int = 10, channels: int = 1
) -> nn.Sequential:
    """Three blocks of unpadded 3x3 convolution, batch norm and GELU, and two linear layers."""
    height, width = _sides(image_size)
    lost = 2 * len(_CHANNELS)
    if min(height, width) <= lost:
        raise ShapeError(
            f"convnet: images must be at least {lost + 1}x{lost + 1}, got {height}x{width}."
        )
    blocks = (
        nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.GELU())
        for inputs, outputs in itertools.pairwise((channels, *_CHANNELS))
    )
    return nn.Sequential(
        *blocks,
        nn.Flatten(),
        nn.Linear(_CHANNELS[-1] * (height - lost) * (width - lost), 32, bias=False),
        nn.GELU(),
        nn.Dropout(0.3),
        nn.Linear(32, classes, bias=False),
    )


def mlp(
    image_size: int | tuple[int, int] = 28, classes: int = 10, channels: int = 1
) -> nn.Sequential:
    """The model of Burn's MNIST example: four wide ReLU layers between two linear ones."""
    height, width = _sides(image_size)
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(channels * height * width, _MLP_WIDTH),
        *(nn.Sequential(nn.Linear(_MLP_WIDTH, _MLP_WIDTH), nn.ReLU()) for _ in range(4)),
        nn.Linear(_MLP_WIDTH, classes),
    )


def _sides(image_size: int | tuple[int, int]) -> tuple[int, int]:
    return (image_size, image_size) if isinstance(image_size, int) else image_size
