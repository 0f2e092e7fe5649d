"""Finding the files of a published model, in a folder or on the Hugging Face Hub."""

import os
import re
from pathlib import Path, PurePosixPath

from singe.config import formats
from singe.core import extras
from singe.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    FileError,
    FormatError,
    MissingFileError,
)
from singe.core.files import PathLike, at_home
from singe.data.sources.download import DownloadError

_CONFIG = "config.json"
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In order of preference. An index lists the files of a sharded model."""
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Folder:
    """A model's files on disk."""

    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self.config_file = path / _CONFIG
        self._path = path

    def weight_files(self) -> list[Path]:
        # Prefer files already on disk, so that a cached model loads without a connection.
        present = [name for name in _WEIGHTS if (self._path / name).is_file()]
        found = next(filter(None, map(self._file, present or _WEIGHTS)), None)
        if found is None:
            raise MissingFileError(f"{self.name} has no weights: none of {', '.join(_WEIGHTS)}.")
        if found.suffix != ".json":
            return [found]
        return [self._shard(name, found) for name in _shard_names(found)]

    def _shard(self, name: str, index: Path) -> Path:
        if (path := self._file(name)) is None:
            raise MissingFileError(f"{self.name} has no {name}, which {index.name} lists.")
        return path

    def _file(self, name: str) -> Path | None:
        return self._path / name if (self._path / name).is_file() else None


class _Snapshot(Folder):
    """The folder of one commit in the Hub's cache. Files are downloaded on demand."""

    def _file(self, name: str) -> Path | None:
        # Download by commit, so that a push in between cannot mix the files of two versions.
        return super()._file(name) or _download(self.name, name, revision=self._path.name)


def locate(name_or_folder: PathLike, revision: str | None) -> Folder:
    """Find the model's folder and its config. Weights are downloaded later, on demand."""
    if not isinstance(name_or_folder, str | os.PathLike):
        raise ArgumentTypeError(
            f"pretrained: expected a model's name or a folder, got {name_or_folder!r}."
        )
    name = os.fspath(name_or_folder)
    path = Path(at_home(name))
    if name and path.is_dir():
        if revision is not None:
            raise ArgumentError(f"pretrained: {name} is a folder, which has no revision.")
        if not (path / _CONFIG).is_file():
            raise MissingFileError(f"pretrained: the folder {name} has no {_CONFIG}.")
        return Folder(path, name)
    if path.is_file():
        raise FileError(
            f"pretrained: {name} is a file. Pass the folder with {_CONFIG} and the weights, or "
            "fill a model of your own with singe.load(path, like=model)."
        )
    if not isinstance(name_or_folder, str) or not _HUB_NAME.fullmatch(name):
        raise MissingFileError(
            f"pretrained: {name!r} is neither a folder nor a name like 'timm/resnet18.a1_in1k'."
        )
    config = _download(name, _CONFIG, revision)
    if config is None:
        raise MissingFileError(
            f"pretrained: {name} is no folder, and the Hugging Face Hub has no {_CONFIG} for it."
        )
    return _Snapshot(config.parent, name)


def _download(repo: str, file: str, revision: str | None) -> Path | None:
    """The file in the Hub's cache, or None if the Hub says that the model has no such file."""
    hub = extras.require(
        "huggingface_hub",
        package="huggingface_hub",
        extra="hub",
        needed_for=f"{repo} is no folder, and downloading it",
    )
    from huggingface_hub import errors

    try:
        return Path(hub.hf_hub_download(repo, file, revision=revision))
    except errors.GatedRepoError as error:
        raise DownloadError(
            f"pretrained: {repo} is gated. Ask for access on the Hub, and run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise MissingFileError(
            f"pretrained: {repo} is neither a folder nor a model on the Hugging Face Hub. Check "
            "the name, and if the model is private, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise MissingFileError(f"pretrained: {repo} has no revision {revision!r}.") from error
    except Exception as error:  # the Hub's client passes on its HTTP library's own classes
        unanswered = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not unanswered:
            return None
        cause = (unanswered and error.__cause__) or error
        raise DownloadError(
            f"pretrained: {repo} is no folder, and its {file} cannot be downloaded: "
            f"{str(cause).strip() or type(cause).__name__}\nCheck the name and the connection, "
            "or pass a folder that holds the model."
        ) from error


def _shard_names(index: Path) -> list[str]:
    files = formats.read(index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(map(_is_name, files.values())):
        raise FormatError(f'{index} needs a "weight_map" from tensors to files beside it.')
    return sorted(set(files.values()))


def _is_name(value: object) -> bool:
    """Whether this is a bare file name, which cannot point outside the model's folder."""
    return isinstance(value, str) and PurePosixPath(value.replace("\\", "/")).name == value != ""
