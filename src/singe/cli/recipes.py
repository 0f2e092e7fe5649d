"""The models that the command offers, and how each is trained."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from singe import models, nn, optim
from singe.models import digits

ModelName = Literal["convnet", "mlp", "resnet18"]

USUAL_EPOCHS = 6
USUAL_SIDE = 32
# Weights and running statistics move once an update, however few the images are.
_LEAST_UPDATES = 96
_LEAST_BATCH, _MOST_EPOCHS = 4, 48


class Recipe(NamedTuple):
    build: Callable[[tuple[int, int], int, int], nn.Module]
    rule: Callable[..., optim.Rule]
    lr: float
    batch_size: int
    workers: int
    side: int = USUAL_SIDE
    """What image files are scaled to, unless they are small and of one size."""
    needs_colour: bool = False
    drops_last: bool = False
    """Whether an epoch's last batch is left out whenever it is not whole."""

    def batch_size_for(self, images: int) -> int:
        return min(self.batch_size, max(images * USUAL_EPOCHS // _LEAST_UPDATES, _LEAST_BATCH))

    def drops_last_of(self, images: int, batch_size: int) -> bool:
        """One image gives batch norm poor statistics, or none. Each epoch leaves out others."""
        return images % batch_size == 1 or (self.drops_last and images > batch_size)


def epochs_for(images: int, batch_size: int) -> int:
    needed = math.ceil(_LEAST_UPDATES / max(images // batch_size, 1))
    return max(USUAL_EPOCHS, min(needed, _MOST_EPOCHS))


RECIPES: dict[ModelName, Recipe] = {
    "convnet": Recipe(digits.convnet, optim.Adam, lr=1e-3, batch_size=64, workers=0),
    "mlp": Recipe(digits.mlp, optim.SGD, lr=0.055, batch_size=128, workers=8),
    "resnet18": Recipe(
        lambda _size, classes, _channels: models.resnet18(classes),
        optim.Adam,
        lr=1e-3,
        batch_size=32,
        workers=0,
        side=224,
        needs_colour=True,
        # Another size of batch takes long to compile, and its shares may be single images.
        drops_last=True,
    ),
}
