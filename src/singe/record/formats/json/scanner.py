"""A streaming scanner for the structure of a JSON record. msgspec parses the lists of numbers.

msgspec cannot parse the whole record: it needs all of the text in memory, which is several times
the size of the tensors. It also accepts a repeated key, and rejects a lone surrogate in a name.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO

from singe.record import limits
from singe.record.limits import Unreadable, quoted

_BLOCK = 1 << 16
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_SIMPLE_STRING = re.compile(r'[ \t\r\n]*+"([^"\\\x00-\x1f]*+)"')
_INSIDE_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)


class Scanner:
    """Reads objects, strings and flat lists. The caller decides which, so depth is bounded."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._text = ""
        self._place = 0
        self._line = 1  # where `_text` starts
        self._column = 1
        self._header_size = 0
        self._header_items = 0

    def fault(self, cause: str) -> Unreadable:
        line, column = self._position()
        return Unreadable(
            f"is damaged, or not a singe record: line {line} column {column}: {cause}."
        )

    def members(self) -> Iterator[str]:
        """The keys of an object. The caller reads each one's value."""
        self._expect("{")
        seen: set[str] = set()
        while self._peek() != "}":
            if seen:
                self._expect(",")
                if self._peek() == "}":
                    raise self.fault("a comma comes before '}'")
            key = self.string()
            if key in seen:
                raise self.fault(f"the key {quoted(key)} is given twice")
            seen.add(key)
            self._expect(":")
            yield key
        self._expect("}")

    def string(self) -> str:
        if simple := _SIMPLE_STRING.match(self._text, self._place):
            self._skip_header(len(simple[0]))
            return simple[1]
        self._expect('"')
        parts = []
        while True:
            inside = _INSIDE_STRING.match(self._text, self._place)
            assert inside is not None
            parts.append(inside[0])
            self._skip_header(len(inside[0]))
            if self._text.startswith('"', self._place):
                break
            if not self._read_more():
                raise self.fault("it ends inside a string")
        try:
            text: str = json.loads(f'"{"".join(parts)}"')
        except json.JSONDecodeError as error:
            raise self.fault(f"a string is invalid: {error.msg.removesuffix(' at')}") from error
        self._place += 1
        return text

    def items(self, limit: int) -> Iterator[str]:
        """The inside of a flat list of at most `limit` characters, in pieces cut at commas."""
        self._expect("[")
        while True:
            end = self._text.find("]", self._place)
            cut = end if end >= 0 else self._text.rfind(",", self._place)
            if cut >= 0:
                limit -= cut + 1 - self._place
                if limit < 0:
                    raise self.fault("a list is too long")
                yield self._text[self._place : cut]
                self._place = cut + 1
                if end >= 0:
                    return
            if len(self._text) - self._place > _BLOCK:
                raise self.fault("an item of a list is too long")
            if not self._read_more():
                raise self.fault("it ends inside a list")

    def header_list(self) -> str:
        """The inside of a flat list that counts towards the header."""
        text = ",".join(self.items(limits.HEADER_BYTES))
        self._header_size += len(text)
        self._header_items += text.count(",")
        limits.check_header(self._header_size, self._header_items)
        return text

    def end(self) -> None:
        if self._peek():
            raise self.fault("more follows the record")

    def _expect(self, mark: str) -> None:
        found = self._peek()
        if found != mark:
            rest = quoted(self._text[self._place : self._place + 20]) if found else "the end"
            raise self.fault(f"expected {mark!r}, found {rest}")
        self._header_items += mark in ",[{"
        self._skip_header(1)

    def _peek(self) -> str:
        """The next character that isn't space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._place)):
            self._skip_header(len(self._text) - self._place)
            if not self._read_more():
                return ""
        if found.start() > self._place:
            self._skip_header(found.start() - self._place)
        return found[0]

    def _skip_header(self, count: int) -> None:
        self._place += count
        self._header_size += count
        limits.check_header(self._header_size, self._header_items)

    def _read_more(self) -> bool:
        block = self._stream.read(_BLOCK)
        self._line, self._column = self._position()
        self._text, self._place = self._text[self._place :] + block, 0
        return bool(block)

    def _position(self) -> tuple[int, int]:
        breaks = self._text.count("\n", 0, self._place)
        if not breaks:
            return self._line, self._column + self._place
        return self._line + breaks, self._place - self._text.rfind("\n", 0, self._place)
