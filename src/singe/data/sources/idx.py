"""Reading IDX, the format of MNIST and its relatives."""

from __future__ import annotations

import io
import math
import os
import stat
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from singe.core.backend import Array
from singe.core.errors import FormatError
from singe.core.files import PathLike, at_home, naming

_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 20
# Gzip can pack a thousand to one, so a small file could take all memory. MNIST packs five to one.
_ALWAYS_UNPACKED = 64 << 20
_MOST_PACKING = 100
_ARCHIVES = {
    _GZIP_MAGIC: "gzipped twice",
    b"PK\x03\x04": "a zip archive",
    b"BZh": "packed with bzip2",
    b"\xfd7zXZ": "packed with xz",
}


class _Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    length: int
    body_length: int


def read_idx(path: PathLike) -> Array:
    """The NumPy array in an IDX file, gzipped or not, whatever the file is called."""
    import gzip

    path = at_home(path)
    with naming(path, "read"), Path(path).open("rb") as file:
        status = os.fstat(file.fileno())
        size = status.st_size if stat.S_ISREG(status.st_mode) else None  # a pipe has none
        if not file.peek(2).startswith(_GZIP_MAGIC):
            header = _read_header(file, path)
            if size is not None:
                _require_length(header, size - header.length, path)
            return _read_body(file, header, path)
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                header = _read_header(unpacked, path)
                _require_within_limit(header, size or 0, path)
                return _read_body(unpacked, header, path)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise FormatError(f"{path} is a damaged or incomplete gzip file: {error}") from error


def _read_header(file: io.BufferedIOBase, path: PathLike) -> _Header:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not magic[3]:
        raise FormatError(f"{path} is not an IDX file: {_guess(magic + file.read(12))}.")
    dtype, rank = np.dtype(_TYPES[magic[2]]), magic[3]
    sizes = file.read(4 * rank)
    if len(sizes) < 4 * rank:
        raise FormatError(f"{path} ends inside its IDX header, after {4 + len(sizes)} bytes.")
    shape = struct.unpack(f">{rank}I", sizes)
    return _Header(dtype, shape, 4 + len(sizes), math.prod(shape) * dtype.itemsize)


def _read_body(file: io.BufferedIOBase, header: _Header, path: PathLike) -> Array:
    # In chunks: a damaged header must not decide how much memory is taken.
    body, enough = bytearray(), header.body_length + _CHUNK
    while len(body) < enough and (chunk := file.read(_CHUNK)):
        body += chunk
    _require_length(header, len(body), path, "at least " if len(body) >= enough else "")
    try:
        array = np.frombuffer(body, header.dtype).reshape(header.shape)
    except ValueError as error:
        raise FormatError(f"{path} has a shape that no array can have: {header.shape}.") from error
    if not array.dtype.isnative:
        array.byteswap(inplace=True)
    return array.view(array.dtype.newbyteorder("="))


def _require_length(header: _Header, found: int, path: PathLike, at_least: str = "") -> None:
    if found != (expected := header.body_length):
        raise FormatError(
            f"{path} is {'incomplete' if found < expected else 'too long'}: shape {header.shape} "
            f"needs {expected} bytes of data, and it has {at_least}{found} "
            f"({header.length + expected} and {header.length + found} with the header)."
        )


def _require_within_limit(header: _Header, packed: int, path: PathLike) -> None:
    if header.body_length > (limit := max(_ALWAYS_UNPACKED, packed * _MOST_PACKING)):
        raise FormatError(
            f"{path} would unpack to {header.body_length} bytes for shape {header.shape}, and the "
            f"limit for a gzip file of its size is {limit}. It may be damaged or incomplete. "
            "If it is sound, unpack it first."
        )


def _guess(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "it looks like an HTML page, as left by a failed download"
    if start.startswith(b"version https://"):
        return "it is a Git LFS pointer. Run `git lfs pull`"
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            return f"it is {kind}. Unpack it first"
    return f"it starts with {start[:8]!r}"
