"""A dataset over a folder that has a subfolder of images for each class."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError, FormatError, SingeWarning
from singe.core.files import PathLike, naming
from singe.data import images
from singe.data.dataset import position

_ENDINGS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"}
    | {".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)
_ENDINGS_OF_PLUGINS = frozenset({".heic", ".heif", ".jxl"})
_LEFT_BY_SYSTEMS = frozenset(
    {"$recycle.bin", "@eadir", "__macosx", "__pycache__", "desktop.ini", "lost+found"}
    | {"system volume information", "thumbs.db"}
)


class ImageFolder:
    """Items are `(uint8 array [channels, height, width], label)`, from `root/<class>/...`.

    `classes` gives the names in the order of their labels; by default they are the subfolders,
    sorted. Pass the training set's `.classes` for a validation set. `size`, a square's side or
    `(height, width)`, scales every image. `mode` is "RGB", "L" (grey) or "RGBA".
    """

    def __init__(
        self,
        root: PathLike,
        classes: Sequence[str] | None = None,
        *,
        size: images.Size = None,
        mode: str = "RGB",
    ) -> None:
        self.size = images.check_options("ImageFolder", size, mode)
        self.mode = mode
        self.root = Path(root).expanduser()
        given = None if classes is None else _checked(classes)
        found = _images_by_class(self.root)
        self.classes: list[str] = sorted(found) if given is None else given
        label_of = {_composed(name): label for label, name in enumerate(self.classes)}
        if unknown := [name for name, paths in found.items() if paths and name not in label_of]:
            raise FormatError(
                f"{self.root} has images of the unknown classes {unknown}. "
                f"The classes are {self.classes}."
            )
        self.paths: list[Path] = [path for name in label_of for path in found.get(name, ())]
        if not self.paths:
            raise FormatError(
                f"{self.root} has no subfolder with images. Put each class's images in a folder "
                f"of its own, as in {self.root / 'cat' / 'first.jpg'}."
            )
        self.labels: list[int] = np.repeat(
            np.arange(len(label_of)), [len(found.get(name, ())) for name in label_of]
        ).tolist()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Array, int]:
        index = position(self, index)
        return images.read_image(self.paths[index], self.size, self.mode), self.labels[index]

    def _origin(self, index: int) -> str:
        return str(self.paths[index])


def _checked(classes: Sequence[str]) -> list[str]:
    # A set has no order, so its labels would differ from one run to the next.
    names = None if isinstance(classes, str | set | frozenset) else list(classes)
    if names is None or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"ImageFolder: classes must be a list of names, got {classes!r}.")
    if len(set(map(_composed, names))) < len(names):
        raise ArgumentError(f"ImageFolder: classes names a class twice: {names}.")
    return names


def _composed(name: str) -> str:
    """macOS spells accents in file names as separate characters, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _images_by_class(root: Path) -> dict[str, list[Path]]:
    """An empty folder is a class, so that it keeps the labels after it in their places."""
    endings = _ENDINGS | _ENDINGS_OF_PLUGINS.intersection(images.pillow().registered_extensions())
    found: dict[str, list[Path]] = {}
    unreadable: list[Path] = []
    for entry in _visible(root):
        if not entry.is_dir():
            continue
        files = list(_files_under(root / entry.name, {os.path.realpath(root)}))
        paths = [path for path in files if path.suffix.lower() in endings]
        lost = [path for path in files if path.suffix.lower() in _ENDINGS_OF_PLUGINS - endings]
        unreadable += lost
        if paths or lost or not files:
            found.setdefault(_composed(entry.name), []).extend(paths)
    if unreadable:
        warnings.warn(
            f"ImageFolder: {len(unreadable)} images such as {unreadable[0]} are left out, because "
            "Pillow has no plugin for their format. Convert them to JPEG or PNG.",
            SingeWarning,
            stacklevel=3,
        )
    return found


def _files_under(folder: Path, above: set[str]) -> Iterator[Path]:
    """Links are followed, except those that lead back to a folder above."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _files_under(folder / entry.name, above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield folder / entry.name


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with naming(folder, "list"), os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _LEFT_BY_SYSTEMS]
    return sorted(kept, key=lambda entry: _composed(entry.name))
