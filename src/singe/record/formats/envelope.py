"""The text entries that singe's formats keep beside the tensors.

Three are singe's own: the format's version, an index in JSON, and a checksum over everything.
"""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

from singe._version import __version__
from singe.core.backend import Array
from singe.core.errors import ArgumentError
from singe.record import elements, limits
from singe.record.base import Contents
from singe.record.limits import Unreadable, damaged
from singe.record.outgoing import OutgoingTensor

VERSION = 1
FORMAT, INDEX, CHECKSUM = _OWN_KEYS = "singe.format", "singe.index", "singe.checksum"

Texts = dict[str, str]


@dataclasses.dataclass
class _Index:
    paths: list[str]
    ids: dict[str, str]
    ties: dict[str, str]
    values: dict[str, bool | int | float | str | dict[str, Any] | None]
    metadata: dict[str, Any]
    foreign: bool


class Checksum:
    """A CRC-32, which catches accidental damage and is as fast as a disk.

    Add the elements of the tensors in the order of their sorted names.
    """

    def __init__(self, texts: Texts, tensors: Mapping[str, Array | OutgoingTensor]) -> None:
        layout = [(name, tensors[name].dtype.name, tensors[name].shape) for name in sorted(tensors)]
        self._crc = zlib.crc32(json.dumps([sorted(texts.items()), layout]).encode())

    def add(self, piece: Array) -> None:
        self._crc = zlib.crc32(elements.raw(piece), self._crc)

    def __str__(self) -> str:
        return f"crc32:{self._crc:08x}"


def texts_of(contents: Contents[OutgoingTensor]) -> Texts:
    """All text entries except the checksum."""
    if reserved := contents.metadata.keys() & _OWN_KEYS:
        raise ArgumentError(f"save: the name {min(reserved)!r} is reserved by the file format.")
    # Strings get their own keys, where other programs look. Safetensors allows only strings there.
    texts = {key: item for key, item in contents.metadata.items() if isinstance(item, str)}
    index = _Index(
        list(contents.arrays),
        contents.ids,
        contents.ties,
        contents.values,
        {key: item for key, item in contents.metadata.items() if key not in texts},
        contents.foreign,
    )
    try:
        text = json.dumps({"writer": f"singe {__version__}"} | vars(index), separators=(",", ":"))
    except ValueError as error:  # an int of thousands of digits
        raise ArgumentError(f"save: {error}.") from error
    limits.parse_json(text)
    return {FORMAT: str(VERSION), **texts, INDEX: text}


def is_ours(texts: Texts) -> bool:
    return not texts.keys().isdisjoint(_OWN_KEYS)


def check_version(version: object) -> None:
    """Call this before reading tensors, which a newer format may store in other ways."""
    text = str(version) if isinstance(version, int | str) else ""
    if text.isdecimal() and len(text) < 9 and int(text) > VERSION:
        raise Unreadable(
            f"has record format {text}, and singe {__version__} reads up to {VERSION}. "
            "Upgrade singe."
        )


def contents_of(texts: Texts, arrays: dict[str, Array]) -> Contents[Array]:
    import msgspec

    checksum = Checksum({key: text for key, text in texts.items() if key != CHECKSUM}, arrays)
    for name in sorted(arrays):
        checksum.add(arrays[name])
    if texts.get(CHECKSUM) != str(checksum):
        raise Unreadable("is damaged, or was edited: its checksum does not match its contents.")
    try:
        index = msgspec.convert(limits.parse_json(texts.get(INDEX, "null")), _Index)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(f"its index cannot be read ({error})") from error
    if (
        sorted(index.paths) != sorted(arrays.keys() | index.ties.keys())
        or not arrays.keys().isdisjoint(index.ties)
        or not arrays.keys() >= set(index.ties.values())
    ):
        raise damaged("its index does not match its tensors")
    return Contents(
        {name: arrays[index.ties.get(name, name)] for name in index.paths},
        index.ids,
        index.ties,
        index.values,
        {key: text for key, text in texts.items() if key not in _OWN_KEYS} | index.metadata,
        index.foreign,
    )
