"""Finding the parquet files of one split of a Hugging Face dataset, on the Hub or in a folder."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from singe.core import extras
from singe.core.callsite import warn
from singe.core.errors import ArgumentError, FormatError
from singe.core.files import naming, write_atomically
from singe.data import download

_CONVERTED = "refs/convert/parquet"
_DEFAULT = "default"
_SHARD = re.compile(r"(?P<split>.+?)-\d+-of-(?P<total>\d+)(-.*)?")
_NAMES_NO_SPLIT = re.compile(r"data|((part|data|shard|chunk)[-_]?)?\d+([-_].*)?")
_SHARD_NUMBER = re.compile(r"([-_.](part)?\d+)+$")


class _AbsentError(ArgumentError):
    """There are no parquet files for the split or the config that was asked for."""


def in_folder(folder: Path, split: str, config: str | None) -> list[Path]:
    with naming(folder, "list"):
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*.parquet")]
    return [folder / name for name in _choose(str(folder), names, split, config)]


def fetch(repo: str, split: str, config: str | None, revision: str | None) -> list[Path]:
    """The split's files in the Hub's cache. Without a connection, those of the last download."""
    hub = extras.require(
        "huggingface_hub", package="huggingface_hub", extra="hub", needed_for="The Hugging Face Hub"
    )
    from huggingface_hub import constants

    # The Hub's cache alone cannot tell a whole split from the start of an interrupted one.
    key = hashlib.sha256(json.dumps([repo, split, config, revision]).encode()).hexdigest()[:32]
    receipt = download.default_root() / "hub" / f"{key}.json"
    try:
        paths = _download(hub.HfApi(), repo, split, config, revision)
    except (ArgumentError, FormatError):
        raise
    except Exception as error:  # the Hub's client passes on its HTTP library's own classes
        cause = str(error).strip() or type(error).__name__
        if kept := _kept(receipt):
            if not constants.HF_HUB_OFFLINE:
                warn(f"HuggingFace: using the last download of {repo}, after this error: {cause}")
            return kept
        raise download.DownloadError(
            f"cannot download the dataset {repo}: {cause}\nCheck the name and the connection, log "
            "in with `hf auth login` if it is private or gated, or pass a folder of parquet files."
        ) from error
    with contextlib.suppress(OSError):  # the receipt only serves a later run that is offline
        receipt.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(receipt, json.dumps(list(map(str, paths))).encode(), durable=False)
    return paths


def _download(
    api: Any, repo: str, split: str, config: str | None, revision: str | None
) -> list[Path]:
    from huggingface_hub.errors import RevisionNotFoundError

    def files_at(revision: str | None) -> list[Path]:
        info = api.dataset_info(repo, revision=revision, timeout=download.TIMEOUT)
        names = _choose(repo, (file.rfilename for file in info.siblings or ()), split, config)
        # By commit, so that a push in between cannot mix the shards of two versions.
        return [
            Path(api.hf_hub_download(repo, name, repo_type="dataset", revision=info.sha))
            for name in names
        ]

    try:
        return files_at(revision)
    except _AbsentError as absent:
        if revision is not None:  # the converted files are those of the newest revision
            raise
        try:
            return files_at(_CONVERTED)
        except RevisionNotFoundError:
            raise absent from None


def _kept(receipt: Path) -> list[Path]:
    try:
        paths = [Path(name) for name in json.loads(receipt.read_bytes())]
    except (OSError, ValueError, TypeError):
        return []
    return paths if all(path.is_file() for path in paths) else []


def _choose(source: str, names: Iterable[str], split: str, config: str | None) -> list[str]:
    """Those of a repository's files that make up the split, in order."""
    found: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    for name in sorted(names, key=_by_number):
        path = PurePosixPath(name)
        if path.suffix == ".parquet" and not any(part[0] in "._" for part in path.parts):
            its_config, its_split = _place(path)
            found[its_config].setdefault(its_split, []).append(name)
    if not found:
        raise _AbsentError(f"HuggingFace: {source} has no parquet files.")
    if config is None:
        if len(found) > 1 and _DEFAULT not in found:
            raise ArgumentError(f"HuggingFace: {source} needs config=, one of {sorted(found)}.")
        config = _DEFAULT if _DEFAULT in found else next(iter(found))
    if config not in found:
        raise _AbsentError(f"HuggingFace: {source} has no config {config!r}, only {sorted(found)}.")
    if split not in found[config]:
        raise _AbsentError(
            f"HuggingFace: {source} has no split {split!r}, only {sorted(found[config])}."
        )
    _require_all_shards(source, found[config][split])
    return found[config][split]


def _place(path: PurePosixPath) -> tuple[str, str]:
    """A file's config and split, from `<config>/<split>-<shard>` or `<config>/<split>/<shard>`."""
    folders = list(path.parts[:-1])
    shard = _SHARD.fullmatch(path.stem)
    if folders and _NAMES_NO_SPLIT.fullmatch(path.stem) and folders != ["data"]:
        # The Hub spreads a split of very many files over `train-part0`, `train-part1` and so on.
        split = re.sub(r"-part\d+$", "", folders.pop())
    elif _NAMES_NO_SPLIT.fullmatch(path.stem):
        split = "train"  # what the Hub calls files that name no split
    else:
        split = shard["split"] if shard else _SHARD_NUMBER.sub("", path.stem)
        if folders and folders[-1] == split:
            folders.pop()
    return "/".join(folder for folder in folders if folder != "data") or _DEFAULT, split


def _require_all_shards(source: str, names: list[str]) -> None:
    shards = [_SHARD.fullmatch(PurePosixPath(name).stem) for name in names]
    totals = sorted({int(shard["total"]) for shard in shards if shard})
    if len(totals) > 1:
        raise FormatError(
            f"{source} mixes sets of {totals[0]} and {totals[1]} files like {names[0]}, so rows "
            "could repeat. Remove the older set."
        )
    if totals and len(names) < totals[0]:
        raise FormatError(f"{source} has {len(names)} of the {totals[0]} files like {names[0]}.")


def _by_number(name: str) -> list[str | int]:
    """Sorts part 2 before part 10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", name))]
