"""Writing files so that a crash leaves either the old contents or the new."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from singe.core.errors import FileError, MissingFileError, SingeError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"

_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY)
_OPEN_ELSEWHERE = (5, 32)
"""Windows' ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION."""
_RETRY_SECONDS = (0.001, 0.004, 0.015, 0.03, 0.05, 0.1, 0.2, 0.4, 0.4, 0.4, 0.4)


def at_home(path: PathLike) -> str:
    """Expand a leading ~ to the home folder."""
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
                    sync(file)
            rename(partial, target)
        finally:
            delete(partial)
        if durable:
            sync_folder(target.parent)


def write_atomically(path: PathLike, *chunks: bytes | memoryview, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.writelines(chunks)


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Files that belong together. None is replaced until all are on the disk."""
    with contextlib.ExitStack() as stack:
        for path, content in contents.items():
            make_parents(path)
            if path.is_dir():  # which only the renaming would notice
                raise FileError(f"cannot write {path}: it is a folder")
            file = stack.enter_context(replacing(path))
            file.write(content)
            sync(file)


def make_parents(path: PathLike) -> None:
    with naming(path, "write"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)


def rename(source: Path, target: Path) -> None:
    """Rename a file or folder, replacing any file at `target`."""
    _retrying(lambda: source.replace(target))


def delete(path: Path) -> None:
    """Delete a file, if it exists."""
    _retrying(lambda: path.unlink(missing_ok=True))


def _retrying(change: Callable[[], object]) -> None:
    """Retry for two seconds while another program has the file open.

    Windows refuses to rename, replace or delete an open file. Readers and virus scanners soon close
    it.
    """
    for seconds in (*_RETRY_SECONDS, None):
        try:
            change()
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _OPEN_ELSEWHERE:
                raise
            if seconds is None:
                error.strerror = f"{error.strerror}. Another program may have it open."
                raise
            time.sleep(seconds)


def sync(file: BinaryIO) -> None:
    """Make what was written to a file survive a power cut."""
    file.flush()
    _sync_descriptor(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make renames in a folder survive a power cut, where the system allows it.

    Windows cannot open a folder, nor can a user who may only write to it. Some network file
    systems cannot sync one.
    """
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync_descriptor(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EACCES, errno.EPERM, errno.EBADF):
            raise


def _sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":  # where fsync leaves the data in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # as on SMB, which has only fsync
                raise
    os.fsync(descriptor)


def cache_folder() -> Path:
    """Where compiled code and downloads are kept."""
    import platformdirs  # slow to import

    chosen = os.environ.get("SINGE_CACHE") or platformdirs.user_cache_dir("singe")
    return Path(at_home(chosen)).absolute()
