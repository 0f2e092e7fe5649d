"""Reading a table's file as text, and naming places in it for messages."""

from __future__ import annotations

import io
import re

from singe.core import signatures, text
from singe.core.errors import FormatError
from singe.core.files import PathLike
from singe.data.sources import compression

MAX_FIRST_LINE = 64 << 20

_BLOCK = 1 << 20
_STRAY_ZERO_BYTES = 2
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a]")
_UTF_16_OR_32 = re.compile(r"u(tf)?[-_ ]?(16|32)", re.IGNORECASE)
_GIVE_ENCODING = "give its encoding, as in encoding='cp1252', 'cp1251', 'gb18030' or 'shift_jis'"


def read(path: PathLike, encoding: str | None) -> str:
    """The file's text, with no byte-order mark and with every line end as a line feed."""
    raw = _read_bytes(path, encoding)
    content = text.decode(raw, path, encoding, fix=_GIVE_ENCODING)
    # Concatenated files have a byte-order mark at each join, and DOS ends a file with Ctrl-Z.
    content = content.replace("\n\ufeff", "\n").rstrip("\x1a")
    if not content or content.isspace():
        raise FormatError(f"{path} is empty.")
    # Exports leave a control code here and there, but a tenth of random bytes are such codes.
    start = content[:4096]
    if encoding is None and len(_CONTROL.findall(start)) > 2 + len(start) // 20:
        raise text.not_text(raw, path, _GIVE_ENCODING)
    return content


def place(path: PathLike, line: int, column: str | int | None = None) -> str:
    """The start of a message. A column is given by its name, or by its number from 1."""
    if column is None:
        return f"{path}, line {line}"
    return f"{path}, line {line}, column {quote(column) if isinstance(column, str) else column}"


def quote(value: str) -> str:
    """Text from a file, shortened and with its control codes escaped."""
    return repr(value) if len(value) <= 60 else f"{value[:57]!r}..."


def _read_bytes(path: PathLike, encoding: str | None) -> bytes:
    """Reading stops at the first block that shows that the file is not a table."""
    raw, has_line_end = io.BytesIO(), False
    with compression.open_unpacked(path) as (file, limit):
        block = first = file.read(_BLOCK)
        if kind := signatures.identify(first):
            raise FormatError(f"{path} is not a table in text: it is {kind}.")
        while block:
            raw.write(block)
            if limit is not None and raw.tell() > limit:
                raise FormatError(
                    f"{path} unpacks to over {compression.MAX_RATIO} times its size. If you trust "
                    "it, unpack it first."
                )
            if _is_binary(block, first, encoding):
                raise FormatError(
                    f"{path} is not a text file: it has binary data within its first "
                    f"{raw.tell():,} bytes."
                )
            has_line_end = has_line_end or b"\n" in block or b"\r" in block
            if not has_line_end and raw.tell() > MAX_FIRST_LINE:
                raise FormatError(
                    f"{path} is not a table in text: its first line is longer than the limit of "
                    f"{MAX_FIRST_LINE >> 20} MiB."
                )
            block = file.read(_BLOCK)
    return raw.getvalue()


def _is_binary(block: bytes, first: bytes, encoding: str | None) -> bool:
    if b"\0" not in block or block.count(0) <= _STRAY_ZERO_BYTES or text.detect(block):
        return False
    # A block from the middle of a UTF-16 or UTF-32 file can look binary.
    if encoding is None and b"\0" in first:
        encoding = text.detect(first)
    return not _UTF_16_OR_32.match(str(encoding))
