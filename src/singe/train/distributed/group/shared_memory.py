"""Summing through shared memory, for a few ranks on one Linux machine.

Each rank leaves its values in memory of its own before a roll call, and afterwards adds up
everybody's. The memory has two halves that take turns, so a rank may leave its next values while
another still reads the last. It has no name in any folder, and so cannot outlive a killed job.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import struct
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from singe.core.backend import Array

MOST_RANKS = 4
"""Each reads all the others' values, so beyond a few the engine's slices are quicker."""
MOST_BYTES = 2**28
_ADDRESS = struct.Struct("<2q16s")  # a process, its file descriptor, and the memory's random name

Gather = Callable[[Array], Array]
"""Every rank's row of bytes. It returns on none before all have called it."""


class Neighbours:
    """All ranks make the same calls, with values of one size."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._is_possible = size <= MOST_RANKS
        self._memories: list[Array] = []
        self._turn = 0

    def offer(self, values: Array) -> bool:
        """Leave these values for the others, if there is room."""
        if not self._memories or values.nbytes > self._memories[0].shape[1]:
            return False
        self._row(self._rank, values)[:] = values
        return True

    def make_room(self, values: Array, gather: Gather) -> bool:
        """As `offer`, in new memory, if every rank can reach that of every other."""
        if not self._is_possible or values.nbytes > MOST_BYTES:
            return False
        name, size = secrets.token_hex(8), 2 * (values.nbytes + -values.nbytes % mmap.PAGESIZE)
        self._memories, self._turn = [], 0
        with contextlib.ExitStack() as stack:
            descriptor = _create(name, size, stack)
            mine = _ADDRESS.pack(os.getpid(), descriptor, name.encode())
            addresses = [_ADDRESS.unpack(row) for row in gather(np.frombuffer(mine, np.uint8))]
            with contextlib.suppress(OSError):
                self._memories = [_map(size, *address) for address in addresses]
            self._is_possible = bool(gather(np.array([self.offer(values)], np.uint8)).all())
        if not self._is_possible:
            self._memories = []
        return self._is_possible

    def take(self, like: Array) -> list[Array]:
        """Each rank's values, once all have offered them. They last until the next roll call."""
        rows = [self._row(rank, like) for rank in range(len(self._memories))]
        self._turn = 1 - self._turn
        return rows

    def _row(self, rank: int, like: Array) -> Array:
        return self._memories[rank][self._turn, : like.nbytes].view(like.dtype)


def _create(name: str, size: int, stack: contextlib.ExitStack) -> int:
    """A descriptor, or -1."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            descriptor = os.memfd_create(name)
            stack.callback(os.close, descriptor)
            os.posix_fallocate(descriptor, 0, size)  # or a lack of memory would be a crash
            return descriptor
    return -1


def _map(size: int, process: int, descriptor: int, name: bytes) -> Array:
    path = Path(f"/proc/{process}/fd/{descriptor}")
    # On another machine, or in another container, those numbers mean something else.
    if not str(path.readlink()).startswith(f"/memfd:{name.decode()}"):
        raise FileNotFoundError(path)
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8).reshape(2, -1)
