"""Records as `.safetensors` files.

Tensors lie under their paths, so any reader of the format can use them. The rest goes in three
metadata entries: the format's version, an index in JSON, and a checksum over everything.
"""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from singe._version import __version__
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import ArgumentError, FormatError
from singe.core.files import PathLike, naming, write_atomically
from singe.record.base import Contents

VERSION = 1
_FORMAT, _INDEX, _CHECKSUM = _OWN_KEYS = "singe.format", "singe.index", "singe.checksum"
_READABLE_TYPES = {"BOOL", "U8", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64"}


def write(path: PathLike, contents: Contents) -> None:
    import safetensors.numpy

    reserved = contents.metadata.keys() & _OWN_KEYS | contents.arrays.keys() & {"__metadata__"}
    if reserved:
        raise ArgumentError(f"save: the name {min(reserved)!r} is reserved by the file format.")
    # safetensors writes an array's memory as it lies, whatever the strides.
    arrays = {
        name: np.asarray(array, order="C")
        for name, array in contents.arrays.items()
        if name not in contents.ties
    }
    # Text stays where other programs look for it. The format allows nothing else there.
    header = {key: item for key, item in contents.metadata.items() if isinstance(item, str)}
    index = {
        "writer": f"singe {__version__}",
        "paths": list(contents.arrays),
        "ids": contents.ids,
        "ties": contents.ties,
        "values": contents.values,
        "metadata": {key: item for key, item in contents.metadata.items() if key not in header},
        "foreign": contents.foreign,
    }
    header |= {_FORMAT: str(VERSION), _INDEX: json.dumps(index, separators=(",", ":"))}
    header[_CHECKSUM] = _checksum(header, arrays)
    # The library's own save_file neither syncs nor respects the umask.
    write_atomically(path, safetensors.numpy.save(arrays, header))


def read(path: PathLike) -> Contents:
    header, arrays = _read_raw(path)
    if header.keys().isdisjoint(_OWN_KEYS):
        return Contents(arrays, metadata=header, foreign=True)

    version = header.get(_FORMAT, "")
    if version.isdecimal() and len(version) < 9 and int(version) > VERSION:
        raise FormatError(
            f"{path} has record format {version}, and singe {__version__} reads up to {VERSION}. "
            "Upgrade singe."
        )
    if header.pop(_CHECKSUM, None) != _checksum(header, arrays):
        raise FormatError(f"{path} is damaged: its checksum does not match its contents.")
    try:
        index = json.loads(header[_INDEX])
        text = {key: item for key, item in header.items() if key not in _OWN_KEYS}
        return Contents(
            {name: arrays[index["ties"].get(name, name)] for name in index["paths"]},
            ids=dict(index["ids"]),
            ties=dict(index["ties"]),
            values=dict(index["values"]),
            metadata=text | index["metadata"],
            foreign=index["foreign"],
        )
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is damaged: its index cannot be read ({error!r}).") from error


def _read_raw(path: PathLike) -> tuple[dict[str, str], dict[str, Array]]:
    import safetensors

    opener: Any = safetensors.safe_open
    with naming(path, "read"):
        with Path(path).open("rb") as probe:  # the library's messages for this are obscure
            start = probe.read(16)
        try:
            with opener(path, framework="np") as file:
                names = file.offset_keys()
                for name in names:
                    _prepare_type(path, name, file.get_slice(name).get_dtype())
                return dict(file.metadata() or {}), {name: file.get_tensor(name) for name in names}
        except FormatError:
            raise
        except (safetensors.SafetensorError, ValueError, OverflowError) as error:
            if start.startswith(b"version https://"):
                raise FormatError(f"{path} is a Git LFS pointer. Run `git lfs pull`.") from error
            raise FormatError(f"{path} is damaged, or not a safetensors file: {error}") from error


def _prepare_type(path: PathLike, name: str, code: str) -> None:
    if code not in _READABLE_TYPES:
        raise FormatError(f"{path}: {name!r} has the element type {code}, which singe lacks.")
    if code == "BF16":
        _ = dtypes.bfloat16.numpy  # the library finds this type only once NumPy knows it


def _checksum(header: dict[str, str], arrays: dict[str, Array]) -> str:
    """CRC-32: it is there to catch damage, and runs at the speed of a disk."""
    names = sorted(arrays)
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    checksum = zlib.crc32(json.dumps([sorted(header.items()), layout]).encode())
    for name in names:
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return f"crc32:{checksum:08x}"
