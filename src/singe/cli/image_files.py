"""Labelled images from a subfolder for each class, decoded once into memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from singe import data
from singe.cli.messages import counted, shortened
from singe.cli.source import Part, Source, with_validation
from singe.core.backend import Array
from singe.core.errors import FileError, FormatError
from singe.core.files import naming
from singe.data.images import read_image

Size = tuple[int, int]

_TRAINING = ("train", "training")
_VALIDATION = ("valid", "val", "validation", "dev", "test", "testing")
_USUAL_SIZE = (32, 32)
_SIDES_KEPT = range(7, 65)
_SAMPLED = 100
_THREADS = 4
_DECODED_AT_ONCE = 256
_FAULTS_SHOWN = 3


def load(root: Path, side: int | None) -> Source:
    train_root, valid_root, notes = _splits(root)
    train = _training_folder(train_root, notes)
    folders = [train, *([data.ImageFolder(valid_root, train.classes)] if valid_root else [])]
    size = (side, side) if side else _size_for(train.paths)
    pixels = _decoded([path for folder in folders for path in folder.paths], size)
    if all((image == image[0]).all() for image in pixels):
        pixels = np.ascontiguousarray(pixels[:, :1])

    whole = Part(pixels[: len(train)], np.array(train.labels, np.int64))
    valid = None
    if valid_root:
        valid = Part(pixels[len(train) :], np.array(folders[1].labels, np.int64))
    source = with_validation(whole, valid, train.classes, notes)
    mean, std = zip(*map(_moments, source.train.images.swapaxes(0, 1)), strict=True)
    return source._replace(mean=mean, std=std)


def _splits(root: Path) -> tuple[Path, Path | None, list[str]]:
    """The folders to train and to validate on, and notes on those that are left out."""
    named = {folder.name.lower(): folder for folder in _subfolders(root)}
    train = next((named[name] for name in _TRAINING if name in named), None)
    others = [named[name] for name in _VALIDATION if name in named]
    # Among cars and planes, train is a class.
    if train is None or not (others or len(_subfolders(train)) > 1):
        return root, None, []
    valid = next((folder for folder in others if _subfolders(folder)), None)
    return train, valid, [f"{folder} is not used." for folder in others if folder != valid]


def _subfolders(folder: Path) -> list[Path]:
    with naming(folder, "list"):
        return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith("."))


def _training_folder(root: Path, notes: list[str]) -> data.ImageFolder:
    """Without the subfolders that hold no image, one of which may be this command's `runs`."""
    folder = data.ImageFolder(root)
    labels = set(folder.labels)
    used = [name for label, name in enumerate(folder.classes) if label in labels]
    if len(used) == 1:
        inner = root / used[0]
        hint = f" Did you mean {inner}?" if len(_subfolders(inner)) > 1 else ""
        raise FormatError(
            f"{root} has images only in its subfolder {used[0]}. Training needs two classes.{hint}"
        )
    if empty := [name for label, name in enumerate(folder.classes) if label not in labels]:
        notes.append(f"Folders with no images are no classes: {shortened(', '.join(empty))}.")
        return data.ImageFolder(root, used)
    return folder


def _size_for(paths: Sequence[Path]) -> Size:
    """Small images of one size keep it. A sample tells, and any others are scaled to fit."""
    sizes = set()
    for path in paths[:: len(paths) // _SAMPLED + 1]:
        if not isinstance(image := _image_or_fault(path, None), FileError):
            sizes.add((image.shape[1], image.shape[2]))
            if len(sizes) > 1 or not all(side in _SIDES_KEPT for side in image.shape[1:]):
                return _USUAL_SIZE
    return sizes.pop() if sizes else _USUAL_SIZE


def _decoded(paths: Sequence[Path], size: Size) -> Array:
    """All are tried before any fault is reported, so that one pass shows how many there are."""
    pixels = np.empty((len(paths), 3, *size), np.uint8)
    faults: list[FileError] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        # A few at a time, or Ctrl-C would wait for all the rest.
        for start in range(0, len(paths), _DECODED_AT_ONCE):
            chunk = paths[start : start + _DECODED_AT_ONCE]
            images = pool.map(_image_or_fault, chunk, itertools.repeat(size))
            for index, image in enumerate(images, start):
                if isinstance(image, FileError):
                    faults.append(image)
                else:
                    pixels[index] = image
    if faults:
        shown = " ".join(f"{str(fault).rstrip('.')}." for fault in faults[:_FAULTS_SHOWN])
        raise FormatError(f"{counted(len(faults), 'image')} must be replaced or removed. {shown}")
    return pixels


def _image_or_fault(path: Path, size: Size | None) -> Array | FileError:
    try:
        return read_image(path, size)
    except FileError as fault:
        return fault


def _moments(channel: Array) -> tuple[float, float]:
    """The mean and deviation of pixels scaled to 0..1, from whole sums that no machine rounds."""
    count, total = channel.size, int(channel.sum(dtype=np.int64))
    squares = sum(int(np.square(image, dtype=np.int64).sum()) for image in channel)
    deviation = math.sqrt(count * squares - total * total) / count
    # A channel that is the same everywhere must not be divided by zero.
    return round(total / count / 255, 4), round(max(deviation, 1) / 255, 4)
