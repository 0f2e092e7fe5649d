"""How a kernel is told about sizes and strides. Strides and offsets count bytes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from singe.core.dtypes import DType
from singe.core.ops import Shape

SPAN_WORDS = 5
"""A span's size, block, number of blocks, number of axes, and the word where its axes begin."""


class Layout(NamedTuple):
    """All that a plan may know about an array."""

    shape: Shape
    strides: Shape
    dtype: DType

    def stretched(self, rank: int) -> Shape:
        """The strides with which it broadcasts to this rank."""
        own = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return (0,) * (rank - len(self.shape)) + tuple(own)


class Axis(NamedTuple):
    size: int
    strides: Shape
    """One for each operand."""


class Span(NamedTuple):
    """Axes, outermost first, that are counted through as one. A task covers a block of it."""

    axes: tuple[Axis, ...]
    block: int

    @property
    def size(self) -> int:
        return size_of(self.axes)

    @property
    def blocks(self) -> int:
        return -(-self.size // self.block)


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def axes_of(shape: Shape, *strides: Shape) -> list[Axis]:
    return [Axis(size, tuple(steps)) for size, *steps in zip(shape, *strides, strict=True)]


def merged(axes: Iterable[Axis], operands: int) -> tuple[Axis, ...]:
    """The fewest axes, but at least one, that visit the same places in the same order."""
    result: list[Axis] = []
    for axis in axes:
        if result and result[-1].strides == tuple(axis.size * step for step in axis.strides):
            result[-1] = Axis(result[-1].size * axis.size, axis.strides)
        elif axis.size != 1:
            result.append(axis)
    return tuple(result) or (Axis(1, (0,) * operands),)


def split(axes: Sequence[Axis], most: int, multiple: int = 1) -> Span:
    """In even blocks of about `most` positions or fewer."""
    size = size_of(axes)
    block = -(-size // -(-size // max(1, most)))
    return Span(tuple(axes), block + -block % multiple)


def dense(shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Layout:
    """Without gaps. `order` names the axes from the outermost to the innermost."""
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return Layout(shape, tuple(strides), dtype)


def memory_order(strides: Shape) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def words(spans: Sequence[Span], settings: Sequence[int]) -> list[int]:
    """What a kernel reads: the spans, its settings, then each span's axes, innermost first."""
    head: list[int] = []
    tail = list(settings)
    for span in spans:
        place = SPAN_WORDS * len(spans) + len(tail)
        head += [span.size, span.block, span.blocks, len(span.axes), place]
        tail += [word for axis in reversed(span.axes) for word in (axis.size, *axis.strides)]
    return head + tail
