"""Locks on a run's folder. They are released when the process exits."""

from __future__ import annotations

from pathlib import Path

from singe.core.errors import FileError
from singe.core.files import naming
from singe.core.locks import Lock

LEARNER = ".lock"

# `singe inspect` holds the lock briefly, and a run that starts just then should wait for it.
_PATIENCE_SECONDS = 0.25


def take(folder: Path, name: str, holder: str) -> Lock:
    """Make the folder and lock it."""
    if folder.is_file():
        raise FileError(f"{folder} is a file, but a run needs a folder.")
    with naming(folder, "use the folder"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            return Lock(folder / name, _PATIENCE_SECONDS)
        except TimeoutError:
            raise FileError(
                f"{folder} is in use by another {holder}. Wait for that one to end, or use "
                "another directory."
            ) from None
