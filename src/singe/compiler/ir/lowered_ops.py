"""The nodes of a lowered graph.

Shapes are gone: a node is a flat run of `size` elements in row-major order, so a reshape needs
no node. The operands of an elementwise op, and of RANDOM_BITS(seed, draw, position), all have the
node's size. Besides those, inputs, FULL, IOTA, barriers and nested nodes, there are these kinds.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import numpy as np

from singe.compiler.ir.strided import Strided
from singe.core import dtypes
from singe.core.dtypes import DType, Number
from singe.core.ops import Op, Rounding, Shape


class Low(enum.StrEnum):
    VIEW = enum.auto()  # attrs: Strided, from this node's positions to its operand's
    REDUCE = enum.auto()  # attrs: Reduction
    CONTRACT = enum.auto()  # attrs: Contraction
    ASSEMBLE = enum.auto()  # attrs: Assembly
    GATHER = enum.auto()  # (source, index); attrs: Gathering
    SCAN = enum.auto()  # attrs: Scan
    ATTENTION = enum.auto()  # (*matrices, *terms); attrs: Attention. It has no value of its own.
    OUTPUT = enum.auto()  # (attention); attrs: the position of a result
    SIZE = enum.auto()  # one int64; attrs: its value, a polynomial in the free sizes
    MULTIPLY_INSIDE = enum.auto()  # elementwise (a, b): a * b, or 0 where a is MARGIN


MARGIN = -0.0
"""Marks padding that must add nothing to a sum of products, even times an infinite weight.

The data beside it has had 0.0 added, which turns -0.0 into 0.0 and changes nothing else.
"""


class Reduction(NamedTuple):
    join: Op
    kept: Strided
    """From the operand's positions to the result's: the stride is 0 where it is reduced."""


class Contraction(NamedTuple):
    """result[i] = the sum over k of a[left(i, k)] * b[right(i, k)].

    Only b may vary along the last of `sizes`, which becomes the vector dimension.
    """

    sizes: Shape
    summed: Shape
    left: Strided
    right: Strided
    has_margins: bool = False
    """Whether the terms in which a is `MARGIN` are left out."""
    rounding: Rounding | None = None

    def __str__(self) -> str:
        loops = "x".join([*map(str, self.sizes), *(f"[{size}]" for size in self.summed)])
        return f"{loops}, {self.left}, {self.right}"


class Assembly(NamedTuple):
    """A result put together from its operands, which cover it without overlap."""

    places: tuple[Strided, ...]
    shape: Shape
    layout: Strided | None = None
    """Where each of the result's positions lies in memory. By default it suits the pieces."""


class Gathering(NamedTuple):
    """result[i] = source[base(i) + stride * index[i]], with the index held below `size`."""

    base: Strided
    size: int
    stride: int


class Scan(NamedTuple):
    """A primitive that runs sequentially along the middle axis of [outer, length, inner]."""

    op: Op
    dtype: DType
    """The type of the values. For ARGSORT it differs from the result's."""
    outer: int
    length: int
    inner: int
    steps: int
    """The length of the values. For a scatter it differs from the result's."""
    index_per_column: bool = False


class Attention(NamedTuple):
    """Attention, or its gradients. A matrix is spread over the batch, a term over the scores."""

    batch: Shape
    queries: int
    keys: int
    width: int
    """Of a query and a key."""
    out: int
    """The width of a value."""
    terms: tuple[str, ...]
    """Which of the `ScoreTerms` it has."""
    parts: int
    """For gradients, in how many parts that of the queries comes. Otherwise 0."""
    rounding: Rounding | None

    @property
    def operands(self) -> list[Shape]:
        """Each matrix's rows and columns."""
        shapes: list[Shape] = [
            (self.queries, self.width),
            (self.keys, self.width),
            (self.keys, self.out),
        ]
        return shapes + [(self.queries, n) for n in (self.out, 1, 1, 1) if self.parts]

    @property
    def results(self) -> list[Shape]:
        """Each as [parts, *batch, rows, columns]."""
        shapes = self.operands[:3] if self.parts else [(self.queries, n) for n in (self.out, 1, 1)]
        counts = self.parts or 1, 1, 1
        return [(n, *self.batch, *shape) for n, shape in zip(counts, shapes, strict=True)]

    def __str__(self) -> str:
        name = "attention gradient" if self.parts else "attention"
        scores = "x".join(map(str, (*self.batch, self.queries, self.keys)))
        return f"{name} {scores} of widths {self.width} and {self.out}"


class Literal(bytes):
    """A FULL's attrs. As bytes, NaN equals itself and -0.0 differs from 0.0."""

    number: Number

    @classmethod
    def of(cls, number: Number, dtype: DType) -> Literal:
        with np.errstate(all="ignore"):
            rounded = np.asarray(number).astype(dtype.numpy).astype(dtypes.widened(dtype).numpy)
        self = cls(rounded.tobytes())
        self.number = rounded.item()
        return self

    def __str__(self) -> str:
        return f"{self.number:.7g}"
