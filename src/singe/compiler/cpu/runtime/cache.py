"""Linked code on disk. Whatever goes wrong here, the caller just compiles again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

from singe.core.errors import FileError
from singe.core.files import PARTIAL_SUFFIX, cache_folder, write_atomically

MAX_BYTES = 256 * 2**20
_SUFFIX = ".kernel"
_WRITES_BETWEEN_PRUNING = 256
_DIGEST = hashlib.sha256().digest_size


class Cache:
    """Each file is a checksum, over its key and its code, followed by the code."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writes = 0

    def get(self, key: str) -> bytes | None:
        path = self._folder / f"{key}{_SUFFIX}"
        try:
            if not self._is_private():
                return None
            contents = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            path.touch()  # pruning goes by the time of last use
        code = contents[_DIGEST:]
        return code if contents[:_DIGEST] == _checksum(key, code) else None

    def put(self, key: str, code: bytes) -> None:
        with contextlib.suppress(OSError, FileError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._is_private():
                return
            write_atomically(
                self._folder / f"{key}{_SUFFIX}", _checksum(key, code), code, durable=False
            )
            self._writes += 1
            if self._writes % _WRITES_BETWEEN_PRUNING == 1:
                self._prune()

    def _is_private(self) -> bool:
        """These files get executed, so nobody else may be able to put one here."""
        status = self._folder.stat()
        return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)

    def _prune(self) -> None:
        entries = []
        for entry in os.scandir(self._folder):
            if entry.name.endswith((_SUFFIX, PARTIAL_SUFFIX)):
                with contextlib.suppress(FileNotFoundError):  # another process is pruning too
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > MAX_BYTES:
                Path(path).unlink(missing_ok=True)


def current() -> Cache:
    return _cache_in(cache_folder())


@functools.cache
def _cache_in(folder: Path) -> Cache:
    # A subfolder of our own, whose mode we choose and whose files we may delete.
    return Cache(folder / "kernels")


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
