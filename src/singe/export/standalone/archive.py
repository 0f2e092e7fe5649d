"""A static library of one object file, in the `ar` format."""

from __future__ import annotations

import struct

_MAGIC = b"!<arch>\n"
_HEADER_BYTES = 60


def archive(object_code: bytes, symbol: str, *, is_apple: bool) -> bytes:
    """With the index of symbols that linkers need, in BSD's form for Apple and else in GNU's."""
    if not is_apple:
        names = _padded(symbol.encode() + b"\0", 2)
        start = len(_MAGIC) + _HEADER_BYTES + 8 + len(names)
        index = _member("/", struct.pack(">II", 1, start) + names)
        return b"".join([_MAGIC, index, _member("model.o/", object_code)])
    # A name that follows the header moves the contents to a multiple of 8 bytes, as Apple wants.
    names = _padded(f"_{symbol}\0".encode(), 8)
    start = len(_MAGIC) + _HEADER_BYTES + 12 + 16 + len(names)
    index = _member(
        "#1/12", b"__.SYMDEF\0\0\0" + struct.pack("<4I", 8, 0, start, len(names)) + names
    )
    return b"".join(
        [_MAGIC, index, _member("#1/12", b"model.o".ljust(12, b"\0") + _padded(object_code, 8))]
    )


def _member(name: str, contents: bytes) -> bytes:
    """The time and the owner are 0, so that equal models give equal files."""
    header = f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(contents):<10}`\n"
    return b"".join([header.encode(), contents, b"\n" * (len(contents) % 2)])


def _padded(contents: bytes, multiple: int) -> bytes:
    return contents + bytes(-len(contents) % multiple)
