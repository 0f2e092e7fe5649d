"""Placing buffers in an arena: those that are never alive together share memory."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence

from singe.compiler.cpu.abi import aligned


def place(sizes: Sequence[int], lifetimes: Sequence[Sequence[int]]) -> tuple[list[int], int]:
    """The offset of each buffer, in the smallest gap that holds it, and the bytes in all.

    A lifetime is the first and the last time of use. They come in the order of the first.
    """
    offsets: list[int] = []
    gaps: list[tuple[int, int]] = []  # (start, end), in order
    ending = collections.defaultdict[int, list[tuple[int, int]]](list)
    top = now = 0
    for size, (first, last) in zip(sizes, lifetimes, strict=True):
        for time in range(now, first):
            for span in ending.pop(time, ()):
                _free(gaps, *span)
        now, size = first, aligned(size)
        if fitting := [gap for gap in gaps if gap[1] - gap[0] >= size]:
            start, end = min(fitting, key=lambda gap: gap[1] - gap[0])
            index = gaps.index((start, end))
            gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
        else:
            start = gaps.pop()[0] if gaps and gaps[-1][1] == top else top
            top = start + size
        offsets.append(start)
        if size:
            ending[last].append((start, start + size))
    return offsets, top


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    index = bisect.bisect(gaps, (start, end))
    if index < len(gaps) and gaps[index][0] == end:
        end = gaps.pop(index)[1]
    if index and gaps[index - 1][1] == start:
        index -= 1
        start = gaps.pop(index)[0]
    gaps.insert(index, (start, end))
