"""Records as `.safetensors` files: eight bytes of length, a header in JSON, and the elements.

The safetensors package is not used, because it builds a whole file in memory to write it, maps
one beside the copy that it reads, and cannot read bfloat16 from bytes. Tests compare with it.
"""

from __future__ import annotations

import io
import json
import math
from typing import IO, Any, NamedTuple

from singe.core import dtypes
from singe.core.backend import Array
from singe.core.errors import ArgumentError
from singe.core.ops import Shape
from singe.record import elements, limits
from singe.record.base import Contents
from singe.record.formats import envelope
from singe.record.limits import Unreadable, damaged, quoted
from singe.record.outgoing import OutgoingTensor

_METADATA = "__metadata__"
_LENGTH_BYTES = 8
_TYPES = {
    "BOOL": dtypes.bool_,
    "U8": dtypes.uint8,
    "I8": dtypes.int8,
    "I16": dtypes.int16,
    "I32": dtypes.int32,
    "I64": dtypes.int64,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


class _HeaderEntry(NamedTuple):
    start: int
    end: int
    name: str
    shape: Shape
    code: str
    """The element type, as the format spells it."""


def recognises(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def write(file: IO[bytes], contents: Contents[OutgoingTensor]) -> None:
    if _METADATA in contents.arrays:
        raise ArgumentError(f"save: the name {_METADATA!r} is reserved by the file format.")
    tensors, texts = contents.untied(), envelope.texts_of(contents)
    entries, end = {}, 0
    # The widest types first, so that every tensor is aligned for readers that map the file.
    for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        entries[name] = _HeaderEntry(start, end, name, tensor.shape, _CODES[tensor.dtype])

    # The header goes in last, with the checksum, whose length never changes.
    checksum = envelope.Checksum(texts, tensors)
    draft = _header(texts, checksum, entries)
    limits.parse_json(draft)
    for name in sorted(tensors):
        file.seek(_LENGTH_BYTES + len(draft) + entries[name].start)
        for piece in tensors[name].pieces():
            checksum.add(piece)
            file.write(elements.raw(piece))
    file.seek(0)
    file.write(len(draft).to_bytes(_LENGTH_BYTES, "little"))
    file.write(_header(texts, checksum, entries).encode())


def _header(
    texts: envelope.Texts, checksum: envelope.Checksum, entries: dict[str, _HeaderEntry]
) -> str:
    header: dict[str, Any] = {_METADATA: texts | {envelope.CHECKSUM: str(checksum)}}
    for start, end, name, shape, code in entries.values():
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":"))
    return text + " " * (-len(text) % 8)


def read(file: IO[bytes], size: int) -> Contents[Array]:
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    data_size = size - _LENGTH_BYTES - length
    if data_size < 0:
        raise Unreadable("is damaged, or not a safetensors file: it ends inside its header.")
    limits.check_header(length)
    try:
        header = limits.parse_json(file.read(length).decode())
    except UnicodeDecodeError as error:
        raise damaged("its header is not UTF-8") from error
    if not isinstance(header, dict):
        raise damaged("its header is not a JSON object")
    texts = _texts(header.pop(_METADATA, None))

    entries = sorted((_entry(*item) for item in header.items()), key=lambda entry: entry[:2])
    end = 0
    for entry in entries:
        if entry.start != end:
            raise damaged(f"{quoted(entry.name)} starts at byte {entry.start}, not {end}")
        end = entry.end
    if end != data_size:
        raise damaged(f"it has {size:,} bytes, and its header describes {size - data_size + end:,}")
    arrays, unreadable = {}, {}
    for start, end, name, shape, code in entries:
        if code in _TYPES:
            arrays[name] = elements.read(file, name, shape, _TYPES[code])
        else:
            unreadable[name] = elements.describe_unsupported(name, code)
            file.seek(end - start, io.SEEK_CUR)
    if envelope.is_ours(texts):
        return envelope.contents_of(texts, arrays)
    return Contents(arrays, metadata=texts, foreign=True, unreadable=unreadable)


def _texts(table: object) -> envelope.Texts:
    if table is None:
        return {}
    if isinstance(table, dict):
        envelope.check_version(table.get(envelope.FORMAT))
        if all(isinstance(text, str) for text in table.values()):
            return table
    raise damaged("its metadata is not all text")


def _entry(name: str, description: object) -> _HeaderEntry:
    match description:
        case {"dtype": str(code), "shape": sizes, "data_offsets": [start, end]} if all(
            map(limits.is_count, (start, end))
        ):
            shape = limits.checked_shape(name, sizes)
            if end < start or (
                code in _TYPES and end - start != math.prod(shape) * _TYPES[code].itemsize
            ):
                raise damaged(
                    f"{quoted(name)} has {end - start} bytes for {quoted(code)} of shape {shape}"
                )
            return _HeaderEntry(start, end, name, shape, code)
    raise damaged(f"{quoted(name)} is described as {quoted(description)}")
