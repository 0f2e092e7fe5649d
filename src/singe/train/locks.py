"""Locks on a run's folder. The system releases them if their process dies."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from singe.core.errors import FileError
from singe.core.files import naming

LEARNER = ".lock"

# `is_held` takes the lock for a moment, which must not turn away a run that starts just then.
_PATIENCE_SECONDS = 0.25


def take(folder: Path, name: str, holder: str) -> Callable[[], None]:
    """Make the folder and lock it. Returns the release, which any thread may call."""
    import filelock

    if folder.is_file():
        raise FileError(f"{folder} is a file, but a run needs a folder.")
    with naming(folder, "use the folder"):
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / name, timeout=_PATIENCE_SECONDS, thread_local=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FileError(
                f"{folder} is in use by another {holder}. Wait for that one to end, or use "
                "another directory."
            ) from None
    return lock.release


def is_held(folder: Path, name: str) -> bool:
    import filelock

    try:
        if (folder / name).exists():
            with filelock.FileLock(folder / name, timeout=0):
                pass
    except OSError as error:  # such as a folder that may only be read
        return isinstance(error, filelock.Timeout)
    return False
