"""A stage: one loop that fills one buffer, or a part of one, with straight-line code."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from singe.compiler.ir.lowered_ops import Attention, Scan
from singe.compiler.ir.strided import Dim, Strided
from singe.core.dtypes import DType
from singe.core.ops import Op, Rounding
from singe.graph.node import Branch, HostCall, Loop, Origin


@dataclass(eq=False, frozen=True)
class Buffer:
    size: int
    dtype: DType
    base: Buffer | None = None
    """After a barrier, the buffer whose memory this is. Fusion takes them for two."""

    @property
    def memory(self) -> Buffer:
        return self.base or self

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Access(NamedTuple):
    """Which element of a buffer each iteration of a loop touches."""

    buffer: Buffer
    strided: Strided


class Opcode(enum.StrEnum):
    """The instructions besides the elementwise ops, FULL, and RANDOM_BITS(seed, draw, index)."""

    LOAD = enum.auto()  # attr: an access. An argument, if there is one, is added to the position.
    INDEX = enum.auto()  # attr: a position, which is the value
    PRODUCT = enum.auto()  # an element of the kernel's contraction
    REDUCE = enum.auto()  # attr: the op that joins the argument's values
    STORE = enum.auto()  # attr: an access


class Instruction(NamedTuple):
    """One instruction. Its arguments are the numbers of earlier instructions."""

    op: str
    args: tuple[int, ...]
    dtype: DType
    attr: Any = None


class Code:
    """A list of instructions. Adding one that is already there returns its number."""

    def __init__(self) -> None:
        self._numbers: dict[Instruction, int] = {}

    def add(self, op: str, args: tuple[int, ...], dtype: DType, attr: Any = None) -> int:
        return self._numbers.setdefault(Instruction(op, args, dtype, attr), len(self._numbers))

    @property
    def instructions(self) -> list[Instruction]:
        return list(self._numbers)


class Product(NamedTuple):
    """A contraction of two buffers. The accesses give where each element's sum begins."""

    left: Access
    right: Access
    summed: tuple[Dim, ...]
    has_margins: bool
    rounding: Rounding | None


class Control(NamedTuple):
    """A loop or a branch. The buffer of a carry is both its operand and its result."""

    attrs: Loop | Branch
    operands: tuple[Access, ...]
    """Each with its layout. Only what a body reads whole may be other than row-major."""
    results: tuple[Buffer, ...]


class StagedAttention(NamedTuple):
    attention: Attention
    matrices: tuple[Access, ...]
    """Over the batch, the rows and the columns."""
    results: tuple[Access, ...]
    """Likewise, with the part first."""
    terms: tuple[Stage, ...]
    """Each is computed for every score, and stored nowhere."""


class OpaqueStage(NamedTuple):
    """Work on whole buffers, which fuses with nothing. Without an action it is a barrier."""

    action: Scan | Control | StagedAttention | HostCall | None
    results: tuple[Buffer, ...]
    operands: tuple[Buffer, ...]


@dataclass(eq=False, frozen=True)
class Stage:
    instructions: tuple[Instruction, ...]
    """The last one is the value to store."""
    store: Access
    join: Op | None = None
    """For a reduction: how values that go to one place combine."""
    product: Product | None = None
    opaque: OpaqueStage | None = None
    origins: tuple[Origin, ...] = ()

    @property
    def size(self) -> int:
        return self.store.strided.size

    @property
    def draws(self) -> bool:
        return any(instruction.op is Op.RANDOM_BITS for instruction in self.instructions)

    @property
    def results(self) -> tuple[Buffer, ...]:
        return self.opaque.results if self.opaque else (self.store.buffer,)

    def loads(self) -> Iterator[Access]:
        if self.opaque:
            buffers = *self.opaque.results, *self.opaque.operands  # it may update its results
            yield from (Access(buffer, Strided(())) for buffer in buffers)
        if self.product:
            yield from self.product[:2]
        yield from (
            instruction.attr for instruction in self.instructions if instruction.op is Opcode.LOAD
        )

    def maps(self) -> Iterator[Strided]:
        """Everything that is indexed by the loop's position."""
        yield self.store.strided
        yield from (access.strided for access in self.loads())
        yield from (
            instruction.attr for instruction in self.instructions if instruction.op is Opcode.INDEX
        )
