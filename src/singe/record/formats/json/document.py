"""Records as JSON, gzipped or not. The text is ASCII, and any JSON parser reads it.

    {"metadata": {"singe.format": "1", "singe.index": "..."},
     "tensors": {"bias": {"dtype": "float32", "shape": [2], "values": [0.5, "NaN"]}},
     "singe.checksum": "crc32:..."}

The checksum covers the contents and not their spelling, so a file may be reformatted.
"""

from __future__ import annotations

import io
import json
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from singe.core import dtypes, text
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Shape
from singe.record import elements, limits
from singe.record.base import Contents
from singe.record.formats import envelope
from singe.record.formats.json import numbers
from singe.record.formats.json.scanner import Scanner
from singe.record.limits import Unreadable, damaged, quoted
from singe.record.outgoing import OutgoingTensor

_GZIP = b"\x1f\x8b\x08"
_CHARACTERS_PER_ELEMENT = 100  # room for a line each, deeply indented


def recognises(start: bytes) -> bool:
    if start.startswith(_GZIP):
        return True
    stream = text.stream(io.BytesIO(start))
    return stream is not None and stream.read().lstrip().startswith("{")


def write(file: IO[bytes], contents: Contents[OutgoingTensor]) -> None:
    file.writelines(_text(contents))


def write_gzipped(file: IO[bytes], contents: Contents[OutgoingTensor]) -> None:
    # Digits compress poorly: higher levels take several times as long and save only a tenth.
    packer = zlib.compressobj(level=1, wbits=16 + zlib.MAX_WBITS)
    file.writelines(map(packer.compress, _text(contents)))
    file.write(packer.flush())
    limits.MemoryBudget(file.tell()).take(
        sum(tensor.nbytes for tensor in contents.untied().values())
    )


def _text(contents: Contents[OutgoingTensor]) -> Iterator[bytes]:
    tensors, texts = contents.untied(), envelope.texts_of(contents)
    checksum = envelope.Checksum(texts, tensors)
    opening = f'{{\n"metadata": {json.dumps(texts, indent=1)},\n"tensors": {{'
    heads = {
        name: f'{"," if number else ""}\n {json.dumps(name)}: {{"dtype": "{tensor.dtype}", '
        f'"shape": {list(tensor.shape)}, "values": ['
        for number, (name, tensor) in enumerate(sorted(tensors.items()))
    }
    limits.parse_json(
        f"{opening}{''.join(f'{head}]}}' for head in heads.values())}{_end(checksum)}"
    )
    yield opening.encode()
    for name, head in heads.items():
        yield head.encode()
        for number, piece in enumerate(tensors[name].pieces()):
            checksum.add(piece)
            yield (b"," if number else b"") + numbers.encode(piece)
        yield b"]}"
    yield _end(checksum).encode()


def _end(checksum: envelope.Checksum) -> str:
    return f'\n}},\n"{envelope.CHECKSUM}": "{checksum}"\n}}'


def read(file: IO[bytes], size: int) -> Contents[Array]:
    import gzip

    is_packed = file.read(len(_GZIP)) == _GZIP
    file.seek(0)
    source: Any = gzip.GzipFile(fileobj=file, mode="rb") if is_packed else file
    try:
        if (stream := text.stream(source)) is None:
            raise Unreadable("is damaged, or not a singe record: it is not text.")
        with stream:
            return _record(Scanner(stream), limits.MemoryBudget(size))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise damaged(f"it cannot be unpacked ({error})") from error


def _record(scanner: Scanner, budget: limits.MemoryBudget) -> Contents[Array]:
    texts, arrays = {}, {}
    for key in scanner.members():
        if key == "metadata":
            for name in scanner.members():
                texts[name] = scanner.string()
                if name == envelope.FORMAT:
                    envelope.check_version(texts[name])
        elif key == "tensors":
            arrays = {name: _tensor(scanner, name, budget) for name in scanner.members()}
        elif key == envelope.CHECKSUM:
            texts[key] = scanner.string()
        elif texts or arrays:
            raise scanner.fault(f"a record has no key {quoted(key)}")
        else:
            raise Unreadable(
                f"is JSON with the key {quoted(key)}, and not a singe record. A config is read "
                "with its class's load."
            )
    scanner.end()
    if not envelope.is_ours(texts):
        raise Unreadable("is JSON, but not a singe record.")
    return envelope.contents_of(texts, arrays)


def _tensor(scanner: Scanner, name: str, budget: limits.MemoryBudget) -> Array:
    dtype = shape = array = early = None

    def filled(shape: Shape, dtype: DType, pieces: Iterable[str]) -> Array:
        budget.take(math.prod(shape) * dtype.itemsize)
        try:
            return _filled(np.empty(shape, dtype.numpy), pieces)
        except ValueError as error:
            raise scanner.fault(f"in the values of {quoted(name)}: {error}") from error

    for key in scanner.members():
        if key == "dtype":
            spelled = scanner.string()
            if (dtype := dtypes.DTYPES.get(spelled)) is None:
                raise Unreadable(f"holds {elements.describe_unsupported(name, spelled)}.")
        elif key == "shape":
            shape = limits.checked_shape(name, limits.parse_json(f"[{scanner.header_list()}]"))
        elif key != "values":
            raise scanner.fault(f"a tensor has no key {quoted(key)}")
        elif dtype is None or shape is None:  # a tool has reordered the keys
            early = scanner.header_list()
        else:
            room = (math.prod(shape) + 1) * _CHARACTERS_PER_ELEMENT
            array = filled(shape, dtype, scanner.items(room))
    if dtype is not None and shape is not None and early is not None:
        array = filled(shape, dtype, [early])
    if array is None:
        raise scanner.fault(f"{quoted(name)} needs a dtype, a shape and values")
    return array


def _filled(array: Array, pieces: Iterable[str]) -> Array:
    flat, count = array.reshape(-1), 0
    for items in pieces:
        piece = numbers.decode(items, dtypes.from_numpy(array.dtype))
        if not piece.size and flat.size:
            raise ValueError("one is missing")
        if count + piece.size > flat.size:
            raise ValueError(f"there are more than the {flat.size} of shape {array.shape}")
        flat[count : count + piece.size] = piece
        count += piece.size
    if count < flat.size:
        raise ValueError(f"there are {count}, and shape {array.shape} needs {flat.size}")
    return array
