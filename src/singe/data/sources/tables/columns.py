"""Inferring the type of each column, and the decimal mark of the file."""

from __future__ import annotations

import collections
import contextlib
import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from singe.core.errors import FormatError
from singe.core.files import PathLike
from singe.data.sources.tables import numerals
from singe.data.sources.tables.numerals import MARKS
from singe.data.sources.tables.text import place, quote

Value = int | float | str | None

_USUAL_GAPS = frozenset({"-", "--", ".", "?", "#n/a", "<na>", "n/a", "na", "none", "null", "\\n"})
# Such as $5, 5 kg, 5%, and the negatives of accountants, (5) and 5-.
_WITH_UNIT = re.compile(r"([$€£¥] ?|\()?-?[0-9][0-9.,]*+([-)]|\s?[%$€£¥]|\s[^\s0-9]{1,4})?")
_CHOOSE = "Give decimal='.' or decimal=','"


class Column:
    """The cells of one column. Each distinct cell is parsed once."""

    def __init__(
        self,
        name: str,
        cells: Sequence[str],
        lines: Sequence[int],
        path: PathLike,
        kind: type | None,
        missing: Collection[str],
    ) -> None:
        self.name, self._cells, self._lines, self._path = name, cells, lines, path
        self._kind, self._missing = kind, missing
        self._present = [
            cell for cell in dict.fromkeys(cells) if cell.strip() and cell not in missing
        ]

    def place(self, cell: str) -> str:
        return place(self._path, self._lines[self._cells.index(cell)], self.name)

    @functools.cached_property
    def _readings(self) -> dict[str, dict[str, int | float]]:
        """The parsed numbers by cell, for each decimal mark with which every cell parses."""
        if self._kind is str or (self._kind is None and self._is_text):
            return {}
        marked = any("." in cell or "," in cell for cell in self._present)
        point = self._numbers(".")
        both = {".": point, ",": self._numbers(",") if marked else point}
        return {mark: numbers for mark, numbers in both.items() if numbers is not None}

    @functools.cached_property
    def _is_text(self) -> bool:
        """Whether the column is text even if it parses as numbers, as postcodes do."""
        return all(map(numerals.is_word, self._present)) or any(
            map(numerals.is_code, self._present)
        )

    def _numbers(self, mark: str) -> dict[str, int | float] | None:
        numbers = {}
        for cell in self._present:
            if (number := numerals.parse(cell, mark)) is None:
                return None
            numbers[cell] = number
        return numbers

    def evidence(self) -> tuple[str, str] | None:
        """The only decimal mark that fits, and a cell that rules out the other."""
        if len(self._readings) != 1:
            return None
        (mark,) = self._readings
        return mark, self._unreadable(MARKS[mark == "."])[0]

    def ambiguous(self) -> str | None:
        """A cell such as 1,234, if no other in the column shows what its mark means."""
        if len(self._readings) < 2:
            return None
        marked = (cell for mark in ",." for cell in self._present if mark in cell)
        return next(marked, None)

    def _unreadable(self, mark: str) -> list[str]:
        return [cell for cell in self._present if numerals.parse(cell, mark) is None]

    def convert(self, mark: str) -> tuple[type, list[Value]]:
        """The column's type and its values."""
        numbers = self._readings.get(mark)
        if numbers is None and self._kind in (int, float):
            raise self._conversion_error(
                self._unreadable(mark)[0], f"a number with decimal={mark!r}"
            )
        if numbers is None:
            return str, self._texts()
        kind = self._kind or (float if float in map(type, numbers.values()) else int)
        values = {
            cell: number if type(number) is kind else self._cast(cell, number, mark)
            for cell, number in numbers.items()
        }
        return kind, list(map(values.get, self._cells))

    def _texts(self) -> list[Value]:
        """The cells as text. If a value occurs with both composed and separate accents, use NFC."""
        changes: dict[str, Value] = dict.fromkeys(self._missing)
        known = set(self._present)
        for cell in self._present:
            if (composed := unicodedata.normalize("NFC", cell)) != cell and composed in known:
                changes[cell] = composed
        return [changes.get(cell, cell) for cell in self._cells]

    def _cast(self, cell: str, number: float, mark: str) -> float:
        if isinstance(number, int):
            with contextlib.suppress(OverflowError):
                return float(number)
            raise self._conversion_error(cell, "within the range of a float")
        # Beyond 2**53 the float may not be the number that was written.
        if not number.is_integer() or abs(number) >= 2**53:
            raise self._conversion_error(cell, "an int")
        return int(number)

    def _conversion_error(self, cell: str, expected: str) -> FormatError:
        return FormatError(
            f"{self.place(cell)}: {quote(cell)} is not {expected}. Correct it, list it in "
            "missing=, or give the column another type in types=."
        )

    def warning(self, mark: str) -> str | None:
        """A warning, if the column was read as text but was probably meant as numbers."""
        if self._kind is not None or mark in self._readings or self._is_text:
            return None
        others = self._unreadable(mark)
        # Count numbers with either mark: a column with an n/a in it did not help choose the mark.
        numbers = {cell for cell in self._present if numerals.is_number(cell)}
        words = [cell for cell in others if cell not in numbers]
        if (words or len(others) < len(self._present)) and self._are_most(numbers, words):
            others = words or others
            cause, fix = "is not a number like the rest", "Correct it or list it in missing="
        elif share_a_unit(self._present):
            cause, fix = "is not a plain number", "Remove units and brackets"
        else:
            return None
        return (
            f"{self.place(others[0])}: {quote(others[0])} {cause}, so the whole column is read "
            f"as text. {fix}, or say types={{{quote(self.name)}: str}}."
        )

    def _are_most(self, numbers: set[str], words: Sequence[str]) -> bool:
        counts = collections.Counter(self._cells)
        others = sum(counts[word] for word in words if not is_gap(word))
        return sum(counts[number] for number in numbers) > others


