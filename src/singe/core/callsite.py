"""Finding the line of the user's program that led to a call."""

import functools
import opcode
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import ParamSpec, TypeVar

from singe.core.errors import SingeWarning

P = ParamSpec("P")
R = TypeVar("R")

PACKAGE = str(Path(__file__).parents[1]) + os.sep
_POP_TOP = opcode.opmap["POP_TOP"]
_CACHE = opcode.opmap["CACHE"]


def is_internal(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PACKAGE)


def _user_frame() -> tuple[FrameType, int]:
    """The nearest frame outside singe, and its depth counted from our caller as 1."""
    frame, depth = sys._getframe(1), 1
    while is_internal(frame) and frame.f_back is not None:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> str:
    """`file:line` of the nearest caller outside singe."""
    frame, _ = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    """Give a warning that points at the user's line."""
    warnings.warn(message, SingeWarning, stacklevel=_user_frame()[1])


def returns_new_value(advice: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function that returns a new value, to warn when a caller discards it."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            result = function(*args, **kwargs)
            if _discards_result(sys._getframe(1)):
                warn(f"{function.__name__} changes nothing in place. Keep its result: {advice}")
            return result

        return checked

    return decorate


def _discards_result(caller: FrameType) -> bool:
    """Whether the instruction after the running call drops its value."""
    code, position = caller.f_code.co_code, caller.f_lasti + 2
    while position < len(code) and code[position] == _CACHE:
        position += 2
    return position < len(code) and code[position] == _POP_TOP
