"""MNIST and Fashion-MNIST: finding or downloading their IDX files, and reading them."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, FileError, FormatError
from singe.core.files import PathLike, at_home, naming
from singe.data.arrays import ArrayDataset
from singe.data.sources import download
from singe.data.sources.download import RemoteFile
from singe.data.sources.idx import read_idx


class _DownloadSpec(NamedTuple):
    mirrors: tuple[str, ...]
    splits: dict[str, tuple[RemoteFile, RemoteFile]]
    torchvision_folder: str
    system_folder: str | None = None


def _pair(
    prefix: str, images: tuple[int, str], labels: tuple[int, str]
) -> tuple[RemoteFile, RemoteFile]:
    return (
        RemoteFile(f"{prefix}-images-idx3-ubyte.gz", *images),
        RemoteFile(f"{prefix}-labels-idx1-ubyte.gz", *labels),
    )


SOURCES = {
    "mnist": _DownloadSpec(
        (
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
        ),
        {
            "train": _pair(
                "train",
                (9_912_422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
                (28_881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
            ),
            "test": _pair(
                "t10k",
                (1_648_877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
                (4_542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
            ),
        },
        "MNIST/raw",
    ),
    "fashion-mnist": _DownloadSpec(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        {
            "train": _pair(
                "train",
                (26_421_880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
                (29_515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
            ),
            "test": _pair(
                "t10k",
                (4_422_102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
                (5_148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
            ),
        },
        "FashionMNIST/raw",
        "/usr/share/datasets/fashion-mnist",
    ),
}


class MNIST(ArrayDataset):
    """Handwritten digits. Items are `(uint8 array [1, 28, 28], label)`.

    `split` is "train" or "test". IDX files already in `root` are used as they are. Otherwise they
    are downloaded, into a subfolder of `root` or of the user's cache.
    """

    classes: ClassVar[list[str]] = list("0123456789")
    """The name of each class, by label."""
    _name: ClassVar[str] = "mnist"

    def __init__(self, split: str, root: PathLike | None = None) -> None:
        if split not in ("train", "test"):
            raise ArgumentError(
                f"{type(self).__name__}: split must be 'train' or 'test', got {split!r}."
            )
        remotes = SOURCES[self._name].splits[split]
        images, labels = _read(*_locate(self._name, remotes, root))
        super().__init__(images[:, None], labels.astype(np.int64))


class FashionMNIST(MNIST):
    """Zalando's pictures of clothing, in the form of `MNIST`."""

    classes: ClassVar[list[str]] = [
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ]
    _name: ClassVar[str] = "fashion-mnist"


def idx_folder(name: str, root: PathLike | None = None) -> Path:
    """The folder with all four verified files of "mnist" or "fashion-mnist"."""
    if name not in SOURCES:
        raise ArgumentError(f"there is no dataset {name!r} to download. Use one of {[*SOURCES]}.")
    train, test = SOURCES[name].splits.values()
    paths = _locate(name, train + test, root)
    _read(*paths[:2])
    _read(*paths[2:])
    return paths[0].parent


def _locate(name: str, remotes: tuple[RemoteFile, ...], root: PathLike | None) -> list[Path]:
    source = SOURCES[name]
    if root is None:
        base = download.default_root()
        theirs = [Path(source.system_folder)] if source.system_folder else []
    else:
        base = Path(at_home(root))
        theirs = [base, base / source.torchvision_folder]
    for folder in theirs:
        found = [path for remote in remotes if (path := _find(folder, remote))]
        if len(found) == len(remotes):
            return found
        if found and folder == base:
            lacking = next(remote.name for remote in remotes if not _find(folder, remote))
            raise FileError(f"{folder} has {found[0].name}, but not {lacking}.")
    # A folder of its own, because both sets give their files the same names.
    return [_kept_or_fetched(remote, source, base / name) for remote in remotes]


def _find(folder: Path, remote: RemoteFile) -> Path | None:
    """Unpacking drops `.gz`, and some unpackers write `images.idx3` for `images-idx3`."""
    names = [remote.name, remote.name.removesuffix(".gz")]
    names += [name.replace("-idx", ".idx") for name in names]
    with naming(folder, "read"):
        return next((folder / name for name in names if (folder / name).is_file()), None)


def _kept_or_fetched(remote: RemoteFile, source: _DownloadSpec, folder: Path) -> Path:
    """Use a local copy if it is valid, even if repacking changed its hash. Otherwise download."""
    path = _find(folder, remote)
    if path and path.stat().st_size != remote.size:
        with contextlib.suppress(FormatError):
            read_idx(path)
            return path
    return download.fetch(remote, source.mirrors, folder)


def _read(images_path: Path, labels_path: Path) -> tuple[Array, Array]:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if images.shape[1:] != (28, 28) or images.dtype != np.uint8:
        raise FormatError(
            f"{images_path} holds {images.dtype} of shape {images.shape}, not 28x28 uint8 images."
        )
    if labels.shape != images.shape[:1] or labels.dtype != np.uint8:
        raise FormatError(
            f"{labels_path} holds {labels.dtype} of shape {labels.shape}, not a uint8 label for "
            f"each of the {len(images)} images in {images_path.name}."
        )
    if (wrong := np.flatnonzero(labels > 9)).size:
        raise FormatError(f"{labels_path}: label {wrong[0]} is {labels[wrong[0]]}, not 0 to 9.")
    return images, labels
