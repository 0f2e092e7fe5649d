"""Labelled images from a folder of IDX files, under the names that they are published with."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from singe import data
from singe.cli.training_data import LabelledImages, TrainingData, with_validation
from singe.core.backend import Array
from singe.core.errors import FileError, FormatError
from singe.core.files import naming

# Such as train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte or emnist-digits-test-images.idx
_NAME = re.compile(r"(?!\.)(.*?)[-_.]?(images|labels)(?:[-_.]idx\d?)?(?:[-_.]ubyte)?(?:\.gz)?")
_VALIDATION = re.compile(r"t10k|test|\bval(id)?")


class IdxFiles(NamedTuple):
    images: Path
    labels: Path


def are_in(folder: Path) -> bool:
    return any(
        "images" in files or "idx" in files["labels"].name for files in _by_prefix(folder).values()
    )


def beneath(folder: Path) -> Path | None:
    """A folder further down that seems to hold IDX files."""
    found = (path for pattern in ("*/*ubyte*", "*/*/*ubyte*") for path in folder.glob(pattern))
    return next((path.parent for path in found), None)


def load(folder: Path) -> TrainingData:
    train_files, valid_files = _find(folder)
    train = _read(train_files)
    notes = _check_classes(train.labels, train_files.labels)
    classes = list(map(str, range(int(train.labels.max()) + 1)))
    if valid_files is None:
        return with_validation(train, None, classes, notes)
    valid = _read(valid_files)
    if valid.images.shape[2:] != train.images.shape[2:]:
        raise FormatError(
            f"{valid_files.images} has images of size {valid.images.shape[2:]}, but those for "
            f"training have size {train.images.shape[2:]}."
        )
    if (largest := valid.labels.max()) >= len(classes):
        raise FormatError(
            f"{valid_files.labels} has the label {largest}, but training has only "
            f"{len(classes)} classes, 0 to {len(classes) - 1}."
        )
    return with_validation(train, valid, classes, notes)


def _find(folder: Path) -> tuple[IdxFiles, IdxFiles | None]:
    """The training pair and the validation pair, or the only pair and None."""
    pairs = {prefix: _pair(folder, files) for prefix, files in _by_prefix(folder).items()}
    if len(pairs) == 1:
        return next(iter(pairs.values())), None
    valid = [pair for prefix, pair in pairs.items() if _VALIDATION.search(prefix)]
    train = [pair for pair in pairs.values() if pair not in valid]
    if len(train) != 1 or len(valid) != 1:
        names = ", ".join(pair.images.name for pair in pairs.values())
        raise FileError(f"{folder} must hold one train and one t10k or test set, but has {names}.")
    return train[0], valid[0]


def _by_prefix(folder: Path) -> dict[str, dict[str, Path]]:
    with naming(folder, "read"):
        paths = [path for path in folder.iterdir() if not path.is_dir()]
    found: dict[str, dict[str, Path]] = {}
    # If a file exists both gzipped and unpacked, prefer the unpacked one: it is quicker to read.
    for path in sorted(paths, key=lambda path: (path.suffix.lower() == ".gz", path.name)):
        if match := _NAME.fullmatch(path.name.lower()):
            found.setdefault(match[1], {}).setdefault(match[2], path)
    return found


def _pair(folder: Path, files: dict[str, Path]) -> IdxFiles:
    for kind, other in (("images", "labels"), ("labels", "images")):
        if kind not in files:
            raise FileError(f"{folder} has {files[other].name}, but no file of {kind} for it.")
    return IdxFiles(files["images"], files["labels"])


def _read(files: IdxFiles) -> LabelledImages:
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
    return LabelledImages(images[:, None], labels.astype(np.int64))


def _check_classes(labels: Array, path: Path) -> tuple[str, ...]:
    """Notes on unused labels, which are normal in a subset. A label far above the rest raises."""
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
