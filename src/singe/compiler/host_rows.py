"""The rows of a table at which the driver stops, so that Python can make a host call."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from singe.compiler.cpu.runtime.buffers import address_of
from singe.core.backend import Array
from singe.core.dtypes import DTYPES
from singe.core.ops import Shape
from singe.graph.node import HostFunction


class _Placed(NamedTuple):
    slot: int
    offset: int
    shape: Shape
    dtype: np.dtype[Any]


class HostRow(NamedTuple):
    function: int
    operands: list[_Placed]
    results: list[_Placed]

    @classmethod
    def parse(cls, words: Sequence[int], start: int) -> HostRow:
        """The words are the function's number, and how many operands and results it has. Each of
        those follows as its place, its type's number, its rank and its shape.
        """
        function, operands, results = words[start : start + 3]
        arrays, end, types = [], start + 3, list(DTYPES.values())
        for _ in range(operands + results):
            slot, offset, kind, rank = words[end : end + 4]
            end += 4 + rank
            arrays.append(_Placed(slot, offset, tuple(words[end - rank : end]), types[kind].numpy))
        return cls(function, arrays[:operands], arrays[operands:])

    def run(self, functions: Sequence[HostFunction], slots: Array) -> None:
        """The function gets copies, since a traceback may keep its arrays after the run."""
        operands = [np.empty(x.shape, x.dtype) for x in self.operands]
        for x, array in zip(self.operands, operands, strict=True):
            ctypes.memmove(address_of(array), slots.item(x.slot) + x.offset, array.nbytes)
        results = [np.zeros(y.shape, y.dtype) for y in self.results]
        functions[self.function](operands, results)
        for y, array in zip(self.results, results, strict=True):
            ctypes.memmove(slots.item(y.slot) + y.offset, address_of(array), array.nbytes)
