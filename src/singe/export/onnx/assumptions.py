"""The record of what a trace for export relies on about its free sizes."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from singe.core.callsite import is_internal
from singe.export.onnx.conversions import STAND_INS, Namespace
from singe.graph.free_sizes import Assumptions, Relation
from singe.graph.sizes import Point, Polynomial, Size
from singe.graph.tracing import origin


class ExportAssumptions(Assumptions):
    def __init__(self, point: Point) -> None:
        super().__init__(point, allows_empty=True)
        self.converting: list[Namespace] = []
        """The globals of code that may have pinned a size with a builtin that has a stand-in."""

    def pin(self, size: Size) -> int:
        count = len(self.guards)
        value, frame = super().pin(size), _users_frame()
        if len(self.guards) > count and STAND_INS.keys() & frame.f_code.co_names:
            self.converting.append(frame.f_globals)
        return value

    def _record(self, size: Polynomial, relation: Relation, is_limit: bool = False) -> None:
        """A guard's line also names the layer."""
        count = len(self.guards)
        super()._record(size, relation, is_limit)
        if len(self.guards) > count:
            frame = _users_frame()
            place = origin()._replace(line=f"{frame.f_code.co_filename}:{frame.f_lineno}")
            self.guards[count] = self.guards[count]._replace(line=str(place))

    def _solution(self, zero: Any) -> dict[str, Size]:
        """An equation that can't be solved pins nothing: ONNX needs no one form for equal sizes."""
        count = len(self.guards)
        solution = super()._solution(zero)
        has_pinned = len(self.guards) > count
        del self.guards[count:]
        return {} if has_pinned else solution


def _users_frame() -> FrameType:
    """The nearest outside singe, NumPy and PyTorch."""
    frame = sys._getframe()
    while frame.f_back and (is_internal(frame) or _package_of(frame) in ("numpy", "torch")):
        frame = frame.f_back
    return frame


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
