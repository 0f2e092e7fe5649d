"""Decoding users' text files. chardet chooses the encoding, unless the user gives one."""

from __future__ import annotations

import codecs
import io
import string
from typing import IO

from singe.core.callsite import warn
from singe.core.errors import ArgumentError, FormatError
from singe.core.files import PathLike

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
# chardet takes two things for binary that occur in tables: Ctrl-Z, Escape and ASCII's separators,
# and a start such as "MZ" or "ID3". It is shown the text without those.
_HARMLESS = bytes.maketrans(
    b"\x1a\x1b\x1c\x1d\x1e\x1f" + string.ascii_uppercase.encode(),
    b" " * 6 + string.ascii_lowercase.encode(),
)
_STREAM_SAMPLE = 1 << 16


def detect(raw: bytes) -> str | None:
    """The encoding of a file, or of the start of one. None means that the bytes are binary."""
    import chardet  # slow to import

    encoding = chardet.detect(
        raw.translate(_HARMLESS),
        max_bytes=max(len(raw), 1),
        include_encodings=_ENCODINGS,
        no_match_encoding="utf-8",  # decoding then fails, and names the first bad byte
        compat_names=False,
    )["encoding"]
    return "utf-8" if encoding == "ascii" else encoding  # the rest of the file may not be ASCII


def decode(
    raw: bytes, path: PathLike, encoding: str | None = None, *, fix: str = "save it as UTF-8"
) -> str:
    """A whole file's text, without a byte-order mark, and with every line end as a line feed.

    `fix` tells the user what to do if the encoding is wrong.
    """
    detected = detect(raw) if encoding is None else encoding
    chosen = "utf-8" if detected is None else detected  # a short file may have a control code
    try:
        text = raw.decode(chosen)
    except (LookupError, TypeError):
        raise ArgumentError(f"{path}: there is no text encoding {chosen!r}.") from None
    except UnicodeDecodeError:
        if detected is None:
            raise not_text(raw, path, fix) from None
        problem = _first_invalid_byte(raw, chosen)
        raise FormatError(f"{path}, {problem}. Unless the file is damaged, {fix}.") from None
    # Almost any bytes are valid Windows-1252, including Cyrillic text and damaged UTF-8.
    if encoding is None and chosen == "cp1252" and not raw.isascii():
        warn(
            f"{path} is not valid Unicode, and is read as Windows-1252 "
            f"({_first_invalid_byte(raw, 'utf-8')}). To be certain, {fix}."
        )
    return _with_line_feeds(text).removeprefix("\ufeff")


def stream(file: IO[bytes]) -> IO[str] | None:
    """A text stream over a seekable file, or None if the file is binary.

    The start of the file decides the encoding, and bytes that are invalid in it become U+FFFD.
    """
    encoding = detect(file.read(_STREAM_SAMPLE))
    file.seek(0)
    return None if encoding is None else io.TextIOWrapper(file, encoding, errors="replace")


def not_text(raw: bytes, path: PathLike, fix: str) -> FormatError:
    return FormatError(
        f"{path} is not a text file: it starts with {raw[:16]!r}. If it is text, {fix}."
    )


def _first_invalid_byte(raw: bytes, encoding: str) -> str:
    """Its place, for a message."""
    name = codecs.lookup(encoding).name.removesuffix("-sig")
    try:
        raw.decode(encoding)
    except UnicodeDecodeError as error:
        start = error.start + len(raw) - len(error.object)  # a decoder may drop the mark first
        line = _with_line_feeds(raw[:start].decode(encoding, "replace")).count("\n") + 1
        return f"line {line}: the byte 0x{raw[start]:02x} is not valid {name}"
    return f"it is valid {name} too"


def _with_line_feeds(text: str) -> str:
    # Python's csv module, given a file without newline="", ends lines with \r\r\n on Windows.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
