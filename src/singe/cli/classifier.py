"""`classifier.json`: the settings that `singe predict` needs, and that identify a run."""

from __future__ import annotations

import math
from pathlib import Path

from singe import nn
from singe.cli import versioned
from singe.cli.recipes import RECIPES, ModelName
from singe.cli.resizing import Resize
from singe.config import Config
from singe.core.backend import Array
from singe.core.errors import ArgumentError
from singe.tensor.base import Tensor
from singe.tensor.ops import creation

FILE = "classifier.json"
VERSION = 1
MAX_SIDE = 1024
_MODES = {1: "L", 3: "RGB"}


class Training(Config):
    """The settings that a classifier is trained with."""

    data: str
    """The path or name of the data, for display only."""
    fingerprint: str
    pretrained: str | None
    """The published name or the hash of the pretrained weights, if any."""
    epochs: int
    batch_size: int
    lr: float
    seed: int
    device: str


class Classifier(Config):
    """The model, its classes in the order of their labels, and how an image is prepared for it."""

    model: ModelName
    classes: tuple[str, ...]
    size: tuple[int, int]
    """Height and width."""
    crop: float | None
    """As in `Resize`."""
    mean: tuple[float, ...]
    """By channel, of pixels scaled to 0..1."""
    std: tuple[float, ...]
    training: Training

    def __post_init__(self) -> None:
        if not all(1 <= side <= MAX_SIDE for side in self.size):
            raise ArgumentError(f"an image's sides must be 1 to {MAX_SIDE}, got {self.size}.")
        if self.crop is not None and not 0 < self.crop <= 1:
            raise ArgumentError(f"crop must be above 0 and at most 1, got {self.crop}.")
        if len(self.mean) not in _MODES or len(self.std) != len(self.mean):
            raise ArgumentError("mean and std must both have one value, or both three.")
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise ArgumentError("mean and std must be finite, and std above 0.")
        if len(self.classes) < 2:
            raise ArgumentError("there must be at least two classes.")

    @property
    def images(self) -> str:
        """Such as "28x28 grey"."""
        return f"{self.size[0]}x{self.size[1]} {'grey' if len(self.mean) == 1 else 'colour'}"

    @property
    def title(self) -> str:
        """Such as "pretrained resnet18"."""
        return f"pretrained {self.model}" if self.training.pretrained else self.model

    def build(self) -> nn.Module:
        return RECIPES[self.model].build(self.size, len(self.classes), len(self.mean))

    def read(self, path: str) -> Array:
        return Resize(self.size, self.crop).read(path, _MODES[len(self.mean)])

    def standardise(self, pixels: Tensor) -> Tensor:
        """uint8 [batch, channels, height, width] -> the model's input. Grey may become RGB."""
        mean, std = (creation.tensor(x).reshape((-1, 1, 1)) for x in (self.mean, self.std))
        return (pixels / 255 - mean) / std


def read(folder: Path) -> Classifier:
    return versioned.read(Classifier, folder / FILE, VERSION)
