"""A dataset over a folder that has a subfolder of images for each class."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path

import numpy as np

from singe.core.backend import Array
from singe.core.callsite import warn
from singe.core.errors import ArgumentError, ArgumentTypeError, FileError, FormatError
from singe.core.files import PathLike, at_home, naming
from singe.data.dataset import LazyDataset
from singe.data.sources.images import decoding

_ENDINGS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"}
    | {".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}
)
_ENDINGS_OF_PLUGINS = frozenset({".heic", ".heif", ".jxl"})
_LEFT_BY_SYSTEMS = frozenset(
    {"$recycle.bin", "@eadir", "__macosx", "__pycache__", "desktop.ini", "lost+found"}
    | {"system volume information", "thumbs.db"}
)
_SPLITS = frozenset({"dev", "test", "testing", "train", "training", "val", "valid", "validation"})


class ImageFolder(LazyDataset):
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
        size: decoding.Size = None,
        mode: str = "RGB",
    ) -> None:
        self.size = decoding.check_options("ImageFolder", size, mode)
        self.mode = mode
        self.root = Path(at_home(root))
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
        if given is None and _holds_splits(self.root, found):
            warn(
                f"ImageFolder: the classes of {self.root} are {self.classes}, which look like "
                f"splits. Did you mean a folder such as {self.root / self.classes[0]}?"
            )
        self.labels: list[int] = np.repeat(
            np.arange(len(label_of)), [len(found.get(name, ())) for name in label_of]
        ).tolist()

    def __len__(self) -> int:
        return len(self.paths)

    def _item(self, index: int) -> tuple[Array, int]:
        return decoding.read_image(self.paths[index], self.size, self.mode), self.labels[index]

    def _origin(self, index: int) -> str:
        return str(self.paths[index])


def _checked(classes: Sequence[str]) -> list[str]:
    # A set has no order, so its labels would differ from one run to the next.
    is_list = isinstance(classes, Iterable) and not isinstance(classes, str | Set | Mapping)
    names = list(classes) if is_list else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"ImageFolder: classes must be a list of names, got {classes!r}.")
    if len(set(map(_composed, names))) < len(names):
        raise ArgumentError(f"ImageFolder: classes names a class twice: {names}.")
    return names


def _holds_splits(root: Path, found: dict[str, list[Path]]) -> bool:
    is_nested = any(path.parent.parent != root for paths in found.values() for path in paths)
    return is_nested and all(name.lower() in _SPLITS for name in found)


def _composed(name: str) -> str:
    """macOS spells accents in file names as separate characters, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _images_by_class(root: Path) -> dict[str, list[Path]]:
    """A folder with no image is a class too, so that it keeps the later labels in their places."""
    endings = _ENDINGS | _ENDINGS_OF_PLUGINS.intersection(decoding.pillow().registered_extensions())
    found: dict[str, list[Path]] = {}
    unreadable: list[Path] = []
    for entry in _visible(root):
        if _is_dangling(entry) and not Path(entry.name).suffix:
            raise FileError(f"{entry.path} is a link to nothing, so a class may be missing.")
        if not _is_folder(entry):
            continue
        files = list(_files_under(root / entry.name, {os.path.realpath(root)}))
        paths = [path for path in files if path.suffix.lower() in endings]
        found.setdefault(_composed(entry.name), []).extend(paths)
        unreadable += [p for p in files if p.suffix.lower() in _ENDINGS_OF_PLUGINS - endings]
    if unreadable:
        warn(
            f"ImageFolder: {len(unreadable)} images such as {unreadable[0]} are left out, because "
            "Pillow has no plugin for their format. Convert them to JPEG or PNG."
        )
    return found


def _files_under(folder: Path, above: set[str]) -> Iterator[Path]:
    """Links are followed, except those that lead back to a folder above."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _visible(folder):
        if _is_folder(entry):
            yield from _files_under(folder / entry.name, above | {real})
        elif _is_dangling(entry) or entry.is_file():  # reading a dangling link names it
            yield folder / entry.name


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return not _is_dangling(entry) and entry.is_dir()


def _is_dangling(entry: os.DirEntry[str]) -> bool:
    # Path.exists raises for a target that may not be entered.
    return entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with naming(folder, "list"), os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _LEFT_BY_SYSTEMS]
    return sorted(kept, key=lambda entry: _composed(entry.name))
