"""File locks between processes. They work on any file system, and end when the holder dies."""

from __future__ import annotations

import errno
import time
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import filelock

LEASE_SECONDS = 20.0
"""Without `flock`, the holder touches a lease file regularly. It counts as dead after this long."""
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


class Lock:
    """Acquired by the constructor. Any thread may release it."""

    def __init__(self, path: Path, timeout: float | None) -> None:
        """Raises `TimeoutError` if a living process holds it for longer than `timeout` seconds."""
        import filelock

        self._lease: filelock.SoftFileLease | None = None
        self._held = _native(path)
        try:
            self._held.acquire(-1 if timeout is None else timeout)
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            self._held = self._lease = filelock.SoftFileLease(
                _lease_file(path),
                lease_duration=LEASE_SECONDS,
                heartbeat_interval=LEASE_SECONDS / 10,
                thread_local=False,
            )
            self._held.acquire(-1 if timeout is None else timeout + 1.25 * LEASE_SECONDS)

    @property
    def is_lost(self) -> bool:
        """Whether the lease has expired, for example because this process was suspended."""
        return self._lease is not None and self._lease.compromise is not None

    def release(self) -> None:
        self._held.release()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()


def is_held(path: Path) -> bool:
    """Whether any process holds the lock. Without `flock`, this relies on synchronized clocks."""
    try:
        if path.exists():
            with _native(path).acquire(timeout=0):
                pass
    except TimeoutError:
        return True
    except OSError:  # no flock, or a read-only folder
        try:
            return time.time() - _lease_file(path).stat().st_mtime < LEASE_SECONDS
        except OSError:
            return False
    return False


def _native(path: Path) -> filelock.BaseFileLock:
    import filelock

    # The library's own fallback waits for ever for a holder that died on another machine.
    return filelock.FileLock(path, thread_local=False, fallback_to_soft=False)


def _lease_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")
