"""Finding the files of a published model, in a folder or on the Hugging Face Hub."""

import dataclasses
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from singe.config import formats
from singe.core import extras, tree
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
_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubOutageError(DownloadError):
    """The Hub gave no answer at all."""


@dataclasses.dataclass(frozen=True)
class Folder:
    """A model's files on disk."""

    path: Path
    name: str

    @property
    def config_file(self) -> Path:
        return self.path / _CONFIG

    def weight_files(self) -> list[Path]:
        # Prefer files already on disk, so that a cached model loads without a connection.
        present = [name for name in _WEIGHTS if (self.path / name).is_file()]
        found = next(filter(None, map(self.file, present or _WEIGHTS)), None)
        if found is None:
            raise MissingFileError(f"{self.name} has no weights: none of {', '.join(_WEIGHTS)}.")
        if found.suffix != ".json":
            return [found]
        return [self._shard(name, found) for name in _shard_names(found)]

    def _shard(self, name: str, index: Path) -> Path:
        if (path := self.file(name)) is None:
            raise MissingFileError(f"{self.name} has no {name}, which {index.name} lists.")
        return path

    def file(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None


class _Snapshot(Folder):
    """The folder of one commit in the Hub's cache. Files are downloaded on demand."""

    def file(self, name: str) -> Path | None:
        # Download by commit, so that a push in between cannot mix the files of two versions.
        return super().file(name) or _download(self.name, name, revision=self.path.name)


@dataclasses.dataclass(frozen=True)
class Provenance(tree.Opaque):
    """Where a model came from. Being opaque, it is no part of the model's records."""

    _is_setting = False

    folder: Folder
    settings: str
    """Its `config.json`, as JSON."""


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
        return Folder(path.absolute(), name)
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
        cached = hub.try_to_load_from_cache(repo, file, revision=revision)
        is_commit = _COMMIT.fullmatch(revision or "")
        if is_commit and cached is not None:  # a commit never changes
            return Path(cached) if isinstance(cached, str) else None
        failure = _probe(hub, hub.hf_hub_url(repo, file, revision=revision))
        response = getattr(failure, "response", None)
        if failure is not None and response is None:
            if isinstance(cached, str):
                return Path(cached)
            raise HubOutageError(_failure_message(repo, file, failure)) from failure
        is_absent = response is not None and response.status_code == 404
        if is_commit and is_absent and "X-Error-Code" not in getattr(response, "headers", ()):
            return None  # a mirror doesn't say what is missing, but the commit is known to exist
        return Path(hub.hf_hub_download(repo, file, revision=revision))
    except HubOutageError:
        raise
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
        raise DownloadError(_failure_message(repo, file, cause)) from error


def _failure_message(repo: str, file: str, cause: BaseException) -> str:
    return (
        f"pretrained: {repo} is no folder, and its {file} cannot be downloaded: "
        f"{str(cause).strip() or type(cause).__name__}\nCheck the name and the connection, or pass "
        "a folder that holds the model."
    )


def _probe(hub: Any, url: str) -> Exception | None:
    """Ask for a file once. Without a network, a download would retry for half a minute."""
    try:
        hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        return error
    return None


def _shard_names(index: Path) -> list[str]:
    files = formats.read(index).get("weight_map")
    if not isinstance(files, dict) or not files or not all(map(_is_name, files.values())):
        raise FormatError(f'{index} needs a "weight_map" from tensors to files beside it.')
    return sorted(set(files.values()))


def _is_name(value: object) -> bool:
    """Whether this is a bare file name, which cannot point outside the model's folder."""
    return isinstance(value, str) and PurePosixPath(value.replace("\\", "/")).name == value != ""
