"""Splitting delimited text into rows of cells.

Python's `csv` module does not do here: its limit on a cell's length is shared by the whole
process, and it cannot tell spaces inside quotes, which count, from those around a cell.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from singe.core.errors import FormatError
from singe.core.files import PathLike
from singe.data.tables.text import place, quote

MAX_COLUMNS = 1_000_000


class Row(NamedTuple):
    line: int
    cells: list[str]
    after_blank: bool
    """Whether a row with nothing in it comes just before."""
    fault: str = ""
    """What is wrong with the quotes of the last cell. The rest of its line is dropped."""

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    def check(self, path: PathLike) -> None:
        if self.fault:
            raise FormatError(f"{place(path, self.line, len(self.cells))}: {self.fault}")


def split(text: str, delimiter: str, path: PathLike, skip: int = 0) -> Iterator[Row]:
    """The rows that hold anything, after the first `skip` lines."""
    cell = _cell_pattern(delimiter)
    start, line, after_blank = 0, 1, False
    while start < len(text):
        end = _line_end(text, start)
        if line > skip:
            if text.find('"', start, end) < 0:
                cells = list(map(str.strip, text[start:end].split(delimiter, MAX_COLUMNS)))
                fault = ""
            else:
                cells, end, fault = _with_quotes(text, start, cell)
            if len(cells) > MAX_COLUMNS:
                raise FormatError(f"{place(path, line)} has over {MAX_COLUMNS:,} columns.")
            if any(cells):
                yield Row(line, cells, after_blank, fault)
            after_blank = not any(cells)
        line += 1 + text.count("\n", start, end)
        start = end + 1


def _line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    """A quoted or a bare cell, and the delimiter after it. Nothing in it backtracks."""
    mark = re.escape(delimiter)
    space = rf"[^\S\n{mark}]*+"
    quoted, bare = rf'"((?:[^"]++|"")*+)"{space}', rf'(?!")([^\n{mark}]*+)'
    return re.compile(rf"{space}(?:{quoted}|{bare})(?:(?=\n)|\Z|({mark}))")


def _with_quotes(text: str, start: int, cell: re.Pattern[str]) -> tuple[list[str], int, str]:
    """The cells of the row at `start`, where it ends, and its fault."""
    cells: list[str] = []
    while match := cell.match(text, start):
        quoted, bare, delimiter = match.groups()
        cells.append(bare.rstrip() if quoted is None else quoted.replace('""', '"'))
        start = match.end()
        if delimiter is None or len(cells) > MAX_COLUMNS:
            return cells, start, ""
    end = _line_end(text, start)
    fault = (
        f"the quote that opens {quote(text[start:end])} does not close at the end of a cell. "
        'Put a cell that holds quotes in quotes, and double its own: "5"" nails".'
    )
    return [*cells, text[start:end]], end, fault
