"""Labelled images from a subfolder for each class, each decoded once."""

from __future__ import annotations

import io
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from singe import data
from singe.cli.messages import counted, print_line, shortened
from singe.cli.recipes import USUAL_SIDE
from singe.cli.resizing import Resize
from singe.cli.training_data import LabelledImages, TrainingData, with_validation
from singe.core.backend import Array
from singe.core.errors import FileError, FormatError
from singe.core.files import naming
from singe.data.sources.images.decoding import read_image

Size = tuple[int, int]

_TRAINING = ("train", "training")
_VALIDATION = ("valid", "val", "validation", "dev", "test", "testing")
_SIDES_KEPT = range(7, 65)
_SAMPLED = 100
_THREADS = 4
_DECODED_AT_ONCE = 64
_FAULTS_SHOWN = 3
_BYTES_IN_MEMORY = 2**29


def load(
    root: Path, side: int | None, usual_side: int = USUAL_SIDE, crop: float | None = None
) -> TrainingData:
    train_root, valid_root, notes = _splits(root)
    train = _training_folder(train_root, notes)
    valid = _listed(data.ImageFolder(valid_root, train.classes)) if valid_root else None
    # Split while they are still paths, so that no pixels are copied.
    listed = with_validation(_listed(train), valid, train.classes, notes)
    size = (side, side) if side else _shared_size(train.paths) or (usual_side, usual_side)
    pixels = _decoded([*listed.train.images, *listed.valid.images], Resize(size, crop))
    if all((image == image[0]).all() for image in pixels):
        pixels = pixels[:, :1]

    first, rest = np.split(pixels, [len(listed.train.labels)])
    source = listed._replace(
        train=LabelledImages(first, listed.train.labels),
        valid=LabelledImages(rest, listed.valid.labels),
    )
    mean, std = zip(*map(_moments, source.train.images.swapaxes(0, 1)), strict=True)
    return source._replace(mean=mean, std=std)


def _listed(folder: data.ImageFolder) -> LabelledImages:
    return LabelledImages(np.array(folder.paths, object), np.array(folder.labels, np.int64))


def _splits(root: Path) -> tuple[Path, Path | None, list[str]]:
    """The folders to train and to validate on, and notes on those that are left out."""
    named = {folder.name.lower(): folder for folder in _subfolders(root)}
    train = next((named[name] for name in _TRAINING if name in named), None)
    others = [named[name] for name in _VALIDATION if name in named]
    # A folder called "train" may be a class, as beside "car" and "plane".
    if train is None or not (others or len(_subfolders(train)) > 1):
        return root, None, []
    valid = next((folder for folder in others if _subfolders(folder)), None)
    return train, valid, [f"{folder} is not used." for folder in others if folder != valid]


def _subfolders(folder: Path) -> list[Path]:
    with naming(folder, "list"):
        return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith("."))


def _training_folder(root: Path, notes: list[str]) -> data.ImageFolder:
    """An `ImageFolder` that skips subfolders with no image, such as this command's `runs`."""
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


def _shared_size(paths: Sequence[Path]) -> Size | None:
    """The size that a sample of the images shares, if it is small enough to keep."""
    sizes = set()
    for path in paths[:: len(paths) // _SAMPLED + 1]:
        if not isinstance(image := _image_or_fault(read_image, path), FileError):
            sizes.add((image.shape[1], image.shape[2]))
            if len(sizes) > 1 or not all(side in _SIDES_KEPT for side in image.shape[1:]):
                return None
    return sizes.pop() if sizes else None


def _decoded(paths: Sequence[Path], resize: Resize) -> Array:
    """Decode all images into memory, or into a memory-mapped temporary file if they are many."""
    print_line(f"Reading {counted(len(paths), 'image')}.")
    shape = len(paths), 3, *resize.size
    if math.prod(shape) <= _BYTES_IN_MEMORY:
        memory = io.BytesIO()
        memory.writelines(_pixels(paths, resize))
        return np.frombuffer(memory.getvalue(), np.uint8).reshape(shape)
    try:
        with tempfile.TemporaryFile() as file:
            # Write before mapping: through a mapping, a full disk would raise SIGBUS.
            file.writelines(_pixels(paths, resize))
            file.flush()
            return np.memmap(file, np.uint8, "r", shape=shape)
    except FileError:
        raise
    except OSError as error:
        raise FileError(
            f"cannot keep {math.prod(shape) / 1e9:.1f} GB of decoded images in "
            f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to another folder, or give a "
            "smaller --image-size."
        ) from error


def _pixels(paths: Sequence[Path], resize: Resize) -> Iterator[bytes]:
    """Each image's pixels. Errors are raised together at the end, to report how many there are."""
    faults: dict[Path, FileError] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        # A few at a time, or Ctrl-C would wait for all the rest.
        for start in range(0, len(paths), _DECODED_AT_ONCE):
            chunk = paths[start : start + _DECODED_AT_ONCE]
            images = pool.map(lambda path: _image_or_fault(resize.read, path), chunk)
            for path, image in zip(chunk, images, strict=True):
                if isinstance(image, FileError):
                    faults[path] = image
                else:
                    yield image.tobytes()
    if faults:
        first = sorted(faults)[:_FAULTS_SHOWN]
        shown = " ".join(f"{str(faults[path]).rstrip('.')}." for path in first)
        raise FormatError(f"{counted(len(faults), 'image')} must be replaced or removed. {shown}")


def _image_or_fault(read: Callable[[Path], Array], path: Path) -> Array | FileError:
    try:
        return read(path)
    except FileError as fault:
        return fault


def _moments(channel: Array) -> tuple[float, float]:
    """The mean and standard deviation of pixels scaled to 0..1, from exact integer sums."""
    count, total = channel.size, int(channel.sum(dtype=np.int64))
    squares = sum(int(np.square(image, dtype=np.int64).sum()) for image in channel)
    deviation = math.sqrt(count * squares - total * total) / count
    # A channel that is the same everywhere must not be divided by zero.
    return round(total / count / 255, 4), round(max(deviation, 1) / 255, 4)
