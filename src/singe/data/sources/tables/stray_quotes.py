"""Detecting rows that were merged because two of them each have a stray quote."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from singe.core.files import PathLike
from singe.data.sources.tables import numerals
from singe.data.sources.tables.rows import PLAIN_QUOTES, WHITESPACE, Row, plain_cells
from singe.data.sources.tables.text import place


def warning(
    spanning: Sequence[Row],
    numeric: Collection[int],
    missing: Collection[str],
    delimiter: str,
    path: PathLike,
) -> str | None:
    """A warning, if the rows that span lines look like several rows each.

    `numeric` has the positions of the columns that hold numbers.
    """
    merged = [row for row in spanning if _is_merged(row, numeric, missing, delimiter)]
    # Among many cells with line breaks, a few have their commas in the right places by chance.
    if not merged or (delimiter != "\t" and 2 * len(merged) <= len(spanning)):
        return None
    row = merged[0]
    last = row.line + row.quoted.count("\n")
    return (
        f"{place(path, row.line)}: a quote opens here and closes on line {last}, so these lines "
        f"are read as one row, though each looks like a row of its own. {PLAIN_QUOTES} If they "
        """are one row, give quote='"'."""
    )


def _is_merged(
    row: Row, numeric: Collection[int], missing: Collection[str], delimiter: str
) -> bool:
    lines = [plain_cells(line, delimiter) for line in row.quoted.split("\n") if line.strip()]
    if len(lines) < 2 or any(len(cells) != len(row.cells) for cells in lines):
        return False
    if numeric:
        cells = (cells[index] for cells in lines for index in numeric)
        return all(numerals.is_number(cell) or not cell or cell in missing for cell in cells)
    if len(row.cells) == 1:  # any lines fit a single column, but programs seldom quote in a TSV
        return delimiter == "\t"
    # In prose a space follows each comma, and between cells there is usually none.
    is_prose = all(
        cell.count(delimiter) == cell.count(f"{delimiter} ") for cell in row.cells if "\n" in cell
    )
    return delimiter in ("\t", WHITESPACE) or not is_prose
