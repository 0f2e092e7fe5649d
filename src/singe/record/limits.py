"""Limits for the readers, so that a small file cannot take much time or memory."""

from __future__ import annotations

import json
import math
import reprlib
from typing import Any

from singe.config import nesting
from singe.core.ops import Shape

HEADER_BYTES = 64 << 20
"""The header is everything in a file except the elements of its tensors."""
HEADER_ITEMS = 4_000_000
"""JSON values or pickle instructions. Each may become a Python object, however short it is."""
UNPACKED_BYTES = 256 << 20
UNPACKED_RATIO = 100
PICKLE_BYTES = 1 << 20
PICKLE_RATIO = 20
AXES = 64  # NumPy's limit

_brief = reprlib.Repr()
_brief.maxstring, _brief.maxlevel = 200, 2
quoted = _brief.repr
"""The repr of a value from a file, shortened and with control characters escaped."""


class Unreadable(Exception):
    """A file cannot be read. The message is worded to follow its name: "is damaged: ..."."""


def damaged(cause: object) -> Unreadable:
    return Unreadable(f"is damaged: {cause}.")


def check_header(size: int, items: int = 0) -> None:
    if size > HEADER_BYTES:
        raise Unreadable(f"has a header above the limit of {HEADER_BYTES >> 20} MiB.")
    if items > HEADER_ITEMS:
        raise Unreadable(f"has a header above the limit of {HEADER_ITEMS:,} items.")


def check_packed_pickle(size: int, file_size: int) -> None:
    """A pickle is slow to parse, so a small archive must not unpack to a long one."""
    if size > PICKLE_BYTES + PICKLE_RATIO * file_size:
        raise Unreadable(
            f"has a pickle above the limit of {PICKLE_BYTES >> 20} MiB plus {PICKLE_RATIO} times "
            "its size."
        )


def too_deep() -> Unreadable:
    return Unreadable(f"{nesting.TOO_DEEP}, which is the limit.")


def parse_json(text: str) -> Any:
    check_header(len(text), sum(map(text.count, ",[{")))
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise damaged(f"its header is not valid JSON: {error}") from error
    if nesting.is_too_deep(value):
        raise too_deep()
    return value


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def checked_shape(name: str, sizes: object) -> Shape:
    """Validate a shape. NumPy rejects enormous axes even if the array is empty."""
    if (
        not isinstance(sizes, list | tuple)
        or len(sizes) > AXES
        or not all(map(is_count, sizes))
        or math.prod(filter(None, sizes)) >= 2**60
    ):
        raise damaged(f"{quoted(name)} has the shape {quoted(sizes)}, which no tensor can have")
    return tuple(sizes)


class MemoryBudget:
    """The memory that the tensors of one file may use. Call `take` before allocating."""

    def __init__(self, file_size: int) -> None:
        self._left = UNPACKED_BYTES + UNPACKED_RATIO * file_size

    def take(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise Unreadable(
                f"unpacks to more than the limit of {UNPACKED_BYTES >> 20} MiB plus "
                f"{UNPACKED_RATIO} times its size."
            )
