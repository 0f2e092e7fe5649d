"""The configs that a Hugging Face dataset declares at the top of its README.md."""

from __future__ import annotations

import dataclasses
import posixpath
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from singe.core import extras
from singe.core.errors import FormatError
from singe.core.files import naming
from singe.core.text import stream

_README, _STANDALONE = "README.md", ".huggingface.yaml"
_LARGEST = 16 << 20
_FRONT_MATTER = re.compile(r"\s*+---\n(.*?)\n---[ \t]*+(?:\n|\Z)", re.DOTALL)
_CONFIGS = re.compile(r"""\bconfigs["']?[ \t]*:""")


@dataclasses.dataclass
class _SplitFiles:
    split: str | int
    path: str | list[str]


@dataclasses.dataclass
class DatasetConfig:
    config_name: str | int | float | bool
    data_files: str | list[str | _SplitFiles] | None = None
    data_dir: str | int | None = None
    default: bool | None = None
    filters: Any = None

    @property
    def folder(self) -> str:
        """The folder that holds this config's files, with a trailing slash, or ""."""
        folder = posixpath.normpath(str(self.data_dir or "."))
        return "" if folder == "." else f"{folder}/"

    def patterns(self) -> dict[str, list[str]] | None:
        """The glob patterns of each split within `folder`, or None if file names decide."""
        if self.data_files is None:
            return None
        splits: dict[str, list[str]] = {}
        for entry in _listed(self.data_files):
            split = _SplitFiles("train", entry) if isinstance(entry, str) else entry
            splits.setdefault(str(split.split), []).extend(_listed(split.path))
        return splits


def configs(
    source: str, names: Collection[str], fetch: Callable[[str], Path]
) -> dict[str, DatasetConfig]:
    """The declared configs by name. `names` lists the dataset's files, and `fetch` gets one."""
    for name in (_STANDALONE, _README):  # the first overrides the second
        if name in names and (found := _declared(fetch(name), f"{source}: {name}", name)):
            return {str(config.config_name): config for config in found}
    return {}


def _declared(path: Path, place: str, name: str) -> list[DatasetConfig]:
    import msgspec

    with naming(path, "read"), path.open("rb") as file:
        card_text = stream(file)
        text = "" if card_text is None else card_text.read(_LARGEST + 1)
    if len(text) > _LARGEST:
        raise FormatError(f"{place} is above the limit of {_LARGEST >> 20} MiB for a card.")
    if name == _README:
        text = match[1] if (match := _FRONT_MATTER.match(text)) else ""
    if not _CONFIGS.search(text):  # so that YAML errors in a card without configs are ignored
        return []
    yaml = extras.require("yaml", package="pyyaml", extra="hub", needed_for="A dataset's card")
    try:
        card = msgspec.convert(yaml.safe_load(text), dict[Any, Any])
        entries = msgspec.convert(card.get("configs") or [], list[DatasetConfig | str])
    except (yaml.YAMLError, RecursionError, ValueError, msgspec.ValidationError) as error:
        raise FormatError(f"{place} has configs that cannot be read: {error}") from error
    return [
        entry for entry in entries if isinstance(entry, DatasetConfig)
    ]  # old cards list only names


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
