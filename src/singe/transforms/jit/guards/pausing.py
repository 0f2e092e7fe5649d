"""Suspending the trace hook while singe runs only its own code.

Any hook makes Python about three times slower, and most of a trace is spent in built-in layers,
gradient rules and optimizers.
"""

from __future__ import annotations

import ctypes
import types
from collections.abc import Callable
from typing import Any

from singe.core import tree
from singe.transforms.jit.guards.kinds import (
    CodeKind,
    Kind,
    is_native,
    is_ours,
    kind_of,
    kind_of_code,
)

# Unlike `sys.settrace`, these don't make Python 3.12 and later instrument all code again.
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_Switch = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_suspend = _Switch(("PyThreadState_EnterTracing", ctypes.pythonapi))
_resume = _Switch(("PyThreadState_LeaveTracing", ctypes.pythonapi))


class Pauser:
    def __init__(self) -> None:
        self._is_paused = False

    def __call__(self, function: Callable[[], Any], uses: Any) -> Any:
        if self._is_paused:
            return function()
        state, self._is_paused = _thread_state(), True
        _suspend(state)
        try:
            if _is_all_ours(uses):
                return function()
        finally:
            _resume(state)
            self._is_paused = False
        return function()


def _is_all_ours(value: Any) -> bool:
    """Whether no user code can be reached from this value."""
    cls = type(value)
    if cls is types.FunctionType:
        is_ours_alone = all(_is_all_ours(cell.cell_contents) for cell in value.__closure__ or ())
        return is_ours_alone and kind_of_code(value.__code__, value.__globals__) is CodeKind.OPAQUE
    if not is_ours(cls) and not is_native(cls):
        return False
    if isinstance(value, tree.Opaque):
        return _is_all_ours(list(vars(value).values()))
    if parts := tree.split(value):
        return _is_all_ours(getattr(cls, "forward", None)) and all(map(_is_all_ours, parts[1]))
    return kind_of(value) in (Kind.VALUE, Kind.INPUT)
