"""Telling a training table's columns of numbers, of times and of categories apart."""

from __future__ import annotations

import collections
import re
from typing import Any

from singe.cli.messages import print_note
from singe.cli.tables.description import Kind
from singe.cli.tables.table import Table, is_gap, is_time
from singe.core.errors import FormatError
from singe.data.sources.tables import columns, numerals
from singe.data.sources.tables.text import quote

FEW = 20
_FRACTION = re.compile(r"[.,]")
_LIKE_A_DATE = re.compile(
    r"\s*(\d{4}([-./])\d\d?\2\d\d?|\d\d?([-./])\d\d?\3\d{2,4}"
    r"|\d\d?([- ])[A-Za-z]{3}\4\d{2,4})(?![-.]?\d)"
)


def are_few(counts: collections.Counter[Any]) -> bool:
    """Whether a column repeats a few values, as categories do."""
    return len(counts) <= FEW and 2 * len(counts) <= counts.total()


def infer(table: Table, name: str, may_refuse: bool = True) -> Kind:
    """A column that is nearly one of numbers or times gets a warning, or an error."""
    counts = table.values(name)
    for gap in list(filter(is_gap, counts)):
        del counts[gap]
    words = table.words(name)
    is_strict = may_refuse and not are_few(counts)
    if 2 * sum(counts[word] for word in words) >= counts.total():
        if is_strict and columns.share_a_unit(counts):
            raise FormatError(
                f"{table.place(name, words[0])}: {quote(words[0])} is not a plain number. Remove "
                "the units, or give the column to --categorical or --ignore."
            )
        return _time_or_category(table, name, counts)
    code = next(filter(numerals.is_code, counts), None)
    if code is not None and (are_few(counts) or not any(map(_FRACTION.search, counts))):
        if is_strict:
            print_note(
                f"warning: {table.place(name, code)}: {quote(code)} has a leading zero, so the "
                "column is read as categories. If it holds amounts, give it to --numeric."
            )
        return "category"
    if not words:
        return "number"
    fault = f"{table.place(name, words[0])}: {quote(words[0])} is not a number like the rest"
    if is_strict:
        raise FormatError(
            f"{fault}. Correct it, give it to --missing if it stands for no value, or give the "
            "column to --categorical or --ignore."
        )
    print_note(
        f"warning: {fault}, so the column is read as categories. If it stands for no value, give "
        "it to --missing."
    )
    return "category"


def _time_or_category(table: Table, name: str, counts: collections.Counter[str]) -> Kind:
    if 2 * sum(n for cell, n in counts.items() if _LIKE_A_DATE.match(cell)) <= counts.total():
        return "category"
    if (other := next((cell for cell in counts if not is_time(cell)), None)) is None:
        return "time"
    print_note(
        f"warning: {table.place(name, other)}: {quote(other)} is not a date such as 2024-12-31, so "
        "the column is read as categories, and the order of its dates is lost."
    )
    return "category"
