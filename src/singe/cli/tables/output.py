"""Writing predictions as CSV that is safe to open in a spreadsheet and to show in a terminal."""

from __future__ import annotations

import io
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from singe.core.errors import FileError
from singe.core.files import make_parents, replacing
from singe.train.display.base import printable

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
# Apostrophes are passed over, so that the labels =a and '=a stay different. The last four signs
# are the full-width forms of the first four.
_FORMULA = re.compile("'*([\t\r]|\\s*[-=+@\uff0d\uff1d\uff0b\uff20])")
# All but tab and line feed, and the marks that reorder text. Half a surrogate pair has no UTF-8.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# A spreadsheet may split at semicolons or tabs, and readers drop the spaces around a bare cell.
_NEEDS_QUOTES = re.compile(r'[",;\t\n]|^\s|\s$')


def cell(text: str) -> str:
    """A user's text as a cell. An apostrophe keeps a spreadsheet from running it as a formula."""
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = f"'{text}"
    text = _CONTROL.sub(lambda code: printable(code[0]), text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def check_destination(out: Path, inputs: Mapping[Path, str]) -> None:
    """Refuse to replace one of the `inputs`, which are given with their descriptions."""
    if not out.exists():
        return
    if not out.is_file():
        raise FileError(f"{out} is not a file. Give --out a file's name, or leave it out.")
    for path, role in inputs.items():
        if path.exists() and out.samefile(path):
            raise FileError(f"{out} is {role}, and would be lost. Give --out another name.")


def write(rows: Iterable[Iterable[str]], out: Path | None) -> None:
    """Write rows of ready cells to a file, whole or not at all, or else to standard output."""
    lines = (",".join(row) + "\n" for row in rows)
    if out is not None:
        make_parents(out)
        with replacing(out.resolve() if out.is_symlink() else out) as file:
            file.writelines(map(str.encode, lines))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A redirected output gets the same bytes as a file, whatever the locale.
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace", newline="\n")
    for line in lines:
        print(line, end="")
