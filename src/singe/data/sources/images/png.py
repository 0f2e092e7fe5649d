"""Taking the metadata out of a PNG file before Pillow sees it.

Pillow refuses a file whose colour profile or text unpacks to over 1 MiB, and that limit is shared
by the whole process. Of all the metadata, only the orientation is needed.
"""

from __future__ import annotations

import contextlib
import io
import struct
import zlib
from typing import IO

SIGNATURE = b"\x89PNG\r\n\x1a\n"
MAX_UNPACKED_TEXT = 16 << 20

# Besides the critical chunks: transparency, EXIF, and those of an animation.
_NEEDED = (b"tRNS", b"eXIf", b"acTL", b"fcTL", b"fdAT")
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_TEXTS_WITH_ORIENTATION = ("exif", "Raw profile type exif", "XML:com.adobe.xmp")
_LONGEST_KEYWORD = 79


def without_metadata(file: IO[bytes]) -> tuple[IO[bytes], dict[str, str | bytes]]:
    """The file with only the chunks that are needed, and the texts that may hold an orientation.

    The texts are as Pillow would put them in an image's `info`.
    """
    size = file.seek(0, io.SEEK_END)
    file.seek(len(SIGNATURE))
    kept = [SIGNATURE]
    texts: dict[str, str | bytes] = {}
    while len(head := file.read(8)) == 8 and head[4:].isalpha():
        length, kind = struct.unpack(">I4s", head)
        start = file.tell()
        end = min(start + length + 4, size)  # with the CRC
        if kind[:1].isupper() or kind in _NEEDED:
            kept += head, file.read(end - start)
        elif kind in _TEXTS:
            keyword = file.read(_LONGEST_KEYWORD + 1).partition(b"\0")[0].decode("latin-1")
            if keyword in _TEXTS_WITH_ORIENTATION and keyword not in texts:
                file.seek(start)
                text = _text(kind, file.read(end - start)[len(keyword) + 1 : length])
                texts[keyword] = text if keyword == "exif" else text.decode("latin-1")
        if kind == b"IEND":
            break
        file.seek(end)
    return io.BytesIO(b"".join(kept)), texts


def _text(kind: bytes, body: bytes) -> bytes:
    """A text chunk's value. `body` follows the keyword. Compressed text is cut at a limit."""
    is_packed = kind == b"zTXt"
    if kind == b"zTXt":
        body = body[1:]
    elif kind == b"iTXt":  # a flag, a method, a language and a translated keyword come first
        is_packed, body = body[:1] != b"\0", body[2:].split(b"\0", 2)[-1]
    if not is_packed:
        return body
    with contextlib.suppress(zlib.error):
        return zlib.decompressobj().decompress(body, MAX_UNPACKED_TEXT)
    return b""
