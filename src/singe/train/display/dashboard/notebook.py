"""Redraws the dashboard in a single output of a notebook cell."""

from __future__ import annotations

import functools
import html
import importlib
import re
import sys
from typing import Any

from rich.cells import cell_len
from rich.style import Style

from singe.train.display.dashboard.lines import Line, Symbols, plain_text, trimmed
from singe.train.display.dashboard.screen import Screen

_PAGE = (
    "<pre style=\"font-family:Menlo,'DejaVu Sans Mono',Consolas,monospace;line-height:1.15;"
    'white-space:pre;overflow-x:auto">{}</pre>'
)
# Browsers may draw braille in a fallback font with another width, so we set the width.
_REPEATED_SYMBOL = re.compile(r"([\u2500-\u28ff])\1*")
_CELLS = '<span style="display:inline-block;width:{}ch">{}</span>'


def is_running() -> bool:
    """Whether this process is a notebook kernel, as opposed to plain Python or IPython's shell."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Notebook(Screen):
    is_live = True
    seconds_between_draws = 0.5

    def __init__(self) -> None:
        super().__init__()
        self.symbols = Symbols()
        self._handle: Any = None

    def size(self) -> tuple[int, int]:
        return 100, 24

    def draw(self, frame: list[Line]) -> None:
        page = _PAGE.format("\n".join(map(_html, frame))) if frame else ""
        bundle = {"text/html": page, "text/plain": plain_text(frame)}
        if self._handle is None:
            display = importlib.import_module("IPython.display").display
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def close(self, frame: list[Line]) -> None:
        if frame or self._handle is not None:
            self.draw(frame)


def _html(line: Line) -> str:
    spans = []
    for text, style in trimmed(line):
        cells = _REPEATED_SYMBOL.sub(
            lambda m: _CELLS.format(cell_len(m[0]), m[0]), html.escape(text)
        )
        spans.append(f'<span style="{_css(style)}">{cells}</span>' if style else cells)
    return "".join(spans)


@functools.cache
def _css(style: str) -> str:
    return Style.parse(style).get_html_style()
