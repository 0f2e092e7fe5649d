"""Catching draws from Python's and NumPy's global generators, which tracing would freeze."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from singe.core.callsite import is_internal
from singe.core.errors import TraceError

R = TypeVar("R")


def without_global_draws(trace: Callable[[], R]) -> R:
    """Run `trace`, and raise if the user's code in it draws from a global generator."""
    before = _states()
    result = trace()
    if _states() != before:
        # Another thread may have drawn, so believe only a line that does it twice.
        line = _first_line_that_draws(trace)
        if line is not None and line == _first_line_that_draws(trace):
            raise TraceError(
                f"jit: {line} draws from Python's or NumPy's global generator, so every call "
                "would get the same numbers. Use singe.random, or pass the numbers in."
            )
    return result


def _states() -> dict[str, Any]:
    states = {}
    if python := sys.modules.get("random"):
        states["python"] = python.getstate()
    if numpy := sys.modules.get("numpy.random.mtrand"):
        _, key, *rest = numpy.get_state()
        states["numpy"] = key.tobytes(), rest
    return states


def _first_line_that_draws(trace: Callable[[], object]) -> str | None:
    before = _states()
    running: list[str] = []
    found: list[str] = []

    def watch(frame: FrameType, event: str, _: object) -> Any:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if found or is_internal(frame) or package == "numpy" or package in sys.stdlib_module_names:
            return None
        if running and _states() != before:
            found.append(running[-1])
        running[:] = [f"{frame.f_code.co_filename}:{frame.f_lineno}"]
        return watch

    outer = sys.gettrace()
    sys.settrace(watch)
    try:
        trace()
    finally:
        sys.settrace(outer)
    return found[0] if found else None
