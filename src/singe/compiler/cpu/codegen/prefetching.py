"""Prefetching memory some time before it is needed, so that it arrives during arithmetic."""

from __future__ import annotations

from typing import NamedTuple

from singe.compiler.cpu.codegen.builder import Builder
from singe.compiler.cpu.codegen.scalars import I8, I32, VOID, Index, Value
from singe.compiler.cpu.tasks import ceil_div
from singe.graph.sizes import typical

CACHE_LINE = 64
_FEW_LINES = 4


class Region(NamedTuple):
    """Evenly spaced runs of bytes. It may reach outside any buffer: a prefetch never faults."""

    pointer: Value
    runs: int
    step: int
    length: int

    @staticmethod
    def of(pointer: Value, itemsize: int, *dims: tuple[int, int]) -> Region | None:
        """From two dimensions, as (size, stride), if one is contiguous."""
        (length, unit), (runs, step) = sorted(dims, key=lambda dim: typical(dim[1]))
        return Region(pointer, runs, step * itemsize, length * itemsize) if unit == 1 else None


def prefetch(b: Builder, region: Region, part: Index = 0, parts: int = 1) -> None:
    """Prefetch one of several equal parts of a region. All at once would stall the core."""
    if b.target.is_wasm:  # which has no such instruction
        return
    pointer, runs, step, length = region
    per_run = ceil_div(length, CACHE_LINE)
    if parts == runs == 1 and per_run in range(_FEW_LINES + 1):
        for line in range(per_run):
            _request(b, pointer, line * CACHE_LINE)
        return
    count = ceil_div(runs * per_run, parts)
    first = b.times(part, count)
    for number in b.loop(first, b.least(b.add(first, count), runs * per_run)):
        quotient = b.ir.udiv(b.value(number), b.value(per_run))
        _request(b, pointer, b.dot((number, quotient), (CACHE_LINE, step - per_run * CACHE_LINE)))


def _request(b: Builder, pointer: Value, offset: Index) -> None:
    """Prefetch one line for reading, into the second-level cache."""

    b.call(
        "llvm.prefetch.p0",
        VOID,
        b.at(pointer, I8, offset),
        I32(0),
        I32(2),
        I32(1),
    )
