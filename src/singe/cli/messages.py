"""The command's output. Control codes are escaped, so a user's file cannot affect the terminal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len

from singe.train.display.base import encoding_of, printable

_WIDEST_COLUMN = 80

_is_muted = False


def mute() -> None:
    """Print only errors from now on. Another process of the job prints the rest."""
    global _is_muted
    _is_muted = True


def print_line(*fields: str) -> None:
    """One line on standard output, with tabs between the fields."""
    if not _is_muted:
        print(*map(_escaped, fields), sep="\t")


def print_note(message: str) -> None:
    """One line on standard error, unless this process is muted."""
    if not _is_muted:
        print_error(message)


def print_error(message: str) -> None:
    """One line on standard error."""
    line = " ".join(part.strip() for part in message.split("\n"))
    with contextlib.suppress(OSError):  # there is nowhere left to report it
        print(f"singe: {printable(line, encoding_of(sys.stderr))}", file=sys.stderr, flush=True)


def section(title: str, rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> None:
    """A table under a title, unless it has no rows. `right` lists the columns aligned right."""
    table = [list(map(_escaped, row)) for row in rows]
    if not table:
        return
    widths = [min(max(map(cell_len, cells)), _WIDEST_COLUMN) for cells in zip(*table, strict=True)]
    print_line()
    print_line(title)
    for row in table:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (
            gap + cell if index in right else cell + gap
            for index, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        )
        print(f"  {'  '.join(cells)}".rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, length: int = 200) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _escaped(text: str) -> str:
    return printable(text, encoding_of(sys.stdout))
