"""Choosing the files of a Hugging Face dataset's split, by the rules of the `datasets` library.

If the rules don't give the requested config or split, a folder or file of that name is used.
"""

from __future__ import annotations

import collections
import fnmatch
import itertools
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from singe.core.errors import ArgumentError, FormatError
from singe.data.sources.hugging_face.dataset_card import DatasetConfig

DEFAULT = "default"

_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_EDGE = "[-._ 0-9]"
# Patterns for a keyword in a folder's or a file's name. Their order decides the order of the rows.
_IN_FOLDER = ("{}", f"{{}}{_EDGE}.*", f".*{_EDGE}{{}}", f".*{_EDGE}{{}}{_EDGE}.*")
_IN_FILE = (f"{{}}{_EDGE}.*", f".*{_EDGE}{{}}{_EDGE}.*")
_PUSHED_SHARD = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*")
_SHORT_PUSHED_SHARD = re.compile(r"data/([^/]+?)-\d+-of-\d+[^/]*")
_CONVERTED_FILE = re.compile(r"[^/]+/[^/]+/\d{4,}\.parquet")
_OTHER_TABLE = re.compile(r".*\.(arrow|csv|json|jsonl|tsv|txt)(\.\w+)?")
_SHARD = re.compile(r"(?P<split>.+?)-\d+-of-(?P<total>\d+)(-.*)?")
_NAMES_NO_SPLIT = re.compile(r"data|((part|data|shard|chunk)[-_]?)?\d+([-_].*)?")
_SHARD_NUMBER = re.compile(r"([-_.](part)?\d+)+$")
_WILDCARD = re.compile(r"[*?\[]")
_PARTIAL = "partial-"

Splits = dict[str, list[str]]


class AbsentError(ArgumentError):
    """There are no parquet files for the split or the config that was asked for."""


def default_config(source: str, card: Mapping[str, DatasetConfig]) -> str | None:
    chosen = [name for name, c in card.items() if c.default or name == DEFAULT or len(card) == 1]
    if card and len(chosen) != 1:
        raise _needs_config(source, card)
    return chosen[0] if chosen else None


def choose(
    source: str,
    names: Iterable[str],
    card: Mapping[str, DatasetConfig],
    config: str | None,
    split: str,
    *,
    converted: bool = False,
) -> list[str]:
    """The split's files, in order.

    `card` is empty if the dataset declares no configs. `converted` marks the Hub's own copy.
    """
    names = sorted(names)
    tables = list(filter(_is_parquet, names))
    if not tables:
        raise AbsentError(f"HuggingFace: {source} has no parquet files.")
    if card:
        splits = _of_card(source, names, card, config, split)
    elif converted or _looks_converted(tables):
        splits = _of_converted(source, tables, config)
    else:
        splits = _of_folder(source, [name for name in names if not _is_private(name)], config)
    if split not in splits and f"{_PARTIAL}{split}" in splits:
        raise ArgumentError(
            f"HuggingFace: {source} has no whole split {split!r}, only {sorted(splits)}. The Hub "
            "converts just the start of a large dataset to parquet. Ask for the split "
            f"'{_PARTIAL}{split}' if that part will do, or load it all with the datasets library."
        )
    if split not in splits:
        raise AbsentError(f"HuggingFace: {source} has no split {split!r}, only {sorted(splits)}.")
    _require_all_shards(source, splits[split], tables)
    return splits[split]


def _of_card(
    source: str,
    names: Sequence[str],
    card: Mapping[str, DatasetConfig],
    wanted: str | None,
    split: str,
) -> Splits:
    name = default_config(source, card) if wanted is None else wanted
    if name is None or name not in card:
        if len(card) == 1:  # the folder of its files is another name for the only config
            splits = _of_card(source, names, card, None, split)
            if {_place(file)[0] for file in splits.get(split, ())} == {name}:
                return splits
        raise _no_config(source, name, card)
    config = card[name]
    if config.filters:
        raise AbsentError(
            f"HuggingFace: the card of {source} has filters for {name!r}, which singe does not "
            "apply. Load it with the datasets library."
        )
    if (patterns := config.patterns()) is None:
        return _by_names([name for name in names if not _hidden_parts(name)], config.folder)
    paths = [posixpath.normpath(config.folder + glob) for glob in patterns.get(split, ())]
    for path in set(filter(_is_parquet, paths)).difference(names):
        if not _WILDCARD.search(path):
            raise FormatError(f"{source} has no file {path!r}, which its card names.")
    splits = {
        its_split: [file for glob in globs for file in _matching(names, config.folder + glob)]
        for its_split, globs in patterns.items()
    }
    listed = dict.fromkeys(file for files in splits.values() for file in files)
    others = {key: files for key, files in _by_own_names(listed).items() if key not in _KEYWORDS}
    return others | {key: files for key, files in splits.items() if files}


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    pattern = posixpath.normpath(pattern)
    start, parts = _WILDCARD.split(pattern)[0], pattern.split("/")
    return _ordered(
        name
        for name in names
        if name.startswith(start)
        and _is_parquet(name)
        and _hidden_parts(name) == _hidden_parts(pattern)
        and _fits(name.split("/"), parts)
    )


def _fits(parts: Sequence[str], globs: Sequence[str]) -> bool:
    """`**` stands for any number of parts, and the other wildcards stay within one."""
    reached = {0}  # how many of the parts the globs so far can cover
    for glob in globs:
        if glob == "**":
            reached = set(range(min(reached, default=len(parts) + 1), len(parts) + 1))
        else:
            reached = {
                n + 1 for n in reached if n < len(parts) and fnmatch.fnmatchcase(parts[n], glob)
            }
    return len(parts) in reached


