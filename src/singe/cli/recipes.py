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
# A small dataset still needs this many updates for weights and running statistics to settle.
_LEAST_UPDATES = 96
_LEAST_BATCH, _MOST_EPOCHS = 4, 48


class Recipe(NamedTuple):
    build: Callable[[tuple[int, int], int, int], nn.Module]
    rule: Callable[..., optim.Rule]
    lr: float
    batch_size: int
    workers: int
    side: int = USUAL_SIDE
    """The side that image files are scaled to, unless they are small and all of one size."""
    needs_colour: bool = False
    drops_last: bool = False
    """Whether an epoch's last batch is left out whenever it is incomplete."""

    def batch_size_for(self, images: int) -> int:
        return min(self.batch_size, max(images * USUAL_EPOCHS // _LEAST_UPDATES, _LEAST_BATCH))

    def drops_last_of(self, images: int, batch_size: int) -> bool:
        """Whether to drop the last batch. Batch norm cannot train on a single image."""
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
        # A second batch size takes long to compile, and its shards may be single images.
        drops_last=True,
    ),
}
