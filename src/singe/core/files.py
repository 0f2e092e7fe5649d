"""Writing files so that a crash leaves either the old contents or the new."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from singe.core.errors import FileError, SingeError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def naming(path: PathLike, action: str) -> Iterator[None]:
    """Turn an operating system error into one that reads "cannot <action> <path>: <cause>"."""
    try:
        yield
    except SingeError:
        raise
    except OSError as error:
        raise FileError(f"cannot {action} {path}: {error.strerror or error}") from error


def write_atomically(path: PathLike, *chunks: bytes | memoryview, durable: bool = True) -> None:
    """Write beside `path`, sync, then rename. Without `durable`, a power cut may lose the file."""
    target = Path(path)
    partial = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    with naming(target, "write"):
        try:
            with partial.open("xb") as file:
                file.writelines(chunks)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Make renames in a folder survive a power cut, where the system allows it."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
