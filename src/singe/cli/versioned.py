"""A config in a JSON file, beside the version of its format."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

from singe._version import __version__
from singe.config import Config, formats, schema
from singe.core.errors import FormatError, SingeError

C = TypeVar("C", bound=Config)


def write(config: Config, path: Path, version: int) -> None:
    formats.write(path, {_version_key(path): version, **config.to_dict()})


def read(kind: type[C], path: Path, latest: int) -> C:
    table = formats.read(path)
    version = table.pop(_version_key(path), None)
    if not isinstance(version, int):
        raise FormatError(f"{path} was not written by `singe train`.")
    if version > latest:
        raise FormatError(
            f"{path} has format {version}, and singe {__version__} reads up to {latest}. "
            "Upgrade singe."
        )
    try:
        return schema.from_table(kind, table, path.stem)
    except SingeError as error:
        raise FormatError(f"{path} is damaged: {error}") from error


def _version_key(path: Path) -> str:
    return f"singe_{path.stem}_format"
