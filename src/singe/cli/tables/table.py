"""A CSV or JSON Lines file as columns of cells, which are read as numbers or as text on request."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from singe.cli.messages import print_note
from singe.cli.tables import options
from singe.cli.tables.description import Kind
from singe.core.backend import Array
from singe.core.errors import ArgumentError, FormatError
from singe.data.sources.tables import columns, csv_file, json_lines, numerals, text
from singe.data.sources.tables.raw_table import tidy_name
from singe.data.sources.tables.sheet import Sheet
from singe.tabular.cells import time_of

_JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_JSON_START = re.compile(r'\s*\{\s*["}]')
_RESAVED_INDEX = re.compile(r"Unnamed: 0(\.\d+)?")
_BOOLEANS = ("true", "false")
_CSV_ONLY = ("columns", "delimiter", "quote", "skip")


class Table:
    """`expected` are names that the header should have. With `keep_blank`, blank rows are rows."""

    def __init__(
        self,
        path: str,
        reading: options.Reading,
        expected: Collection[str] = (),
        keep_blank: bool = False,
    ) -> None:
        self.path, self.decimal = path, reading.decimal
        self.missing = frozenset(reading.missing or ())
        self.cells: dict[str, Sequence[str]]
        self.lines: Sequence[int]
        self.delimiter: str | None = None
        """None for JSON Lines."""
        self._sheet: Sheet | None = None
        self._not_numbers: dict[str, list[str]] = {}
        with options.advice_as_flags():
            content = text.read(path, reading.encoding)
            if _JSON_NAME.search(path) or _JSON_START.match(content):
                self._read_json(content, reading)
            else:
                self._read_csv(content, reading, expected, keep_blank)

    def _read_json(self, content: str, reading: options.Reading) -> None:
        for name in _CSV_ONLY:
            if getattr(reading, name) is not None:
                raise ArgumentError(f"--{name} does not apply to {self.path}, which is JSON Lines.")
        by_key, self.lines = json_lines.as_cells(content, self.path)
        self.cells, self.decimal = {}, self.decimal or "."
        for key, cells in by_key.items():
            if self.cells.setdefault(tidy_name(key), cells) is not cells:
                raise FormatError(f"{self.path} spells the key {text.quote(key)} in two ways.")

    def _read_csv(
        self, content: str, reading: options.Reading, expected: Collection[str], keep_blank: bool
    ) -> None:
        names = None if reading.columns is None else list(map(tidy_name, reading.columns))
        layout = reading.separator, reading.quote_mark, reading.skip
        sheet = Sheet(content, self.path, names, *layout, expected=expected, keep_blank=keep_blank)
        self._sheet, self.delimiter = sheet, sheet.dialect.delimiter
        self.cells, self.lines = dict(sheet.table.columns), sheet.table.lines
        if sheet.table.total is not None:
            print_note(f"{text.place(self.path, sheet.table.total)} has totals, and is left out.")

    def __len__(self) -> int:
        return len(self.lines)

    def may_label_rows(self, name: str) -> bool:
        """Whether pandas or R would have written their row labels under this header."""
        if self._sheet and self._sheet.table.starts_unnamed and name == next(iter(self.cells)):
            return True
        return _RESAVED_INDEX.fullmatch(name) is not None

    def place(self, name: str, cell: str) -> str:
        """Where the cell first occurs in a column."""
        return text.place(self.path, self.lines[self.cells[name].index(cell)], name)

    def advice(self, wrong: str) -> str:
        """Advice on a name that the table lacks."""
        names = list(self.cells)
        if len(names) == 1 and wrong in names[0]:
            return f"It is read as one column, {text.quote(names[0])}. Give --delimiter."
        return csv_file.column_advice(wrong, names)

    def keep_rows(self, wanted: Sequence[bool]) -> None:
        indices = np.flatnonzero(wanted).tolist()
        self._not_numbers.clear()
        self.lines = [self.lines[index] for index in indices]
        self.cells = {name: [cells[i] for i in indices] for name, cells in self.cells.items()}

    def values(self, name: str) -> collections.Counter[str]:
        """How often each cell of a column occurs, but for those that are blank or missing."""
        counts = collections.Counter(self.cells[name])
        for cell in [cell for cell in counts if not cell.strip() or cell in self.missing]:
            del counts[cell]
        return counts

    def words(self, name: str) -> list[str]:
        """The different cells of a column that are neither finite numbers nor gaps."""
        return [cell for cell in self._others(name) if not is_gap(cell)]

    def _others(self, name: str) -> list[str]:
        if name not in self._not_numbers:
            self._not_numbers[name] = [x for x in self.values(name) if not numerals.is_number(x)]
        return self._not_numbers[name]

    def read(
        self, kinds: Mapping[str, Kind], usual_mark: str | None = None
    ) -> dict[str, Array | list[str | None]]:
        """Columns as the model takes them. `usual_mark` applies if no number shows its mark."""
        numeric = (name for name, kind in kinds.items() if kind == "number")
        numbers = self._numbers(numeric, usual_mark)
        readers = {"time": self._times, "category": self._categories}
        return {
            name: numbers[name] if kind == "number" else readers[kind](name)
            for name, kind in kinds.items()
        }

    def _categories(self, name: str) -> list[str | None]:
        """A value must match itself in a file that another program has saved."""
        tidy = {cell: tidy_name(cell) for cell in self.values(name)}
        known = {cell: x.lower() if x.lower() in _BOOLEANS else x for cell, x in tidy.items()}
        return list(map(known.get, self.cells[name]))

    def _times(self, name: str) -> list[str | None]:
        times = {cell: _as_iso(cell) for cell in self.values(name) if not is_gap(cell)}
        if stray := next((cell for cell in times if not is_time(cell)), None):
            raise self._stray(name, stray, "a date such as 2024-12-31")
        return list(map(times.get, self.cells[name]))

    def _numbers(self, names: Iterable[str], usual_mark: str | None) -> dict[str, Array]:
        """float64 columns, with NaN where a value is missing. They settle the decimal mark."""
        typed = [self._numeric(name) for name in names]
        with options.advice_as_flags():
            self.decimal = self.decimal or columns.decimal_mark(
                typed, self.delimiter or "", usual_mark
            )
            found = {c.name: np.array(c.convert(self.decimal or ".")[1], np.float64) for c in typed}
        if self._sheet is not None and (merged := self._sheet.stray_quotes(found, self.missing)):
            options.warn(merged)
        return found

    def _numeric(self, name: str) -> columns.Column:
        if words := self.words(name):
            raise self._stray(name, words[0], "a finite number")
        gaps = self.missing.union(self._others(name))
        return columns.Column(name, self.cells[name], self.lines, self.path, float, gaps)

    def _stray(self, name: str, cell: str, expected: str) -> FormatError:
        return FormatError(
            f"{self.place(name, cell)}: {text.quote(cell)} is not {expected}. Correct it, or give "
            "it to --missing if it stands for no value."
        )


def is_gap(cell: str) -> bool:
    """Whether the cell stands for no value in a column of numbers or times."""
    return columns.is_gap(cell) or cell.strip().lower().lstrip("+-") == "nan"


def is_time(cell: str) -> bool:
    return time_of(_as_iso(cell)) is not None


def _as_iso(cell: str) -> str:
    return cell.strip().replace("/", "-", 2)
