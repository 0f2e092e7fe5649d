"""A stage: one loop that fills one buffer, or a part of one, with straight-line code."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from singe.compiler.ir.lowered_ops import Lines
from singe.compiler.ir.strided import Dim, Strided
from singe.core.dtypes import DType
from singe.core.ops import Op
from singe.graph.node import Origin


@dataclass(eq=False, frozen=True)
class Buffer:
    size: int
    dtype: DType

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Access(NamedTuple):
    """Which element of a buffer each turn of a loop touches."""

    buffer: Buffer
    strided: Strided


class Step(enum.StrEnum):
    """What a term can do beside the elementwise ops, FULL, and RANDOM_BITS(seed, draw, index)."""

    LOAD = enum.auto()  # attr: where. An argument, if there is one, is added to the position.
    INDEX = enum.auto()  # attr: a position, which is the value
    PRODUCT = enum.auto()  # an element of the kernel's contraction
    REDUCE = enum.auto()  # attr: the op that joins the argument's values
    STORE = enum.auto()  # attr: where


class Term(NamedTuple):
    """One instruction. Its arguments are the numbers of earlier terms."""

    op: str
    args: tuple[int, ...]
    dtype: DType
    attr: Any = None


class Code:
    """A list of terms in which none is repeated."""

    def __init__(self) -> None:
        self._numbers: dict[Term, int] = {}

    def add(self, op: str, args: tuple[int, ...], dtype: DType, attr: Any = None) -> int:
        return self._numbers.setdefault(Term(op, args, dtype, attr), len(self._numbers))

    @property
    def terms(self) -> list[Term]:
        return list(self._numbers)


class Product(NamedTuple):
    """A contraction of two buffers. The accesses give where each element's sum begins."""

    left: Access
    right: Access
    summed: tuple[Dim, ...]
    has_margins: bool


class Walk(NamedTuple):
    """Work on whole row-major buffers that fuses with nothing. The first is the result."""

    lines: Lines
    buffers: tuple[Buffer, ...]


@dataclass(eq=False, frozen=True)
class Stage:
    terms: tuple[Term, ...]
    """The last one is the value to store."""
    store: Access
    join: Op | None = None
    """For a reduction: how values that go to one place combine."""
    product: Product | None = None
    walk: Walk | None = None
    origins: tuple[Origin, ...] = ()

    @property
    def size(self) -> int:
        return self.store.strided.size

    @property
    def draws(self) -> bool:
        return any(term.op is Op.RANDOM_BITS for term in self.terms)

    def loads(self) -> Iterator[Access]:
        if self.walk:
            yield from (Access(buffer, Strided(())) for buffer in self.walk.buffers)
        if self.product:
            yield from self.product[:2]
        yield from (term.attr for term in self.terms if term.op is Step.LOAD)

    def maps(self) -> Iterator[Strided]:
        """Everything that is indexed by the loop's position."""
        yield self.store.strided
        yield from (access.strided for access in self.loads())
        yield from (term.attr for term in self.terms if term.op is Step.INDEX)
