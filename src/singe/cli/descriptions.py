"""The file that describes a run of `singe train`, for images or for a table."""

from __future__ import annotations

from pathlib import Path

from singe._version import __version__
from singe.cli import classifier
from singe.cli.classifier import Classifier
from singe.cli.tables import description
from singe.cli.tables.description import TableRun
from singe.config import formats, schema
from singe.core.errors import FormatError, SingeError
from singe.core.files import delete, naming

Description = Classifier | TableRun

_FORMATS: dict[type[Description], tuple[str, str, int]] = {
    Classifier: (classifier.FILE, "singe_classifier_format", 1),
    TableRun: (description.FILE, "singe_predictor_format", 1),
}
FILES = tuple(name for name, _, _ in _FORMATS.values())


def path_in(folder: Path) -> Path | None:
    return next((folder / name for name in FILES if (folder / name).exists()), None)


def read(folder: Path) -> Description | None:
    """None if the folder has no description."""
    for kind, (name, key, latest) in _FORMATS.items():
        if not (path := folder / name).exists():
            continue
        table = formats.read(path)
        version = table.pop(key, None)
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
    return None


def write(described: Description, folder: Path) -> None:
    """It replaces a description of either kind."""
    name, key, version = _FORMATS[type(described)]
    if (old := path_in(folder)) is not None and old.name != name:
        with naming(old, "delete"):
            delete(old)
    formats.write(folder / name, {key: version, **described.to_dict()})
