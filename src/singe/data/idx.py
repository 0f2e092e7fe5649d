"""Reading IDX, the format of MNIST and its relatives."""

from __future__ import annotations

import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from singe.core.backend import Array
from singe.core.errors import FormatError
from singe.core.files import PathLike, naming

_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20


def read_idx(path: PathLike) -> Array:
    """The NumPy array in an IDX file, gzipped or not, whatever the file is called."""
    import gzip

    with naming(path, "read"), Path(path).open("rb") as file:
        if not file.peek(2).startswith(_GZIP_MAGIC):
            return _parse(file, path)
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _parse(unpacked, path)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FormatError(f"{path} is a damaged or incomplete gzip file: {error}") from error


def _parse(file: io.BufferedIOBase, path: PathLike) -> Array:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not magic[3]:
        raise FormatError(f"{path} is not an IDX file: {_guess(magic + file.read(12))}.")
    dtype, rank = np.dtype(_TYPES[magic[2]]), magic[3]
    sizes = file.read(4 * rank)
    if len(sizes) < 4 * rank:
        raise FormatError(f"{path} ends inside its IDX header, after {4 + len(sizes)} bytes.")
    shape = struct.unpack(f">{rank}I", sizes)
    expected = math.prod(shape) * dtype.itemsize

    # In chunks: a damaged header must not decide how much memory is taken.
    body = bytearray()
    while len(body) < expected + _CHUNK and (chunk := file.read(_CHUNK)):
        body += chunk
    if len(body) != expected:
        header, at_least = 4 + len(sizes), "at least " if len(body) >= expected + _CHUNK else ""
        raise FormatError(
            f"{path} is {'incomplete' if len(body) < expected else 'too long'}: shape {shape} "
            f"needs {expected} bytes of data, and it has {at_least}{len(body)} "
            f"({header + expected} and {header + len(body)} with the header)."
        )
    try:
        return np.frombuffer(body, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
    except ValueError as error:
        raise FormatError(f"{path} has a shape that no array can have: {shape}.") from error


def _guess(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "it looks like an HTML page, as left by a failed download"
    if start.startswith(b"version https://"):
        return "it is a Git LFS pointer. Run `git lfs pull`"
    return f"it starts with {start[:8]!r}"
