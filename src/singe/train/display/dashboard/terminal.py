"""Redraws the dashboard in a terminal.

The frame is drawn below the cursor, and the cursor then returns to the end of the program's own
output. So partial lines, prompts and resizing need no special handling, and the terminal is back in
its normal mode after every write, even if the process is killed. rich's `Live` instead keeps the
cursor hidden below its frame, and renders the frame again for every `print`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from rich.color import Color, ColorSystem
from rich.console import COLOR_SYSTEMS, Console

from singe.train.display.base import printable
from singe.train.display.dashboard.lines import BOLD, Line, trimmed
from singe.train.display.dashboard.screen import Screen

_SAVE, _RESTORE = "\x1b7", "\x1b8"
_DOWN = "\x1bD"  # scrolls like a newline, but keeps the column
_ERASE_LINE, _ERASE_BELOW, _RESET = "\x1b[K", "\x1b[J", "\x1b[0m"
_HIDE, _SHOW = "\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h"  # the cursor, and wrapping
_REPAINTS_BETWEEN_DRAWS = 8  # so that a print on every batch stays cheap
_MOST_COLUMNS, _MOST_ROWS = 240, 56

_in_use = threading.Lock()
_writing = threading.RLock()
if sys.platform != "win32":
    # Otherwise a loader's worker forked in the middle of a redraw would inherit a locked stream.
    os.register_at_fork(
        before=_writing.acquire, after_in_parent=_writing.release, after_in_child=_writing.release
    )


def is_free() -> bool:
    """Whether standard output can move its cursor, and no other run is drawing there."""
    if _in_use.locked() or not _is_terminal(sys.stdout):
        return False
    return os.environ.get("TERM") not in ("dumb", "unknown") and not Console().legacy_windows


class Terminal(Screen):
    is_live = True

    def __init__(self) -> None:
        super().__init__()
        self._stream = sys.stdout
        self._write = sys.stdout.write
        console = Console(file=sys.stdout, force_jupyter=False)
        self._colours = None if console.no_color else COLOR_SYSTEMS.get(console.color_system or "")
        self.symbols = self.symbols.in_colour(self._colours is not None)
        self._undo = contextlib.ExitStack()
        self._process = os.getpid()
        self._is_open = self._is_shown = self._is_mid_line = False
        self._picture = ""
        self._repaints_left = 0

    def size(self) -> tuple[int, int]:
        try:
            columns, rows = os.get_terminal_size(self._stream.fileno())
        except (OSError, ValueError, AttributeError):
            columns = rows = 0
        if not columns or not rows:
            columns, rows = shutil.get_terminal_size()
        # The last lines that the program printed stay in view.
        return min(columns - 1, _MOST_COLUMNS), min(rows - max(rows // 6, 1), _MOST_ROWS)

    def draw(self, frame: list[Line]) -> None:
        rows = "".join(f"\r\n{self._styled(line)}{_ERASE_LINE}" for line in frame)
        room = f"{_DOWN * len(frame)}\x1b[{len(frame)}A" if frame else ""
        with _writing:
            if not self._is_open and not self._open():
                return
            self._picture = f"{_HIDE}{room}{_SAVE}{rows}{_ERASE_BELOW}{_RESTORE}{_SHOW}"
            self._repaints_left = _REPAINTS_BETWEEN_DRAWS
            self._paint()

    def say(self, line: str) -> None:
        self._stream.write(f"{self._new_line()}{printable(line, self.symbols.encoding)}\n")
        self._stream.flush()

    def close(self, frame: list[Line]) -> None:
        with _writing:
            self._undo.close()
            was_shown, self._is_open, self._is_shown = self._is_shown, False, False
            text = "".join(f"{self._styled(line)}\n" for line in frame)
            self._send((_ERASE_BELOW if was_shown else "") + (text and self._new_line() + text))

    def _open(self) -> bool:
        if not _in_use.acquire(blocking=False):
            return False
        self._is_open = True
        self._undo.callback(_in_use.release)
        for stream in (self._stream, sys.stderr):
            if _is_terminal(stream):
                self._intercept(stream)
        return True

    def _intercept(self, stream: Any) -> None:
        """Patch `write` on the stream object, since logging handlers hold a reference to it."""
        if not hasattr(stream, "__dict__"):
            return
        if "write" in vars(stream):
            self._undo.callback(setattr, stream, "write", stream.write)
        else:
            self._undo.callback(vars(stream).pop, "write", None)
        stream.write = functools.partial(self._write_above, stream, stream.write)

    def _write_above(self, stream: TextIO, write: Callable[[str], int], text: str) -> int:
        if not text:
            return write(text)
        if os.getpid() != self._process:  # a forked child's copy of the frame is out of date
            self._is_shown, self._repaints_left = True, 0
        with _writing:
            if self._is_shown:
                self._is_shown = False
                self._send(_ERASE_BELOW)
            count = write(text)
            stream.flush()
            self._is_mid_line = not text.endswith("\n")
            if self._is_open and self._repaints_left and not self._is_mid_line:
                self._repaints_left -= 1
                self._paint()
        return count

    def _new_line(self) -> str:
        """Ends the program's own partial line, or wipes an echoed ^C."""
        return "\n" if self._is_mid_line else f"\r{_ERASE_LINE}" if self._picture else ""

    def _paint(self) -> None:
        self._is_shown = True
        # A newline from another process or the keyboard moves the cursor into the old frame.
        self._send(self._picture if self._is_mid_line else _ERASE_LINE + self._picture)

    def _send(self, text: str) -> None:
        self._write(text)
        self._stream.flush()

    def _styled(self, line: Line) -> str:
        return "".join(
            f"{code}{text}{_RESET}" if (code := _code(style, self._colours)) else text
            for text, style in trimmed(line)
        )


@functools.cache
def _code(style: str, colours: ColorSystem | None) -> str:
    codes = ["1"] if style.startswith(BOLD) else []
    if (colour := style.removeprefix(BOLD).strip()) and colours is not None:
        codes += Color.parse(colour).downgrade(colours).get_ansi_codes()
    return f"\x1b[{';'.join(codes)}m" if codes else ""


def _is_terminal(stream: Any) -> bool:
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):  # no stream, or a closed one
        return False
