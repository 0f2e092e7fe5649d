"""The file that describes a run of `singe train`, for images or for a table."""

from __future__ import annotations

from pathlib import Path

from singe.cli import classifier, versioned
from singe.cli.classifier import Classifier
from singe.cli.tables import description
from singe.cli.tables.description import TableRun
from singe.core.files import delete, naming

Description = Classifier | TableRun
FILES = classifier.FILE, description.FILE


def path_in(folder: Path) -> Path | None:
    return next((folder / name for name in FILES if (folder / name).exists()), None)


def read(folder: Path) -> Description | None:
    """None if the folder has no description."""
    if (path := path_in(folder)) is None:
        return None
    return classifier.read(folder) if path.name == classifier.FILE else description.read(folder)


def write(described: Description, folder: Path) -> None:
    """It replaces a description of either kind."""
    own = classifier if isinstance(described, Classifier) else description
    if (old := path_in(folder)) is not None and old.name != own.FILE:
        with naming(old, "delete"):
            delete(old)
    versioned.write(described, folder / own.FILE, own.VERSION)
