"""Writing files so that a crash leaves either the old contents or the new."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from singe.core.errors import FileError, MissingFileError, SingeError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"


def at_home(path: PathLike) -> str:
    """With a leading ~ as the home folder."""
    return os.path.expanduser(path)  # noqa: PTH111 (pathlib raises on a name such as ~draft)


@contextlib.contextmanager
def naming(path: PathLike, action: str) -> Iterator[None]:
    """Turn an operating system error into one that reads "cannot <action> <path>: <cause>"."""
    try:
        yield
    except SingeError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot {action} {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file beside `path`, which is synced and takes its place if the block ends well.

    Without `durable`, a power cut may lose the file.
    """
    target = Path(path)
    # A name has room for 255 bytes, and a character takes up to four.
    partial = target.parent / f".{target.name[:50]}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}"
    with naming(target, "write"):
        try:
            with partial.open("xb") as file:
                with contextlib.suppress(OSError):  # there is no older file, or no modes here
                    partial.chmod(target.stat().st_mode & 0o777)
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            sync_folder(target.parent)


def write_atomically(path: PathLike, *chunks: bytes | memoryview, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.writelines(chunks)


def make_parents(path: PathLike) -> None:
    with naming(path, "write"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)


def sync_folder(folder: Path) -> None:
    """Make renames in a folder survive a power cut, where the system allows it."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems
                raise
        finally:
            os.close(descriptor)


def cache_folder() -> Path:
    """Where compiled code and downloads are kept."""
    import platformdirs  # slow to import

    chosen = os.environ.get("SINGE_CACHE") or platformdirs.user_cache_dir("singe")
    return Path(at_home(chosen)).absolute()
