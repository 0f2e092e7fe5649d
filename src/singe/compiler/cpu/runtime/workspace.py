"""The temporary memory of calls. Programs share it, and calls that overlap have a lane each."""

from __future__ import annotations

import weakref

import numpy as np

from singe.compiler.cpu.runtime import buffers
from singe.core.backend import Array


class Workspace:
    """The bytes that one program needs. It owns a lane's block only while it is the largest."""

    def __init__(self, size: int, scratch: int = 0) -> None:
        """After `size` bytes come `scratch` more for each thread."""
        self.size = size
        self.scratch = scratch
        self.blocks: dict[Lane, Array] = {}


class Lane:
    """Serves one call at a time. It refers weakly to its block, which is freed with its owner."""

    def __init__(self, threads: int) -> None:
        self.cursor = np.zeros(1, np.int64)
        self.row = self.cursor.data
        """The same word, quicker to reach."""
        self._threads = threads
        self._largest = weakref.ref(Workspace(0))

    def borrow(self, need: Workspace) -> Array:
        """A block that is large enough. The caller holds it until the run has ended."""
        largest, size = self._largest(), need.size + self._threads * need.scratch
        if largest is not None and self in largest.blocks:
            if len(largest.blocks[self]) >= size:
                return largest.blocks[self]
            del largest.blocks[self]  # first, so that the two are not held together
        block = need.blocks[self] = buffers.allocate((size,), np.dtype(np.uint8))
        self._largest = weakref.ref(need)
        return block