def _hidden_parts(name: str) -> int:
    *folders, file = name.split("/")
    return sum(folder.startswith((".", "__")) for folder in folders) + file.startswith(".")


def _looks_converted(tables: Sequence[str]) -> bool:
    """Whether a folder is a download of the Hub's copy: `<config>/<split>/0000.parquet`."""
    return all(map(_CONVERTED_FILE.fullmatch, tables)) and any(
        name.startswith(f"{DEFAULT}/") or f"/{_PARTIAL}" in name for name in tables
    )


def _of_converted(source: str, tables: Sequence[str], config: str | None) -> Splits:
    configs = collections.defaultdict(list)
    for name in tables:
        configs[name.partition("/")[0]].append(name)
    if config is None:
        if len(configs) > 1 and DEFAULT not in configs:
            raise _needs_config(source, configs)
        config = DEFAULT if DEFAULT in configs else next(iter(configs))
    if config not in configs:
        raise _no_config(source, config, configs)
    return _by_own_names(configs[config])


def _of_folder(source: str, names: Sequence[str], config: str | None) -> Splits:
    """With no card, a config is a folder."""
    if config is None:
        return _by_names(names, "")
    for folder in (f"{config}/", f"data/{config}/", *([""] if config == DEFAULT else [])):
        if splits := _by_names(names, folder):
            return splits
    raise _no_config(source, config, {_place(name)[0] for name in filter(_is_parquet, names)})


def _by_names(names: Sequence[str], folder: str) -> Splits:
    """The splits that the names of the files within a folder imply."""
    inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
    tables = list(filter(_is_parquet, inside))
    whole = [name for name in tables if not _place(name)[1].startswith(_PARTIAL)]
    splits = _by_shards(whole) or _by_keywords(whole)
    # Files with no split in their names are for training, unless tables of another format have one.
    if whole and not splits and not _by_keywords(list(filter(_OTHER_TABLE.fullmatch, inside))):
        splits = {"train": _ordered(whole)}
    splits = _by_own_names(tables) | splits
    return {split: [folder + name for name in files] for split, files in splits.items()}


def _by_shards(tables: Sequence[str]) -> Splits:
    """`data/<split>-00000-of-00002.parquet`, as `push_to_hub` names them."""
    is_short = all(map(_SHORT_PUSHED_SHARD.fullmatch, tables))
    splits = collections.defaultdict(list)
    for name in tables:
        if shard := (_SHORT_PUSHED_SHARD if is_short else _PUSHED_SHARD).fullmatch(name):
            splits[shard[1]].append(name)
    return {split: _ordered(files) for split, files in splits.items()}


def _by_keywords(names: Sequence[str]) -> Splits:
    """Group files by the split keywords in their folders' names, or else in their own names."""
    for forms, which in ((_IN_FOLDER, slice(-1)), (_IN_FILE, slice(-1, None))):
        parts = {name: name.split("/")[which] for name in names}
        splits: Splits = {}
        for split, keywords in _KEYWORDS.items():
            files = []
            for keyword, form in itertools.product(keywords, forms):
                fits = re.compile(form.format(keyword)).fullmatch
                files += _ordered(name for name in names if any(map(fits, parts[name])))
            if files:
                splits[split] = list(dict.fromkeys(files))
        if splits:
            return splits
    return {}


def _by_own_names(tables: Iterable[str]) -> Splits:
    splits = collections.defaultdict(list)
    for name in tables:
        splits[_place(name)[1]].append(name)
    return {split: _ordered(files) for split, files in splits.items()}


def _place(name: str) -> tuple[str, str]:
    """A file's config and split, from `<config>/<split>-<shard>` or `<config>/<split>/<shard>`."""
    path = PurePosixPath(name)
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
    return "/".join(folder for folder in folders if folder != "data") or DEFAULT, split


def _ordered(names: Iterable[str]) -> list[str]:
    """By name, except that part 2 comes before part 10 where only numbers differ."""
    names = sorted(names)
    if len({re.sub(r"\d+", "0", name) for name in names}) == 1:
        names.sort(key=lambda name: list(map(int, re.findall(r"\d+", name))))
    return names


def _require_all_shards(source: str, chosen: Sequence[str], tables: Sequence[str]) -> None:
    present = collections.Counter(map(_shard_set, tables))
    totals: dict[str, int] = {}
    for name in chosen:
        if (shard_set := _shard_set(name)) is None:
            continue
        stem, total = shard_set
        if totals.setdefault(stem, total) != total:
            fewer, more = sorted((totals[stem], total))
            raise FormatError(
                f"{source} mixes sets of {fewer} and {more} files like {name}, so rows could "
                "repeat. Remove the older set."
            )
    for name in chosen:
        if (shard_set := _shard_set(name)) and present[shard_set] < shard_set[1]:
            raise FormatError(
                f"{source} has {present[shard_set]} of the {shard_set[1]} files like {name}."
            )


def _shard_set(name: str) -> tuple[str, int] | None:
    """The name prefix and the shard count, which all shards of one set share."""
    shard = _SHARD.fullmatch(name.removesuffix(".parquet"))
    return (shard["split"], int(shard["total"])) if shard else None


def _is_parquet(name: str) -> bool:
    return name.endswith(".parquet")


def _is_private(name: str) -> bool:
    """Hidden, or a table's own bookkeeping, such as `_delta_log`."""
    return any(part.startswith((".", "_")) for part in name.split("/"))


def _needs_config(source: str, configs: Collection[str]) -> ArgumentError:
    return ArgumentError(f"HuggingFace: {source} needs config=, one of {sorted(configs)}.")


def _no_config(source: str, config: str | None, configs: Collection[str]) -> AbsentError:
    return AbsentError(f"HuggingFace: {source} has no config {config!r}, only {sorted(configs)}.")
