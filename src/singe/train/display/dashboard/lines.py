"""Lines of styled text, with the symbols and colours that they use.

rich's tables and panels take several milliseconds of the training thread's time to lay out a
screen. These plain lists are much faster.
"""

from __future__ import annotations

import dataclasses
import functools
import re

from rich.cells import cell_len, set_cell_size

from singe.train.display.base import printable

Line = list[tuple[str, str]]
"""Pieces of text, each with a rich style or ""."""

# Mid tones, which can be read on both dark and light backgrounds.
TRAIN = "color(208)"
VALID = "color(38)"
GOOD = "color(71)"
WARNING = "color(178)"
BAD = "color(167)"
FAINT = "color(244)"
TRACK = "color(240)"
BOLD = "bold"
_SERIES = (TRAIN, VALID, GOOD, "color(170)", WARNING, BAD)
# A shortcut for measuring width, since rich looks up each braille character separately.
_ONE_CELL_EACH = re.compile(r"[ -~\u2500-\u257f\u2800-\u28ff●·]*")


@dataclasses.dataclass(frozen=True)
class Symbols:
    encoding: str = "utf-8"
    has_braille: bool = True
    marks: str = "•●◆■▲"
    """A marker per series. The first series uses its marker only when braille is unavailable."""
    spinner: str = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
    box: str = "╭╮╰╯"
    star: str = "★"
    full: str = "━"
    half: str = "╸"
    empty: str = "─"
    x_axis: str = "─"
    y_axis: str = "│"
    x_tick: str = "┬"
    y_tick: str = "┤"
    corner: str = "└"
    dot: str = "·"
    ellipsis: str = "…"

    def text(self, text: str) -> str:
        """Escape the unprintable characters in user-supplied text."""
        return printable(text, self.encoding)

    def mark(self, series: int) -> str:
        return self.marks[series % len(self.marks)]

    def shortened(self, text: str, width: int) -> str:
        """Escape user-supplied text and shorten it to at most `width` cells."""
        if cell_len(text := self.text(text)) <= width:
            return text
        return set_cell_size(text, max(width - len(self.ellipsis), 0)) + self.ellipsis

    def in_colour(self, has_colour: bool) -> Symbols:
        """With colour, both parts of a bar use the same symbol, so its thickness is even."""
        empty = self.full if has_colour and self.has_braille else self.empty
        return dataclasses.replace(self, empty=empty)


@functools.cache
def symbols_for(encoding: str) -> Symbols:
    if printable("⣿━╸┤…╭★", encoding) == "⣿━╸┤…╭★":
        return Symbols(encoding)
    return Symbols(
        encoding,
        has_braille=False,
        marks=".o*x#",
        spinner="|/-\\",
        box="++++",
        star="*",
        full="#",
        half="-",
        empty="-",
        x_axis="-",
        y_axis="|",
        x_tick="+",
        y_tick="+",
        corner="+",
        dot="|",
        ellipsis="...",
    )


def colour(series: int) -> str:
    return _SERIES[series % len(_SERIES)]


def length(line: Line) -> int:
    return sum(_cells(text) for text, _ in line)


def _cells(text: str) -> int:
    return len(text) if _ONE_CELL_EACH.fullmatch(text) else cell_len(text)


def fit(line: Line, width: int) -> Line:
    """Cut or padded to exactly `width` cells."""
    fitted: Line = []
    for text, style in line:
        size = _cells(text)
        if size > width:
            return [*fitted, (set_cell_size(text, max(width, 0)), style)]
        fitted.append((text, style))
        width -= size
    return [*fitted, (" " * width, "")]


def trimmed(line: Line) -> Line:
    """Remove trailing blanks, which would wrap if the terminal were made narrower."""
    end = len(line)
    while end and not line[end - 1][0].strip():
        end -= 1
    return [*line[: end - 1], (line[end - 1][0].rstrip(), line[end - 1][1])] if end else []


def plain_text(frame: list[Line]) -> str:
    return "\n".join("".join(text for text, _ in trimmed(line)) for line in frame)


def boxed(title: Line, note: Line, body: list[Line], width: int, symbols: Symbols) -> list[Line]:
    """`body` in a frame `width` cells wide. Its top edge holds `title`, and `note` if it fits."""
    top_left, top_right, bottom_left, bottom_right = list(symbols.box)
    rule, side, space = symbols.x_axis, (symbols.y_axis, TRACK), (" ", "")
    left = [(top_left + rule, TRACK), space, *title, space]
    right = [space, *note, space, (rule + top_right, TRACK)]
    if not note or length(left) + length(right) > width:
        right = [(top_right, TRACK)]
    top = fit([*left, (rule * (width - length(left) - length(right)), TRACK), *right], width)
    rows = [[side, space, *fit(line, width - 4), space, side] for line in body]
    return [top, *rows, [(bottom_left + rule * (width - 2) + bottom_right, TRACK)]]


def spread(left: Line, right: Line, width: int) -> Line:
    """Align `left` and `right` to the two ends. `right` is dropped if both don't fit."""
    gap = width - length(left) - length(right)
    return [*left, (" " * gap, ""), *right] if gap > 0 else left


def beside(blocks: list[list[Line]], gap: int) -> list[Line]:
    """Join blocks side by side. They have equal heights, and each is rectangular."""
    space = (" " * gap, "")
    return [[p for line in row for p in (space, *line)][1:] for row in zip(*blocks, strict=True)]
