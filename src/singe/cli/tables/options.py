"""The flags that say how a table's file is read. They are the arguments of `data.CSV`."""

from __future__ import annotations

import argparse
import contextlib
import re
import warnings
from collections.abc import Iterator

from singe.cli.messages import print_note
from singe.config import Config
from singe.core.errors import ArgumentError, SingeError
from singe.data.sources.tables import csv_file
from singe.data.sources.tables.numerals import MARKS
from singe.data.sources.tables.sheet import AUTO

_FLAGS = {
    "columns=[...]": "--columns NAME,NAME,...",
    "quote=None": "--quote none",
    "in missing=": "with --missing",
    "give the column another type in types=": "train with the column in --categorical",
}
# The first choice passes over quoted text, which may be a cell of the user's.
_ARGUMENT = re.compile(
    r"""(?<![\w=])b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|"""
    + "|".join(map(re.escape, _FLAGS))
    + r"|(?<= )(columns|decimal|delimiter|encoding|quote|skip)=('[^']*'|\d+)?"
)


class Reading(Config):
    """None means that it is detected."""

    missing: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quote: str | None = None
    encoding: str | None = None
    skip: int | None = None

    def __post_init__(self) -> None:
        try:
            csv_file.check_marks(self.separator, self.quote_mark, self.decimal)
            if self.columns is not None:
                csv_file.checked_names(self.columns)
        except ArgumentError as error:
            raise ArgumentError(str(error).removeprefix("CSV: ")) from None
        if self.skip is not None and self.skip < 0:
            raise ArgumentError(f"skip must be at least 0, got {self.skip}.")

    @property
    def separator(self) -> str | None:
        """`delimiter`, in which a tab may be spelled out."""
        return "\t" if self.delimiter in ("tab", r"\t") else self.delimiter

    @property
    def quote_mark(self) -> str | None:
        if self.quote is None:
            return AUTO
        return None if self.quote.lower() == "none" else self.quote


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading a table", "Rarely needed: the rest is detected.")
    add.add_argument(
        "--missing", action="append", metavar="CELL", help="a cell that means no value (repeatable)"
    )
    add.add_argument(
        "--columns",
        type=lambda names: names.split(","),
        metavar="NAME,...",
        help="the columns' names, for a file with no header",
    )
    add.add_argument("--delimiter", metavar="D", help="one character, tab or whitespace")
    add.add_argument("--decimal", choices=MARKS, metavar="MARK", help="a point or a comma")
    add.add_argument("--quote", metavar="Q", help="the character that encloses a cell, or none")
    add.add_argument("--encoding", metavar="NAME", help="such as cp1251")
    add.add_argument("--skip", type=int, metavar="N", help="the number of lines above the header")


@contextlib.contextmanager
def advice_as_flags() -> Iterator[None]:
    """Where the reader's errors and warnings advise an argument, name its flag instead."""
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_args, **_kwargs: warn(str(message))
        try:
            yield
        except SingeError as error:
            raise type(error)(_ARGUMENT.sub(_as_flag, str(error))) from error


def warn(message: str) -> None:
    print_note(f"warning: {_ARGUMENT.sub(_as_flag, message)}")


def _as_flag(found: re.Match[str]) -> str:
    if found[1] is None:
        return _FLAGS.get(found[0], found[0])
    return f"--{found[1]} {found[2] or ''}".rstrip()
