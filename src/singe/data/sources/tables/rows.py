"""Splitting delimited text into rows of cells.

Python's `csv` module is not used. Its limit on a cell's length is global to the process, and it
cannot tell spaces inside quotes, which are kept, from spaces around a cell, which are dropped.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from singe.core.errors import FormatError
from singe.core.files import PathLike
from singe.data.sources.tables.text import place, quote

MAX_COLUMNS = 1_000_000
WHITESPACE = "whitespace"
"""The delimiter that stands for any run of blanks."""
PLAIN_QUOTES = "If quotes are plain characters in this file, give quote=None."


class Row(NamedTuple):
    line: int
    cells: list[str]
    after_blank: bool
    """Whether the previous row is blank."""
    fault: str = ""
    """An error message if the last cell is wrongly quoted. The rest of its line is dropped."""
    quoted: str = ""
    """The row as it is written, if it has a quote in it."""

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    def check(self, path: PathLike) -> None:
        if self.fault:
            raise FormatError(f"{place(path, self.line, len(self.cells))}: {self.fault}")


def split(
    text: str,
    delimiter: str,
    path: PathLike,
    skip: int = 0,
    quote_mark: str | None = '"',
    keep_blank: bool = False,
) -> Iterator[Row]:
    """The rows after the first `skip` lines, without blank ones unless `keep_blank` is set."""
    cell = _cell_pattern(delimiter, quote_mark or '"')
    start, line, after_blank = 0, 1, False
    while start < len(text):
        end = _line_end(text, start)
        if line > skip:
            if quote_mark is None or text.find(quote_mark, start, end) < 0:
                cells, fault, quoted = plain_cells(text[start:end], delimiter), "", ""
            else:
                cells, end, fault = _with_quotes(text, start, cell, quote_mark)
                quoted = text[start:end]
            if len(cells) > MAX_COLUMNS:
                raise FormatError(f"{place(path, line)} has over {MAX_COLUMNS:,} columns.")
            if keep_blank or any(cells):
                yield Row(line, cells, after_blank, fault, quoted)
            after_blank = not any(cells)
        line += 1 + text.count("\n", start, end)
        start = end + 1


def plain_cells(line: str, delimiter: str) -> list[str]:
    """The cells of a line in which quotes have no meaning."""
    if delimiter == WHITESPACE:
        return line.split(None, MAX_COLUMNS)
    return list(map(str.strip, line.split(delimiter, MAX_COLUMNS)))


def _line_end(text: str, start: int) -> int:
    end = text.find("\n", start)
    return len(text) if end < 0 else end


def _cell_pattern(delimiter: str, quote_mark: str) -> re.Pattern[str]:
    """A quoted or a bare cell, and the delimiter after it. Nothing in it backtracks."""
    if delimiter == WHITESPACE:
        space, stop = r"[^\S\n]*+", r"\s"
        ending = rf"{space}(?:(?=\n)|\Z|(?<=\s)())"
    else:
        stop = re.escape(delimiter)
        space = rf"[^\S\n{stop}]*+"
        ending = rf"{space}(?:(?=\n)|\Z|({stop}))"
    mark = re.escape(quote_mark)
    quoted, bare = rf"{mark}((?:[^{mark}]++|{mark}{mark})*+){mark}", rf"(?!{mark})([^\n{stop}]*+)"
    return re.compile(rf"{space}(?:{quoted}|{bare}){ending}")


def _with_quotes(
    text: str, start: int, cell: re.Pattern[str], mark: str
) -> tuple[list[str], int, str]:
    """The cells of the row at `start`, the offset of its end, and any error message."""
    cells: list[str] = []
    while match := cell.match(text, start):
        quoted, bare, delimiter = match.groups()
        cells.append(bare.rstrip() if quoted is None else quoted.replace(2 * mark, mark))
        start = match.end()
        if delimiter is None or len(cells) > MAX_COLUMNS:
            return cells, start, ""
    end = _line_end(text, start)
    fault = (
        f"the quote that opens {quote(text[start:end])} does not close at the end of a cell. "
        f"{PLAIN_QUOTES} Otherwise put a cell that holds quotes in quotes, and double its own: "
        f"{mark}5{mark}{mark} nails{mark}."
    )
    return [*cells, text[start:end]], end, fault
