"""Opening a data file that may be gzipped."""

from __future__ import annotations

import contextlib
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from singe.core.errors import FormatError
from singe.core.files import PathLike, at_home, naming

GZIP_MAGIC = b"\x1f\x8b"
# Gzip can pack a thousand to one, so a small file could take all memory. MNIST packs five to one.
ALWAYS_UNPACKED = 64 << 20
MAX_RATIO = 100


@contextlib.contextmanager
def open_unpacked(path: PathLike) -> Iterator[tuple[io.BufferedIOBase, int | None]]:
    """A stream of the file's contents, and the most bytes to read from it if it is gzipped."""
    import gzip

    with naming(path, "read"), Path(at_home(path)).open("rb") as file:
        if not file.peek(2).startswith(GZIP_MAGIC):
            yield file, None
            return
        packed = file if file.seekable() else io.BytesIO(file.read())  # a pipe has no size
        limit = max(ALWAYS_UNPACKED, MAX_RATIO * packed.seek(0, io.SEEK_END))
        packed.seek(0)
        try:
            with gzip.GzipFile(fileobj=packed) as unpacked:
                yield unpacked, limit
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FormatError(f"{path} is a damaged or incomplete gzip file: {error}") from error
