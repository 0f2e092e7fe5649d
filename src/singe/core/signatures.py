"""Identifying a file of the wrong kind by its first bytes, for error messages."""

import re

_KINDS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": (
        "a web page (HTML or XML), as left by a failed download. Download it again"
    ),
    rb"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    rb"BZh\d1AY": "packed with bzip2. Unpack it first",
    rb"\xfd7zXZ": "packed with xz. Unpack it first",
    rb"\x28\xb5\x2f\xfd": "packed with Zstandard. Unpack it first",
    rb"PAR1[\x00-\x1f]": "a Parquet file",
    rb"%PDF-": "a PDF document",
}


def identify(start: bytes) -> str | None:
    """A description that can follow "it is", with advice. None if the kind of file is unknown."""
    return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, start)), None)
