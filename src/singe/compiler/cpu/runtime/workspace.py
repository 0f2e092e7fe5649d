"""Temporary memory that all programs share. It is freed with the program that needed most."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import numpy as np

from singe.compiler.cpu.runtime import buffers
from singe.core.backend import Array


class Block(NamedTuple):
    memory: Array
    address: int
    size: int


class Workspace:
    """The bytes that one program needs. It owns a block only while it is the largest."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.block: Block | None = None


class SharedWorkspace:
    """Refers weakly to the largest workspace in use. Callers hold the thread pool's lock."""

    def __init__(self, copies: int = 1) -> None:
        """A block's memory is `copies` times its size."""
        self._copies = copies
        self._largest = weakref.ref(Workspace(0))

    def borrow(self, need: Workspace) -> Block:
        """A block that is large enough. The caller holds it until the run has ended."""
        largest = self._largest()
        if largest is not None:
            if largest.block is not None and largest.size >= need.size:
                return largest.block
            largest.block = None  # first, so that the two are not held together
        memory, address = buffers.allocate((self._copies * need.size,), np.dtype(np.uint8))
        self._largest, need.block = weakref.ref(need), Block(memory, address, need.size)
        return need.block
