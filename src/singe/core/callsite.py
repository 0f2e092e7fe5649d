"""Finding the line of the user's program that led to a call."""

import os
import sys
import warnings
from pathlib import Path
from types import FrameType

from singe.core.errors import SingeWarning

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def is_internal(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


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