def is_gap(cell: str) -> bool:
    """Whether the cell is a usual way to write a missing number."""
    return cell.strip().lower() in _USUAL_GAPS


def share_a_unit(cells: Iterable[str]) -> bool:
    """Whether the cells are numbers, some or all of them with the same unit or brackets."""
    units = set()
    for cell in cells:
        if (match := _WITH_UNIT.fullmatch(cell)) is None:
            return False
        units.add(match.groups())
    return len(units - {(None, None)}) == 1


def decimal_mark(columns: Sequence[Column], delimiter: str, usual: str | None = None) -> str | None:
    """The decimal mark that the numbers imply, or None if they imply none and a point works.

    `usual` is the mark to assume where no number shows one.
    """
    shown: dict[str, str] = {}
    for column in columns:
        if found := column.evidence():
            mark, cell = found
            # Where commas may separate cells, 10.100.200.250 is not taken for a number.
            if mark == "." or "," in cell or delimiter == ";":
                shown.setdefault(mark, f"{column.place(cell)} has {quote(cell)}")
    if len(shown) == 2:
        raise FormatError(
            f"{shown['.']}, but {shown[',']}. {_CHOOSE}; columns written the other way are text."
        )
    mark_shown = next(iter(shown), usual)
    for column in columns:
        if (unclear := column.ambiguous()) is None:
            continue
        # 1.234 is what programs write. Only semicolons, or a decimal comma, put it in doubt.
        if mark_shown is None and delimiter != ";" and "," not in unclear:
            continue
        if mark_shown is None or (mark_shown == delimiter == "," and "," not in unclear):
            point, comma = (numerals.parse(unclear, mark) for mark in MARKS)
            raise FormatError(
                f"{column.place(unclear)}: {quote(unclear)} is {point} if decimals follow a point, "
                f"and {comma} if they follow a comma. {_CHOOSE}."
            )
    return mark_shown
