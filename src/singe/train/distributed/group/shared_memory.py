"""All-reduce through shared memory, for a few ranks on one Linux machine.

Each rank writes its values to its own buffer before the handshake, and sums all ranks' buffers
after it. Buffers have two halves that alternate, so a rank can write its next values while another
still reads the previous ones. The memory is anonymous, so a killed job leaves nothing behind.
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
"""Each rank reads all the others' values, so with more ranks MPI or Gloo is faster."""
MOST_BYTES = 2**28
_ADDRESS = struct.Struct("<2q16s")  # process id, file descriptor, and the buffer's random name

Gather = Callable[[Array], Array]
"""All-gathers a row of bytes. It also acts as a barrier."""


class SharedMemoryAllReduce:
    """The ranks' shared buffers. All ranks must make the same calls, with values of one size."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._is_possible = size <= MOST_RANKS
        self._memories: list[Array] = []
        self._turn = 0

    def write(self, values: Array) -> bool:
        """Write `values` to this rank's buffer. Returns False if they don't fit."""
        if not self._memories or values.nbytes > self._memories[0].shape[1]:
            return False
        self._row(self._rank, values)[:] = values
        return True

    def allocate(self, values: Array, gather: Gather) -> bool:
        """Allocate buffers and write `values`. Returns False unless all ranks can map them."""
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
            self._is_possible = bool(gather(np.array([self.write(values)], np.uint8)).all())
        if not self._is_possible:
            self._memories = []
        return self._is_possible

    def read(self, like: Array) -> list[Array]:
        """Every rank's values, once all are written. They are valid until the next handshake."""
        rows = [self._row(rank, like) for rank in range(len(self._memories))]
        self._turn = 1 - self._turn
        return rows

    def _row(self, rank: int, like: Array) -> Array:
        return self._memories[rank][self._turn, : like.nbytes].view(like.dtype)


def _create(name: str, size: int, stack: contextlib.ExitStack) -> int:
    """Create anonymous shared memory, and return its file descriptor, or -1 on failure."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            descriptor = os.memfd_create(name)
            stack.callback(os.close, descriptor)
            os.posix_fallocate(descriptor, 0, size)  # so that running out is an error, not a crash
            return descriptor
    return -1


def _map(size: int, process: int, descriptor: int, name: bytes) -> Array:
    path = Path(f"/proc/{process}/fd/{descriptor}")
    # On another machine or in another container, the same numbers name a different file.
    if not str(path.readlink()).startswith(f"/memfd:{name.decode()}"):
        raise FileNotFoundError(path)
    with path.open("r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8).reshape(2, -1)
