"""Random changes to images, drawn from `data.rng()`, with torchvision's names and arguments.

A transform takes an image, `[..., channels, height, width]` or `[height, width]`, or an item that
holds one, so `data.map(dataset, transform)` works. Masks move with the image, labels pass through,
and the input is never changed.
"""

from singe.data.augment.colour import ColorJitter, RandomGrayscale
from singe.data.augment.composition import Compose, RandomApply, RandomChoice
from singe.data.augment.crops import CenterCrop, RandomCrop, RandomResizedCrop, Resize
from singe.data.augment.erasing import RandomErasing
from singe.data.augment.items import Image, Mask
from singe.data.augment.warps import (
    RandomAffine,
    RandomHorizontalFlip,
    RandomRotation,
    RandomVerticalFlip,
)

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "Image",
    "Mask",
    "RandomAffine",
    "RandomApply",
    "RandomChoice",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomVerticalFlip",
    "Resize",
]
