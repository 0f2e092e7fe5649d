"""The labelled images that `singe train` learns from."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singe import data
from singe.cli.resizing import Resize
from singe.core.backend import Array
from singe.data import randomness
from singe.data.dataset import Dataset

_HELD_OUT_ONE_IN = 5
_HASHED_AT_ONCE = 64


class LabelledImages(NamedTuple):
    images: Array
    """uint8 [count, channels, height, width]"""
    labels: Array
    """int64 [count]"""

    def at(self, indices: Array) -> LabelledImages:
        return LabelledImages(self.images[indices], self.labels[indices])


class TrainingData(NamedTuple):
    train: LabelledImages
    valid: LabelledImages
    """Empty if there are too few images."""
    classes: Sequence[str]
    notes: Sequence[str] = ()
    """Notes for the user on how the data was read."""
    # By channel. These are MNIST's, as in Burn's example.
    mean: tuple[float, ...] = (0.1307,)
    std: tuple[float, ...] = (0.3081,)
    name: str = "digits"
    """The absolute path of the folder, or else the name of the dataset."""
    resize: Resize | None = None
    """The resize to apply to each image as it is loaded, if any."""

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the images that `dataset` gives."""
        *_, height, width = self.train.images.shape
        return (height, width) if self.resize is None else self.resize.size

    def dataset(self, part: LabelledImages) -> Dataset:
        rows, resize = data.ArrayDataset(*part), self.resize
        if resize is None:
            return rows
        return data.map(rows, lambda row: (resize.cropped(row[0]), row[1]))

    def fingerprint(self) -> str:
        """A hash of all pixels and labels. It does not depend on where the files are."""
        digest = hashlib.sha256()
        for array in (*self.train, *self.valid):
            digest.update(str(array.shape).encode())
            for start in range(0, len(array), _HASHED_AT_ONCE):
                rows = array[start : start + _HASHED_AT_ONCE]
                digest.update(rows.astype(rows.dtype.newbyteorder("<")).tobytes())
        return digest.hexdigest()


def with_validation(
    train: LabelledImages,
    valid: LabelledImages | None,
    classes: Sequence[str],
    notes: Sequence[str],
) -> TrainingData:
    """If there is no validation set, split one off the training set."""
    if valid is not None:
        return TrainingData(train, valid, classes, notes)
    train, valid = split(train)
    note = (
        "There is one set of images, so a fifth of each class is split off to validate."
        if len(valid.labels)
        else f"No class has {_HELD_OUT_ONE_IN} images, so none are split off to validate."
    )
    return TrainingData(train, valid, classes, (*notes, note))


def split(whole: LabelledImages) -> tuple[LabelledImages, LabelledImages]:
    """Hold out a fifth of each class, the same on every machine, and mix the classes."""
    order = randomness.permutation(len(whole.labels), "validation split")
    shuffled_labels = whole.labels[order]
    held_out = np.zeros(len(order), bool)
    for label in np.unique(shuffled_labels):
        members = np.flatnonzero(shuffled_labels == label)
        held_out[members[: len(members) // _HELD_OUT_ONE_IN]] = True
    return whole.at(order[~held_out]), whole.at(order[held_out])
