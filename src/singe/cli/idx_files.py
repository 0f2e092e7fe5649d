"""Finding the IDX files in a folder, under the names that they are published with."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from singe.core.errors import FileError
from singe.core.files import naming

# Such as train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte or emnist-digits-test-images.idx
_NAME = re.compile(r"(?!\.)(.*?)[-_.]?(images|labels)(?:[-_.]idx\d?)?(?:[-_.]ubyte)?(?:\.gz)?")
_VALIDATION = re.compile(r"t10k|test|\bval(id)?")


class Pair(NamedTuple):
    images: Path
    labels: Path


def find(folder: Path) -> tuple[Pair, Pair | None]:
    """The training pair and the validation pair, or the only pair and None."""
    if folder.is_file():
        raise FileError(f"{folder} is a file. Give the folder that holds the IDX files.")
    if not folder.exists():
        raise FileError(f"the data folder {folder} does not exist.")
    pairs = {prefix: _pair(folder, files) for prefix, files in _by_prefix(folder).items()}
    if not pairs:
        raise FileError(f"{folder} holds no IDX files. {_hint(folder)}")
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
    # Of a file that is there both packed and unpacked, the unpacked one is quicker to read.
    for path in sorted(paths, key=lambda path: (path.suffix.lower() == ".gz", path.name)):
        if match := _NAME.fullmatch(path.name.lower()):
            found.setdefault(match[1], {}).setdefault(match[2], path)
    return found


def _pair(folder: Path, files: dict[str, Path]) -> Pair:
    for kind, other in (("images", "labels"), ("labels", "images")):
        if kind not in files:
            raise FileError(f"{folder} has {files[other].name}, but no file of {kind} for it.")
    return Pair(files["images"], files["labels"])


def _hint(folder: Path) -> str:
    for pattern in ("*/*ubyte*", "*/*/*ubyte*"):
        if nested := next(folder.glob(pattern), None):
            return f"Did you mean {nested.parent}?"
    return "Expected names such as train-images-idx3-ubyte.gz and train-labels-idx1-ubyte.gz."
