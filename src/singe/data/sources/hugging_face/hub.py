"""Finding the parquet files of one split of a Hugging Face dataset, on the Hub or in a folder."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from singe.core import extras
from singe.core.callsite import warn
from singe.core.errors import ArgumentError, FormatError
from singe.core.files import write_atomically
from singe.data.sources import download
from singe.data.sources.hugging_face import dataset_card, splits

_CONVERTED = "refs/convert/parquet"


def in_folder(folder: Path, split: str, config: str | None) -> list[Path]:
    names = {
        Path(parent, file).relative_to(folder).as_posix()
        for parent, _, files in os.walk(folder)
        for file in files
    }
    card = dataset_card.configs(str(folder), names, folder.joinpath)
    return [folder / name for name in splits.choose(str(folder), names, card, config, split)]


def fetch(repo: str, split: str, config: str | None, revision: str | None) -> list[Path]:
    """The split's files in the Hub's cache. Without a connection, those of the last download."""
    hub = extras.require(
        "huggingface_hub", package="huggingface_hub", extra="hub", needed_for="The Hugging Face Hub"
    )
    from huggingface_hub import constants

    # A manifest records each finished download: the Hub's cache may hold only some shards.
    key = hashlib.sha256(json.dumps([repo, split, config, revision]).encode()).hexdigest()[:32]
    manifest = download.default_root() / "hub" / f"{key}.json"
    try:
        paths = _download(hub.HfApi(), repo, split, config, revision)
    except (ArgumentError, FormatError):
        raise
    except Exception as error:  # the Hub's client passes on its HTTP library's own classes
        cause = str(error).strip() or type(error).__name__
        if kept := _cached_files(manifest):
            if not constants.HF_HUB_OFFLINE:
                warn(f"HuggingFace: using the last download of {repo}, after this error: {cause}")
            return kept
        raise download.DownloadError(
            f"cannot download the dataset {repo}: {cause}\nCheck the name and the connection, log "
            "in with `hf auth login` if it is private or gated, or pass a folder of parquet files."
        ) from error
    with contextlib.suppress(OSError):  # only a later offline run needs the manifest
        manifest.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(manifest, json.dumps(list(map(str, paths))).encode(), durable=False)
    return paths


def _download(
    api: Any, repo: str, split: str, config: str | None, revision: str | None
) -> list[Path]:
    from huggingface_hub.errors import RevisionNotFoundError

    snapshot = _Snapshot(api, repo, revision)
    is_converted = revision == _CONVERTED
    card = {} if is_converted else dataset_card.configs(repo, snapshot.names, snapshot.download)
    if config is None:
        config = splits.default_config(repo, card)
    try:
        names = splits.choose(repo, snapshot.names, card, config, split, converted=is_converted)
    except splits.AbsentError as absent:
        if revision is not None:  # the converted files are those of the newest revision
            raise
        try:
            snapshot = _Snapshot(api, repo, _CONVERTED)
        except RevisionNotFoundError:
            raise absent from None
        names = splits.choose(repo, snapshot.names, {}, config, split, converted=True)
    return list(map(snapshot.download, names))


class _Snapshot:
    """A dataset at one commit, so that a push in between cannot mix the shards of two versions."""

    def __init__(self, api: Any, repo: str, revision: str | None) -> None:
        from huggingface_hub.hf_api import RepoFile

        self._api, self._repo = api, repo
        # dataset_info truncates the file list of a large dataset, but list_repo_tree is paginated.
        self._commit = api.dataset_info(repo, revision=revision, timeout=download.TIMEOUT).sha
        tree = api.list_repo_tree(repo, recursive=True, revision=self._commit, repo_type="dataset")
        self.names = {entry.path for entry in tree if isinstance(entry, RepoFile)}

    def download(self, name: str) -> Path:
        return Path(
            self._api.hf_hub_download(self._repo, name, repo_type="dataset", revision=self._commit)
        )


def _cached_files(manifest: Path) -> list[Path]:
    try:
        paths = [Path(name) for name in json.loads(manifest.read_bytes())]
    except (OSError, ValueError, TypeError):
        return []
    return paths if all(path.is_file() for path in paths) else []
