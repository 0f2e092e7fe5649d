"""Run random programs with every buffer against a page that cannot be touched.

A kernel that reads or writes past an end then kills the process:

    python fenced.py FIRST LAST [products | loops]
"""

import ctypes
import math
import mmap
import sys

import numpy as np
import random_graphs
import random_loops
import random_products

from singe.compiler import program, program_image
from singe.compiler.cpu import arena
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
    return np.ndarray(shape, dtype, region, offset), start + offset


def fenced_result(shape, dtype, strides=None):
    array, address = allocate(shape, dtype)
    return np.lib.stride_tricks.as_strided(array, shape, strides), address


def fenced_copy(array):
    copy, address = allocate(array.shape, array.dtype)
    copy[...] = array
    return copy, address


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
    shared = thread_pool.current
    # Both are allocated anew, so the last thread's scratch ends at a fence.
    shared.arena = workspace.SharedWorkspace()
    shared._scratch = workspace.SharedWorkspace(shared.threads)
    address = shared.arena.borrow(self._arena).address
    for size, offset in zip(self.sizes, spread_out(self.sizes)[0], strict=True):
        fence(address + offset + size)
    return call(self, inputs, donated)


if __name__ == "__main__":
    buffers.allocate = allocate
    block_pool.results.take = fenced_result
    program._dense = fenced_copy
    arena.place = spread_out
    program_image.key_of = lambda *args, key_of=program_image.key_of: f"fenced-{key_of(*args)}"
    program.NativeProgram.__call__ = fenced_call
    kinds = {"products": random_products, "loops": random_loops}
    check = (kinds[sys.argv[3]] if sys.argv[3:] else random_graphs).check
    random_graphs.search(*map(int, sys.argv[1:3]), check)
