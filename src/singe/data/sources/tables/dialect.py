"""Finding the table in a file: its delimiter, and the row on which it starts."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from singe.core.errors import FormatError
from singe.core.files import PathLike
from singe.data.sources.tables import aligned, numerals
from singe.data.sources.tables.raw_table import tidy_name
from singe.data.sources.tables.rows import MAX_COLUMNS, WHITESPACE, Row, split
from singe.data.sources.tables.text import place, quote

MAX_TITLES = 50
NO_DELIMITER = "\n"
"""Splitting at this makes each line one cell."""

_DELIMITERS = "\t;|,"
_SAMPLE = 4 * MAX_TITLES
_EXCEL_HINT = re.compile(r'"?sep=([^\n"])"?[,;\t ]*(?:\n|\Z)', re.IGNORECASE)
_REMARK = re.compile(r"# |.*:$")
_LONE_COMMA = re.compile(r"(?<!\d),|,(?!\d)")
_YEARS = frozenset(map(str, range(1900, 2101)))
_SKIP = "skip=, the number of lines above the header"


class Dialect(NamedTuple):
    delimiter: str
    skip: int
    """The number of lines above the header or, where there is none, above the first row."""
    may_be_aligned: bool = False
    """Whether the file is read as one column, though blanks may separate several."""


def find(
    text: str,
    path: PathLike,
    width: int | None,
    delimiter: str | None,
    skip: int | None,
    quote_mark: str | None,
    expected: Collection[str] = (),
) -> Dialect:
    """Detect `delimiter` and `skip` unless given. `width` is given if the file has no header.

    The first row that has all the `expected` names is the header.
    """
    start = skip or 0
    if hint := _EXCEL_HINT.match(text):
        delimiter, start = delimiter or hint[1], max(start, 1)

    def sample(mark: str) -> list[Row]:
        return list(itertools.islice(split(text, mark, path, start, quote_mark), _SAMPLE))

    marks = [delimiter] if delimiter else [*_DELIMITERS, NO_DELIMITER]
    samples = {mark: sample(mark) for mark in marks}
    if not all(samples.values()):
        raise FormatError(f"{path} has no rows{f' after line {start}' if start else ''}.")
    if expected and width is None and skip is None and (found := _headed_by(expected, samples)):
        return found
    may_be_aligned = False
    if delimiter is None:
        delimiter = _delimiter(samples, path, width, titles=skip is None)
        lines = samples[NO_DELIMITER]
        if _blanks_may_separate(lines, delimiter, width):
            words = samples[WHITESPACE] = sample(WHITESPACE)
            if words and aligned.is_certain(words, lines, width):
                delimiter = WHITESPACE
            elif words and delimiter == NO_DELIMITER:
                may_be_aligned = aligned.is_possible(words)
        if delimiter == NO_DELIMITER and skip is None and width is None:
            _refuse_title_above_bare_header(samples, path)
    rows = samples[delimiter]
    if skip is not None:
        return Dialect(delimiter, start, may_be_aligned)
    if delimiter == WHITESPACE:
        rows = aligned.with_whole_titles(rows, width)
    if width is not None:
        first = _first_data(rows, width)
        return Dialect(delimiter, start if first is rows[0] else first.line - 1)
    index = _header(rows, samples.get(NO_DELIMITER, ()), path)
    _refuse_data_as_header(rows[index], rows[index + 1 :], path)
    return Dialect(delimiter, rows[index].line - 1, may_be_aligned)


def _headed_by(names: Collection[str], samples: dict[str, list[Row]]) -> Dialect | None:
    """The dialect whose header is the first row with all these names, if one is near the top."""
    headers = [
        (row, mark)
        for mark, rows in reversed(samples.items())  # of equals, the first has no delimiter
        for row in rows[: MAX_TITLES + 1]
        if set(map(tidy_name, row.cells)).issuperset(names)
    ]
    if not headers:
        return None
    header, mark = min(headers, key=lambda found: (found[0].line, -len(found[0].cells)))
    return Dialect(mark, header.line - 1)


def _blanks_may_separate(lines: Sequence[Row], likeliest: str, width: int | None) -> bool:
    """Whether to try whitespace: no delimiter was found, or all commas may be decimal commas."""
    texts = (line.cells[0] for line in lines if not line.cells[0].startswith("#"))
    has_decimal_commas = likeliest == "," and not width and not any(map(_LONE_COMMA.search, texts))
    if width == 1 or not (likeliest == NO_DELIMITER or has_decimal_commas):
        return False
    # A line with more words than a table may have columns is a text.
    return all(len(line.cells[0].split(None, MAX_COLUMNS)) <= MAX_COLUMNS for line in lines)


def _delimiter(
    samples: dict[str, list[Row]], path: PathLike, width: int | None, titles: bool
) -> str:
    """The delimiter that splits the most rows into the same number of cells."""
    lines = samples[NO_DELIMITER]
    if width in (None, 1) and _are_numbers(lines[0 if width else 1 :], lines[0]):
        return NO_DELIMITER
    scores = {mark: _score(samples[mark], width, titles) for mark in _DELIMITERS}
    best = [mark for mark, score in scores.items() if score == max(scores.values())]
    if not scores[best[0]] or width == 1:
        return NO_DELIMITER
    if len(best) == 1 or best[0] == "\t":
        return best[0]
    body = samples[best[0]][1:]
    if best[1:] == [","] and all(
        numerals.is_number(cell) for row in body[-2:] for cell in row.cells if "," in cell
    ):
        return best[0]
    raise FormatError(
        f"{place(path, samples[best[0]][0].line)}: cells may be separated by {best[0]!r} or by "
        f"{best[1]!r}. Say which with delimiter=."
    )


def _refuse_title_above_bare_header(samples: dict[str, list[Row]], path: PathLike) -> None:
    """Raise if what looks like a single column may be a title above a header with no rows."""
    *above, last = samples[NO_DELIMITER]
    others = [line for line in above if not _REMARK.match(line.cells[0])]
    if not above or numerals.is_number(last.cells[0]) or (len(others) > 1 and not last.after_blank):
        return
    for mark in _DELIMITERS:
        *titles, header = samples[mark]
        is_sentence = last.cells == [", ".join(header.cells)]
        is_header = header.filled > 1 and _is_names(header) and not is_sentence
        if is_header and all(len(title.cells) == 1 for title in titles):
            raise _unclear_title(above[0], header, path)


def _are_numbers(lines: Sequence[Row], first: Row) -> bool:
    """Whether the lines are a single column of numbers, so that any commas are part of them."""
    if any(mark in first.cells[0] for mark in _DELIMITERS) and first not in lines:
        return False
    return bool(lines) and all(numerals.is_number(line.cells[0]) for line in lines)


def _score(rows: Sequence[Row], width: int | None, titles: bool) -> tuple[int, ...]:
    """Greater for a likelier delimiter, and empty for one that makes no table."""
    below = list(itertools.dropwhile(lambda row: titles and len(row.cells) == 1, rows))
    counts = collections.Counter(len(row.cells) for row in below if len(row.cells) > 1)
    if not counts or len(below[0].cells) == 1:
        return ()
    # In a single column of text, some lines hold a comma.
    if len(below) < len(rows) and 2 * counts.total() <= max(len(below), 0 if width else 2):
        return ()
    return counts[width or 0], max(counts.values()), -sum(bool(row.fault) for row in rows)


def _first_data(rows: Sequence[Row], width: int) -> Row:
    """The first data row of a headerless file. A lone cell is a title if it cannot be a row."""
    for row, following in itertools.pairwise(rows[: MAX_TITLES + 1]):
        set_apart = len(row.cells) < width or following.after_blank
        if not (width > 1 and row.filled == 1 and set_apart and _is_names(row)):
            return row
    return rows[min(len(rows) - 1, MAX_TITLES)]


def _header(rows: Sequence[Row], lines: Sequence[Row], path: PathLike) -> int:
    """The index of the header in `rows`. `lines` are the same rows, unsplit."""
    wide = [i for i, row in enumerate(rows) if row.filled > 1 or _has_unnamed_index(row)]
    if not wide:
        return _header_of_one_column(rows, path)
    first = wide[0]
    if first > MAX_TITLES:
        raise FormatError(f"{path} has no header in its first {MAX_TITLES} rows. Give {_SKIP}.")
    if not _has_unnamed_index(rows[first]):
        for index in range(first + 1, min(len(rows) - 1, MAX_TITLES + 1)):
            if _heads_table(rows[first:index], rows[index], rows[index + 1 :]):
                return index
    header, body = rows[first], rows[first + 1 :]
    if first and not _is_names(header) and len(rows[first - 1].cells) == len(header.cells):
        return first - 1  # a header that names only one column
    is_sentence = any(line.cells == [", ".join(header.cells)] for line in lines[: first + 1])
    doubtful = first > len(body) or (first and is_sentence)
    if doubtful and not (header.after_blank or _heads_numbers(header, body)):
        raise _unclear_title(rows[0], header, path)
    return first


def _heads_table(above: Sequence[Row], row: Row, body: Sequence[Row]) -> bool:
    """Whether `row` is the header, and the rows above are metadata or names of column groups."""
    details = max((r.filled for r in above if not _REMARK.match(r.cells[0])), default=0)
    return (
        row.filled > max(details, 1)
        and _is_names(row)
        and 2 * sum(below.filled > details for below in body) > len(body)
        and (row.after_blank or _heads_numbers(row, body))
    )


def _header_of_one_column(rows: Sequence[Row], path: PathLike) -> int:
    first = next((i for i, row in enumerate(rows) if not row.cells[0].startswith("# ")), 0)
    if first and _is_names(rows[first]) and _heads_numbers(rows[first], rows[first + 1 :]):
        return first
    gaps = [index for index, row in enumerate(rows) if index and row.after_blank]
    if len(gaps) != 1 or not _is_names(rows[gaps[0]]) or not all(map(_is_names, rows[: gaps[0]])):
        return 0
    if _heads_numbers(rows[gaps[0]], rows[gaps[0] + 1 :]):
        return gaps[0]
    if gaps[0] == 1:
        raise _unclear_title(rows[0], rows[1], path)
    return 0


def _unclear_title(first: Row, other: Row, path: PathLike) -> FormatError:
    return FormatError(
        f"{place(path, first.line)}: {quote(first.cells[0])} may be the name of the only column, "
        f"or a title above line {other.line}. Give skip={first.line - 1} or skip={other.line - 1}."
    )


def _refuse_data_as_header(header: Row, body: Sequence[Row], path: PathLike) -> None:
    numbers = {i: cell for i, cell in enumerate(header.cells) if numerals.is_number(cell)}
    if not numbers or _heads_numbers(header, body):
        return
    names = list(numbers.values())
    below = {cell for row in body[:1] for i, cell in enumerate(row.cells) if i in numbers}
    are_years = _YEARS.issuperset(names) and _YEARS.isdisjoint(below)
    are_positions = len(names) > 2 and names == list(map(str, range(len(names))))
    if not (are_years or are_positions):
        raise FormatError(
            f"{place(path, header.line, min(numbers) + 1)}: {quote(names[0])} looks like a value, "
            "not a name. If the file has no header, name its columns with columns=[...]. If this "
            f"line is the header, give skip={header.line - 1}."
        )


def _has_unnamed_index(row: Row) -> bool:
    """Whether only the first name is blank, as pandas and R write an index column."""
    return not row.cells[0] and all(row.cells[1:])


def _is_names(row: Row) -> bool:
    return not any(map(numerals.is_number, row.cells))


def _heads_numbers(row: Row, body: Sequence[Row]) -> bool:
    """Whether the row has a word above a column of numbers."""
    for index, name in enumerate(row.cells):
        if name and not numerals.is_number(name):
            below = [r.cells[index] for r in body[:10] if index < len(r.cells) and r.cells[index]]
            if 2 * sum(map(numerals.is_number, below)) > len(below):
                return True
    return False
