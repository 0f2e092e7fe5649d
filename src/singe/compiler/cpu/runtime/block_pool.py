"""Memory for the results of uncompiled ops, which would otherwise be faulted in page by page.

The pool tracks a bounded number of bytes, in use or idle. Blocks beyond that bound are dropped from
it, and are then freed like any other memory.
"""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from singe.compiler.cpu.runtime import buffers
from singe.core.backend import Array
from singe.core.ops import Shape

CAPACITY = 512 * 2**20
_SIZE_BITS = 4  # blocks are rounded up by at most an eighth, so that similar sizes share them


class _Block(NamedTuple):
    memory: Any
    """Not an array, so that a view keeps alive the array that it was taken from."""
    size: int


class Pool:
    """Callers hold `buffers.lock`."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._known = 0
        self._idle: dict[int, list[_Block]] = {}
        """The idle blocks by size. The size that was returned most recently comes last."""
        self._lent: dict[int, tuple[weakref.ref[Array], _Block]] = {}
        self._returned: list[weakref.ref[Array]] = []

    def take(self, shape: Shape, dtype: np.dtype[Any], strides: Shape | None = None) -> Array:
        """An uninitialised array. Its strides must leave no gaps."""
        self._collect()
        size = math.prod(shape) * dtype.itemsize
        size += -size % (1 << max(0, size.bit_length() - _SIZE_BITS))
        idle = self._idle.get(size)
        block = idle.pop() if idle else self._fresh(size)
        array: Array = np.ndarray(shape, dtype, block.memory, 0, strides)
        if size <= self._capacity:
            # A callback written in Python would swallow a Ctrl-C that arrived while it ran.
            loan = weakref.ref(array, self._returned.append)
            self._lent[id(loan)] = loan, block
        return array

    def clear(self) -> None:
        self._idle, self._lent, self._returned, self._known = {}, {}, [], 0

    def _collect(self) -> None:
        while self._returned:
            if loan := self._lent.pop(id(self._returned.pop(0)), None):
                block = loan[1]
                self._idle[block.size] = idle = self._idle.pop(block.size, [])
                idle.append(block)

    def _fresh(self, size: int) -> _Block:
        if size <= self._capacity:
            self._make_room(size)
            self._known += size
        return _Block(buffers.allocate((size,), np.dtype(np.uint8)).base, size)

    def _make_room(self, size: int) -> None:
        """Free the idle blocks of the sizes least recently used, then forget the oldest loans."""
        while self._known + size > self._capacity:
            if self._idle:
                self._known -= sum(block.size for block in self._idle.pop(next(iter(self._idle))))
            elif self._lent:
                self._known -= self._lent.pop(next(iter(self._lent)))[1].size
            else:  # an interrupt lost a block on its way
                self._known = 0


results = Pool(CAPACITY)
