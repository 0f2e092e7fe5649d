"""5,000 MNIST digits that ship with singe. `NOTICE` has their credit and terms."""

from __future__ import annotations

from importlib import resources
from typing import ClassVar

import numpy as np

from singe.core.backend import Array
from singe.data.arrays import ArrayDataset


class Digits(ArrayDataset):
    """5,000 MNIST digits that need no download. Items are `(uint8 array [1, 28, 28], label)`.

    There are 500 of each digit, sorted by label: `data.split` makes shuffled parts. They are by
    Yann LeCun, Corinna Cortes and Christopher J. C. Burges, under CC BY-SA 3.0.
    """

    classes: ClassVar[list[str]] = list("0123456789")
    """The name of each class, by label."""

    def __init__(self) -> None:
        images, labels = load()
        super().__init__(images[:, None], labels.astype(np.int64))


def load() -> tuple[Array, Array]:
    """Images, uint8 [5000, 28, 28], and labels, uint8 [5000], sorted by label."""
    with (resources.files(__name__) / "digits.npz").open("rb") as file, np.load(file) as arrays:
        return arrays["images"], arrays["labels"]
