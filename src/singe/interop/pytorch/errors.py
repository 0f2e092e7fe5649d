"""The errors of imported code, and the line that they point to."""

import os
import sys
from pathlib import Path

import torch

from singe.core.callsite import PACKAGE
from singe.core.errors import SingeError

_LIBRARIES = (PACKAGE, str(Path(torch.__file__).parent) + os.sep)


class UnsupportedError(SingeError, NotImplementedError):
    """PyTorch code does something that singe has no equivalent for."""


def models_line() -> str:
    """`file:line` of the nearest caller outside singe and PyTorch."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
