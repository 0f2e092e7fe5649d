"""Prefetching for reductions that cross their memory more than once.

A sum down columns crosses its block once for each vector of a row, a pattern that the CPU's own
prefetcher follows at half the speed of a plain run. A softmax of long rows waits for memory in its
first pass, and leaves it idle in the others. So each iteration also requests a little of the memory
that comes next, in order.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import NamedTuple

from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.prefetching import CACHE_LINE, Region, prefetch
from singe.compiler.cpu.codegen.scalars import I8, Variable
from singe.compiler.cpu.kernels import Address, LoopKernel
from singe.compiler.cpu.tasks import ceil_div
from singe.compiler.ir.stage import Opcode
from singe.graph.sizes import is_static

_FAR_BYTES = 2**19  # a smaller operand is likely to be in L2
_MOST_AHEAD = 2**17  # bytes; more would push what is in use out of L2
_LONG_ROW = 2**13  # bytes
_MANY_ROWS = 2**23  # bytes; rows that come from L3 arrive in time
_MOST_LINES = 16  # in one iteration


class Stream(NamedTuple):
    operand: int
    strides: tuple[int, ...]
    """In bytes."""
    lead: int
    """The bytes from the start of a task's block to the first that it requests."""
    length: int
    """The bytes that a task requests."""


def streams_of(kernel: LoopKernel) -> list[Stream]:
    """The large operands of which each task covers one run of memory."""
    is_one_pass = len(kernel.phases) == 1 if kernel.reduced[-1] else not any(kernel.reduced)
    if is_one_pass or not is_static(*kernel.blocks):
        return []
    accesses = (
        (x.attr, x.dtype.itemsize)
        for x in kernel.instructions
        if x.op is Opcode.STORE or (x.op is Opcode.LOAD and not x.args)
    )
    return list(dict.fromkeys(filter(None, (_stream(kernel, *x) for x in accesses))))


def _stream(kernel: LoopKernel, address: Address, itemsize: int) -> Stream | None:
    assert address.operand is not None
    if address.strides[-1] != 1 or not is_static(*address.strides) or min(address.strides) < 0:
        return None
    strides = tuple(step * itemsize for step in address.strides)
    whole, span = (
        itemsize + sum((n - 1) * step for n, step in zip(sizes, strides, strict=True))
        for sizes in (kernel.sizes, kernel.blocks)
    )
    used = itemsize * math.prod(n for n, step in zip(kernel.blocks, strides, strict=True) if step)
    row = itemsize * math.prod(itertools.compress(kernel.blocks, kernel.reduced))
    lead, least, far = (row, _LONG_ROW, _MANY_ROWS) if kernel.reduced[-1] else (span, 0, _FAR_BYTES)
    if (is_static(whole) and whole < far) or span > 1.5 * used or not least <= lead <= _MOST_AHEAD:
        return None
    dims = zip(kernel.sizes, kernel.blocks, strides, strict=True)
    advances = [block * step for size, block, step in dims if block != size]
    length = min([span, *advances[-1:]])
    return Stream(address.operand, strides, lead, length) if length else None


class Prefetcher:
    """Spreads the requests over a task's iterations, each of which does `copies` vectors."""

    def __init__(self, frame: KernelFunction, kernel: LoopKernel, width: int, copies: int) -> None:
        self._b = b = frame.b
        self._cursors: list[tuple[Variable, int]] = []
        for operand, strides, lead, length in streams_of(kernel):
            steps = map(operator.mul, kernel.blocks, strides)
            first = b.at(frame.pointer(operand), I8, b.add(b.dot(frame.block_numbers, steps), lead))
            vectors = math.prod(kernel.blocks[:-1]) * ceil_div(kernel.blocks[-1], width)
            step = ceil_div(length * copies, vectors * len(kernel.phases))
            step = min(step, _MOST_LINES * CACHE_LINE)
            self._cursors.append((Variable(b, first), step))

    def advance(self) -> None:
        b = self._b
        for cursor, step in self._cursors:
            pointer = cursor.get()
            for offset in range(0, step, CACHE_LINE):
                prefetch(b, Region(b.at(pointer, I8, offset), 1, 0, CACHE_LINE))
            cursor.set(b.at(pointer, I8, step))
