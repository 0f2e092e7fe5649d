"""Downloading a file whose hash is known, from the first mirror that has it."""

from __future__ import annotations

import contextlib
import hashlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from singe.core.errors import FileError
from singe.core.files import PARTIAL_SUFFIX, cache_folder, delete, naming, write_atomically
from singe.core.locks import Lock

_WAITS_BEFORE_ROUNDS = (0.0, 1.0, 3.0)
TIMEOUT = 20.0
_CHUNK = 1 << 16
_WORTH_RETRYING = (408, 425, 429)


class DownloadError(FileError):
    """No mirror delivered a file."""


class RemoteFile(NamedTuple):
    """A file to download. Its size limits how much is read from a faulty server."""

    name: str
    size: int
    sha256: str


class _MirrorError(Exception):
    def __init__(self, cause: str, *, permanent: bool = False) -> None:
        super().__init__(cause)
        self.permanent = permanent


def default_root() -> Path:
    """Where downloads are kept, unless the user names a place."""
    return cache_folder() / "datasets"


def fetch(remote: RemoteFile, mirrors: Sequence[str], folder: Path) -> Path:
    """The verified file in `folder`. Of several processes, one downloads and the others wait."""
    target = folder / remote.name
    with naming(target, "write"):
        if _is_intact(target, remote):
            return target
        folder.mkdir(parents=True, exist_ok=True)
        with Lock(folder / ".download.lock", timeout=None):
            if not _is_intact(target, remote):
                # A process that was killed may have left a partial file.
                for leftover in folder.glob(f".{remote.name}*{PARTIAL_SUFFIX}"):
                    delete(leftover)
                write_atomically(target, _from_any_mirror(remote, mirrors, folder))
    return target


def _is_intact(path: Path, remote: RemoteFile) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == remote.sha256


def _from_any_mirror(remote: RemoteFile, mirrors: Sequence[str], folder: Path) -> bytes:
    urls = [mirror + remote.name for mirror in mirrors]
    failures: dict[str, _MirrorError] = {}
    with _progress(remote) as show:
        for wait in _WAITS_BEFORE_ROUNDS:
            remaining = [url for url in urls if url not in failures or not failures[url].permanent]
            if remaining:
                time.sleep(wait)
            for url in remaining:
                try:
                    return _download(url, remote, show)
                except _MirrorError as failure:
                    failures[url] = failure
    causes = "".join(f"\n  {url}: {failure}" for url, failure in failures.items())
    raise DownloadError(
        f"cannot download {remote.name}:{causes}\n"
        f"Check the connection, or fetch the file another way and put it in {folder}."
    )


def _download(url: str, remote: RemoteFile, show: Callable[[int], None]) -> bytes:
    import http.client
    import urllib.error
    import urllib.request

    content = bytearray()
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT) as response:
            while len(content) <= remote.size and (chunk := response.read(_CHUNK)):
                content += chunk
                show(len(content))
    except urllib.error.HTTPError as error:
        error.close()
        permanent = error.code < 500 and error.code not in _WORTH_RETRYING
        raise _MirrorError(f"HTTP {error.code}", permanent=permanent) from error
    except (OSError, http.client.HTTPException) as error:
        raise _MirrorError(str(getattr(error, "reason", error))) from error
    if len(content) > remote.size:
        raise _MirrorError(f"it sent more than {remote.size} bytes", permanent=True)
    if len(content) < remote.size:
        raise _MirrorError(f"it sent {len(content)} bytes of {remote.size}")
    if (digest := hashlib.sha256(content).hexdigest()) != remote.sha256:
        raise _MirrorError(f"its SHA-256 is {digest}, not {remote.sha256}")
    return bytes(content)


@contextlib.contextmanager
def _progress(remote: RemoteFile) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal or in Jupyter, and one line elsewhere. Both go to standard error."""
    from rich import console, progress

    screen = console.Console(stderr=True)
    if not (screen.is_terminal or screen.is_jupyter):
        print(f"Downloading {remote.name} ({remote.size:,} bytes)", file=sys.stderr)
        yield lambda size: None
        return
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=screen,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(remote.name, total=remote.size)
        yield lambda size: bar.update(task, completed=size)
