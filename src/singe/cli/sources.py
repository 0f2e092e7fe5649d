"""What the DATA of `singe train` stands for."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from singe import data
from singe.cli import classifier, idx_files, image_files
from singe.cli.source import Part, Source, split
from singe.core.errors import ArgumentError, FileError
from singe.data import digits, mnist

DOWNLOADS = {"mnist": data.MNIST, "fashion-mnist": data.FashionMNIST}


def load(name: str | None, image_size: int | None) -> Source:
    if name is not None and (name not in DOWNLOADS or is_data_folder(Path(name))):
        folder = _existing(name)
        return _from_folder(folder, image_size)._replace(name=str(folder.resolve()))
    _refuse_scaling(image_size)
    if name is None:
        return _bundled()
    source = idx_files.load(mnist.idx_folder(name))
    return source._replace(classes=DOWNLOADS[name].classes, name=name)


def _from_folder(folder: Path, image_size: int | None) -> Source:
    if idx_files.are_in(folder):
        _refuse_scaling(image_size)
        return idx_files.load(folder)
    if nested := idx_files.beneath(folder):
        raise FileError(f"{folder} holds no IDX files. Did you mean {nested}?")
    return image_files.load(folder, image_size)


def _refuse_scaling(image_size: int | None) -> None:
    if image_size is not None:
        raise ArgumentError("an image size applies only to a folder of image files.")


def _bundled() -> Source:
    images, labels = digits.load()
    return Source(*split(Part(images[:, None], labels.astype(np.int64))), data.MNIST.classes)


def is_data_folder(path: Path) -> bool:
    """`singe train mnist --out mnist` must mean the same the second time."""
    return path.is_dir() and not (path / classifier.FILE).exists() and any(path.glob("[!.]*"))


def _existing(name: str) -> Path:
    folder = Path(name)
    if folder.is_file():
        raise FileError(f"{folder} is a file. Give the folder that holds the data.")
    if not folder.exists():
        raise FileError(
            f"the data folder {folder} does not exist. Sets to download: {', '.join(DOWNLOADS)}."
        )
    return folder
