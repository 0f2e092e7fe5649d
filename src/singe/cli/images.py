"""The labelled images that `singe train` is given, checked and split."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from singe import data
from singe.cli import idx_files
from singe.core.backend import Array
from singe.core.errors import FormatError
from singe.data import digits, randomness

_HELD_OUT_ONE_IN = 5


class Part(NamedTuple):
    images: Array
    """uint8 [count, height, width]"""
    labels: Array


class Source(NamedTuple):
    train: Part
    valid: Part
    notes: tuple[str, ...] = ()
    """What the user should know about how the data was read."""

    @property
    def size(self) -> tuple[int, int]:
        return self.train.images.shape[1], self.train.images.shape[2]

    @property
    def classes(self) -> int:
        return int(self.train.labels.max()) + 1


def bundled() -> Source:
    return Source(*_split(Part(*digits.load())))


def from_folder(folder: Path) -> Source:
    train_files, valid_files = idx_files.find(folder)
    train = _read(train_files)
    notes = _check_classes(train.labels, train_files.labels)
    if valid_files is None:
        train, valid = _split(train)
        if not len(valid.labels):
            raise FormatError(
                f"{train_files.images} has too few images to split off some for validation: "
                f"no class has {_HELD_OUT_ONE_IN}."
            )
        note = (
            f"{folder} holds one set of images, so a fifth of each class is split off to validate."
        )
        return Source(train, valid, (*notes, note))

    source = Source(train, _read(valid_files), notes)
    if (valid_size := source.valid.images.shape[1:]) != source.size:
        raise FormatError(
            f"{valid_files.images} has images of size {valid_size}, but those for training "
            f"have size {source.size}."
        )
    if (largest := source.valid.labels.max()) >= source.classes:
        raise FormatError(
            f"{valid_files.labels} has the label {largest}, but training has only "
            f"{source.classes} classes, 0 to {source.classes - 1}."
        )
    return source


def _read(files: idx_files.Pair) -> Part:
    images, labels = data.read_idx(files.images), data.read_idx(files.labels)
    if images.ndim != 3 or images.dtype != np.uint8 or not images.size:
        raise FormatError(
            f"{files.images} must hold grey images, as uint8 of shape (count, height, width), "
            f"but holds {images.dtype} of shape {images.shape}."
        )
    if labels.ndim != 1 or labels.dtype.kind == "f":
        raise FormatError(
            f"{files.labels} must hold one whole number an image, but holds {labels.dtype} of "
            f"shape {labels.shape}."
        )
    if len(images) != len(labels):
        raise FormatError(
            f"{files.images} has {len(images)} images, but {files.labels.name} has "
            f"{len(labels)} labels."
        )
    if labels.min() < 0:
        raise FormatError(f"{files.labels} has the label {labels.min()}. Labels count from 0.")
    return Part(images, labels)


def _check_classes(labels: Array, path: Path) -> tuple[str, ...]:
    """Gaps are usual, as in a subset or in labels from 1. A label far from the rest is not."""
    used = np.unique(labels)
    largest = int(used[-1])
    if len(used) == 1:
        raise FormatError(f"every label in {path} is {largest}. Training needs two classes.")
    if largest >= 2 * len(used) + 10:
        raise FormatError(
            f"{path} has the label {largest} (item {labels.argmax()}), but only {len(used)} "
            "classes. Labels must number the classes from 0."
        )
    unused = ", ".join(map(str, np.setdiff1d(np.arange(largest), used)))
    return (
        (f"Labels run from 0 to {largest}, but no training image has {unused}.",) if unused else ()
    )


def _split(whole: Part) -> tuple[Part, Part]:
    """Hold out a fifth of each class, the same on every machine, and mix the classes."""
    bits = randomness.generator_for("validation split").bit_generator
    order = np.argsort(bits.random_raw(len(whole.labels)), kind="stable")
    shuffled_labels = whole.labels[order]
    held_out = np.zeros(len(order), bool)
    for label in np.unique(shuffled_labels):
        members = np.flatnonzero(shuffled_labels == label)
        held_out[members[: len(members) // _HELD_OUT_ONE_IN]] = True
    train, valid = order[~held_out], order[held_out]
    return (
        Part(whole.images[train], whole.labels[train]),
        Part(whole.images[valid], whole.labels[valid]),
    )
