"""Numbers as people write them, with a decimal point or a decimal comma."""

from __future__ import annotations

import math
import re

MARKS = (".", ",")
MAX_LENGTH = 640
"""Python's limit on the digits of an int cannot be set lower than this."""

_SPACERS = " \u00a0\u2009\u202f'\u2019"
_MINUS = "\u2212"
_NOT_FINITE = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_LEADING_ZERO = re.compile(r"\s*[-+]?0[0-9]")


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}([{other}{_SPACERS}])[0-9]{{3}}(?:\1[0-9]{{3}})*+"
    return re.compile(
        rf"[-+{_MINUS}]?(?=[{mark}]?[0-9])(?:{grouped}|[0-9]*+)"
        rf"([{mark}][0-9]*+)?([eE][-+]?[0-9]{{1,3}})?"
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse(cell: str, mark: str) -> int | float | None:
    """The number in a cell, if it holds one with this decimal mark."""
    if len(cell) > MAX_LENGTH:
        return None
    cell = cell.strip()
    match = _PATTERNS[mark].fullmatch(cell)
    if match is None:
        return float(cell) if _NOT_FINITE.fullmatch(cell) else None
    spacer, fraction, exponent = match.groups()
    plain = (cell.replace(spacer, "") if spacer else cell).replace(_MINUS, "-")
    if fraction is None and exponent is None:
        return int(plain)
    number = float(plain.replace(mark, "."))
    return number if math.isfinite(number) else None


def is_number(cell: str) -> bool:
    """Whether the cell is a number in digits, with either decimal mark."""
    return any(parse(cell, mark) is not None for mark in MARKS) and not is_word(cell)


def is_word(cell: str) -> bool:
    """Whether the cell spells NaN or infinity. In a column of text, "Nan" is a name."""
    return _NOT_FINITE.fullmatch(cell.strip()) is not None


def is_code(cell: str) -> bool:
    """Whether the cell has leading zeros, as postcodes have, which a number would lose."""
    return _LEADING_ZERO.match(cell) is not None
