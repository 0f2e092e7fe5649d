"""Run random programs with every buffer against a page that cannot be touched.

A kernel that reads or writes past an end then kills the process:

    python fenced.py FIRST LAST [products | loops | attention]
"""

import ctypes
import math
import mmap
import sys

import numpy as np
import random_attention
import random_graphs
import random_loops
import random_products

from singe.compiler import program, program_image
from singe.compiler.cpu import abi, arena
from singe.compiler.cpu.runtime import block_pool, buffers, thread_pool, workspace

libc = ctypes.CDLL(None)


def fence(address):
    assert libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0


def pages(size):
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def allocate(shape, dtype):
    size = math.prod(shape) * dtype.itemsize
    region = mmap.mmap(-1, pages(size) + 2 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(region))
    fence(start)
    fence(start + mmap.PAGESIZE + pages(size))
    offset = mmap.PAGESIZE + pages(size) - size
    return np.ndarray(shape, dtype, region, offset)


def fenced_result(shape, dtype, strides=None):
    return np.lib.stride_tricks.as_strided(allocate(shape, dtype), shape, strides)


def fenced_copy(array):
    copy = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy


def is_fenced(array):
    return isinstance(array.base, mmap.mmap) and array.flags.c_contiguous


def spread_out(sizes, lifetimes=()):
    """An arena in which each buffer ends at a page of its own."""
    offsets, top = [], 0
    for size in sizes:
        offsets.append(top + pages(size) - size)
        top += pages(size) + mmap.PAGESIZE
    return offsets, top


def fenced_call(self, inputs, donated, call=program.NativeProgram.__call__):
    if not hasattr(self, "sizes"):
        self.sizes = [buffer.bytes for buffer in self.plan().arena.offsets]
    if self._code.cached:  # now, or it would run in this program's fenced arena
        self._code.cached.of(inputs)
    pool, need = thread_pool.current, self._table.workspace
    lane = workspace.Lane(pool.lane()._threads)
    pool.idle_lanes[:] = [lane]
    # The arena begins at a page, and the last thread's scratch ends at a fence.
    gap = -(need.size + pool.threads * need.scratch) % mmap.PAGESIZE
    need.size += gap
    self._table.header[abi.Header.SCRATCH_OFFSET] += gap
    address = lane.borrow(need).ctypes.data
    for size, offset in zip(self.sizes, spread_out(self.sizes)[0], strict=True):
        fence(address + offset + size)
    try:
        return call(self, inputs, donated)
    finally:
        pool.idle_lanes.clear()


def fenced_run(self, table, block, cursor, inputs, *rest, run=thread_pool.ThreadPool.run):
    """A compiled program's inputs, but for the results of others, are replaced by fenced copies."""
    if table.header[abi.Header.ARRAYS :: 2].any():
        inputs = [x if is_fenced(x) else fenced_copy(x) for x in inputs]
    return run(self, table, block, cursor, inputs, *rest)


if __name__ == "__main__":
    buffers.allocate = allocate
    block_pool.results.take = fenced_result
    thread_pool.ThreadPool.run = fenced_run
    arena.place = spread_out
    program_image.key_of = lambda *args, key_of=program_image.key_of: f"fenced-{key_of(*args)}"
    program.NativeProgram.__call__ = fenced_call
    kinds = {"products": random_products, "loops": random_loops, "attention": random_attention}
    check = (kinds[sys.argv[3]] if sys.argv[3:] else random_graphs).check
    random_graphs.search(*map(int, sys.argv[1:3]), check)
