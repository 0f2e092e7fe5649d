"""Loading the DATA argument of `singe train`."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from singe import data
from singe.cli import descriptions, idx_files, image_files
from singe.cli.recipes import USUAL_SIDE
from singe.cli.resizing import Resize
from singe.cli.training_data import LabelledImages, TrainingData, split
from singe.core.errors import ArgumentError, FileError
from singe.data.sources import digits, mnist
from singe.data.sources.images import decoding

DOWNLOADS = {"mnist": data.MNIST, "fashion-mnist": data.FashionMNIST}


def load(
    name: str | None, side: int | None, usual_side: int = USUAL_SIDE, crop: float | None = None
) -> TrainingData:
    """`side` is the requested image size. Without a `crop`, it applies only to image files."""
    if name is None or (name in DOWNLOADS and not is_data_folder(Path(name))):
        resize = _resize_for_arrays(side, crop)
        return (_bundled() if name is None else _downloaded(name))._replace(resize=resize)
    folder = _existing(name)
    if idx_files.are_in(folder):
        resize = _resize_for_arrays(side, crop)
        source = idx_files.load(folder)._replace(resize=resize)
    elif nested := idx_files.beneath(folder):
        raise FileError(f"{folder} holds no IDX files. Did you mean {nested}?")
    else:
        source = image_files.load(folder, side, usual_side, crop)
    return source._replace(name=str(folder.resolve()))


def _resize_for_arrays(side: int | None, crop: float | None) -> Resize | None:
    if side is None:
        return None
    if crop is None:
        raise ArgumentError(
            "without --pretrained, an image size applies only to a folder of image files."
        )
    decoding.pillow()  # or its absence would show only at the first batch
    return Resize((side, side), crop)


def _downloaded(name: str) -> TrainingData:
    source = idx_files.load(mnist.idx_folder(name))
    return source._replace(classes=DOWNLOADS[name].classes, name=name)


def _bundled() -> TrainingData:
    images, labels = digits.load()
    return TrainingData(
        *split(LabelledImages(images[:, None], labels.astype(np.int64))), data.MNIST.classes
    )


def is_data_folder(path: Path) -> bool:
    """Whether this folder holds data. A run's folder, as from `--out mnist`, does not count."""
    return path.is_dir() and descriptions.path_in(path) is None and any(path.glob("[!.]*"))


def _existing(name: str) -> Path:
    folder = Path(name)
    if not folder.exists():
        raise FileError(
            f"the data folder {folder} does not exist. Sets to download: {', '.join(DOWNLOADS)}."
        )
    return folder
