"""Turning a file's rows into named columns of equal length."""

from __future__ import annotations

import array
import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from singe.core.errors import FormatError
from singe.core.files import PathLike
from singe.data.sources.tables import numerals
from singe.data.sources.tables.rows import PLAIN_QUOTES, Row
from singe.data.sources.tables.text import place, quote

_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)


class RawTable(NamedTuple):
    columns: dict[str, Sequence[str]]
    lines: Sequence[int]
    """The line on which each row starts."""
    positions: list[int]
    """The index of each column in a row."""
    spanning: list[Row]
    """The rows that take more than one line."""
    total: int | None
    """The line of a last row of totals, which is left out."""
    starts_unnamed: bool
    """Whether the header's first cell is blank, as it is above the row labels of pandas and R."""


def cut(rows: Iterator[Row], path: PathLike, given: Sequence[str] | None) -> RawTable:
    """The first row is the header, unless the names are given. Blank rows below it are kept."""
    blanks: list[Row] = []
    rows = _filled(rows, blanks)
    first = next(rows)
    first.check(path)
    names = list(map(tidy_name, first.cells)) if given is None else list(given)
    # A header that repeats the given names is no data.
    if given is not None and _folded(first.cells) != _folded(given):
        rows = itertools.chain([first], rows)
    else:
        blanks.clear()
    source = f"the header on line {first.line}" if given is None else "columns="

    width, shortest = _extent(names), first
    kept: list[tuple[str, ...]] = []
    lines, spanning = array.array("q"), []
    for row in rows:
        row.check(path)
        if len(row.cells) < len(shortest.cells):
            shortest = row
        if len(row.cells) > width and any(row.cells[width:]):
            if any(row.cells[len(names) :]):
                raise _too_long(row, len(names), source, path)
            width = _extent(row.cells)  # a column at the end that has values but no name
        if len(shortest.cells) < width:
            raise _too_short(shortest, names[:width], source, path)
        kept.append(tuple(row.cells))
        lines.append(row.line)
        if "\n" in row.quoted:
            spanning.append(row)
    total = None
    if len(kept) > 2 and _is_total(kept):
        kept.pop()
        total = lines.pop()
    if empty := _blank_lines(blanks, lines, total):
        merged = sorted([*zip(lines, kept, strict=True), *((n, ("",) * width) for n in empty)])
        lines, kept = array.array("q", (n for n, _ in merged)), [cells for _, cells in merged]
    columns = zip(*kept, strict=False) if kept else [()] * width
    named, positions = _named(names[:width], columns, first.line, path)
    return RawTable(named, lines, positions, spanning, total, positions[:1] == [0] and not names[0])


def _filled(rows: Iterable[Row], blanks: list[Row]) -> Iterator[Row]:
    """The rows that are not blank. The others are added to `blanks`."""
    for row in rows:
        if any(row.cells):
            yield row
        else:
            blanks.append(row)


def _blank_lines(blanks: Sequence[Row], filled: Sequence[int], total: int | None) -> list[int]:
    """The lines of the blank rows in the table. Empty lines at its end are no rows."""
    blanks = [row for row in blanks if total is None or row.line < total]
    written = [row.line for row in blanks if len(row.cells) > 1 or row.quoted]
    last = max([*filled[-1:], *written], default=0)
    return [row.line for row in blanks if row.line <= last]


def tidy_name(name: str) -> str:
    """Collapse whitespace and compose accents: a header may be wrapped, padded or decomposed."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def _folded(names: Sequence[str]) -> list[str]:
    return [tidy_name(name).casefold() for name in names[: _extent(names)]]


def _extent(cells: Sequence[str]) -> int:
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell), 0)


def _named(
    names: Sequence[str], columns: Iterable[Sequence[str]], line: int, path: PathLike
) -> tuple[dict[str, Sequence[str]], list[int]]:
    named: dict[str, Sequence[str]] = {}
    positions = []
    for number, (name, cells) in enumerate(zip(names, columns, strict=False), 1):
        if not name and not any(cells):
            continue
        name = name or f"column_{number}"
        if name in named:
            raise FormatError(
                f"{place(path, line, number)}: an earlier column is called {quote(name)} too. "
                f"Rename one, or give all the names with columns=[...] and skip={line}."
            )
        named[name] = cells
        positions.append(number - 1)
    return named, positions


def _too_long(row: Row, width: int, source: str, path: PathLike) -> FormatError:
    extra = next(index for index in range(width, len(row.cells)) if row.cells[index])
    return FormatError(
        f"{place(path, row.line, extra + 1)}: {quote(row.cells[extra])} lies beyond the {width} "
        f"columns that {source} names. A cell that holds the delimiter must be in quotes. "
        + _advice(row)
    )


def _too_short(row: Row, names: Sequence[str], source: str, path: PathLike) -> FormatError:
    count = len(row.cells)
    return FormatError(
        f"{place(path, row.line, names[count] or count + 1)}: the row that starts with "
        f"{quote(row.cells[0])} ends after {count} of the {len(names)} columns that {source} "
        f"names. Complete the row or remove it. {_advice(row)}"
    )


def _advice(row: Row) -> str:
    return (
        "If the table was not recognised, give delimiter= (a character, or 'whitespace') or skip=."
        + (f" {PLAIN_QUOTES}" if row.quoted else "")
    )


def _is_total(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the last row is labelled as a total, and holds the sum of some column."""
    words = [cell for cell in rows[-1] if cell and not numerals.is_number(cell)]
    if len(words) != 1 or not _TOTAL.fullmatch(words[0]):
        return False
    if any(words[0] in row for row in rows[:-1]):
        return False
    return any(
        _adds_up([numerals.parse(cell, mark) for cell in column if cell])
        for column in zip(*rows, strict=False)
        if column[-1]
        for mark in numerals.MARKS
    )


def _adds_up(values: Sequence[float | None]) -> bool:
    numbers = [value for value in values if value is not None and abs(value) < 1e100]
    # Each value may have been rounded for display.
    return len(numbers) == len(values) > 2 and math.isclose(
        sum(numbers[:-1]), numbers[-1], rel_tol=1e-3
    )
