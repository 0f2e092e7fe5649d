"""The models that the command offers, and how each is trained."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from singe import nn, optim
from singe.models import digits

ModelName = Literal["convnet", "mlp"]

USUAL_EPOCHS = 6
# Weights and running statistics move once an update, however few the images are.
_LEAST_UPDATES = 96
_LEAST_BATCH, _MOST_EPOCHS = 4, 48


class Recipe(NamedTuple):
    build: Callable[[tuple[int, int], int, int], nn.Module]
    rule: Callable[..., optim.Rule]
    lr: float
    batch_size: int
    workers: int

    def batch_size_for(self, images: int) -> int:
        return min(self.batch_size, max(images * USUAL_EPOCHS // _LEAST_UPDATES, _LEAST_BATCH))


def epochs_for(images: int, batch_size: int) -> int:
    needed = math.ceil(_LEAST_UPDATES / max(images // batch_size, 1))
    return max(USUAL_EPOCHS, min(needed, _MOST_EPOCHS))


RECIPES: dict[ModelName, Recipe] = {
    "convnet": Recipe(digits.convnet, optim.Adam, lr=1e-3, batch_size=64, workers=0),
    "mlp": Recipe(digits.mlp, optim.SGD, lr=0.055, batch_size=128, workers=8),
}
