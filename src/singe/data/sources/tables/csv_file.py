"""A dataset over a file of delimited text."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from singe.config import advice
from singe.core.callsite import warn
from singe.core.errors import ArgumentError, ArgumentTypeError, FormatError
from singe.core.files import PathLike
from singe.data.dataset import BaseDataset, position
from singe.data.sources.tables import rows, text
from singe.data.sources.tables.columns import Column, Value, decimal_mark
from singe.data.sources.tables.numerals import MARKS
from singe.data.sources.tables.sheet import AUTO, Sheet
from singe.tensor import checks

_MAX_WARNINGS = 5
_MAX_SHOWN = 10


class CSV(BaseDataset):
    """Items are dicts from column name to an int, a float, a str or None.

    `columns` names those of a file with no header. `types` maps names to `int`, `float` or `str`,
    and `missing` lists the cells that mean None. The rest is detected unless it is given:
    `delimiter`, `decimal` ("." or ","), `encoding`, and `skip`, the number of lines above the
    table. Pass `.types` and `.decimal` on to read another file in the same way.

    `delimiter="whitespace"` separates cells by any run of blanks. `quote` is the character that
    encloses a cell, or None if quotes are plain characters. "auto" is the double quote, with a
    warning if stray ones seem to have merged rows.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] | None = None,
        types: Mapping[str, type] | None = None,
        missing: Iterable[str] = ("",),
        delimiter: str | None = None,
        quote: str | None = AUTO,
        decimal: str | None = None,
        encoding: str | None = None,
        skip: int | None = None,
    ) -> None:
        names = None if columns is None else checked_names(columns)
        kinds = _checked_types({} if types is None else types)
        gaps = frozenset(_strings("missing", missing))
        check_marks(delimiter, quote, decimal)
        skip = None if skip is None else checks.integer("CSV", "skip", skip, least=0)

        sheet = Sheet(text.read(path, encoding), path, names, delimiter, quote, skip)
        cells, lines = sheet.table.columns, sheet.table.lines
        _require_columns(kinds, list(cells), path)
        table = [Column(name, cells[name], lines, path, kinds.get(name), gaps) for name in cells]

        self.decimal = decimal or decimal_mark(table, sheet.dialect.delimiter)
        self.types: dict[str, type] = {}
        self._values: dict[str, list[Value]] = {}
        self._path, self._lines = path, lines
        mark = self.decimal or "."
        for column in table:
            self.types[column.name], self._values[column.name] = column.convert(mark)

        messages: Iterable[str | None] = (column.warning(mark) for column in table)
        if sheet.dialect.may_be_aligned and not kinds:
            messages = [
                f"{path} is read as one column, but its lines look like cells with blanks between "
                "them. Give delimiter='whitespace', or keep the one column by naming it in types=."
            ]
        numeric = {name for name, kind in self.types.items() if kind is not str}
        messages = itertools.chain([sheet.stray_quotes(numeric, gaps)], messages)
        for warning in itertools.islice(filter(None, messages), _MAX_WARNINGS):
            warn(warning)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = position(self, index)
        return {name: values[index] for name, values in self._values.items()}

    def _origin(self, index: int) -> str:
        return text.place(self._path, self._lines[index])


def _strings(role: str, values: Iterable[str]) -> list[str]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else None
    if listed is None or not all(isinstance(value, str) for value in listed):
        raise ArgumentTypeError(f"CSV: {role} must be a list of strings, got {values!r}.")
    return listed


def checked_names(columns: Sequence[str]) -> list[str]:
    if isinstance(columns, set | frozenset):
        raise ArgumentTypeError("CSV: columns must be a list, since a set has no order.")
    names = _strings("columns", columns)
    if not names or "" in names or len(set(names)) < len(names):
        raise ArgumentError(f"CSV: columns must give each column a name of its own, got {names}.")
    return names


def _checked_types(types: Mapping[str, type]) -> Mapping[str, type]:
    if not isinstance(types, Mapping):
        raise ArgumentTypeError(f"CSV: types must be a dict such as {{'id': str}}, got {types!r}.")
    for name, kind in types.items():
        if not any(kind is known for known in (int, float, str)):
            raise ArgumentError(f"CSV: types[{name!r}] must be int, float or str, got {kind!r}.")
    return types


def check_marks(delimiter: str | None, quote: str | None, decimal: str | None) -> None:
    quote = '"' if quote == AUTO else quote
    if quote is not None and not (isinstance(quote, str) and len(quote) == 1 and quote.strip()):
        raise ArgumentError(f"CSV: quote must be one visible character or None, got {quote!r}.")
    if delimiter not in (None, rows.WHITESPACE) and not (
        isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in (quote, *"\r\n")
    ):
        raise ArgumentError(
            "CSV: delimiter must be 'whitespace' or one character, and no quote or line end, got "
            f"{delimiter!r}."
        )
    if decimal not in (None, *MARKS):
        raise ArgumentError(f"CSV: decimal must be '.' or ',', got {decimal!r}.")


def _require_columns(wanted: Iterable[str], names: list[str], path: PathLike) -> None:
    known = set(names)
    for name in wanted:
        if name not in known:
            fix = column_advice(name, names)
            raise FormatError(f"{path} has no column {name!r}, which types= names. {fix}")


def column_advice(wrong: str, names: Sequence[str]) -> str:
    """The name that was probably meant, or else the first few."""
    if nearest := advice.nearest(wrong, names):
        return f"Did you mean {text.quote(nearest)}?"
    header = ", ".join(map(text.quote, names[:_MAX_SHOWN]))
    return f"Its header has {header}{' and more' if names[_MAX_SHOWN:] else ''}."
