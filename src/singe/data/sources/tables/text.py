"""The text of a file, however it was saved, and how messages point into it."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from singe.core.errors import ArgumentError, FormatError
from singe.core.files import PathLike, at_home, naming

ALWAYS_UNPACKED = 64 << 20
MAX_UNPACKED_RATIO = 100
MAX_FIRST_LINE = 64 << 20

_BLOCK = 1 << 20

_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    rb"PAR1[\x00-\x1f]": "a Parquet file",
    rb"%PDF-": "a PDF document",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed, and not with gzip. Unpack it first",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": "HTML or XML, as left by a failed download",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a]")
_UTF8_LETTER = re.compile(rb"[\xc3-\xd1][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}")
# Western languages put accents here and there. Cyrillic, Greek and Chinese fill whole words.
_OTHER_SCRIPT = re.compile(rb"[\x81-\x84\x86-\x90\x98-\x9f\xa1-\xff]{4}")


def read(path: PathLike, encoding: str | None) -> str:
    """The file's text, with no byte-order mark and with every line end as a line feed."""
    # pathlib's own would raise on a name such as ~$book.csv.
    with naming(path, "read"), Path(at_home(path)).open("rb") as file:
        blocks = _unpacked(file, path) if file.peek(2).startswith(b"\x1f\x8b") else _blocks(file)
        raw = _joined(blocks, encoding, path)
    text = _detected(raw, path) if encoding is None else _decoded(raw, encoding, path)
    # Files that were joined have a mark at each seam, and DOS ends a file with Ctrl-Z.
    text = _with_line_feeds(text).removeprefix("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a")
    if not text or text.isspace():
        raise FormatError(f"{path} is empty.")
    if not _is_text(text):
        raise _not_text(raw, path)
    return text


def place(path: PathLike, line: int, column: str | int | None = None) -> str:
    """The start of a message. A column is given by its name, or by its number from 1."""
    if column is None:
        return f"{path}, line {line}"
    return f"{path}, line {line}, column {quote(column) if isinstance(column, str) else column}"


def quote(value: str) -> str:
    """A piece of a file, short and with its control codes spelled out."""
    return repr(value) if len(value) <= 60 else f"{value[:57]!r}..."


def _blocks(file: io.BufferedIOBase) -> Iterator[bytes]:
    while block := file.read(_BLOCK):
        yield block


def _unpacked(file: io.BufferedIOBase, path: PathLike) -> Iterator[bytes]:
    import gzip

    packed = file if file.seekable() else io.BytesIO(file.read())  # a pipe has no size
    limit = max(ALWAYS_UNPACKED, MAX_UNPACKED_RATIO * packed.seek(0, io.SEEK_END))
    packed.seek(0)
    try:
        with gzip.GzipFile(fileobj=packed) as unpacked:
            for block in _blocks(unpacked):
                if unpacked.tell() > limit:
                    raise FormatError(
                        f"{path} unpacks to over {MAX_UNPACKED_RATIO} times its size. If you "
                        "trust it, unpack it first."
                    )
                yield block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FormatError(f"{path} is a damaged or incomplete gzip file: {error}") from error


def _joined(blocks: Iterator[bytes], encoding: str | None, path: PathLike) -> bytes:
    """The file's bytes. Reading stops at the first block that shows it to be no table."""
    first = next(blocks, b"")
    for start, kind in _OTHER_FORMATS.items():
        if re.match(start, first):
            raise FormatError(f"{path} is not a table in text: it is {kind}.")
    if (second := next(blocks, None)) is None:
        return first
    decoder, joined, has_line_end = _block_decoder(first, encoding, path), io.BytesIO(), False
    for block in itertools.chain([first, second], blocks):
        joined.write(block)
        try:
            text = decoder.decode(block)
        except UnicodeDecodeError:
            _decoded(joined.getvalue(), encoding or json.detect_encoding(first), path)
            raise  # the line above raises first, and says where
        if block is first and not _is_text(text):
            raise _not_text(first, path)
        if "\0" in text and not _is_text(text, len(text)):
            raise FormatError(
                f"{path} is not a text file: it has binary data within its first "
                f"{joined.tell() >> 20} MiB."
            )
        has_line_end = has_line_end or "\n" in text or "\r" in text
        if not has_line_end and joined.tell() > MAX_FIRST_LINE:
            raise FormatError(
                f"{path} is not a table in text: its first line is longer than the limit of "
                f"{MAX_FIRST_LINE >> 20} MiB."
            )
    return joined.getvalue()


def _block_decoder(first: bytes, encoding: str | None, path: PathLike) -> codecs.IncrementalDecoder:
    detected = json.detect_encoding(first)
    if encoding is None:
        # Latin-1 keeps the control codes and line ends of every encoding that extends ASCII.
        return codecs.getincrementaldecoder("latin-1" if detected == "utf-8" else detected)()
    _decoded(bytes(4), encoding, path)  # raises for an unknown encoding
    name = codecs.lookup(encoding).name
    lacks_mark = name in ("utf-16", "utf-32") and name != detected  # which only a stream needs
    return codecs.getincrementaldecoder(f"{name}-le" if lacks_mark else name)()


def _detected(raw: bytes, path: PathLike) -> str:
    # This goes by the byte-order mark, or else by the zero bytes of UTF-16 and UTF-32.
    if (encoding := json.detect_encoding(raw)) != "utf-8":
        return _decoded(raw, encoding, path)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        pass
    if not _is_text(raw[:4096].decode("latin-1")):
        raise _not_text(raw, path)
    if word := _OTHER_SCRIPT.search(raw):
        raise FormatError(
            f"{place(path, _line_at(raw, word.start(), 'latin-1'))}: the file is neither whole "
            "UTF-8 nor Windows-1252. Give its encoding, as in encoding='cp1251', 'gb18030' or "
            "'shift_jis'."
        )
    # Read as Windows-1252, a UTF-8 file with one bad byte would have every accent garbled.
    return _decoded(raw, "utf-8" if _UTF8_LETTER.search(raw) else "cp1252", path)


def _decoded(raw: bytes, encoding: str, path: PathLike) -> str:
    try:
        return raw.decode(encoding)
    except (LookupError, TypeError):
        raise ArgumentError(f"{path}: there is no text encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        start = error.start + len(raw) - len(error.object)  # a decoder may drop the mark first
        raise FormatError(
            f"{place(path, _line_at(raw, start, encoding))}: the byte 0x{raw[start]:02x} is not "
            f"valid {codecs.lookup(encoding).name.removesuffix('-sig')}. The file is damaged, "
            "mixes encodings, or needs another encoding=."
        ) from None


def _line_at(raw: bytes, offset: int, encoding: str) -> int:
    return _with_line_feeds(raw[:offset].decode(encoding, "replace")).count("\n") + 1


def _with_line_feeds(text: str) -> str:
    # Python's csv module, given a file without newline="", ends lines with \r\r\n on Windows.
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _is_text(text: str, sample: int = 4096) -> bool:
    """Exports leave a control code here and there, but a tenth of random bytes are such codes."""
    start = text[:sample]
    return len(_CONTROL.findall(start)) <= 2 + len(start) // 20


def _not_text(raw: bytes, path: PathLike) -> FormatError:
    return FormatError(f"{path} is not a text file: it starts with {raw[:16]!r}.")
