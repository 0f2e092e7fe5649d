"""Detecting tables whose cells are separated by whitespace.

Prose has spaces too, so a file counts as such a table only if it has columns of numbers.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence

from singe.data.sources.tables import numerals
from singe.data.sources.tables.rows import Row

_RUN = re.compile(r"\S\s\s+\S")
_ROWS_SAMPLED = 20


def is_certain(rows: Sequence[Row], lines: Sequence[Row], width: int | None) -> bool:
    """Whether this is clearly a table. `rows` are split at whitespace, and `lines` are unsplit."""
    count, numeric = _shape(rows)
    if not numeric or width not in (None, count):
        return False
    if width is not None:
        return True
    first = next(
        i for i, row in enumerate(rows) if len(row.cells) == count and not _is_comment(row)
    )
    if _has_number(rows[first]) and any(len(row.cells) == 1 for row in rows[:first][-1:]):
        return False  # one name above the values
    is_lined_up = any(_RUN.search(line.cells[0]) for line in lines[first:])
    all_fit = all(len(row.cells) == count for row in rows[first:])
    is_headed = not _has_number(rows[first]) or numeric == count
    # Single spaces also separate the groups of a phone number, but those have no decimals.
    has_decimals = numeric > 1 and any("." in cell for cell in rows[-1].cells)
    return all_fit and is_headed and (is_lined_up or has_decimals)


def is_possible(rows: Sequence[Row]) -> bool:
    """Whether a file that is read as one column may have been meant as several."""
    count, numeric = _shape(rows)
    is_one_number = all(numerals.is_number(" ".join(row.cells)) for row in rows[1:])
    return bool(numeric) and (len(rows[0].cells) == count or (numeric > 1 and not is_one_number))


def with_whole_titles(rows: Sequence[Row], width: int | None) -> list[Row]:
    """The rows, with each title or comment above the table joined back into one cell."""
    count, numeric = _shape(rows)
    count, joined = width or count, list(rows)
    for index, (row, following) in enumerate(itertools.pairwise(rows)):
        fits = len(row.cells) == count
        header_follows = numeric > 0 and not _has_number(following)
        if _is_comment(row):  # unless it is a header whose first name is #
            is_title = bool(width) or not fits or _is_comment(following) or header_follows
        elif _has_number(row) and (width or _is_data(row)):
            is_title = False
        elif fits:  # a title may happen to have a word for each column
            is_title = header_follows and following.after_blank
        else:
            is_title = numeric > 0 or following.after_blank
        if not is_title:
            break
        joined[index] = row._replace(cells=[" ".join(row.cells)], fault="")
    return joined


def _shape(rows: Sequence[Row]) -> tuple[int, int]:
    """How many cells most rows have, and how many of those columns hold numbers."""
    rows = list(itertools.dropwhile(_is_comment, rows))
    if not rows:
        return 1, 0
    counts = collections.Counter(len(row.cells) for row in reversed(rows))
    ((count, times),) = counts.most_common(1)
    if count < 2 or 2 * times < len(rows):
        return count, 0
    alike = [row.cells for row in rows if len(row.cells) == count]
    body = alike[1 : _ROWS_SAMPLED + 1] or alike
    columns = zip(*body, strict=True)
    return count, sum(2 * sum(map(numerals.is_number, cells)) > len(body) for cells in columns)


def _is_comment(row: Row) -> bool:
    return row.cells[0].startswith("#")


def _has_number(row: Row) -> bool:
    return any(map(numerals.is_number, row.cells))


def _is_data(row: Row) -> bool:
    return 2 * sum(map(numerals.is_number, row.cells)) >= len(row.cells)
