"""Where the dashboard is shown."""

from __future__ import annotations

import sys

from singe.train.display.base import encoding_of, printable
from singe.train.display.dashboard.lines import Line, Symbols, plain_text, symbols_for


class Screen:
    """Append-only output, such as a pipe. Subclasses can redraw in place."""

    is_live = False
    seconds_between_draws = 0.1

    def __init__(self) -> None:
        self.symbols: Symbols = symbols_for(encoding_of(sys.stdout))

    def size(self) -> tuple[int, int]:
        """The columns and rows that a frame may fill."""
        return 79, 20

    def draw(self, frame: list[Line]) -> None:
        """Replace the last frame."""

    def say(self, line: str) -> None:
        print(printable(line, self.symbols.encoding), flush=True)

    def close(self, frame: list[Line]) -> None:
        """Replace the last frame with the final one, which stays on the screen."""
        if frame:
            print(plain_text(frame), flush=True)
