"""Reading IDX, the format of MNIST and its relatives."""

from __future__ import annotations

import io
import math
import os
import stat
import struct
from typing import Any, NamedTuple

import numpy as np

from singe.core import signatures
from singe.core.backend import Array
from singe.core.errors import FormatError
from singe.core.files import PathLike
from singe.data.sources import compression

_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 20


class _Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    length: int
    body_length: int


def read_idx(path: PathLike) -> Array:
    """The NumPy array in an IDX file, gzipped or not, whatever the file is called."""
    with compression.open_unpacked(path) as (file, limit):
        header = _read_header(file, path)
        if limit is not None:
            _require_within_limit(header, limit, path)
        elif stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):  # a pipe has no size
            _require_length(header, status.st_size - header.length, path)
        return _read_body(file, header, path)


def _read_header(file: io.BufferedIOBase, path: PathLike) -> _Header:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not magic[3]:
        raise FormatError(f"{path} is not an IDX file: {_guess(magic + file.read(60))}.")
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


def _require_within_limit(header: _Header, limit: int, path: PathLike) -> None:
    if header.body_length > limit:
        raise FormatError(
            f"{path} would unpack to {header.body_length} bytes for shape {header.shape}, and the "
            f"limit for a gzip file of its size is {limit}. It may be damaged or incomplete. "
            "If it is sound, unpack it first."
        )


def _guess(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.startswith(compression.GZIP_MAGIC):
        return "it is gzipped twice. Unpack it first"
    kind = signatures.identify(start)
    return f"it is {kind}" if kind else f"it starts with {start[:8]!r}"
